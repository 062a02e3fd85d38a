"""Learning curves."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import replacing
from surefoot.runs import folder
from surefoot.runs.metrics import read_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]

_AXES = {"steps": "Environment steps", "seconds": "Training time (s)"}
_INCIDENTAL = ("seed", "env_seed", "steps", "device", "workers", "timeout")


def plot(
    runs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    metric: str = "episode_return",
    x: str = "steps",
) -> Figure:
    """Chart a metric of one or more run folders against `"steps"` or `"seconds"`.

    Runs that differ only in their seeds become one line, their median, in a band from the lowest
    to the highest. The figure is saved to `out`, if that is given, and returned.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    if x not in _AXES:
        raise ConfigError(f"x must be 'steps' or 'seconds', not {x!r}.")
    groups: list[tuple[dict[str, Any], list[np.ndarray]]] = []
    for path in map(Path, [runs] if isinstance(runs, (str, os.PathLike)) else runs):
        run = {k: v for k, v in folder.read_settings(path).items() if k not in _INCIDENTAL}
        if all(run != known for known, _ in groups):
            groups.append((run, []))
        next(curves for known, curves in groups if known == run).append(_curve(path, x, metric))
    if not groups:
        raise ConfigError("There is nothing to plot. Name at least one run folder.")

    figure = Figure(figsize=(7, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for run, curves in groups:
        label = _label(run, [known for known, _ in groups])
        curves = [curve for curve in curves if curve.size]
        if len(curves) > 1:
            start, end = max(c[0, 0] for c in curves), min(c[0, -1] for c in curves)
            grid = np.linspace(start, end, 400 if start <= end else 0)
            values = np.array([np.interp(grid, *curve) for curve in curves])
            (line,) = axes.plot(grid, np.median(values, 0), label=f"{label} ({len(curves)} seeds)")
            band = values.min(0), values.max(0)
            axes.fill_between(grid, *band, color=line.get_color(), alpha=0.2, linewidth=0)
        else:
            points = curves[0] if curves else np.zeros((2, 0))
            axes.plot(*points, label=label, marker="." if points.shape[1] < 20 else "")
    if not any(curve.size for _, curves in groups for curve in curves):
        axes.text(0.5, 0.5, "No values yet", ha="center", transform=axes.transAxes)
    axes.set(xlabel=_AXES[x], ylabel=metric.replace("_", " ").capitalize(), xlim=(0, None))
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    if out is not None:
        kind = Path(out).suffix.lstrip(".").lower()
        if kind not in figure.canvas.get_supported_filetypes():
            raise ConfigError(f"{out} is not a picture's name. End it in .png, .svg or .pdf.")
        with replacing(Path(out)) as temporary:
            figure.savefig(temporary, format=kind)
    return figure


def _curve(path: Path, x: str, metric: str) -> np.ndarray:
    """`[2, points]`, without the rows that have no value."""
    points = []
    for row in read_rows(path / folder.METRICS):
        if metric not in row:
            raise ConfigError(f"{path} has no metric {metric!r}. {suggest(metric, row)}")
        points.append((row[x], row[metric]))
    curve = np.array(points).reshape(-1, 2).T
    return curve[:, np.isfinite(curve[1])]


def _label(run: dict[str, Any], runs: list[dict[str, Any]]) -> str:
    """The algorithm and task, and the settings that tell the run from others of those."""
    kin = [r for r in runs if (r["algorithm"], r["task"]) == (run["algorithm"], run["task"])]
    varied = [
        f"{key}={value}" for key, value in run.items() if any(r.get(key) != value for r in kin)
    ]
    name = run["algorithm"].rpartition(":")[2].upper()
    return ", ".join([f"{name} on {run['task']}", *varied[:3]])
