"""A ball or a capsule against a box. All is worked out in the box's own frame."""

import dataclasses
import functools
import itertools

import mujoco
import numpy as np

from surefoot.dynamics.algebra import Array, cross, norm, unit, vector
from surefoot.dynamics.primitives import Meeting, nearest_points
from surefoot.lanes.functions import clip, elementwise, fabs, maximum, minimum, where
from surefoot.lanes.program import Program, Scalar
from surefoot.lanes.tables import Table, Variable

_LIFTS_CAPSULES = mujoco.mj_version() >= 4_001_000
"""MuJoCo now lifts a capsule whose axis is in the box out by the shortest way, to find where it
touches. It used to lift each of the capsule's two balls by itself."""
_GRAZING, _PARALLEL = 1e-5, 1e-4
"""A gap in metres, and an angle, that are too small for float32 to take a direction from."""
_EDGES = [x for x in itertools.product([-1.0, 0.0, 1.0], repeat=3) if x.count(0) == 1]
"""The middle of each, for a box whose half sides are 1."""


def box_capsule(meeting: Meeting) -> None:
    """A capsule touches as a ball at one or two points of its axis."""
    box, capsule, radius = meeting.first, meeting.second, meeting.second.size[0]
    middle, half = (capsule.pos - box.pos) @ box.mat, capsule.mat[:, 2] * capsule.size[1] @ box.mat
    is_ball = len(capsule.ends) == 1
    lifts_whole = _LIFTS_CAPSULES and not is_ball
    whole = _lift(middle, half, box.size, radius) if lifts_whole else np.zeros(3)
    middle = middle + whole

    def touch(centre: Array, only: Scalar = True) -> Scalar:
        own = np.zeros(3) if lifts_whole else _lift(centre, np.zeros(3), box.size, radius)
        away = centre + own - (on_box := clip(centre + own, -box.size, box.size))
        gap, normal, depth = norm(away) - radius, unit(away), norm(whole + own)
        pos = box.pos + box.mat @ (on_box + (normal * gap - whole - own) / 2)
        meeting.report(gap - depth, pos, box.mat @ normal, only=only)
        return gap - depth < meeting.margin

    if is_ball:
        touch(middle)
        return
    first, on_box, side = _nearest(meeting.program, middle, half, box.size)
    # The other point is as far along as the axis stays over the face, or beside the edge, that it
    # lies flattest against. An axis that points at an edge or a corner has none.
    outward, faces = side * half, fabs(side).sum()
    sign = where(where(faces < 2, first, outward @ fabs(half)) < 0, 1.0, -1.0)
    is_free = where(faces < 2, side, maximum(outward * sign, 0.0))
    leaves = where(is_free, np.inf, stretch_within(on_box, half * sign, box.size)[1])
    travel = functools.reduce(minimum, leaves, 1 - first * sign)
    has_second = where(faces < 2, faces > 0, fabs(outward.sum()) < fabs(outward).sum())
    flattest = functools.reduce(minimum, where(side, fabs(half), np.inf))
    is_unclear = (faces > 1) & (flattest < _PARALLEL * capsule.size[1])
    meeting.give_up(touch(middle + half * first) & is_unclear)
    touch(middle + half * (first + sign * travel), has_second)


def capsule_box(meeting: Meeting) -> None:
    def report(dist: Scalar, pos: Array, normal: Array, only: Scalar) -> None:
        meeting.report(dist, pos, -normal, only=only)

    capsule, box = meeting.first, meeting.second
    box_capsule(dataclasses.replace(meeting, first=box, second=capsule, report=report))


def stretch_within(start: Array, way: Array, size: Array) -> tuple[Array, Array]:
    """For each axis, the multiples of `way` between which a line lies within `size` of 0."""
    rate = 1 / where(elementwise(lambda x: fabs(x) < 1e-9)(way), 1e-9, way)
    return -start * rate - size * fabs(rate), -start * rate + size * fabs(rate)


def _lift(middle: Array, half: Array, size: Array, radius: Scalar) -> Array:
    """The shortest move that takes a capsule out of the box, if its axis is in it. Else 0."""
    depth, out = np.inf, np.zeros(3)
    for way in [*np.eye(3), *(unit(cross(x, half)) for x in np.eye(3) if half.dtype == object)]:
        own = size @ fabs(way) + fabs(half @ way) - fabs(middle @ way)
        out = where(own < depth, way * where(middle @ way < 0, -1.0, 1.0), out)
        depth = minimum(own, depth)
    return out * where(depth > -_GRAZING, depth + radius, 0.0)


def _nearest(
    program: Program, middle: Array, half: Array, size: Array
) -> tuple[Scalar, Array, Array]:
    """Where a segment is nearest to the box, from -1 to 1, the box's point, and that point's faces.

    Either an end is over a face, or the segment is nearest to an edge. A face is 1 or -1, under
    its axis.
    """
    best, edges = Variable(program, vector(np.inf, *np.zeros(7))), Table(program, _EDGES)

    def consider(point: Array, on_box: Array, most_faces: int) -> None:
        on_face = fabs(on_box) - size * (1 - 1e-6)
        side = elementwise(lambda x, y: where(x < 0, 0.0, where(y < 0, -1.0, 1.0)))(on_face, on_box)
        found = vector(
            norm(point - on_box), (point - middle) @ half / (half @ half), *on_box, *side
        )
        is_best = (found[0] < best.get()[0]) & (fabs(side).sum() <= most_faces)
        best.set(where(is_best, found, best.get()))

    for end in (middle - half, middle + half):
        consider(end, clip(end, -size, size), most_faces=1)
    with program.count(len(_EDGES)) as index:
        edge = edges[index]
        on_edge, point = nearest_points(edge * size, (1 - fabs(edge)) * size, middle, half)
        consider(point, on_edge, most_faces=3)
    _, (along,), on_box, side = np.split(best.get(), [1, 2, 5])
    return along, on_box, side
