"""What `randomize=True` changes in a robot's model, at the start of each episode."""

from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import Array, Sim
from surefoot.robots.anatomy import is_servo

FRICTION, STRENGTH, PAYLOAD = (0.5, 1.4), (0.9, 1.0), (-0.08, 0.16)
MASS, GAIN, DAMPING = (0.9, 1.1), (0.85, 1.15), (0.8, 1.2)
"""Factors for each body, on its inertia too, and for each servo."""
CENTRE_OF_MASS = 0.05
"""How far the trunk's may move along each axis, as a share of its height above the ground."""


class Cargo(NamedTuple):
    """What a body may carry: kilograms from and to, and metres by which its centre may move."""

    body: int
    mass: np.ndarray
    shift: float


def draw_fields(
    sim: Sim, friction: np.ndarray, strength: np.ndarray, cargo: Cargo | None
) -> dict[str, Array]:
    """A motor's strength scales all of its torque, and so its limit."""
    xp, model, uniform = sim.xp, sim.model, sim.random.uniform
    mass = uniform(*MASS, (model.nbody,))
    drawn = {
        "body_mass": model.body_mass * mass,
        "body_inertia": model.body_inertia * mass[..., None],
    }
    if cargo:
        carries = np.arange(model.nbody) == cargo.body
        drawn["body_mass"] = (
            drawn["body_mass"] + uniform(cargo.mass[0], cargo.mass[1], (1,)) * carries
        )
        shift = uniform(-1, 1, (1, 3)) * cargo.shift
        drawn["body_ipos"] = model.body_ipos + shift * carries[:, None]

    low, high = np.array([GAIN, DAMPING, strength]).T[..., None, None]
    factors = uniform(low, high, (3, len(servo := is_servo(model)), 1))
    gain, damping, strong = xp.moveaxis(xp.where(servo[:, None], factors, 1), 1, 0)
    is_kp = np.arange(mujoco.mjNBIAS) == 1
    drawn["actuator_gainprm"] = model.actuator_gainprm * gain * strong
    drawn["actuator_biasprm"] = model.actuator_biasprm * xp.where(is_kp, gain, damping) * strong
    # Some files give limits that a servo would reach only half a turn away from its target.
    if (model.actuator_forcerange[:, 1] < np.pi * model.actuator_gainprm[:, 0])[servo].any():
        drawn["actuator_forcerange"] = model.actuator_forcerange * strong

    sliding = uniform(friction[0], friction[1], (1, 1))
    solid = model.geom_bodyid[(model.geom_contype | model.geom_conaffinity) != 0]
    if model.npair or len(set(model.body_rootid[solid])) > 1:  # there is something to touch
        drawn["geom_friction"] = xp.where(np.arange(3) == 0, sliding, model.geom_friction)
    fixed = model.body_weldid[model.geom_bodyid] == 0
    if (on_ground := fixed[model.pair_geom1] | fixed[model.pair_geom2]).any():
        slides = on_ground[:, None] & (np.arange(5) < 2)
        drawn["pair_friction"] = xp.where(slides, sliding, model.pair_friction)
    damping = model.dof_damping * uniform(*DAMPING, (model.nv,))
    return drawn | ({"dof_damping": damping} if model.dof_damping.any() else {})
