"""Which settings an algorithm reads, by watching it run and by the names in its code."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FunctionType

READS: ContextVar[tuple[object, set[str]] | None] = ContextVar("reads", default=None)
"""While an algorithm's code runs: its config, and the names that it has looked up on that."""


class SettingsWatch:
    """Notes which settings one agent reads as it is built, and which as it learns."""

    def __init__(self, algorithm: type, config: object) -> None:
        self._classes, self._config = algorithm.__mro__, type(config)
        self.in_build: set[str] = set()
        self.in_iterations: set[str] = set()
        self.to_check: set[str] = set()
        """The settings that the user of a new agent chose, and that nothing has read yet."""

    @contextlib.contextmanager
    def watching(self, config: object, building: bool = False) -> Iterator[None]:
        outer = READS.set((config, names := set[str]()))
        try:
            yield
        finally:
            READS.reset(outer)
            # Code that takes the config's `__dict__` has them all.
            read = vars(config).keys() if "__dict__" in names else vars(config).keys() & names
            (self.in_build if building else self.in_iterations).update(read)
            self.to_check -= read

    def count_as_read(self, config: object, names: Collection[str]) -> None:
        self.in_iterations |= vars(config).keys() & names

    def read(self, config: object) -> list[str]:
        return sorted(vars(config).keys() & self.in_iterations)

    @functools.cached_property
    def in_constructor(self) -> set[str]:
        """A subclass's constructor runs around `Agent`'s, where nothing watches it."""
        return self._named_by(vars(cls).get("__init__") for cls in self._algorithms)

    def named(self, *, by_users: bool = False) -> set[str]:
        """All the names in the code that may run as the agent learns, or in a user's part of it."""
        classes = [x for x in self._algorithms if not (by_users and _is_ours(x))]
        methods = [item for cls in classes for item in vars(cls).items()]
        return self._named_by(x for name, x in methods if name not in ("__init__", "build"))

    @property
    def _algorithms(self) -> list[type]:
        return [cls for cls in self._classes if not cls.__module__.startswith("surefoot.agents.")]

    def _named_by(self, methods: Iterable[object]) -> set[str]:
        """It follows calls to functions, to the config's methods, and to `Agent`'s."""
        helpers = [cls for cls in self._classes if cls not in self._algorithms]
        tables = [vars(cls) for cls in (*helpers, *self._config.__mro__)]
        names, seen, waiting = set[str](), set[object](), list(methods)
        while waiting:
            function = waiting.pop()
            function = function.fget if isinstance(function, property) else function
            if isinstance(function, FunctionType) and function not in seen:
                seen.add(function)
                names |= (own := _names_in((function := inspect.unwrap(function)).__code__))
                called = {name for name in own if not name.startswith("__")}
                waiting += [x.get(name) for x in (*tables, function.__globals__) for name in called]
        return names


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("surefoot.")


def _names_in(code: CodeType) -> set[str]:
    """Its texts count too, since it may hand them to `getattr`."""
    inner = [_names_in(x) for x in code.co_consts if inspect.iscode(x)]
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)
