"""Reads the run folders of earlier releases. Each function stands in for something they lack."""

import csv
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints import migrations as file_migrations
from surefoot.checkpoints.file import Checkpoint
from surefoot.checkpoints.migrations import FIRST_ALGORITHMS, FORMAT_VERSION
from surefoot.core.errors import CheckpointError
from surefoot.runs import config
from surefoot.runs.config import Settings

Row = dict[str, str]

_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?[\d.,'\s]*\d([eE][-+]?\d+)?\s*[%)]?")
"""In any of a spreadsheet's formats, so that a reformatted metric is refused and not left out."""


def with_owner(settings: Settings) -> Settings:
    """The first release did not record whether a run's algorithm is Surefoot's or a user's."""
    is_ours = str(settings["algorithm"]).lower() in map(str.lower, FIRST_ALGORITHMS)
    return {"algorithm_owner": "surefoot" if is_ours else "user"} | settings


def settings_of(content: Checkpoint, run: Mapping[str, Any]) -> Settings:
    """What a checkpoint that records no `config.toml` tells of it, to compare with `run`."""
    names = {"algorithm": content["agent"].lower(), "task": content["env"]["name"]}
    found = {key: name for key, name in names.items() if ":" not in run[key]}
    arguments = content["env"]["arguments"]
    found |= arguments if config.writable(arguments) else {}
    return found | {"seed": content["seed"]} | content["config"]


def settings_meant(latest: Path) -> Settings:
    """The settings that a run's `config.toml` leaves to defaults that have changed since."""
    content, version = checkpoint.peek(latest) or ({}, FORMAT_VERSION)
    return file_migrations.settings_meant(content) if version < 3 else {}


def recipe_of(stored: Settings, shipped: Settings) -> Settings:
    """For a folder with no copy of its recipe: its own values of what recipes set or once set."""
    return {key: stored[key] for key in (*shipped, "compile", "compile_after") if key in stored}


def metric_rows(path: Path, read_csv: Callable[[Path], list[Row]]) -> list[Row]:
    """For a folder with no log: the rows of its `metrics.csv`, less a user's columns of words."""
    rescued = path.with_name("metrics.rescued.csv")  # it had all the rows while `path` was unusable
    path = rescued if rescued.exists() else path
    try:
        table = _with_decimal_points(read_csv(path), path)
        try:
            return _numbers_in(table)
        except ValueError:
            if path.read_bytes().endswith((b"\n", b"\r")):
                raise
            return _numbers_in(table[:-1])  # a kill has cut the last line short
    except (csv.Error, ValueError) as error:
        raise CheckpointError(
            f"{path} cannot be read: {error}. Save it as CSV in UTF-8, with a line of names, and "
            "then a row of plain numbers such as 1234.5 for each step."
        ) from error


def _with_decimal_points(table: list[Row], path: Path) -> list[Row]:
    """A comma is surely a decimal one only between semicolons, and where no cell has a point."""
    header, _, rows = (path.read_bytes() if table else b"").partition(b"\n")
    if b";" not in header or re.search(rb"\d\.\d", rows):
        return table
    return [{name: cell and cell.replace(",", ".") for name, cell in row.items()} for row in table]


def _numbers_in(table: list[Row]) -> list[Row]:
    metrics = [name for row in table[:1] for name in row if _is_metric(name, table)]
    by_steps: dict[int, Row] = {}
    for row in table:
        own = {name: row[name] for name in metrics}
        if None in own.values():
            raise ValueError(f"the row of step {row['steps']} ends too soon")
        own = {name: cell.strip() or "nan" for name, cell in own.items()}
        numbers = {name: float(cell) for name, cell in own.items()}  # which refuses what is none
        steps = int(numbers["steps"])
        if steps in by_steps:
            raise ValueError(f"it has two rows for step {steps}")
        by_steps[steps] = own | {"steps": str(steps)}
    return [by_steps[steps] for steps in sorted(by_steps)]


def _is_metric(name: str, table: list[Row]) -> bool:
    cells = {(row[name] or "").strip() for row in table}
    has_number = any(map(_LIKE_A_NUMBER.fullmatch, cells))
    return name == "steps" or has_number or cells <= {"nan", "inf", "-inf"}
