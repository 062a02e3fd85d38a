"""What a function's bytecode does, blind to comments, docstrings, layout and local names."""

import bisect
import contextlib
import dis
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType

from surefoot.envs.world.files import portable

_NO_EFFECT = {"NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop"}
_MUTATORS |= {"popleft", "remove", "clear", "fill", "copy_", "zero_"}
_INSTALLED = (str(Path(__file__).parents[2]) + os.sep, sysconfig.get_path("stdlib"), "<frozen")


@dataclass
class Code:
    """A function, with the functions and comprehensions within it."""

    instructions: list[str] = field(default_factory=list)
    globals: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    """Its locals and those that it closes over, in the order of their first use."""
    texts: list[str] = field(default_factory=list)
    """Its constants that are text."""
    names: set[str] = field(default_factory=set)
    """The attributes and globals that it mentions."""
    written: set[str] = field(default_factory=set)
    """The attributes and globals that it assigns or changes in place."""
    written_variables: set[str] = field(default_factory=set)


@functools.lru_cache(4096)
def analyse(code: CodeType) -> Code:
    found = Code(variables=list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]))
    _add(found, code)
    return found


def is_users_file(file: str) -> bool:
    """Installed code, and Surefoot's, counts by its behaviour, so that it can be upgraded."""
    return not (file.startswith(_INSTALLED) or re.search(r"[\\/](site|dist)-packages[\\/]", file))


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    for module in (sys.modules.get(name), sys.modules.get(package)):
        if file := getattr(module, "__dict__", {}).get("__file__"):
            return is_users_file(file)
    return package not in sys.stdlib_module_names and package != "pybind11_builtins"


def imported(name: str) -> ModuleType | None:
    """A module that a function imports, if it is loaded already or is the user's own."""
    with contextlib.suppress(Exception):
        spec = None if name in sys.modules else importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.has_location and is_users_file(str(spec.origin)):
            importlib.import_module(name)
    return sys.modules.get(name)


def _add(found: Code, code: CodeType) -> None:
    kept = [x for x in dis.get_instructions(code) if x.opname not in _NO_EFFECT]
    offsets = [x.offset for x in kept]
    loaded: dict[object, tuple[set[str], str]] = {}  # the last name, by where its expression starts
    for step in kept:
        kind, value = step.opname, step.argval
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        in_place = kind in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
        if (in_place or (step.opcode in dis.hasname and value in _MUTATORS)) and start in loaded:
            written, name = loaded[start]
            written.add(name)
        if step.opcode in dis.hasname:
            found.names.add(value)
            loaded[start] = found.written, value
            if kind.startswith("STORE"):
                found.written.add(value)
            found.globals += [value] * (kind == "LOAD_GLOBAL")
            found.imports += [value] * (kind == "IMPORT_NAME")
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            # Python joins two of these into one instruction, if they are on the same line.
            names = value if isinstance(value, tuple) else [value]
            for verb, name in zip(re.findall("LOAD|STORE|DELETE", kind), names, strict=False):
                found.variables += [name] * (name not in found.variables)
                found.instructions.append(f"{verb} {found.variables.index(name)}")
                loaded[start] = found.written_variables, name
                if verb == "STORE":
                    found.written_variables.add(name)
            continue
        elif step.opcode in dis.hasjrel:
            value = bisect.bisect_left(offsets, value)
        elif step.opcode in dis.hasconst:
            value = _constant(found, code.co_consts[step.arg or 0])
        else:
            value = step.arg
        found.instructions.append(f"{kind} {value}")


def _constant(found: Code, value: object) -> object:
    if isinstance(value, CodeType):
        _add(found, value)
        return "a function"
    if isinstance(value, tuple):
        return [_constant(found, item) for item in value]
    if isinstance(value, frozenset):
        return [_constant(found, item) for item in sorted(value, key=repr)]
    if isinstance(value, str):
        found.texts.append(value)
        return repr(portable(value))
    return repr(value)
