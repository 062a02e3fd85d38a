"""Notices a change in what a task's methods can read, since tracing takes all that for constant."""

import collections
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from surefoot.core.users_code import is_users, names_in

_MOST_OBJECTS, _MOST_ELEMENTS = 20_000, 32_768
"""Of a larger array, only so many elements are watched, evenly spaced."""
_PLAIN = (str, bytes, int, float, complex, np.generic, type(None))
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class Reachable:
    """A task's attributes, the variables that its user's code names, and all that those hold.

    They are compared by identity, and arrays by content, which is quick enough for every step.
    """

    def __init__(self, task: object) -> None:
        self._readers: list[Callable[[], Iterable[object]]] = []
        self._arrays: list[np.ndarray] = []
        seen, pending = dict[int, object](), [task]
        while pending and len(seen) <= _MOST_OBJECTS:
            if not isinstance(x := pending.pop(), _PLAIN) and id(x) not in seen:
                seen[id(x)] = x
                with contextlib.suppress(ValueError, TypeError):  # such as an empty cell
                    pending += self._follow(x)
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
        held = list(reader())
        self._readers.append(reader)
        return held

    def _follow(self, x: Any) -> list[object]:
        """Watch what an object holds, and give that."""
        if isinstance(x, np.ndarray | torch.Tensor):
            array = x if isinstance(x, np.ndarray) else x.detach().numpy()
            spacing = 1 + array.size // _MOST_ELEMENTS
            if array.flags.writeable or not array.flags.owndata:
                self._arrays.append(array if spacing == 1 else array.reshape(-1)[::spacing])
            return []
        if isinstance(x, dict | list | set | collections.deque):
            return self._watch(x.values if isinstance(x, dict) else x.__iter__)
        if isinstance(x, tuple | frozenset):
            return list(x)
        if inspect.isfunction(x):
            return self._follow_function(x) if is_users(x) else []
        if isinstance(x, type):
            return [*self._watch(vars(x).values), *x.__bases__] if is_users(x) else []
        if inspect.ismodule(x) or isinstance(x, Space):  # whose generator is made on demand
            return []
        wrapped = next((names for kind, names in _WRAPPERS.items() if isinstance(x, kind)), ())
        slots = [name for name in getattr(type(x), "__slots__", ()) if hasattr(x, name)]
        held = self._watch(lambda: [getattr(x, name) for name in slots]) if slots else []
        return [type(x), getattr(x, "__dict__", None), *held, *(getattr(x, k) for k in wrapped)]

    def _follow_function(self, function: Any) -> list[object]:
        """Of its module, and of the user's modules that it names, only what it names counts."""
        names = names_in(function.__code__, "", strings=True)
        held = self._watch(
            functools.partial(map, function.__globals__.get, names_in(function.__code__, "_GLOBAL"))
        )
        held += self._watch(lambda: [cell.cell_contents for cell in function.__closure__ or ()])
        modules = set[object]()
        for x in held:  # which grows
            if inspect.ismodule(x) and is_users(x) and x not in modules:
                modules.add(x)
                held += self._watch(functools.partial(map, vars(x).get, names))
        return [*held, function.__defaults__, function.__kwdefaults__]
