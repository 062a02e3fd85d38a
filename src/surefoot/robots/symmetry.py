"""A robot's left-right mirror: derived from where its joints are, and checked by its physics."""

from dataclasses import dataclass
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.robots.anatomy import ancestors
from surefoot.robots.stance import Stance
from surefoot.robots.tuning import Servos

_FLIP = np.array([1.0, -1.0, 1.0])
_TOLERANCE = 0.1
"""Real robots are a little uneven: a battery sits to one side, and parts are weighed apart."""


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


def find(stance: Stance, servos: Servos) -> Symmetry | str:
    """The robot's mirror, or how it is not symmetric."""
    nearest = np.linalg.norm(stance.centres[:, None] * _FLIP - stance.centres, axis=-1).argmin(1)
    sides = Symmetry(_pair_joints(stance), Permutation(nearest, np.ones(len(nearest))))
    feet = [leg.foot for leg in stance.anatomy.legs]
    for swap, names in ((sides.joints, servos.joints), (sides.feet, feet)):
        order = 1 + np.arange(len(names))
        if (unpaired := np.flatnonzero(swap(swap(order)) != order)).size:
            return f"nothing on the other side matches {names[unpaired[0]]!r}"
    return (
        _servo_asymmetry(stance, servos, sides.joints) or _physics_asymmetry(stance, sides) or sides
    )


def _pair_joints(stance: Stance) -> Permutation:
    """Pairs each joint with the one that lies where its image does, and points that way."""
    model, data, joints = stance.model, stance.data, stance.anatomy.learnt
    anchors, axes = data.xanchor[joints], data.xaxis[joints]
    turns = model.jnt_type[joints] == int(mujoco.mjtJoint.mjJNT_HINGE)
    alike = (axes * _FLIP * np.where(turns, -1, 1)[:, None]) @ axes.T
    depth = np.array([len(ancestors(model, body)) for body in model.jnt_bodyid[joints]])
    distance = np.linalg.norm(anchors[:, None] * _FLIP - anchors, axis=-1) / stance.leg_length
    source = (distance + (1 - np.abs(alike)) + 0.1 * (depth[:, None] != depth)).argmin(1)
    return Permutation(source, np.sign(alike[np.arange(len(joints)), source]))


def _servo_asymmetry(stance: Stance, servos: Servos, swap: Permutation) -> str | None:
    model, joints = stance.model, stance.anatomy.learnt
    limited = model.jnt_limited[joints, None] != 0
    room = np.where(limited, model.jnt_range[joints] - servos.pose[:, None], [-9, 9]).clip(-1, 1)
    unequal = np.abs(np.sort(swap(room.T), 0) - room.T).max(0) > _TOLERANCE
    found = {"range": unequal}
    for name in ("kp", "max_torque"):
        values = getattr(servos, name)
        found[name] = ~np.isclose(values, values[swap.source], rtol=_TOLERANCE)
    for name, unequal in found.items():
        if unequal.any():
            a, b = (servos.joints[i] for i in (unequal.argmax(), swap.source[unequal.argmax()]))
            return f"{a!r} and {b!r} differ in {name}"
    return None


def _physics_asymmetry(stance: Stance, sides: Symmetry) -> str | None:
    """Put the robot through some motions and through their mirror images.

    The feet should go to mirrored places, and the motions should take mirrored forces.
    """
    anatomy, model, count = stance.anatomy, stance.model, len(stance.anatomy.learnt)
    random = np.random.default_rng(0)
    swap = Permutation.joined([Permutation.in_place(*_FLIP, *-_FLIP), sides.joints])
    spread = np.array([[0.3], [1.0], [10.0]])  # of angles, speeds and accelerations
    feet, forces = [], []
    for motion in spread * random.standard_normal((12, 3, 6 + count)):
        here, force = _inverse_dynamics(stance, motion)
        there, image = _inverse_dynamics(stance, swap(motion))
        feet.append(np.linalg.norm(here[sides.feet.source] * _FLIP - there, axis=1))
        forces.append([swap(force), image])
    if (miss := np.max(feet, 0)).max() > 0.3 * _TOLERANCE * stance.leg_length:
        foot = anatomy.legs[miss.argmax()].foot
        return f"{foot!r} moves up to {miss.max():.3f} m away from its mirror image"
    expected, found = np.swapaxes(forces, 0, 1)
    size = np.sqrt(np.square(expected).mean(0))
    error = np.sqrt(np.square(expected - found).mean(0)) / (size + 0.008 * size.max())
    if error.max() > _TOLERANCE:
        part = ["the trunk"] * 6 + [repr(model.joint(joint).name) for joint in anatomy.learnt]
        worst = f"{error.max():.0%} at {part[error.argmax()]}"
        return f"mirrored motions take forces that differ by {worst}"
    return None


def _inverse_dynamics(stance: Stance, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the soles are, and the forces that a motion takes.

    Its rows are angles, speeds and accelerations: of the trunk in the world's axes, and then of
    the learnt joints.
    """
    anatomy, model, data = stance.anatomy, stance.model, mujoco.MjData(stance.model)
    own = np.eye(6 + len(anatomy.learnt))
    own[3:6, 3:6] = stance.data.xmat[anatomy.trunk].reshape(3, 3)  # a free joint turns in its frame
    dofs = [*(model.jnt_dofadr[anatomy.root] + np.arange(6)), *model.jnt_dofadr[anatomy.learnt]]
    data.qpos = stance.data.qpos
    data.qpos[model.jnt_qposadr[anatomy.learnt]] += motion[0, 6:]
    data.qvel[dofs], data.qacc[dofs] = motion[1:] @ own
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    mujoco.mj_tendon(model, data)
    mujoco.mj_fwdVelocity(model, data)
    force = np.zeros(model.nv)
    mujoco.mj_rne(model, data, 1, force)
    force += model.dof_armature * data.qacc - data.qfrc_passive
    places = [
        data.xpos[foot] + data.xmat[foot].reshape(3, 3) @ stance.in_body(foot, centre)
        for (_, foot, _), centre in zip(anatomy.legs, stance.centres, strict=True)
    ]
    return np.array(places), own @ force[dofs]
