"""The servos that drive a robot, whatever actuators its file has."""

from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import PerJoint, per_joint
from surefoot.robots.scales import Scales
from surefoot.robots.stance import Stance

_MIN_SATURATING_ERROR = 0.35
"""The radians of error at which a leg's servo may first reach its torque limit."""
_HOLDING_FREQUENCY = 40.0
"""The natural frequency of a held joint, in rad/s."""


class Servos(NamedTuple):
    """torque = kp (target - angle) - kd speed, within ±max_torque. Arrays are by joint."""

    joints: list[str]
    pose: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    max_torque: np.ndarray


def tune(
    stance: Stance, scales: Scales, kp: PerJoint | None, kd: PerJoint | None
) -> tuple[Servos, Servos]:
    """The servos of the learnt joints, and those of the held joints."""
    anatomy, model, data = stance.anatomy, stance.model, stance.data
    joints, count = anatomy.learnt + anatomy.held, len(anatomy.learnt)
    dofs, learnt = model.jnt_dofadr[joints], np.arange(len(joints)) < count
    limit = np.array([anatomy.max_torque[joint] for joint in joints])
    limit = np.where(np.isinf(limit), 2 * scales.torque, limit)
    _require_strength(stance, joints, limit)

    def overridden(name: str, given: PerJoint | None, values: np.ndarray) -> np.ndarray:
        among = anatomy.learnt if isinstance(given, (int, float)) else joints
        chosen = per_joint(name, given, model, among)
        return np.array([chosen.get(joint, x) for joint, x in zip(joints, values, strict=True)])

    # A servo's damping is explicit in some integrators, so a light link can take only so much.
    mujoco.mj_fwdPosition(model, data)
    carried, alone = model.dof_M0[dofs], 1 / model.dof_invweight0[dofs]
    stiffness = np.where(
        learnt,
        np.minimum(scales.stiffness, limit / _MIN_SATURATING_ERROR),
        np.minimum(carried * _HOLDING_FREQUENCY**2, 0.25 * alone / model.opt.timestep**2),
    )
    stiffness = overridden("kp", kp, stiffness)
    if not stiffness[:count].all():
        raise ConfigError("kp must be above 0 for the joints that are learnt.")
    wanted = np.where(learnt, scales.damping * stiffness, np.sqrt(stiffness * carried))
    damping = (wanted - model.dof_damping[dofs]).clip(0, alone / model.opt.timestep)
    columns = [
        data.qpos[model.jnt_qposadr[joints]],
        stiffness,
        overridden("kd", kd, damping),
        limit,
    ]
    names = anatomy.names(joints)
    return (
        Servos(names[:count], *(column[:count] for column in columns)),
        Servos(names[count:], *(column[count:] for column in columns)),
    )


def _require_strength(stance: Stance, joints: list[int], limit: np.ndarray) -> None:
    needed = np.abs(stance.support_torques().sum(0)[stance.model.jnt_dofadr[joints]])
    if (weak := np.flatnonzero(needed > limit)).size:
        index = weak[0]
        raise ConfigError(
            f"The robot has no way to stand: {stance.model.joint(joints[index]).name!r} needs "
            f"{needed[index]:.3g} N m to carry it, and has {limit[index]:.3g}. Pass a straighter "
            "pose, or a larger max_torque if the motor has it."
        )
