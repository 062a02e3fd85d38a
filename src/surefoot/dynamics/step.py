"""A step in time, by the Euler, implicitfast or RK4 integrator."""

import dataclasses
from collections.abc import Collection

import mujoco
import numpy as np

from surefoot.dynamics import actuation, algebra, fields, sensor, smooth
from surefoot.dynamics.algebra import (
    Array,
    Factors,
    cross,
    cross_force,
    quat_exp,
    quat_product,
    unit,
)
from surefoot.dynamics.data import BALL, FREE, SINCE_4, Data, Model, State
from surefoot.dynamics.forward import forward
from surefoot.lanes.functions import equal, fabs, negation
from surefoot.lanes.program import Program, Scalar
from surefoot.lanes.tables import Table, Variable, zeros

_INTEGRATOR = mujoco.mjtIntegrator
_RUNGE_KUTTA = [(0.5, 1 / 6), (0.5, 1 / 3), (1.0, 1 / 3), (0.0, 1 / 6)]
"""For each stage, how far it puts the next one into the step, and its weight in the result."""


def steps(
    m: Model, program: Program, state: State, count: Scalar, names: Collection[str]
) -> tuple[State, dict[str, Array]]:
    """The state after some steps, and fields of `MjData` as the last one leaves them."""
    changing = ("ticks", "qpos_rest", "qpos", "qvel", "act", "qacc_warmstart")
    carried = {name: Variable(program, getattr(state, name)) for name in changing}
    gave_up = Variable(program, False)
    with program.count(count):
        state = dataclasses.replace(state, **{name: x.get() for name, x in carried.items()})
        if m.opt.integrator == _INTEGRATOR.mjINT_RK4.value:
            d, rates, sensed = _runge_kutta(m, program, state, "sensordata" in names)
            motion, qacc, act_dot = rates
            state = _advance(m, state, motion, state.qvel + qacc * m.timestep, act_dot)
        else:
            d, sensed = forward(m, program, state), None
            qacc, qvel = d.qacc, d.qvel + _implicit_acceleration(m, d) * m.timestep
            state = _advance(m, state, qvel, qvel, d.act_dot)
        state.qacc_warmstart, d.qacc = d.qacc, qacc if SINCE_4 else d.qacc
        for name, variable in carried.items():
            variable.set(getattr(state, name))
        size = fabs(np.concatenate([state.qpos, state.qvel, d.qacc, d.ctrl])).sum()
        gave_up.add(d.gave_up | negation(size < mujoco.mjMAXVAL))
    program.gave_up |= gave_up.get()
    derived = {name: fields.FIELDS[name](m, d) for name in sorted(names) if name != "sensordata"}
    if "sensordata" in names:
        derived["sensordata"] = sensor.sensors(m, d) if sensed is None else sensed
    return state, derived


def _advance(m: Model, state: State, motion: Array, qvel: Array, act_dot: Array) -> State:
    qpos, rest = _moved(m, state, motion * m.timestep)
    ticks, act = state.ticks + 1, actuation.next_activation(m, state.act, act_dot)
    return dataclasses.replace(state, ticks=ticks, qpos=qpos, qpos_rest=rest, qvel=qvel, act=act)


def _moved(m: Model, state: State, change: Array) -> Array:
    """`qpos` and its rest, after a change in the coordinates of `qvel`."""
    parts, qpos = [], state.qpos
    for kind, first, dof in zip(m.jnt_type, m.jnt_qposadr, m.jnt_dofadr, strict=True):
        lengths = {FREE: 3, BALL: 0}.get(kind, 1)
        own = slice(first, first + lengths)
        parts.append(algebra.long_sum(qpos[own], state.qpos_rest[own] + change[dof:][:lengths]))
        if kind in (FREE, BALL):
            turn = quat_exp(change[dof + lengths :][:3])
            parts.append(np.array([quat_product(unit(qpos[own.stop :][:4]), turn), zeros(4)]))
    return np.hstack(parts)


def _implicit_acceleration(m: Model, d: Data) -> Array:
    """With the forces that depend on velocity taken at the end of the step, which is stabler.

    Euler takes only the joints' damping so, and implicitfast all but the Coriolis forces.
    """
    is_euler = m.opt.integrator == _INTEGRATOR.mjINT_EULER.value
    drag = np.diag(m.dof_damping) * m.enabled("eulerdamp") if is_euler else _drag(m, d)
    heavier, force = d.M + drag * m.timestep, d.qfrc_smooth + d.qfrc_implied
    qacc = Factors(heavier).solve(force) if (drag != 0).any() else d.qacc.copy()
    for body in m.jnt_bodyid[m.jnt_type == FREE]:
        if m.tree_dofnum[m.body_treeid[body]] == 6 and not is_euler:
            own = m.dofs(body)
            block = heavier[np.ix_(own, own)] + _gyroscopic(m, d, body) * m.timestep
            qacc[own] = algebra.eliminate(block, force[own])
    return qacc


def _drag(m: Model, d: Data) -> Array:
    """The derivative of the forces by `qvel`, negated. It couples no two branches of a tree."""
    drag = np.diag(m.dof_damping).astype(object)
    is_above = np.array([np.isin(range(m.nv), m.chain(body)) for body in m.dof_bodyid])
    weights, ways = [*m.tendon_damping, *d.actuator_drag], [*d.ten_J, *d.actuator_moment]
    for weight, way in zip(weights, ways, strict=True):
        own = np.flatnonzero(way != 0)
        related = (is_above | is_above.T)[np.ix_(own, own)]
        if related.all() or not SINCE_4:
            drag[np.ix_(own, own)] += np.outer(way[own] * weight, way[own]) * related
    return drag


def _gyroscopic(m: Model, d: Data, body: int) -> Array:
    """The derivative of a lone free body's bias by its velocity, lest a spin gain energy."""
    inertia, axes = smooth.subtree_sums(m, dict(enumerate(d.cinert)))[body], d.cdof[m.dofs(body)]
    spin, columns = np.concatenate([d.cvel[body, :3], zeros(3)]), zeros(6, 6)
    for k, axis in enumerate(axes[3:], 3):
        turned = cross_force(axis, inertia @ spin) + cross_force(spin, inertia @ axis)
        columns[:, k] = axes @ turned
    return columns


def _runge_kutta(
    m: Model, program: Program, state: State, senses: bool
) -> tuple[Data, list[Array], Array | None]:
    """The last stage, the mean rates of qpos, qvel and act, and the first stage's readings."""
    start = np.concatenate([zeros(m.nv), state.qvel, state.act])
    offset, total = Variable(program, start * 0.0), Variable(program, start * 0.0)
    guess, gave_up = Variable(program, state.qacc_warmstart), Variable(program, False)
    sensed, stages = Variable(program, zeros(m.nsensordata)), Table(program, _RUNGE_KUTTA)
    with program.count(4) as stage:
        travel, qvel, act = np.split(start + offset.get(), [m.nv, 2 * m.nv])
        now = {"qpos": _moved(m, state, travel)[0], "qvel": qvel, "act": act}
        d = forward(m, program, dataclasses.replace(state, **now, qacc_warmstart=guess.get()))
        if senses:
            with program.when(equal(stage, 0)):
                sensed.set(sensor.sensors(m, d))
        rates = np.concatenate([_travel_rate(m, travel, qvel), d.qacc, d.act_dot])
        reach, weight = stages[stage]
        offset.set(rates * (reach * m.timestep))
        total.add(rates * weight)
        guess.set(d.qacc)
        gave_up.add(d.gave_up)
    d.gave_up = gave_up.get()
    return d, np.split(total.get(), [m.nv, 2 * m.nv]), sensed.get()


def _travel_rate(m: Model, travel: Array, qvel: Array) -> Array:
    """A rotation vector does not quite grow at the angular velocity (Munthe-Kaas, 1999)."""
    rate = qvel.copy()
    for kind, dof in zip(m.jnt_type, m.jnt_dofadr, strict=True):
        if SINCE_4 and kind in (FREE, BALL):
            own = np.arange(3) + dof + 3 * (kind == FREE)
            once = cross(travel[own], qvel[own])
            rate[own] += once / 2 + cross(travel[own], once) / 12
    return rate
