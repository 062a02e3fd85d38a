"""What a `Joystick` observes: the parts of each vector, their noise, and their mirror."""

from typing import NamedTuple

import numpy as np

from surefoot import Mirror
from surefoot.robots.symmetry import Permutation, Symmetry
from surefoot.robots.terrain import scan_mirror


class Part(NamedTuple):
    kind: str
    """How it looks in a mirror, which also gives its size."""
    noise: float
    """The largest error of a reading."""
    meaning: str


STATE = {
    "command": Part("command", 0, "forward and sideways speed in m/s, and rate of turn in rad/s"),
    "gait_command": Part("command", 0, "the command as the gait follows it, a little behind"),
    "clock": Part("clock", 0, "the gait clock's row, or zeros while the robot is to stand"),
    "spin": Part("rotation", 0.2, "the trunk's angular velocity in rad/s"),
    "down": Part("vector", 0.05, "the direction of gravity, as a unit vector"),
    "angles": Part("joints", 0.01, "joint angles less the default pose, in rad"),
    "speeds": Part("joints", 1.0, "joint speeds in rad/s"),
    "last_action": Part("joints", 0, "the policy's last output, or zeros at first"),
}
"""All that the real robot knows."""
PRIVILEGED = STATE | {
    "velocity": Part("vector", 0, "the trunk's velocity in m/s"),
    "height": Part("number", 0, "the trunk's height in m"),
    "foot_heights": Part("feet", 0, "the feet's heights in m"),
    "push": Part("vector", 0, "the force on the trunk in N"),
    "friction": Part("number", 0, "the friction of the feet"),
    "mass": Part("number", 0, "the trunk's mass in kg"),
}
"""What a critic may know. Here the parts of `STATE` have no noise."""

_MIRRORS = {
    "command": Permutation.in_place(1, -1, -1),
    "clock": Permutation.in_place(-1, -1),  # half a stride later, the legs have changed sides
    "rotation": Permutation.in_place(-1, 1, -1),
    "vector": Permutation.in_place(1, -1, 1),
    "number": Permutation.in_place(1),
}


def sizes(joints: int) -> dict[str, int]:
    """The size of each part of `STATE`."""
    kinds = {kind: len(swap.sign) for kind, swap in _MIRRORS.items()} | {"joints": joints}
    return {name: kinds[part.kind] for name, part in STATE.items()}


def per_entry(joints: int, **values: float) -> np.ndarray:
    """One value for each entry of `STATE`: its part's among `values`, or else 0."""
    return np.concatenate([np.full(size, values.get(x, 0.0)) for x, size in sizes(joints).items()])


def mirror(sides: Symmetry, scans: bool) -> Mirror:
    """The task's mirror, with that of the observation `heights` if it `scans` the ground."""
    swaps = _MIRRORS | sides._asdict()
    state, privileged = (
        Permutation.joined([swaps[part.kind] for part in parts.values()])
        for parts in (STATE, PRIVILEGED)
    )
    heights = {"heights": scan_mirror(sides.feet)} if scans else {}
    return Mirror({"state": state, "privileged": privileged, **heights}, sides.joints)
