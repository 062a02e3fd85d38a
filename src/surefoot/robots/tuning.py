"""Commands, servos and a gait that suit a robot's size.

Bodies of one shape move alike when times and speeds go with the root of their height, and forces
with their weight. So each figure here was tuned on a Go1 or a G1, and is scaled from it.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import mujoco
import numpy as np

from surefoot import Array, ConfigError, Memory, read_setting
from surefoot.robots.anatomy import PerJoint, per_joint
from surefoot.robots.rewards import squares
from surefoot.robots.stance import Stance

_GRAVITY = 9.81
GO1_COMMANDS = ((-0.6, -0.8, -0.7), (1.5, 0.8, 0.7))
G1_COMMANDS = ((-0.5, -0.4, -0.7), (1.0, 0.4, 0.7))
_MIN_SATURATING_ERROR = 0.35
"""The radians of error at which a leg's servo may first reach its torque limit."""
_HOLDING_FREQUENCY = 40.0
"""The natural frequency of a held joint, in rad/s."""
DEAD_BAND = 0.05
"""A command that is at most this long is one to stand."""
_SWEEP = 1.2
"""The feet are swept further than the command asks, since the servos fall short under load."""
_SETTLING = 1.5
"""The strides that the legs go on for, once there is no reason to step."""


class Scales:
    """The figures for a robot whose trunk stands `height` metres high, in SI units."""

    def __init__(self, stance: Stance, height: float) -> None:
        def tuned(go1: Any, g1: Any) -> Any:
            return go1 if len(stance.soles) == 4 else g1

        self.height, weight = height, stance.anatomy.mass * _GRAVITY
        self.pace = pace = float(np.sqrt(height / tuned(0.29, 0.76)))
        """Times and speeds are this many times those of the Go1 or the G1."""
        self.stride, self.step_height = tuned(0.28, 0.52) * pace, tuned(0.06, 0.08) * pace**2
        self.push, self.torque = tuned(0.48, 0.31) * weight, weight * height
        self.stiffness, self.action_scale = tuned(1.0, 0.6) * self.torque, tuned(0.55, 0.5)
        self.damping = tuned(0.025, 0.03) * pace
        """A leg servo's damping over its stiffness, in seconds."""
        self.easing = tuned(0.2, 0.25)
        """The strides that the gait takes to go most of the way to a new command."""
        self.weight_shift = tuned(0.5, 1.0)
        """How much of a lifted leg's load the gait moves to the others."""
        self.terrain = max(0.1, round(tuned(1 / 0.44, 1.3 / 0.64) * stance.leg_length, 1))
        """The size of rough ground, where a Go1's is 1."""
        speeds = np.array([pace, pace * stance.can_sidestep(), 1 / pace])
        self._commands = speeds * tuned(GO1_COMMANDS, G1_COMMANDS) + 0.0  # with no negative zero

    def commands(self, given: Sequence[Sequence[float]] | None) -> np.ndarray:
        """`[2, 3]`: the lowest and the highest command, as given or else as suits the robot."""
        if given is None:
            return self._commands
        rows = given if isinstance(given, (Sequence, np.ndarray)) else [given]
        rows = [read_setting("command_range", row, tuple[float, ...]) for row in rows]
        if list(map(len, rows)) != [3, 3] or np.greater(*rows).any():
            raise ConfigError(
                "command_range must be the lowest (forward, sideways, yaw) and then the highest, "
                f"such as [[-0.5, -0.4, -0.7], [1.0, 0.4, 0.7]], not {given}."
            )
        return np.array(rows)


class Servos(NamedTuple):
    """torque = kp (target - angle) - kd speed, within ±max_torque. Arrays are by joint."""

    joints: list[str]
    pose: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    max_torque: np.ndarray

    def as_json(self) -> dict[str, list[Any]]:
        columns = {name: np.asarray(column).tolist() for name, column in self._asdict().items()}
        return {"default_pose" if name == "pose" else name: x for name, x in columns.items()}


def tune_servos(
    stance: Stance, scales: Scales, kp: PerJoint | None, kd: PerJoint | None
) -> tuple[Servos, Servos]:
    """The servos of the learnt joints, and those of the held joints."""
    anatomy, model, data = stance.anatomy, stance.model, stance.data
    joints, count = anatomy.learnt + anatomy.held, len(anatomy.learnt)
    dofs, learnt = model.jnt_dofadr[joints], np.arange(len(joints)) < count
    limit = np.array([anatomy.max_torque[joint] for joint in joints])
    limit = np.where(np.isinf(limit), 2 * scales.torque, limit)
    names, needed = anatomy.names(joints), np.abs(stance.support_torques().sum(0)[dofs])
    if (needed > limit).any():
        weak = np.argmax(needed > limit)
        raise ConfigError(
            f"The robot has no way to stand: {names[weak]!r} needs {needed[weak]:.3g} N m to carry "
            f"it, and has {limit[weak]:.3g}. Pass a straighter pose, or a larger max_torque if the "
            "motor has it."
        )

    def overridden(name: str, given: PerJoint | None, values: np.ndarray) -> np.ndarray:
        among = joints if isinstance(given, Mapping) else anatomy.learnt
        chosen = per_joint(name, given, model, among)
        return np.array([chosen.get(joint, x) for joint, x in zip(joints, values, strict=True)])

    # A servo's damping is explicit in some integrators, so a light link can take only so much.
    mujoco.mj_fwdPosition(model, data)
    carried, alone = model.dof_M0[dofs], 1 / model.dof_invweight0[dofs]
    stiffness = np.where(
        learnt,
        np.minimum(scales.stiffness, limit / _MIN_SATURATING_ERROR),
        np.minimum(carried * _HOLDING_FREQUENCY**2, 0.25 * alone / model.opt.timestep**2),
    )
    stiffness = overridden("kp", kp, stiffness)
    if not stiffness[:count].all():
        raise ConfigError("kp must be above 0 for the joints that are learnt.")
    wanted = np.where(learnt, scales.damping * stiffness, np.sqrt(stiffness * carried))
    damping = (wanted - model.dof_damping[dofs]).clip(0, alone / model.opt.timestep)
    pose, damping = data.qpos[model.jnt_qposadr[joints]], overridden("kd", kd, damping)
    both: list[Any] = [names, pose, stiffness, damping, limit]
    return Servos(*(x[:count] for x in both)), Servos(*(x[count:] for x in both))


class Gait:
    """A biped walks, and a quadruped trots: each foot is in the air for half of a stride.

    The tables have a row for each control step of the stride.
    """

    tilt = 0.15
    """A robot that senses more of a lean than this, as a sine, steps to catch itself."""

    def __init__(
        self,
        stance: Stance,
        scales: Scales,
        servos: Servos,
        steps: int,
        step_height: float,
        dt: float,
    ) -> None:
        model, learnt = stance.model, stance.anatomy.learnt
        angles, dofs = model.jnt_qposadr[learnt], model.jnt_dofadr[learnt]
        heights, targets = np.zeros((steps, len(stance.soles))), np.zeros((steps, 4, len(learnt)))
        loads = np.zeros((steps, len(learnt)))
        support = stance.support_torques()[:, dofs] / servos.kp
        for leg, late in enumerate(_second_half_legs(stance)):
            own = (np.arange(steps) + 1 + late * steps // 2) % steps / steps
            in_air = np.minimum(2 * own, 1)
            lift = np.sin(np.pi * in_air).round(12)
            heights[:, leg] = step_height * lift
            targets[:, 0] += np.outer(lift, stance.lifting_offsets(leg, step_height)[angles])
            # The seconds of travel by which the foot is ahead of its place.
            ahead = np.where(own < 0.5, -np.cos(np.pi * in_air), 3 - 4 * own) * steps * dt / 4
            x, y, _ = stance.centres[leg]
            motions = np.array([[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [-y, x, 0, 0, 0, 1]])
            rates = np.array([stance.joint_speeds(leg, motion)[dofs] for motion in motions])
            targets[:, 1:] += _SWEEP * ahead[:, None, None] * rates
            loads += np.outer(np.where(own < 0.5, -1, 1), support[leg])
        # A damped servo lags its target, so the target leads by as much.
        lag = (servos.kd + model.dof_damping[dofs]) / servos.kp
        targets += lag * (np.roll(targets, -1, 0) - np.roll(targets, 1, 0)) / (2 * dt)
        targets[:, 0] += scales.weight_shift * loads

        self.easing = min(1.0, 1 / (scales.easing * steps))
        """The share of the way to the command that the gait goes in a step. A gait that changed or
        stopped at once would throw a running robot over its feet."""
        self.settling = round(_SETTLING * steps)
        """The steps that the legs go on for with no reason to. They then end a half stride."""
        turn = 2 * np.pi * np.arange(steps) / steps
        self.clock = np.stack([np.sin(turn), np.cos(turn)], 1)
        self.standing = support.sum(0)
        """`[joints]`: offsets of the servos' targets that carry the weight, so that none sags."""
        self.targets = targets
        """`[steps, 4, joints]`: further offsets, for each of (1, *command)."""
        self.heights = heights
        """`[steps, legs]`: how high each foot should be after the step."""

    def initial_memory(self, xp: ModuleType, late: Array) -> Memory:
        """What the gait keeps in a task's memory. `late` robots start with their other legs."""
        return {
            "phase": late * (len(self.clock) // 2),
            "calm": xp.full(len(late), self.settling),
            "gait_command": xp.zeros((len(late), 3)),
            "moving": xp.zeros(len(late)),
        }

    def update(self, xp: ModuleType, memory: Memory, command: Array, lean: Array) -> Memory:
        """Ease towards the command, and decide whether the legs step."""
        must_step = (squares(command) > DEAD_BAND**2) | (squares(lean) > self.tilt**2)
        calm, eased = xp.where(must_step, 0, memory["calm"] + 1), memory["gait_command"]
        in_the_air = memory["phase"] % (len(self.clock) // 2) > 0
        return {
            "calm": calm,
            "gait_command": eased + self.easing * (command - eased),
            "moving": 1.0 * ((calm < self.settling) | in_the_air),
        }

    def next_phase(self, memory: Memory) -> Array:
        return (memory["phase"] + (memory["moving"] > 0)) % len(self.clock)

    def current_row(self, xp: ModuleType, table: np.ndarray, memory: Memory) -> Array:
        """Each robot's row of one of the tables, or zeros where it stands."""
        moving = memory["moving"].reshape(-1, *[1] * (table.ndim - 1))
        return xp.asarray(table)[memory["phase"]] * moving

    def offsets(self, xp: ModuleType, memory: Memory) -> Array:
        """What is added to the standing pose, for the servos' targets."""
        rows = self.current_row(xp, self.targets, memory)
        return self.standing + rows[:, 0] + (memory["gait_command"][:, None] @ rows[:, 1:])[:, 0]


def _second_half_legs(stance: Stance) -> np.ndarray:
    """A mask of the legs that swing in the second half of a stride.

    They are the right leg of a biped, and the front right and hind left legs of a quadruped.
    """
    places = stance.centres[:, :2]
    front, left = (places > places.mean(0)).T
    front |= len(places) == 2
    if len(set(zip(front, left, strict=True))) < len(places):
        raise ConfigError(
            "The feet do not stand left and right of each other, in one pair or two. Pass the "
            "direction that the robot faces as forward, or another pose."
        )
    return front != left
