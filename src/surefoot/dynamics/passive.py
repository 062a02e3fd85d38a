"""Forces that depend on the state alone: springs, dampers, gravity's compensation and fluids."""

import math

import numpy as np

from surefoot.dynamics import algebra, smooth
from surefoot.dynamics.algebra import Array, conjugate, quat_log, quat_product, unit
from surefoot.dynamics.data import BALL, FREE, Data, Model
from surefoot.lanes.functions import clip, fabs, maximum, sqrt
from surefoot.lanes.tables import zeros


def passive(m: Model, d: Data) -> None:
    stretch = d.ten_length - clip(d.ten_length, *m.tendon_lengthspring.T)
    tension = m.tendon_stiffness * stretch + m.tendon_damping * d.ten_velocity
    wrenches = {
        body: algebra.wrench(d.xipos[body], -m.gravity * m.body_mass[body] * share, zeros(3))
        + _drag(m, d, body)
        for body, share in enumerate(m.body_gravcomp)
    }
    d.qfrc_passive = (
        smooth.joint_forces(m, d, wrenches)
        - m.jnt_stiffness[m.dof_jntid] * _displacement(m, d)
        - m.dof_damping * d.qvel
        - tension @ d.ten_J
    )


def _displacement(m: Model, d: Data) -> Array:
    """How far each dof is from where its spring is slack."""
    parts = []
    for kind, first in zip(m.jnt_type, m.jnt_qposadr, strict=True):
        lengths = {FREE: 3, BALL: 0}.get(kind, 1)
        parts.append((d.qpos - m.qpos_spring)[first : first + lengths])
        if kind in (FREE, BALL):
            now, slack = (x[first + lengths :][:4] for x in (d.qpos, m.qpos_spring))
            parts.append(quat_log(quat_product(conjugate(slack), unit(now))))
    return np.concatenate(parts)


def _drag(m: Model, d: Data, body: int) -> Array:
    """What a fluid does to a box with the body's mass and inertia."""
    viscosity, density = m.opt.viscosity, m.opt.density
    if not (viscosity or density) or m.nominal.body_mass[body] < 1e-15:
        return zeros(6)
    inertia, axes = m.body_inertia[body], d.ximat[body]
    sides = sqrt(maximum(inertia.sum() - 2 * inertia, 1e-15) * (6 / m.body_mass[body]))
    motion = algebra.motion_at(d.cvel[body], d.xipos[body])
    spin, velocity = motion[:3] @ axes, (motion[3:] - m.opt.wind) @ axes
    diameter, (a, b) = sides.sum() / 3, (np.roll(sides, 1), np.roll(sides, 2))
    sliding = 3 * math.pi * diameter * viscosity + density / 2 * a * b * fabs(velocity)
    turning = math.pi * diameter * diameter * diameter * viscosity
    turning = turning + density / 64 * sides * (a * a * a * a + b * b * b * b) * fabs(spin)
    return -algebra.wrench(d.xipos[body], axes @ (sliding * velocity), axes @ (turning * spin))
