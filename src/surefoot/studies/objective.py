"""What a search optimises, and how that is read from a run's rows."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from surefoot.runs.results import Run
from surefoot.runs.scoring import SCORE


@dataclass(frozen=True)
class Reading:
    """How a run stood at one of its evaluations."""

    steps: int
    score: float
    """NaN if it has none, or if an episode of the evaluation diverged."""
    is_stuck: bool
    """It has stopped learning. It may still score, with the weights that it is stuck at."""


@dataclass(frozen=True)
class Objective:
    """Its `repr` goes into the default name of the study's folder."""

    metric: str
    minimize: bool

    def column(self, names: Container[str]) -> str:
        """A task's entry may be named without its `info/`, and an evaluation's is preferred."""
        spellings = (self.metric, f"eval_info/{self.metric}", f"info/{self.metric}")
        return next((name for name in spellings if name in names), self.metric)

    def readings(self, run: Run) -> Iterator[Reading]:
        column = self.column(run.columns)
        for row in run.evaluations:
            values = run.row(row)
            score = values.get(column) if column.startswith("eval_") else run.last(column, row + 1)
            if score is None or not math.isfinite(score) or not math.isfinite(values[SCORE]):
                score = math.nan
            yield Reading(int(values["steps"]), score, _is_stuck(run, row))

    def loss(self, score: float) -> float:
        """A key that sorts the best score first."""
        return score if self.minimize else -score


def _is_stuck(run: Run, row: int) -> bool:
    """Whether this row and the one before both skipped updates, and a loss is finite in neither."""
    both = slice(max(0, row - 1), row + 1)
    losses = [values[both] for name, values in run.columns.items() if name.endswith("loss")]
    skips = np.diff(run.columns.get("skipped_updates", [0]), prepend=0)[both]
    return (skips > 0).sum() == 2 and any(not np.isfinite(loss).any() for loss in losses)
