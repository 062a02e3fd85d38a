"""Notes of what Python objects held before a call, and a quick test that they still do."""

import itertools
import operator
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

MISSING = object()
PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))
Container = dict[Any, Any] | list[Any] | deque[Any] | set[Any]


@dataclass
class Note(ABC):
    path: str
    """As a user would write it, such as `self.config.gamma`."""

    @abstractmethod
    def changed(self) -> str | None:
        """The path of what now differs, if anything does."""

    @abstractmethod
    def restore(self) -> None: ...

    def values(self) -> Iterable[object]:
        """What was held."""
        return ()


@dataclass
class Entry(Note):
    """One name in an object's or a module's `__dict__`, or its absence."""

    table: dict[str, object]
    name: str
    value: object

    def changed(self) -> str | None:
        return None if _same(self.table.get(self.name, MISSING), self.value) else self.path

    def restore(self) -> None:
        if self.value is MISSING:
            del self.table[self.name]
        else:
            self.table[self.name] = self.value

    def values(self) -> Iterable[object]:
        return [self.value]


@dataclass
class Attribute(Note):
    """An attribute that lives in no plain `__dict__`: a class's, a slot or a closure's cell."""

    owner: object
    name: str
    value: object

    def changed(self) -> str | None:
        return None if _same(getattr(self.owner, self.name, MISSING), self.value) else self.path

    def restore(self) -> None:
        if self.value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.value)

    def values(self) -> Iterable[object]:
        return [self.value]


@dataclass
class Content(Note):
    """All that a container holds, in order."""

    container: Container
    of_object: bool = False
    """It is a `__dict__`, whose keys are written as attributes."""

    def __post_init__(self) -> None:
        self.copy = self.container.copy()

    def changed(self) -> str | None:
        old, new = self.copy, self.container
        if isinstance(old, dict) and isinstance(new, dict):
            for key in [*old, *new]:
                if not _same(old.get(key, MISSING), new.get(key, MISSING)):
                    return f"{self.path}.{key}" if self.of_object else item_path(self.path, key)
        return None if len(old) == len(new) and all(map(_same, old, new)) else self.path

    def restore(self) -> None:
        container: Any = self.container
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(self.copy)

    def values(self) -> Iterable[object]:
        return itertools.chain.from_iterable(_views(self.copy))


@dataclass
class Hidden(Note):
    """State behind a pair of functions, such as an array's numbers or a random generator's."""

    read: Callable[[], Any]
    write: Callable[[Any], object]

    def __post_init__(self) -> None:
        self._state = self.read()

    def changed(self) -> str | None:
        return None if _equal(self.read(), self._state) else self.path

    def restore(self) -> None:
        self.write(self._state)

    def values(self) -> Iterable[object]:
        return [self._state.tobytes()] if isinstance(self._state, np.ndarray) else ()


class Guard:
    """Says whether some notes still hold, and some tensors keep their memory and shapes.

    It runs before every call of a graph, so it compares identities, with the loops inside C.
    """

    def __init__(self, notes: Sequence[Note], tensors: Sequence[Tensor]) -> None:
        self._notes, self._tensors = notes, tensors
        self._layouts = list(map(Tensor.detach, tensors))
        entries = [note for note in notes if isinstance(note, Entry)]
        self._entries = [x.table for x in entries], [x.name for x in entries]
        attributes = {(id(x.owner), x.name): x for x in notes if isinstance(x, Attribute)}.values()
        self._attributes = [x.owner for x in attributes], [x.name for x in attributes]
        views = [view for x in notes if isinstance(x, Content) for view in _views(x.container)]
        self._views = [view for view in views if view]
        self._empty = [x.container for x in notes if isinstance(x, Content) and not x.container]
        self._lengths = list(map(len, self._views))
        self._others = [x for x in notes if not isinstance(x, Entry | Attribute | Content)]
        self._objects = list(self._current())

    def holds(self) -> bool:
        if not all(map(Tensor.is_set_to, self._tensors, self._layouts)):
            return False
        if (
            not any(self._empty)
            and self._lengths == list(map(len, self._views))
            and all(map(operator.is_, self._current(), self._objects))
        ):
            return not any(note.changed() for note in self._others)
        if any(note.changed() for note in self._notes):
            return False
        self._objects = list(self._current())  # equal numbers, in other objects
        return True

    def culprit(self) -> str:
        """Why it no longer holds."""
        paths = filter(None, (note.changed() for note in self._notes))
        return next(paths, "a tensor's memory or shape")

    def digest(self) -> int:
        """A checksum of the plain values, which is the same in another process."""
        held = (x for note in self._notes for x in note.values())
        return zlib.crc32(repr([x for x in held if _is_plain(x)]).encode())

    def _current(self) -> Iterable[object]:
        missing = itertools.repeat(MISSING)
        return itertools.chain(
            map(dict.get, *self._entries, missing),
            map(getattr, *self._attributes, missing),
            *self._views,
        )


def item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if isinstance(key, PLAIN) else f"{path}[...]"


def _views(container: Container) -> list[Collection[object]]:
    return [container, container.values()] if isinstance(container, dict) else [container]


def _is_plain(value: object) -> bool:
    return isinstance(value, PLAIN) or (type(value) is tuple and all(map(_is_plain, value)))


def _same(a: object, b: object) -> bool:
    return a is b or (_is_plain(a) and _is_plain(b) and repr(a) == repr(b))


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return all(_equal(a[key], b[key]) for key in a)
    return bool(a == b)
