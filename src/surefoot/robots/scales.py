"""Gaits, commands and forces that suit a robot's size.

Bodies of one shape move alike when times and speeds go with the root of their height, and forces
with their weight. So each figure here is one robot's, and is scaled from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surefoot import ConfigError, read_setting
from surefoot.robots.stance import Stance

_GRAVITY = 9.81


@dataclass(frozen=True)
class Reference:
    """The figures that were tuned on one robot, whose trunk stands `height` metres high."""

    height: float
    stride: float
    """The seconds from one step of a foot to its next."""
    step_height: float
    commands: tuple[tuple[float, float, float], tuple[float, float, float]]
    push: float
    """The hardest push, as a share of the weight."""
    stiffness: float
    """A leg servo's gain for each radian, as a share of the weight times the height."""
    damping: float
    """Its damping over its stiffness, in seconds."""
    action_scale: float
    easing: float
    """The strides that the gait takes to go most of the way to a new command."""
    weight_shift: float
    """How much of a lifted leg's load the gait moves to the others."""
    terrain: float
    """The size of its rough ground, where a Go1's is 1, for each metre of leg."""


_REFERENCES = {
    4: Reference(
        height=0.29,
        stride=0.28,
        step_height=0.06,
        commands=((-0.6, -0.8, -0.7), (1.5, 0.8, 0.7)),
        push=0.48,
        stiffness=1.0,
        damping=0.025,
        action_scale=0.55,
        easing=0.2,
        weight_shift=0.5,
        terrain=1 / 0.44,
    ),
    2: Reference(
        height=0.76,
        stride=0.52,
        step_height=0.08,
        commands=((-0.5, -0.4, -0.7), (1.0, 0.4, 0.7)),
        push=0.31,
        stiffness=0.6,
        damping=0.03,
        action_scale=0.5,
        easing=0.25,
        weight_shift=1.0,
        terrain=1.3 / 0.64,
    ),
}
"""By the number of legs: a Go1, and a G1."""


class Scales:
    """The reference's figures, scaled to one robot, in SI units."""

    def __init__(self, stance: Stance, height: float) -> None:
        self.reference = reference = _REFERENCES[len(stance.soles)]
        self.height, self.weight = height, stance.anatomy.mass * _GRAVITY
        self.pace = pace = float(np.sqrt(height / reference.height))
        """Times and speeds are this many times the reference's."""
        self.stride, self.step_height = reference.stride * pace, reference.step_height * pace**2
        self.terrain = max(0.1, round(reference.terrain * stance.leg_length, 1))
        self._speeds = np.array([pace, pace * stance.can_sidestep(), 1 / pace])
        self.push = reference.push * self.weight
        self.torque = self.weight * height
        self.stiffness, self.damping = reference.stiffness * self.torque, reference.damping * pace

    def commands(self, given: Sequence[Sequence[float]] | None) -> np.ndarray:
        """`[2, 3]`: the lowest and the highest command, as given or else as suits the robot."""
        if given is None:
            return self._speeds * self.reference.commands + 0.0  # with no negative zero
        rows = given if isinstance(given, (Sequence, np.ndarray)) else [given]
        rows = [read_setting("command_range", row, tuple[float, ...]) for row in rows]
        if list(map(len, rows)) != [3, 3] or np.greater(*rows).any():
            raise ConfigError(
                "command_range must be the lowest (forward, sideways, yaw) and then the highest, "
                f"such as [[-0.5, -0.4, -0.7], [1.0, 0.4, 0.7]], not {given}."
            )
        return np.array(rows)
