"""A robot's left-right mirror: derived from where its joints are, and checked by its physics."""

from dataclasses import dataclass
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.robots.anatomy import HINGE, ancestors
from surefoot.robots.posture import Posture
from surefoot.robots.servos import Servos

FLIP = np.array([1.0, -1.0, 1.0])
_TOLERANCE = 0.1
_UNEVEN_FORCES = (0.15, 0.05)
"""At the trunk and at a joint, as shares of what is usual for the robot's weight. Real robots are a
little uneven, as a battery sits to one side, and so are randomized ones."""


@dataclass(frozen=True)
class Permutation:
    """In the mirror, entry i of a vector is `sign[i]` times entry `source[i]`."""

    source: np.ndarray
    sign: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.source] * self.sign

    @classmethod
    def in_place(cls, *signs: float) -> "Permutation":
        return cls(np.arange(len(signs)), np.array(signs, float))

    @classmethod
    def joined(cls, parts: list["Permutation"]) -> "Permutation":
        starts = np.cumsum([0, *(len(part.source) for part in parts)])
        sources = [part.source + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate(sources), np.concatenate([part.sign for part in parts]))


class Symmetry(NamedTuple):
    """The mirror of a value for each learnt joint, and of one for each foot."""

    joints: Permutation
    feet: Permutation


def find(posture: Posture, servos: Servos) -> Symmetry | str:
    """The robot's mirror, or how it is not symmetric."""
    tips = posture.tips()
    places = np.reshape([place for _, place in tips.values()], (-1, 3))
    nearest = np.array([np.linalg.norm(x * FLIP - places, axis=1).argmin() for x in places], int)
    sides = Symmetry(_pair_joints(posture), Permutation(nearest, np.ones(len(nearest))))
    for swap, names in ((sides.joints, servos.joints), (sides.feet, list(tips))):
        order = 1 + np.arange(len(names))
        if (unpaired := np.flatnonzero(swap(swap(order)) != order)).size:
            return f"nothing on the other side matches {names[unpaired[0]]!r}"
    return (
        _servo_asymmetry(posture, servos, sides.joints)
        or _physics_asymmetry(posture, servos, sides)
        or sides
    )


def _directions(posture: Posture) -> np.ndarray:
    """For each learnt motor, 1 if its joint turns the way that it does, and otherwise -1."""
    motors = [posture.anatomy.motors[index] for index in posture.learnt]
    return np.sign([motor.gearing[motor.dof] for motor in motors])


def _pair_joints(posture: Posture) -> Permutation:
    """Pairs each joint with the one that lies where its image does, and points that way."""
    model, data, joints = posture.model, posture.data, posture.joints[posture.learnt]
    anchors = data.xanchor[joints] - data.xpos[posture.anatomy.root]
    axes = data.xaxis[joints] * _directions(posture)[:, None]
    alike = (axes * FLIP * np.where(model.jnt_type[joints] == HINGE, -1, 1)[:, None]) @ axes.T
    depth = np.array([len(ancestors(model, body)) for body in model.jnt_bodyid[joints]])
    distance = np.linalg.norm(anchors[:, None] * FLIP - anchors, axis=-1) / posture.size
    source = (distance + (1 - np.abs(alike)) + 0.1 * (depth[:, None] != depth)).argmin(1)
    return Permutation(source, np.where(alike[np.arange(len(joints)), source] < 0, -1.0, 1.0))


def _servo_asymmetry(posture: Posture, servos: Servos, swap: Permutation) -> str | None:
    model, joints = posture.model, posture.joints[posture.learnt]
    room = model.jnt_range[joints].T - posture.data.qpos[model.jnt_qposadr[joints]]
    room = np.where(model.jnt_limited[joints], room / posture.units[posture.learnt], [[-1], [1]])
    room = np.sort(room.clip(-1, 1) * _directions(posture), 0)
    limits = np.array([servos.min_torque, servos.max_torque])
    alike = {
        "range": np.isclose(np.sort(swap(room), 0), room, 0, _TOLERANCE).all(0),
        "max_torque": np.isclose(np.sort(swap(limits), 0), limits, _TOLERANCE).all(0),
        "kp": np.isclose(servos.kp, servos.kp[swap.source], _TOLERANCE),
    }
    for name, same in alike.items():
        if not same.all():
            a, b = (servos.joints[i] for i in (same.argmin(), swap.source[same.argmin()]))
            return f"{a!r} and {b!r} differ in {name}"
    return None


def _physics_asymmetry(posture: Posture, servos: Servos, sides: Symmetry) -> str | None:
    """Put the robot through some motions and through their mirror images.

    The feet should go to mirrored places, and the motions should take mirrored forces.
    """
    swap = Permutation.joined([Permutation.in_place(*FLIP, *-FLIP), sides.joints])
    spread = np.array([[0.3], [1.0], [10.0]])  # of angles, speeds and accelerations
    units = np.append(np.ones(6), posture.units[posture.learnt])
    feet, forces = [], []
    for motion in spread * units * np.random.default_rng(0).standard_normal((12, 3, len(units))):
        here, force = _inverse_dynamics(posture, motion)
        there, image = _inverse_dynamics(posture, swap(motion))
        feet.append(np.linalg.norm(here[sides.feet.source] * FLIP - there, axis=1))
        forces.append([swap(force * units), image * units])
    if (miss := np.max(feet, 0)).max(initial=0) > 0.3 * _TOLERANCE * posture.size:
        foot = list(posture.tips())[miss.argmax()]
        return f"{foot!r} moves up to {miss.max():.3f} m away from its mirror image"
    error = np.sqrt(np.square(np.diff(forces, axis=1)).mean((0, 1)))
    usual = np.repeat([posture.weight, posture.torque], [3, len(units) - 3])
    excess = error / usual / np.repeat(_UNEVEN_FORCES, [6, len(units) - 6])
    if excess.max() > 1:
        part = ["the trunk"] * 6 + list(map(repr, servos.joints))
        return f"mirrored motions take forces that differ at {part[excess.argmax()]}"
    return None


def _inverse_dynamics(posture: Posture, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the feet are, and the forces that a motion takes.

    Its rows are angles, speeds and accelerations: of a free trunk in the world's axes, and then of
    the learnt motors.
    """
    model, data, root = posture.model, mujoco.MjData(posture.model), posture.anatomy.root
    moves = np.vstack([np.zeros((6, model.nv)), posture.motion[:, posture.learnt].T])
    if model.body_dofnum[root] == 6:
        own = moves[:6, model.body_dofadr[root] :]
        own[:3, :3], own[3:, 3:6] = np.eye(3), posture.data.xmat[root].reshape(3, 3)
    data.qpos = posture.data.qpos
    mujoco.mj_integratePos(model, data.qpos, motion[0, 6:] @ moves[6:], 1)
    data.qvel, data.qacc = motion[1:] @ moves
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_tendon(model, data)
    mujoco.mj_fwdVelocity(model, data)
    force = np.zeros(model.nv)
    mujoco.mj_rne(model, data, 1, force)
    force += model.dof_armature * data.qacc - data.qfrc_passive
    places = [
        data.xpos[foot] + data.xmat[foot].reshape(3, 3) @ posture.in_body(foot, place)
        for foot, place in posture.tips().values()
    ]
    return np.reshape(places, (-1, 3)), moves @ force
