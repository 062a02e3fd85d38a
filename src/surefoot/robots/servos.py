"""A position servo on each of a robot's motors: its gains, its limits, its place in the model."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import Anatomy, Motor, gears, is_enabled, is_servo
from surefoot.robots.arguments import PerJoint, per_joint
from surefoot.robots.posture import Posture

Stiffness = PerJoint | Literal["estimate"]

_MIN_SATURATING_ERROR = 0.35
"""The radians of error at which a leg's servo may first reach its torque limit."""
_MOST_SAG = 1.0
"""In rad. A servo that would give way further under its load has a gain that was never set."""
_HOLDING_FREQUENCY = 40.0
"""The natural frequency of a servo that bears no weight, in rad/s."""
_SPIN_UP, _USUAL_SPEED = 0.005, 30.0
"""A geared motor with no load reaches its top speed in about this many seconds. A higher top speed
than this one is not believed, and makes no lighter rotor."""
_BRAKING_TIME = 0.007
"""A speed limit that acted faster than this would overshoot within a step of fast physics."""
_ACTION_SCALE = 0.5
_LAGS = (mujoco.mjtDyn.mjDYN_FILTER, mujoco.mjtDyn.mjDYN_FILTEREXACT)


class Servos(NamedTuple):
    """torque = kp (target - angle) - kd speed, within its limits. Arrays are by joint."""

    joints: list[str]
    pose: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    damping: np.ndarray
    """The joint's own, which comes on top of `kd`."""
    min_torque: np.ndarray
    max_torque: np.ndarray
    max_speed: np.ndarray
    fade: np.ndarray
    """In the direction of motion, the torque is at most `fade * (max_speed - speed)`."""
    armature: np.ndarray

    def as_json(self) -> dict[str, list[Any]]:
        """As the real robot needs them, whose servos must give all the damping."""
        columns = {"joints": self.joints, "default_pose": self.pose} | self._asdict()
        columns["kd"] = self.kd + columns.pop("damping")
        columns["max_speed"] = np.where(np.isinf(self.max_speed), None, self.max_speed)  # type: ignore[call-overload]
        return {x: np.asarray(y).tolist() for x, y in columns.items() if x not in ("pose", "fade")}

    def as_table(self) -> list[str]:
        names = ("pose", "kp", "kd", "damping", "max_torque", "max_speed", "armature")
        width = max(map(len, ["Learnt", *self.joints]))
        lines = ["Learnt".ljust(width) + "".join(f"{name:>11}" for name in names)]
        for joint, *values in zip(self.joints, *(getattr(self, x) for x in names), strict=True):
            lines.append(joint.ljust(width) + "".join(f"{round(x, 5) + 0:11.3g}" for x in values))
        return lines


def tune(
    posture: Posture, kp: Stiffness | None, kd: PerJoint | None, armature: PerJoint | None
) -> tuple[Servos, Servos]:
    """The servos of the learnt motors, and those of the others, which hold their pose."""
    anatomy, model, units = posture.anatomy, posture.model, posture.units
    motors, names = anatomy.motors, [motor.name for motor in anatomy.motors]
    learnt = np.isin(np.arange(len(motors)), posture.learnt)
    low, high = _torque_limits(posture)
    max_speed, fade, filed_kp, filed_kd = np.array(
        [(x.max_speed, x.fade, x.kp, x.kd) for x in motors]
    ).T
    spin_up = _SPIN_UP / max_speed.clip(max=_USUAL_SPEED * units)
    rotors = _set_armature(posture, armature, high.clip(max=posture.torque / units) * spin_up)
    estimated = isinstance(kp, str) and kp == "estimate"
    sagging = (filed_kp > 0) & (np.abs(posture.load()) > _MOST_SAG * units * filed_kp)
    if sagging.any() and kp is None:
        index = int(sagging.argmax())
        anatomy.repairs.append(
            f"estimated the servos' gains, since the file's kp of {filed_kp[index]:g} at "
            f"{names[index]} cannot carry the robot"
        )
    filed_kp *= not (estimated or sagging.any())

    def overridden(name: str, given: PerJoint | None, values: np.ndarray) -> np.ndarray:
        among = names if isinstance(given, Mapping) else np.compress(learnt, names).tolist()
        chosen = per_joint(name, given, among)
        return np.array([chosen.get(joint, x) for joint, x in zip(names, values, strict=True)])

    # A servo's damping is explicit in some integrators, so a light link can take only so much.
    carried, alone = inertias(posture)
    stiffness = np.minimum(carried * _HOLDING_FREQUENCY**2, 0.25 * alone / model.opt.timestep**2)
    if gains := posture.gains():
        saturating = np.minimum(-low, high) / (_MIN_SATURATING_ERROR * units)
        stiffness = np.where(learnt, np.minimum(gains.stiffness / units**2, saturating), stiffness)
    stiffness = np.where(filed_kp > 0, filed_kp, stiffness)
    stiffness = overridden("kp", None if estimated else kp, stiffness)  # type: ignore[arg-type]
    if not stiffness[learnt].all():
        raise ConfigError("kp must be above 0 for the joints that are learnt.")
    wanted = np.sqrt(stiffness * carried)
    wanted = np.where(learnt, gains.damping * stiffness, wanted) if gains else wanted
    own = _own_damping(posture)
    damping = (wanted - own).clip(0, alone / model.opt.timestep)
    damping = overridden("kd", kd, np.where(stiffness == filed_kp, filed_kd, damping))
    gentlest = np.maximum(-low, high) / max_speed
    fade = np.where(fade > 0, fade, (alone / _BRAKING_TIME + damping).clip(gentlest, 4 * gentlest))
    columns = [names, posture.angles, stiffness, damping, own, low, high, max_speed, fade, rotors]

    def rows(chosen: Any) -> Servos:
        return Servos([names[x] for x in chosen], *(np.array(x)[chosen] for x in columns[1:]))

    return rows(posture.learnt), rows(np.flatnonzero(~learnt))


def action_scale_for(posture: Posture, kp: Stiffness | None) -> float:
    """The file's own servos do more with less if they are stiffer than ours, and less if slower."""
    if not (gains := posture.gains()):
        return _ACTION_SCALE
    motors, units = (
        [posture.anatomy.motors[x] for x in posture.learnt],
        posture.units[posture.learnt],
    )
    stiffness, damping = np.median([(x.kp, x.kd) for x in motors] * units[:, None] ** 2, 0)
    if kp is not None or stiffness <= gains.stiffness:
        return gains.action_scale
    slower = max(1, damping / stiffness / gains.damping)
    return float(gains.action_scale * (slower * gains.stiffness / stiffness) ** 0.5)


def inertias(posture: Posture) -> tuple[np.ndarray, np.ndarray]:
    """What each motor turns: with the other joints locked, and with them free."""
    model, shares = posture.model, posture.motion**2
    return model.dof_M0 @ shares, 1 / model.dof_invweight0 @ shares


def _torque_limits(posture: Posture) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest torque of each motor, which must be enough to stand."""
    anatomy, limits = posture.anatomy, np.array([(x.low, x.high) for x in posture.anatomy.motors]).T
    if (lacking := np.isinf(limits)).any():
        limits = np.where(lacking, np.sign(limits) * posture.torque / posture.units, limits)
        anatomy.repairs.append(
            f"estimated a max_torque of {posture.torque:.3g} N m for the {lacking.any(0).sum()} "
            "motors that have no limit"
        )
    needed = posture.load()
    if (weak := needed != needed.clip(*limits)).any():
        index = int(weak.argmax())
        raise ConfigError(
            f"The robot has no way to stand: {anatomy.motors[index].name!r} needs "
            f"{abs(needed[index]):.3g} N m to carry it, and has "
            f"{abs(needed.clip(*limits)[index]):.3g}. Pass a straighter pose, or a larger "
            "max_torque if the motor has it."
        )
    return limits[0], limits[1]


def _set_armature(posture: Posture, given: PerJoint | None, estimates: np.ndarray) -> np.ndarray:
    """Each rotor's inertia. What is given or estimated is written into the plain model too."""
    anatomy, model, motors = posture.anatomy, posture.model, posture.anatomy.motors
    rotors = model.dof_armature @ posture.motion**2
    rotors += [_of_actuators(model, motor, "armature") for motor in motors]
    chosen = per_joint("armature", given, [motor.name for motor in motors])
    if not rotors.any() and len(chosen) < len(motors):
        chosen = {motor.name: x for motor, x in zip(motors, estimates, strict=True)} | chosen
        span = "{:.2g} to {:.2g}".format(*np.percentile(estimates, [0, 100]))
        anatomy.repairs.append(f"estimated the rotors' armature, which it lacks, at {span} kg m²")
    for index, motor in enumerate(motors):
        if motor.name in chosen:
            rotors[index], model.actuator_armature[motor.actuators] = chosen[motor.name], 0
            model.dof_armature[motor.dof] = rotors[index] * motor.gearing[motor.dof] ** 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return rotors


def _own_damping(posture: Posture) -> np.ndarray:
    model, motors = posture.model, posture.anatomy.motors
    tendons = [0 if x.tendon is None else model.tendon_damping[x.tendon] for x in motors]
    actuators = [_of_actuators(model, motor, "damping") for motor in motors]
    return model.dof_damping @ posture.motion**2 + tendons + actuators


def _of_actuators(model: mujoco.MjModel, motor: Motor, field: str) -> float:
    """The `armature` or the `damping` that a motor's actuators add to what it turns."""
    return float((getattr(model, f"actuator_{field}") * gears(model) ** 2)[motor.actuators].sum())


def install(anatomy: Anatomy, learnt: Servos, held: Servos) -> list[mujoco.MjsActuator]:
    """Put the servos in the spec, in place of the motors' actuators. Returns the learnt ones."""
    spec, model = anatomy.spec, anatomy.model
    actuators, motors = list(spec.actuators), {motor.name: motor for motor in anatomy.motors}
    replaced = {index for motor in anatomy.motors for index in motor.actuators}
    wanted, servos = [], []
    for group in (learnt, held):
        for index, name in enumerate(group.joints):
            motor = motors[name]
            spec.joints[model.dof_jntid[motor.dof]].armature = model.dof_armature[motor.dof]
            turned = spec.joint(name) if motor.tendon is None else spec.tendon(name)
            turned.armature += _of_actuators(model, motor, "armature")
            turned.damping[0] += _of_actuators(model, motor, "damping")
            own = [actuators[x] for x in motor.actuators if is_enabled(model)[x]]
            wanted.append(_servo(motor, own, group, index))
    for index in replaced:
        spec.delete(actuators[index])
    for settings in wanted:
        servos.append(servo := spec.add_actuator())
        servo.set_to_position(kp=settings.pop("kp"), kv=settings.pop("kv"))
        for name, value in settings.items():  # after the file's defaults, which it starts with
            setattr(servo, name, value)
    if len(replaced) == len(actuators):
        spec.option.disableactuator = 0
    drop_sensors(spec, mujoco.mjtObj.mjOBJ_ACTUATOR, {actuator.name for actuator in spec.actuators})
    return servos[: len(learnt.joints)]


def _servo(
    motor: Motor, own: list[mujoco.MjsActuator], group: Servos, index: int
) -> dict[str, Any]:
    """The settings of a servo, which has the name and any lag of the file's first actuator."""
    kinds = mujoco.mjtTrn.mjTRN_JOINT, mujoco.mjtTrn.mjTRN_TENDON
    settings = {"name": motor.name, "dyntype": 0, "delay": 0, "nsample": 0, "group": 0}
    if own:
        kept = ("name", "delay", "nsample", "interp", "group")
        kept += ("dyntype", "dynprm", "actearly") * (own[0].dyntype in _LAGS)  # type: ignore[assignment]
        settings |= {
            name: np.copy(x) if name == "dynprm" else x
            for name in kept
            for x in [getattr(own[0], name)]
        }
    return settings | {
        "kp": group.kp[index],
        "kv": group.kd[index],
        "target": motor.name,
        "trntype": kinds[motor.tendon is not None],
        "gear": np.eye(6)[0],
        "forcerange": [group.min_torque[index], group.max_torque[index]],
        "forcelimited": True,
        "damping": np.zeros(3),
        "actdim": -1,
        "actrange": [0, 0],
        **dict.fromkeys(("ctrllimited", "actlimited", "inheritrange", "armature"), 0),
    }


def at_rest(model: mujoco.MjModel, qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `ctrl` and the `act` with which every actuator holds a pose, or else does nothing."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_fwdPosition(model, data)
    pull = -model.actuator_biasprm[:, 1] * data.actuator_length[model.actuator_outadr]
    holds, lags = is_servo(model), model.actuator_actnum > 0
    target = holds * pull / np.where(holds, model.actuator_gainprm[:, 0], 1)
    integrates = model.actuator_dyntype == int(mujoco.mjtDyn.mjDYN_INTEGRATOR)
    data.ctrl[model.actuator_ctrladr] = target * ~integrates
    data.act[model.actuator_actadr[lags]] = target[lags]
    return data.ctrl.copy(), data.act.copy()


def drop_sensors(spec: mujoco.MjSpec, kind: mujoco.mjtObj, remaining: set[str]) -> None:
    for sensor in list(spec.sensors):
        if sensor.objtype == kind and sensor.objname not in remaining:
            spec.delete(sensor)
