"""What a user's own code mentions, read from its bytecode."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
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
    """Whether a module, a class or a function is the user's own, and not a library's."""
    module = (
        code.__name__ if inspect.ismodule(code) else getattr(code, "__module__", "") or "builtins"
    )
    if module in ("__main__", "abc"):  # where `type` puts the subclass of an abstract class
        return True
    is_installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
    package = module.partition(".")[0]
    return not (is_installed or package == "surefoot" or package in sys.stdlib_module_names)


def globals_of(objects: Iterable[object]) -> list[Globals]:
    """The variables that their methods use, for each of the user's modules."""
    found: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for function in _functions_of(objects, is_users):
        _, names = found.setdefault(id(function.__globals__), (function.__globals__, set()))
        names.update(names_in(function.__code__, "_GLOBAL"))
    return [Globals(*each) for each in found.values()]


def uses_chance(objects: Iterable[object]) -> bool:
    """Whether their methods seem to read a clock, or to draw numbers that no seed decides."""
    codes = [function.__code__ for function in _functions_of(objects, is_users)]
    return any(_CHANCE.intersection(names_in(code, "")) for code in codes)


def mentions(objects: Iterable[object], counts: Callable[[Any], bool]) -> set[str]:
    """The names and the strings in their methods. `counts` says whose code to read."""
    codes = [function.__code__ for function in _functions_of(objects, counts)]
    return {name for code in codes for name in names_in(code, "", strings=True)}


def _functions_of(
    objects: Iterable[object], counts: Callable[[Any], bool]
) -> Iterator[FunctionType]:
    """Their methods and properties, and the functions that those name, as far as they count."""
    bases = [base for x in objects for base in type(x).__mro__ if counts(base)]
    reached, seen = [member for base in bases for member in vars(base).values()], set()
    for each in reached:  # which grows
        if isinstance(each, property | staticmethod | classmethod):
            reached.append(each.fget if isinstance(each, property) else each.__func__)
        elif callable(each) and "__wrapped__" in getattr(each, "__dict__", ()):
            reached.append(each.__wrapped__)
        if inspect.isfunction(each) and each not in seen and counts(each):
            seen.add(each)
            named = [each.__globals__.get(name) for name in names_in(each.__code__, "_GLOBAL")]
            modules = [vars(x) for x in named if inspect.ismodule(x)]
            reached += named + [
                x.get(name) for x in modules for name in names_in(each.__code__, "")
            ]
            yield each


@functools.cache
def names_in(code: CodeType, ending: str, strings: bool = False) -> list[str]:
    """The names in those of its instructions whose own names end so, and perhaps its strings."""
    steps = [x for x in dis.get_instructions(code) if x.opcode in dis.hasname]
    found = [step.argval for step in steps if step.opname.endswith(ending)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += names_in(constant, ending, strings)
        elif strings and isinstance(constant, str):
            found.append(constant)
    return found
