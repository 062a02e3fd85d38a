"""The text of `metrics.csv`, as Surefoot writes it and as editors and spreadsheets save it."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from surefoot.core.errors import CheckpointError

_NEEDS_GUARD = re.compile(r"'*[=+\-@\s]|(?s:.*)\s\Z")
"""A spreadsheet takes such a name for a formula, or trims it, unless an apostrophe leads."""
_LOOKS_NUMERIC = re.compile(r"[-+\u2212(]?[\d.,' \u00a0\u202f]*\d([eE][-+]?\d+)?\s*[%)]?")


class UnreadableError(CheckpointError):
    """A metrics file is damaged, or could be read in more than one way."""


@dataclass
class Sheet:
    """Cells as text, by steps and column."""

    columns: list[str] = field(default_factory=lambda: ["steps"])
    rows: dict[int, dict[str, str]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    """The columns of words that a user has added."""

    def update(self, other: "Sheet") -> None:
        """Take in the columns and cells of `other`, which win wherever they hold something."""
        self.columns += [name for name in other.columns if name not in self.columns]
        self.notes |= other.notes
        for steps, cells in other.rows.items():
            filled = {name: cell for name, cell in cells.items() if cell not in ("", "nan")}
            self.rows.setdefault(steps, {}).update(filled)

    def header(self) -> str:
        return _line(f"'{name}" if _NEEDS_GUARD.match(name) else name for name in self.columns)

    def line(self, cells: dict[str, str]) -> str:
        return _line(cells.get(k) or ("" if k in self.notes else "nan") for k in self.columns)

    def lines(self) -> list[str]:
        return [self.header(), *(self.line(self.rows[steps]) for steps in sorted(self.rows))]


def as_cell(value: float) -> str:
    number = float(value)
    return f"{number:.0f}" if number.is_integer() and abs(number) < 1e16 else f"{number:.7g}"


def read(path: Path, last: int | None = None) -> Sheet:
    """The rows of a file, up to the step `last`."""
    try:
        return parse(path.read_bytes().decode("utf-8-sig"), path, last)
    except OSError as error:
        raise UnreadableError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UnreadableError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error


def parse(text: str, path: Path, last: int | None = None) -> Sheet:
    """A last line that a kill has cut short is left out. `path` names the text in errors."""
    delimiter, lines = _split(text, path)
    if not lines:
        return Sheet()
    header, *body = lines
    if body and not text.endswith(("\n", "\r")) and _cut_short(body[-1], header, last):
        body.pop()
    # With semicolons, a decimal comma is sure only where there is no point to stand for one.
    commas = delimiter != "," and not any(re.search(r"\d\.\d", x) for y in body for x in y.cells)
    parser = _Parser(path, header, commas)
    for line in body:
        parser.add(line, last)
    return parser.finish()


class _Line(NamedTuple):
    number: int
    cells: list[str]


class _Parser:
    def __init__(self, path: Path, header: _Line, decimal_commas: bool) -> None:
        self._path, self._decimal_commas = path, decimal_commas
        self._names = names = [
            name[1:] if name[:1] == "'" and _NEEDS_GUARD.match(name) else name
            for name in header.cells
        ]
        if twice := [name for name in names if name and names.count(name) > 1]:
            self._refuse(header, f"names {twice[0]!r} twice. Rename one")
        self._sheet = Sheet(["steps", *(name for name in names if name not in ("", "steps"))])
        self._doubts: dict[str, tuple[_Line, str]] = {}
        """By column, what is wrong if that turns out to hold numbers and not a user's notes."""

    def add(self, line: _Line, last: int | None) -> None:
        cells = dict(zip(self._names, line.cells, strict=False))
        if not re.fullmatch(r"[0-9]+(\.0+)?", typed := cells.get("steps", "")):
            self._refuse(line, f"has {typed!r} for steps. Write them as plain digits")
        steps = int(float(typed))
        if last is not None and steps > last:
            return
        whole = len(line.cells) == len(self._names) == len(self._sheet.columns)
        if not (whole and _all_numbers(line.cells)):
            cells = self._examine(line)
        if self._sheet.rows.setdefault(steps, cells) != cells:
            self._refuse(line, f"is a second, different row for step {steps}. Remove one")

    def finish(self) -> Sheet:
        for name, (line, why) in self._doubts.items():
            values = (_number(cells.get(name, "")) for cells in self._sheet.rows.values())
            if any(value is not None and not math.isnan(value) for value in values):
                self._refuse(line, why)
        return self._sheet

    def _examine(self, line: _Line) -> dict[str, str]:
        cells = {}
        for name, cell in itertools.zip_longest(self._names, line.cells):
            plain = cell.replace(",", ".") if cell and self._decimal_commas else cell
            if not name:
                if cell:
                    self._refuse(line, "has a value in a column with no name. Remove the value")
            elif cell is None:
                why = f"ends before {name!r}, so its values may have moved. Fill it in"
                self._doubts.setdefault(name, (line, why))
            elif not cell or _number(plain) is not None:
                cells[name] = plain
            elif _LOOKS_NUMERIC.fullmatch(cell):
                self._refuse(line, f"has {cell!r} for {name!r}. Write numbers plainly, like 1234.5")
            else:
                cells[name] = cell
                self._sheet.notes.add(name)
                why = f"has {cell!r} among the numbers of {name!r}. Remove it"
                self._doubts.setdefault(name, (line, why))
        return cells

    def _refuse(self, line: _Line, why: str) -> NoReturn:
        raise UnreadableError(f"{self._path} cannot be read: line {line.number} {why}.")


def _split(text: str, path: Path) -> tuple[str, list[_Line]]:
    """The delimiter that the header shows, and the lines that hold anything."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        lines = (_Line(reader.line_num, row) for row in reader if any(map(str.strip, row)))
        try:
            if (header := next(lines, None)) is None:
                return delimiter, []
            if "steps" in map(str.strip, header.cells):
                names = [x.lstrip() if x.lstrip()[:1] == "'" else x.strip() for x in header.cells]
                body = [_Line(number, list(map(str.strip, row))) for number, row in lines]
                return delimiter, [_Line(header.number, names), *body]
        except csv.Error as error:
            where = f"{path} cannot be read: line {reader.line_num}"
            raise UnreadableError(f"{where} is not CSV ({error}). Mend it.") from error
    raise UnreadableError(
        f"{path} cannot be read: its first line must name the columns, with 'steps' among them. "
        "Remove any lines above that one."
    )


def _cut_short(line: _Line, header: _Line, last: int | None) -> bool:
    """Whether a kill can have left this. It cuts no row that a checkpoint at `last` covers."""
    cells, steps = line.cells, _number(line.cells[0])
    mid_number = re.fullmatch(r"-?(na?|in?|[0-9.]+e[-+]?)|-", cells[-1])
    if len(cells) >= len(header.cells) and not mid_number:
        return False
    return len(cells) == 1 or last is None or (steps is not None and steps > last)


def _all_numbers(cells: list[str]) -> bool:
    try:
        return bool(list(map(float, cells)))
    except ValueError:
        return False


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # which quotes both kinds of line end only if it writes both
    return text.getvalue().removesuffix("\r\n") + "\n"
