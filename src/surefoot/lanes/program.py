"""Records what ordinary Python does with `Value`s, as a program that every lane runs alike.

Constants fold, so a zero in a model costs nothing, and equal expressions are one `Value`. A branch
is taken if any lane needs it, and so must leave the other lanes' results exactly as they were.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefoot.core.errors import TooLargeError

Scalar = Any
"""A `Value`, or a number that is the same in every lane."""
Kind = type[bool] | type[int] | type[float]
"""What a lane holds. Integers and floats have 32 bits."""

_RANK = {bool: 0, int: 1, float: 2}
_COMPARISONS = ("lt", "le", "eq", "ne")


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented  # so the array applies it to each element
        return binary(name, other, self) if reflected else binary(name, self, other)

    return method


class Value:
    """One number of one env, which is known only when the program runs."""

    __slots__ = ("args", "born", "index", "kind", "op", "program")

    def __init__(self, program: Program, op: str, kind: Kind, args: tuple[Any, ...]) -> None:
        self.program, self.op, self.kind, self.args = program, op, kind, args
        self.index, self.born = len(program.values), program.segments[-1]
        program.values.append(self)
        if self.index > program.most_values:
            raise TooLargeError(f"it takes over {program.most_values:,} operations to write out.")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __and__, __rand__ = _operator("and_"), _operator("and_", True)
    __or__, __ror__ = _operator("or_"), _operator("or_", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __lshift__, __rshift__ = _operator("lshift"), _operator("rshift")
    """A shift to the right brings in zeros."""

    def __neg__(self) -> Scalar:
        if self.kind is not float:
            return 0 - self
        return self.args[0] if self.op == "neg" else self.program.record("neg", float, self)

    def __truediv__(self, other: Any) -> Scalar:
        """By way of the reciprocal, which all the elements of a vector then share."""
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> Scalar:
        return binary("truediv", 1.0, self) * other

    def __bool__(self) -> bool:
        raise TypeError("it branches on the value of an array")


def kind_of(x: Scalar) -> Kind:
    if isinstance(x, Value):
        return x.kind
    if isinstance(x, float | np.floating):
        return float
    return bool if isinstance(x, bool | np.bool_) else int


def is_zero(x: Scalar) -> bool:
    """Whether it is known to be zero while tracing."""
    return not isinstance(x, Value) and x == 0


def cast(x: Scalar, kind: Kind) -> Scalar:
    if not isinstance(x, Value):
        if kind is int and abs(x) >= 2**31:
            raise TypeError("it has integers of over 32 bits")
        return kind(x)
    if x.kind is kind:
        return x
    return binary("ne", x, 0) if kind is bool else x.program.record("cast", kind, x)


def binary(op: str, a: Scalar, b: Scalar) -> Scalar:
    """The operation that `operator` has under that name, in the wider kind of the two."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return getattr(operator, op)(a, b)
    kind = max(kind_of(a), kind_of(b), key=_RANK.__getitem__)
    if kind is bool and op not in ("and_", "or_", "xor"):
        kind = int
    a, b = cast(a, kind), cast(b, kind)
    if op in ("add", "mul", "and_", "or_") and _order(a) > _order(b):
        a, b = b, a
    if (simpler := _simplified(op, kind, a, b)) is not None:
        return simpler
    program = (a if isinstance(a, Value) else b).program
    return program.record(op, bool if op in _COMPARISONS else kind, a, b)


def select(mask: Scalar, yes: Scalar, no: Scalar) -> Scalar:
    kind = max(kind_of(yes), kind_of(no), key=_RANK.__getitem__)
    yes, no = cast(yes, kind), cast(no, kind)
    if not isinstance(mask, Value) or yes == no:
        return yes if isinstance(mask, Value) or mask else no
    return mask.program.record("select", kind, cast(mask, bool), yes, no)


def _order(x: Scalar) -> float:
    return x.index if isinstance(x, Value) else np.inf


def _simplified(op: str, kind: Kind, a: Scalar, b: Scalar) -> Scalar | None:
    """A `Value` equals only itself. Signs move outwards, where sums take them in for free."""
    if op == "mul" and b in (0, 1, -1):
        return kind(0) if b == 0 else a if b == 1 else -a
    if op in ("add", "sub", "or_", "xor") and b == 0:
        return a
    if op == "sub" and (a is b or (a == 0 and kind is float)):
        return kind(0) if a is b else -b
    if op in ("and_", "or_") and isinstance(b, bool):
        return a if b == (op == "and_") else b
    minus_a, minus_b = (isinstance(x, Value) and x.op == "neg" for x in (a, b))
    if minus_b and op in ("add", "sub", "mul"):
        return a - -b if op == "add" else a + -b if op == "sub" else -(a * -b)
    if minus_a and op in ("add", "sub", "mul"):
        return b - -a if op == "add" else -(-a + b) if op == "sub" else -(-a * b)
    return None


@dataclasses.dataclass(eq=False)
class Segment:
    """A stretch of a program with no branch in it."""

    index: int
    dominator: Segment | None
    """The nearest segment that always runs before this one."""
    loops: int
    branches: int
    test: Scalar = None
    """If it has one, `if_any` or `if_none` comes next, by whether it holds in any lane."""
    if_any: int = 0
    if_none: int = 0


@dataclasses.dataclass(eq=False)
class Cell:
    """Memory for a number of each lane, or for `size` of them.

    The host sees `state`, and gives `parameters`. What is in `scratch` lasts for one call.
    """

    kind: Kind
    size: int = 1
    space: str = "scratch"
    row: int = 0


class Program:
    def __init__(self, most_values: float = np.inf) -> None:
        self.most_values = most_values
        self.values: list[Value] = []
        self.segments = [Segment(0, None, 0, 0)]
        self.constants: list[np.ndarray] = []
        """Tables of 32-bit numbers, which all lanes share. They lie one after another."""
        self.gave_up: Scalar = False
        """The lanes for which the program has no right answer."""
        self._known: dict[tuple[Any, ...], Value] = {}
        self._tables: dict[str, tuple[int, np.ndarray]] = {}

    def record(self, op: str, kind: Kind, *args: Any) -> Value:
        """The result of a pure operation."""
        if (value := self._known.get(key := (op, kind, *args))) is None:
            value = self._known[key] = Value(self, op, kind, args)
        return value

    def load(self, cell: Cell, index: Scalar = 0) -> Value:
        """An index into a cell is the same in every lane."""
        if cell.space == "parameters":
            return self.record("parameter", cell.kind, cell, index)
        return Value(self, "load", cell.kind, (cell, index))

    def store(self, cell: Cell, value: Scalar, index: Scalar = 0) -> None:
        Value(self, "store", cell.kind, (cell, index, cast(value, cell.kind)))

    def look_up(self, table: np.ndarray, index: Scalar, uniform: bool = False) -> Scalar:
        """`table[index]`, which must be in range. `uniform` says that all lanes have one index."""
        kind = kind_of(table[0])
        if not isinstance(index, Value):
            return kind(table[index])
        stored = float if kind is float else int
        if (key := repr(table.__array_interface__)) not in self._tables:
            self._tables[key] = sum(map(len, self.constants)), table  # so its memory is not reused
            self.constants.append(table.astype(f"{stored.__name__}32").view(np.int32))
        offset, _ = self._tables[key]
        return cast(self.record("fetch" if uniform else "gather", stored, offset, index), kind)

    @contextlib.contextmanager
    def when(self, mask: Scalar) -> Iterator[None]:
        """Runs the body if `mask` is set in any lane. Results leave it by way of cells."""
        before = self.segments[-1]
        before.test, before.if_any = mask, self._begin(before, before.loops, before.branches + 1)
        yield
        before.if_none = self._begin(before, before.loops, before.branches)

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[Scalar], None]]:
        """Runs the body, and again for as long as the mask that it passes on is set in any lane.

        Values of the last pass can be used afterwards.
        """
        before, masks = self.segments[-1], list[Scalar]()
        first = self._begin(before, before.loops + 1, before.branches)
        yield masks.append
        last = self.segments[-1]
        (last.test,), last.if_any = masks, first
        last.if_none = self._begin(last, before.loops, before.branches)

    @contextlib.contextmanager
    def count(self, stop: Scalar) -> Iterator[Value]:
        """Counts from 0 until every lane has reached `stop`, and at least once."""
        self.store(counter := Cell(int), 0)
        with self.loop() as again_if:
            yield (index := self.load(counter))
            self.store(counter, index + 1)
            again_if(index + 1 < stop)

    def _begin(self, dominator: Segment, loops: int, branches: int) -> int:
        self.segments.append(Segment(len(self.segments), dominator, loops, branches))
        return len(self.segments) - 1
