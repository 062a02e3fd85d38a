"""How contacts meet the joints: their Jacobians, and their sums as the solver needs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from surefoot.dynamics import algebra, cone, smooth
from surefoot.dynamics.algebra import Array, symmetric
from surefoot.dynamics.cone import Cost
from surefoot.dynamics.data import Contacts, Data, Model
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import Table, Variable, zeros


def spatial_axes(frame: Array, pos: Array, dim: int) -> Array:
    """`[dim, 6]`: takes a body's motion to the contact's, and the contact's force to the body's."""
    forces = [algebra.wrench(pos, axis, zeros(3)) for axis in frame]
    return np.array([*forces, *np.hstack([frame, zeros(3, 3)])][:dim], object)


class ContactCosts(ABC):
    """Each contact keeps what it misses of its `aref`, and how a step changes that."""

    def __init__(self, m: Model, d: Data, contacts: Contacts) -> None:
        self._m, self._d, self._dim, self._records = m, d, contacts.dim, contacts.records
        self._bodies = m.geom_bodyid[np.array([pair.geoms for pair in contacts.pairs])]
        self._prepare()
        velocity, guess = self._times(d.qvel), self._times(d.qacc_warmstart)
        with self._records.each() as index:
            miss = guess(index) + velocity(index) * self._records.get(index, "damping")
            miss[0] -= self._records.get(index, "pull")
            self._records.set(index, miss=miss)

    def aim(self, way: Array) -> None:
        rate = self._times(way)
        with self._records.each() as index:
            self._records.set(index, rate=rate(index))

    def add_along(self, derivatives: Variable, step: Scalar) -> None:
        """Add the two derivatives of the costs, after a step of that length."""
        with self._records.each() as index:
            rate = self._records.get(index, "rate")
            derivatives.add(self._cost(index, rate * step).along(rate))

    def move(self, step: Scalar) -> None:
        with self._records.each() as index:
            miss, rate = (self._records.get(index, name) for name in ("miss", "rate"))
            self._records.set(index, miss=miss + rate * step)

    def gradient(self, all_stick: Scalar) -> Array:
        """By `qacc`. Each contact's `force` is brought up to date."""
        self._all_stick = all_stick
        return self._gradient()

    @abstractmethod
    def hessian(self) -> Array:
        """Of the same costs as the last gradient."""

    @abstractmethod
    def _gradient(self) -> Array: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _times(self, rates: Array) -> Callable[[Scalar], Array]:
        """Gives a contact's Jacobian times these rates of the dofs."""

    def _cost(self, index: Scalar, change: Array | None = None) -> Cost:
        miss, weight, friction = (
            self._records.get(index, x) for x in ("miss", "weight", "friction")
        )
        if change is None:
            return cone.contact_cost(self._m, miss, weight, friction, self._all_stick)
        return cone.contact_cost(self._m, miss + change, weight, friction, False)

    def _slope(self, index: Scalar) -> Array:
        slope = self._cost(index).slope
        self._records.set(index, force=-slope)
        return slope

    def _axes(self, index: Scalar, shift: Array | float = 0.0) -> Array:
        frame, pos = (self._records.get(index, name) for name in ("frame", "pos"))
        return spatial_axes(frame, pos + shift, self._dim)


class GroundedCosts(ContactCosts):
    """A body's contacts add up to one 6 x 6 matrix, which passes down the tree like an inertia."""

    def _gradient(self) -> Array:
        sums = Variable(self._d.program, zeros(6), len(self._touching))
        with self._records.each() as index:
            sums.add(self._slope(index) @ self._axes(index), self._place(index))
        wrenches = {body: sums.get(place) for place, body in enumerate(self._touching)}
        return smooth.joint_forces(self._m, self._d, wrenches)

    def hessian(self) -> Array:
        sums = Variable(self._d.program, zeros(6, 6), len(self._touching))
        with self._records.each() as index:
            sums.add(self._cost(index).hessian(self._axes(index)), self._place(index))
        weights = {body: symmetric(sums.get(place)) for place, body in enumerate(self._touching)}
        return smooth.joint_matrix(self._m, self._d, weights)

    def _prepare(self) -> None:
        self._touching, places = np.unique(self._bodies[:, 1], return_inverse=True)
        self._places = Table(self._d.program, places)

    def _times(self, rates: Array) -> Callable[[Scalar], Array]:
        motions = smooth.body_motions(self._m, self._d, rates)[self._touching]
        table = Table(self._d.program, motions)
        return lambda index: self._axes(index) @ table[self._place(index)]

    def _place(self, index: Scalar) -> Scalar:
        return self._places[self._records.get(index, "pair")]


class CoupledCosts(ContactCosts):
    """Contacts between moving bodies join branches, so each keeps a whole Jacobian."""

    touching: Scalar
    """The lanes that have any."""

    def _gradient(self) -> Array:
        total = Variable(self._d.program, zeros(self._m.nv))
        with self._records.each() as index:
            total.add(self._slope(index) @ self._records.get(index, "jacobian"))
        return total.get()

    def hessian(self) -> Array:
        total = Variable(self._d.program, zeros(self._m.nv, self._m.nv))
        with self._records.each() as index:
            total.add(self._cost(index).hessian(self._records.get(index, "jacobian")))
        return symmetric(total.get()) * self._may_couple

    def _prepare(self) -> None:
        m, d, records = self._m, self._d, self._records
        moved_by = np.array([np.isin(range(m.nv), m.chain(body)) for body in range(m.nbody)], float)
        signs = moved_by[self._bodies[:, 1]] - moved_by[self._bodies[:, 0]]
        self._may_couple = 1.0 * (np.abs(signs.T) @ np.abs(signs) > 0)
        table = Table(d.program, np.hstack([d.origin[self._bodies[:, 1]], signs]))
        touching = Variable(d.program, False)
        with records.each() as index:
            home, sign = np.split(table[records.get(index, "pair")], [3])
            each = zip(d.origin[m.dof_bodyid], d.cdof, strict=True)
            columns = [self._axes(index, home - origin) @ motion for origin, motion in each]
            records.set(index, jacobian=np.transpose(columns) * sign)
            touching.add(records.get(index, "active"))
        self.touching = touching.get()

    def _times(self, rates: Array) -> Callable[[Scalar], Array]:
        return lambda index: self._records.get(index, "jacobian") @ rates
