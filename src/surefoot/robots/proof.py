"""Holds the model that will be simulated against plain MuJoCo on the robot's file."""

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import FAR, actuate
from surefoot.robots.drive import Drive, plain_dofs
from surefoot.robots.posture import Posture
from surefoot.robots.servos import Servos

_SECONDS = 0.3
_CHATTER = 1.0
"""In rad/s. No joint at rest turns back by as much at most steps of the physics."""
_WARNINGS = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{x}")) for x in ("QPOS", "QVEL", "QACC")]


def require_faithful(model: mujoco.MjModel, drive: Drive, posture: Posture, servos: Servos) -> None:
    """Refuse other masses than the file's, or another response of any joint to its motor."""
    plain, dofs = posture.model, plain_dofs(model, posture.model)
    ours, theirs = mujoco.MjData(model), mujoco.MjData(plain)
    ours.qpos, theirs.qpos = model.key_qpos[0], posture.data.qpos
    ours.qvel = theirs.qvel[dofs] = np.cos(np.arange(len(servos.joints))) @ drive.motion
    for each, data in ((model, ours), (plain, theirs)):
        mujoco.mj_fwdPosition(each, data)
        mujoco.mj_fwdVelocity(each, data)
    bodies = [plain.body(index).name for index in range(1, plain.nbody)]
    masses = [model.body(name).mass[0] for name in bodies]
    _require_same("mass", bodies, masses, plain.body_mass[1:])
    joints = [model.joint(joint).name for joint in model.dof_jntid]
    inertia = _inertia(plain, theirs)[np.ix_(dofs, dofs)]
    _require_same("inertia", joints, _inertia(model, ours), inertia)
    unpowered = [data.qfrc_passive - data.qfrc_bias for data in (ours, theirs)]
    _require_same("force with no power", joints, unpowered[0], unpowered[1][dofs])

    gearing = np.flatnonzero(drive.gearing.any(0))
    ours.actuator_velocity[:] = 0
    for side, limits in ((-1, servos.min_torque), (1, servos.max_torque)):
        actuate(model, ours, drive.ctrl(np.full(len(limits), side * FAR))[model.actuator_ctrladr])
        names, torques = [joints[x] for x in gearing], (limits @ drive.gearing)[gearing]
        _require_same("torque at full command", names, ours.qfrc_actuator[gearing], torques)


def require_calm(model: mujoco.MjModel, ctrl: np.ndarray, name: str, contacts: bool) -> None:
    """Refuse a robot that diverges or shakes while its servos are told to keep their pose."""
    data, flags, speeds = mujoco.MjData(model), model.opt.disableflags, [np.zeros(model.nv)] * 2
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.ctrl = ctrl
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT.value * (not contacts)
    for _ in range(max(10, round(_SECONDS / model.opt.timestep))):
        mujoco.mj_step(model, data)
        speeds.append(data.qvel.copy())
        if not np.abs(data.qacc).max() < FAR:  # before MuJoCo sees it, and starts again
            break
    model.opt.disableflags = flags
    shaking = np.median(np.abs(np.diff(speeds[-20:], 2, axis=0)), 0) / 2
    diverged = data.warning.number[_WARNINGS].any() or data.time < 0.9 * _SECONDS
    if diverged or shaking.max() > _CHATTER:
        joint = model.joint(model.dof_jntid[np.nan_to_num(np.abs(speeds[-1])).argmax()]).name
        raise ConfigError(
            f"{name} does not keep still at rest: the simulation of {joint!r} is unstable at a "
            f"time step of {1000 * model.opt.timestep:.3g} ms. Pass its motors' true armature, or "
            "a lower kp and kd, or give the file a shorter time step."
        )


def _inertia(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    rows = np.zeros((model.nv, model.nv))
    for row, unit in zip(rows, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, row, unit)
    return rows


def _require_same(what: str, parts: list[str], ours: object, theirs: np.ndarray) -> None:
    found = np.asarray(ours)
    wrong = np.argwhere(~np.isclose(found, theirs, 1e-3, 1e-6 * np.abs(theirs).max() + 1e-9))
    if len(wrong):
        first = tuple(wrong[0])
        raise ConfigError(
            f"Surefoot cannot simulate {parts[first[0]]!r} as its file has it: its {what} would be "
            f"{found[first]:.4g}, and in plain MuJoCo it is {theirs[first]:.4g}. Drive that part "
            "with an ordinary motor or position servo, or leave it out of the file."
        )
