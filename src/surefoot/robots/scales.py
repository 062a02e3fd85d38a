"""Commands, servos and a gait that suit a robot's size.

Bodies of one shape move alike when times and speeds go with the root of their height, and forces
with their weight. So each figure here was tuned on a Go1 or a G1, and is scaled from it.
"""

from typing import Any

import numpy as np

GO1_COMMANDS = ((-0.6, -0.8, -0.7), (1.5, 0.8, 0.7))
G1_COMMANDS = ((-0.5, -0.4, -0.7), (1.0, 0.4, 0.7))


class Scales:
    """The figures for a robot whose trunk stands `height` metres high, in SI units."""

    def __init__(self, legs: int, height: float, weight: float, leg_length: float) -> None:
        def tuned(go1: Any, g1: Any) -> Any:
            return g1 if legs == 2 else go1

        self.pace = pace = float(np.sqrt(height / tuned(0.29, 0.76)))
        """Times and speeds are this many times those of the Go1 or the G1."""
        self.stride, self.step_height = tuned(0.28, 0.52) * pace, tuned(0.06, 0.08) * pace**2
        self.push, self.torque = tuned(0.48, 0.31) * weight, weight * height
        self.stiffness, self.action_scale = tuned(4 / legs, 0.6) * self.torque, tuned(0.55, 0.5)
        self.damping = tuned(0.025, 0.03) * pace
        """A leg servo's damping over its stiffness, in seconds."""
        self.easing = tuned(0.2, 0.25)
        """The strides that the gait takes to go most of the way to a new command."""
        self.weight_shift = tuned(0.5, 1.0)
        """How much of a lifted leg's load the gait moves to the others."""
        self.terrain = max(0.1, round(tuned(1 / 0.44, 1.3 / 0.64) * leg_length, 1))
        """The size of rough ground, where a Go1's is 1."""
        self.rough_stride, self.rough_lift = 0.32 * pace, 0.11 * self.terrain
        """A quadruped's stride and step height on such ground."""
        self.commands = np.array([pace, pace, 1 / pace]) * tuned(GO1_COMMANDS, G1_COMMANDS)
        """`[2, 3]`: the lowest and the highest (forward, sideways, yaw)."""
