"""A robot's motors as its file has them: what each one turns, and how hard and how fast it can."""

from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.arguments import PerJoint, per_joint
from surefoot.robots.files import RobotFile

HINGE, SLIDE = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)
FAR = 1e6
"""A control or a distance at which any actuator has reached whatever limit it has."""
_TRN, _GAIN = mujoco.mjtTrn, mujoco.mjtGain
_ON_A_JOINT = (int(_TRN.mjTRN_JOINT), int(_TRN.mjTRN_JOINTINPARENT))
_MOTOR_GAINS = (int(_GAIN.mjGAIN_FIXED), int(_GAIN.mjGAIN_DCMOTOR))
_SPEEDS = np.geomspace(0.01, 100, 120)
"""The speeds at which actuators are tried. No leg reaches a limit above the last."""


class Motor(NamedTuple):
    """All the actuators on one joint, or on one fixed tendon, whose length is then its angle."""

    name: str
    """That of the joint or the tendon."""
    tendon: int | None
    gearing: np.ndarray
    """`[nv]`: how far its angle moves with each degree of freedom."""
    actuators: list[int]
    """With those of disabled groups."""
    low: float = -np.inf
    high: float = np.inf
    """The limits of its torque."""
    is_given: bool = False
    """Whether those limits are the user's."""
    kp: float = 0.0
    kd: float = 0.0
    """The gains of the file's position servo, if it is one."""
    max_speed: float = np.inf
    fade: float = 0.0
    """The torque that it loses for each rad/s on the way to that speed, where the file says."""

    @property
    def dof(self) -> int:
        """The degree of freedom that it has most to do with."""
        return int(np.abs(self.gearing).argmax())


class Anatomy:
    """A robot's parts, as ids in `model`, which is its file in plain MuJoCo.

    Attributes:
        root: The body that carries the rest.
        joints: Its hinges and slides.
        gearing: `[motors, nv]`
        repairs: A phrase for each thing that is not as the file has it.
        questions: A sentence for each thing that only the user can say.
    """

    def __init__(self, file: RobotFile, root: int, max_torque: PerJoint | None) -> None:
        self.spec, self.repairs, self.questions = file.spec, file.repairs, file.questions
        self.model = model = file.spec.compile()
        self.root, self.name = root, str(file.spec.modelname)
        self.mass = float(model.body_subtreemass[root])
        on_robot = model.body_rootid[model.jnt_bodyid] == root
        self.joints = np.flatnonzero(on_robot & np.isin(model.jnt_type, (HINGE, SLIDE))).tolist()
        motors = {x.name: x for x in _measured(model, _motors_in(model, self.joints))}
        for joint in self._lacking_motors(list(motors.values())) if max_torque is not None else ():
            name = model.joint(joint).name
            if not isinstance(max_torque, dict) or name in max_torque:
                motors[name] = Motor(name, None, np.eye(model.nv)[model.jnt_dofadr[joint]], [])
        for name, limit in per_joint("max_torque", max_torque, list(motors)).items():
            motors[name] = motors[name]._replace(low=-limit, high=limit, is_given=True)
        self.motors = [_within_limits(model, x, file.max_speed) for x in motors.values()]
        self.gearing = np.reshape([motor.gearing for motor in self.motors], (-1, model.nv))

    def ask(self) -> None:
        """Put all the questions so far in one error."""
        if self.questions:
            raise ConfigError("\n".join(self.questions))

    def _lacking_motors(self, motors: list[Motor]) -> list[int]:
        """The joints that no motor moves, and that follow no other joint."""
        model = self.model
        taken = {int(model.dof_jntid[dof]) for x in motors for dof in np.flatnonzero(x.gearing)}
        couples = (model.eq_type == int(mujoco.mjtEq.mjEQ_JOINT)) & model.eq_active0
        for follower, leader in zip(
            model.eq_obj1id[couples], model.eq_obj2id[couples], strict=True
        ):
            taken |= {leader if follower in taken else follower}
        return [joint for joint in self.joints if joint not in taken]


def ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """A body and those that carry it, without the world."""
    return [body, *ancestors(model, int(model.body_parentid[body]))] if body else []


def main_root(model: mujoco.MjModel) -> int:
    """The top body of the tree that has the most joints. The others are scenery."""
    if not model.njnt:
        raise ConfigError("The model has no joints, so there is no robot in it.")
    return int(np.bincount(model.body_rootid[model.jnt_bodyid]).argmax())


def tendon_joints(model: mujoco.MjModel, tendon: int) -> dict[int, float]:
    """A fixed tendon's joints, with their coefficients. A spatial one has none."""
    wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
    wraps = wraps[model.wrap_type[wraps] == int(mujoco.mjtWrap.mjWRAP_JOINT)]
    return dict(zip(model.wrap_objid[wraps].tolist(), model.wrap_prm[wraps], strict=True))


def is_enabled(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the actuators that are in no disabled group."""
    return (model.opt.disableactuator >> model.actuator_group.clip(0, 31)) % 2 == 0


def is_servo(model: mujoco.MjModel) -> np.ndarray:
    """A mask of the actuators that pull towards a position."""
    is_affine = model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_AFFINE)
    return is_affine & (model.actuator_biasprm[:, 1] < 0)


def gears(model: mujoco.MjModel) -> np.ndarray:
    return model.actuator_gear[model.actuator_outadr, 0]


def actuate(model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray) -> None:
    """Compute the forces of one control for each actuator, once any lag is over."""
    data.ctrl[model.actuator_ctrladr] = ctrl
    lags = model.actuator_actnum > 0
    is_dc = model.actuator_gaintype == int(_GAIN.mjGAIN_DCMOTOR)
    ends = model.actuator_ctrlrange[model.actuator_ctrladr].T
    limited = model.actuator_ctrllimited[model.actuator_ctrladr] & ~is_servo(model)
    settled = np.where(limited, ctrl.clip(*ends), ctrl) * ~is_dc
    data.act[:], data.act[model.actuator_actadr[lags]] = 0, settled[lags]
    for _ in range(50 if (lags & is_dc).any() else 0):  # for the current to rise
        mujoco.mj_fwdActuation(model, data)
        data.act += model.opt.timestep * data.act_dot * np.repeat(is_dc, model.actuator_actnum)
    mujoco.mj_fwdActuation(model, data)


def _motors_in(model: mujoco.MjModel, joints: list[int]) -> list[Motor]:
    """In the order of the file's actuators. Muscles, thrusters and the like are not motors."""
    motors: dict[str, Motor] = {}
    is_plain = np.isin(model.actuator_gaintype, _MOTOR_GAINS) & (model.actuator_ctrlnum == 1)
    for index in np.flatnonzero(is_plain).tolist():
        kind, target = model.actuator_trntype[index], int(model.actuator_trnid[index, 0])
        tendon = target if kind == int(_TRN.mjTRN_TENDON) else None
        turned = {target: 1.0} if kind in _ON_A_JOINT else {}
        turned = turned if tendon is None else tendon_joints(model, tendon)
        if turned and turned.keys() <= set(joints):
            name = (model.joint if tendon is None else model.tendon)(target).name
            gearing = np.zeros(model.nv)
            gearing[model.jnt_dofadr[list(turned)]] = list(turned.values())
            motors.setdefault(name, Motor(name, tendon, gearing, [])).actuators.append(index)
    return [motor for motor in motors.values() if is_enabled(model)[motor.actuators].any()]


def _measured(model: mujoco.MjModel, motors: list[Motor]) -> list[Motor]:
    """With the torques that MuJoCo gives them at full command, at rest and at speed."""
    data, gear, enabled = mujoco.MjData(model), gears(model), is_enabled(model)
    servo = is_servo(model) & enabled
    forwards = np.sign(gear * model.actuator_gainprm[:, 0])

    def torques(side: int, speed: float) -> np.ndarray:
        data.actuator_length[model.actuator_outadr] = -side * FAR * gear
        data.actuator_velocity[model.actuator_outadr] = speed * gear
        actuate(model, data, side * FAR * forwards)
        return gear * data.actuator_force[model.actuator_outadr]

    lowest, highest = torques(-1, 0), torques(1, 0)
    curves = np.array([torques(1, speed) for speed in _SPEEDS])
    kp, kd = -model.actuator_biasprm[:, 1:3].T * gear**2 * servo
    found = []
    for motor in motors:
        low, high, *gains = (float(x[motor.actuators].sum()) for x in (lowest, highest, kp, kd))
        low, high = (x if abs(x) < FAR / 100 else np.sign(x) * np.inf for x in (low, high))
        motor = motor._replace(low=low, high=high, kp=gains[0], kd=gains[1])
        curve = curves[:, motor.actuators].sum(1)
        if stops := int(np.argmax(curve <= 0)):
            fade = (curve[stops - 1] - curve[stops]) / (_SPEEDS[stops] - _SPEEDS[stops - 1])
            motor = motor._replace(max_speed=_SPEEDS[stops] + curve[stops] / fade, fade=fade)
        found.append(motor)
    return found


def _within_limits(model: mujoco.MjModel, motor: Motor, speeds: dict[str, float]) -> Motor:
    """With the limits of its joint or its tendon, such as a URDF's `effort` and `velocity`."""
    kind, index = ("jnt", model.dof_jntid[motor.dof])
    if motor.tendon is not None:
        kind, index = "tendon", motor.tendon
    if getattr(model, f"{kind}_actfrclimited")[index]:
        low, high = np.clip([motor.low, motor.high], *getattr(model, f"{kind}_actfrcrange")[index])
        motor = motor._replace(low=float(low), high=float(high))
    stated = speeds.get(motor.name, np.inf)
    return motor._replace(max_speed=stated) if stated <= _SPEEDS[-1] else motor
