"""A motion fitted to a robot: checked, resampled, set on the ground, and tabled for each step."""

import mujoco
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from surefoot import ConfigError
from surefoot.robots.anatomy import HINGE
from surefoot.robots.motion import Frames
from surefoot.robots.servos import Servos
from surefoot.robots.shapes import Spheres, capsules
from surefoot.robots.stance import Stance

_BEYOND = 0.5
"""The radians by which a joint may be past its range, and is brought back to it."""
_LONGEST_JUMP = 0.8
"""In seconds. A robot that is off the ground for longer floats by mistake."""
_HOVER = 0.025
"""The share of the robot's height up to which a foot counts as on the ground."""
_TONES, _AHEAD = 10, 0.2
"""The sines that tell the time within the clip, and the seconds that the policy sees ahead."""


class Clip:
    """Tables with a row for each control step. Bodies and `qpos` are those of the plain model.

    Attributes:
        qpos, qvel: The whole state.
        xpos, xquat: Each body's pose.
        axes: `[rows, 3, 3]`: the trunk's forward, left and up, as columns.
        angles: The learnt motors'.
        targets: The servos' targets that would take the robot to the next row, if it kept upright.
        cues: What the policy is told of the clip.
        parts: Each rigid part as a capsule, whose centres are `[rows, 2, 3]`.
    """

    def __init__(self, frames: Frames, stance: Stance, servos: Servos, dt: float) -> None:
        self._stance, model = stance, stance.model
        self._root = root = model.jnt_qposadr[stance.free_joint]
        self._pose(_resampled(_within_ranges(frames.rows, stance), frames.fps, dt))
        self._require_planted(frames.order, dt)
        self.qpos[:, root : root + 2] -= self.qpos[0, root : root + 2]
        self.qpos[:, root + 2] += stance.ground - _sunk(self._bottoms(), stance.height, dt)
        self._pose(self._rows())

        self.qvel = np.zeros((len(self.qpos), model.nv))
        for row, qvel in enumerate(self.qvel):
            before, after = max(row - 1, 0), min(row + 1, len(self.qpos) - 1)
            span = (after - before) * dt
            mujoco.mj_differentiatePos(model, qvel, span, self.qpos[before], self.qpos[after])
        frame = stance.data.xmat[stance.anatomy.root].reshape(3, 3)
        self.axes = self._xmat[:, stance.anatomy.root] @ frame.T
        free = self.qvel[:, model.jnt_dofadr[stance.free_joint] :]
        self.velocity, self.spin = free[:, :3], free[:, 3:6] @ frame.T
        gearing = stance.anatomy.gearing[stance.learnt]
        self.angles = self.qpos[:, model.jnt_qposadr[model.dof_jntid]] @ gearing.T
        drag = (servos.kd + servos.damping) * (self.qvel @ gearing.T)
        torques = (drag + self._loads()).clip(servos.min_torque, servos.max_torque)
        self.targets = _later(self.angles + torques / servos.kp, 1)
        self.cues = self._cues(dt)

    def _pose(self, rows: np.ndarray) -> None:
        """Set the tables of positions."""
        stance, model, data = self._stance, self._stance.model, mujoco.MjData(self._stance.model)
        self.qpos = np.tile(stance.data.qpos, (len(rows), 1))
        self.qpos[:, self._columns()] = rows
        self.xpos, self.xquat, xmat = (np.zeros((len(rows), model.nbody, n)) for n in (3, 4, 9))
        for row, data.qpos in enumerate(self.qpos):
            mujoco.mj_kinematics(model, data)
            self.xpos[row], self.xquat[row], xmat[row] = data.xpos, data.xquat, data.xmat
        self._xmat = xmat.reshape(len(rows), -1, 3, 3)
        shapes = capsules(model, stance.data, stance.survey.touching)
        self.parts = {body: self._carried(body, shape) for body, shape in shapes.items()}
        self._soles = [
            self._carried(x.body, y) for x, y in zip(stance.legs, stance.soles, strict=True)
        ]

    def _columns(self) -> np.ndarray:
        joints = self._stance.model.jnt_qposadr[self._stance.anatomy.joints]
        return np.append(self._root + np.arange(7), joints)

    def _rows(self) -> np.ndarray:
        return self.qpos[:, self._columns()]

    def _carried(self, body: int, shape: Spheres) -> Spheres:
        """Where a shape of the standing robot is in each row."""
        local = np.array([self._stance.in_body(body, centre) for centre in shape.centres])
        moved = self.xpos[:, body, None] + local @ self._xmat[:, body].swapaxes(1, 2)
        return Spheres(moved, shape.radii)

    def _bottoms(self) -> np.ndarray:
        """The height of the robot's lowest point in each row."""
        feet = {self._stance.model.body_weldid[leg.body] for leg in self._stance.legs}
        shapes = self._soles + [shape for body, shape in self.parts.items() if body not in feet]
        return np.min([shape.bottoms.min(1) for shape in shapes], 0)

    def _require_planted(self, order: str, dt: float) -> None:
        """Read rightly, a clip has its feet near the ground, and one of them about still."""

        def looseness() -> float:
            soles = np.stack([sole.centres.mean(1) for sole in self._soles], 1)
            speeds = np.linalg.norm(np.diff(soles, axis=0), axis=2).min(1) / dt
            return float(np.abs(soles[..., 2].min(1)).mean() + 0.3 * speeds.mean())

        rows, height, found = self._rows(), self._stance.height, looseness()
        other = rows.copy()
        other[:, 3:7] = np.roll(rows[:, 3:7], -1 if order == "xyzw" else 1, 1)
        self._pose(other)
        if looseness() < 0.5 * found - 0.02 * height:
            raise ConfigError(
                f"The motion's quaternions seem to be in the other order: as {order}, its feet do "
                "not stand on the ground. A CSV file has them as xyzw, and all else as wxyz."
            )
        self._pose(rows)
        if abs(off := np.median(self._bottoms())) > 0.5 * height:
            raise ConfigError(
                f"The motion has the robot's lowest point about {off:.3g} m above the ground. Give "
                "its positions in metres, with z up and the ground at 0."
            )

    def _loads(self) -> np.ndarray:
        """The learnt motors' torques that bear the weight, on the feet that are down and near."""
        stance, model, data = self._stance, self._stance.model, mujoco.MjData(self._stance.model)
        loads, rates = np.zeros((len(self.qpos), model.nv)), np.zeros((3, model.nv))
        heights = np.stack([sole.bottoms.min(1) for sole in self._soles], 1) - stance.ground
        down = np.exp(-((heights / (_HOVER * stance.height)) ** 2))
        soles = np.stack([sole.centres.mean(1) for sole in self._soles], 1)
        for row, data.qpos in enumerate(self.qpos):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_rne(model, data, 0, loads[row])
            away = np.linalg.norm(
                (soles[row] - data.subtree_com[stance.anatomy.root])[:, :2], axis=1
            )
            shares = down[row] / (away + 0.01)
            for leg, sole, share in zip(stance.legs, soles[row], shares, strict=True):
                mujoco.mj_jac(model, data, rates, None, sole, leg.body)
                loads[row] -= share / (shares.sum() + 1e-9) * stance.weight * rates[2]
            loads[row] *= down[row].max()
        return _windows(loads @ stance.motion[:, stance.learnt], 3).mean(-1)

    def _cues(self, dt: float) -> np.ndarray:
        stance, rows = self._stance, len(self.qpos)
        soles = np.stack([sole.centres.mean(1) for sole in self._soles], 1)
        places = (soles - self.xpos[:, stance.anatomy.root, None]) @ self.axes
        moving = [(self.velocity[:, None] @ self.axes)[:, 0], self.spin]
        now = np.hstack([*moving, soles[..., 2] - stance.ground, places.reshape(rows, -1)])
        turns = np.outer(np.arange(rows) * dt, np.geomspace(0.5 / (rows * dt), 2, _TONES))
        tones = np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)
        return np.hstack([now, _later(now, round(_AHEAD / dt)) - now, *tones])


def _within_ranges(rows: np.ndarray, stance: Stance) -> np.ndarray:
    model, joints, angles = stance.model, stance.anatomy.joints, rows[:, 7:]
    low, high = np.where(model.jnt_limited[joints], model.jnt_range[joints].T, [[-1e9], [1e9]])
    is_hinge = model.jnt_type[joints] == HINGE
    slack = np.where(is_hinge, _BEYOND, _BEYOND * (high - low))

    def excess(values: np.ndarray) -> np.ndarray:
        return np.abs(values - values.clip(low, high)) / slack

    if excess(angles).max() > 1:
        frame, joint = np.unravel_index(excess(angles).argmax(), angles.shape)
        in_degrees = np.abs(angles).max() > 2 * np.pi and excess(np.radians(angles)).max() <= 1
        raise ConfigError(
            f"In frame {frame + 1} the motion has {model.joint(joints[joint]).name!r} at "
            f"{angles[frame, joint]:.3g}, far outside its range of {low[joint]:.3g} to "
            f"{high[joint]:.3g}. "
            + (
                "Its angles seem to be in degrees. Give them in radians."
                if in_degrees
                else "Give a clip that was made for this robot, with its joints in the model's order."
            )
        )
    return np.hstack([rows[:, :7], angles.clip(low, high)])


def _resampled(rows: np.ndarray, fps: float, dt: float) -> np.ndarray:
    flips = np.cumprod(np.where((rows[1:, 3:7] * rows[:-1, 3:7]).sum(1) < 0, -1, 1))
    rows[1:, 3:7] *= flips[:, None]  # a quaternion and its negative are the same turn
    times = np.arange(0, len(rows) - 1 + 1e-6, fps * dt)
    if len(times) < 5:
        raise ConfigError(f"The motion lasts only {(len(rows) - 1) / fps:.2g} s. Check its fps.")
    rows = np.stack([np.interp(times, np.arange(len(rows)), column) for column in rows.T], 1)
    rows[:, 3:7] /= np.linalg.norm(rows[:, 3:7], axis=1, keepdims=True)
    return rows


def _sunk(bottoms: np.ndarray, height: float, dt: float) -> np.ndarray:
    """How far to lower each row, so that the robot is on the ground except when it jumps."""
    half = round(_LONGEST_JUMP / dt / 2)
    ground = _windows(_windows(bottoms, half).min(-1), half).max(-1)
    return np.minimum(bottoms, ground + _HOVER * height)


def _windows(values: np.ndarray, half: int) -> np.ndarray:
    """Each row with its neighbours on both sides, along a new last axis."""
    padded = np.pad(values, [(half, half)] + [(0, 0)] * (values.ndim - 1), "edge")
    return sliding_window_view(padded, 2 * half + 1, 0)


def _later(table: np.ndarray, rows: int) -> np.ndarray:
    return table[np.minimum(np.arange(len(table)) + rows, len(table) - 1)]
