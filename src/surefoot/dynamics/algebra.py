"""Rotations, spatial vectors and sparse solves, on arrays of `Value`s and numbers.

A spatial vector is (angular, linear), along the world's axes and about the origin of a body's tree.
"""

import math

import numpy as np

from surefoot.lanes.functions import arctan2, maximum, sincos, sqrt, where
from surefoot.lanes.program import Scalar, is_zero
from surefoot.lanes.tables import zeros

Array = np.ndarray
TINY = 1e-30
"""Keeps a quotient finite where its value does not matter."""


def vector(*parts: Scalar) -> Array:
    return np.array(parts, object)


def cross(a: Array, b: Array) -> Array:
    return vector(a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0])


def skew(v: Array) -> Array:
    """The matrix of `cross(v, ...)`."""
    return np.array([[0.0, -v[2], v[1]], [v[2], 0.0, -v[0]], [-v[1], v[0], 0.0]], object)


def norm(v: Array) -> Scalar:
    return sqrt(v @ v)


def unit(v: Array, otherwise: Array | None = None) -> Array:
    """`v` at length 1. If it has no length, the first axis, or `otherwise`."""
    square = v @ v
    fallback = np.eye(len(v))[0] if otherwise is None else otherwise
    return where(square > TINY, v / sqrt(maximum(square, TINY)), fallback)


def symmetric(matrix: Array) -> Array:
    """Its lower triangle, mirrored, so that the upper one need not be computed."""
    return np.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def rounded(constants: Array) -> Array:
    """With the dust that a model's compiler leaves taken for 0 or 1, which then fold."""
    return np.where(np.abs(constants - np.rint(constants)) < 1e-12, np.rint(constants), constants)


def long_sum(large: Array, small: Array) -> Array:
    """Their sum, and what rounding took from it (Kahan), as two parts of one float64."""
    total = large + small
    cutter = total * 2.0**-20
    rest = (small - (total - large) + cutter) - cutter
    nearest = total + rest
    return np.array([nearest, rest - (nearest - total)])


def quat_product(p: Array, q: Array) -> Array:
    return vector(p[0] * q[0] - p[1:] @ q[1:], *q[1:] * p[0] + p[1:] * q[0] + cross(p[1:], q[1:]))


def conjugate(q: Array) -> Array:
    return q * np.array([1.0, -1, -1, -1])


def quat_matrix(q: Array) -> Array:
    turn = skew(q[1:])
    matrix = np.eye(3) + 2 * (turn * q[0] + turn @ turn)
    return rounded(matrix.astype(float)) if q.dtype == float else matrix


def hinge_matrix(axis: Array, angle: Scalar) -> Array:
    (sin, cos), along = sincos(angle), np.outer(axis, axis)
    return along + (np.eye(3) - along) * cos + skew(axis) * sin


def quat_exp(rotation: Array) -> Array:
    """The quaternion of a rotation vector."""
    angle = sqrt(rotation @ rotation + TINY)
    sin, cos = sincos(angle / 2)
    return vector(cos, *rotation * (sin / angle))


def quat_log(q: Array) -> Array:
    """The shortest rotation vector of a quaternion."""
    sin = sqrt(q[1:] @ q[1:] + TINY)
    angle = 2 * arctan2(sin, q[0])
    return q[1:] * (where(angle > math.pi, angle - 2 * math.pi, angle) / sin)


def cross_motion(v: Array, m: Array) -> Array:
    return vector(*cross(v[:3], m[:3]), *cross(v[:3], m[3:]) + cross(v[3:], m[:3]))


def cross_force(v: Array, f: Array) -> Array:
    return vector(*cross(v[:3], f[:3]) + cross(v[3:], f[3:]), *cross(v[:3], f[3:]))


def motion_at(v: Array, point: Array) -> Array:
    """The same motion, about another point."""
    return vector(*v[:3], *v[3:] + cross(v[:3], point))


def wrench(point: Array, force: Array, torque: Array) -> Array:
    """The spatial force of a force at a point and a torque."""
    return vector(*torque + cross(point, force), *force)


def spatial_inertia(mass: Scalar, centre: Array, about_centre: Array) -> Array:
    lever = skew(centre * mass)
    turning = symmetric(about_centre - lever @ skew(centre))
    return np.block([[turning, lever], [lever.T, np.eye(3) * mass]])


class Factors:
    """A positive definite matrix as L'DL. From the leaves to the root, a tree's gains no entry."""

    def __init__(self, matrix: Array) -> None:
        rest, size = matrix.astype(object), len(matrix)
        self._lower, self._inverse = zeros(size, size), zeros(size)
        for k in reversed(range(size)):
            self._inverse[k] = 1 / rest[k, k]
            above = [i for i in range(k) if not is_zero(rest[k, i])]
            for count, i in enumerate(above, 1):
                self._lower[k, i] = rest[k, i] * self._inverse[k]
                rest[i, above[:count]] -= rest[k, above[:count]] * self._lower[k, i]

    def solve(self, right: Array) -> Array:
        x = self._toward_root(right) * self._inverse
        for k in range(len(x)):
            x[k + 1 :] -= self._lower[k + 1 :, k] * x[k]
        return x

    def inverse_form(self, x: Array) -> Array:
        """Terms that add up to `x @ solve(x)`, in each tree by itself, for half the work."""
        half = self._toward_root(x)
        return half * self._inverse * half

    def _toward_root(self, x: Array) -> Array:
        x = x.astype(object)
        for k in reversed(range(len(x))):
            x[:k] -= self._lower[k, :k] * x[k]
        return x


def eliminate(matrix: Array, right: Array) -> Array:
    """Solves a small system that is not symmetric, but nearly positive definite."""
    rows = np.column_stack([matrix, right])
    for k in range(len(rows)):
        pivot = rows[k] / rows[k, k]
        rows -= np.outer(rows[:, k], pivot)
        rows[k] = pivot
    return rows[:, -1]
