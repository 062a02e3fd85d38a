"""The page's scene: MuJoCo's geoms as viser's meshes, and the cameras that look at them."""

import math
import zlib
from typing import NamedTuple

import mujoco
import numpy as np
import viser
from trimesh import creation

from surefoot.deploy.viewer.player import Player

_TILE = 0.5
"""The side of the ground's squares, in metres."""
_GROUND_COLOUR = (0.62, 0.65, 0.69, 1.0)
_SHADOW, _BLACK = 0.25, 0.2
"""How dark a shadow on the ground is, and how light black is drawn, so that the two differ."""
_VIEW_ANGLE = math.radians(45)
"""Across the shorter side of the picture."""
_CAMERA_LAG = 0.5
"""The seconds by which the camera's height trails the robot's, so that it does not bob."""
_NO_DECOR = mujoco.mjtCatBit.mjCAT_STATIC.value | mujoco.mjtCatBit.mjCAT_DYNAMIC.value

Kind = mujoco.mjtGeom
Scale = tuple[float, float, float]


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
        self._server, self._api, self._player = server, server.scene, player
        self._world = self._api.add_frame("/world", show_axes=False)
        self._nodes: dict[int, _Node] = {}
        self._set_model(player.model)
        self._focus, self._drawn_at = self._target(), 0.0
        model, data = player.model, player.data
        own = _moving_geoms(model)
        spread = np.linalg.norm(data.geom_xpos[own] - self._focus, axis=1) + model.geom_rbound[own]
        camera = server.initial_camera
        camera.position = np.max(spread, initial=0.05) * np.array([1.6, -3.6, 1.2])
        camera.look_at, camera.fov = (0, 0, 0), _VIEW_ANGLE

    def aim_cameras(self) -> None:
        """Undo the spectators' panning. Each keeps their angle and their distance."""
        for client in self._server.get_clients().values():
            client.camera.position = client.camera.position - client.camera.look_at

    def draw(self, follow: bool) -> None:
        """Whether or not the camera follows, each episode begins in view."""
        player = self._player
        if new_episode := player.model is not self._model:
            self._set_model(player.model)
        for client in self._server.get_clients().values():
            _fit_window(client.camera)
        if follow or (new_episode and player.can_travel()):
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
                shadow_opacity=_SHADOW,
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
                color=mesh.shade * np.interp(rgb, [0, 1], [_BLACK, 1]),
                opacity=float(alpha) if alpha < 1 else None,
                flat_shading=not mesh.smooth,
                cast_shadow=not ground,
                receive_shadow=_SHADOW if ground else False,
            )
            for number, mesh in enumerate(appearance.shape.meshes(self._model))
        ]
        return _Node(appearance, frame, meshes)


def _fit_window(camera: viser.CameraHandle) -> None:
    """A camera's `fov` is vertical, so a tall picture needs a wider one."""
    if camera.image_width and camera.image_height:
        camera.fov = 2 * math.atan(math.tan(_VIEW_ANGLE / 2) / min(camera.aspect, 1))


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
