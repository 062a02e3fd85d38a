"""Pictures of runs: their learning curves, and the figure of a comparison."""

from __future__ import annotations

import contextlib
import fnmatch
import gc
import itertools
import math
import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.agents.metrics import REWARD
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import PathLike, as_path, replacing
from surefoot.runs.metrics import Run, align, find_metric, group_runs, metric_names, read_runs
from surefoot.runs.progress import headline_info, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X_LABELS = {"steps": "Environment steps", "seconds": "Training time (s)"}
_TITLES = {
    "episode_return": "Episode return",
    "episode_length": "Episode length",
    "eval_return": "Evaluation return",
    "success_rate": "Success rate",
    REWARD: "Reward per step",
}
"""Any other metric is shown under its own name."""
_OVERVIEW = ("episode_return", "eval_return", "success_rate", REWARD)
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
_DASHES = ("-", "--", "-.", ":")
"""These tell lines apart when a paper is printed in grey."""


@dataclass(frozen=True)
class Line:
    """The learning curve of a group of runs."""

    label: str
    x: np.ndarray
    y: np.ndarray
    band: np.ndarray | None = None
    """`[2, points]`: the lower and upper edge of the shading."""


@dataclass(frozen=True)
class FinalScores:
    """Where a group of runs ended."""

    iqm: float
    interval: np.ndarray | None
    of_each_run: np.ndarray


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    metric: str | Sequence[str] = "episode_return",
    x: str = "steps",
) -> Figure:
    """Chart metrics of one or more run folders against `"steps"` or `"seconds"`, a panel each.

    `metric` is a name, a pattern such as `"info/reward*"`, or a list of them. Runs that differ
    only in their seeds become one line, their median, in a band from the lowest to the highest.
    The figure is saved to `out`, if that is given, and returned.
    """
    if x not in _X_LABELS:
        raise ConfigError(f"x must be 'steps' or 'seconds', not {x!r}.")
    paths = [runs] if isinstance(runs, (str, os.PathLike)) else runs
    found = [run for path in paths for run in read_runs(as_path(path))]
    if not found:
        raise ConfigError("There is nothing to plot. Name at least one run folder.")
    known = metric_names(found)
    patterns = [metric] if isinstance(metric, str) else metric
    metrics = list(dict.fromkeys(name for each in patterns for name in _matching(each, known)))
    if not metrics:
        raise ConfigError("There is nothing to plot. Name at least one metric.")
    no_episode_ended = not any(run.curve("episode_return").size for run in found)
    if metrics == ["episode_return"] and no_episode_ended and REWARD in known:
        metrics.append(REWARD)
    return _draw_panels(found, metrics, x, out)


def overview(path: Path, out: Path) -> None:
    """Chart a run's main results. This is done at every save, so the panels are few."""
    run = Run(path)
    metrics = [name for name in _OVERVIEW if name in run.columns] + headline_info(run.columns)
    _draw_panels([run], metrics or ["episode_return"], "steps", out)
    gc.collect()  # a figure leaves a megabyte of reference cycles, which may linger for hours


def draw_comparison(
    lines: list[Line], finals: list[FinalScores], titles: list[str], by_share: bool, out: PathLike
) -> None:
    """A figure for a paper. With `by_share`, the lines' `x` is the share of training, not steps."""
    from matplotlib import rc
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    of_curves, title = (textwrap.fill(title, 34) for title in titles)
    labels = [textwrap.fill(printable(line.label), 24) for line in lines]
    with new_figure(out, size=(7, max(2.7, 0.3 * len(lines) + 0.8)), dpi=200) as figure:
        rc("font", size=9)
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_DASHES))
        for row, (line, final) in enumerate(zip(lines, finals, strict=True)):
            colour, dashes = next(styles)
            _draw_line(left, line, colour, dashes)
            _draw_final_scores(right, final, row, colour)

        left.set_title("IQM with 95% interval", loc="left", fontsize="medium")
        left.set(xlabel="Share of training" if by_share else _X_LABELS["steps"], ylabel=of_curves)
        left.set_xlim(0, None)
        left.xaxis.set_major_formatter(PercentFormatter(1) if by_share else EngFormatter(sep=""))
        left.legend(left.lines, labels, frameon=False)

        right.set_title("Last scores, 95% interval", loc="left", fontsize="medium")
        right.set(xlabel=title, ylim=(len(lines) - 0.4, -0.6))
        right.xaxis.set_major_locator(MaxNLocator(4))
        right.set_yticks(range(len(lines)), labels)
        right.tick_params(axis="y", length=0, grid_alpha=0)
        right.spines["left"].set_visible(False)


def title_of(metric: str) -> str:
    return _TITLES.get(metric, printable(metric))


def _matching(pattern: str, known: list[str]) -> list[str]:
    """The metrics that a name or a pattern stands for. Before the first row, any name will do."""
    if exact := find_metric(pattern, known):
        return [exact]
    found = [name for name in known if fnmatch.fnmatchcase(name, pattern)]
    if known and not found:
        hint = suggest(pattern, known, "Check its spelling.")
        listed = ", ".join(map(printable, known))
        raise ConfigError(f"There is no metric {pattern!r}. {hint} The metrics are: {listed}.")
    return found or [pattern]


def _draw_panels(runs: list[Run], metrics: list[str], x: str, out: PathLike | None) -> Figure:
    from matplotlib.ticker import EngFormatter

    groups, single = group_runs(runs), len(metrics) == 1
    labels = [_label(group, runs) for group in groups]
    if len(set(labels)) < len(labels):  # worlds may differ where no setting does
        labels = [f"{_label(x, runs)}, as in {printable(str(x[0].path))}" for x in groups]
    across = len(metrics) if len(metrics) < 4 else min(4, math.ceil(math.sqrt(len(metrics))))
    down = math.ceil(len(metrics) / across)
    size = (7, 4.2) if single else (4 * across, 2.7 * down + 0.3 * len(groups))
    with new_figure(out, size, dpi=120) as figure:
        for place, metric in enumerate(metrics):
            shared = figure.axes[0] if place else None
            axes = figure.add_subplot(down, across, place + 1, sharex=shared)
            for label, group in zip(labels, groups, strict=True):
                _draw_line(axes, _median_line(label, [run.curve(metric, x) for run in group]))
            if not any(run.curve(metric).size for run in runs):
                why = (
                    "No episode has ended yet" if metric.startswith("episode_") else "No values yet"
                )
                axes.text(0.5, 0.5, why, ha="center", transform=axes.transAxes)
                axes.set_yticks([])
            if single:
                axes.set_ylabel(textwrap.fill(title_of(metric), 50))
            else:
                axes.set_title(textwrap.fill(title_of(metric), 42), fontsize="medium", loc="left")
            if place >= len(metrics) - across:
                axes.set_xlabel(_X_LABELS[x])
        first = figure.axes[0]
        first.set_xlim(0, None)
        if x == "steps":
            first.xaxis.set_major_formatter(EngFormatter(sep=""))
        if single:
            first.legend(first.lines, labels, frameon=False)
        else:
            figure.legend(first.lines, labels, frameon=False, loc="outside upper left")
    return figure


def _label(group: list[Run], runs: list[Run]) -> str:
    """The algorithm and task, and the settings that set the group apart from others of those."""
    first, algorithm = group[0], group[0].settings["algorithm"]
    rivals = [x for x in runs if x.task == first.task and x.settings["algorithm"] == algorithm]
    varied = {key for rival in rivals for key in first.differences(rival)}
    shown = [f"{key}={value}" for key, value in first.settings.items() if key in varied][:3]
    label = ", ".join([f"{algorithm.rpartition(':')[2].upper()} on {first.task}", *shown])
    return printable(label) + (f" ({len(group)} seeds)" if len(group) > 1 else "")


def _median_line(label: str, curves: list[np.ndarray]) -> Line:
    curves = [curve for curve in curves if curve.size] or curves[:1]
    if len(curves) == 1:
        return Line(label, *curves[0])
    grid, values = align(curves, 400)
    return Line(label, grid, np.median(values, 1), np.array([values.min(1), values.max(1)]))


def _draw_line(axes: Axes, line: Line, colour: str | None = None, dashes: str = "-") -> None:
    marker = "." if len(line.x) < 20 else ""
    (drawn,) = axes.plot(line.x, line.y, label=line.label, color=colour, ls=dashes, marker=marker)
    if line.band is not None:
        axes.fill_between(line.x, *line.band, color=drawn.get_color(), alpha=0.2, linewidth=0)


def _draw_final_scores(axes: Axes, final: FinalScores, row: int, colour: str) -> None:
    """A mark at the IQM in a box for its interval, above a dot for each run."""
    height = [row - 0.2, row + 0.2]
    if final.interval is not None:
        axes.fill_betweenx(height, *final.interval, color=colour, alpha=0.35, linewidth=0)
    axes.plot([final.iqm, final.iqm], height, color=colour, linewidth=2)
    below = np.full(len(final.of_each_run), row + 0.32)
    axes.plot(final.of_each_run, below, ".", color=colour, markersize=4, alpha=0.7)


@contextlib.contextmanager
def new_figure(out: PathLike | None, size: tuple[float, float], dpi: int) -> Iterator[Figure]:
    """A figure to draw on, in which a user's names are plain text. It is saved afterwards."""
    from matplotlib import rc, rc_context
    from matplotlib.figure import Figure

    with rc_context(), warnings.catch_warnings():
        rc("text", parse_math=False, usetex=False)
        rc("axes.formatter", use_mathtext=False)
        rc("axes.spines", top=False, right=False)
        rc("axes", grid=True)
        rc("grid", alpha=0.25)
        rc("pdf", fonttype=42)  # journals refuse Type 3 fonts
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the picture shows a box there
        figure = Figure(figsize=size, dpi=dpi, layout="constrained")
        yield figure
        if out is not None:
            kind = as_path(out).suffix.lstrip(".").lower()
            if kind not in figure.canvas.get_supported_filetypes():
                raise ConfigError(f"{out} is not a picture's name. End it in .png, .svg or .pdf.")
            with replacing(as_path(out)) as temporary:
                figure.savefig(temporary, format=kind)
