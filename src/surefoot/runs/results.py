"""A run's settings and metrics as read back from its folder, for plots, comparisons and tuning."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.core.settings import whole_number
from surefoot.runs import folder
from surefoot.runs.config import RunConfig
from surefoot.runs.metrics import read_metrics


class Run:
    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, folder.read_settings(path)
        self.task: str = self.settings["task"]
        rows = read_metrics(path)
        names = rows[0] if rows else ()
        self.columns = {name: np.array([row[name] for row in rows]) for name in names}
        self.steps = int(rows[-1]["steps"]) if rows else 0
        self.planned_steps = whole_number("steps", self.settings.get("steps", self.steps), 0)

    def curve(self, metric: str, x: str = "steps") -> np.ndarray:
        """`[2, points]`: `x` and the metric, in the rows where both are finite."""
        if x not in self.columns or metric not in self.columns:
            return np.zeros((2, 0))
        curve = np.array([self.columns[x], self.columns[metric]])
        return curve[:, np.isfinite(curve).all(0)]

    def last(self, metric: str) -> float:
        """The metric's latest value, which may be infinite, or NaN if it never had one."""
        values = reversed(self.columns.get(metric, np.zeros(0)))
        return next((float(value) for value in values if not math.isnan(value)), math.nan)

    def differences(self, other: Self) -> list[str]:
        """The settings that make the two runs different experiments, and not just seeds of one."""
        ours, theirs = self.settings, other.settings
        # A setting that one run lacks came after its release. Only an absent `init` has a meaning.
        keys = ours.keys() & theirs.keys() | {"init"}
        keys -= set(RunConfig.names("seed", "incidental", "watching"))
        return [key for key in ours | theirs if key in keys and ours.get(key) != theirs.get(key)]


def read_runs(path: Path) -> list[Run]:
    """The runs at any depth within a folder, or the run that it holds itself."""
    return [Run(found) for found in folder.runs_in(path)]


def group_seeds(runs: Iterable[Run]) -> list[list[Run]]:
    """Gather the runs that differ only in their seeds."""
    groups: list[list[Run]] = []
    for run in runs:
        if alike := [group for group in groups if not any(map(run.differences, group))]:
            alike[0].append(run)
        else:
            groups.append([run])
    return groups


def metric_names(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.columns))


def find_metric(name: str, known: list[str]) -> str | None:
    """The column that a user means, who may name a task's entry without its `info/`."""
    return next((column for column in (name, f"info/{name}") if column in known), None)


def align(curves: list[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate curves where all of them have values. Returns `[points]` and `[points, curves]`.

    The points are the curves' own, unless there are more than `most` of those.
    """
    start, end = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    grid = np.unique([x for curve in curves for x in curve[0] if start <= x <= end])
    if len(grid) > most:
        grid = np.linspace(start, end, most)
    return grid, np.stack([np.interp(grid, *curve) for curve in curves], axis=-1)
