"""Learning curves."""

from __future__ import annotations

import contextlib
import fnmatch
import math
import os
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.agents.readings import REWARD
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import PathLike, as_path, replacing
from surefoot.core.tree import Tree
from surefoot.runs import folder
from surefoot.runs.metrics import read_rows
from surefoot.runs.progress import printable, telling

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Columns = dict[str, np.ndarray]

_AXES = {"steps": "Environment steps", "seconds": "Training time (s)"}
_TITLES = {
    "episode_return": "Episode return",
    "episode_length": "Episode length",
    "eval_return": "Evaluation return",
    "success_rate": "Success rate",
    REWARD: "Reward per step",
}
"""Any other metric is shown under its own name."""
_OVERVIEW = ("episode_return", "eval_return", "success_rate", REWARD)


@dataclass
class _Group:
    """Runs that differ only in their seeds."""

    settings: dict[str, Tree]
    runs: list[Columns] = field(default_factory=list)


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
    if x not in _AXES:
        raise ConfigError(f"x must be 'steps' or 'seconds', not {x!r}.")
    groups = _read([runs] if isinstance(runs, (str, os.PathLike)) else runs)
    known = _names(groups)
    names = []
    for pattern in [metric] if isinstance(metric, str) else metric:
        found = _matching(pattern, known)
        if not found and any(len(run["steps"]) for group in groups for run in group.runs):
            hint = suggest(pattern, known, "-").removeprefix("-")
            listed = ", ".join(map(printable, known))
            raise ConfigError(f"There is no metric {pattern!r}. {hint} The metrics are: {listed}.")
        names += found or [pattern]
    if not names:
        raise ConfigError("There is nothing to plot. Name at least one metric.")
    if names == ["episode_return"] and not _has(groups, *names) and _has(groups, REWARD):
        names.append(REWARD)
    return _draw(groups, list(dict.fromkeys(names)), x, out)


def overview(run: Path, out: Path) -> None:
    """A run's results. It is drawn at every save, so the panels are few."""
    groups = _read([run])
    known = _names(groups)
    _draw(groups, [name for name in _OVERVIEW if name in known] + telling(known), "steps", out)


def _read(runs: Iterable[PathLike]) -> list[_Group]:
    groups: list[_Group] = []
    for path in (run for given in runs for run in folder.runs_in(as_path(given))):
        stored = folder.read_settings(path)
        incidental = {*folder.INCIDENTAL, *folder.watching(stored)}
        settings = {key: value for key, value in stored.items() if key not in incidental}
        if all(group.settings != settings for group in groups):
            groups.append(_Group(settings))
        rows = list(read_rows(path / folder.METRICS))
        names = rows[0] if rows else ("steps", "episode_return")
        columns = {name: np.array([row[name] for row in rows]) for name in names}
        next(group for group in groups if group.settings == settings).runs.append(columns)
    if not groups:
        raise ConfigError("There is nothing to plot. Name at least one run folder.")
    return groups


def _names(groups: list[_Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for run in group.runs for name in run))


def _matching(pattern: str, known: list[str]) -> list[str]:
    """A name, a task's entry without its `info/`, or else a pattern."""
    exact = [name for name in (pattern, f"info/{pattern}") if name in known]
    return exact[:1] or [name for name in known if fnmatch.fnmatchcase(name, pattern)]


def _has(groups: list[_Group], name: str) -> bool:
    return any(_curve(run, "steps", name).size for group in groups for run in group.runs)


def _curve(run: Columns, x: str, name: str) -> np.ndarray:
    """`[2, points]`, without the rows that have no value."""
    curve = np.array([run[x], run[name]]) if x in run and name in run else np.zeros((2, 0))
    return curve[:, np.isfinite(curve).all(0)]


def _draw(groups: list[_Group], names: list[str], x: str, out: PathLike | None) -> Figure:
    from matplotlib.figure import Figure

    across = len(names) if len(names) < 4 else min(4, math.ceil(math.sqrt(len(names))))
    down = math.ceil(len(names) / across)
    size = (7, 4.2) if len(names) == 1 else (4 * across, 2.7 * down + 0.3 * len(groups))
    with plain_text():
        figure = Figure(figsize=size, dpi=120, layout="constrained")
        for place, name in enumerate(names):
            shared = figure.axes[0] if place else None
            axes = figure.add_subplot(down, across, place + 1, sharex=shared)
            _draw_panel(axes, groups, name, x)
            title = title_of(name)
            if len(names) == 1:
                axes.set_ylabel(textwrap.fill(title, 50))
            else:
                axes.set_title(textwrap.fill(title, 42), fontsize="medium", loc="left")
            if place >= len(names) - across:
                axes.set_xlabel(_AXES[x])
        first = figure.axes[0]
        first.set_xlim(0, None)
        labels = [str(line.get_label()) for line in first.lines]
        if len(names) == 1:
            first.legend(first.lines, labels, frameon=False)
        else:
            figure.legend(first.lines, labels, frameon=False, loc="outside upper left")
        if out is not None:
            save(figure, as_path(out))
    return figure


def _draw_panel(axes: Axes, groups: list[_Group], name: str, x: str) -> None:
    from matplotlib.ticker import EngFormatter

    for group in groups:
        label = printable(_label(group.settings, [other.settings for other in groups]))
        label += f" ({len(group.runs)} seeds)" if group.runs[1:] else ""
        curves = [curve for run in group.runs if (curve := _curve(run, x, name)).size]
        points, band = curves[0] if curves else np.zeros((2, 0)), None
        if curves[1:]:
            grid = shared_grid(curves, 400)
            values = np.array([np.interp(grid, *curve) for curve in curves])
            points, band = np.array([grid, np.median(values, 0)]), (values.min(0), values.max(0))
        (line,) = axes.plot(*points, label=label, marker="." if points.shape[1] < 20 else "")
        if band:
            axes.fill_between(points[0], *band, color=line.get_color(), alpha=0.2, linewidth=0)
    if not _has(groups, name):
        why = "No episode has ended yet" if name.startswith("episode_") else "No values yet"
        axes.text(0.5, 0.5, why, ha="center", transform=axes.transAxes)
        axes.set_yticks([])
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def shared_grid(curves: Sequence[np.ndarray], most: int) -> np.ndarray:
    """Where all the curves have values: at their own points, unless those are too many."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    grid = np.unique([x for curve in curves for x in curve[0] if start <= x <= end])
    return np.linspace(start, end, most) if len(grid) > most else grid


def title_of(metric: str) -> str:
    return _TITLES.get(metric, printable(metric))


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """Draw within this, so that a user's names are never taken for mathematics."""
    import matplotlib

    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rc("text", parse_math=False, usetex=False)
        matplotlib.rc("axes.formatter", use_mathtext=False)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a box shows that already
        yield


def save(figure: Figure, out: Path) -> None:
    kind = out.suffix.lstrip(".").lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"{out} is not a picture's name. End it in .png, .svg or .pdf.")
    with replacing(out) as temporary:
        figure.savefig(temporary, format=kind)


def _label(run: dict[str, Tree], runs: list[dict[str, Tree]]) -> str:
    """The algorithm and task, and the settings that tell the run from others of those."""
    kin = [r for r in runs if (r["algorithm"], r["task"]) == (run["algorithm"], run["task"])]
    varied = [
        f"{key}={value}" for key, value in run.items() if any(r.get(key) != value for r in kin)
    ]
    name = run["algorithm"].rpartition(":")[2].upper()
    return ", ".join([f"{name} on {run['task']}", *varied[:3]])
