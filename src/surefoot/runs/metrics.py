"""`metrics.csv`: a run's rows, none of which is lost when someone else saves the file."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from surefoot.agents.averages import Metrics
from surefoot.core.errors import warn
from surefoot.core.files import replacing
from surefoot.runs import sheet
from surefoot.runs.sheet import Sheet, UnreadableError

RESCUED = "metrics.rescued.csv"
"""Holds all the rows for as long as `metrics.csv` cannot be read or written."""

_Stamp = tuple[int, int, int] | None


def read_rows(path: Path) -> Iterator[Metrics]:
    """The rows of a metrics file, in the order of their steps. A missing value is NaN."""
    table = sheet.read(path)
    names = [name for name in table.columns if name not in table.notes]
    for _, cells in sorted(table.rows.items()):
        yield {name: float(cells.get(name) or "nan") for name in names}


class MetricsLog:
    """Appends rows. Opening it drops the rows after `steps`, which the run is about to repeat.

    It keeps a copy of its lines. An editor saves what it read some time ago, and a spreadsheet
    rounds, so when the file changes, the copy wins and only a user's new columns are taken in.

    `saved` is what the run knows of its metrics at `steps`, by which another run's file is told.
    """

    def __init__(self, path: Path, steps: int, saved: Mapping[str, float] | None = None) -> None:
        self._path, self._rescue = path, path.with_name(RESCUED)
        self._stamp: _Stamp = None
        """The file as it was last written or refused."""
        self._refused = False
        table = Sheet(["steps", "seconds", "episode_return"])
        for file in filter(Path.exists, (path, self._rescue)):
            try:
                table.update(sheet.read(file, steps))
            except UnreadableError as error:
                spare = file == path and self._rescue.exists()
                cure = f"remove it: {RESCUED} has all the rows" if spare else "move it away"
                raise UnreadableError(f"{error} Or {cure}. Then resume again.") from error
        for name, value in (saved or {}).items():
            cell = "nan" if name in table.notes else table.rows.get(steps, {}).get(name, "nan")
            if abs(float(cell) - value) > 0.5 + 0.01 * abs(value):  # a spreadsheet may round
                raise UnreadableError(
                    f"{path} is not this run's: its {name} at step {steps:,} is {cell}, and the "
                    f"checkpoint's is {value:.7g}. Put the run's own back, or move it away."
                )
        self._hold(table)
        self._write_whole()

    def append(self, row: Mapping[str, float]) -> None:
        cells = {name: sheet.as_cell(value) for name, value in row.items() if name}
        if widened := cells.keys() - self._layout.columns:
            table = self._own()
            table.update(Sheet(list(cells)))
            self._hold(table)
        self._lines.append(self._layout.line(cells))
        if widened or _stamp(self._path) != self._stamp:
            self._take_in()
        else:
            self._write_last()

    def sync(self) -> None:
        """Put the rows on disk. Done before each checkpoint, so none that it covers is lost."""
        if self._refused or _stamp(self._path) != self._stamp:
            self._take_in()
            return
        try:
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())
        except PermissionError as error:
            self._refuse_locked(error)

    def _own(self) -> Sheet:
        return sheet.parse("".join(self._lines), self._path)

    def _hold(self, table: Sheet) -> None:
        self._lines, self._layout = table.lines(), Sheet(table.columns, notes=table.notes)

    def _take_in(self) -> None:
        """Write the file again, with what a user has added to it."""
        self._stamp, table = _stamp(self._path), self._own()
        try:
            theirs = sheet.read(self._path) if self._stamp else Sheet()
            if foreign := theirs.rows.keys() - table.rows.keys():
                raise UnreadableError(
                    f"{self._path} has a row for step {min(foreign)}, which this run did not "
                    "write. Remove that row."
                )
        except UnreadableError as error:
            self._refuse(str(error))
            return
        metrics = set(table.columns) - table.notes
        if mixed := [name for name in theirs.columns if name in theirs.notes & metrics]:
            self._refuse(f"{self._path} has words for the metric {mixed[0]!r}. Remove them.")
            return
        for cells in theirs.rows.values():
            for name in cells.keys() & metrics:
                del cells[name]
        table.update(theirs)
        self._hold(table)
        self._write_whole()

    def _write_whole(self) -> None:
        try:
            self._stamp = self._replace(self._path)
        except PermissionError as error:
            self._refuse_locked(error)
            return
        self._rescue.unlink(missing_ok=True)
        self._refused = False

    def _write_last(self) -> None:
        line = self._lines[-1].encode()
        if self._refused:
            with open(self._rescue, "ab") as file:
                file.write(line)
            return
        try:
            with open(self._path, "ab", buffering=0) as file:
                file.write(line)
                before, after = self._stamp, _stamp(file.fileno())
        except PermissionError as error:
            self._refuse_locked(error)
            return
        if before and after and (before[0], before[1] + len(line)) == after[:2]:
            self._stamp = after  # else someone else wrote just now, which the next row will see

    def _replace(self, path: Path) -> _Stamp:
        with replacing(path) as new:
            new.write_bytes("".join(self._lines).encode())
            return _stamp(new)

    def _refuse_locked(self, error: PermissionError) -> None:
        self._refuse(f"{self._path} cannot be written: {error.strerror}. Close what has it open.")

    def _refuse(self, why: str) -> None:
        self._replace(self._rescue)
        if not self._refused:
            self._refused = True
            warn(f"{why} It is left as it is, and until then all the rows are in {self._rescue}.")


def _stamp(file: Path | int) -> _Stamp:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
