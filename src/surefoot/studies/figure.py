"""A comparison as a figure for a paper: learning curves beside final scores, with intervals."""

from __future__ import annotations

import itertools
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.runs import plots
from surefoot.runs.progress import printable
from surefoot.studies.scores import interval, iqm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart. The dashes are for print in grey."""
_DASHES = ("-", "--", "-.", ":")
_POINTS = 100


@dataclass(frozen=True)
class Line:
    name: str
    final: tuple[float, float | None, float | None]
    """The IQM and the ends of its interval."""
    curves: list[list[np.ndarray]]
    """For each task, each run's `[2, points]`."""


def draw(lines: list[Line], metric: str, scaled: bool, out: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    title = textwrap.fill(plots.title_of(metric) + (", scaled" if scaled else ""), 34)
    # Where a group's tasks train for different lengths, steps cannot be shared.
    ends = [[_end(task) for task in line.curves] for line in lines]
    by_share = any(max(each) > 1.1 * min(each) for each in ends)
    with plots.plain_text():
        matplotlib.rc("font", size=9)
        matplotlib.rc("pdf", fonttype=42)  # journals refuse Type 3 fonts
        size = (7, max(2.7, 0.3 * len(lines) + 0.8))
        figure = Figure(figsize=size, dpi=200, layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_DASHES))
        for place, (line, (colour, dashes)) in enumerate(zip(lines, styles, strict=False)):
            _draw_curve(left, line, by_share, colour, dashes)
            _draw_final(right, line, place, colour)
        names = [textwrap.fill(printable(line.name), 24) for line in lines]
        left.legend(left.lines, names, frameon=False)
        left.set(xlabel="Share of training" if by_share else "Environment steps", ylabel=title)
        left.set_xlim(0, None)
        left.xaxis.set_major_formatter(PercentFormatter(1) if by_share else EngFormatter(sep=""))
        left.set_title("IQM with 95% interval", loc="left", fontsize="medium")
        left.grid(alpha=0.25)
        right.set(xlabel=title, ylim=(len(lines) - 0.4, -0.6))
        right.set_yticks(range(len(lines)), names)
        right.tick_params(axis="y", length=0)
        right.xaxis.set_major_locator(MaxNLocator(4))
        right.set_title("At the end, with each run", loc="left", fontsize="medium")
        right.grid(axis="x", alpha=0.25)
        left.spines[["top", "right"]].set_visible(False)
        right.spines[["top", "right", "left"]].set_visible(False)
        plots.save(figure, out)


def _end(curves: list[np.ndarray]) -> float:
    return min(curve[0, -1] for curve in curves)


def _draw_curve(axes: Axes, line: Line, by_share: bool, colour: str, dashes: str) -> None:
    tasks = [[c / [[_end(task) if by_share else 1], [1]] for c in task] for task in line.curves]
    grid = plots.shared_grid([curve for task in tasks for curve in task], _POINTS)
    strata = [np.array([np.interp(grid, *curve) for curve in task]).T for task in tasks]
    middle = iqm(np.concatenate(strata, -1)) if len(grid) else grid
    axes.plot(grid, middle, color=colour, linestyle=dashes, marker="o" if len(grid) == 1 else "")
    if len(grid) and (band := interval(strata, 2000)) is not None:
        axes.fill_between(grid, *band, color=colour, alpha=0.2, linewidth=0)


def _draw_final(axes: Axes, line: Line, place: int, colour: str) -> None:
    middle, low, high = line.final
    if low is not None and high is not None:
        axes.fill_betweenx([place - 0.2, place + 0.2], low, high, color=colour, alpha=0.35, lw=0)
    axes.plot([middle, middle], [place - 0.2, place + 0.2], color=colour, linewidth=2)
    finals = [curve[1, -1] for task in line.curves for curve in task]
    axes.plot(
        finals, np.full(len(finals), place + 0.32), ".", color=colour, markersize=4, alpha=0.7
    )
