"""Robots and their tasks. They are written with Surefoot's public names alone.

A `Robot` is worked out in stages, one file each. `files` reads it, `anatomy` finds its motors,
`posture` poses it, `servos` tunes it, and `physics` builds the model that `proof` holds against
plain MuJoCo. `Legged` adds `legs`, a `stance` and the `ground`, and `Joystick` a `gait` and
`terrain`. A step pays the `rewards` and gives the `observations`, which are terms of a `Reading`.
`symmetry` and `probe` find the mirror, and `deployment` describes the task for an export.
"""

from surefoot.robots.joystick import Joystick
from surefoot.robots.legged import Legged
from surefoot.robots.reading import Reading
from surefoot.robots.robot import Robot
from surefoot.robots.shipped import G1, BarkourVB, Go1, Go1Rough, menagerie

__all__ = [
    "G1",
    "BarkourVB",
    "Go1",
    "Go1Rough",
    "Joystick",
    "Legged",
    "Reading",
    "Robot",
    "menagerie",
]
