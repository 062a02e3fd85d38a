"""A run's metrics: a hidden log that holds them, and `metrics.csv`, which is written from it.

People open `metrics.csv` in editors and spreadsheets, which round numbers and save what they read
minutes ago. So only the columns that a user has added are ever taken from it. The log has a line
of JSON for each row.
"""

import contextlib
import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from surefoot.core.errors import CheckpointError, warn, warn_once
from surefoot.core.files import replacing
from surefoot.runs import migrations
from surefoot.runs.folder import METRICS, METRICS_LOG, file_version

Row = dict[str, str]
"""Cells as text, by column."""
Table = list[dict[str, str | None]]
"""The rows of a CSV file. A cell is None where its line ended too soon."""
Added = dict[str, dict[str, str]]
"""A user's columns: their cells, by name and then by steps."""

_FIRST_COLUMNS = ("steps", "seconds", "episode_return")
_NEEDS_APOSTROPHE = re.compile(r"'*[=+\-@\s]|(?s:.*)\s\Z")
"""A spreadsheet takes such a name for a formula, or trims it, unless an apostrophe leads."""
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_UNFINISHED_NUMBER = re.compile(r"-?(na?|in?|[0-9.]+e[-+]?)|-")


def read_metrics(run: Path) -> list[dict[str, float]]:
    """A run's rows in order, with any columns of numbers that a user has added. A gap is NaN."""
    try:
        table = _read_csv(run / METRICS)  # first, so that a run in progress has logged all of it
        rows = _logged_rows(run)
        added = _added_columns(run / METRICS, table, _columns_of(rows), rows)
    except CheckpointError as error:
        rows, added = _logged_rows(run), {}  # which fails too if that file is the only record
        warn(f"{error} Until then, only the run's own log is read.")
    numeric = {name: cells for name, cells in added.items() if all(map(_is_number, cells.values()))}
    columns = _columns_of(rows)
    return [
        {name: float(row.get(name, "nan")) for name in columns}
        | {name: float(cells.get(row["steps"], "nan")) for name, cells in numeric.items()}
        for row in rows
    ]


class MetricsLog:
    """Appends rows. Opening it drops those after `steps`, which the run is about to repeat.

    `episode_return` is the checkpoint's, by which the rows of another run are recognised.
    """

    def __init__(self, run: Path, steps: int, episode_return: float = math.nan) -> None:
        self._log, self._csv = _WatchedFile(run / METRICS_LOG), _WatchedFile(run / METRICS)
        logged = _logged_rows(run, steps)
        rows = [row for row in logged if int(row["steps"]) <= steps]
        if rows and rows[-1]["steps"] == str(steps) and _returns_differ(rows[-1], episode_return):
            raise CheckpointError(
                f"{self._log.path if self._log.path.exists() else self._csv.path} is not this "
                f"run's: its episode_return at step {steps:,} is {rows[-1]['episode_return']}, and "
                f"the checkpoint's is {episode_return:.7g}. Put its own back, or move it away."
            )
        self._lines = [_json_line(row) for row in rows]
        """The log, from which it is written again if someone moves or removes it."""
        self._columns = list(dict.fromkeys([*_FIRST_COLUMNS, *_columns_of(rows)]))
        self._columns_in_csv = _columns_of(logged)
        self._added: Added = {}
        self._is_locked = False
        if not self._log.path.exists():  # until it does, metrics.csv is the only record
            self._log.replace(map(_json_line, logged))
        self._write_csv(steps)
        self._log.replace(self._lines)

    def append(self, metrics: Mapping[str, float]) -> None:
        row = {name: _as_cell(value) for name, value in metrics.items() if name}
        self._lines.append(_json_line(row))
        if not self._log.append(self._lines[-1]):
            self._log.replace(self._lines)
        new_columns = [name for name in row if name not in self._columns]
        self._columns += new_columns
        if self._is_locked:
            return  # trying again takes as long as all the rows, so it waits for `sync`
        if new_columns or not self._csv.append(self._line_for(row)):
            self._write_csv()

    def sync(self) -> None:
        """Put the rows on disk. Done before each checkpoint, so none that it covers is lost."""
        if not self._log.is_as_written():
            self._log.replace(self._lines)
        with open(self._log.path, "ab") as file:
            os.fsync(file.fileno())
        if self._is_locked or not self._csv.is_as_written():
            self._write_csv()

    def _write_csv(self, saved: float = math.inf) -> None:
        """Write the whole file again, with what a user has added to it."""
        rows = _parse_log(self._lines)
        try:
            self._take_in_added(rows, saved)
            header = _csv_line(map(_guarded, [*self._columns, *self._added]))
            self._csv.replace([header, *map(self._line_for, rows)])
            self._columns_in_csv, self._is_locked = self._columns.copy(), False
        except PermissionError as error:  # as on Windows, while a spreadsheet has it open
            self._is_locked = True
            warn_once(
                self,
                f"{self._csv.path} cannot be written: {error.strerror}. Close what has it open. "
                "No row is lost: the next save, or `surefoot resume`, brings it up to date.",
            )

    def _take_in_added(self, rows: list[Row], saved: float) -> None:
        """If that cannot be done without loss, the user's file is kept under another name."""
        path = self._csv.path
        try:
            if table := _read_csv(path, saved):
                self._added = _added_columns(path, table, self._columns_in_csv, rows, saved)
            if clashes := [name for name in self._columns if self._added.get(name)]:
                raise CheckpointError(
                    f"{path} has a column {clashes[0]!r} of yours, and the run logs a metric of "
                    "that name. Rename yours."
                )
        except CheckpointError as error:
            names = (path.with_stem(f"{path.stem}.edited-{n}") for n in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            with contextlib.suppress(FileNotFoundError):
                path.rename(aside)
                warn(f"{error} It is kept as {aside}, and written afresh with all the run's rows.")
        self._added = {k: cells for k, cells in self._added.items() if k not in self._columns}

    def _line_for(self, row: Row) -> str:
        added = (cells.get(row["steps"], "") for cells in self._added.values())
        return _csv_line([*(row.get(name, "nan") for name in self._columns), *added])


class _WatchedFile:
    """A text file that is appended to only while nobody else has changed it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int, int] | None = None

    def is_as_written(self) -> bool:
        return self._version is not None and self._version == file_version(self.path)

    def append(self, line: str) -> bool:
        """False if the file must be replaced instead."""
        if not self.is_as_written():
            return False
        try:
            with open(self.path, "ab") as file:
                file.write(line.encode())
                file.flush()
                self._version = file_version(file.fileno())
        except PermissionError:
            return False
        return True

    def replace(self, lines: Iterable[str]) -> None:
        with replacing(self.path) as new:
            new.write_bytes("".join(lines).encode())
            version = file_version(new)
        self._version = version


# The log.


def _logged_rows(run: Path, saved: int | None = None) -> list[Row]:
    log = run / METRICS_LOG
    if not log.exists():
        return migrations.metric_rows(run / METRICS, lambda path: _read_csv(path, saved))
    return _parse_log(log.read_text("utf-8", errors="replace").splitlines())


def _parse_log(lines: Iterable[str]) -> list[Row]:
    """A line that a kill or a full disk has cut short is left out."""
    rows = []
    for line in lines:
        with contextlib.suppress(json.JSONDecodeError):
            rows.append(json.loads(line))
    return rows


def _json_line(row: Row) -> str:
    return json.dumps(row, separators=(",", ":")) + "\n"


def _as_cell(value: float) -> str:
    number = float(value)
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e16 else f"{number:.7g}"


def _columns_of(rows: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


# The CSV file.


def _added_columns(
    path: Path, table: Table, ours: list[str], logged: list[Row], saved: float = math.inf
) -> Added:
    """The columns that are not `ours`. Up to step `saved`, the table's rows must be `logged`."""
    by_steps = {row["steps"]: row for row in logged}
    added: Added = {name: {} for name in _columns_of(table[:1]) if name not in ours}
    for row in table:
        steps = str(row["steps"])
        own = by_steps.get(steps)
        if int(steps) <= saved and (
            own is None or _returns_differ(row, float(own.get("episode_return", "nan")))
        ):
            raise CheckpointError(
                f"{path} has a row for step {steps} that this run did not write. Remove that row."
            )
        for name, cells in added.items():
            if (cell := row[name]) and cell != "nan":
                cells[steps] = cell
    return added


def _returns_differ(row: Mapping[str, str | None], expected: float) -> bool:
    """By more than a spreadsheet would round them."""
    cell = row.get("episode_return") or "nan"
    return _is_number(cell) and abs(float(cell) - expected) > 0.5 + 0.01 * abs(expected)


def _read_csv(path: Path, saved: float | None = None) -> Table:
    """The rows in order of steps. Those up to step `saved` are known to have been written whole."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        table = _parse_csv(text)
        if table and not text.endswith(("\n", "\r")) and _is_cut_short(table[-1], saved):
            table.pop()
        return _in_order(table)
    except FileNotFoundError:
        return []
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except csv.Error as error:
        raise CheckpointError(f"{path} cannot be read: {str(error).rstrip('.')}.") from error


def _parse_csv(text: str) -> Table:
    """With the delimiter under which the first line has a column `steps`."""
    if not text.strip():
        return []
    for delimiter in ",;\t":
        reader = csv.DictReader(io.StringIO(text.lstrip("\r\n"), newline=""), delimiter=delimiter)
        names = [_unguarded(name) for name in reader.fieldnames or ()]
        if "steps" in names:
            break
    else:
        raise csv.Error(
            "its first line must name the columns, with 'steps' among them. Remove any lines above"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise csv.Error(f"it names {twice[0]!r} twice. Rename one")
    unnamed = [f"\0{place}" for place, name in enumerate(names) if not name]
    reader.fieldnames = [name or f"\0{place}" for place, name in enumerate(names)]
    # A comma is sure to be a decimal one only in a file that has no decimal point.
    has_decimal_commas = delimiter != "," and not re.search(r"\d\.\d", text.partition("\n")[2])
    table = []
    for row in reader:
        strays = [*row.pop(None, ()), *(row.pop(name) or "" for name in unnamed)]
        if "".join(strays).strip():
            raise csv.Error(f"line {reader.line_num} has a value in a column with no name. Name it")
        row = {name: cell and cell.strip() for name, cell in row.items()}
        for name, cell in row.items() if has_decimal_commas else ():
            if cell and _DECIMAL_COMMA.fullmatch(cell):
                row[name] = cell.replace(",", ".")
        if any(row.values()):
            table.append(row)
    return table


def _is_cut_short(row: Mapping[str, str | None], saved: float | None) -> bool:
    """Whether a kill can have left this as the last line."""
    cells, steps = [cell for cell in row.values() if cell is not None], row["steps"] or ""
    if len(cells) == len(row) and not _UNFINISHED_NUMBER.fullmatch(cells[-1]):
        return False
    return len(cells) == 1 or saved is None or (steps.isdecimal() and int(steps) > saved)


def _in_order(table: Table) -> Table:
    by_steps: dict[int, dict[str, str | None]] = {}
    for row in table:
        if not (whole := re.fullmatch(r"([0-9]+)(\.0+)?", row["steps"] or "")):
            raise csv.Error(f"a row has {row['steps']!r} for steps. Write them as plain digits")
        steps = int(whole[1])
        row["steps"] = str(steps)
        if by_steps.setdefault(steps, row) != row:
            raise csv.Error(f"it has two different rows for step {steps}. Remove one")
    return [by_steps[steps] for steps in sorted(by_steps)]


def _csv_line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # which quotes both kinds of line end only if it writes both
    return text.getvalue().removesuffix("\r\n") + "\n"


def _guarded(name: str) -> str:
    return f"'{name}" if _NEEDS_APOSTROPHE.match(name) else name


def _unguarded(cell: str) -> str:
    name = cell.lstrip()
    return name[1:] if name.startswith("'") and _NEEDS_APOSTROPHE.match(name) else name.strip()


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


read_rows = lambda path: iter(read_metrics(path.parent))  # noqa: E731  # MOVED
