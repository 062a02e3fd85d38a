"""The page: its server, its scene and its panel, and the loop that updates them in real time."""

import collections
import contextlib
import errno
import functools
import html
import io
import ipaddress
import itertools
import math
import queue
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import matplotlib
import mujoco
import numpy as np
import viser
from matplotlib.colors import to_hex
from trimesh import creation
from viser import uplot

from surefoot.core.errors import ConfigError, notify
from surefoot.deploy.viewer.player import TOTAL, Player, Policy

_FRAME_SECONDS, _REFRESH_SECONDS, _IDLE_SECONDS = 0.015, 0.2, 0.05
_MAX_CATCH_UP = 0.1
"""Seconds that are made up for after a hold-up. More would show as a burst of speed."""
_AXES = ("Forward, m/s", "Sideways, m/s", "Yaw, rad/s")
_PUSHES = {"Ahead": (1, 0), "Back": (-1, 0), "Left": (0, 1), "Right": (0, -1)}
_PALETTE = [to_hex(matplotlib.colormaps["tab20"](i)) for i in (*range(0, 20, 2), *range(1, 20, 2))]
_TILE = 0.5
"""The side of the ground's squares, in metres."""
_GROUND_COLOUR = (0.72, 0.75, 0.78, 1.0)
_CAMERA_LAG = 0.5
"""The seconds by which the camera's height trails the robot's, so that it does not bob."""
_NO_DECOR = mujoco.mjtCatBit.mjCAT_STATIC.value | mujoco.mjtCatBit.mjCAT_DYNAMIC.value

Kind = mujoco.mjtGeom
Scale = tuple[float, float, float]


def serve(
    player: Player, host: str, port: int, title: str, newer: Callable[[], Policy | None] | None
) -> None:
    """Show the player until Ctrl-C. The simulation waits while no page is open."""
    with running_server(host, port) as server:
        scene, panel, pacer = Scene(server, player), Panel(server.gui, player, title), Pacer()
        print(f"Watch it at {_url(server)} and stop it with Ctrl-C.", flush=True)
        next_frame = next_refresh = 0.0
        while True:
            panel.apply_inputs()
            if running := bool(server.get_clients()) and not panel.paused:
                player.step()
            if (now := time.monotonic()) >= next_frame:
                with server.atomic():
                    scene.draw(panel.follow.value)
                server.flush()
                # Frames get at most half of the time, and the simulation keeps its pace.
                next_frame = now + max(_FRAME_SECONDS, 2 * (time.monotonic() - now))
            if now >= next_refresh:
                if newer is not None and (found := newer()) is not None:
                    player.set_policy(found)
                panel.refresh(pacer.real_time_factor)
                next_refresh = now + _REFRESH_SECONDS
            if running:
                time.sleep(pacer.wait(time.monotonic(), player.dt))
            else:
                pacer = Pacer()
                time.sleep(_IDLE_SECONDS)


class Pacer:
    """Holds a simulation to real time."""

    def __init__(self) -> None:
        self._due: float | None = None
        self._simulated = 0.0
        self._marks = collections.deque[tuple[float, float]]()
        """The real and the simulated time at each step of the last two seconds."""

    def wait(self, now: float, seconds: float) -> float:
        """How long to sleep after a step that simulated `seconds`."""
        self._due = max((now if self._due is None else self._due) + seconds, now - _MAX_CATCH_UP)
        self._simulated += seconds
        self._marks.append((max(self._due, now), self._simulated))
        while len(self._marks) > 2 and self._marks[0][0] < now - 2:
            self._marks.popleft()
        return max(self._due - now, 0.0)

    @property
    def real_time_factor(self) -> float:
        """Simulated seconds for each real one, lately. It is 1 unless steps take too long."""
        if len(self._marks) < 2:
            return 1.0
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        return min((last - first) / (end - start), 1.0) if end > start else 1.0


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Any page could ask viser to open a tunnel to this machine through an outside host."""


@contextlib.contextmanager
def running_server(host: str, port: int) -> Iterator[viser.ViserServer]:
    """A server on exactly that port.

    viser would go on to the next, while a tab or an SSH tunnel still showed whatever holds this.
    """
    address = _free_address(host, port)
    with contextlib.redirect_stdout(io.StringIO()):  # its banner
        server = _Server(address, port, verbose=False)
    try:
        if port not in (0, server.get_port()):
            raise _port_taken(port)
        if not ipaddress.ip_address(address).is_loopback:
            notify(f"the page has no password: whoever can reach {host} can watch and steer")
        yield server
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            server.stop()


def _free_address(host: str, port: int) -> str:
    """The host's IP address. viser would wait for ever on one that cannot be listened on."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise _port_taken(port) from None
        raise ConfigError(
            f"The viewer cannot listen on {host!r}, port {port} ({error}). As the host, give an "
            "address of this machine, or 0.0.0.0 for all of them, and a port above 1023."
        ) from error
    return str(address[0])


def _port_taken(port: int) -> ConfigError:
    return ConfigError(
        f"Port {port} is taken, perhaps by another viewer. Stop that, or choose another port: "
        "--port 0 (in Python, port=0) takes any that is free."
    )


def _url(server: viser.ViserServer) -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"


class Panel:
    """viser calls back from threads of its own, so clicks wait here for `apply_inputs`."""

    _random: viser.GuiCheckboxHandle

    def __init__(self, gui: viser.GuiApi, player: Player, title: str) -> None:
        self._gui, self._player = gui, player
        self._clicks = queue.SimpleQueue[Callable[[], None]]()
        self.paused = False
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.set_panel_label(title)
        gui.main_panel.dock_right()
        gui.main_panel.set_width(360)
        self._readings = gui.add_html("")
        self._pause = gui.add_button("Pause")
        self._pause.on_click(lambda _: self._clicks.put(self._toggle_pause))
        gui.add_button("Reset").on_click(lambda _: self._clicks.put(player.reset))
        self.follow = gui.add_checkbox("Camera follows", player.can_travel())
        self._sliders: list[viser.GuiSliderHandle[float]] = []
        if player.command_range is not None:
            with gui.add_folder("Command"):
                self._add_commands(player.command_range)
        with gui.add_folder("Push"):
            self._strength = gui.add_slider("Speed, m/s", 0.1, 5.0, 0.1, 1.0)
            pushes = gui.add_button_group("Direction", list(_PUSHES))
            pushes.on_click(lambda _: self._clicks.put(functools.partial(self._push, pushes.value)))
        window = gui.add_panel()
        self._rewards = window.add_tab("Reward a step")
        window.float(x=10, y=10, width=380)
        self._plot: viser.GuiUplotHandle | None = None

    def apply_inputs(self) -> None:
        if self._sliders:
            chosen = tuple(float(slider.value) for slider in self._sliders)
            self._player.steer(None if self._random.value else chosen)
        while not self._clicks.empty():
            self._clicks.get()()

    def refresh(self, pace: float) -> None:
        """Update the readings and the plot. `pace` is the share of real time that is kept up."""
        self._readings.content = _table(self._rows(pace))
        names, columns = self._player.rewards.names, self._player.rewards.columns()
        if len(columns[0]) < 2:
            return
        if self._plot is not None and len(self._plot.data) == len(columns):
            if self._plot.data[0][-1] != columns[0][-1]:
                self._plot.data = columns
            return
        if self._plot is not None:  # a term has come that earlier steps did not report
            self._plot.remove()
        lines = [
            uplot.Series(label=name if name == TOTAL else name[len("reward/") :], stroke=colour)
            for name, colour in zip(names, itertools.chain(["black"], itertools.cycle(_PALETTE)))  # noqa: B905
        ]
        with self._rewards:
            self._plot = self._gui.add_uplot(
                columns,
                (uplot.Series(label="seconds"), *lines),
                scales={"x": uplot.Scale(time=False)},
                legend=uplot.Legend(live=False),
                height=170,
            )

    def _rows(self, pace: float) -> dict[str, str]:
        player = self._player
        forward, sideways, yaw = player.velocity()
        rows = {
            "Episode": f"{player.seconds:.2f} s, return {player.episode_return:,.1f}",
            "Velocity": f"{forward:z.2f}, {sideways:z.2f} m/s, yaw {yaw:z.2f} rad/s",
            "Pace": "paused" if self.paused else f"{pace:.0%} of real time",
            "Last episode": "none yet",
            "Last push": "none yet" if player.last_push is None else f"{player.last_push:.2f} m/s",
        }
        if ending := player.last_episode:
            rows["Last episode"] = (
                f"{ending.how}, {ending.seconds:.1f} s, return {ending.episode_return:,.1f}"
            )
        steps = player.trained_steps
        return rows if steps is None else {"Trained for": f"{steps:,} steps", **rows}

    def _add_commands(self, ranges: np.ndarray) -> None:
        """Add sliders, which start at the task's fixed command, or else at half its top speed."""
        self._random = self._gui.add_checkbox("Random", False, hint="The task draws its commands.")
        start = self._player.command or np.clip([ranges[1, 0] / 2, 0, 0], *ranges).round(2)
        for label, low, high, value in zip(_AXES, *ranges, start, strict=True):
            low, high = float(min(round(low, 2), value)), float(max(round(high, 2), value))
            slider = self._gui.add_slider(
                label, low, max(high, low + 0.01), 0.01, float(value), disabled=low == high
            )
            slider.on_update(lambda _: setattr(self._random, "value", False))
            self._sliders.append(slider)

    def _toggle_pause(self) -> None:
        self.paused = not self.paused
        self._pause.label = "Play" if self.paused else "Pause"

    def _push(self, towards: str) -> None:
        self._player.push(*self._strength.value * np.array(_PUSHES[towards]))


def _table(rows: dict[str, str]) -> str:
    cells = "".join(
        f'<tr><td style="opacity: 0.6; width: 7.5em">{html.escape(name)}<td>{html.escape(text)}'
        for name, text in rows.items()
    )
    style = "font-size: 0.8em; font-variant-numeric: tabular-nums; margin: 0 0.7em 0.7em"
    return f'<table style="{style}; white-space: nowrap">{cells}</table>'


class _Mesh(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    smooth: bool = False
    shade: float = 1.0
    """Scales the geom's colour."""


class _Shape(NamedTuple):
    """What a geom's triangles depend on. Its scale can change without sending them again."""

    kind: mujoco.mjtGeom
    asset: int = -1
    """The mesh or the height field."""
    length: float = 0.0
    """Half a capsule's, in radii."""

    def meshes(self, model: mujoco.MjModel) -> list[_Mesh]:
        match self.kind:
            case Kind.mjGEOM_MESH:
                first, count = model.mesh_vertadr[self.asset], model.mesh_vertnum[self.asset]
                vertices = model.mesh_vert[first : first + count]
                first, count = model.mesh_faceadr[self.asset], model.mesh_facenum[self.asset]
                return [_Mesh(vertices, model.mesh_face[first : first + count])]
            case Kind.mjGEOM_HFIELD:
                field = model.hfield(self.asset)
                return _chequered_ground(field.data * field.size[2], field.size[:2])
            case Kind.mjGEOM_PLANE:
                return _chequered_ground(np.zeros((2, 2)), np.ones(2))
            case Kind.mjGEOM_BOX:
                solid, smooth = creation.box((2, 2, 2)), False
            case Kind.mjGEOM_CYLINDER:
                solid, smooth = creation.cylinder(1, 2, sections=48), False
            case Kind.mjGEOM_CAPSULE:
                solid, smooth = creation.capsule(2 * self.length, 1, count=[24, 24]), True
            case _:
                solid, smooth = creation.icosphere(3), True
        return [_Mesh(solid.vertices, solid.faces, smooth)]


class _Appearance(NamedTuple):
    """A node is sent again when this changes."""

    shape: _Shape | None
    """None for a floor without end."""
    rgba: tuple[float, ...]
    material: int
    assets: int


class _Node(NamedTuple):
    appearance: _Appearance
    frame: viser.FrameHandle
    meshes: list[viser.MeshHandle]


class Scene:
    """To follow the robot, the world moves under a still camera, which the user can orbit."""

    def __init__(self, server: viser.ViserServer, player: Player) -> None:
        self._api, self._player = server.scene, player
        self._world = self._api.add_frame("/world", show_axes=False)
        self._nodes: dict[int, _Node] = {}
        self._set_model(player.model)
        self._focus, self._drawn_at = self._target(), 0.0
        model, data = player.model, player.data
        own = _moving_geoms(model)
        spread = np.linalg.norm(data.geom_xpos[own] - self._focus, axis=1) + model.geom_rbound[own]
        camera = server.initial_camera
        camera.position = np.max(spread, initial=0.05) * np.array([1.6, -3.6, 1.2])
        camera.look_at, camera.fov = (0, 0, 0), math.radians(45)

    def draw(self, follow: bool) -> None:
        player = self._player
        if new_episode := player.model is not self._model:
            self._set_model(player.model)
        if follow:
            height, self._focus = self._focus[2], self._target()
            if not new_episode:
                kept = math.exp((self._drawn_at - player.seconds) / _CAMERA_LAG)
                self._focus[2] += kept * (height - self._focus[2])
        self._world.position, self._drawn_at = -self._focus, player.seconds
        listed, perturb = self._mjv_scene, mujoco.MjvPerturb()
        listed.ngeom = 0
        mujoco.mjv_addGeoms(self._model, player.data, self._option, perturb, _NO_DECOR, listed)
        for index, geom in enumerate(self._geoms[: listed.ngeom]):
            self._place(index, geom)
        for index in range(listed.ngeom, len(self._nodes)):
            self._nodes.pop(index).frame.remove()

    def _set_model(self, model: mujoco.MjModel) -> None:
        """Each episode has its own model."""
        self._model, self._option = model, mujoco.MjvOption()
        self._assets = zlib.crc32(model.mesh_vert, zlib.crc32(model.hfield_data))
        self._mjv_scene = mujoco.MjvScene(model, model.ngeom + model.nsite + 64 * model.nwrap)
        self._geoms = self._mjv_scene.geoms
        moving = model.geom_group[_moving_geoms(model)]
        if not self._option.geomgroup.take(moving, mode="clip").any():  # else nothing would show
            self._option.geomgroup[:] = 1

    def _target(self) -> np.ndarray:
        return self._player.data.subtree_com[self._player.trunk].copy()

    def _place(self, index: int, geom: mujoco.MjvGeom) -> None:
        shape, scale = _shape_of(self._model, geom)
        floor = shape.kind == Kind.mjGEOM_PLANE and geom.mat[2, 2] > 0.9999
        rgba = tuple(geom.rgba.tolist())
        appearance = _Appearance(None if floor else shape, rgba, geom.matid, self._assets)
        if index not in self._nodes or self._nodes[index].appearance != appearance:
            if index in self._nodes:
                self._nodes[index].frame.remove()
            self._nodes[index] = self._add_node(f"/world/{index}", appearance)
        node, turn = self._nodes[index], np.empty(4)
        if floor:  # it keeps under the camera, in whole periods of its pattern
            under = 2 * _TILE * np.round(self._focus / (2 * _TILE))
            node.frame.position = (under[0], under[1], geom.pos[2])
            return
        mujoco.mju_mat2Quat(turn, geom.mat.ravel().astype(float))
        node.frame.position, node.frame.wxyz = geom.pos, turn
        for mesh in node.meshes:
            if mesh.scale != scale:  # viser's own comparison is slow
                mesh.scale = scale

    def _add_node(self, name: str, appearance: _Appearance) -> _Node:
        frame = self._api.add_frame(name, show_axes=False)
        if appearance.shape is None:
            self._api.add_grid(
                f"{name}/floor",
                cell_size=_TILE,
                section_size=2 * _TILE,
                infinite_grid=True,
                fade_distance=40,
                shadow_opacity=0.3,
            )
            return _Node(appearance, frame, [])
        colour = appearance.rgba * _texture_colour(self._model, appearance.material)
        ground = appearance.shape.kind == Kind.mjGEOM_HFIELD
        *rgb, alpha = _GROUND_COLOUR if ground else colour
        meshes = [
            self._api.add_mesh_simple(
                f"{name}/{number}",
                mesh.vertices,
                mesh.faces,
                color=mesh.shade * np.clip(rgb, 0, 1),
                opacity=float(alpha) if alpha < 1 else None,
                flat_shading=not mesh.smooth,
                cast_shadow=not ground,
            )
            for number, mesh in enumerate(appearance.shape.meshes(self._model))
        ]
        return _Node(appearance, frame, meshes)


def _moving_geoms(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the geoms that joints move."""
    return model.body_dofnum[model.body_weldid[model.geom_bodyid]] > 0


def _texture_colour(model: mujoco.MjModel, material: int) -> np.ndarray:
    """The mean colour of a material's texture, or white, as RGBA."""
    role = mujoco.mjtTextureRole.mjTEXROLE_RGB.value
    if material < 0 or (texture := model.mat_texid[material, role]) < 0:
        return np.ones(4)
    pixels = model.texture(texture).data.reshape(-1, model.tex_nchannel[texture])
    return np.append(np.resize(pixels[::7].mean(0)[:3] / 255, 3), 1)


def _shape_of(model: mujoco.MjModel, geom: mujoco.MjvGeom) -> tuple[_Shape, Scale]:
    """The shape of a geom, a site or a stretch of tendon, and its scale along each axis."""
    kind, size = Kind(geom.type), tuple(geom.size.tolist())
    if geom.objtype == mujoco.mjtObj.mjOBJ_TENDON.value:  # whose length changes at every step
        return _Shape(Kind.mjGEOM_CYLINDER), size
    match kind:
        case Kind.mjGEOM_MESH | Kind.mjGEOM_SDF:
            return _Shape(Kind.mjGEOM_MESH, geom.dataid // 2), (1, 1, 1)  # odd ids are of hulls
        case Kind.mjGEOM_HFIELD:
            return _Shape(kind, geom.dataid), (1, 1, 1)
        case Kind.mjGEOM_PLANE:
            endless = 10 * model.stat.extent
            return _Shape(kind), (size[0] or endless, size[1] or endless, 1)
        case Kind.mjGEOM_CAPSULE:
            return _Shape(kind, length=size[2] / size[0]), (size[0],) * 3
    return _Shape(kind), size


def _chequered_ground(heights: np.ndarray, half: np.ndarray) -> list[_Mesh]:
    """A grid of heights in two shades, chequered so that travel shows where it is flat."""
    rows, columns = heights.shape
    y, x = np.mgrid[-half[1] : half[1] : rows * 1j, -half[0] : half[0] : columns * 1j]
    vertices = np.stack([x, y, heights], -1).reshape(-1, 3)
    row, column = np.mgrid[: rows - 1, : columns - 1].reshape(2, -1)
    corners = np.array([[0, 1, columns + 1], [0, columns + 1, columns]])
    faces = (row * columns + column)[:, None, None] + corners
    across, along = np.maximum(np.rint(_TILE / (2 * half) * [columns - 1, rows - 1]), 1)
    dark = (row // along + column // across) % 2 == 1
    shades = {1.0: faces[~dark], 0.88: faces[dark]}
    return [_Mesh(vertices, x.reshape(-1, 3), shade=shade) for shade, x in shades.items() if len(x)]
