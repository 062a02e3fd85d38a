"""Writes a `Program` as LLVM's text, with each value computed where that costs least.

Each segment is a function of its own, and values pass between them through scratch memory. So the
time that LLVM takes grows only in proportion to the program.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from surefoot.lanes.program import Cell, Kind, Program, Scalar, Segment, Value, kind_of

ARGUMENTS = "ptr noalias %state, ptr noalias %parameters, ptr noalias %scratch, ptr %constants"

_ELEMENTS = {bool: "i1", int: "i32", float: "float"}
_FLOAT = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "truediv": "fdiv"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une", "neg": "fneg"}
_WHOLE = {"add": "add", "sub": "sub", "mul": "mul", "and_": "and", "or_": "or", "xor": "xor"}
_WHOLE |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_WHOLE |= {"lshift": "shl", "rshift": "lshr", "quotient": "sdiv"}
_CASTS = {(bool, int): "zext", (bool, float): "uitofp", (int, float): "sitofp"}
_CASTS |= {(float, int): "fptosi"}
_INTRINSICS = ("sqrt", "fabs", "floor", "rint")
_PINNED = ("load", "store")
"""These stay in the order in which they were traced."""


class Source(NamedTuple):
    text: str
    """A module whose function `main` takes `ARGUMENTS`."""
    constants: np.ndarray
    scratch_rows: int


def generate(program: Program, lanes: int, pooled: bool = False) -> Source:
    """With `pooled`, floats go among the constants, so the text stays the same if they change."""
    placed = _schedule(program)
    writer = _Writer(program, lanes, placed, pooled)
    members = defaultdict(list)
    for value in sorted(placed, key=lambda value: value.index):
        members[placed[value]].append(value)
    functions, main = [], []
    for segment in program.segments:
        index = segment.index
        functions.append(writer.function(segment, members[segment]))
        main += [f"s{index}:", f"%t{index} = call i1 @segment{index}({ARGUMENTS})"]
        jumps = f"i1 %t{index}, label %s{segment.if_any}, label %s{segment.if_none}"
        main.append(f"br {f'label %s{index + 1}' if segment.test is None else jumps}")
    main += [f"s{len(program.segments)}:", "ret void"]
    vector, masks = writer.type(float), writer.type(bool)
    text = [f"declare {vector} @llvm.{name}.v{lanes}f32({vector})" for name in _INTRINSICS]
    gather = f"@llvm.masked.gather.v{lanes}f32.v{lanes}p0"
    text += [f"declare {vector} {gather}(<{lanes} x ptr>, i32, {masks}, {vector})", *functions]
    text += [f"define void @main({ARGUMENTS}) nounwind {{", *main, "}"]
    words = np.concatenate([*program.constants, np.array(writer.floats, np.float32).view(np.int32)])
    return Source("\n".join(text), words, writer.scratch_rows)


def _inputs(value: Value) -> Iterator[Value]:
    return (x for x in value.args if isinstance(x, Value))


def _live(program: Program) -> set[Value]:
    """What the state and the branches depend on. A store counts only if something loads it."""
    stores = defaultdict(list)
    for value in program.values:
        if value.op == "store":
            stores[value.args[0]].append(value)
    pending = [x for cell in stores if cell.space == "state" for x in stores[cell]]
    pending += [segment.test for segment in program.segments if isinstance(segment.test, Value)]
    live = set[Value]()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += _inputs(value)
            pending += stores.pop(value.args[0], []) if value.op == "load" else []
    return live


def _schedule(program: Program) -> dict[Value, Segment]:
    """Global code motion (Click, 1995): out of every loop, and into every branch, that allows."""
    values = sorted(_live(program), key=lambda value: value.index)
    earliest, first = dict[Value, Segment](), program.segments[0]
    for value in values:
        after = [earliest[x] for x in _inputs(value)] + [value.born] * (value.op in _PINNED)
        earliest[value] = max(after, key=lambda segment: segment.index, default=first)
    placed, latest = dict[Value, Segment](), dict[Value, Segment]()
    for segment in program.segments:
        if isinstance(test := segment.test, Value):
            latest[test] = _common_dominator(latest.get(test, segment), segment)
    for value in reversed(values):
        path = [latest.get(value, value.born)]
        while path[-1].index > earliest[value].index:
            path.append(path[-1].dominator or first)
        assert path[-1] is earliest[value], "a value is used outside of its branch"
        born = value.born.index
        placed[value] = chosen = min(
            [value.born] if value.op in _PINNED else path,
            key=lambda x: (x.loops, -x.branches, abs(x.index - born)),
        )
        for argument in _inputs(value):
            latest[argument] = _common_dominator(latest.get(argument, chosen), chosen)
    return placed


def _common_dominator(a: Segment, b: Segment) -> Segment:
    while a is not b:
        a, b = (a.dominator or a, b) if a.index > b.index else (a, b.dominator or b)
    return a


class _Writer:
    def __init__(
        self, program: Program, lanes: int, placed: dict[Value, Segment], pooled: bool
    ) -> None:
        self.floats: list[float] = []
        self.scratch_rows = 0
        self._lanes, self._pooled, self._rows = lanes, pooled, dict[Cell, int]()
        self._tables_end = sum(map(len, program.constants))
        uses = [(x, segment) for value, segment in placed.items() for x in _inputs(value)]
        uses += [(x.test, x) for x in program.segments if isinstance(x.test, Value)]
        self._spills = {x: Cell(x.kind) for x, at in uses if placed[x] is not at}

    def type(self, kind: Kind) -> str:
        return f"<{self._lanes} x {_ELEMENTS[kind]}>"

    def function(self, segment: Segment, values: list[Value]) -> str:
        """It returns whether the segment's test holds in any lane."""
        self._lines, self._names = list[str](), dict[Value, str]()
        for value in values:
            if value.op == "store":
                self._store(*value.args)
            elif value.op != "parameter":  # which is loaded wherever it is used
                self._names[value] = self._compute(value)
                if value in self._spills:
                    self._store(self._spills[value], 0, value)
        test = self._typed(False if segment.test is None else segment.test)
        bits = self._emit(f"bitcast {test} to i{self._lanes}")
        self._lines.append(f"ret i1 {self._emit(f'icmp ne i{self._lanes} {bits}, 0')}")
        header = f"define internal i1 @segment{segment.index}({ARGUMENTS}) nounwind {{"
        return "\n".join([header, *self._lines, "}"])

    def _compute(self, value: Value) -> str:
        op, args, result = value.op, value.args, self.type(value.kind)
        if op == "load":
            return self._load(*args)
        if op == "fetch":
            return self._splat(value.kind, args[0], self._first_lane(args[1]))
        if op == "gather":
            return self._gather(value)
        if op == "select":
            return self._emit(f"select {', '.join(map(self._typed, args))}")
        if op in _INTRINSICS:
            return self._emit(f"call {result} @llvm.{op}.v{self._lanes}f32({self._typed(args[0])})")
        if op in (
            "cast",
            "bitcast",
        ):  # a float too large for an integer must still give some number
            how = _CASTS[args[0].kind, value.kind] if op == "cast" else op
            converted = self._emit(f"{how} {self._typed(args[0])} to {result}")
            return self._emit(f"freeze {result} {converted}")
        kind = kind_of(args[0])
        operands = ", ".join(map(self._name, args))
        return self._emit(
            f"{(_FLOAT if kind is float else _WHOLE)[op]} {self.type(kind)} {operands}"
        )

    def _emit(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _name(self, x: Scalar) -> str:
        if isinstance(x, Value):
            if x not in self._names:
                source = x.args if x.op == "parameter" else (self._spills[x], 0)
                self._names[x] = self._load(*source)
            return self._names[x]
        if (kind := kind_of(x)) is not float:
            return f"splat ({_ELEMENTS[kind]} {int(x)})"
        if self._pooled:
            self.floats.append(x)
            return self._splat(float, self._tables_end + len(self.floats) - 1, "0")
        return f"splat (float 0x{struct.pack('>d', np.float32(x)).hex()})"

    def _typed(self, x: Scalar) -> str:
        return f"{self.type(kind_of(x))} {self._name(x)}"

    def _first_lane(self, index: Value) -> str:
        return self._emit(f"extractelement {self._typed(index)}, i32 0")

    def _address(self, cell: Cell, index: Scalar) -> str:
        if cell.space == "scratch" and cell not in self._rows:
            self._rows[cell] = self.scratch_rows
            self.scratch_rows += cell.size
        row, base = self._rows.get(cell, cell.row), f"%{cell.space}"
        at = f"getelementptr {self.type(float)}, ptr"
        if isinstance(index, Value):
            base, index = self._emit(f"{at} {base}, i32 {self._first_lane(index)}"), 0
        return f"ptr {self._emit(f'{at} {base}, i32 {row + index}')}"

    def _load(self, cell: Cell, index: Scalar) -> str:
        stored = self.type(int if cell.kind is bool else cell.kind)
        name = self._emit(f"load {stored}, {self._address(cell, index)}")
        return self._emit(f"icmp ne {stored} {name}, splat (i32 0)") if cell.kind is bool else name

    def _store(self, cell: Cell, index: Scalar, x: Scalar) -> None:
        typed = self._typed(x)
        if cell.kind is bool:
            typed = f"{self.type(int)} {self._emit(f'zext {typed} to {self.type(int)}')}"
        self._lines.append(f"store {typed}, {self._address(cell, index)}")

    def _splat(self, kind: Kind, offset: int, index: str) -> str:
        """One of the constants, in every lane."""
        vector, element = self.type(kind), _ELEMENTS[kind]
        place = self._emit(f"getelementptr [1 x i32], ptr %constants, i32 {offset}, i32 {index}")
        number = self._emit(f"load {element}, ptr {place}")
        one = self._emit(f"insertelement {vector} poison, {element} {number}, i32 0")
        return self._emit(f"shufflevector {vector} {one}, {vector} poison, {self._zeros}")

    def _gather(self, value: Value) -> str:
        (offset, index), floats, lanes = value.args, self.type(float), self._lanes
        table = self._emit(f"getelementptr i32, ptr %constants, i32 {offset}")
        places = self._emit(f"getelementptr i32, ptr {table}, {self._typed(index)}")
        arguments = f"<{lanes} x ptr> {places}, i32 4, {self._typed(True)}, {floats} poison"
        words = self._emit(f"call {floats} @llvm.masked.gather.v{lanes}f32.v{lanes}p0({arguments})")
        return self._emit(f"bitcast {floats} {words} to {self.type(value.kind)}")

    @property
    def _zeros(self) -> str:
        return f"{self.type(int)} zeroinitializer"
