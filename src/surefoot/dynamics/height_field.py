"""Balls and capsules on a height field, which is two upright prisms for each cell of its grid."""

import functools
import math
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, cross, norm, unit, vector
from surefoot.dynamics.primitives import Meeting, nearest_points
from surefoot.lanes.functions import (
    clip,
    elementwise,
    equal,
    fabs,
    floor,
    maximum,
    minimum,
    negation,
    where,
)
from surefoot.lanes.program import Scalar, cast
from surefoot.lanes.tables import Records, Table, Variable, zeros

_TRIANGLES = [[(0, 0), (1, 0), (1, 1)], [(0, 0), (1, 1), (0, 1)]]
"""The corners of a cell's two triangles, anticlockwise."""
MERGES_TOUCHES = mujoco.mj_version() >= 4_002_000
"""MuJoCo used to make a contact with each prism. Now it makes about one for each hollow of the
ground. So do we, but by a simpler rule, and so not always at the same points."""
_LEVEL, _PROBE = 2e-5, 2e-3
"""The rise that counts as none, and the distance at which to look for one, in metres."""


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
    """Lanes touch different prisms, so each reports its own from the deepest on, with no gaps."""
    program, field, capsule = meeting.program, meeting.first, meeting.second
    touches, count = _touches(meeting, grid := _Grid(meeting)), Variable(program, 0)
    with program.loop() as again_if:
        deepest = Variable(program, vector(math.inf, *zeros(9)))
        place = Variable(program, 0)
        with touches.each() as index:
            touch = touches.get(index, "touch")
            is_deeper = touches.get(index, "waits") & (touch[0] < deepest.get()[0])
            deepest.set(where(is_deeper, touch, deepest.get()))
            place.set(where(is_deeper, index, place.get()))
        (dist,), point, normal, top = np.split(deepest.get(), [1, 4, 7])
        if MERGES_TOUCHES:  # a seam is no edge, if the ground goes on rising toward the shape
            beside = grid.ends[0][:2] + point[:2] + unit(normal[:2]) * _PROBE
            rise = vector(*beside, grid.height_at(beside)) - grid.ends[0] - point
            normal = where(rise @ normal < _LEVEL, normal, top)
        pos = capsule.ends[0] + field.mat @ (point + normal * (dist / 2))
        meeting.report(dist, pos, field.mat @ normal)
        with touches.each() as index:
            is_done = equal(index, place.get())
            if MERGES_TOUCHES:  # with those at the same point, and those on the same plane
                _, other, _, other_top = np.split(touches.get(index, "touch"), [1, 4, 7])
                is_done |= (norm(other - point) < _LEVEL) | (norm(other_top - top) < 1e-3)
            touches.set(index, waits=touches.get(index, "waits") & negation(is_done))
        count.add(found := dist < math.inf)
        again_if(found)
    meeting.give_up(count.get() > mujoco.mjMAXCONPAIR)


class _Grid:
    """The heights, and the shape's `ends` from the field's first corner."""

    def __init__(self, meeting: Meeting) -> None:
        field, self._program = meeting.first, meeting.program
        self._heights = meeting.model.nominal.hfield(field.asset).data * np.float32(field.size[2])
        self.cells = np.array(self._heights.shape[::-1]) - 1
        self.cell, corner = 2 * field.size[:2] / self.cells, [*field.size[:2], 0]
        self.ends = [(end - field.pos) @ field.mat + corner for end in meeting.second.ends]

    def cell_at(self, point: Array) -> Array:
        """It may lie beyond the field."""
        return vector(*[cast(x, int) for x in floor(point[:2] / self.cell)])

    def corners(self, at: Array) -> Array:
        """The heights `[x, y]` of a cell's four."""
        width, heights = self._heights.shape[1], self._heights.ravel()
        places = at[1] * width + at[0] + np.array([[0, width], [1, width + 1]])
        return elementwise(lambda place: self._program.look_up(heights, place))(places)

    def height_at(self, point: Array) -> Scalar:
        tops = self.corners(at := clip(self.cell_at(point), 0, self.cells - 1))
        x, y = point / self.cell - at
        side = where(x > y, tops[1, 0], tops[0, 1])
        return (
            tops[0, 0] + (side - tops[0, 0]) * maximum(x, y) + (tops[1, 1] - side) * minimum(x, y)
        )


def _touches(meeting: Meeting, grid: _Grid) -> Records:
    """The distance, the point, the normal and the top's normal, for each prism that is touched.

    Each lane goes over the cells beneath it. Points are on the prism, from the shape's first end.
    """
    program, field, capsule = meeting.program, meeting.first, meeting.second
    ends, cell, reach = grid.ends, grid.cell, capsule.size[0] + meeting.margin
    low, high = minimum(ends[0], ends[-1]) - reach, maximum(ends[0], ends[-1]) + reach
    first = clip(grid.cell_at(low), 0, grid.cells)
    count = clip(grid.cell_at(high) + 1, 0, grid.cells) - first
    is_sane = (high - low).sum() < 8 * (capsule.size[1] + reach)  # else it might span the field
    count, touches = where(is_sane, count, 0), Records(program, meeting.most_contacts)
    with program.count(count[1]) as row, program.count(count[0]) as column:
        inside = (row < count[1]) & (column < count[0])
        at = minimum(first + vector(column, row), grid.cells - 1)
        corner = vector(*at * cell, 0.0)  # from which all is measured, for precision
        near, tops = [end - corner for end in ends], grid.corners(at)
        inside &= _lowest_over(near, cell, reach) - reach < functools.reduce(maximum, tops.flat)
        with program.when(inside):
            both = [[(*cell * x, tops[x]) for x in triangle] for triangle in _TRIANGLES]
            triangles = Table(program, both)
            with program.count(2) as half:
                prism = _Prism(triangles[half])
                faces = [prism.parting(near, *face) for face in prism.faces]
                with program.when(close := inside & (_widest(faces).gap < reach)):
                    gap, normal, point = prism.nearest(near, faces)
                    touch = vector(
                        gap - capsule.size[0],
                        *point - normal * gap - near[0],
                        *normal,
                        *faces[0].normal,
                    )
                    with program.when(waits := close & (gap < reach)):
                        touches.append(touch=touch, waits=waits)
    is_deep = low[2] + reach < -field.size[3] / 2  # so it may be nearer the prisms' feet
    meeting.give_up((count[0] > 0) & (count[1] > 0) & is_deep)
    return touches


def _lowest_over(ends: list[Array], cell: Array, reach: Scalar) -> Scalar:
    """The least height of the part of a segment that comes within reach of a cell's sides."""
    if len(ends) == 1:
        return ends[0][2]
    start, way = ends[0], ends[1] - ends[0]
    rate = 1 / where(elementwise(lambda x: fabs(x) < 1e-9)(way[:2]), 1e-9, way[:2])
    sides = (-reach - start[:2]) * rate, (cell + reach - start[:2]) * rate
    first = functools.reduce(maximum, minimum(*sides), 0.0)
    last = functools.reduce(minimum, maximum(*sides), 1.0)
    return where(first <= last, start[2] + minimum(way[2] * first, way[2] * last), math.inf)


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
        widest = _widest(partings)
        if MERGES_TOUCHES and len(ends) == 1:  # a sunken ball leaves by the top, and not by a wall
            return Parting(*[where(widest.gap < 0, *x) for x in zip(faces[0], widest, strict=True)])
        return widest


def _widest(partings: list[Parting], least: bool = False) -> Parting:
    def better(a: Parting, b: Parting) -> Parting:
        takes_b = b.gap < a.gap if least else b.gap > a.gap
        return Parting(*[where(takes_b, y, x) for x, y in zip(a, b, strict=True)])

    return functools.reduce(better, partings)
