"""Varied, seeded situations of a model in C MuJoCo, for the checks that `make` runs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import mujoco
import numpy as np

from surefoot.tasks import elements
from surefoot.tasks.task import model_field

Pose = Mapping[str, np.ndarray]
"""`MjData` fields to start from, such as `qpos` and `ctrl`."""

_STOPS = (0.0, 0.1, 0.3, 0.7, 1.5)
"""The seconds after which a run pauses: time for things to fall, land and reach their limits."""
_MOST_STEPS = 1000
_HOLD = 0.05
"""The seconds for which a run holds its controls."""
_WILD_SPEED, _NUDGE = 300.0, 1e-3
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class Trial:
    """One run from a pose, under random controls and pushes whose size is `vigour`, up to 1."""

    def __init__(self, model: mujoco.MjModel, pose: Pose, vigour: float, seed: int) -> None:
        self.model, self.data = model, mujoco.MjData(model)
        self.random = np.random.default_rng(seed)
        self._vigour = vigour
        for name, value in pose.items():
            getattr(self.data, name)[:] = value
        self._size = min(model.stat.extent, 1.0)
        self._unit = np.where(elements.sliding(model), self._size, 1)
        # A keyframe often rests exactly on the floor, where rounding decides whether it touches.
        mujoco.mj_integratePos(model, self.data.qpos, self._noise(_NUDGE * self._unit), 1)
        self._start, self._rest = self.save(), self.data.ctrl.copy()

    def situations(self) -> Iterator[None]:
        """Bring `data` into one situation after another, for as long as the physics is sound."""
        self._scatter()
        yield
        self.restore(self._start)
        self.kick()
        timestep = self.model.opt.timestep
        stops = {round(stop * min(1 / timestep, _MOST_STEPS / _STOPS[-1])) for stop in _STOPS}
        for step in range(max(stops) + 1):
            if step % max(round(_HOLD / timestep), 1) == 0:
                self.excite()
            if not self.sound():
                return
            if step in stops:
                yield
            mujoco.mj_step(self.model, self.data)

    def excite(self) -> None:
        """Draw new controls, which may pass their limits a little, and new pushes."""
        model, data = self.model, self.data
        limited = model.actuator_ctrllimited.astype(bool)
        low, high = np.where(limited[:, None], model.actuator_ctrlrange, [-1, 1]).T
        target = low + (high - low) * self.random.uniform(-0.1, 1.1, model.nu)
        data.ctrl = self._rest + self._vigour * (target - limited * self._rest)
        data.xfrc_applied[:, :3] = self._noise(np.tile(model.body_mass[:, None], 3))
        data.xfrc_applied[:, 3:] = self._noise(model.body_inertia)
        data.mocap_pos += self._noise(np.full(data.mocap_pos.shape, 0.002 * self._size))

    def kick(self) -> None:
        """Change every speed, so that what touches also slides, rolls and parts."""
        self.data.qvel += self._noise(self._unit)

    def sound(self) -> bool:
        calm = np.abs(self.data.qvel).max(initial=0) < _WILD_SPEED
        return bool(calm) and not self.data.warning.number.any()

    def save(self) -> np.ndarray:
        state = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, self.data, state, _STATE)
        return state

    def restore(self, state: np.ndarray) -> None:
        mujoco.mj_setState(self.model, self.data, state, _STATE)
        self.data.warning.number[:] = 0

    def _scatter(self) -> None:
        """Lift free bodies clear of the ground, and bend and spin every joint."""
        model, data = self.model, self.data
        mujoco.mj_integratePos(model, data.qpos, self._noise(0.3 * self._unit), 1)
        for joint, address in enumerate(model.jnt_qposadr):
            if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE.value:
                data.qpos[address + 2] += model.stat.extent
            elif model.jnt_limited[joint] and model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_BALL:
                low, high = model.jnt_range[joint]
                beyond = 0.01 * (high - low)
                data.qpos[address] = np.clip(data.qpos[address], low - beyond, high + beyond)
        data.qvel += self._noise(3 * self._unit)
        data.act += np.abs(self._noise(np.full(model.na, 0.3)))
        self.excite()

    def _noise(self, scale: np.ndarray) -> np.ndarray:
        return self._vigour * scale * self.random.standard_normal(scale.shape)


def poses(model: mujoco.MjModel, known: Sequence[Pose] = ()) -> list[Pose]:
    """Where episodes are known to start, and then the keyframes. Failing both, the default."""
    keys = [
        {name: getattr(model, f"key_{name}")[key] for name in ("qpos", "qvel", "act", "ctrl")}
        for key in range(model.nkey)
    ]
    return [*known, *keys] or [{}]


def write(model: mujoco.MjModel, fields: Mapping[str, np.ndarray]) -> None:
    """Change a model's fields, and those of the constants derived from them that are not given."""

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


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """A trial may diverge, which MuJoCo would print and log to a file in the user's folder."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)
