"""How a robot stands, and how its legs move a foot from there."""

from collections.abc import Mapping
from typing import Literal

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots import soles
from surefoot.robots.anatomy import Anatomy, Leg, per_joint

Forward = Literal["x", "y", "-x", "-y"]
Pose = str | Mapping[str, float]

_HEADINGS = {"x": 0.0, "y": np.pi / 2, "-x": np.pi, "-y": -np.pi / 2}
_KEYFRAMES = ("home", "standing", "stand")
_STRAIGHT = 0.3
"""The angle below which a knee has too little room to push or to give."""
_CROUCH = {2: 0.95, 4: 0.7}
"""By the number of legs: the share of its length that a straight leg is bent to."""


class Stance:
    """The robot at rest on the floor above the origin, facing along x.

    Attributes:
        data: That state, with its positions computed.
        soles: Each leg's.
        height: The trunk's, above the floor.
    """

    def __init__(self, anatomy: Anatomy, pose: Pose | None, forward: Forward | None) -> None:
        self.anatomy, self.model = anatomy, (model := anatomy.model)
        self.data = data = mujoco.MjData(model)
        self._place = data.qpos[model.jnt_qposadr[anatomy.root] :][:7]
        drawn_up = self._take(pose)
        self._face(forward)
        self.leg_length = float(np.mean([self._length(leg) for leg in anatomy.legs]))
        self._find_soles()
        if pose is None and (not drawn_up or min(map(self._bend, anatomy.legs)) < _STRAIGHT):
            self._crouch()
        self.ground = float(data.geom_xpos[anatomy.floor, 2])
        self._place[:2] = 0
        self._place[2] += self.ground - np.mean([sole.bottoms.min() for sole in self.soles])
        self._find_soles()
        self.height = float(self._place[2] - self.ground)
        self._require_standing()

    def centre(self, index: int) -> np.ndarray:
        """The middle of a leg's sole."""
        return self.soles[index].centres.mean(0)

    def jacobian(self, index: int) -> np.ndarray:
        """`[6, nv]`: how a sole's centre moves, and how it turns."""
        return self._jacobian(self.anatomy.legs[index], self.centre(index))

    def rates(self, index: int, motion: np.ndarray) -> np.ndarray:
        """`[nv]`: the joint speeds that give a sole a velocity and an angular velocity, `[6]`."""
        return self._solve(index, self.jacobian(index), motion)

    def sidesteps(self) -> bool:
        """Whether the legs can move the feet sideways, which those that only pitch cannot."""
        dofs = self.model.jnt_dofadr[self.anatomy.learnt]
        reaches = [np.abs(self.jacobian(leg)[1, dofs]).max() for leg in range(len(self.soles))]
        return bool(min(reaches) > 0.1 * self.leg_length)

    def support(self) -> np.ndarray:
        """`[legs, nv]`: the joint torques with which each leg bears its share of the weight."""
        model, trunk, legs = self.model, self.anatomy.trunk, range(len(self.soles))
        arms = np.array([self.centre(leg) for leg in legs]) - self.data.subtree_com[trunk]
        balance = np.vstack([np.ones(len(legs)), arms[:, :2].T if len(legs) == 4 else arms[:, 1]])
        shares = np.linalg.lstsq(balance, np.eye(len(balance))[0])[0]
        force = model.body_subtreemass[trunk] * model.opt.gravity
        return np.array([shares[leg] * force @ self.jacobian(leg)[:3] for leg in legs])

    def lifted(self, index: int, height: float) -> np.ndarray:
        """`[nq]`: the change of pose that raises one sole straight up."""
        before = self.data.qpos.copy()
        self._reach(index, self.centre(index) + np.array([0, 0, height]))
        change, self.data.qpos = self.data.qpos - before, before
        self._update()
        return change

    def _take(self, pose: Pose | None) -> bool:
        """Go to a pose. Returns False if there is only the model's zero to go to."""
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
            angle[0] = self._within_range(joint, given.get(joint, angle[0]))
            if joint in given and angle[0] != given[joint]:
                raise ConfigError(
                    f"pose puts {model.joint(joint).name!r} at {given[joint]}, outside its range "
                    f"{model.jnt_range[joint].tolist()}. Angles are in radians."
                )
        self._update()
        return bool(usual)

    def _face(self, forward: Forward | None) -> None:
        axes = np.array([self.data.xaxis[self._knee(leg)] for leg in self.anatomy.legs])
        if forward is None and (np.abs(axes[:, 0]) > 0.9).all():
            raise ConfigError(
                "The robot's knees bend about the x axis, so it does not seem to face along x. "
                'Pass forward="y" or "-y", or "x" if it does.'
            )
        turn = np.zeros(4)
        mujoco.mju_axisAngle2Quat(turn, [0, 0, 1], -_HEADINGS[forward or "x"])
        mujoco.mju_mulQuat(self._place[3:], turn, self._place[3:].copy())
        self._update()

    def _crouch(self) -> None:
        """Bend the knees, with the feet under the hips and, on average, under the weight."""
        data, legs = self.data, self.anatomy.legs
        goals = np.array([self.centre(index) for index in range(len(legs))])
        for leg, goal in zip(legs, goals, strict=True):
            if len(legs) == 4:
                hip = data.xanchor[leg.joints[: leg.joints.index(self._knee(leg))]].mean(0)
                goal[0], goal[2] = hip[0], hip[2] - self._length(leg)
            goal[2] += (1 - _CROUCH[len(legs)]) * self._length(leg)
        for nudge in (0.5, 0.0):  # twice, since bending moves the weight
            goals[:, 0] += data.subtree_com[self.anatomy.trunk, 0] - goals[:, 0].mean()
            for index, goal in enumerate(goals):
                self._reach(index, goal, nudge * self._bending_sign(legs[index]))
            self._find_soles()

    def _bending_sign(self, leg: Leg) -> float:
        """Where the knee's range has more room. Else forward for a biped, and back for others."""
        knee = self._knee(leg)
        room = self.model.jnt_range[knee].mean() - self.data.joint(knee).qpos[0]
        if self.model.jnt_limited[knee] and abs(room) > 0.1:
            return float(np.sign(room))
        return float(np.sign(self.data.xaxis[knee, 1])) * (1 if len(self.anatomy.legs) == 2 else -1)

    def _reach(self, index: int, goal: np.ndarray, nudge: float = 0.0) -> None:
        """Move a sole's centre to `goal`, and keep a flat one level. `nudge` first bends the knee,
        since a straight leg cannot tell which way to."""
        model, data, leg = self.model, self.data, self.anatomy.legs[index]
        foot = data.body(leg.body)
        level = foot.xmat.reshape(3, 3).copy()
        offset = level.T @ (self.centre(index) - foot.xpos)
        data.joint(self._knee(leg)).qpos += nudge
        for _ in range(40):
            self._update()
            turned = foot.xmat.reshape(3, 3)
            point = foot.xpos + turned @ offset
            miss = np.concatenate([goal - point, np.cross(turned.T, level.T).sum(0) / 2])
            change = self._solve(index, self._jacobian(leg, point), miss).clip(-0.2, 0.2)
            for joint in leg.joints:
                angle = data.joint(joint).qpos
                angle[0] = self._within_range(joint, angle[0] + change[model.jnt_dofadr[joint]])
        self._update()

    def _solve(self, index: int, jacobian: np.ndarray, motion: np.ndarray) -> np.ndarray:
        """Damped least squares over one leg. How a round foot turns is of no account."""
        dofs = self.model.jnt_dofadr[self.anatomy.legs[index].joints]
        turning = 0.3 * (len(self.soles[index].radii) > 1)
        weights = np.repeat([1 / self.leg_length, turning], 3)
        a, b = weights[:, None] * jacobian[:, dofs], weights * motion
        change = np.zeros(self.model.nv)
        change[dofs] = np.linalg.solve(a.T @ a + 1e-4 * np.eye(len(dofs)), a.T @ b)
        return change

    def _jacobian(self, leg: Leg, point: np.ndarray) -> np.ndarray:
        jacobian = np.zeros((6, self.model.nv))
        mujoco.mj_jac(self.model, self.data, jacobian[:3], jacobian[3:], point, leg.body)
        return jacobian

    def _tip(self, leg: Leg) -> np.ndarray:
        """The point of a foot that is lowest, or the middle of those that are."""
        foot = soles.outline(self.model, self.data, soles.foot_geoms(self.anatomy, leg))
        low = foot.bottoms < foot.bottoms.min() + 1e-3
        return np.append(foot.centres[low, :2].mean(0), foot.bottoms.min())

    def _chain(self, leg: Leg) -> np.ndarray:
        return np.vstack([self.data.xanchor[leg.joints], self._tip(leg)])

    def _knee(self, leg: Leg) -> int:
        """The joint that is farthest from both ends of its leg."""
        hip, *between, tip = self._chain(leg)
        nearest = np.minimum(*(np.linalg.norm(between - end, axis=1) for end in (hip, tip)))
        return leg.joints[1 + int(nearest.argmax())]

    def _limbs(self, leg: Leg) -> tuple[np.ndarray, np.ndarray]:
        """The thigh and the shin as vectors, in the plane that the knee bends in."""
        chain, knee = self._chain(leg), self._knee(leg)
        axis, at = self.data.xaxis[knee], leg.joints.index(knee)
        alike = np.abs(self.data.xaxis[leg.joints] @ axis) > 0.9
        hip = next(iter(np.flatnonzero(alike[:at])), 0)
        ankle = next(iter(at + 1 + np.flatnonzero(alike[at + 1 :])), -1)
        thigh, shin = chain[at] - chain[hip], chain[ankle] - chain[at]
        return thigh - axis * (axis @ thigh), shin - axis * (axis @ shin)

    def _length(self, leg: Leg) -> float:
        return float(sum(map(np.linalg.norm, self._limbs(leg))))

    def _bend(self, leg: Leg) -> float:
        thigh, shin = self._limbs(leg)
        return float(np.arctan2(np.linalg.norm(np.cross(thigh, shin)), thigh @ shin))

    def _within_range(self, joint: int, angle: float) -> float:
        limited = self.model.jnt_limited[joint]
        return float(np.clip(angle, *self.model.jnt_range[joint]) if limited else angle)

    def _update(self) -> None:
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)

    def _find_soles(self) -> None:
        self._update()
        legs = self.anatomy.legs
        self.soles = [soles.sole(self.anatomy, self.data, leg, self.leg_length) for leg in legs]

    def _require_standing(self) -> None:
        anatomy, model, size = self.anatomy, self.model, self.leg_length
        feet = model.body_weldid[[leg.body for leg in anatomy.legs]]
        others = (model.body_rootid == anatomy.trunk) & ~np.isin(model.body_weldid, feet)
        lowest = {
            geom: soles.outline(model, self.data, [geom]).bottoms.min() - self.ground
            for geom in soles.colliding(anatomy, others)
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
