"""Runs read back from their folders, and which of them are seeds of one experiment."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from surefoot.core.errors import CheckpointError
from surefoot.core.settings import whole_number
from surefoot.envs import description
from surefoot.envs.description import Description, without_folders
from surefoot.runs import folder
from surefoot.runs.config import RunConfig, Settings
from surefoot.runs.metrics import read_metrics

R = TypeVar("R")

_OF_THE_WORLD = ("task", "env_kwargs", "max_episode_steps", "randomize")


class Run:
    """A run's settings and metrics, for plots, comparisons and tuning."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, folder.read_settings(path)
        self.task: str = self.settings["task"]
        self.algorithm = os.path.basename(self.settings["algorithm"])
        rows = read_metrics(path)
        names = rows[0] if rows else ()
        self.columns = {name: np.array([row[name] for row in rows]) for name in names}
        self.steps = int(rows[-1]["steps"]) if rows else 0
        self.planned_steps = whole_number("steps", self.settings.get("steps", self.steps), 0)

    @functools.cached_property
    def world(self) -> Description | None:
        """None if its checkpoint has no record of it."""
        return folder.read_world(self.path)

    @property
    def evaluations(self) -> list[int]:
        """The rows that have one."""
        marks = [self.columns[x] for x in ("eval_return", "eval_length") if x in self.columns]
        return np.flatnonzero(~np.isnan(marks).all(0)).tolist() if marks else []

    def row(self, index: int) -> dict[str, float]:
        return {name: float(values[index]) for name, values in self.columns.items()}

    def curve(self, metric: str, x: str = "steps") -> np.ndarray:
        """`[2, points]`: `x` and the metric, where that is finite or a diverged return's -inf."""
        if x not in self.columns or metric not in self.columns:
            return np.zeros((2, 0))
        curve = np.array([self.columns[x], self.columns[metric]])
        return curve[:, (curve < np.inf).all(0)]

    def last(self, metric: str, rows: int | None = None) -> float:
        """The metric's latest value in the first so many rows, or NaN if they have none."""
        values = reversed(self.columns.get(metric, np.zeros(0))[:rows])
        return next((float(value) for value in values if not math.isnan(value)), math.nan)

    def differences(self, other: Self) -> list[str]:
        """What makes the two runs different experiments, and not just seeds of one."""
        if other is self:
            return []
        worlds = [run.world for run in (self, other) if run.world]
        ours, theirs = (run._experiment(by_content=len(worlds) == 2) for run in (self, other))
        keys = folder.differences(theirs, ours, ignored=RunConfig.names("seed"))
        return keys + (description.differences(*worlds) if len(worlds) == 2 else [])

    def world_differences(self, other: Self) -> list[str]:
        """Those of `differences` that lie in their worlds."""
        others = {"init", *self.settings, *other.settings} - {*_OF_THE_WORLD}
        return [found for found in self.differences(other) if found not in others]

    def _experiment(self, by_content: bool) -> Settings:
        """Its settings. Where files are known by their content, their folders do not matter."""
        settings = {"init": "none"} | self.settings
        if by_content:
            settings["task"] = self.task.rpartition(":")[2]
            settings["algorithm"] = self.algorithm
            settings["env_kwargs"] = without_folders(settings.get("env_kwargs", {}))
        return settings


def read_runs(path: Path) -> list[Run]:
    """The runs at any depth within a folder, or the run that it holds itself."""
    found = folder.runs_in(path)
    for log in path.glob(f"*/**/{folder.METRICS_LOG}") if found != [path] else ():
        if log.parent not in found and not _is_hidden(log.parent, path):
            raise CheckpointError(
                f"{log.parent} has lost its {folder.CONFIG}, or a part of it. Put the file back, "
                "or move that run away."
            )
    return [Run(each) for each in found if not _is_hidden(each, path)]


def _is_hidden(path: Path, within: Path) -> bool:
    return any(part.startswith(".") for part in path.relative_to(within).parts)


def group_runs(runs: Iterable[R], differ: Callable[[R, R], object]) -> list[list[R]]:
    """Gather those that do not `differ`. By `Run.differences`, they are one experiment's seeds."""
    groups: list[list[R]] = []
    for run in runs:
        if alike := [group for group in groups if not any(differ(run, x) for x in group)]:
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
    values = np.stack([np.interp(grid, *curve) for curve in curves], axis=-1)
    return grid, np.where(np.isnan(values), -np.inf, values)  # beside a diverged return
