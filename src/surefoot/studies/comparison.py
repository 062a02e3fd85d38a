"""`compare`: which group of runs is better, and how sure one can be.

The method is that of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021): the interquartile mean, with a percentile bootstrap that resamples each task's
runs apart.
"""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from surefoot.checkpoints.file import LATEST
from surefoot.core import settings
from surefoot.core.errors import ActionError, ConfigError, brief, suggest
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import folder, plots
from surefoot.runs.config import RunConfig
from surefoot.runs.metrics import Run, align, find_metric, group_runs, metric_names, read_runs
from surefoot.runs.progress import printable, short
from surefoot.runs.scoring import MOST_SLOTS, SCORE, StoredRun, score

Folders = PathLike | Iterable[PathLike] | Mapping[str, PathLike]
Group = dict[str, list[Run]]
"""A group's runs, by task."""
Ranges = dict[str, tuple[float, float]]
"""For each task, the scores that are scaled to 0 and 1."""

_ENOUGH_SEEDS = 5
_WORLD = " (world "


@dataclass(frozen=True)
class GroupScore:
    name: str
    iqm: float
    """The mean of the middle half of the runs' scores. Over several tasks, of scaled scores."""
    low: float | None
    high: float | None
    """The ends of its 95% interval. None where a task has a single run."""
    scores: dict[str, list[float]]
    """For each task, the score of each run's last policy. A diverged return is -inf."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives a table."""

    metric: str
    groups: list[GroupScore]
    ranges: dict[str, tuple[float, float]] | None
    """Over several tasks: the scores of each that were scaled to 0 and 1."""
    notes: list[str]
    """Reasons to doubt the result."""

    def __str__(self) -> str:
        """Groups that were scored in different worlds are in different tables."""
        tasks = list(self.ranges or ())
        metric = f"scaled {self.metric}" if tasks else self.metric
        heads = ["Group", "Runs", f"IQM of {metric}", "95% interval", *tasks]
        rows: dict[str, list[list[str]]] = {}
        for group in self.groups:
            count = str(sum(map(len, group.scores.values())))
            ends = " to ".join(short(end) for end in (group.low, group.high) if end is not None)
            by_task = [short(iqm(group.scores[x])) if x in group.scores else "-" for x in tasks]
            row = [group.name, count, short(group.iqm), ends or "-", *by_task]
            rows.setdefault(printable(", ".join(sorted(group.scores))), [heads]).append(row)
        tables = [f"In {x}:\n{table(rows[x])}\n" if len(rows) > 1 else table(rows[x]) for x in rows]
        return "\n".join([*tables, *(f"Note: {printable(note)}" for note in self.notes)])

    def to_dict(self) -> dict[str, Tree]:
        """The same figures for JSON, which has no infinity: -inf is the lowest finite number."""
        text = json.dumps(dataclasses.asdict(self))
        return json.loads(text, parse_constant=lambda word: float(np.nan_to_num(float(word))))


def compare(
    folders: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
    out: PathLike | None = None,
    *,
    metric: str | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    trust: bool = False,
) -> Comparison:
    """Each group's interquartile mean of its last policies' scores, with a 95% bootstrap interval.

    Args:
        folders: Each holds a group's runs, at any depth. A dict also names them. Run folders that
            are given one by one are grouped by their settings. Each world makes a group of its own.
        out: Where to save a figure: a `.pdf`, `.svg` or `.png`.
        metric: A column of `metrics.csv`. By default `eval_return`, for which each policy plays
            the same episodes, or `episode_return` if one can neither play nor has been evaluated.
        ranges: For each task, the two scores to scale to 0 and 1, such as a random policy's and an
            expert's. Groups of several tasks are by default scaled from the lowest to the highest.
        trust: Import code that a run names, though someone else trained it.
    """
    found = _read_groups(folders)
    every = [run for runs in found.values() for run in runs]
    worlds = group_runs(every, Run.world_differences)
    metric, last, notes = _last_scores(worlds, metric, trust)
    notes += _number_worlds(worlds)
    groups: dict[str, Group] = {}
    for name, runs in found.items():
        tasks = {run.task for run in runs}
        is_mixed = len({x.partition(_WORLD)[0].rpartition(":")[2] for x in tasks}) < len(tasks)
        for run in runs:
            if np.isnan(last[run]):
                notes.append(f"{run.path} is left out, as its last policy has no {metric}.")
            else:
                own = f"{name}: {run.task}" if is_mixed else name
                groups.setdefault(own, {}).setdefault(run.task, []).append(run)
    if not groups:
        raise ConfigError(f"No run has a value of {metric} yet. {notes[0]}")

    scales = _choose_ranges(groups, last, ranges)
    scores, finals = [], []
    for name, group in groups.items():
        lasts = {task: [last[run] for run in runs] for task, runs in group.items()}
        strata = [_scaled(np.array(lasts[task]), task, scales) for task in group]
        pooled, ends = np.concatenate(strata), _interval(strata)
        low, high = (None, None) if ends is None else ends.tolist()
        scores.append(GroupScore(name, iqm(pooled), low, high, lasts))
        finals.append(plots.FinalScores(iqm(pooled), ends, pooled))
        notes += _doubts_within(name, group)
    notes += _doubts_between(list(groups.values()))
    if scales and ranges is None:
        notes.append(
            "Each task is scaled from its lowest run here to its highest, so other runs would "
            "give other numbers. --ranges fixes the scales."
        )

    if out is not None:
        by_share = any(len(group) > 1 for group in groups.values())  # tasks differ in length
        drawn = metric if all(run.curve(metric).size for run in every) else "episode_return"
        lines = [_iqm_line(name, groups[name], drawn, scales, by_share) for name in groups]
        titles = [plots.title_of(x) + (", scaled" if scales else "") for x in (drawn, metric)]
        plots.draw_comparison(lines, finals, titles, by_share, out)
    return Comparison(metric, scores, scales, notes)


def iqm(scores: ArrayLike) -> float:
    """The interquartile mean, which leaves out a quarter of the scores at each end."""
    return float(_pooled_iqm(np.asarray(scores)))


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Columns of plain text: the first few to the left, and the numbers after them to the right."""
    columns = [Column(justify="left" if x < text_columns else "right") for x in range(len(rows[0]))]
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return "".join(segment.text for segment in Console(width=10_000).render(grid)).rstrip()


def _read_groups(folders: Folders) -> dict[str, list[Run]]:
    """Each group's runs, under the name of its folder, or its path where two names are the same."""
    if isinstance(folders, Mapping):
        return {str(name): read_runs(as_path(path)) for name, path in folders.items()}
    given = [folders] if isinstance(folders, (str, os.PathLike)) else folders
    distinct = {as_path(path).resolve(): as_path(path) for path in given}.values()
    paths = [path for path in distinct if not path.is_file()]  # a shell's * brings files along
    groups = {path: read_runs(path) for path in paths if not folder.is_run(path)}

    # Seeds that were given one by one are named for their parent, unless others lie in it too.
    loose = group_runs(Run(path) for path in paths if path not in groups)
    taken = collections.Counter([*groups, *(runs[0].path.parent for runs in loose)])
    for runs in loose:
        parent = runs[0].path.parent
        siblings = len(runs) > 1 and all(run.path.parent == parent for run in runs)
        groups[parent if siblings and parent.name and taken[parent] == 1 else runs[0].path] = runs

    if not groups:
        raise ConfigError("There is nothing to compare. Name at least one folder of runs.")
    by_name = {Path(os.path.abspath(path)).name: runs for path, runs in groups.items()}
    return by_name if len(by_name) == len(groups) else {str(x): groups[x] for x in groups}


def _last_scores(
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


def _number_worlds(worlds: list[list[Run]]) -> Iterator[str]:
    """Give each world's runs one `task`, numbered if others share it. Says how those differ."""
    for task in dict.fromkeys([world[0].task for world in worlds]):
        alike = [world for world in worlds if world[0].task == task]
        for number, world in enumerate(alike, 1):
            for run in world:
                run.task = f"{task}{_WORLD}{number})" if len(alike) > 1 else task
            if found := world[0].world_differences(alike[0][0]):
                yield f"{world[0].task} differs from the first in {', '.join(found[:4])}."


def _choose_ranges(
    groups: dict[str, Group], last: dict[Run, float], given: Mapping[str, Sequence[float]] | None
) -> Ranges | None:
    scores = collections.defaultdict[str, list[float]](list)
    for group in groups.values():
        for task, runs in group.items():
            scores[task] += [last[run] for run in runs if np.isfinite(last[run])]
    if given is None:
        several_tasks = any(len(group) > 1 for group in groups.values())
        return (
            {k: (min(x or [0]), max(x or [0])) for k, x in scores.items()}
            if several_tasks
            else None
        )
    ranges = {}
    for task in scores:
        ends = settings.coerce(f"The range of {task}", given.get(task, ()), tuple[float, ...])
        if len(ends) != 2 or ends[0] == ends[1]:
            raise ConfigError(
                f'The ranges need two different scores for {task}: "{task}" = [0, 500]'
            )
        ranges[task] = ends
    return ranges


def _scaled(values: np.ndarray, task: str, ranges: Ranges | None) -> np.ndarray:
    if ranges is None:
        return values
    low, high = ranges[task]
    scaled = (values - low) / (high - low) if high != low else np.where(values < low, 0.0, 1.0)
    return np.where(values == -np.inf, values, scaled)


def _pooled_iqm(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    from scipy import stats

    return stats.trim_mean(np.concatenate(strata, axis), 0.25, axis=axis)


def _interval(strata: list[np.ndarray], resamples: int = 10_000) -> np.ndarray | None:
    """`[2, ...]`: the 95% interval of the IQM of strata `[..., runs]`, each resampled apart."""
    if min(stratum.shape[-1] for stratum in strata) < 2:
        return None
    rng = np.random.default_rng(0)
    drawn = (x[..., rng.integers(x.shape[-1], size=(resamples, x.shape[-1]))] for x in strata)
    # SciPy's bootstrap interpolates between resamples, which makes NaN of a diverged return.
    return np.percentile(_pooled_iqm(*drawn), [2.5, 97.5], axis=-1, method="nearest")


def _iqm_line(
    name: str, group: Group, metric: str, ranges: Ranges | None, by_share: bool
) -> plots.Line:
    if not all(run.curve(metric).size for runs in group.values() for run in runs):
        return plots.Line(name, np.zeros(0), np.zeros(0))
    curves = []
    for task, runs in group.items():
        unit = min(run.curve(metric)[0, -1] for run in runs) if by_share else 1
        for steps, values in (run.curve(metric) for run in runs):
            curves.append(np.array([steps / unit, _scaled(values, task, ranges)]))
    grid, aligned = align(curves, 100)
    if not len(grid):
        return plots.Line(name, grid, grid)
    strata = np.split(aligned, np.cumsum([len(runs) for runs in group.values()])[:-1], axis=-1)
    return plots.Line(name, grid, _pooled_iqm(aligned), _interval(strata, 2000))


def _doubts_within(name: str, group: Group) -> Iterator[str]:
    fewest, most = min(map(len, group.values())), max(map(len, group.values()))
    if fewest < _ENOUGH_SEEDS:
        has = "only 1 seed" if fewest == 1 else f"only {fewest} seeds"
        has += " on a task" if len(group) > 1 else ""
        result = "there is no interval" if fewest == 1 else "its interval is too narrow"
        yield f"{name} has {has}, which is too few: {result}. Use {_ENOUGH_SEEDS} or more."
    if fewest != most:
        yield f"{name} has more runs of some tasks than of others, so those count for more."
    algorithms = {
        os.path.basename(run.settings["algorithm"]) for runs in group.values() for run in runs
    }
    for task, runs in group.items():
        varied = [key for run in runs for key in runs[0].differences(run)]
        if len(algorithms) > 1:
            varied.append("algorithm")
        if len({run.planned_steps for run in runs}) > 1:
            varied.append("steps")
        seeds = {(run.settings.get("seed"), run.settings["env_seed"]) for run in runs}
        if varied:
            yield (
                f"{name}'s runs of {task} differ in more than their seed: "
                f"{', '.join(list(dict.fromkeys(varied))[:6])}. Give each variant's own folder."
            )
        elif len(seeds) < len(runs):
            yield f"{name} has the same seed twice on {task}, so its interval is too narrow."
        for run in runs:
            if run.steps < run.planned_steps:
                reached = f"{run.steps:,} of {run.planned_steps:,} steps"
                yield f"{run.path} is unfinished: it counts at {reached}."


def _doubts_between(groups: list[Group]) -> Iterator[str]:
    if len({frozenset(group) for group in groups}) > 1:
        yield "The groups were not trained on the same tasks and worlds, so they do not compare."
    for task in dict.fromkeys(task for group in groups for task in group):
        one_of_each = [group[task][0] for group in groups if task in group]
        if len(lengths := sorted({run.planned_steps for run in one_of_each})) > 1:
            yield f"The groups train on {task} for {lengths[0]:,} to {lengths[-1]:,} steps."
