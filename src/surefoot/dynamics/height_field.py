"""Balls and capsules on a height field, which is two upright prisms for each cell of its grid."""

import functools
import math
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, cross, unit, vector
from surefoot.dynamics.primitives import Meeting, nearest_points
from surefoot.lanes.functions import clip, elementwise, fabs, floor, maximum, minimum, where
from surefoot.lanes.program import Scalar, cast
from surefoot.lanes.tables import Table, Variable

_TRIANGLES = [[(0, 0), (1, 0), (1, 1)], [(0, 0), (1, 1), (0, 1)]]
"""The corners of a cell's two triangles, anticlockwise."""


class Parting(NamedTuple):
    """A direction, how far the segment is clear of the prism along it, and where."""

    gap: Scalar
    normal: Array
    point: Array
    """On the segment."""


def most_contacts(model: mujoco.MjModel, field: int, reach: float) -> int:
    """The prisms beneath a shape that reaches so far from its centre."""
    cells = np.array([model.hfield_ncol[field], model.hfield_nrow[field]]) - 1
    return 2 * int(np.minimum(reach * cells / model.hfield_size[field, :2] + 3, cells).prod())


def height_field_capsule(meeting: Meeting) -> None:
    """One contact with each prism that it touches. Each lane goes over the cells beneath it."""
    m, program, field, capsule = meeting.model, meeting.program, meeting.first, meeting.second
    heights = (m.nominal.hfield(field.asset).data * field.size[2]).astype(np.float32)
    cells = np.array(heights.shape[::-1]) - 1
    cell, reach = 2 * field.size[:2] / cells, capsule.size[0] + meeting.margin
    ends = [(end - field.pos) @ field.mat + [*field.size[:2], 0] for end in capsule.ends]
    low, high = minimum(ends[0], ends[-1]) - reach, maximum(ends[0], ends[-1]) + reach
    whole = elementwise(lambda x: cast(floor(x), int))
    first = clip(whole(low[:2] / cell), 0, cells)
    count = clip(whole(high[:2] / cell) + 1, 0, cells) - first
    is_sane = (high - low).sum() < 8 * (capsule.size[1] + reach)  # else it might span the field
    count, found = where(is_sane, count, 0), Variable(program, 0)
    with program.count(count[1]) as row, program.count(count[0]) as column:
        inside = (row < count[1]) & (column < count[0])
        at = minimum(first + vector(column, row), cells - 1)
        corner = vector(*at * cell, 0.0)  # from which all is measured, for precision
        near, tops = [end - corner for end in ends], np.empty((2, 2), object)
        for x, y in np.ndindex(2, 2):
            index = (at[1] + y) * heights.shape[1] + at[0] + x
            tops[x, y] = program.look_up(heights.ravel(), index)
        with program.when(inside & (functools.reduce(maximum, tops.flat) >= low[2])):
            both = [[(*cell * x, tops[x]) for x in triangle] for triangle in _TRIANGLES]
            triangles = Table(program, both)
            with program.count(2) as half:
                prism = _Prism(triangles[half])
                faces = [prism.parting(near, *face) for face in prism.faces]
                close = inside & (_widest(faces).gap < reach)
                with program.when(close):
                    gap, normal, point = prism.nearest(near, faces)
                    dist = gap - capsule.size[0]
                    point = point - normal * (capsule.size[0] + dist / 2) - near[0]
                    place = capsule.ends[0] + field.mat @ point
                    meeting.report(dist, place, field.mat @ normal, only=close)
                    found.add(close & (gap < reach))
    sunk = (count[0] > 0) & (count[1] > 0) & (low[2] + reach < -field.size[3] / 2)
    meeting.give_up((found.get() > mujoco.mjMAXCONPAIR) | sunk)  # nearer the prisms' feet


class _Prism:
    """All that lies beneath a triangle."""

    def __init__(self, corners: Array) -> None:
        self.corners = corners
        self.edges = [(corners[k], corners[(k + 1) % 3] - corners[k]) for k in range(3)]
        top = unit(cross(self.edges[0][1], self.edges[1][1]))
        walls = [(unit(vector(way[1], -way[0], 0.0)), start) for start, way in self.edges]
        self.faces = [(top, corners[0]), *walls]

    def parting(self, ends: list[Array], normal: Array, on_prism: Array) -> Parting:
        """For a direction in which `on_prism` is the prism's furthest point."""
        return _widest([Parting((x - on_prism) @ normal, normal, x) for x in ends], least=True)

    def nearest(self, ends: list[Array], faces: list[Parting]) -> Parting:
        """The signed distance of two convex shapes is their widest gap in any direction.

        That direction is a face's normal, or the way from an edge to the segment's nearest point,
        if neither shape reaches further that way than those two points do.
        """
        middle, half = (ends[0] + ends[-1]) / 2, (ends[0] - ends[-1]) / 2
        down = vector(0.0, 0.0, -1.0)
        uprights = [(corner, down) for corner in self.corners]
        partings = list(faces)
        for start, way in [*self.edges, *uprights]:
            on_edge, point = nearest_points(start + way / 2, way / 2, middle, half)
            for normal in (unit(point - on_edge), unit(on_edge - point))[: len(ends)]:
                gap = (point - on_edge) @ normal
                furthest = functools.reduce(maximum, self.corners @ normal)
                clear = functools.reduce(minimum, [end @ normal for end in ends]) - furthest
                fits = (normal[2] > -1e-4) & (gap - clear < 1e-5) & (fabs(gap) > 1e-6)
                partings.append(Parting(where(fits, gap - 1e-7, -math.inf), normal, point))
        return _widest(partings)


def _widest(partings: list[Parting], least: bool = False) -> Parting:
    def better(a: Parting, b: Parting) -> Parting:
        takes_b = b.gap < a.gap if least else b.gap > a.gap
        return Parting(*[where(takes_b, y, x) for x, y in zip(a, b, strict=True)])

    return functools.reduce(better, partings)
