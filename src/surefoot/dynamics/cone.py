"""The cost of each kind of constraint, as a function of the acceleration that it misses.

The slope of a cost is the constraint's force, negated.
"""

from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.dynamics.algebra import TINY, Array, symmetric, vector
from surefoot.dynamics.data import Model, Row
from surefoot.lanes.functions import clip, sqrt, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import zeros


class Cost(NamedTuple):
    """The first and second derivatives at a point."""

    slope: Array
    curves: list[tuple[Scalar, Array]]
    """The Hessian is the sum of `weight * outer(way, way)` over these."""

    def along(self, way: Array) -> Array:
        """The two derivatives along a line."""
        bends = [(weight, own @ way) for weight, own in self.curves]
        return vector(self.slope @ way, sum(weight * x * x for weight, x in bends))

    def hessian(self, jacobian: Array) -> Array:
        """In the coordinates that `jacobian` takes to the constraint's."""
        ways = [(weight, own @ jacobian) for weight, own in self.curves]
        return symmetric(np.sum([np.outer(way * weight, way) for weight, way in ways], 0))


def row_cost(row: Row, miss: Scalar) -> Cost:
    pull = row.weight * miss
    inside = (row.low == -np.inf or row.low < pull) & (row.high == np.inf or pull < row.high)
    return Cost(
        vector(clip(pull, row.low, row.high)), [(where(inside, row.weight, 0.0), np.ones(1))]
    )


def contact_cost(m: Model, miss: Array, weight: Scalar, friction: Array, sticks: Scalar) -> Cost:
    """The first entry of `miss` is along the normal. The rest are sliding, spinning and rolling.

    Where `sticks` is set, the contact holds whatever force that takes.
    """
    if not len(friction):
        return row_cost(Row(zeros(0), 0.0, weight, high=0.0), miss[0])
    is_elliptic = m.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC.value
    return (_elliptic if is_elliptic else _pyramidal)(
        miss, weight, friction, m.opt.impratio, sticks
    )


def _pyramidal(
    miss: Array, weight: Scalar, friction: Array, impratio: float, sticks: Scalar
) -> Cost:
    """Each edge of the pyramid pushes by itself. Without friction, two edges share the normal."""
    square = friction[0] * friction[0]
    weight = weight / where(square > 0, 2 / impratio * square * (1 + square), 2.0)
    slope, curves, axes = zeros(len(miss)), [], np.eye(len(miss))
    for k, mu in enumerate(friction, 1):
        own = weight if k == 1 else where(mu > 0, weight, 0.0)
        for edge in (axes[0] + axes[k] * mu, axes[0] - axes[k] * mu):
            curves.append((pushing := where(sticks | (edge @ miss < 0), own, 0.0), edge))
            slope = slope + edge * (pushing * (edge @ miss))
    return Cost(slope, curves)


def _elliptic(
    miss: Array, weight: Scalar, friction: Array, impratio: float, sticks: Scalar
) -> Cost:
    """The contact sticks, slips with its force on the cone's surface, or lets go."""
    mu = where(friction[0] > 0, friction[0], 1.0) / impratio**0.5
    scales = friction / mu
    slip = miss[1:] * scales
    size = sqrt(slip @ slip + TINY)
    outward = slip * scales / size
    sticks, excess = sticks | (mu * miss[0] + size <= 0), miss[0] - mu * size
    slipping = where(excess < 0, where(sticks, 0.0, weight / (1 + mu * mu)), 0.0)
    stuck, push = where(sticks, weight, 0.0), slipping * excess
    sideways = stuck - push * mu / size  # the stiffness across the direction of the slip
    slope = vector(stuck * miss[0] + push, *slip * scales * sideways)
    axes, turning = np.eye(len(miss)), stuck - sideways
    curves = [
        (stuck, axes[0]),
        (slipping, vector(1.0, *-outward * mu)),
        (turning, vector(0.0, *outward)),
    ]
    return Cost(slope, curves + [(sideways * x * x, axes[k]) for k, x in enumerate(scales, 1)])
