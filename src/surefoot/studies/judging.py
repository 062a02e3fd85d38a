"""The score of each run's last policy, all by one measure."""

import math
from collections.abc import Mapping

from surefoot.checkpoints.file import LATEST
from surefoot.core.errors import ActionError, ConfigError, brief, suggest
from surefoot.runs.config import RunConfig
from surefoot.runs.metrics import Run, find_metric, metric_names
from surefoot.runs.scoring import MOST_SLOTS, SCORE, StoredRun, score


def last_scores(
    worlds: list[list[Run]], metric: str | None, trust: bool
) -> tuple[str, dict[Run, float], list[str]]:
    """The metric, each run's score or NaN, and notes on how they were found.

    Where a world cannot be made again, its runs have only the evaluations in their last rows. If
    one lacks that, the default metric is the return in training.
    """
    runs = [run for world in worlds for run in world]
    known = metric_names(runs)
    if not (column := find_metric(metric or SCORE, [*known, SCORE])):
        raise ConfigError(f"No run has the metric {metric!r}. {suggest(metric, known)}")
    if not column.startswith("eval_"):
        return column, {run: run.last(column) for run in runs}, []
    rows, notes = {run: {k: x[-1] for k, x in run.columns.items()} for run in runs}, []
    for world in worlds:
        try:
            rows |= _play(world, trust) if any(run.world for run in world) else {}
        except Exception as error:  # a user's own env may raise anything
            notes.append(f"The runs like {world[0].path} count by their own rows. {brief(error)}")
    unscored = [run for run in runs if run.columns and math.isnan(rows[run].get(SCORE, math.nan))]
    if metric is None and any(
        run.curve(SCORE).size or SCORE not in run.columns for run in unscored
    ):
        return "episode_return", {run: run.last("episode_return") for run in runs}, notes
    return column, {run: _value(rows[run], column) for run in runs}, notes


def _play(runs: list[Run], trust: bool) -> dict[Run, dict[str, float]]:
    """All play in the first one's env, since a curriculum leaves each at a level of its own."""
    runs, rows = [run for run in runs if (run.path / LATEST).exists()], {}
    episodes = max(RunConfig.of(run.settings).eval_episodes for run in runs)
    first = StoredRun.open(next(run.path for run in runs if run.world), trust=trust)
    for run in runs:
        agent, repeat = StoredRun.open(run.path, trust=trust).agent, run.settings["action_repeat"]
        run.steps = agent.steps  # while it trains, its rows are ahead of its checkpoint
        with first.env(min(episodes, MOST_SLOTS), action_repeat=repeat) as env:
            try:
                rows[run] = score(agent, env, episodes)
            except ActionError:  # its actions are not finite
                rows[run] = {SCORE: -math.inf}
    return rows


def _value(row: Mapping[str, float], column: str) -> float:
    """A diverged episode has the lowest return and no success. It may flatter any other metric."""
    may_flatter = row.get(SCORE) == -math.inf and column not in (SCORE, "eval_success_rate")
    return math.nan if may_flatter else float(row.get(column, math.nan))
