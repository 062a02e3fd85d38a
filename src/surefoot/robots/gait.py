"""The fixed stepping motion that a walking policy corrects, and when the legs step at all."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from surefoot import Array, ConfigError, Memory
from surefoot.robots.reading import squares
from surefoot.robots.servos import Servos, inertias
from surefoot.robots.stance import Stance

DEAD_BAND = 0.05
"""A command that is at most this long is one to stand."""
_SWEEP = 1.2
"""The feet are swept further than the command asks, since the servos fall short under load."""
_SETTLING = 1.5
"""The strides that the legs go on for, once there is no reason to step."""
_SPEED_SHARE, _TORQUE_SHARE = 0.8, 0.8
"""How much of a motor's top speed, and of its torque, swinging a leg may take."""
_SLOWEST = 1.6
"""A robot that steps more slowly than this, for its size, tips over between its steps."""


class Gait:
    """A walk, a trot, or on six legs two tripods: each foot is in the air for half of a stride.

    The tables have a row for each control step of the stride.
    """

    tilt = 0.15
    """A robot that senses more of a lean than this, as a sine, steps to catch itself."""

    def __init__(
        self, stance: Stance, servos: Servos, stride: float, step_height: float, dt: float
    ) -> None:
        scales, learnt, steps = stance.scales, stance.learnt, 2 * max(2, round(stride / dt / 2))
        heights, targets = np.zeros((steps, len(stance.legs))), np.zeros((steps, 4, len(learnt)))
        loads, support = np.zeros((steps, len(learnt))), stance.support_torques()[:, learnt]
        for leg, late in enumerate(_second_half_legs(stance)):
            own = (np.arange(steps) + 1 + late * steps // 2) % steps / steps
            in_air = np.minimum(2 * own, 1)
            lift = np.sin(np.pi * in_air).round(12)
            heights[:, leg] = step_height * lift
            targets[:, 0] += np.outer(lift, stance.lifting_offsets(leg, step_height)[learnt])
            # The seconds of travel by which the foot is ahead of its place.
            ahead = np.where(own < 0.5, -np.cos(np.pi * in_air), 3 - 4 * own) * steps * dt / 4
            x, y, _ = stance.centres[leg]
            motions = np.array([[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0], [-y, x, 0, 0, 0, 1]])
            rates = np.array([stance.motor_speeds(leg, motion)[learnt] for motion in motions])
            targets[:, 1:] += _SWEEP * ahead[:, None, None] * rates
            loads += np.outer(np.where(own < 0.5, -1, 1), support[leg] / servos.kp)
        self.swing = targets.copy()
        """`[steps, 4, joints]`: how the joints should move, for each of (1, *command)."""
        # A damped servo lags its target, so the target leads by as much.
        lag = (servos.kd + servos.damping) / servos.kp
        targets += lag * (np.roll(targets, -1, 0) - np.roll(targets, 1, 0)) / (2 * dt)
        targets[:, 0] += scales.weight_shift * loads

        self.easing = min(1.0, 1 / (scales.easing * steps))
        """The share of the way to the command that the gait goes in a step. A gait that changed or
        stopped at once would throw a running robot over its feet."""
        self.settling = round(_SETTLING * steps)
        """The steps that the legs go on for with no reason to. They then end a half stride."""
        turn = 2 * np.pi * np.arange(steps) / steps
        self.clock = np.stack([np.sin(turn), np.cos(turn)], 1)
        self.targets = targets
        """Likewise, the offsets of the servos' targets that make them do so."""
        self.heights = heights
        """`[steps, legs]`: how high each foot should be after the step."""

    def adopt(self, described: Mapping[str, Any]) -> np.ndarray:
        """Step as an export's `gait` says. Returns its standing offsets."""
        if np.shape(described["targets"]) != self.targets.shape:
            raise ConfigError("gait is that of a robot with other joints. Leave it out.")
        self.targets = np.array(described["targets"])
        self.easing, self.settling = described["easing"], described["settling"]
        return np.array(described["standing"])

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
        """What is added to the servos' targets."""
        rows = self.current_row(xp, self.targets, memory)
        return rows[:, 0] + (memory["gait_command"][:, None] @ rows[:, 1:])[:, 0]


def slowing(stance: Stance, servos: Servos, dt: float) -> float:
    """How many times slower than is usual for its size a robot must go, to spare its motors."""
    scales = stance.scales
    swing = Gait(stance, servos, scales.stride, scales.step_height, dt).swing
    angles = swing[:, 0] + scales.commands[1, 0] * swing[:, 1]
    # As if each joint swung evenly, once a stride or, where it lifts the foot, twice.
    speeds = np.abs(angles - np.roll(angles, 1, 0)).max(0) / dt
    torques = inertias(stance)[0][stance.learnt] * speeds * 2 * np.pi / scales.stride
    by_speed = (speeds / (_SPEED_SHARE * servos.max_speed)).max()
    by_torque = (torques / (_TORQUE_SHARE * servos.max_torque)).max() ** 0.5
    if len(stance.legs) == 2:  # which tips over in a slow step, and lets its legs swing freely
        by_torque = 1
    return float(np.clip(max(by_speed, by_torque), 1, _SLOWEST))


def _second_half_legs(stance: Stance) -> np.ndarray:
    """A mask of the legs that swing in the second half of a stride.

    They are the front right leg, and from there every other one along each side.
    """
    ahead, across, _ = stance.centres.T
    right = across < across.mean()
    if 2 * right.sum() != len(right) or np.ptp(across) < 0.05 * stance.leg_length:
        raise ConfigError(
            "The feet do not stand left and right of each other, in pairs. Pass the direction "
            "that the robot faces as forward, or another pose."
        )
    in_front = (ahead > ahead[:, None]) & (right == right[:, None])
    return (in_front.sum(1) + right) % 2 == 1
