"""`Scene`: what MuJoCo would draw, as nodes of a viser scene. The browser does the drawing."""

import math
import zlib
from typing import NamedTuple

import mujoco
import numpy as np
import viser

from surefoot.deploy.viewer.player import Player
from surefoot.deploy.viewer.shapes import TILE, Kind, Shape, shape_of

_GROUND = (0.72, 0.75, 0.78, 1.0)
_LAG = 0.5
"""The seconds by which the camera's height trails the robot's, so that it does not bob."""
_REAL = mujoco.mjtCatBit.mjCAT_STATIC.value | mujoco.mjtCatBit.mjCAT_DYNAMIC.value


class _Look(NamedTuple):
    """A node is sent again when this changes."""

    shape: Shape | None
    """None for a floor without end."""
    rgba: tuple[float, ...]
    material: int
    assets: int


class _Node(NamedTuple):
    look: _Look
    frame: viser.FrameHandle
    meshes: list[viser.MeshHandle]


class Scene:
    """To follow the robot, the world moves under a still camera, which the user can orbit."""

    def __init__(self, server: viser.ViserServer, player: Player) -> None:
        self._api, self._player = server.scene, player
        self._world = self._api.add_frame("/world", show_axes=False)
        self._nodes: dict[int, _Node] = {}
        self._adopt(player.model)
        self._focus, self._drawn_at = self._target(), 0.0
        model, data = player.model, player.data
        own = _moving(model)
        spread = np.linalg.norm(data.geom_xpos[own] - self._focus, axis=1) + model.geom_rbound[own]
        camera = server.initial_camera
        camera.position = np.max(spread, initial=0.05) * np.array([1.6, -3.6, 1.2])
        camera.look_at, camera.fov = (0, 0, 0), math.radians(45)

    def draw(self, follow: bool) -> None:
        player = self._player
        if begun := player.model is not self._model:
            self._adopt(player.model)
        if follow:
            height, self._focus = self._focus[2], self._target()
            if not begun:
                kept = math.exp((self._drawn_at - player.seconds) / _LAG)
                self._focus[2] += kept * (height - self._focus[2])
        self._world.position, self._drawn_at = -self._focus, player.seconds
        listing = self._listing
        listing.ngeom = 0
        mujoco.mjv_addGeoms(
            self._model, player.data, self._option, mujoco.MjvPerturb(), _REAL, listing
        )
        for index, geom in enumerate(self._geoms[: listing.ngeom]):
            self._place(index, geom)
        for index in range(listing.ngeom, len(self._nodes)):
            self._nodes.pop(index).frame.remove()

    def _adopt(self, model: mujoco.MjModel) -> None:
        """Each episode has its own model."""
        self._model, self._option = model, mujoco.MjvOption()
        self._assets = zlib.crc32(model.mesh_vert, zlib.crc32(model.hfield_data))
        self._listing = mujoco.MjvScene(model, model.ngeom + model.nsite + 64 * model.nwrap)
        self._geoms = self._listing.geoms
        moving = model.geom_group[_moving(model)]
        if not self._option.geomgroup.take(moving, mode="clip").any():  # else nothing would show
            self._option.geomgroup[:] = 1

    def _target(self) -> np.ndarray:
        return self._player.data.subtree_com[self._player.trunk].copy()

    def _place(self, index: int, geom: mujoco.MjvGeom) -> None:
        shape, scale = shape_of(self._model, geom)
        floor = shape.kind == Kind.mjGEOM_PLANE and geom.mat[2, 2] > 0.9999
        look = _Look(None if floor else shape, tuple(geom.rgba.tolist()), geom.matid, self._assets)
        if index not in self._nodes or self._nodes[index].look != look:
            if index in self._nodes:
                self._nodes[index].frame.remove()
            self._nodes[index] = self._node(f"/world/{index}", look)
        node, turn = self._nodes[index], np.empty(4)
        if floor:  # it keeps under the camera, in whole periods of its pattern
            under = 2 * TILE * np.round(self._focus / (2 * TILE))
            node.frame.position = (under[0], under[1], geom.pos[2])
            return
        mujoco.mju_mat2Quat(turn, geom.mat.ravel().astype(float))
        node.frame.position, node.frame.wxyz = geom.pos, turn
        for mesh in node.meshes:
            if mesh.scale != scale:  # viser's own comparison is slow
                mesh.scale = scale

    def _node(self, name: str, look: _Look) -> _Node:
        frame = self._api.add_frame(name, show_axes=False)
        if look.shape is None:
            self._api.add_grid(
                f"{name}/floor",
                cell_size=TILE,
                section_size=2 * TILE,
                infinite_grid=True,
                fade_distance=40,
                shadow_opacity=0.3,
            )
            return _Node(look, frame, [])
        ground = look.shape.kind == Kind.mjGEOM_HFIELD
        *rgb, alpha = _GROUND if ground else look.rgba * _tint(self._model, look.material)
        meshes = [
            self._api.add_mesh_simple(
                f"{name}/{number}",
                part.vertices,
                part.faces,
                color=part.shade * np.clip(rgb, 0, 1),
                opacity=float(alpha) if alpha < 1 else None,
                flat_shading=not part.smooth,
                cast_shadow=not ground,
            )
            for number, part in enumerate(look.shape.parts(self._model))
        ]
        return _Node(look, frame, meshes)


def _moving(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the geoms that joints move."""
    return model.body_dofnum[model.body_weldid[model.geom_bodyid]] > 0


def _tint(model: mujoco.MjModel, material: int) -> np.ndarray:
    """The mean colour of a material's texture, or white, as RGBA."""
    role = mujoco.mjtTextureRole.mjTEXROLE_RGB.value
    if material < 0 or (texture := model.mat_texid[material, role]) < 0:
        return np.ones(4)
    pixels = model.texture(texture).data.reshape(-1, model.tex_nchannel[texture])
    return np.append(np.resize(pixels[::7].mean(0)[:3] / 255, 3), 1)
