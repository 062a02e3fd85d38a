"""The text of `metrics.csv`, as Surefoot writes it and as editors and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from surefoot.core.errors import CheckpointError

_NEEDS_GUARD = re.compile(r"'*[=+\-@\s]")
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

    def refuse(number: int, why: str) -> NoReturn:
        raise UnreadableError(f"{path} cannot be read: line {number} {why}.")

    (first, header), *body = lines
    names = [name[1:] if name[:1] == "'" and _NEEDS_GUARD.match(name) else name for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        refuse(first, f"names {twice[0]!r} twice. Rename one")
    if body and not text.endswith(("\n", "\r")) and _cut_short(body[-1][1], names, last):
        body.pop()
    # With semicolons, a decimal comma is sure only where there is no point to stand for one.
    commas = delimiter != "," and not any(re.search(r"\d\.\d", x) for _, r in body for x in r)
    sheet = Sheet(["steps", *(name for name in names if name not in ("", "steps"))])
    words: dict[str, tuple[int, str]] = {}
    short: dict[str, int] = {}
    numeric = set()
    for number, row in body:
        if any(
            cell for name, cell in zip([*names, *[""] * len(row)], row, strict=False) if not name
        ):
            refuse(number, "has a value in a column with no name. Name it, or remove the value")
        cells = dict(zip(names, row, strict=False))
        steps = _number(cells.get("steps", ""))
        if (
            steps is None
            or not steps.is_integer()
            or not re.fullmatch(r"\d+(\.0+)?", cells["steps"])
        ):
            refuse(number, f"has {cells.get('steps', '')!r} for steps. Write them as plain digits")
        if last is not None and steps > last:
            continue
        short |= dict.fromkeys(names[len(row) :], number)
        for name, cell in cells.items():
            plain = cell.replace(",", ".") if commas else cell
            if (value := _number(plain)) is not None:
                cells[name] = "nan" if math.isnan(value) else plain
                numeric |= set() if math.isnan(value) else {name}
            elif _LOOKS_NUMERIC.fullmatch(cell):
                refuse(number, f"has {cell!r} for {name!r}. Write numbers plainly, like 1234.5")
            elif cell:
                words.setdefault(name, (number, cell))
        if sheet.rows.setdefault(int(steps), cells) != cells:
            refuse(number, f"is a second, different row for step {steps:.0f}. Remove one")
    for name, (number, cell) in words.items():
        if name in numeric:
            refuse(number, f"has {cell!r} among the numbers of {name!r}. Remove it")
    for name, number in short.items():
        if name in numeric:
            refuse(number, f"ends before {name!r}, so its values may have moved. Fill it in")
    sheet.notes = set(words)
    return sheet


def _split(text: str, path: Path) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter that the header shows, and the lines that hold anything, with their numbers."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        lines = ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
        try:
            number, header = next(lines, (0, []))
            if not header:
                return delimiter, []
            if "steps" in map(str.strip, header):
                header = ["steps" if x.strip() == "steps" else x.lstrip() for x in header]
                body = [(number, [cell.strip() for cell in row]) for number, row in lines]
                return delimiter, [(number, header), *body]
        except csv.Error as error:
            raise UnreadableError(
                f"{path} cannot be read: line {reader.line_num}: {error}."
            ) from error
    raise UnreadableError(
        f"{path} cannot be read: its first line must name the columns, with 'steps' among them. "
        "Remove any lines above that one."
    )


def _cut_short(row: list[str], names: list[str], last: int | None) -> bool:
    """Whether a kill can have left this. It cuts no row that a checkpoint at `last` covers."""
    if len(row) >= len(names) and row[len(names) - 1] not in ("n", "na", "-", "i", "in"):
        return False
    steps = _number(row[0])
    return len(row) == 1 or last is None or (steps is not None and steps > last)


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # which quotes both kinds of line end only if it writes both
    return text.getvalue().removesuffix("\r\n") + "\n"
