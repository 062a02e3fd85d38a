"""A run's metrics: a hidden log that holds them, and `metrics.csv`, which is written from it.

People open `metrics.csv` in editors and spreadsheets, which round numbers and save what they read
minutes ago. So all that is ever taken from it is the text of the columns that a user has added.
The log has a line of JSON for each row.
"""

import contextlib
import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.checkpoints.file import LATEST, read_env
from surefoot.core.errors import CheckpointError, warn, warn_once
from surefoot.core.files import replacing
from surefoot.core.references import named
from surefoot.core.settings import whole_number
from surefoot.envs import description
from surefoot.runs import folder, migrations
from surefoot.runs.config import RunConfig
from surefoot.runs.folder import METRICS, METRICS_LOG, file_version

Row = dict[str, str]
"""Cells as text, by column."""

_FIRST_COLUMNS = ("steps", "seconds", "episode_return")
_NEEDS_APOSTROPHE = re.compile(r"'*[=+\-@\s]|(?s:.*)\s\Z")
"""A spreadsheet takes such a name for a formula, or trims it, unless an apostrophe leads."""


class MetricsLog:
    """Appends rows. Opening it drops those after `steps`, which the run is about to repeat."""

    def __init__(self, run: Path, steps: int) -> None:
        self._log, self._csv = run / METRICS_LOG, run / METRICS
        logged = _logged_rows(run)
        rows = [row for row in logged if int(row["steps"]) <= steps]
        self._lines = [_json_line(row) for row in rows]
        """The log, from which it is written again if someone moves the folder."""
        self._columns = list(dict.fromkeys([*_FIRST_COLUMNS, *_columns_of(rows)]))
        self._columns_in_csv = [*_FIRST_COLUMNS, *_columns_of(logged)]
        self._added: dict[str, Row] = {}
        """A user's cells, by column and then by steps."""
        self._csv_version: object = None
        self._is_locked = False
        _replace(self._log, self._lines)
        self._write_csv({row["steps"] for row in logged})

    def append(self, metrics: Mapping[str, float]) -> None:
        row = {name: _as_cell(value) for name, value in metrics.items() if name}
        self._restore_log()
        self._lines.append(_json_line(row))
        _append(self._log, self._lines[-1])
        new_columns = [name for name in row if name not in self._columns]
        self._columns += new_columns
        if self._is_locked:
            return  # trying again takes as long as all the rows, so it waits for `sync`
        if not new_columns and file_version(self._csv) == self._csv_version:
            with contextlib.suppress(PermissionError):  # which `_write_csv` reports
                _append(self._csv, self._line_for(row))
                self._csv_version = file_version(self._csv)
                return
        self._write_csv()

    def sync(self) -> None:
        """Put the rows on disk. Done before each checkpoint, so none that it covers is lost."""
        self._restore_log()
        with open(self._log, "ab") as file:
            os.fsync(file.fileno())
        if self._is_locked or file_version(self._csv) != self._csv_version:
            self._write_csv()

    def _restore_log(self) -> None:
        if not self._log.exists():
            _replace(self._log, self._lines)

    def _write_csv(self, steps_to_repeat: Iterable[str] = ()) -> None:
        """Write the whole file again, with what a user has added to it."""
        rows = _parse_log(self._lines)
        try:
            self._take_in_added({*steps_to_repeat, *(row["steps"] for row in rows)})
            header = _csv_line(map(_guarded, [*self._columns, *self._added]))
            _replace(self._csv, [header, *map(self._line_for, rows)])
        except PermissionError as error:  # as on Windows, while a spreadsheet has it open
            self._is_locked = True
            warn_once(
                self,
                f"{self._csv} cannot be written: {error.strerror}. Close what has it open. No row "
                "is lost: the next save, or `surefoot resume`, brings it up to date.",
            )
        else:
            self._csv_version, self._is_locked = file_version(self._csv), False
            self._columns_in_csv = self._columns.copy()

    def _take_in_added(self, logged_steps: set[str]) -> None:
        """If that cannot be done without loss, the user's file is kept under another name."""
        try:
            table = _read_csv(self._csv)
            theirs = [name for name in _columns_of(table[:1]) if name not in self._columns_in_csv]
            added = {
                name: {row["steps"]: row[name] for row in table if row[name]} for name in theirs
            }
            for name, cells in added.items():
                if cells and name in self._columns:
                    raise csv.Error(f"the run logs a metric of the same name as your {name!r}")
                if unknown := cells.keys() - logged_steps:
                    raise csv.Error(f"this run has no row for step {min(unknown)!r}")
            self._added = added if table else self._added
        except csv.Error as error:
            names = (self._csv.with_stem(f"metrics.edited-{n}") for n in itertools.count(1))
            aside = self._csv.rename(next(name for name in names if not name.exists()))
            warn(
                f"Your changes to {self._csv} cannot be taken in: {error}. That file is kept as "
                f"{aside.name}, and a new one has all the run's rows."
            )
        self._added = {k: cells for k, cells in self._added.items() if k not in self._columns}

    def _line_for(self, row: Row) -> str:
        added = (cells.get(row["steps"], "") for cells in self._added.values())
        return _csv_line([*(row.get(name, "nan") for name in self._columns), *added])


def _logged_rows(run: Path) -> list[Row]:
    log = run / METRICS_LOG
    if not log.exists():
        return migrations.metric_rows(run / METRICS, _read_csv)
    return _parse_log(log.read_text("utf-8", errors="replace").splitlines())


def _parse_log(lines: Iterable[str]) -> list[Row]:
    """A line that a kill or a full disk has cut short is left out."""
    rows = []
    for line in lines:
        with contextlib.suppress(json.JSONDecodeError):
            rows.append(json.loads(line))
    return rows


def _read_csv(path: Path) -> list[Row]:
    """The rows that hold anything, or a `csv.Error`. A cell is None if its line ended before it."""
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    except UnicodeDecodeError as error:
        raise csv.Error("it is not UTF-8 text") from error
    if not text.strip():
        return []
    for delimiter in ",;\t":
        reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)
        reader.fieldnames = names = [_unguarded(name) for name in reader.fieldnames or ()]
        if "steps" in names:
            break
    else:
        raise csv.Error("its first line has no column 'steps'")
    while not names[-1]:  # a spreadsheet may save empty columns on the right
        names.pop()
    table = list(reader)
    beyond_the_names = [cell for row in table for cell in row.pop(None, ())]
    if "" in names or len(set(names)) < len(names) or any(beyond_the_names):
        raise csv.Error("a column has no name, or shares one")
    return [row for row in table if any(cell and cell.strip() for cell in row.values())]


def _columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _as_cell(value: float) -> str:
    number = float(value)
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e16 else f"{number:.7g}"


def _guarded(name: str) -> str:
    return f"'{name}" if _NEEDS_APOSTROPHE.match(name) else name


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NEEDS_APOSTROPHE.match(cell) else cell.strip()


def _json_line(row: Row) -> str:
    return json.dumps(row, separators=(",", ":")) + "\n"


def _csv_line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # which quotes both kinds of line end only if it writes both
    return text.getvalue().removesuffix("\r\n") + "\n"


def _append(path: Path, line: str) -> None:
    with open(path, "ab") as file:
        file.write(line.encode())


def _replace(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as new:
        new.write_bytes("".join(lines).encode())


# Reading runs back.


def read_metrics(run: Path) -> list[dict[str, float]]:
    """A run's rows in order. Each has every column, with NaN where it has no value."""
    rows = _logged_rows(run)
    columns = _columns_of(rows)
    return [{name: float(row.get(name, "nan")) for name in columns} for row in rows]


class Run:
    """A run's settings and metrics, for plots, comparisons and tuning."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, folder.read_settings(path)
        self.task: str = named(self.settings["task"])
        self.world = read_env(path / LATEST)
        rows = read_metrics(path)
        names = rows[0] if rows else ()
        self.columns = {name: np.array([row[name] for row in rows]) for name in names}
        self.steps = int(rows[-1]["steps"]) if rows else 0
        self.planned_steps = whole_number("steps", self.settings.get("steps", self.steps), 0)

    def curve(self, metric: str, x: str = "steps") -> np.ndarray:
        """`[2, points]`: `x` and the metric, where that is finite or a diverged return's -inf."""
        if x not in self.columns or metric not in self.columns:
            return np.zeros((2, 0))
        curve = np.array([self.columns[x], self.columns[metric]])
        return curve[:, (curve < np.inf).all(0)]

    def last(self, metric: str) -> float:
        """The metric's latest value, which may be infinite, or NaN if it never had one."""
        values = reversed(self.columns.get(metric, np.zeros(0)))
        return next((float(value) for value in values if not math.isnan(value)), math.nan)

    def differences(self, other: Self) -> list[str]:
        """What makes the two runs different experiments, and not just seeds of one."""
        ours, theirs = ({"init": "none"} | run.settings for run in (self, other))
        found = []
        if self.world and other.world:  # then files are known by their content, not their paths
            found = description.differences(self.world, other.world)
            for settings in (ours, theirs):
                settings["task"] = named(settings["task"]).rpartition(":")[2]
                settings["algorithm"] = os.path.basename(settings["algorithm"])
                settings["env_kwargs"] = description.without_folders(settings.get("env_kwargs"))
        return folder.differences(theirs, ours, ignored=RunConfig.names("seed")) + found

    def world_differences(self, other: Self) -> list[str]:
        """Those of `differences` that change what a policy scores."""
        others = {"init", *self.settings} - {"task", "env_kwargs", "max_episode_steps", "randomize"}
        return [found for found in self.differences(other) if found not in others]


def read_runs(path: Path) -> list[Run]:
    """The runs at any depth within a folder, or the run that it holds itself."""
    found = folder.runs_in(path)
    for log in path.glob(f"*/{METRICS_LOG}"):
        if not folder.is_run(log.parent):
            raise CheckpointError(f"{log.parent} has lost its settings. Mend or remove that run.")
    return list(map(Run, found))


def group_runs(
    runs: Iterable[Run], differ: Callable[[Run, Run], object] = Run.differences
) -> list[list[Run]]:
    """Gather the runs that do not `differ`, which by default are the seeds of one experiment."""
    groups: list[list[Run]] = []
    for run in runs:
        if alike := [group for group in groups if not any(differ(run, x) for x in group)]:
            alike[0].append(run)
        else:
            groups.append([run])
    return groups


def metric_names(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.columns))


def find_metric(name: str, known: list[str]) -> str | None:
    """The column that a user means, who may name a task's entry without its `info/`."""
    return next((column for column in (name, f"info/{name}") if column in known), None)


def align(curves: list[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate curves where all of them have values. Returns `[points]` and `[points, curves]`.

    The points are the curves' own, unless there are more than `most` of those.
    """
    start, end = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    grid = np.unique([x for curve in curves for x in curve[0] if start <= x <= end])
    if len(grid) > most:
        grid = np.linspace(start, end, most)
    values = np.stack([np.interp(grid, *curve) for curve in curves], axis=-1)
    return grid, np.where(np.isnan(values), -np.inf, values)  # beside a diverged return
