"""Reads the arguments of a robot that take more forms than a number."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from surefoot import ConfigError, read_setting

PerJoint = float | Mapping[str, float]
"""One value for every joint, or values by a joint's name."""
Range = float | Sequence[float]
"""The lowest and the highest value that is drawn, or one value."""
_Init = TypeVar("_Init", bound=Callable[..., None])


def keeps_arguments(init: _Init) -> _Init:
    """For the `__init__` of a kind of `Robot`, whose first argument is a file or another robot.

    That robot's arguments then stand in for those that are left out. All are kept in `arguments`,
    with which `with_options` builds the task again.
    """
    first, *others = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def build(task: Any, *values: Any, **named: Any) -> None:
        inspect.signature(init).bind(task, *values, **named)
        given = dict(zip((first, *others), values, strict=False)) | named
        if inherited := getattr(given[first], "arguments", None):
            taken = [inspect.signature(cls).parameters for cls in type(task).__mro__[:-1]]
            (_, given[first]), *rest = inherited.items()
            given = {x: y for x, y in rest if any(x in z for z in taken)} | given
        init(task, **given)
        task.arguments, task.builder = {first: given[first]} | given, build

    return cast(_Init, build)


def per_joint(what: str, given: PerJoint | None, joints: Sequence[str]) -> dict[str, float]:
    """An argument's values for some of `joints`."""
    if given is None:
        return {}
    values = given if isinstance(given, Mapping) else dict.fromkeys(joints, given)
    for name, value in values.items():
        if name not in joints:
            raise ConfigError(f"{what} names {name!r}. Choose from the joints {', '.join(joints)}.")
        number = isinstance(value, int | float | np.integer | np.floating)
        if isinstance(value, bool) or not number or not np.isfinite(value):
            raise ConfigError(f"{what} must be a number, or numbers by joint name, not {value!r}.")
        if value < 0 and what != "pose":
            raise ConfigError(f"{what} must not be negative, and is {value} for {name!r}.")
    return {name: float(value) for name, value in values.items()}


def read_range(name: str, given: Range, start: float | None = None, **bounds: float) -> np.ndarray:
    """`[2]`. One value is the highest, if the range has a `start`, and otherwise both ends."""
    if isinstance(given, list | tuple) or np.ndim(given):
        ends = read_setting(name, given, tuple[float, ...], **bounds)
    else:
        highest = read_setting(name, given, float, **bounds)
        ends = (highest if start is None else start, highest)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ConfigError(f"{name} must be a number, or the lowest and the highest, not {given}.")
    return np.array(ends)


def positive(name: str, given: float | None, default: float, **bounds: float) -> float:
    """A number that is worked out if it is None. Unless `bounds` say otherwise, it is above 0."""
    return default if given is None else read_setting(name, given, float, **bounds or {"above": 0})


def is_traced(value: Any) -> bool:
    """Whether an engine is setting an attribute to a stand-in, for a value that it has checked."""
    return hasattr(value, "shape") and not isinstance(value, np.ndarray | np.generic)
