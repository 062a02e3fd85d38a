"""A run's scores as read from its folder, and the statistics of several."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from rich.cells import cell_len

from surefoot.core.settings import whole_number
from surefoot.runs import folder
from surefoot.runs.metrics import read_rows
from surefoot.runs.progress import printable
from surefoot.runs.scoring import SCORE


class Run:
    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, folder.read_settings(path)
        self.task: str = self.settings["task"]
        rows = list(read_rows(path / folder.METRICS)) if (path / folder.METRICS).exists() else []
        self.columns = {
            name: np.array([row[name] for row in rows]) for row in rows[:1] for name in row
        }
        self.steps = int(rows[-1]["steps"]) if rows else 0
        self.planned = whole_number("steps", self.settings.setdefault("steps", self.steps), 0)

    def curve(self, metric: str) -> np.ndarray:
        """`[2, points]`: the steps and values of the rows that have a value."""
        if metric not in self.columns:
            return np.zeros((2, 0))
        curve = np.array([self.columns["steps"], self.columns[metric]])
        return curve[:, ~np.isnan(curve[1])]

    def last(self, metric: str) -> float:
        values = self.curve(metric)[1]
        return float(values[-1]) if len(values) else math.nan

    def has_diverged(self) -> bool:
        """Its last evaluation is not finite, or in its last two rows a loss was not, and updates
        were left out. Such a run may still score, with the weights that it is stuck at."""
        losses = [values[-2:] for name, values in self.columns.items() if name.endswith("loss")]
        skips = np.diff(self.columns.get("skipped_updates", [0]), prepend=0)[-2:]
        stuck = (skips > 0).sum() == 2 and any(not np.isfinite(x).any() for x in losses)
        return bool(stuck or not math.isfinite(self.columns.get(SCORE, [0])[-1]))

    def differences(self, other: "Run") -> list[str]:
        """The settings, beside the seeds, by which they are not one experiment."""
        ours, theirs = self.settings, other.settings
        # A setting that one lacks is a later release's. Only `init` means something by its absence.
        keys = (ours.keys() & theirs.keys() | {"init"}).difference(
            folder.INCIDENTAL, folder.watching(ours)
        )
        return [key for key in ours | theirs if key in keys and ours.get(key) != theirs.get(key)]


def iqm(scores: ArrayLike) -> np.ndarray:
    """The interquartile mean along the last axis, which leaves out a quarter at each end."""
    from scipy import stats

    return stats.trim_mean(scores, 0.25, axis=-1)


def interval(strata: Sequence[np.ndarray], resamples: int = 10_000) -> np.ndarray | None:
    """`[2, ...]`: the 95% interval of the IQM of strata `[..., runs]`, each resampled apart."""
    from scipy import stats

    if min(stratum.shape[-1] for stratum in strata) < 2:
        return None
    result = stats.bootstrap(
        strata,
        lambda *samples, axis: iqm(np.concatenate(samples, axis)),
        n_resamples=resamples,
        axis=-1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return np.array(result.confidence_interval)


def table(rows: Sequence[Sequence[str]], words: int = 1) -> str:
    """Columns of plain text: the first `words` to the left, and the numbers to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        left = map(str.__add__, row[:words], gaps)
        lines.append("  ".join([*left, *map(str.__add__, gaps[words:], row[words:])]))
    return "\n".join(lines)
