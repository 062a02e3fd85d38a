"""Makes a clip one that a robot could nearly play as it is, so that less is left to learn.

A retargeted clip stands on its toes, lets a foot hover, and carries a person's weight, not the
robot's. Here the feet that stand are put flat on the ground, and the weight is moved above them.
"""

import mujoco
import numpy as np

from surefoot.robots.poses import Poses, windows
from surefoot.robots.posture import GRAVITY
from surefoot.robots.shapes import UP

_HOVER, _CREEP = 0.04, 0.4
"""A foot stands up to this share of the robot's height, and this speed in m/s."""
_MOST_TILT, _MOST_SHIFT = 0.25, 0.12
"""The radians by which a foot is levelled, and the share of its height that the weight moves."""
_FREE = 0.1
"""How much it counts that a foot in the air stays where it was, and does not follow the trunk."""


def standing(poses: Poses) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, legs]`: from 0 to 1 how firmly each foot stands, and its share of the weight."""
    stance = poses.stance
    heights = np.stack([sole.bottoms.min(1) for sole in poses.soles], 1) - stance.ground
    speeds = np.linalg.norm(np.gradient(poses.feet[..., :2], poses.dt, axis=0), axis=2)
    firm = (2 - heights / (_HOVER * stance.height)).clip(0, 1)
    firm *= np.where(heights > heights.min(1, keepdims=True), (2 - speeds / _CREEP).clip(0, 1), 1)
    firm = windows(firm, 2).mean(-1)
    away = np.linalg.norm((poses.feet - poses.com[:, None])[..., :2], axis=2)
    shares = firm**2 / (away + 1e-3)
    return firm, shares / (shares.sum(1, keepdims=True) + 1e-9) * firm.max(1, keepdims=True)


def steadied(poses: Poses) -> Poses:
    """By inverse kinematics of the legs and of the trunk's position."""
    stance, (firm, shares) = poses.stance, standing(poses)
    model, data, root = stance.model, mujoco.MjData(stance.model), stance.anatomy.root
    motors = [motor for leg in stance.legs for motor in leg.motors]
    slides = np.eye(model.nv)[:, model.body_dofadr[root] :][:, :3]
    moves = np.hstack([slides, stance.motion[:, motors]])
    places, tilts = _footholds(poses, firm)
    centres, qpos = _balanced(poses, shares), poses.qpos.copy()
    rates, damping = np.zeros((6, model.nv)), np.diag([0, 0, 2e-2] + [1e-3] * len(motors))
    for row, data.qpos in enumerate(qpos):
        for _ in range(4):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacSubtreeCom(model, data, rates[:3], root)
            a, b = [rates[:2] @ moves], [(centres[row] - data.subtree_com[root])[:2]]
            for index, leg in enumerate(stance.legs):
                axes, was = data.xmat[leg.body].reshape(3, 3), poses.xmat[row, leg.body]
                sole = data.xpos[leg.body] + axes @ stance.in_body(leg.body, stance.centres[index])
                mujoco.mj_jac(model, data, rates[:3], rates[3:], sole, leg.body)
                back = (change := was @ axes.T)[[2, 0, 1], [1, 2, 0]] - change[[1, 2, 0], [2, 0, 1]]
                weights = np.repeat([1, 0.2 * (len(stance.soles[index].radii) > 1)], 3)
                weights *= _FREE + (1 - _FREE) * firm[row, index]
                a.append(weights[:, None] * rates @ moves)
                b.append(
                    weights * np.append(places[row, index] - sole, back / 2 + tilts[row, index])
                )
            slopes, misses = np.vstack(a), np.concatenate(b)
            step = np.linalg.solve(slopes.T @ slopes + damping, slopes.T @ misses)
            mujoco.mj_integratePos(model, data.qpos, moves @ step, 1)
            stance.clip_to_ranges(data.qpos)
        qpos[row] = data.qpos
    return Poses(stance, poses.qpos + windows(qpos - poses.qpos, 2).mean(-1), poses.dt)


def _footholds(poses: Poses, firm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, legs, 3]`: where each sole should be, and the turn that levels it."""
    stance, places, tilts = poses.stance, poses.feet.copy(), np.zeros_like(poses.feet)
    for index, (leg, sole) in enumerate(zip(stance.legs, poses.soles, strict=True)):
        tilt = np.cross(poses.xmat[:, leg.body] @ stance.data.xmat[leg.body, 6:], UP)
        tilt *= _MOST_TILT / np.linalg.norm(tilt, axis=1, keepdims=True).clip(_MOST_TILT)
        tilts[:, index] = tilt * firm[:, index, None]
        rises = np.cross(tilts[:, index, None], sole.centres - places[:, index, None])[..., 2]
        places[:, index, 2] -= firm[:, index] * ((sole.bottoms + rises).min(1) - stance.ground)
    return places, tilts


def _balanced(poses: Poses, shares: np.ndarray) -> np.ndarray:
    """The path of an inverted pendulum's mass, whose pivot moves among the feet by those shares."""
    height = poses.stance.height
    pivots = poses.com + (shares[..., None] * (poses.feet - poses.com[:, None])).sum(1)
    half = round(4 * (steps := np.sqrt(height / GRAVITY) / poses.dt))
    kernel = np.exp(-np.abs(np.arange(-half, half + 1)) / steps)
    shift = (windows(pivots, half) @ kernel / kernel.sum() - poses.com) * [1, 1, 0]
    most = _MOST_SHIFT * height
    return poses.com + shift * most / np.linalg.norm(shift, axis=1, keepdims=True).clip(most)


def loads(poses: Poses) -> np.ndarray:
    """`[rows, joints]`: the learnt motors' torques that bear the weight."""
    stance, shares = poses.stance, standing(poses)[1]
    model, data = stance.model, mujoco.MjData(stance.model)
    forces, rates = np.zeros((len(shares), model.nv)), np.zeros((3, model.nv))
    for row, data.qpos in enumerate(poses.qpos):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_rne(model, data, 0, forces[row])
        for leg, sole, share in zip(stance.legs, poses.feet[row], shares[row], strict=True):
            mujoco.mj_jac(model, data, rates, None, sole, leg.body)
            forces[row] -= share * stance.weight * rates[2]
    return forces @ stance.motion[:, stance.learnt]
