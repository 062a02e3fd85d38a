"""Notices a change in what a task's methods can read, since tracing takes all that for constant."""

import collections
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from surefoot.core import users_code

_MOST_OBJECTS, _MOST_ELEMENTS = 20_000, 4096
"""Of a larger array, only so many elements are watched, evenly spaced."""
_PLAIN = (str, bytes, int, float, complex, np.generic, type(None))


class Reachable:
    """A task's attributes, the variables that its user's code names, and all that those hold.

    They are compared by identity, and arrays by content, which is quick enough for every step.
    """

    def __init__(self, task: object) -> None:
        self._readers: list[Callable[[], Iterable[object]]] = []
        self._arrays: list[np.ndarray] = []
        self._names, self._modules = set[str](), list[Any]()
        seen, pending = dict[int, object](), [task]
        while pending and len(seen) <= _MOST_OBJECTS:
            if not isinstance(x := pending.pop(), _PLAIN) and id(x) not in seen:
                seen[id(x)] = x
                pending += self._follow(x)
            if not pending:  # a module holds much, so it is followed by the names that are used
                pending += [
                    getattr(m, k, None) for m in self._modules for k in self._names & vars(m).keys()
                ]
                pending = [x for x in pending if not isinstance(x, _PLAIN) and id(x) not in seen]
        for module in self._modules:
            self._watch(
                functools.partial(map, vars(module).get, sorted(self._names & vars(module).keys()))
            )
        self.is_whole = not pending
        """False if there is too much to watch."""
        self._objects, self._contents = self._read()

    def changed(self) -> bool:
        objects, contents = self._read()
        if len(objects) != len(self._objects) or contents != self._contents:
            return True
        return any(map(operator.is_not, objects, self._objects))

    def _read(self) -> tuple[list[object], list[bytes]]:
        objects: list[object] = []
        for reader in self._readers:
            objects += reader()
        return objects, [array.tobytes() for array in self._arrays]

    def _watch(self, reader: Callable[[], Iterable[object]]) -> list[object]:
        self._readers.append(reader)
        return list(reader())

    def _follow(self, x: Any) -> list[object]:
        """Watch what an object holds, and give that."""
        if hasattr(type(x), "detach") and not x.is_cuda:  # a tensor
            x = x.detach().numpy()
        if isinstance(x, np.ndarray):
            spacing = 1 + x.size // _MOST_ELEMENTS
            self._arrays.append(x if spacing == 1 else x.reshape(-1)[::spacing])
            return []
        if isinstance(x, tuple | frozenset):
            return list(x)
        if isinstance(x, dict | list | set | collections.deque):
            return self._watch(x.values if isinstance(x, dict) else x.__iter__)
        if inspect.ismodule(x):
            self._modules += [x] if users_code.is_users(x) else []
            return []
        if inspect.isfunction(x):
            return self._follow_function(x) if users_code.is_users(x) else []
        if isinstance(x, type):
            return [*self._watch(vars(x).values), *x.__bases__] if users_code.is_users(x) else []
        parts = [
            getattr(x, name)
            for name in ("__self__", "__func__", "fget", "func", "args", "keywords")
            if name in dir(type(x))
        ]
        slots = [name for name in getattr(type(x), "__slots__", ()) if hasattr(x, name)]
        held = self._watch(lambda: [getattr(x, name) for name in slots]) if slots else []
        return [type(x), getattr(x, "__dict__", None), *parts, *held]

    def _follow_function(self, function: Any) -> list[object]:
        self._names.update(users_code.names_in(function.__code__, "", strings=True))
        named = users_code.names_in(function.__code__, "_GLOBAL")
        held = self._watch(functools.partial(map, function.__globals__.get, named))
        if function.__closure__:
            held += self._watch(lambda: [cell.cell_contents for cell in function.__closure__])
        return [*held, function.__defaults__, function.__kwdefaults__]
