"""What a user's own code mentions, read from its bytecode."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_CHANCE = {"default_rng", "RandomState", "Random", "urandom", "uuid4", "getpid", "rand", "randn"}
_CHANCE |= {"randint", "time", "perf_counter", "monotonic", "now"}


class Globals:
    """Some variables of a module, as the attributes of an object."""

    __slots__ = ("__dict__", "names")

    def __init__(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self.__dict__, self.names = namespace, sorted(names)


def is_users(code: Any) -> bool:
    """Whether a class or a function is the user's own, and not an installed library's."""
    module = getattr(code, "__module__", None) or "builtins"
    if module in ("__main__", "abc"):  # where `type` puts the subclass of an abstract class
        return True
    is_installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
    package = module.partition(".")[0]
    return not (is_installed or package == "surefoot" or package in sys.stdlib_module_names)


def globals_of(objects: Iterable[object]) -> list[Globals]:
    """The variables that their methods use, for each of the user's modules."""
    found: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for function in _functions_of(objects):
        _, names = found.setdefault(id(function.__globals__), (function.__globals__, set()))
        names.update(_names(function.__code__, "_GLOBAL"))
    return [Globals(*each) for each in found.values()]


def uses_chance(objects: Iterable[object]) -> bool:
    """Whether their methods seem to read a clock, or to draw numbers that no seed decides."""
    codes = [function.__code__ for function in _functions_of(objects)]
    return any(_CHANCE.intersection(_names(code, "")) for code in codes)


def _functions_of(objects: Iterable[object]) -> Iterator[FunctionType]:
    """The methods of the user's classes among them, and the user's functions that those name."""
    bases = [base for x in objects for base in type(x).__mro__ if is_users(base)]
    reached = [member for base in bases for member in vars(base).values()]
    for index, function in enumerate(reached):  # which grows
        is_new = not any(function is earlier for earlier in reached[:index])
        if inspect.isfunction(function) and is_users(function) and is_new:
            reached += map(function.__globals__.get, _names(function.__code__, "_GLOBAL"))
            yield function


@functools.cache
def _names(code: CodeType, ending: str) -> list[str]:
    """The names in those of its instructions whose own names end so."""
    steps = [x for x in dis.get_instructions(code) if x.opcode in dis.hasname]
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x, ending)]
    return [step.argval for step in steps if step.opname.endswith(ending)] + inner
