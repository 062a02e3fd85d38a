"""A robot at rest: its pose, and how its motors move it from there, through any couplings."""

from collections.abc import Mapping, Sequence

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import SLIDE, Anatomy
from surefoot.robots.arguments import per_joint
from surefoot.robots.scales import Scales

Pose = str | Mapping[str, float]

_KEYFRAMES = ("home", "standing", "stand")
GRAVITY = 9.81
_LEVER = 0.35
"""As a share of the robot's size, the distance of a slide that counts as one radian of a hinge."""
_ABSURD_TORQUE = 15
"""No motor is this many times as strong as it must be to hold the whole robot at arm's length."""


class Posture:
    """Any robot in the pose that it starts from. `Stance` adds what it takes to stand on legs.

    Attributes:
        data: That state, with its positions computed.
        size: How far the robot reaches from its root.
        motion: `[nv, motors]`: how each degree of freedom moves with each motor's angle.
        units: `[motors]`: 1 for a hinge, and for a slide the metres that count as a radian.
        learnt: The motors that actions move, in the actions' order.
    """

    def __init__(self, anatomy: Anatomy, pose: Pose | None) -> None:
        self.anatomy, self.model = anatomy, (model := anatomy.model)
        self.data = mujoco.MjData(model)
        self.has_keyframe = self._set_pose(pose)
        places = self.data.geom_xpos[model.body_rootid[model.geom_bodyid] == anatomy.root]
        places = np.vstack([places, self.data.xanchor[anatomy.joints]])
        self.size = float(np.linalg.norm(places - self.data.xpos[anatomy.root], axis=1).max())
        self.weight = anatomy.mass * GRAVITY
        self.joints = model.dof_jntid[[motor.dof for motor in anatomy.motors]]
        """The joint that each motor has most to do with."""
        travel = np.where(model.jnt_limited, np.ptp(model.jnt_range, 1), np.inf)[self.joints]
        slides = model.jnt_type[self.joints] == SLIDE
        self.units = np.where(slides, np.minimum(travel, _LEVER * self.size), 1)
        self.learnt = list(range(len(anatomy.motors)))

    @property
    def torque(self) -> float:
        """The torque that is usual in a robot of this weight and size."""
        return self.weight * self.size

    @property
    def angles(self) -> np.ndarray:
        """`[motors]`"""
        return self.anatomy.gearing @ self.data.qpos[self.model.jnt_qposadr[self.model.dof_jntid]]

    def gains(self) -> Scales | None:
        """What suits the learnt servos, if they bear the robot's weight."""
        return None

    def load(self) -> np.ndarray:
        """`[motors]`: the torques that it takes to keep this pose."""
        return np.zeros(len(self.anatomy.motors))

    def tips(self) -> dict[str, tuple[int, np.ndarray]]:
        """The points that must go to mirrored places, by name: a body, and a place in the world."""
        return {}

    def choose_motors(self, names: Sequence[str] | None) -> None:
        """Set `learnt`, and question what the file says of those motors."""
        known = [motor.name for motor in self.anatomy.motors]
        if names is not None:
            if not names or len(set(names)) < len(names) or not set(known) >= set(names):
                raise ConfigError(
                    f"motors is {list(names)}. It must name joints that have motors, once each. "
                    f"Choose from: {', '.join(known)}."
                )
            self.learnt = [known.index(name) for name in names]
        if not known:
            self.anatomy.questions.append(
                "The robot has no motors. Pass max_torque, in N m, to give every joint one, or "
                'give it by joint, as in max_torque={"knee": 20.0, ...}.'
            )
        most = _ABSURD_TORQUE * self.weight * self.size / self.units
        for index in self.learnt:
            motor = self.anatomy.motors[index]
            if most[index] < motor.high < np.inf and not motor.is_given:
                self.anatomy.questions.append(
                    f"The file gives {motor.name!r} a limit of {motor.high:g} N m, which no robot "
                    f"of {self.anatomy.mass:.3g} kg has. Pass its motors' true limit as max_torque."
                )
                break

    def in_body(self, body: int, point: np.ndarray) -> np.ndarray:
        """A point of the world, in a body's frame."""
        return self.data.xmat[body].reshape(3, 3).T @ (point - self.data.xpos[body])

    def turn(self, change: np.ndarray) -> None:
        """Turn the motors by `[motors]`, as far as the joints' ranges allow."""
        mujoco.mj_integratePos(self.model, self.data.qpos, self.motion @ change, 1)
        self.clip_to_ranges(self.data.qpos)
        self._settle(np.zeros(self.model.nv, bool))

    def forward_kinematics(self) -> None:
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)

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
        names = [model.joint(joint).name for joint in self.anatomy.joints]
        given = {} if isinstance(pose, str) else per_joint("pose", pose, names)
        for name, angle in given.items():
            low, high = model.joint(name).range
            if model.joint(name).limited and not low <= angle <= high:
                raise ConfigError(
                    f"pose puts {name!r} at {angle}, outside its range [{low}, {high}]. Angles are "
                    "in radians."
                )
            data.joint(name).qpos = angle
        self.clip_to_ranges(self.data.qpos)
        self.motion = np.linalg.pinv(self.anatomy.gearing)
        self._settle((data.qpos != model.qpos0)[model.jnt_qposadr[model.dof_jntid]])
        return bool(usual)

    def clip_to_ranges(self, qpos: np.ndarray) -> None:
        """Bring the robot's joints within their ranges, in place."""
        model = self.model
        joints = [joint for joint in self.anatomy.joints if model.jnt_limited[joint]]
        places = model.jnt_qposadr[joints]
        qpos[places] = qpos[places].clip(*model.jnt_range[joints].T)

    def _settle(self, is_set: np.ndarray) -> None:
        """Make the pose meet the file's equalities. The degrees of freedom `is_set` move least."""
        model, data, gearing = self.model, self.data, self.anatomy.gearing
        is_inner = model.jnt_type[model.dof_jntid] != int(mujoco.mjtJoint.mjJNT_FREE)
        for _ in range(10 if model.eq_active0.any() else 0):
            slopes, misses = self._equalities()
            slopes = slopes * is_inner
            ease = np.where(is_set, 1e-3, 1)
            change = -ease * np.linalg.lstsq(slopes * ease, misses, 1e-6)[0]
            mujoco.mj_integratePos(model, data.qpos, change, 1)
            if np.abs(change).max() < 1e-6:
                break
        if model.eq_active0.any():
            self.motion = np.linalg.pinv(np.vstack([gearing, slopes]), 1e-6)[:, : len(gearing)]
            self.motion = self.motion.round(9)
        self.forward_kinematics()

    def _equalities(self) -> tuple[np.ndarray, np.ndarray]:
        """MuJoCo's rows for them: their slopes `[rows, nv]`, and how far each is from being met."""
        model, data, before = self.model, self.data, self.model.opt.jacobian
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        self.forward_kinematics()
        mujoco.mj_tendon(model, data)
        mujoco.mj_makeConstraint(model, data)
        model.opt.jacobian = before
        return data.efc_J.reshape(-1, model.nv)[: data.ne].copy(), data.efc_pos[: data.ne].copy()
