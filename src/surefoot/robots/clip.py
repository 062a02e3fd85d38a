"""A motion fitted to a robot: checked, resampled, set on the ground, and tabled for each step."""

from typing import NamedTuple

import numpy as np

from surefoot import ConfigError
from surefoot.robots import footing
from surefoot.robots.anatomy import HINGE
from surefoot.robots.motion import Frames
from surefoot.robots.poses import Poses, windows
from surefoot.robots.servos import Servos
from surefoot.robots.shapes import Spheres, capsules
from surefoot.robots.stance import Stance

_BEYOND = 0.5
"""The radians by which a joint may be past its range, and is brought back to it."""
_FREE_FALL, _BRIEF = -5.0, 0.04
"""A robot is in the air while it accelerates so, in m/s², for twice these seconds."""
_TONES, _AHEAD = 10, 0.2
"""The sines that tell the time within the clip, and the seconds that the policy sees ahead."""


class Clip(NamedTuple):
    """Tables with a row for each control step. Bodies and `qpos` are those of the plain model."""

    xpos: np.ndarray
    xquat: np.ndarray
    """Each body's pose, as the motion has it. All the rest is of the motion once it is steadied."""
    qpos: np.ndarray
    qvel: np.ndarray
    shares: np.ndarray
    feet: np.ndarray
    """Each leg's share of the weight, and the way from the trunk to its sole in the world."""
    velocity: np.ndarray
    spin: np.ndarray
    """The trunk's: in the world's axes, and in its own."""
    axes: np.ndarray
    """`[rows, 3, 3]`: the trunk's forward, left and up, as columns."""
    angles: np.ndarray
    targets: np.ndarray
    """The servos' targets that would take the robot to the next row, if it kept its balance."""
    cues: np.ndarray
    """What the policy is told of the clip."""
    parts: dict[int, Spheres]
    """Each rigid part as a capsule, whose centres are `[rows, 2, 3]`."""


def fit_clip(frames: Frames, stance: Stance, servos: Servos, dt: float) -> Clip:
    rows = _resampled(_within_ranges(frames.rows, stance), frames.fps, dt)
    floor = _floor_beneath(_upright(rows, frames.order, stance, dt))
    rows[:, :2] -= rows[0, :2]
    rows[:, 2] += stance.ground - floor
    given = _posed(rows, stance, dt)
    poses, model, root = footing.steadied(given), stance.model, stance.anatomy.root
    qvel, angles, frame = poses.velocities(), poses.angles(), stance.data.xmat[root].reshape(3, 3)
    axes, free = poses.xmat[:, root] @ frame.T, qvel[:, model.body_dofadr[root] :]
    velocity, spin = free[:, :3], free[:, 3:6] @ frame.T
    drag = (servos.kd + servos.damping) * np.gradient(angles, dt, axis=0)
    torques = (drag + footing.loads(poses)).clip(servos.min_torque, servos.max_torque)
    targets = _later(angles + torques / servos.kp, 1)

    shares, feet = footing.standing(poses)[1], poses.feet - poses.xpos[:, root, None]
    places = (feet @ axes).reshape(len(rows), -1)
    moving, heights = (velocity[:, None] @ axes)[:, 0], poses.feet[..., 2] - stance.ground
    cues = _cues(np.hstack([moving, spin, heights, places, shares]), dt)
    exported = axes.round(5), angles.round(5), targets.round(5), cues.round(5)
    state = poses.qpos, qvel, shares, feet, velocity, spin
    return Clip(given.xpos, given.xquat, *state, *exported, _parts(poses))


def _posed(rows: np.ndarray, stance: Stance, dt: float) -> Poses:
    qpos, at = np.tile(stance.data.qpos, (len(rows), 1)), stance.model.jnt_qposadr
    qpos[:, np.append(at[stance.free_joint] + np.arange(7), at[stance.anatomy.joints])] = rows
    return Poses(stance, qpos, dt)


def _parts(poses: Poses) -> dict[int, Spheres]:
    shapes = capsules(poses.stance.model, poses.stance.data, poses.stance.survey.touching)
    return {body: poses.carried(body, shape) for body, shape in shapes.items()}


def _bottoms(poses: Poses) -> np.ndarray:
    """The height of the robot's lowest point in each row."""
    feet = poses.stance.model.body_weldid[[leg.body for leg in poses.stance.legs]]
    shapes = poses.soles + [shape for body, shape in _parts(poses).items() if body not in feet]
    return np.min([shape.bottoms.min(1) for shape in shapes], 0)


def _upright(rows: np.ndarray, order: str, stance: Stance, dt: float) -> Poses:
    """Read rightly, a clip has its feet near the ground, and one of them about still."""

    def looseness(poses: Poses) -> float:
        speeds = np.linalg.norm(np.diff(poses.feet, axis=0), axis=2).min(1) / dt
        return float(np.abs(poses.feet[..., 2]).mean() + 0.05 * speeds.mean())

    poses, other = _posed(rows, stance, dt), rows.copy()
    other[:, 3:7] = np.roll(rows[:, 3:7], -1 if order == "xyzw" else 1, 1)
    if looseness(_posed(other, stance, dt)) < 0.6 * looseness(poses) - 0.01 * stance.height:
        raise ConfigError(
            f"The motion's quaternions seem to be in the other order: as {order}, its feet do "
            "not stand on the ground. A CSV file has them as xyzw, and all else as wxyz."
        )
    if abs(off := np.median(_bottoms(poses))) > 0.5 * stance.height:
        raise ConfigError(
            f"The motion has the robot's lowest point about {off:.3g} m above the ground. Give "
            "its positions in metres, with z up and the ground at 0."
        )
    return poses


def _cues(now: np.ndarray, dt: float) -> np.ndarray:
    rates = np.geomspace(0.5 / (len(now) * dt), 2, _TONES)
    turns = 2 * np.pi * np.outer(np.arange(len(now)) * dt, rates)
    return np.hstack([now, _later(now, round(_AHEAD / dt)) - now, np.sin(turns), np.cos(turns)])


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
                else "Give a clip for this robot, with its joints in the model's order."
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


def _floor_beneath(poses: Poses) -> np.ndarray:
    """Where the ground is in each row. The robot is on it, unless its weight is falling freely."""
    bottoms, rows = _bottoms(poses), np.arange(len(poses.com))
    change = np.gradient(np.gradient(poses.com[:, 2], poses.dt), poses.dt)
    half = round(_BRIEF / poses.dt)
    falls = windows(windows(change, half).mean(-1) < _FREE_FALL, half + 2).any(-1)
    grounded = ~falls | (rows == bottoms.argmin())
    return np.minimum(bottoms, np.interp(rows, rows[grounded], bottoms[grounded]))


def _later(table: np.ndarray, rows: int) -> np.ndarray:
    return table[np.minimum(np.arange(len(table)) + rows, len(table) - 1)]
