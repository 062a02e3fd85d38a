"""The contacts of two shapes, at the points that MuJoCo's own routines choose."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.dynamics.algebra import TINY, Array, cross, norm, unit, vector
from surefoot.dynamics.data import Model
from surefoot.lanes.functions import clip, fabs, maximum, where
from surefoot.lanes.program import Program, Scalar, is_zero


@dataclasses.dataclass
class Shape:
    """A geom where it now is. A ball is a capsule of no length."""

    pos: Array
    mat: Array
    size: Array
    aabb: Array
    """The centre and the half sides of its bounding box, in its own frame."""
    asset: int
    """Its mesh or its height field."""

    @property
    def ends(self) -> list[Array]:
        half = self.mat[:, 2] * self.size[1]
        return [self.pos] if is_zero(self.size[1]) else [self.pos + half, self.pos - half]


@dataclasses.dataclass
class Meeting:
    """What a collider is given. Normals point from the first shape to the second."""

    model: Model
    program: Program
    first: Shape
    second: Shape
    margin: Scalar
    most_contacts: int
    report: Callable[..., None]
    """Takes a contact's (dist, pos, normal), and perhaps a `tangent`, or a mask `only`."""
    give_up: Callable[[Scalar], None]
    """Takes a mask of the lanes whose contacts are for C MuJoCo to find."""

    @property
    def up(self) -> Array:
        return self.first.mat[:, 2]

    def height(self, point: Array) -> Scalar:
        """Above the first shape, which is a plane."""
        return (point - self.first.pos) @ self.up

    def touch_plane(self, point: Array, radius: Scalar = 0.0, **more: Any) -> None:
        dist = self.height(point) - radius
        self.report(dist, point - self.up * (radius + dist / 2), self.up, **more)


def plane_capsule(meeting: Meeting) -> None:
    capsule = meeting.second
    tangent = None if len(capsule.ends) == 1 else capsule.mat[:, 2]
    for end in capsule.ends:
        meeting.touch_plane(end, capsule.size[0], tangent=tangent)


def plane_box(meeting: Meeting) -> None:
    box = meeting.second
    for corner in np.array(np.meshgrid(*[[-1.0, 1.0]] * 3)).reshape(3, -1).T:
        offset = box.mat @ (corner * box.size)
        meeting.touch_plane(box.pos + offset, only=offset @ meeting.up <= 0)


def plane_cylinder(meeting: Meeting) -> None:
    """The lowest point of each rim, and two more that make a triangle on the lower one."""
    cylinder = meeting.second
    up = meeting.up @ cylinder.mat
    (x, y), half = unit(-up[:2]) * cylinder.size[0], cylinder.size[1]
    lower = where(up[2] > 0, -half, half)
    points = [(x, y, lower), (x, y, -lower)]
    points += [(-x / 2 - k * y, -y / 2 + k * x, lower) for k in (0.75**0.5, -(0.75**0.5))]
    for point in points:
        meeting.touch_plane(cylinder.pos + cylinder.mat @ vector(*point))


def plane_ellipsoid(meeting: Meeting) -> None:
    shape = meeting.second
    lowest = unit(-(meeting.up @ shape.mat) * shape.size) * shape.size
    meeting.touch_plane(shape.pos + shape.mat @ lowest)


def capsule_capsule(meeting: Meeting) -> None:
    a, b = meeting.first, meeting.second
    on_a, on_b = nearest_points(a.pos, a.mat[:, 2] * a.size[1], b.pos, b.mat[:, 2] * b.size[1])
    normal, dist = unit(on_b - on_a), norm(on_b - on_a) - a.size[0] - b.size[0]
    meeting.report(dist, on_a + normal * (a.size[0] + dist / 2), normal)
    sine = cross(a.mat[:, 2], b.mat[:, 2])
    if len(a.ends) == len(b.ends) == 2:  # side by side, they have no one nearest point
        meeting.give_up((dist < meeting.margin) & (sine @ sine < 1e-6))


def nearest_points(a: Array, half_a: Array, b: Array, half_b: Array) -> tuple[Array, Array]:
    """Of two segments, each given by its middle and the way from there to one end."""

    def toward(point: Array, middle: Array, half: Array) -> Array:
        return middle + half * clip((point - middle) @ half / maximum(half @ half, TINY), -1, 1)

    across = cross(half_b, cross(half_a, half_b))
    on_a = a + half_a * clip((b - a) @ across / maximum(half_a @ across, TINY), -1, 1)
    on_b = toward(on_a, b, half_b)
    return toward(on_b, a, half_a), on_b


def bounding_boxes(meeting: Meeting) -> None:
    """For any other pair: C MuJoCo takes the step, unless a face of either box parts the two."""

    def gaps(a: Shape, b: Shape) -> Array:
        apart = (b.pos + b.mat @ b.aabb[:3] - a.pos) @ a.mat - a.aabb[:3]
        return fabs(apart) - a.aabb[3:] - fabs(a.mat.T @ b.mat) @ b.aabb[3:]

    a, b = meeting.first, meeting.second
    meeting.give_up(functools.reduce(maximum, [*gaps(a, b), *gaps(b, a)]) < meeting.margin)
