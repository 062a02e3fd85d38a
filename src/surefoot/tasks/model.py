"""Reads and writes an `MjModel`: its fields, its collision filter and its position servos."""

from collections.abc import Mapping
from typing import Any, NoReturn

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError
from surefoot.tasks.task import model_field

MODEL_CURE = "To vary a field of the model, use randomize. To move a body, make it a mocap body."
_GAIN, _DYNAMICS = mujoco.mjtGain, mujoco.mjtDyn


def set_fields(model: mujoco.MjModel, fields: Mapping[str, np.ndarray]) -> None:
    """Change a model's fields, and update the derived constants that are not among them."""

    def assign() -> None:
        for name, value in fields.items():
            if np.ndim(own := model_field(model, name)):
                own[:] = np.reshape(value, own.shape)
            else:
                group, _, leaf = name.partition(".")
                setattr(getattr(model, group), leaf, float(value))

    if fields:
        assign()
        mujoco.mj_setConst(model, mujoco.MjData(model))
        assign()


def by_output(model: mujoco.MjModel, values: np.ndarray) -> np.ndarray:
    """From a row for each actuator to a row for each force output, of which one can have three."""
    return np.repeat(values, model.actuator_outnum, axis=0)


def can_collide(model: mujoco.MjModel, others: np.ndarray | slice = slice(None)) -> np.ndarray:
    """`[ngeom, others]`: whether two geoms of different bodies pass the collision bitmasks."""
    kind, affinity = model.geom_contype, model.geom_conaffinity
    meets = (kind[:, None] & affinity[others]) | (affinity[:, None] & kind[others])
    body = model.body_weldid[model.geom_bodyid]
    return (meets != 0) & (body[:, None] != body[others])


def is_sliding(model: mujoco.MjModel) -> np.ndarray:
    """`[nv]`: whether a dof is a length, and not an angle."""
    kind = model.jnt_type[model.dof_jntid]
    index = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    free = (kind == mujoco.mjtJoint.mjJNT_FREE.value) & (index < 3)
    return free | (kind == mujoco.mjtJoint.mjJNT_SLIDE.value)


def holding_control(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """`data.ctrl`, with each position servo aimed at its present length."""
    ctrl = data.ctrl.copy()
    for index in range(model.nactuator):
        target = _servo_target(model, data, index)
        if target is not None and model.actuator_dyntype[index] != _DYNAMICS.mjDYN_INTEGRATOR:
            first = model.actuator_ctrladr[index]
            ctrl[first : first + len(target)] = target
    return ctrl


def servos_pulling_away(model: mujoco.MjModel, poses: np.ndarray) -> list[str]:
    """The servos that aim at their activation, and that an activation of 0 pulls out of `poses`."""
    lagging = (_DYNAMICS.mjDYN_INTEGRATOR, _DYNAMICS.mjDYN_FILTER, _DYNAMICS.mjDYN_FILTEREXACT)
    servos = np.flatnonzero(np.isin(model.actuator_dyntype, [int(kind) for kind in lagging]))
    if not len(servos):
        return []
    data, distance = mujoco.MjData(model), np.zeros(model.nactuator)
    for pose in poses:
        data.qpos = pose
        mujoco.mj_fwdPosition(model, data)
        for index in servos.tolist():
            if (target := _servo_target(model, data, index)) is not None:
                distance[index] += abs(target[0]) / len(poses)
    return [model.actuator(i).name or f"number {i}" for i in np.flatnonzero(distance > 0.1)]


def _servo_target(model: mujoco.MjModel, data: mujoco.MjData, index: int) -> np.ndarray | None:
    """The input at which an actuator's spring is slack, or None if it is no position servo."""
    first, gain = model.actuator_outadr[index], _GAIN(model.actuator_gaintype[index])
    length = data.actuator_length[first : first + model.actuator_outnum[index]]
    inputs = model.actuator_ctrlspec[index]
    if gain == _GAIN.mjGAIN_SO3:
        if inputs != mujoco.mjtCtrlChart.mjCHART_QUAT:
            return length
        quat = np.array([1.0, 0, 0, 0])
        mujoco.mju_quatIntegrate(quat, length, 1)
        return quat
    if gain in (_GAIN.mjGAIN_PID, _GAIN.mjGAIN_DCMOTOR):
        return length if inputs & int(mujoco.mjtCtrlInput.mjINPUT_POS) else None
    affine = model.actuator_biastype[index] == mujoco.mjtBias.mjBIAS_AFFINE
    scale, stiffness = model.actuator_gainprm[index, 0], -model.actuator_biasprm[index, 1]
    if gain == _GAIN.mjGAIN_FIXED and affine and scale and stiffness:
        return length * stiffness / scale
    return None


def read_only(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy that refuses writes, which no simulation would see. MuJoCo's functions take it."""
    guarded = _Model.__new__(_Model)
    guarded.__setstate__(model.__getstate__())
    return guarded


def _refuse(*_: object) -> NoReturn:
    raise ConfigError(f"A task cannot write to sim.model. {MODEL_CURE}")


def _guarded(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if callable(value):  # such as `model.body`
        return lambda *args, **kwargs: _guarded(value(*args, **kwargs))
    is_part = type(value).__module__.startswith("mujoco._structs")
    return _Part(value) if is_part else value


class _Part:
    """`model.opt`, `model.body(name)` and their like."""

    def __init__(self, part: object) -> None:
        vars(self)["_part"] = part

    def __getattr__(self, name: str) -> Any:
        return _guarded(getattr(self._part, name))

    __setattr__ = _refuse


class _Model(mujoco.MjModel):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value if name.startswith("_") else _guarded(value)

    __setattr__ = _refuse
