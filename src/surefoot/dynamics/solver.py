"""Finds the accelerations, by Newton's method on MuJoCo's convex cost.

That cost is `(qacc - free)' M (qacc - free) / 2` plus the constraints'. So it curves at least as M
does, and the gradient `g` bounds the error: `error' M error <= g' inv(M) g`. A lane stops on that
bound alone. Elliptic cones now and then need dozens of iterations, and an answer that is cut short
can be far off. So a lane that runs out of them gives up.

The first step supposes that every contact sticks. That shows which way each would slip, which saves
a third of the work under elliptic cones.

A lane that has stopped takes steps of length 0, so it does not depend on its neighbours.
"""

import functools

import numpy as np

from surefoot.dynamics.algebra import Array, Factors
from surefoot.dynamics.cone import Cost, row_cost
from surefoot.dynamics.contacts import ContactCosts, CoupledCosts, GroundedCosts
from surefoot.dynamics.data import Data, Model
from surefoot.lanes.functions import fabs, minimum, negation, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import Variable, zeros

_ITERATIONS, _LINE_ITERATIONS = 40, 12
_TOLERANCE = 1e-8
"""The cost that may remain, for each dof's unit of inertia. It is MuJoCo's default."""
_RELATIVE_TOLERANCE = 5e-5
"""The share of the constraints' force that the gradient may be as well, since float32 rounds."""
_STALLED_GAIN, _STALLED_TOLERANCE = 1e3, 1e6
"""Rounding in the stiffest contacts can keep the gradient above that, though the answer is as good
as found. If Newton's method expects to gain under the first of these multiples of the tolerance,
and then gains under one, the bound may stay at the second."""
_LINE_TOLERANCE = 0.1


def solve(m: Model, d: Data) -> None:
    program = d.program
    grounded = GroundedCosts(m, d, d.grounded) if d.grounded else None
    coupled = CoupledCosts(m, d, d.coupled) if d.coupled else None
    contacts: list[ContactCosts] = [costs for costs in (grounded, coupled) if costs]
    if not (contacts or d.rows):
        d.qacc = d.M_factors.solve(d.qfrc_smooth)
        d.qfrc_constraint = d.qfrc_implied = zeros(m.nv)
        return
    guess = np.array([d.qacc_warmstart, d.M @ d.qacc_warmstart - d.qfrc_smooth])
    estimate, iteration = Variable(program, guess), Variable(program, 0)
    stalled = Variable(program, False)
    with program.loop() as again_if:
        d.qacc, d.qfrc_implied = estimate.get()
        rows = [(x.jacobian[None], row_cost(x, x.jacobian @ d.qacc - x.aref)) for x in d.rows]
        slopes = sum((cost.slope @ jacobian for jacobian, cost in rows), zeros(m.nv))
        first = bool(contacts) and iteration.get() < 1
        d.qfrc_constraint = -sum((costs.gradient(first) for costs in contacts), slopes)
        gradient = d.qfrc_implied - d.qfrc_constraint
        error, allowed = _errors(m, d, gradient)
        excess = (error / allowed).sum() * where(stalled.get(), 1 / _STALLED_TOLERANCE, 1.0)
        unsolved = ((excess > 1) | first) & (iteration.get() < _ITERATIONS)
        with program.when(unsolved):
            way = where(unsolved, _direction(d, rows, grounded, coupled, gradient, unsolved), 0.0)
            change = np.array([way, d.M @ way])
            for costs in contacts:
                costs.aim(way)
            descent, is_true = -gradient @ way, unsolved & negation(first)
            gains = descent > functools.reduce(minimum, allowed)
            step = _line_search(d, contacts, change, descent, is_true & gains)
            expected = descent / allowed.sum()
            stalled.add(is_true & (expected < _STALLED_GAIN) & (expected * step < 1))
            for costs in contacts:
                costs.move(step)
            estimate.add(change * step)
            iteration.add(1)
        again_if(unsolved)
    d.gave_up |= negation(excess <= 1)


def _errors(m: Model, d: Data, gradient: Array) -> tuple[Array, Array]:
    """The bound on each tree's error, and what is allowed. So a light one is solved as well."""
    in_tree = 1.0 * (m.dof_treeid == np.arange(m.ntree)[:, None])
    rounding = _RELATIVE_TOLERANCE**2 * d.M_factors.inverse_form(d.qfrc_implied)
    allowed = 2 * _TOLERANCE * m.nominal.dof_M0 + rounding
    return in_tree @ d.M_factors.inverse_form(gradient), in_tree @ allowed


def _direction(
    d: Data,
    rows: list[tuple[Array, Cost]],
    grounded: GroundedCosts | None,
    coupled: CoupledCosts | None,
    gradient: Array,
    unsolved: Scalar,
) -> Array:
    """Newton's. Only lanes in which two moving bodies touch need the dearer, fuller factors."""
    hessian = d.M + grounded.hessian() if grounded else d.M.copy()
    for jacobian, cost in rows:
        own = [dof for dof, entry in enumerate(jacobian[0]) if entry != 0]
        hessian[np.ix_(own, own)] += cost.hessian(jacobian[:, own])
    way = Factors(hessian).solve(-gradient)
    if coupled is None:
        return way
    chosen = Variable(d.program, way)
    with d.program.when(coupled.touching & unsolved):
        fuller = Factors(hessian + coupled.hessian()).solve(-gradient)
        chosen.set(where(coupled.touching, fuller, chosen.get()))
    return chosen.get()


def _line_search(
    d: Data, contacts: list[ContactCosts], change: Array, descent: Scalar, wanted: Scalar
) -> Scalar:
    """How far to go for the least cost. Newton's method again, kept within a bracket. Else 1."""
    way, pushed = change
    search = Variable(d.program, np.array([1.0, 0.0, np.inf]))
    iteration = Variable(d.program, 0)
    with d.program.loop() as again_if:
        step, short, long = search.get()
        own = np.array([way @ d.qfrc_implied + step * (way @ pushed), way @ pushed], object)
        for row in d.rows:
            rate = row.jacobian[None] @ way
            own += row_cost(row, row.jacobian @ d.qacc - row.aref + step * rate[0]).along(rate)
        derivatives = Variable(d.program, own)
        for costs in contacts:
            costs.add_along(derivatives, step)
        slope, curvature = derivatives.get()
        searching = wanted & (fabs(slope) > _LINE_TOLERANCE * descent)
        searching &= iteration.get() < _LINE_ITERATIONS
        short, long = where(slope < 0, step, short), where(slope < 0, long, step)
        newton = step - slope / curvature
        better = where((short < newton) & (newton < long), newton, (short + long) / 2)
        search.set(np.array([where(searching, better, step), short, long]))
        iteration.add(1)
        again_if(searching)
    return step
