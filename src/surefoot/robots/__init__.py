"""Legged robots. They are written with Surefoot's public names alone.

`Joystick.__init__` works a robot out in stages, one file each. `anatomy` finds the legs and the
motors, `stance` stands it up, and `tuning` suits the commands, the servos and the gait to its size.
`symmetry` finds the mirror, and `physics` builds the model on its `terrain`. A step then pays the
`rewards` and gives the `observations`.
"""

from surefoot.robots.joystick import Joystick
from surefoot.robots.rewards import Reading
from surefoot.robots.shipped import G1, BarkourVB, Go1, Go1Rough, menagerie

__all__ = ["G1", "BarkourVB", "Go1", "Go1Rough", "Joystick", "Reading", "menagerie"]
