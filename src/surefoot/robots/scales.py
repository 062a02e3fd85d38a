"""Gaits, commands and forces that suit a robot's size.

Bodies of one shape move alike when times and speeds go with the root of their height, and forces
with their weight. So each figure here is one robot's, and is scaled from it.
"""

from dataclasses import dataclass

import numpy as np

from surefoot.robots.stance import Stance

_GRAVITY = 9.81


@dataclass(frozen=True)
class Build:
    """What suits a robot whose trunk stands `height` metres high."""

    height: float
    stride: float
    """The seconds from one step of a foot to its next."""
    swing: float
    """The share of that time that the foot is in the air."""
    step_height: float
    commands: tuple[tuple[float, float, float], tuple[float, float, float]]
    push: float
    """The hardest, as a share of the weight."""
    stiffness: float
    """A leg servo's gain for each radian, as a share of the weight times the height."""
    damping: float
    """Its damping over its stiffness, in seconds."""
    action_scale: float


BUILDS = {
    4: Build(0.29, 0.28, 0.5, 0.06, ((-0.6, -0.8, -0.7), (1.5, 0.8, 0.7)), 0.48, 1.0, 0.025, 0.55),
    2: Build(0.76, 0.52, 0.5, 0.08, ((-0.5, -0.4, -0.7), (1.0, 0.4, 0.7)), 0.31, 0.6, 0.03, 0.5),
}
"""By the number of legs."""


class Scales:
    """A build's figures for one robot, in SI units."""

    def __init__(self, stance: Stance, height: float) -> None:
        self.build = build = BUILDS[len(stance.soles)]
        self.height, self.weight = height, stance.anatomy.mass * _GRAVITY
        self.pace = pace = float(np.sqrt(height / build.height))
        """Times and speeds are this many times the build's."""
        self.stride, self.step_height = build.stride * pace, build.step_height * pace**2
        self.command_range = np.array(build.commands) * [pace, pace, 1 / pace]
        self.push = build.push * self.weight
        self.torque = self.weight * height
        self.stiffness, self.damping = build.stiffness * self.torque, build.damping * pace
