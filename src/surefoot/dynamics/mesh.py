"""A convex mesh on a plane."""

import math

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, vector
from surefoot.dynamics.primitives import Meeting
from surefoot.lanes.functions import fabs, minimum, unequal, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import Variable


def plane_mesh(meeting: Meeting) -> None:
    """The lowest vertex of the hull, and up to three more of the flattest face that meets there."""
    program, mesh = meeting.program, meeting.second
    hull, up = Hull(meeting.model.nominal, mesh.asset), meeting.up @ mesh.mat

    def rows(table: Array, index: Scalar, uniform: bool = False) -> Array:
        return vector(*[program.look_up(column, index, uniform) for column in table.T])

    def keep_least(best: tuple[Variable, Variable], value: Scalar, index: Scalar) -> None:
        best[1].set(where(value < best[0].get(), index, best[1].get()))
        best[0].set(minimum(best[0].get(), value))

    bottom = meeting.height(mesh.pos) + mesh.aabb[:3] @ up - mesh.aabb[3:] @ fabs(up)
    with program.when(near := bottom < meeting.margin):
        lowest, flattest = ((Variable(program, math.inf), Variable(program, 0)) for _ in range(2))
        with program.count(len(hull.vertices)) as index:
            keep_least(lowest, rows(hull.vertices, index, uniform=True) @ up, index)
        first, count = rows(hull.spans, vertex := lowest[1].get())
        with program.count(count) as index:
            face = first + minimum(index, count - 1)
            keep_least(flattest, rows(hull.normals, face) @ up, face)
        meeting.touch_plane(mesh.pos + mesh.mat @ rows(hull.vertices, vertex), only=near)
        for other in rows(hull.others, flattest[1].get()):
            point = rows(hull.vertices, other)
            only = near & unequal(other, vertex) & (point @ up <= 0)
            meeting.touch_plane(mesh.pos + mesh.mat @ point, only=only)


class Hull:
    """A mesh's convex hull, with a row of `normals` and `others` for each face at each vertex."""

    def __init__(self, model: mujoco.MjModel, mesh: int) -> None:
        points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        corners, rows = model.mesh_polyvert, []
        for face in model.mesh_polyadr[mesh] + np.arange(model.mesh_polynum[mesh]):
            ring = corners[model.mesh_polyvertadr[face] :][: model.mesh_polyvertnum[face]].tolist()
            flat = np.delete(points[ring], np.abs(model.mesh_polynormal[face]).argmax(), 1).tolist()
            for anchor, vertex in enumerate(ring):
                others = [ring[k] for k in _wide_quadrilateral(flat, anchor)]
                rows.append([vertex, face, *others, vertex][:5])  # a triangle repeats its anchor
        vertices, faces, *others = np.array(sorted(rows)).T
        kept, firsts, counts = np.unique(vertices, return_index=True, return_counts=True)
        self.vertices, self.normals = points[kept], model.mesh_polynormal[faces]
        self.others = np.searchsorted(kept, others).T
        self.spans = np.column_stack([firsts, counts])
        """Each vertex's first row, and how many it has."""


def _wide_quadrilateral(ring: list[list[float]], anchor: int) -> list[int]:
    """Up to three corners to go with one of a polygon's. Each moves on while the area grows."""
    corners = [(anchor + k) % len(ring) for k in range(1, min(4, len(ring)))]

    def area(others: list[int]) -> float:
        a, b, c, d = (ring[k] for k in (anchor, *others))
        return abs((a[0] - c[0]) * (b[1] - d[1]) - (a[1] - c[1]) * (b[0] - d[0]))

    def moves_on(corner: int) -> bool:
        moved = [(x + (k == corner)) % len(ring) for k, x in enumerate(corners)]
        if grows := area(moved) > area(corners):
            corners[:] = moved
        return grows

    while len(ring) > 4 and moves_on(2):
        for corner in (1, 0):
            while moves_on(corner):
                pass
    return corners
