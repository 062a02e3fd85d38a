"""The score of each run's last policy, all by one measure, and the worlds in which they hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from surefoot.checkpoints.file import LATEST, peek
from surefoot.core.errors import (
    ActionError,
    ConfigError,
    SimulatorError,
    SurefootError,
    brief,
    suggest,
)
from surefoot.envs import description
from surefoot.envs.description import Description
from surefoot.runs import scoring
from surefoot.runs.config import RunConfig
from surefoot.runs.results import Run, find_metric, metric_names
from surefoot.runs.scoring import SCORE

_IN_TRAINING = "episode_return"
_COUNTS_DIVERGENCE = ("eval_success_rate", "eval_terminated", "eval_diverged")
"""Under these a diverged episode counts as a bad one, as in the return. It may flatter others."""


@dataclass(frozen=True)
class Result:
    run: Run
    score: float
    """-inf for a diverged return, and NaN if it has none."""
    steps: int
    scored_in: Description | None = None
    """The env in which its policy has just played, if it has."""

    def world_differences(self, other: Self) -> list[str]:
        """Runs that trained in different worlds may be scored in one, as in a robot's physics."""
        found = self.run.world_differences(other.run)
        if found and self.scored_in and other.scored_in:
            ours, theirs = map(description.identity, (self.scored_in, other.scored_in))
            if ours == theirs and not description.differences(self.scored_in, other.scored_in):
                return []
        return found


def judge(
    runs: Sequence[Run], metric: str | None, trust: bool
) -> tuple[str, list[Result], list[str]]:
    """The metric, a result for each run, and notes on how they were found.

    For a metric of evaluations, each policy plays the same episodes afresh. One that cannot has its
    run's own evaluation of it. If that is lacking too, the default metric is the training return.
    """
    column = SCORE if metric is None else _column(metric, runs)
    if not column.startswith("eval_"):
        return column, _as_logged(runs, column), []
    if all(map(_is_known_by_its_rows, runs)):
        if all(map(_has_last_evaluation, runs)):
            return column, [_as_evaluated(run, column) for run in runs], []
        if metric is None and not any(run.evaluations for run in runs):
            return _IN_TRAINING, _as_logged(runs, _IN_TRAINING), []

    episodes = max(RunConfig.of(run.settings).eval_episodes for run in runs)
    results, notes, hosts = [], dict[str, str](), dict[Run, scoring.StoredRun]()
    for run in runs:
        try:
            results.append(_played(run, column, episodes, trust, hosts))
        except Exception as error:  # a user's own env may raise anything
            why = str(error) if isinstance(error, SurefootError) else brief(error)
            why = f"`surefoot eval` cannot score {run.path}: {why}"
            if not _has_last_evaluation(run) and metric is None:
                note = f"These are returns in training. {why}"
                return _IN_TRAINING, _as_logged(runs, _IN_TRAINING), [note]
            results.append(_as_evaluated(run, column))
            note = f"Runs that cannot play again count by their own last evaluations. {why}"
            notes.setdefault(type(error).__name__, note)
    return column, results, list(notes.values())


def _column(metric: str, runs: Sequence[Run]) -> str:
    known = metric_names(runs)
    if column := find_metric(metric, [*known, SCORE, *(f"eval_{x}" for x in known if "/" in x)]):
        return column
    raise ConfigError(f"No run has the metric {metric!r}. {suggest(metric, known)}")


def _is_known_by_its_rows(run: Run) -> bool:
    """Today's env may not be the world of a run that has no record of it, so its rows are the
    better witness. They are not if it diverged, or if it is a robot's, from fast physics."""
    is_robot = any(x["env"].get("deployment") for x in (peek(run.path / LATEST) or [])[:1])
    return not (run.world or is_robot or run.last("diverged") > 0)


def _has_last_evaluation(run: Run) -> bool:
    """Whether no row has come after it."""
    rows = len(run.columns.get("steps", ()))
    return not rows or (SCORE in run.columns and all(x == rows - 1 for x in run.evaluations[-1:]))


def _as_logged(runs: Sequence[Run], column: str) -> list[Result]:
    return [Result(run, run.last(column), run.steps) for run in runs]


def _as_evaluated(run: Run, column: str) -> Result:
    is_fresh = run.evaluations and _has_last_evaluation(run)
    return Result(run, _value(run.row(-1), column) if is_fresh else math.nan, run.steps)


def _played(
    run: Run, column: str, episodes: int, trust: bool, hosts: dict[Run, scoring.StoredRun]
) -> Result:
    """Runs that began in one world may have left it differently, as at a curriculum's levels. So
    all play in the env of the first, which `hosts` keeps."""
    if not run.columns and not (run.path / LATEST).exists():  # it has only just begun
        return Result(run, math.nan, 0)
    stored = scoring.StoredRun.open(run.path, trust=trust)
    alike = (x for x in hosts if x.world and run.world and not x.world_differences(run))
    first = next(alike, run)
    host, repeat = hosts.get(first, stored), RunConfig.of(run.settings).action_repeat
    with host.env(min(episodes, scoring.MOST_SLOTS), action_repeat=repeat) as env:
        hosts[first], world = host, description.describe(env, env.device)
        try:
            row = scoring.score(stored.agent, env, episodes)
        except (ActionError, SimulatorError) as error:  # its actions or its steps are not finite
            if isinstance(error, SimulatorError) and not env.check()["diverged"]:
                raise
            row = {}
    return Result(run, _value(row, column), stored.agent.steps, world)


def _value(row: dict[str, float], column: str) -> float:
    if math.isfinite(row.get(SCORE, math.nan)) or column in _COUNTS_DIVERGENCE:
        return row.get(column, math.nan)
    return -math.inf if column == SCORE else math.nan
