"""The parts of an observation: what each means, how noisy it is, and how it looks in a mirror."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from surefoot import Array, ConfigError, read_setting
from surefoot.robots.reading import Reading, Term
from surefoot.robots.symmetry import Permutation

Observations = Mapping[str, Term | tuple[float, Term]]


class Part(NamedTuple):
    kind: str | None
    """How it looks in a mirror, if that is known."""
    noise: float
    """The largest error of a reading."""
    meaning: str
    term: Term | None = None
    """Without one, it is the `Reading`'s attribute of its name."""


PARTS = {
    "command": Part("command", 0, "forward and sideways speed in m/s, and rate of turn in rad/s"),
    "gait_command": Part("command", 0, "the command as the gait follows it, a little behind"),
    "clock": Part("clock", 0, "the gait clock's row, or zeros while the robot is to stand"),
    "spin": Part("rotation", 0.2, "the trunk's angular velocity in rad/s"),
    "down": Part("vector", 0.05, "the direction of gravity, as a unit vector"),
    "angles": Part("joints", 0.01, "joint angles less the default pose, in rad"),
    "speeds": Part("joints", 1.0, "joint speeds in rad/s"),
    "last_action": Part("joints", 0, "the policy's last output, or zeros at first"),
    "velocity": Part("vector", 0, "the trunk's velocity in m/s"),
    "height": Part("number", 0, "the trunk's height in m"),
    "foot_heights": Part("feet", 0, "the feet's heights in m"),
    "push": Part("vector", 0, "the force on the trunk in N"),
    "friction": Part("number", 0, "the friction of the feet"),
    "mass": Part("number", 0, "the trunk's mass in kg"),
}
MIRRORS = {
    "command": Permutation.in_place(1, -1, -1),
    "clock": Permutation.in_place(-1, -1),  # half a stride later, the legs have changed sides
    "rotation": Permutation.in_place(-1, 1, -1),
    "vector": Permutation.in_place(1, -1, 1),
    "number": Permutation.in_place(1),
}
"""Those of the kinds "joints" and "feet" depend on the robot."""


def own_parts(given: Observations | None, taken: tuple[str, ...]) -> dict[str, Part]:
    """The argument `observations`. A term's meaning is the first line of its docstring."""
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"observations must be a dict of functions by name, not {given!r}.")
    parts = {}
    for name, entry in (given or {}).items():
        noise, term = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (0, entry)
        if not callable(term):
            raise ConfigError(
                f"observations[{name!r}] must be a function of a Reading, or its noise and such "
                f"a function, not {entry!r}."
            )
        if name in taken:
            raise ConfigError(f"The state has a part {name!r} already. Give yours another name.")
        noise = read_setting(f"the noise of observations[{name!r}]", noise, float, at_least=0)
        told = inspect.isfunction(term) and inspect.getdoc(term)
        parts[name] = Part(None, noise, (told or "a term of the task's own").splitlines()[0], term)
    return parts


def columns(name: str, robot: Reading, term: Term | None = None) -> Array:
    """A part's values, as `[size, n]`."""
    value = term(robot) if term else getattr(robot, name)
    if (shape := getattr(value, "shape", ()))[:1] != (robot.sim.size,):
        raise ConfigError(
            f"The observation {name!r} gave the shape {shape} for {robot.sim.size} robots. It "
            "must give a number, or a row of them, for each."
        )
    return 1.0 * value.reshape(robot.sim.size, -1)
