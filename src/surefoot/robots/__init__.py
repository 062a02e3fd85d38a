"""Robots and their tasks. They are written with Surefoot's public names alone.

A `Robot` is worked out in stages, one file each. `files` reads it, `anatomy` finds its motors,
`posture` poses it, `servos` tunes it, and `physics` builds the model that `proof` holds against
plain MuJoCo. `Legged` adds `legs`, a `stance` and the `ground`, and `Joystick` a `gait` and
`terrain`. A step pays the `rewards` and gives the `observations`, which are terms of a `Reading`.
`symmetry` and `probe` find the mirror, and `deployment` describes the task for an export.

`get_up`, `lift` and `imitate` are tasks on those parts. The last reads a `motion`, works out its
`clip`, and shows that as a `ghost`.
"""

from surefoot.robots.arguments import keeps_arguments
from surefoot.robots.get_up import GetUp
from surefoot.robots.imitate import Imitate
from surefoot.robots.joystick import Joystick
from surefoot.robots.legged import Legged
from surefoot.robots.lift import Lift
from surefoot.robots.reading import Reading
from surefoot.robots.robot import Robot
from surefoot.robots.shipped import (
    G1,
    BarkourVB,
    G1Imitate,
    Go1,
    Go1GetUp,
    Go1Rough,
    PandaLift,
    menagerie,
)

__all__ = [
    "G1",
    "BarkourVB",
    "G1Imitate",
    "GetUp",
    "Go1",
    "Go1GetUp",
    "Go1Rough",
    "Imitate",
    "Joystick",
    "Legged",
    "Lift",
    "PandaLift",
    "Reading",
    "Robot",
    "keeps_arguments",
    "menagerie",
]
