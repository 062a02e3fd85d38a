"""How a robot stands: its pose, the soles of its feet, and how its legs move those."""

from collections.abc import Sequence
from typing import Literal

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import SLIDE, Anatomy
from surefoot.robots.ground import Survey
from surefoot.robots.legs import Leg, find_legs
from surefoot.robots.posture import Pose, Posture
from surefoot.robots.scales import Scales
from surefoot.robots.shapes import RING, UP, fit_sole, hull

Forward = Literal["x", "y", "-x", "-y"]

_HEADINGS = {"x": 0.0, "y": np.pi / 2, "-x": np.pi, "-y": -np.pi / 2}
_STRAIGHT = 0.3
"""The angle below which a knee has too little room to push or to give."""
_BIPEDS_CROUCH, _CROUCHES = 0.95, (0.7, 0.75, 0.8, 0.85)
"""The share of its length that a straight leg is bent to. Weak motors get a straighter leg."""
_STANDING_EFFORT = 0.25
"""The share of its limit that a motor should need to stand. It needs twice that to trot."""
_SPRAWL = 0.55
"""The share of its length by which a sprawled leg reaches out, and down."""


class Stance(Posture):
    """The robot at rest on the ground above the origin, facing along x.

    Attributes:
        soles: The sole of each leg's foot.
        centres: The middle of each sole, `[legs, 3]`.
        leg_length: The mean length of a thigh and a shin together.
        is_sprawled: Whether the legs reach out sideways and swing about the vertical, as an ant's.
        ground: The height of the file's ground there.
        height: The height of the trunk above that ground.
        scales: What suits a robot of its size, that should carry its trunk as high as was asked.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        pose: Pose | None,
        motors: Sequence[str] | None,
        feet: Sequence[str] | None,
        forward: Forward | None,
        height: float | None,
        splay: float = 0.0,
    ) -> None:
        super().__init__(anatomy, pose)
        model, data = self.model, self.data
        self.survey = Survey(model, anatomy.root)
        self.free_joint = int(model.body_jntadr[anatomy.root])
        self._trunk_qpos = data.joint(self.free_joint).qpos
        self._turn_to(_HEADINGS[forward or "x"])
        self.legs = legs = find_legs(self, feet, self.survey.touching)
        if legs:
            self.learnt = sorted({int(motor) for leg in legs for motor in leg.motors})
        self.choose_motors(motors)
        if legs and anatomy.motors:
            hips = [leg.joints[0] for leg in legs]
            self.is_sprawled = len(legs) > 2 and bool((np.abs(data.xaxis[hips, 2]) > 0.9).all())
            knees = np.abs(data.xaxis[[self._knee(leg) for leg in legs], 0])
            if forward is None and (knees > 0.9).all() and not self.is_sprawled:
                anatomy.questions.append(
                    "The robot's knees bend about the x axis, so it does not seem to face along x. "
                    'Pass forward="y" or "-y", or "x" if it does.'
                )
        anatomy.ask()

        self.leg_length = float(np.mean([self._length(leg) for leg in legs]))
        self._find_soles()
        is_bent = self.has_keyframe and min(map(self._knee_angle, legs)) >= _STRAIGHT
        telescopes = any(model.jnt_type[self._knee(leg)] == SLIDE for leg in legs)
        if pose is None and not (is_bent or telescopes):
            self._crouch()
        if splay and pose is None and len(legs) > 2 and not self.is_sprawled:
            self._spread_feet(splay)
        self._set_down()
        self._require_standing()
        size = _CROUCHES[0] * self.leg_length if self.is_sprawled else height or self.height
        self.scales = Scales(len(legs), size, self.weight, self.leg_length)

    @property
    def torque(self) -> float:
        return self.scales.torque

    def gains(self) -> Scales:
        return self.scales

    def load(self) -> np.ndarray:
        mujoco.mj_fwdPosition(self.model, data := self._copy_of_data())
        mujoco.mj_fwdVelocity(self.model, data)
        return self.support_torques().sum(0) - data.qfrc_spring @ self.motion

    def tips(self) -> dict[str, tuple[int, np.ndarray]]:
        return {leg.foot: (leg.body, x) for leg, x in zip(self.legs, self.centres, strict=True)}

    def motor_speeds(self, index: int, motion: np.ndarray) -> np.ndarray:
        """`[motors]`: the speeds that give a sole a velocity and an angular velocity, `[6]`."""
        return self._least_squares(index, self.centres[index], motion)

    def can_sidestep(self) -> bool:
        """Whether the legs can move the feet sideways, which those that only pitch cannot."""
        rates = [self._jacobian(*leg)[1] * self.units for leg in enumerate(self.centres)]
        return bool(np.abs(rates)[:, self.learnt].max(1).min() > 0.1 * self.leg_length)

    def support_torques(self) -> np.ndarray:
        """`[legs, motors]`: the torques with which each leg bears its share of the weight."""
        legs = range(len(self.legs))
        arms = self.centres - self.data.subtree_com[self.anatomy.root]
        balance = np.vstack([np.ones(len(legs)), arms[:, :2].T if len(legs) > 2 else arms[:, 1]])
        shares = np.linalg.lstsq(balance, np.eye(len(balance))[0])[0]
        force = self.anatomy.mass * self.model.opt.gravity
        return np.array([shares[i] * force @ self._jacobian(i, self.centres[i])[:3] for i in legs])

    def lifting_offsets(self, index: int, height: float) -> np.ndarray:
        """`[motors]`: the change of angles that raises one sole straight up."""
        before, angles, motion = self.data.qpos.copy(), self.angles, self.motion
        self._move_sole(index, self.centres[index] + height * UP)
        change, self.data.qpos, self.motion = self.angles - angles, before, motion
        self.forward_kinematics()
        return change

    def _copy_of_data(self) -> mujoco.MjData:
        data = mujoco.MjData(self.model)
        data.qpos = self.data.qpos
        return data

    def _turn_to(self, heading: float) -> None:
        """Turn the robot, which faces along `heading` in its file, whatever its keyframe adds."""
        quat, change = self._trunk_qpos[3:], np.zeros(4)
        filed = self.model.body_quat[self.anatomy.root]
        mujoco.mju_mulQuat(change, quat, filed * [1, -1, -1, -1])
        mujoco.mju_axisAngle2Quat(change, UP, -heading - 2 * np.arctan2(change[3], change[0]))
        mujoco.mju_mulQuat(quat, change, quat.copy())
        self.forward_kinematics()

    def _crouch(self) -> None:
        """Bend the knees as far as the motors can bear with ease."""
        start, limits = self.data.qpos.copy(), [min(-x.low, x.high) for x in self.anatomy.motors]
        for share in [_BIPEDS_CROUCH] if len(self.legs) == 2 else _CROUCHES:
            self.data.qpos = start
            self._find_soles()
            self._bend_to(share)
            if (
                self.is_sprawled
                or (np.abs(self.load()) <= _STANDING_EFFORT * np.array(limits)).all()
            ):
                return

    def _spread_feet(self, splay: float) -> None:
        """Move each foot outward, as far as a turn of its leg by `splay` radians would."""
        sides = np.sign(self.centres[:, 1] - self.centres[:, 1].mean())
        shifts = splay * sides * (self._trunk_qpos[2] - self.centres[:, 2])
        for index, goal in enumerate(self.centres + np.outer(shifts, [0, 1, 0])):
            self._move_sole(index, goal)

    def _bend_to(self, share: float) -> None:
        """With the feet under the hips, or out from them, and on average under the weight."""
        data, legs, goals = self.data, self.legs, self.centres.copy()
        for leg, goal in zip(legs, goals, strict=True):
            if self.is_sprawled:
                hip = data.xanchor[leg.joints[1]]
                out = (goal - data.xanchor[leg.joints[0]]) * [1, 1, 0]
                goal[:] = hip + _SPRAWL * self._length(leg) * (out / np.linalg.norm(out) - UP)
                continue
            if len(legs) > 2:
                hip = data.xanchor[leg.joints[: leg.joints.index(self._knee(leg))]].mean(0)
                goal[0], goal[2] = hip[0], hip[2] - self._length(leg)
            goal[2] += (1 - share) * self._length(leg)
        # More than once, since bending moves the weight, and turns a level shin on to its tip.
        for nudge in (0.5, 0.5, 0.0)[not self.is_sprawled :]:
            goals[:, 0] += data.subtree_com[self.anatomy.root, 0] - goals[:, 0].mean()
            for index, goal in enumerate(goals):
                self._move_sole(index, goal, nudge * self._bending_sign(legs[index]))
            self._find_soles()

    def _bending_sign(self, leg: Leg) -> float:
        """Where the knee's range has more room. Else forward for a biped, and back for others."""
        knee = self._knee(leg)
        axis = self.data.xaxis[knee]
        if self.is_sprawled:  # the shin goes down
            return float(-np.sign(np.cross(axis, self._thigh_and_shin(leg)[0])[2]))
        room = self.model.jnt_range[knee].mean() - self.data.joint(knee).qpos[0]
        if self.model.jnt_limited[knee] and abs(room) > 0.1:
            return float(np.sign(room))
        return float(np.sign(axis[1])) * (1 if len(self.legs) == 2 else -1)

    def _move_sole(self, index: int, goal: np.ndarray, nudge: float = 0.0) -> None:
        """Inverse kinematics: move a sole's centre to `goal`, and keep a flat sole level.

        `nudge` first bends the knee, since a straight leg could bend either way.
        """
        leg = self.legs[index]
        foot = self.data.body(leg.body)
        level, offset = foot.xmat.reshape(3, 3).copy(), self.in_body(leg.body, self.centres[index])
        bending = self.motion[self.model.jnt_dofadr[self._knee(leg)]]
        self.turn(nudge * bending / (bending @ bending))
        for _ in range(40):
            turned = foot.xmat.reshape(3, 3)
            point = foot.xpos + turned @ offset
            miss = np.concatenate([goal - point, np.cross(turned.T, level.T).sum(0) / 2])
            change = self._least_squares(index, point, miss)
            self.turn(change.clip(-0.2 * self.units, 0.2 * self.units))
            if np.abs(change).max() < 1e-9:
                break

    def _least_squares(self, index: int, point: np.ndarray, motion: np.ndarray) -> np.ndarray:
        """Damped least squares over one leg's motors. A round foot may turn as it likes."""
        motors, turning = self.legs[index].motors, 0.3 * (len(self.soles[index].radii) > 1)
        weights = np.repeat([1 / self.leg_length, turning], 3)
        a = weights[:, None] * (self._jacobian(index, point) * self.units)[:, motors]
        change = np.zeros(len(self.units))
        change[motors] = np.linalg.solve(
            a.T @ a + 1e-4 * np.eye(len(motors)), a.T @ (weights * motion)
        )
        return change * self.units

    def _jacobian(self, index: int, point: np.ndarray) -> np.ndarray:
        """`[6, motors]`: how a point of a foot moves, and how the foot turns."""
        jacobian, foot = np.zeros((6, self.model.nv)), self.legs[index].body
        mujoco.mj_jac(self.model, self.data, jacobian[:3], jacobian[3:], point, foot)
        return jacobian @ self.motion

    def _chain(self, leg: Leg) -> np.ndarray:
        """Where a leg's joints are, and then the tip of its foot."""
        foot, anchors = hull(self.model, self.data, leg.geoms), self.data.xanchor[leg.joints]
        low = foot.bottoms < foot.bottoms.min() + 1e-3
        tip = np.append(foot.centres[low, :2].mean(0), foot.bottoms.min())
        if self.is_sprawled:
            tip = foot.centres[np.linalg.norm(foot.centres - anchors[-1], axis=1).argmax()]
        return np.vstack([anchors, tip])

    def _knee(self, leg: Leg) -> int:
        """The joint that slides, or else the one that is farthest from both ends of its leg."""
        hip, *between, tip = self._chain(leg)
        nearest = np.minimum(*(np.linalg.norm(between - end, axis=1) for end in (hip, tip)))
        slides = self.model.jnt_type[leg.joints[1:]] == SLIDE
        return leg.joints[1 + int(np.where(slides, np.inf, nearest).argmax())]

    def _thigh_and_shin(self, leg: Leg) -> tuple[np.ndarray, np.ndarray]:
        """The thigh and the shin as vectors, in the plane that the knee bends in."""
        chain, knee = self._chain(leg), self._knee(leg)
        axis, at = (
            self.data.xaxis[knee] * (self.model.jnt_type[knee] != SLIDE),
            leg.joints.index(knee),
        )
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

    def _find_soles(self) -> None:
        self.forward_kinematics()
        feet = [hull(self.model, self.data, leg.geoms) for leg in self.legs]
        self.soles = [fit_sole(foot, self.leg_length) for foot in feet]
        self.centres = np.array([sole.centres.mean(0) for sole in self.soles])

    def _set_down(self) -> None:
        """Above the origin, where no foot is in the ground whichever way the robot faces."""
        self._trunk_qpos[:2] = 0
        self._find_soles()
        radii = np.linalg.norm(np.concatenate([x.centres[:, :2] for x in self.soles]), axis=1)
        footprint = np.append(0, radii)[:, None, None] * RING[:, :2]
        self.ground = float(np.nanmax(self.survey.heights(footprint.reshape(-1, 2))))
        self._trunk_qpos[2] += self.ground - np.mean([sole.bottoms.min() for sole in self.soles])
        self._find_soles()
        self.height = float(self._trunk_qpos[2] - self.ground)

    def _require_standing(self) -> None:
        model, size = self.model, self.leg_length
        others = set(np.flatnonzero(self.survey.touching).tolist()).difference(
            *(x.geoms for x in self.legs)
        )
        lowest = {x: hull(model, self.data, [x]).bottoms.min() - self.ground for x in others}
        corners = np.concatenate([sole.centres[:, :2] for sole in self.soles])
        weight = self.data.subtree_com[self.anatomy.root, :2]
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
        example = model.joint(self.legs[0].joints[-1]).name
        raise ConfigError(
            f"The robot has no way to stand: in the pose tried, {cause}. Pass the name of a "
            f"keyframe as pose, or angles in radians, as in pose={{{example!r}: 0.5, ...}}."
        )
