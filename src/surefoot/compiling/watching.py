"""Finds the Python values that a call reads, by following its bytecode as it runs.

Python shows a tracer each instruction, but not its operands. `a.b.c` is followed exactly, since
each attribute's owner is what the instruction before it loaded. Where the owner is unknown, as in
`items[i].scale` or `getattr(a, name)`, every object that could be it is taken to be read.
"""

import contextlib
import dis
import functools
import gc
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from surefoot.compiling.guards import MISSING
from surefoot.compiling.reach import MODULE_TABLES, Reach, is_library, is_standard, table_of

if TYPE_CHECKING:
    from _typeshed import TraceFunction

_WATCHED = (
    "surefoot.agents.agent",
    "surefoot.agents.replay",
    "surefoot.algorithms",
    "surefoot.nn",
    "torch.distributions",
    "torch.nn.modules",
    "torch.nn.utils",
    "torch.optim",
)
"""The parts of libraries whose objects hold settings. All of a user's code is watched."""
_OUT_OF_BOUNDS = {"surefoot.envs": "uses an env", "surefoot.agents.statistics": "logs a value"}
_ON_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_BY_NAME = {"getattr", "hasattr", "setattr", "attrgetter"}
_WHOLESALE = {"vars", "asdict", "astuple"}


class Irreversible(BaseException):
    """The call was stopped before it did what cannot be undone. The text follows "it"."""


@contextlib.contextmanager
def watched(reach: Reach) -> Iterator[None]:
    """Note in `reach` what the calls made within read.

    A debugger's tracer rests meanwhile. So does the garbage collector, whose callbacks and
    finalisers would be taken for a part of the call.
    """
    usual, collecting = sys.gettrace(), gc.isenabled()
    gc.disable()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends none unless a frame has asked before
    sys.settrace(_Watcher(reach).on_call)
    try:
        yield
    finally:
        sys.settrace(usual)
        if collecting:
            gc.enable()


class _Watcher:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.returned: object = MISSING
        self._within: types.FrameType | None = None
        """A frame beneath which nothing belongs to the call."""

    def on_call(self, frame: types.FrameType, event: str, arg: object) -> "TraceFunction | None":
        if self._within is not None:
            return None
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if name == "__torch_dispatch__" or module.startswith(("importlib", "_frozen_importlib")):
            self._within, frame.f_trace_lines = frame, False
            return self._until_return
        for package, deed in _OUT_OF_BOUNDS.items():
            if module.startswith(package):
                raise Irreversible(deed)
        if is_library(module) and not self._holds_settings(frame, module):
            return None
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        if frame.f_trace is None:  # else it is a generator that goes on
            frame.f_trace = _FrameWatcher(self, frame.f_code).on_event
        return frame.f_trace

    def _holds_settings(self, frame: types.FrameType, module: str) -> bool:
        """Python's own classes are followed for an older object, such as a `UserDict`."""
        if is_standard(module):
            return id(frame.f_locals.get("self")) in self.reach.paths
        return module.startswith(_WATCHED) and frame.f_code.co_name != "__getattr__"

    def _until_return(self, frame: types.FrameType, event: str, arg: object) -> "TraceFunction":
        if event == "return":
            self._within = None
        return self._until_return


class _FrameWatcher:
    def __init__(self, watcher: _Watcher, code: types.CodeType) -> None:
        self._watcher, self._reach, self._instructions = watcher, watcher.reach, _instructions(code)
        self._by_name = bool(_BY_NAME.intersection(code.co_names))
        self._wholesale = bool(_WHOLESALE.intersection(code.co_names))
        self._last: dis.Instruction | None = None
        self._top: object = MISSING
        """What the last instruction loaded, if that is known."""
        self._loose: dict[int, object] = {}
        """Older objects that have gone where they cannot be followed."""
        self._words: set[str] = set()

    def on_event(self, frame: types.FrameType, event: str, arg: object) -> "TraceFunction":
        if event == "opcode" and self._instructions[frame.f_lasti] is not self._last:
            self._follow(frame, self._instructions[frame.f_lasti])
        elif event == "return":
            self._watcher.returned = arg
        return self.on_event

    def _follow(self, frame: types.FrameType, instruction: dis.Instruction) -> None:
        last, self._last = self._last, instruction
        top, self._top, certain = self._top, MISSING, False
        if last is not None and ("LOAD_FAST" in last.opname or last.opname == "LOAD_DEREF"):
            *others, name = last.argval if isinstance(last.argval, tuple) else [last.argval]
            for other in others if last.opname.startswith("LOAD") else ():
                self._release(frame.f_locals.get(other, MISSING))
            top, certain = frame.f_locals.get(name, MISSING), True
        returned, self._watcher.returned = self._watcher.returned, MISSING
        self._release(returned)
        if instruction.opname in _ON_ATTRIBUTES:
            self._read(top, instruction.argval, certain)
        else:
            self._release(top)
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._top = self._reach.global_name(frame.f_globals, instruction.argval)
            elif instruction.opname == "LOAD_CONST":
                self._top = instruction.argval

    def _read(self, owner: object, name: str, certain: bool) -> None:
        if owner is not MISSING or certain:
            self._top = self._reach.attribute(owner, name)
            if self._top is MISSING and isinstance(owner, dict | list | tuple):
                self._release(owner)  # as for `.values()`
            return
        for candidate in list(self._loose.values()):
            if hasattr(type(candidate), name) or any(name in x for x in _tables(candidate)):
                self._release(self._reach.attribute(candidate, name))

    def _release(self, value: object) -> None:
        """`value` has gone to an instruction that is not followed."""
        reach = self._reach
        if self._by_name and isinstance(value, str) and value not in self._words:
            self._words.add(value)
            self._read_by_name()
        if id(value) not in reach.paths or id(value) in self._loose:
            return
        if hasattr(type(value), "__next__"):
            raise Irreversible(f"takes from the iterator {reach.paths[id(value)]}")
        self._loose |= {id(x): x for x in (value, *reach.use(value, ""))}
        if self._wholesale:
            reach.use_all_attributes(value)
        self._read_by_name()

    def _read_by_name(self) -> None:
        """Read each attribute whose name could be made from the text that this frame has had."""
        words = tuple(word for word in self._words if len(word) > 1)
        for owner in list(self._loose.values()) if self._words else ():
            names = itertools.chain(sorted(self._words), dir(type(owner)), *_tables(owner))
            for name in list(names):
                if name in self._words or name.startswith(words) or name.endswith(words):
                    self._release(self._reach.attribute(owner, name))


def _tables(owner: object) -> list[Collection[str]]:
    """The names of an object's own attributes."""
    table = vars(owner) if isinstance(owner, type | types.ModuleType) else table_of(owner) or {}
    return [table, *(table.get(name, ()) for name in MODULE_TABLES)]


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    """By offset. A prefix for a long argument stands for the instruction that it leads to."""
    found: dict[int, dis.Instruction] = {}
    for instruction in reversed(list(dis.get_instructions(code))):
        prefix = instruction.opname == "EXTENDED_ARG"
        found[instruction.offset] = found[instruction.offset + 2] if prefix else instruction
    return found
