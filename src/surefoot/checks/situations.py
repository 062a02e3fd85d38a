"""Varied, seeded situations of a model in C MuJoCo: flying, landing, and touching each thing."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import mujoco
import numpy as np

from surefoot.tasks.model import can_collide, is_sliding

Pose = Mapping[str, np.ndarray]
"""`MjData` fields to start from, such as `qpos` and `ctrl`."""

_STOPS = (0.0, 0.1, 0.3, 0.7, 1.5)
"""The seconds after which a run pauses: time for things to fall, land and reach their limits."""
_MAX_STEPS = 1000
_HOLD = 0.05
"""The seconds for which a run holds its controls."""
_MAX_SPEED, _NUDGE = 300.0, 1e-3
"""The gain in speed at which a run counts as diverged, and the size of the noise on its start."""
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION

_PLACEMENT = ("pos", "quat", "size", "aabb", "rbound", "sameframe", "bodyid", "dataid")
_APPEARANCE = ("rgba", "matid", "group")
_MAX_KINDS, _MAX_MOVERS, _MAX_MOVES, _FAR = 8, 8, 50, 100
_DEPTH, _TURN = 1e-3, 0.3
"""How far two geoms end up in each other, for a model of 1 m, and the radians of one move."""


class Trial:
    """One run from a pose, under random controls and pushes whose size is `intensity`, up to 1."""

    def __init__(self, model: mujoco.MjModel, pose: Pose, intensity: float, seed: int) -> None:
        self.model, self.data = model, mujoco.MjData(model)
        self.random = np.random.default_rng(seed)
        self._intensity = intensity
        for name, value in pose.items():
            getattr(self.data, name)[:] = value
        self._size = min(model.stat.extent, 1.0)
        self._unit = np.where(is_sliding(model), self._size, 1)
        # A keyframe often rests exactly on the floor, where rounding decides whether it touches.
        mujoco.mj_integratePos(model, self.data.qpos, self._noise(_NUDGE * self._unit), 1)
        self._start, self._rest = self.save(), self.data.ctrl.copy()
        self._max_speed = _MAX_SPEED + np.abs(self.data.qvel).max(initial=0)

    def situations(self) -> Iterator[None]:
        """Bring `data` into one situation after another, for as long as the physics is stable."""
        self._scatter()
        yield
        self.restore(self._start)
        self.kick()
        timestep = self.model.opt.timestep
        stops = {round(stop * min(1 / timestep, _MAX_STEPS / _STOPS[-1])) for stop in _STOPS}
        for step in range(max(stops) + 1):
            if step % max(round(_HOLD / timestep), 1) == 0:
                self.draw_inputs()
            if not self.stable():
                return
            if step in stops:
                yield
            mujoco.mj_step(self.model, self.data)

    def draw_inputs(self) -> None:
        """Draw new controls, which may pass their limits a little, and new pushes."""
        model, data = self.model, self.data
        limited = model.actuator_ctrllimited.astype(bool)
        low, high = np.where(limited[:, None], model.actuator_ctrlrange, [-1, 1]).T
        target = low + (high - low) * self.random.uniform(-0.1, 1.1, model.nu)
        data.ctrl = self._rest + self._intensity * (target - limited * self._rest)
        data.xfrc_applied[:, :3] = self._noise(np.tile(model.body_mass[:, None], 3))
        data.xfrc_applied[:, 3:] = self._noise(model.body_inertia)
        data.mocap_pos += self._noise(np.full(data.mocap_pos.shape, 0.002 * self._size))

    def kick(self) -> None:
        """Change every speed, so that what touches also slides, rolls and parts."""
        self.data.qvel += self._noise(self._unit)

    def stable(self) -> bool:
        calm = np.abs(self.data.qvel).max(initial=0) < self._max_speed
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
        self.draw_inputs()

    def _noise(self, scale: np.ndarray) -> np.ndarray:
        return self._intensity * scale * self.random.standard_normal(scale.shape)


def start_poses(model: mujoco.MjModel, known: Sequence[Pose] = ()) -> list[Pose]:
    """Where episodes are known to start, and then the keyframes. Failing both, the default."""
    keys = [
        {name: getattr(model, f"key_{name}")[key] for name in ("qpos", "qvel", "act", "ctrl")}
        for key in range(model.nkey)
    ]
    return [*known, *keys] or [{}]


@contextlib.contextmanager
def mujoco_warnings_off() -> Iterator[None]:
    """A trial may diverge, which MuJoCo would print and log to a file in the user's folder."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def contact_poses(model: mujoco.MjModel, start: Pose) -> Iterator[Pose]:
    """Poses in which a model touches each kind of fixed geom, however far from `start` that is.

    Geoms are of one kind if they differ only in their placement and their appearance.
    """
    same = {f"geom_{name}" for name in (*_PLACEMENT, *_APPEARANCE)}
    fields = [getattr(model, x) for x in dir(model) if x.startswith("geom_") and x not in same]
    moving = np.flatnonzero(moves := model.body_treeid[model.geom_bodyid] >= 0)
    collides = can_collide(model, moving)
    for first, second in zip(model.pair_geom1, model.pair_geom2, strict=True):
        collides[[first, second]] |= moving == [[second], [first]]
    fixed = np.flatnonzero(~moves & collides.any(1))
    kinds = {b"".join(x[geom].tobytes() for x in fields): geom for geom in fixed.tolist()}
    data, far = Trial(model, start, 0.0, 0).data, _FAR * model.stat.extent
    mujoco.mj_kinematics(model, data)
    for geom in [*kinds.values()][:_MAX_KINDS]:
        with contextlib.suppress(mujoco.FatalError):  # not all shapes have a distance
            movers = moving[collides[geom]]
            gaps = [mujoco.mj_geomDistance(model, data, x, geom, far, None) for x in movers]
            nearest = movers[np.argsort(gaps)[:_MAX_MOVERS]]
            attempts = (_move_into_contact(model, start, mover, geom) for mover in nearest)
            if pose := next(filter(None, attempts), None):
                yield pose


def _move_into_contact(model: mujoco.MjModel, start: Pose, mover: int, goal: int) -> Pose | None:
    """Bring one geom to touch the other, by sliding where it can and else by turning."""
    data, far = Trial(model, start, 0.0, 0).data, _FAR * model.stat.extent
    ends, jacobian = np.zeros(6), np.zeros((3, model.nv))
    slides, depth = is_sliding(model), _DEPTH * min(model.stat.extent, 1.0)
    weights, most = np.where(slides, 1, 1e-3), np.where(slides, far, _TURN)
    limited = (model.jnt_limited != 0) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL.value)
    bounded = model.jnt_qposadr[limited]
    for _ in range(_MAX_MOVES):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        if (gap := mujoco.mj_geomDistance(model, data, mover, goal, far, ends)) <= 0:
            return {**start, "qpos": data.qpos.copy()} if gap > -10 * depth else None
        mujoco.mj_jac(model, data, jacobian, None, ends[:3], model.geom_bodyid[mover])
        way = (ends[3:] - ends[:3]) * (1 + depth / gap)
        move = weights * (np.linalg.pinv(jacobian * weights) @ way)
        mujoco.mj_integratePos(model, data.qpos, move, 1 / max(1, np.abs(move / most).max()))
        data.qpos[bounded] = data.qpos[bounded].clip(*model.jnt_range[limited].T)
    return None
