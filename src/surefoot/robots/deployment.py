"""What a `Joystick` has worked out, as data for the robot's own program and as a summary."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from surefoot.robots import observations
from surefoot.robots.gait import DEAD_BAND, Gait
from surefoot.robots.servos import Servos
from surefoot.robots.trunk import Trunk

_GAIT_ENTRIES = ("easing", "settling", "tilt", "clock", "standing", "targets")


def describe(trunk: Trunk, servos: Servos, held: Servos, gait: Gait) -> dict[str, Any]:
    """These parts as JSON values. docs/deploying.md describes each entry."""
    sizes = observations.sizes(len(servos.joints))
    return {
        "trunk": trunk.name,
        "trunk_frame": trunk.frame.tolist(),
        **_lists(servos),
        "held": _lists(held),
        "dead_band": DEAD_BAND,
        "gait": {name: np.asarray(getattr(gait, name)).tolist() for name in _GAIT_ENTRIES},
        "observation": [
            {"name": name, "size": sizes[name], "meaning": part.meaning}
            for name, part in observations.STATE.items()
        ],
    }


def summary(facts: Mapping[str, str], servos: Servos) -> str:
    """A line for each fact, and then a table of the servos."""
    columns = (Column(name, justify="right", min_width=9) for name in Servos._fields[1:])
    table = Table("Learnt", *columns, box=None, pad_edge=False)
    for joint, *values in zip(*servos, strict=True):
        table.add_row(joint, *(f"{value:.2f}" for value in values))
    text = io.StringIO()
    Console(
        file=text, width=1000, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(table)
    lines = [f"{name + ':':10}{fact}" for name, fact in facts.items()]
    return "\n".join([*lines, text.getvalue().rstrip()])


def _lists(servos: Servos) -> dict[str, list[Any]]:
    columns = {name: np.asarray(column).tolist() for name, column in servos._asdict().items()}
    return {"default_pose" if name == "pose" else name: x for name, x in columns.items()}
