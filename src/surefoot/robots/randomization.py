"""What `randomize=True` changes in a robot's model at each reset."""

import mujoco
import numpy as np

from surefoot import Array, Sim

FRICTION = (0.5, 1.4)
MASS = (0.9, 1.1)
"""A factor for each body, on its inertia too."""
PAYLOAD = (-0.08, 0.16)
"""Added to the trunk, as a share of the whole robot's mass."""
CENTRE_OF_MASS = 0.05
"""How far the trunk's may move along each axis, as a share of its height above the ground."""
GAIN, DAMPING, STRENGTH = (0.85, 1.15), (0.8, 1.2), (0.9, 1.0)
"""Factors for each motor. Strength scales all of its torque, and so its limit."""


def draw(sim: Sim, trunk: int, height: float) -> dict[str, Array]:
    xp, model, uniform = sim.xp, sim.model, sim.random.uniform
    on_trunk = np.arange(model.nbody) == trunk
    mass = uniform(*MASS, (model.nbody,))
    # A light trunk cannot lose more than it has.
    least = max(PAYLOAD[0] * model.body_subtreemass[trunk], -0.4 * model.body_mass[trunk])
    payload = uniform(least, PAYLOAD[1] * model.body_subtreemass[trunk], (1,))
    shift = uniform(-1, 1, (1, 3)) * CENTRE_OF_MASS * height
    low, high = np.array([GAIN, DAMPING, STRENGTH]).T[..., None, None]
    gain, damping, strength = xp.moveaxis(uniform(low, high, (3, model.nu, 1)), 1, 0)
    is_kp = np.arange(mujoco.mjNBIAS) == 1
    drawn = {
        "geom_friction": xp.where(
            np.arange(3) == 0, uniform(*FRICTION, (1, 1)), model.geom_friction
        ),
        "body_mass": model.body_mass * mass + payload * on_trunk,
        "body_inertia": model.body_inertia * mass[..., None],
        "body_ipos": model.body_ipos + shift * on_trunk[:, None],
        "actuator_gainprm": model.actuator_gainprm * gain * strength,
        "actuator_biasprm": model.actuator_biasprm * xp.where(is_kp, gain, damping) * strength,
        "actuator_forcerange": model.actuator_forcerange * strength,
        "dof_damping": model.dof_damping * uniform(*DAMPING, (model.nv,)),
    }
    if not model.dof_damping.any():
        del drawn["dof_damping"]
    # Some files give limits that a servo would reach only half a turn away from its target.
    if (model.actuator_forcerange[:, 1] > np.pi * model.actuator_gainprm[:, 0]).all():
        del drawn["actuator_forcerange"]
    return drawn
