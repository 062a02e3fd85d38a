"""A user's object: copies to work on, and which of its attributes some code has changed."""

import collections
import copy
import functools
import inspect
import io
import pickle
import sys
import types
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

CONTAINERS = (dict, list, tuple, set, collections.deque, np.ndarray)
_MOST_ELEMENTS = 2**18
"""Of a larger array only so many are read, evenly spaced, so that a data set costs no time."""


def copies(originals: Sequence[Any]) -> list[Any]:
    """Shallow copies that refer to each other where the originals do.

    That includes stored methods, as in `self._reward = self._dense_reward` or
    `env.step = jax.jit(env.step)`, which would otherwise go on reading the original.
    """
    twins = {id(original): copy.copy(original) for original in originals}

    def redirect(value: Any) -> Any:
        if type(value) is functools.partial and (func := redirect(value.func)) is not value.func:
            return functools.partial(func, *value.args, **value.keywords)
        jitted = callable(value) and type(value).__name__ == "PjitFunction"
        method = value.__wrapped__ if jitted else value
        if inspect.ismethod(method) and id(method.__self__) in twins:
            return types.MethodType(method.__func__, twins[id(method.__self__)])
        return twins.get(id(value), value)

    for twin in twins.values():
        stored = getattr(twin, "__dict__", {})
        stored.update({name: redirect(value) for name, value in stored.items()})
    return list(twins.values())


class Snapshot:
    """An object's attributes as they are now. It does not look inside the objects in `opaque`."""

    def __init__(self, owner: object, opaque: Collection[object] = ()) -> None:
        self._owner, self._opaque = owner, {id(owner), *map(id, opaque)}
        self._before = {name: fingerprint(x, self._opaque) for name, x in stored(owner).items()}
        self._held = list(stored(owner).values())  # so that no new object takes the id of one

    def changed(self) -> dict[str, object]:
        """The attributes that are new, or hold other data than they did."""
        return {
            name: value
            for name, value in stored(self._owner).items()
            if fingerprint(value, self._opaque) != self._before.get(name)
        }


def fingerprint(value: object, opaque: Collection[int] = ()) -> bytes | int:
    """Differs once `value` holds other data. `opaque` has the ids of objects to stay out of."""
    buffer = io.BytesIO()
    try:
        _Reader(buffer, opaque).dump(value)
    except RecursionError:
        return id(value)
    return buffer.getvalue()


def stored(owner: object) -> dict[str, object]:
    """An object's own attributes, and the data that its classes hold."""
    inherited = {
        name: value
        for base in reversed(type(owner).__mro__)
        for name, value in vars(base).items()
        if not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__"))
    }
    return inherited | getattr(owner, "__dict__", {})


class _Reader(pickle.Pickler):
    """Writes out what any value holds. It is a pickler for speed alone: nothing loads its bytes."""

    def __init__(self, buffer: io.BytesIO, opaque: Collection[int]) -> None:
        super().__init__(buffer)
        self._opaque = opaque

    def reducer_override(self, value: object) -> tuple[type, tuple[()], object]:
        return NotImplemented if value is list else (list, (), self._inside(value))

    def _inside(self, value: object) -> object:
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            sample = array.flat[:: array.size // _MOST_ELEMENTS + 1]
            return array.shape, array.dtype.str, sample.tobytes()
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return id(value), None if value.is_inference() else value._version  # needs no sync
        if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
            return id(value)  # it cannot change in place
        if isinstance(value, CONTAINERS):
            return list(value.items() if isinstance(value, dict) else value)
        code = callable(value) or isinstance(value, types.ModuleType)
        if code or id(value) in self._opaque:
            return id(value)
        return getattr(value, "__dict__", None) or id(value)
