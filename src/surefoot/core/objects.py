"""The wrappers of a user's env, and copies of a user's objects to work on."""

import copy
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any


def layers_of(env: Any) -> list[Any]:
    """An env and then its wrappers, of any library."""
    inner = getattr(env, "__dict__", {}).get("env")
    return [*layers_of(inner), env] if hasattr(inner, "step") else [env]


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
