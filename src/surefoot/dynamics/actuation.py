"""Actuators: force = gain * input + bias, where the input is a control or its filtered copy."""

import math

import mujoco
import numpy as np

from surefoot.dynamics import algebra, smooth
from surefoot.dynamics.algebra import Array, quat_log, unit, vector
from surefoot.dynamics.data import BALL, FREE, SINCE_4, Data, Model
from surefoot.lanes.functions import clip, where
from surefoot.lanes.program import Scalar
from surefoot.lanes.tables import zeros

_TRANSMISSION, _DYNAMICS = mujoco.mjtTrn, mujoco.mjtDyn


def transmission(m: Model, d: Data) -> None:
    """Each actuator's length, and the forces on the dofs for a unit of its own."""
    d.actuator_length, d.actuator_moment = zeros(m.nu), zeros(m.nu, m.nv)
    for index, (target, gear) in enumerate(
        zip(m.actuator_trnid[:, 0], m.actuator_gear, strict=True)
    ):
        kind, moment = _TRANSMISSION(m.actuator_trntype[index]), d.actuator_moment[index]
        if kind == _TRANSMISSION.mjTRN_TENDON:
            d.actuator_length[index] = d.ten_length[target] * gear[0]
            moment[:] = d.ten_J[target] * gear[0]
        elif kind == _TRANSMISSION.mjTRN_SITE:
            body = m.site_bodyid[target]
            pos, mat = smooth.attached(d, body, m.site_pos[target], m.site_quat[target])
            push = algebra.wrench(pos, mat @ gear[:3], mat @ gear[3:])
            moment[:] = smooth.joint_forces(m, d, {body: push})
        else:
            q, count = d.qpos[m.jnt_qposadr[target] :], np.sum(m.dof_jntid == target)
            moment[m.dof_jntid == target] = gear[:count]
            if m.jnt_type[target] != FREE:
                position = quat_log(unit(q[:4])) if m.jnt_type[target] == BALL else q[:1]
                d.actuator_length[index] = position @ gear[:count]
    d.actuator_velocity = d.actuator_moment @ d.qvel


def actuation(m: Model, d: Data) -> None:
    ctrl = d.ctrl
    if m.enabled("clampctrl"):
        ctrl = clip(ctrl, *_bounds(m.actuator_ctrllimited, m.actuator_ctrlrange))
    inputs, d.act_dot = ctrl.copy(), zeros(m.na)
    stateful = np.flatnonzero(m.actuator_actadr >= 0)
    for act, index in enumerate(stateful.tolist()):
        integrates = _DYNAMICS(m.actuator_dyntype[index]) == _DYNAMICS.mjDYN_INTEGRATOR
        d.act_dot[act] = ctrl[index] if integrates else (ctrl[index] - d.act[act]) / _lag(m, index)
    early = m.actuator_actearly[stateful]
    inputs[stateful] = np.where(early, next_activation(m, d.act, d.act_dot), d.act)

    terms = np.column_stack([np.ones(m.nu), d.actuator_length, d.actuator_velocity])
    gain = m.actuator_gainprm[:, :3] * np.where(m.actuator_gaintype[:, None], 1.0, [1, 0, 0])
    bias = m.actuator_biasprm[:, :3] * np.where(m.actuator_biastype[:, None], 1.0, 0)
    force = (gain * terms).sum(1) * inputs + (bias * terms).sum(1)
    d.actuator_force, free = _limited(force, m.actuator_forcelimited, m.actuator_forcerange)
    limits = m.jnt_actfrclimited[m.dof_jntid], m.jnt_actfrcrange[m.dof_jntid]
    d.qfrc_actuator, dof_is_free = _limited(d.actuator_force @ d.actuator_moment, *limits)

    # A force that is held at its limit does not change with the velocity.
    on_joint = np.flatnonzero(m.actuator_trntype == _TRANSMISSION.mjTRN_JOINT.value)
    if SINCE_4:
        free[on_joint] *= dof_is_free[m.jnt_dofadr[m.actuator_trnid[on_joint, 0]]]
    d.actuator_drag = -(gain[:, 2] * inputs + bias[:, 2]) * free


def next_activation(m: Model, act: Array, act_dot: Array) -> Array:
    stateful, steps = np.flatnonzero(m.actuator_actadr >= 0), np.full(m.na, m.timestep)
    for k, index in enumerate(stateful.tolist()):
        if _DYNAMICS(m.actuator_dyntype[index]) == _DYNAMICS.mjDYN_FILTEREXACT:
            steps[k] = -_lag(m, index) * math.expm1(-m.timestep / _lag(m, index))
    bounds = _bounds(m.actuator_actlimited[stateful], m.actuator_actrange[stateful])
    return clip(act + act_dot * steps, *bounds)


def _lag(m: Model, actuator: int) -> float:
    return max(m.actuator_dynprm[actuator, 0], mujoco.mjMINVAL)


def _bounds(limited: Array, ranges: Array) -> Array:
    return np.where(limited[:, None], ranges, [-np.inf, np.inf]).T


def _limited(forces: Array, limited: Array, ranges: Array) -> tuple[Array, Array]:
    """The forces within their limits, and 1 for each that is clear of them, or else 0."""

    def is_clear(index: int) -> Scalar:
        return where((low[index] < forces[index]) & (forces[index] < high[index]), 1.0, 0.0)

    low, high = _bounds(limited, ranges)
    return clip(forces, low, high), vector(
        *[is_clear(i) if x else 1.0 for i, x in enumerate(limited)]
    )
