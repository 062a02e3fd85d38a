"""`compare`: which group of runs is better, and how sure one can be.

The method is that of Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021): the interquartile mean, with a percentile bootstrap that resamples each task's
runs apart.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surefoot.core import settings
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import folder
from surefoot.runs.progress import printable, short
from surefoot.studies import figure
from surefoot.studies.scores import Run, interval, iqm, table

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
    """For each task, each run's last value of the metric."""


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
        tasks = list(self.ranges or ())
        metric = f"scaled {self.metric}" if tasks else self.metric
        rows = [["Group", "Runs", f"IQM of {metric}", "95% interval", *tasks]]
        for group in self.groups:
            span = "-" if group.low is None else f"{_short(group.low)} to {_short(group.high)}"
            count = str(sum(map(len, group.scores.values())))
            each = [float(iqm(group.scores[x])) if x in group.scores else None for x in tasks]
            rows.append([group.name, count, _short(group.iqm), span, *map(_short, each)])
        return "\n".join([table(rows), *(f"Note: {printable(note)}" for note in self.notes)])

    def to_dict(self) -> dict[str, Tree]:
        """The same figures as plain data, for JSON."""
        return dataclasses.asdict(self)


def compare(
    folders: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
    out: PathLike | None = None,
    *,
    metric: str | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
) -> Comparison:
    """Each group's interquartile mean of its runs' last scores, with a 95% bootstrap interval.

    Args:
        folders: Each holds a group's runs, at any depth. A dict also names them. Run folders that
            are given one by one are grouped by their settings.
        out: Where to save a figure: a `.pdf`, `.svg` or `.png`.
        metric: A column of `metrics.csv`. By default `eval_return` if every run has it, and
            otherwise `episode_return`.
        ranges: For each task, the two scores to scale to 0 and 1, such as a random policy's and an
            expert's. Groups of several tasks are by default scaled from the lowest to the highest.
    """
    found = _groups(folders)
    metric = _choose_metric(metric, [run for runs in found.values() for run in runs])
    notes: list[str] = []
    groups: dict[str, dict[str, list[Run]]] = {}
    for name, runs in found.items():
        for run in runs:
            if np.isfinite(run.last(metric)):
                groups.setdefault(name, {}).setdefault(run.task, []).append(run)
            else:
                notes.append(f"{run.path} is left out, as it has no finite {metric}.")
    if not groups:
        raise ConfigError(f"No run has a value of {metric} yet. Train for longer.")
    scales = _ranges(groups, metric, ranges)
    results = []
    for name, by_task in groups.items():
        scores = {task: [run.last(metric) for run in runs] for task, runs in by_task.items()}
        strata = [_scaled(np.array(scores[task]), task, scales) for task in scores]
        ends = interval(strata)
        low, high = (None, None) if ends is None else map(float, ends)
        results.append(GroupScore(name, float(iqm(np.concatenate(strata))), low, high, scores))
        notes += _doubts_within(name, by_task)
    notes += _doubts_between(groups)
    if scales and ranges is None:
        notes.append(
            "Each task is scaled from its lowest run here to its highest, so other runs would "
            "give other numbers. --ranges fixes the scales."
        )
    if out is not None:
        lines = [
            figure.Line(
                result.name,
                (result.iqm, result.low, result.high),
                [
                    [_scaled_curve(run, metric, scales) for run in runs]
                    for runs in groups[result.name].values()
                ],
            )
            for result in results
        ]
        figure.draw(lines, metric, scales is not None, as_path(out))
    return Comparison(metric, results, scales, notes)


Groups = Mapping[str, Mapping[str, list[Run]]]
Ranges = dict[str, tuple[float, float]]


def _groups(
    folders: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
) -> dict[str, list[Run]]:
    if isinstance(folders, Mapping):
        return {str(k): list(map(Run, folder.runs_in(as_path(v)))) for k, v in folders.items()}
    given = [folders] if isinstance(folders, (str, os.PathLike)) else folders
    paths = list({as_path(path).resolve(): as_path(path) for path in given}.values())
    groups: dict[Path, list[Run]] = {}
    loose: list[list[Run]] = []
    for path in paths:
        if not folder.is_run(path):
            if not path.is_file():  # which a shell's * brings along
                groups[path] = list(map(Run, folder.runs_in(path)))
            continue
        run = Run(path)
        if kin := [runs for runs in loose if not runs[0].differences(run)]:
            kin[0].append(run)
        else:
            loose.append([run])
    homes = [runs[0].path.parent for runs in loose]
    for runs, home in zip(loose, homes, strict=True):
        siblings = runs[1:] and all(run.path.parent == home for run in runs)
        named = siblings and homes.count(home) == 1 and home not in groups and home.name
        groups[home if named else runs[0].path] = runs
    if not groups:
        raise ConfigError("There is nothing to compare. Name at least one folder of runs.")
    names = [Path(os.path.abspath(path)).name for path in groups]
    unique = names if len(set(names)) == len(names) else map(str, groups)
    return dict(zip(unique, groups.values(), strict=True))


def _choose_metric(metric: str | None, runs: list[Run]) -> str:
    if metric is None:
        evaluated = all("eval_return" in run.columns for run in runs if run.columns)
        return "eval_return" if evaluated else "episode_return"
    known = list(dict.fromkeys(name for run in runs for name in run.columns))
    for name in (metric, f"info/{metric}"):
        if name in known:
            return name
    raise ConfigError(f"No run has the metric {metric!r}. {suggest(metric, known)}")


def _ranges(
    groups: Groups, metric: str, given: Mapping[str, Sequence[float]] | None
) -> Ranges | None:
    scores = collections.defaultdict[str, list[float]](list)
    for by_task in groups.values():
        for task, runs in by_task.items():
            scores[task] += [run.last(metric) for run in runs]
    if given is None:
        several = any(len(by_task) > 1 for by_task in groups.values())
        return {task: (min(x), max(x)) for task, x in scores.items()} if several else None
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
    return (values - low) / (high - low) if high != low else np.where(values < low, 0.0, 1.0)


def _scaled_curve(run: Run, metric: str, ranges: Ranges | None) -> np.ndarray:
    steps, values = run.curve(metric)
    return np.array([steps, _scaled(values, run.task, ranges)])


def _doubts_within(name: str, by_task: Mapping[str, list[Run]]) -> Iterator[str]:
    counts = sorted(map(len, by_task.values()))
    if counts[0] < _ENOUGH_SEEDS:
        has = "only 1 seed" if counts[0] == 1 else f"only {counts[0]} seeds"
        has += " on a task" if counts[1:] else ""
        result = "there is no interval" if counts[0] == 1 else "its interval is too narrow"
        yield f"{name} has {has}, which is too few: {result}. Use {_ENOUGH_SEEDS} or more."
    if counts[0] != counts[-1]:
        yield f"{name} has more runs of some tasks than of others, so those count for more."
    algorithms = {run.settings["algorithm"] for runs in by_task.values() for run in runs}
    for first, *rest in by_task.values():
        keys = dict.fromkeys(key for run in rest for key in first.differences(run))
        keys |= dict.fromkeys(["algorithm"] if len(algorithms) > 1 else [])
        keys |= dict.fromkeys("steps" for run in rest if run.planned != first.planned)
        if keys:
            yield (
                f"{name}'s runs of {first.task} differ in more than their seed: "
                f"{', '.join(list(keys)[:6])}. Give each variant's own folder."
            )
        seeds = [(run.settings.get("seed"), run.settings["env_seed"]) for run in (first, *rest)]
        if not keys and len(set(seeds)) < len(seeds):
            yield f"{name} has the same seed twice on {first.task}, so its interval is too narrow."
        for run in (first, *rest):
            if run.steps < run.planned:
                reached = f"{run.steps:,} of {run.planned:,} steps"
                yield f"{run.path} is unfinished: it counts at {reached}."


def _doubts_between(groups: Groups) -> Iterator[str]:
    if len({frozenset(by_task) for by_task in groups.values()}) > 1:
        yield "The groups were not trained on the same tasks, so their scores do not compare."
    for task in dict.fromkeys(task for by_task in groups.values() for task in by_task):
        firsts = [by_task[task][0] for by_task in groups.values() if task in by_task]
        if len(lengths := sorted({run.planned for run in firsts})) > 1:
            yield f"The groups train on {task} for {lengths[0]:,} to {lengths[-1]:,} steps."
        world = ("env_kwargs", "max_episode_steps", "randomize")
        if keys := [key for key in world if any(key in firsts[0].differences(x) for x in firsts)]:
            yield f"The groups' {task} differs in {', '.join(keys)}, which may change its scores."


def _short(value: float | None) -> str:
    return "-" if value is None else short(value)
