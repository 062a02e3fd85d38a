"""Triangles for each kind of MuJoCo geom."""

from typing import NamedTuple

import mujoco
import numpy as np
from trimesh import creation

Kind = mujoco.mjtGeom
Scale = tuple[float, float, float]
TILE = 0.5
"""The side of the ground's squares, in metres."""


class Part(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    smooth: bool = False
    shade: float = 1.0
    """Scales the geom's colour."""


class Shape(NamedTuple):
    """What a geom's triangles depend on. Its scale can change without sending them again."""

    kind: mujoco.mjtGeom
    asset: int = -1
    """The mesh or the height field."""
    length: float = 0.0
    """Half a capsule's, in radii."""

    def parts(self, model: mujoco.MjModel) -> list[Part]:
        match self.kind:
            case Kind.mjGEOM_MESH:
                first, count = model.mesh_vertadr[self.asset], model.mesh_vertnum[self.asset]
                vertices = model.mesh_vert[first : first + count]
                first, count = model.mesh_faceadr[self.asset], model.mesh_facenum[self.asset]
                return [Part(vertices, model.mesh_face[first : first + count])]
            case Kind.mjGEOM_HFIELD:
                field = model.hfield(self.asset)
                return _ground(field.data * field.size[2], field.size[:2])
            case Kind.mjGEOM_PLANE:
                return _ground(np.zeros((2, 2)), np.ones(2))
            case Kind.mjGEOM_BOX:
                solid, smooth = creation.box((2, 2, 2)), False
            case Kind.mjGEOM_CYLINDER:
                solid, smooth = creation.cylinder(1, 2, sections=48), False
            case Kind.mjGEOM_CAPSULE:
                solid, smooth = creation.capsule(2 * self.length, 1, count=[24, 24]), True
            case _:
                solid, smooth = creation.icosphere(3), True
        return [Part(solid.vertices, solid.faces, smooth)]


def shape_of(model: mujoco.MjModel, geom: mujoco.MjvGeom) -> tuple[Shape, Scale]:
    """The shape of a geom, a site or a stretch of tendon, and its scale along each axis."""
    kind, size = Kind(geom.type), tuple(geom.size.tolist())
    if geom.objtype == mujoco.mjtObj.mjOBJ_TENDON.value:  # whose length changes at every step
        return Shape(Kind.mjGEOM_CYLINDER), size
    match kind:
        case Kind.mjGEOM_MESH | Kind.mjGEOM_SDF:
            return Shape(Kind.mjGEOM_MESH, geom.dataid // 2), (1, 1, 1)  # odd ids are of hulls
        case Kind.mjGEOM_HFIELD:
            return Shape(kind, geom.dataid), (1, 1, 1)
        case Kind.mjGEOM_PLANE:
            endless = 10 * model.stat.extent
            return Shape(kind), (size[0] or endless, size[1] or endless, 1)
        case Kind.mjGEOM_CAPSULE:
            return Shape(kind, length=size[2] / size[0]), (size[0],) * 3
    return Shape(kind), size


def _ground(heights: np.ndarray, half: np.ndarray) -> list[Part]:
    """A grid of heights in two shades, chequered so that travel shows where it is flat."""
    rows, columns = heights.shape
    y, x = np.mgrid[-half[1] : half[1] : rows * 1j, -half[0] : half[0] : columns * 1j]
    vertices = np.stack([x, y, heights], -1).reshape(-1, 3)
    row, column = np.mgrid[: rows - 1, : columns - 1].reshape(2, -1)
    corners = np.array([[0, 1, columns + 1], [0, columns + 1, columns]])
    faces = (row * columns + column)[:, None, None] + corners
    across, along = np.maximum(np.rint(TILE / (2 * half) * [columns - 1, rows - 1]), 1)
    dark = (row // along + column // across) % 2 == 1
    shades = {1.0: faces[~dark], 0.88: faces[dark]}
    return [Part(vertices, x.reshape(-1, 3), shade=shade) for shade, x in shades.items() if len(x)]
