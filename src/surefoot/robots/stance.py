"""How a robot stands: its pose, the soles of its feet, and how its legs move those."""

import itertools
from collections.abc import Mapping
from typing import Literal, NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import Anatomy, Leg, per_joint

Forward = Literal["x", "y", "-x", "-y"]
Pose = str | Mapping[str, float]

_HEADINGS = {"x": 0.0, "y": np.pi / 2, "-x": np.pi, "-y": -np.pi / 2}
_KEYFRAMES = ("home", "standing", "stand")
_STRAIGHT = 0.3
"""The angle below which a knee has too little room to push or to give."""
_CROUCH = {2: 0.95, 4: 0.7}
"""By the number of legs: the share of its length that a straight leg is bent to."""

_GEOM = mujoco.mjtGeom
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_RING = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES], 1)
_UP = np.array([0, 0, 1.0])
_GLOBE = np.concatenate([np.cos(x) * _RING + np.sin(x) * _UP for x in np.linspace(-1.57, 1.57, 13)])
_DOWNWARDS = np.concatenate([np.sin(x) * _RING - np.cos(x) * _UP for x in (0.0, 0.25, 0.5)])
"""Unit vectors: round the equator, all over a sphere, and near straight down."""


class Spheres(NamedTuple):
    """A shape as the convex hull of spheres: centres `[n, 3]` in the world, and radii `[n]`."""

    centres: np.ndarray
    radii: np.ndarray

    @property
    def bottoms(self) -> np.ndarray:
        return self.centres[:, 2] - self.radii


class Stance:
    """The robot at rest on the floor above the origin, facing along x.

    Attributes:
        data: That state, with its positions computed.
        soles: The sole of each leg's foot.
        centres: The middle of each sole, `[legs, 3]`.
        leg_length: The mean length of a thigh and a shin together.
        ground: The height of the file's floor.
        height: The height of the trunk above that floor.
    """

    def __init__(self, anatomy: Anatomy, pose: Pose | None, forward: Forward | None) -> None:
        self.anatomy, self.model = anatomy, (model := anatomy.model)
        self.data = data = mujoco.MjData(model)
        self._trunk_qpos = data.qpos[model.jnt_qposadr[anatomy.root] :][:7]
        has_keyframe = self._set_pose(pose)
        self._turn_forward(forward)
        self.leg_length = float(np.mean([self._length(leg) for leg in anatomy.legs]))
        self._find_soles()
        if pose is None and (
            not has_keyframe or min(map(self._knee_angle, anatomy.legs)) < _STRAIGHT
        ):
            self._crouch()
        self.ground = float(data.geom_xpos[anatomy.floor, 2])
        self._trunk_qpos[:2] = 0
        self._trunk_qpos[2] += self.ground - np.mean([sole.bottoms.min() for sole in self.soles])
        self._find_soles()
        self.height = float(self._trunk_qpos[2] - self.ground)
        self._require_standing()

    def in_body(self, body: int, point: np.ndarray) -> np.ndarray:
        """A point of the world, in a body's frame."""
        return self.data.xmat[body].reshape(3, 3).T @ (point - self.data.xpos[body])

    def joint_speeds(self, index: int, motion: np.ndarray) -> np.ndarray:
        """`[nv]`: the joint speeds that give a sole a velocity and an angular velocity, `[6]`."""
        return self._least_squares(index, self.centres[index], motion)

    def can_sidestep(self) -> bool:
        """Whether the legs can move the feet sideways, which those that only pitch cannot."""
        dofs = self.model.jnt_dofadr[self.anatomy.learnt]
        reaches = [np.abs(self._jacobian(*leg)[1, dofs]).max() for leg in enumerate(self.centres)]
        return bool(min(reaches) > 0.1 * self.leg_length)

    def support_torques(self) -> np.ndarray:
        """`[legs, nv]`: the joint torques with which each leg bears its share of the weight."""
        model, trunk, legs = self.model, self.anatomy.trunk, range(len(self.soles))
        arms = self.centres - self.data.subtree_com[trunk]
        balance = np.vstack([np.ones(len(legs)), arms[:, :2].T if len(legs) == 4 else arms[:, 1]])
        shares = np.linalg.lstsq(balance, np.eye(len(balance))[0])[0]
        force = model.body_subtreemass[trunk] * model.opt.gravity
        return np.array([shares[i] * force @ self._jacobian(i, self.centres[i])[:3] for i in legs])

    def lifting_offsets(self, index: int, height: float) -> np.ndarray:
        """`[nq]`: the change of pose that raises one sole straight up."""
        before = self.data.qpos.copy()
        self._move_sole(index, self.centres[index] + np.array([0, 0, height]))
        change, self.data.qpos = self.data.qpos - before, before
        self._forward_kinematics()
        return change

    def _set_pose(self, pose: Pose | None) -> bool:
        """Go to a pose. Returns whether the model has a keyframe to start from."""
        model, data = self.model, self.data
        keys = [model.key(index).name for index in range(model.nkey)]
        if isinstance(pose, str) and pose not in keys:
            raise ConfigError(
                f"The model has no keyframe {pose!r}. Its keyframes: {', '.join(keys) or 'none'}. "
                "pose can also give angles by joint name."
            )
        usual = [name for name in (*_KEYFRAMES, *keys) if name in keys]
        if usual:
            data.qpos = model.key_qpos[keys.index(pose if isinstance(pose, str) else usual[0])]
        joints = np.flatnonzero(model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)).tolist()
        given = {} if isinstance(pose, str) else per_joint("pose", pose, model, joints)
        for joint in joints:
            angle = data.joint(joint).qpos
            angle[0] = self._clip_to_range(joint, given.get(joint, angle[0]))
            if joint in given and angle[0] != given[joint]:
                raise ConfigError(
                    f"pose puts {model.joint(joint).name!r} at {given[joint]}, outside its range "
                    f"{model.jnt_range[joint].tolist()}. Angles are in radians."
                )
        self._forward_kinematics()
        return bool(usual)

    def _turn_forward(self, forward: Forward | None) -> None:
        axes = np.array([self.data.xaxis[self._knee(leg)] for leg in self.anatomy.legs])
        if forward is None and (np.abs(axes[:, 0]) > 0.9).all():
            raise ConfigError(
                "The robot's knees bend about the x axis, so it does not seem to face along x. "
                'Pass forward="y" or "-y", or "x" if it does.'
            )
        turn = np.zeros(4)
        mujoco.mju_axisAngle2Quat(turn, [0, 0, 1], -_HEADINGS[forward or "x"])
        mujoco.mju_mulQuat(self._trunk_qpos[3:], turn, self._trunk_qpos[3:].copy())
        self._forward_kinematics()

    def _crouch(self) -> None:
        """Bend the knees, with the feet under the hips and, on average, under the weight."""
        data, legs = self.data, self.anatomy.legs
        goals = self.centres.copy()
        for leg, goal in zip(legs, goals, strict=True):
            if len(legs) == 4:
                hip = data.xanchor[leg.joints[: leg.joints.index(self._knee(leg))]].mean(0)
                goal[0], goal[2] = hip[0], hip[2] - self._length(leg)
            goal[2] += (1 - _CROUCH[len(legs)]) * self._length(leg)
        for nudge in (0.5, 0.0):  # twice, since bending moves the weight
            goals[:, 0] += data.subtree_com[self.anatomy.trunk, 0] - goals[:, 0].mean()
            for index, goal in enumerate(goals):
                self._move_sole(index, goal, nudge * self._bending_sign(legs[index]))
            self._find_soles()

    def _bending_sign(self, leg: Leg) -> float:
        """Where the knee's range has more room. Else forward for a biped, and back for others."""
        knee = self._knee(leg)
        room = self.model.jnt_range[knee].mean() - self.data.joint(knee).qpos[0]
        if self.model.jnt_limited[knee] and abs(room) > 0.1:
            return float(np.sign(room))
        return float(np.sign(self.data.xaxis[knee, 1])) * (1 if len(self.anatomy.legs) == 2 else -1)

    def _move_sole(self, index: int, goal: np.ndarray, nudge: float = 0.0) -> None:
        """Inverse kinematics: move a sole's centre to `goal`, and keep a flat sole level.

        `nudge` first bends the knee, since a straight leg could bend either way.
        """
        model, data, leg = self.model, self.data, self.anatomy.legs[index]
        foot = data.body(leg.body)
        level = foot.xmat.reshape(3, 3).copy()
        offset = self.in_body(leg.body, self.centres[index])
        data.joint(self._knee(leg)).qpos += nudge
        for _ in range(40):
            self._forward_kinematics()
            turned = foot.xmat.reshape(3, 3)
            point = foot.xpos + turned @ offset
            miss = np.concatenate([goal - point, np.cross(turned.T, level.T).sum(0) / 2])
            change = self._least_squares(index, point, miss).clip(-0.2, 0.2)
            for joint in leg.joints:
                angle = data.joint(joint).qpos
                angle[0] = self._clip_to_range(joint, angle[0] + change[model.jnt_dofadr[joint]])
        self._forward_kinematics()

    def _least_squares(self, index: int, point: np.ndarray, motion: np.ndarray) -> np.ndarray:
        """Damped least squares over one leg. A round foot may turn as it likes."""
        dofs = self.model.jnt_dofadr[self.anatomy.legs[index].joints]
        turning = 0.3 * (len(self.soles[index].radii) > 1)
        weights = np.repeat([1 / self.leg_length, turning], 3)
        a, b = weights[:, None] * self._jacobian(index, point)[:, dofs], weights * motion
        change = np.zeros(self.model.nv)
        change[dofs] = np.linalg.solve(a.T @ a + 1e-4 * np.eye(len(dofs)), a.T @ b)
        return change

    def _jacobian(self, index: int, point: np.ndarray) -> np.ndarray:
        """`[6, nv]`: how a point of a foot moves, and how the foot turns."""
        jacobian, foot = np.zeros((6, self.model.nv)), self.anatomy.legs[index].body
        mujoco.mj_jac(self.model, self.data, jacobian[:3], jacobian[3:], point, foot)
        return jacobian

    def _chain(self, leg: Leg) -> np.ndarray:
        """Where a leg's joints are, and then the middle of its foot's lowest points."""
        foot = _hull(self.model, self.data, foot_geoms(self.anatomy, leg))
        low = foot.bottoms < foot.bottoms.min() + 1e-3
        tip = np.append(foot.centres[low, :2].mean(0), foot.bottoms.min())
        return np.vstack([self.data.xanchor[leg.joints], tip])

    def _knee(self, leg: Leg) -> int:
        """The joint that is farthest from both ends of its leg."""
        hip, *between, tip = self._chain(leg)
        nearest = np.minimum(*(np.linalg.norm(between - end, axis=1) for end in (hip, tip)))
        return leg.joints[1 + int(nearest.argmax())]

    def _thigh_and_shin(self, leg: Leg) -> tuple[np.ndarray, np.ndarray]:
        """The thigh and the shin as vectors, in the plane that the knee bends in."""
        chain, knee = self._chain(leg), self._knee(leg)
        axis, at = self.data.xaxis[knee], leg.joints.index(knee)
        alike = np.abs(self.data.xaxis[leg.joints] @ axis) > 0.9
        hip = next(iter(np.flatnonzero(alike[:at])), 0)
        ankle = next(iter(at + 1 + np.flatnonzero(alike[at + 1 :])), -1)
        thigh, shin = chain[at] - chain[hip], chain[ankle] - chain[at]
        return thigh - axis * (axis @ thigh), shin - axis * (axis @ shin)

    def _length(self, leg: Leg) -> float:
        return float(sum(map(np.linalg.norm, self._thigh_and_shin(leg))))

    def _knee_angle(self, leg: Leg) -> float:
        thigh, shin = self._thigh_and_shin(leg)
        return float(np.arctan2(np.linalg.norm(np.cross(thigh, shin)), thigh @ shin))

    def _clip_to_range(self, joint: int, angle: float) -> float:
        limited = self.model.jnt_limited[joint]
        return float(np.clip(angle, *self.model.jnt_range[joint]) if limited else angle)

    def _forward_kinematics(self) -> None:
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)

    def _find_soles(self) -> None:
        self._forward_kinematics()
        legs = self.anatomy.legs
        self.soles = [_fit_sole(self.anatomy, self.data, leg, self.leg_length) for leg in legs]
        self.centres = np.array([sole.centres.mean(0) for sole in self.soles])

    def _require_standing(self) -> None:
        anatomy, model, size = self.anatomy, self.model, self.leg_length
        feet = model.body_weldid[[leg.body for leg in anatomy.legs]]
        others = (model.body_rootid == anatomy.trunk) & ~np.isin(model.body_weldid, feet)
        lowest = {
            geom: _hull(model, self.data, [geom]).bottoms.min() - self.ground
            for geom in _floor_geoms(anatomy, others)
        }
        corners = np.concatenate([sole.centres[:, :2] for sole in self.soles])
        weight = self.data.subtree_com[anatomy.trunk, :2]
        uneven = np.ptp([sole.bottoms.min() for sole in self.soles])
        if self.height < 0.25 * size:
            cause = "its feet are not below its trunk"
        elif uneven > 0.05 * size:
            cause = f"its feet differ in height by {uneven:.3f} m"
        elif below := [geom for geom, height in lowest.items() if height < -0.03 * size]:
            cause = f"{model.body(model.geom_bodyid[below[0]]).name!r} is lower than its feet"
        elif np.maximum(corners.min(0) - weight, weight - corners.max(0)).max() > 0.15 * size:
            cause = "its weight is not above its feet"
        else:
            return
        example = anatomy.names(anatomy.legs[0].joints)[-1]
        raise ConfigError(
            f"The robot has no way to stand: in the pose tried, {cause}. Pass the name of a "
            f"keyframe as pose, or angles in radians, as in pose={{{example!r}: 0.5, ...}}."
        )


def foot_geoms(anatomy: Anatomy, leg: Leg) -> list[int]:
    weld = anatomy.model.body_weldid
    if geoms := _floor_geoms(anatomy, weld == weld[leg.body]):
        return geoms
    raise ConfigError(
        f"The robot has no way to stand: nothing on the foot {leg.foot!r} collides with the floor. "
        "Give it a collision geom, or pass as feet the parts that have one."
    )


def _floor_geoms(anatomy: Anatomy, bodies: np.ndarray) -> list[int]:
    """The geoms that can touch the floor, on the bodies of a mask."""
    model, floor = anatomy.model, anatomy.floor
    meets = (model.geom_contype & model.geom_conaffinity[floor]) != 0
    meets |= (model.geom_conaffinity & model.geom_contype[floor]) != 0
    meets[model.pair_geom1[model.pair_geom2 == floor]] = True
    meets[model.pair_geom2[model.pair_geom1 == floor]] = True
    return np.flatnonzero(meets & bodies[model.geom_bodyid]).tolist()


def _hull(model: mujoco.MjModel, data: mujoco.MjData, geoms: list[int]) -> Spheres:
    """Spheres with the same convex hull as these geoms."""
    centres, radii = [], []
    for geom in geoms:
        points, radius = _local_hull(model, geom)
        centres.append(data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T)
        radii.append(np.full(len(points), radius))
    return Spheres(np.concatenate(centres), np.concatenate(radii))


def _fit_sole(anatomy: Anatomy, data: mujoco.MjData, leg: Leg, size: float) -> Spheres:
    """The corners of a flat foot, or one sphere for a round one. `size` is the leg's length."""
    foot = _hull(anatomy.model, data, foot_geoms(anatomy, leg))
    low = foot.bottoms < foot.bottoms.min() + 0.01 * size
    centres, radii = foot.centres[low], foot.radii[low]
    if np.ptp(centres[:, :2], axis=0).max() < 0.12 * size:
        return _fit_sphere(foot, size)
    across = (centres[:, :2] - centres[:, :2].mean(0)) / np.ptp(centres[:, :2], axis=0).clip(1e-3)
    corners = np.unique((across @ _CORNERS[::2, :2].T).argmax(0))
    centres, radii = centres[corners], radii[corners].clip(min=0.005 * size)
    centres[:, 2] = foot.bottoms.min() + radii
    return Spheres(centres, radii)


def _fit_sphere(foot: Spheres, size: float) -> Spheres:
    """The sphere that reaches as far as the foot does, in the directions that it may roll to."""
    reach = (foot.centres @ _DOWNWARDS.T + foot.radii[:, None]).max(0)
    terms = np.column_stack([_DOWNWARDS, np.ones(len(reach))])
    *centre, radius = np.linalg.lstsq(terms, reach)[0]
    radius = np.clip(radius, 0.005 * size, 0.15 * size)
    centre[2] = foot.bottoms.min() + radius
    return Spheres(np.array([centre]), np.array([radius]))


def _local_hull(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, float]:
    """Points in a geom's frame, and the radius around them."""
    kind, size = _GEOM(model.geom_type[geom]), model.geom_size[geom]
    if kind == _GEOM.mjGEOM_SPHERE:
        return np.zeros((1, 3)), size[0]
    if kind == _GEOM.mjGEOM_CAPSULE:
        return np.outer([-1, 1], size[1] * _UP), size[0]
    if kind == _GEOM.mjGEOM_CYLINDER:
        return np.concatenate([size[0] * _RING + end * size[1] * _UP for end in (-1, 1)]), 0.0
    if kind == _GEOM.mjGEOM_ELLIPSOID:
        return _GLOBE * size, 0.0
    if kind == _GEOM.mjGEOM_BOX:
        return _CORNERS * size, 0.0
    mesh = model.geom_dataid[geom]
    return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]], 0.0
