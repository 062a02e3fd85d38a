"""The learnt servos at work in a compiled model: what they sense, and what they are told."""

from collections.abc import Callable

import mujoco
import numpy as np

from surefoot import Array, Sim, Start
from surefoot.robots.anatomy import FAR
from surefoot.robots.posture import Posture
from surefoot.robots.servos import Servos

MotorModel = Callable[[Sim, Array, Array], Array]


def plain_dofs(model: mujoco.MjModel, plain: mujoco.MjModel) -> np.ndarray:
    """For each degree of freedom of `model`, that of the plain model which it was made from."""
    first = np.array([plain.joint(model.joint(x).name).dofadr[0] for x in range(model.njnt)])
    return np.arange(model.nv) + (first - model.jnt_dofadr)[model.dof_jntid]


class Drive:
    """Arrays are `[size, joints]`.

    Attributes:
        actuators: The servos' ids.
        controls: Their places in `ctrl`.
        dofs: Each degree of freedom's index in the robot's plain model.
        gearing: `[joints, nv]`: how far each motor turns with each degree of freedom.
        motion: `[joints, nv]`: how far each of those moves with each motor.
    """

    def __init__(
        self, model: mujoco.MjModel, actuators: list[int], posture: Posture, servos: Servos
    ) -> None:
        self.actuators, self.controls = np.array(actuators), model.actuator_ctrladr[actuators]
        self._forces, dofs = model.actuator_outadr[actuators], plain_dofs(model, posture.model)
        self.dofs, plain = dofs, posture.model
        first = np.array([plain.joint(model.joint(x).name).qposadr[0] for x in range(model.njnt)])
        sizes = np.diff(model.jnt_qposadr, append=model.nq)
        self._plain_qpos = np.arange(model.nq) + np.repeat(first - model.jnt_qposadr, sizes)
        self.gearing = posture.anatomy.gearing[posture.learnt][:, dofs]
        self.motion = posture.motion[dofs][:, posture.learnt].T
        is_single = np.bincount(model.dof_jntid)[model.dof_jntid] == 1
        places = np.eye(model.nq)[model.jnt_qposadr[model.dof_jntid]] * is_single[:, None]
        self._to_angles, self._to_qpos = (self.gearing @ places).T, self.motion @ places
        self._to_ctrl = np.eye(model.nu)[self.controls]
        self._others = model.key_ctrl[0] * ~self._to_ctrl.any(0)
        limited = np.isfinite(servos.max_speed)
        self.limits_speed = bool(limited.any())
        self._fade = np.where(limited, servos.fade, 0)
        self._stall = np.where(limited, self._fade * servos.max_speed.clip(max=FAR), FAR)

    def from_plain(self, qpos: np.ndarray) -> np.ndarray:
        """Rows of the plain model's `qpos` as this one's, in which some joints may be fixed."""
        return qpos[:, self._plain_qpos]

    def angles(self, sim: Sim | Start) -> Array:
        return sim.qpos @ self._to_angles

    def speeds(self, sim: Sim) -> Array:
        return sim.qvel @ self.gearing.T

    def torques(self, sim: Sim) -> Array:
        return sim.actuator_force[:, self._forces]

    def turned(self, qpos: Array, change: Array) -> Array:
        """`qpos` with the motors turned, and all that is coupled to them."""
        return qpos + change @ self._to_qpos

    def ctrl(self, targets: Array) -> Array:
        """With every other actuator holding its pose."""
        return self._others + targets @ self._to_ctrl

    def delivered(self, sim: Sim, ctrl: Array, motor: MotorModel | None) -> Array:
        """The `ctrl` at which the servos give what `motor` and their top speeds allow them."""
        angle, speed = self.angles(sim), self.speeds(sim)
        kp = sim.parameter("actuator_gainprm")[:, self.actuators, 0]
        kd = -sim.parameter("actuator_biasprm")[:, self.actuators, 2]
        torque = kp * (ctrl[:, self.controls] - angle) - kd * speed
        torque = motor(sim, torque, speed) if motor else torque
        lost = self._fade * speed
        torque = sim.xp.clip(torque, -self._stall - lost, self._stall - lost)
        return self.ctrl(angle + (torque + kd * speed) / kp)
