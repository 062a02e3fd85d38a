"""Reads the run folders of earlier releases. Each function stands in for something they lack."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from surefoot.checkpoints.file import Checkpoint
from surefoot.core.errors import CheckpointError
from surefoot.runs import config
from surefoot.runs.config import Settings

_FIRST_ALGORITHMS = ("ppo", "sac", "sunrise", "shac")
"""Those of the first release, which refused these names to users' classes."""
_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?[\d.,'\s]*\d([eE][-+]?\d+)?\s*[%)]?")
"""In any of a spreadsheet's formats. A column with such a cell is no column of words."""


def with_owner(settings: Settings) -> Settings:
    """The first release did not record whether a run's algorithm is Surefoot's or a user's."""
    is_ours = str(settings["algorithm"]).lower() in _FIRST_ALGORITHMS
    return {"algorithm_owner": "surefoot" if is_ours else "user"} | settings


def settings_of(content: Checkpoint, run: Mapping[str, Any]) -> Settings:
    """What a checkpoint that records no `config.toml` tells of it, to compare with `run`."""
    names = {"algorithm": content["agent"].lower(), "task": content["env"]["name"]}
    found = {key: name for key, name in names.items() if ":" not in run[key]}
    arguments = content["env"]["arguments"]
    found |= arguments if config.writable(arguments) else {}
    return found | {"seed": content["seed"]} | content["config"]


def recipe_of(stored: Settings, shipped: Settings) -> Settings:
    """For a folder with no copy of its recipe: its own values of what the shipped one sets."""
    return {key: stored[key] for key in shipped if key in stored}


def metric_rows(
    path: Path, read_csv: Callable[[Path], list[dict[str, str | None]]]
) -> list[dict[str, str]]:
    """For a folder with no log: the rows of its `metrics.csv`, less a user's columns of words."""
    rescued = path.with_name("metrics.rescued.csv")  # it had all the rows while `path` was unusable
    path = rescued if rescued.exists() else path
    rows = read_csv(path) if path.exists() else []
    logged: list[dict[str, str]] = [{} for _ in rows]
    for name in rows[0] if rows else ():
        cells = [row[name] for row in rows]
        numbers = [_number(cell) for cell in cells]
        if None not in numbers:
            for row, cell in zip(logged, cells, strict=True):
                row[name] = cell or "nan"
        elif any(_LIKE_A_NUMBER.fullmatch(cell or "") for cell in cells):
            place = numbers.index(None)
            fault = "no cell" if cells[place] is None else repr(cells[place])
            raise CheckpointError(
                f"{path} cannot be read: step {rows[place]['steps']} has {fault} among the numbers "
                f"of {name!r}. Write a plain number there, like 1234.5, or nan."
            )
    return logged


def _number(cell: str | None) -> float | None:
    try:
        return None if cell is None else float(cell or "nan")
    except ValueError:
        return None
