"""Arrays in memory, for what a loop changes or looks up by its counter.

An element that is the same in every row stays out of memory, so constants fold through these too.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from surefoot.lanes.functions import elementwise, minimum
from surefoot.lanes.program import Cell, Kind, Program, Scalar, Value, is_zero, kind_of


def zeros(*shape: int) -> np.ndarray:
    """An array that can take `Value`s."""
    return np.full(shape, 0.0, object)


class Variable:
    """A scalar or an array that changes, or `size` of them."""

    def __init__(self, program: Program, first: Any, size: int = 1) -> None:
        self._program = program
        self._cells = elementwise(lambda x: Cell(kind_of(x), size))(first)
        for index in range(size):
            self.set(first, index)

    def get(self, index: Scalar = 0) -> Any:
        return elementwise(lambda cell: self._program.load(cell, index))(self._cells)

    def set(self, value: Any, index: Scalar = 0) -> None:
        elementwise(lambda cell, x: self._program.store(cell, x, index))(self._cells, value)

    def add(self, value: Any, index: Scalar = 0) -> None:
        """For a mask, that means "or"."""

        def add(cell: Cell, x: Scalar) -> None:
            if not is_zero(x):
                old = self._program.load(cell, index)
                self._program.store(cell, old | x if cell.kind is bool else old + x, index)

        elementwise(add)(self._cells, value)


class Table:
    """Rows of one shape, to be read by an index that is the same in every lane."""

    def __init__(self, program: Program, rows: Sequence[Any] | np.ndarray) -> None:
        self._program, array = program, np.array(rows, object)
        self._shape = array.shape[1:]
        self._columns = [self._column(list(x)) for x in array.reshape(len(array), -1).T]

    def __getitem__(self, index: Scalar) -> Any:
        def read(column: Any) -> Scalar:
            if isinstance(column, np.ndarray):
                return self._program.look_up(column, index, uniform=True)
            return self._program.load(column, index) if isinstance(column, Cell) else column

        return np.array([*map(read, self._columns)], object).reshape(self._shape)[()]

    def _column(self, entries: list[Scalar]) -> Any:
        if len(set(entries)) == 1:
            return entries[0]
        if not any(isinstance(x, Value) for x in entries):
            return np.array(entries)
        cell = Cell(float, len(entries))
        for index, entry in enumerate(entries):
            self._program.store(cell, entry, index)
        return cell


class Records:
    """A list that grows as the program runs. It has the same length in every lane."""

    def __init__(self, program: Program, capacity: int) -> None:
        self.program, self.length = program, Variable(program, 0)
        self._capacity = (capacity + 1) | 1  # an even spacing would crowd the columns in the cache
        self._columns: dict[str, Any] = {}

    def append(self, **entries: Any) -> None:
        """A lane that has diverged could ask for any number, so the last place is used again."""
        index = minimum(self.length.get(), self._capacity - 1)
        self.set(index, **entries)
        self.length.set(index + 1)

    def set(self, index: Scalar, **entries: Any) -> None:
        for name, value in entries.items():
            if name not in self._columns:
                new = elementwise(lambda x: _Column(self.program, kind_of(x), self._capacity))
                self._columns[name] = new(value)
            elementwise(lambda column, x: column.write(index, x))(self._columns[name], value)

    def get(self, index: Scalar, name: str) -> Any:
        return elementwise(lambda column: column.read(index))(self._columns[name])

    @contextlib.contextmanager
    def each(self) -> Iterator[Value]:
        length = self.length.get()
        with self.program.when(length > 0), self.program.count(length) as index:
            yield index


class _Column:
    def __init__(self, program: Program, kind: Kind, size: int) -> None:
        self._program, self._cell = program, Cell(kind, size)
        self._written, self._folded = set[Scalar](), False

    def write(self, index: Scalar, x: Scalar) -> None:
        assert not self._folded or x in self._written, "this column has been read as a constant"
        self._written.add(x)
        self._program.store(self._cell, x, index)

    def read(self, index: Scalar) -> Scalar:
        first = next(iter(self._written))
        self._folded = len(self._written) == 1 and not isinstance(first, Value)
        return first if self._folded else self._program.load(self._cell, index)
