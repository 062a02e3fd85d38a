"""`compare`: which group of runs is better, and how sure one can be.

The method is that of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021): the interquartile mean, with a percentile bootstrap that resamples each task's
runs apart.
"""

import collections
import dataclasses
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

from surefoot.core import settings
from surefoot.core.errors import ConfigError
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import folder, plots
from surefoot.runs.progress import printable, short
from surefoot.runs.results import Run, align, group_runs, read_runs
from surefoot.studies.judging import Result, judge

Folders = PathLike | Iterable[PathLike] | Mapping[str, PathLike]
Group = dict[str, list[Result]]
"""A group's results, by the name of the task and its world."""
Ranges = dict[str, tuple[float, float]]
"""For each task, the scores that are scaled to 0 and 1."""

_ENOUGH_SEEDS = 5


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
        by_worlds = collections.defaultdict[tuple[str, ...], list[GroupScore]](list)
        for group in self.groups:
            by_worlds[tuple(sorted(group.scores))].append(group)
        tables = [self._table(groups) for groups in by_worlds.values()]
        if len(tables) > 1:
            titles = (f"In {printable(', '.join(worlds))}:" for worlds in by_worlds)
            tables = [f"{title}\n{text}\n" for title, text in zip(titles, tables, strict=True)]
        return "\n".join([*tables, *(f"Note: {printable(note)}" for note in self.notes)])

    def _table(self, groups: list[GroupScore]) -> str:
        tasks = [task for task in self.ranges or () if task in groups[0].scores]
        metric = f"scaled {self.metric}" if tasks else self.metric
        rows = [["Group", "Runs", f"IQM of {metric}", "95% interval", *tasks]]
        for group in groups:
            count = str(sum(map(len, group.scores.values())))
            ends = " to ".join(short(end) for end in (group.low, group.high) if end is not None)
            by_task = [short(iqm(group.scores[task])) for task in tasks]
            rows.append([group.name, count, short(group.iqm), ends or "-", *by_task])
        return table(rows)

    def to_dict(self) -> dict[str, Tree]:
        """The same figures for JSON, which has no infinity: -inf is the lowest finite number."""
        return _finite(dataclasses.asdict(self))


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
            are given one by one are grouped by their settings and their worlds.
        out: Where to save a figure: a `.pdf`, `.svg` or `.png`.
        metric: A column of `metrics.csv`. By default `eval_return`, for which each policy plays
            the same episodes, or `episode_return` if one can neither play nor has been evaluated.
        ranges: For each task, the two scores to scale to 0 and 1, such as a random policy's and an
            expert's. Groups of several tasks are by default scaled from the lowest to the highest.
        trust: Import code that a run names, though someone else trained it.
    """
    found = _apart_by_world(_read_groups(folders))
    metric, results, notes = judge([run for runs in found.values() for run in runs], metric, trust)
    notes += [
        f"{x.run.path} is left out, as its last policy has no {metric}."
        for x in results
        if math.isnan(x.score)
    ]
    results = [result for result in results if not math.isnan(result.score)]
    if not results:
        raise ConfigError(" ".join([f"No run has a value of {metric} yet.", *notes[:1]]))
    worlds = _name_worlds(results)
    groups = {
        name: {task: own for task in worlds if (own := [x for x in worlds[task] if x.run in runs])}
        for name, runs in found.items()
    }
    groups = {name: group for name, group in groups.items() if group}

    several_tasks = any(len(group) > 1 for group in groups.values())
    scales = _choose_ranges(worlds, ranges) if several_tasks or ranges is not None else None
    scores, finals = [], []
    for name, group in groups.items():
        lasts = {task: [result.score for result in own] for task, own in group.items()}
        strata = [_scaled(np.array(lasts[task]), task, scales) for task in group]
        pooled, ends = np.concatenate(strata), _interval(strata)
        low, high = (None, None) if ends is None else ends.tolist()
        scores.append(GroupScore(name, iqm(pooled), low, high, lasts))
        finals.append(plots.FinalScores(iqm(pooled), ends, pooled))
        notes += _doubts_within(name, group)
    notes += _doubts_between(list(groups.values()), worlds)
    if scales and ranges is None:
        notes.append(
            "Each task is scaled from its lowest run here to its highest, so other runs would "
            "give other numbers. --ranges fixes the scales."
        )

    if out is not None:
        curves = metric if all(x.run.curve(metric).size for x in results) else "episode_return"
        is_mixed = len({frozenset(group) for group in groups.values()}) > 1
        lines = [
            _iqm_line(
                name + f" in {', '.join(group)}" * is_mixed, group, curves, scales, several_tasks
            )
            for name, group in groups.items()
        ]
        titles = [plots.title_of(x) + (", scaled" if scales else "") for x in (curves, metric)]
        plots.draw_comparison(lines, finals, titles, several_tasks, out)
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
    loose = group_runs((Run(path) for path in paths if path not in groups), Run.differences)
    taken = collections.Counter([*groups, *(runs[0].path.parent for runs in loose)])
    for runs in loose:
        parent = runs[0].path.parent
        siblings = len(runs) > 1 and all(run.path.parent == parent for run in runs)
        groups[parent if siblings and parent.name and taken[parent] == 1 else runs[0].path] = runs

    if not groups:
        raise ConfigError("There is nothing to compare. Name at least one folder of runs.")
    by_name = {Path(os.path.abspath(path)).name: runs for path, runs in groups.items()}
    return by_name if len(by_name) == len(groups) else {str(x): groups[x] for x in groups}


def _apart_by_world(groups: dict[str, list[Run]]) -> dict[str, list[Run]]:
    """A group has one world for each task, so a folder that holds more makes more groups."""
    apart = {}
    for name, runs in groups.items():
        parts = collections.defaultdict[int, list[Run]](list)
        seen = collections.Counter[str]()
        for world in group_runs(runs, Run.world_differences):
            parts[seen[task := world[0].task.rpartition(":")[2]]] += world
            seen[task] += 1
        within = os.path.commonpath([run.path.absolute() for run in runs])
        for part in parts.values():
            like = part[0].path.absolute().relative_to(within).as_posix()
            apart[name if len(parts) == 1 else f"{name} (as {like})"] = part
    return apart


def _name_worlds(results: list[Result]) -> Group:
    """Each world has its task's name, and a number if that has several."""
    worlds = group_runs(results, Result.world_differences)
    tasks = [world[0].run.task for world in worlds]
    return {
        task + f" (world {tasks[: index + 1].count(task)})" * (tasks.count(task) > 1): worlds[index]
        for index, task in enumerate(tasks)
    }


def _choose_ranges(worlds: Group, given: Mapping[str, Sequence[float]] | None) -> Ranges:
    if given is None:
        sound = {k: [x.score for x in worlds[k] if math.isfinite(x.score)] or [0] for k in worlds}
        return {task: (min(scores), max(scores)) for task, scores in sound.items()}
    ranges = {}
    for task, (result, *_) in worlds.items():
        written = given.get(task, given.get(result.run.task, ()))
        ends = settings.coerce(f"The range of {task}", written, tuple[float, ...])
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


def _finite(data: Tree) -> Tree:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_finite, data))
    return float(np.nan_to_num(data)) if isinstance(data, float) else data


def _pooled_iqm(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    from scipy import stats

    return stats.trim_mean(np.concatenate(strata, axis), 0.25, axis=axis)


def _interval(strata: list[np.ndarray], resamples: int = 10_000) -> np.ndarray | None:
    """`[2, ...]`: the 95% interval of the IQM of strata `[..., runs]`, each resampled apart."""
    sizes = [stratum.shape[-1] for stratum in strata]
    if min(sizes) < 2:
        return None
    rng = np.random.default_rng(0)
    drawn = (
        x[..., rng.integers(n, size=(resamples, n))] for x, n in zip(strata, sizes, strict=True)
    )
    # SciPy's bootstrap interpolates between resamples, which makes NaN of a diverged score.
    return np.percentile(_pooled_iqm(*drawn), [2.5, 97.5], axis=-1, method="nearest")


def _iqm_line(
    name: str, group: Group, metric: str, ranges: Ranges | None, by_share: bool
) -> plots.Line:
    strata = []
    for task, results in group.items():
        if curves := [curve for x in results if (curve := x.run.curve(metric)).size]:
            unit = min(curve[0, -1] for curve in curves) if by_share else 1
            strata.append([np.array([x / unit, _scaled(y, task, ranges)]) for x, y in curves])
    if not strata:
        return plots.Line(name, np.zeros(0), np.zeros(0))
    grid, aligned = align([curve for stratum in strata for curve in stratum], 100)
    if not len(grid):
        return plots.Line(name, grid, grid)
    by_task = np.split(aligned, np.cumsum(list(map(len, strata)))[:-1], axis=-1)
    return plots.Line(name, grid, _pooled_iqm(aligned), _interval(by_task, 2000))


def _doubts_within(name: str, group: Group) -> Iterator[str]:
    fewest, most = min(map(len, group.values())), max(map(len, group.values()))
    if fewest < _ENOUGH_SEEDS:
        has = "only 1 seed" if fewest == 1 else f"only {fewest} seeds"
        has += " on a task" if len(group) > 1 else ""
        effect = "there is no interval" if fewest == 1 else "its interval is too narrow"
        yield f"{name} has {has}, which is too few: {effect}. Use {_ENOUGH_SEEDS} or more."
    if fewest != most:
        yield f"{name} has more runs of some tasks than of others, so those count for more."
    algorithms = {x.run.algorithm for results in group.values() for x in results}
    for task, results in group.items():
        runs = [result.run for result in results]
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
        for result in results:
            if result.steps < result.run.planned_steps:
                reached = f"{result.steps:,} of {result.run.planned_steps:,} steps"
                yield f"{result.run.path} is unfinished: it counts at {reached}."
            if result.score == -math.inf:
                yield f"{result.run.path} has diverged, and counts below every other run."


def _doubts_between(groups: list[Group], worlds: Group) -> Iterator[str]:
    if len({frozenset(group) for group in groups}) > 1:
        yield "The groups were not trained on the same tasks and worlds, so they do not compare."
    firsts: dict[str, str] = {}
    for task, (result, *_) in worlds.items():
        if (first := firsts.setdefault(result.run.task, task)) != task:
            found = ", ".join(worlds[first][0].world_differences(result)[:4])
            yield f"{task} differs from {first} in {found or 'some of its runs'}."
        lengths = sorted({group[task][0].run.planned_steps for group in groups if task in group})
        if len(lengths) > 1:
            yield f"The groups train on {task} for {lengths[0]:,} to {lengths[-1]:,} steps."
