"""What the `jax` engine simulates: pure functions of one slot."""

import copy
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import cloudpickle
import jax
import numpy as np
from gymnasium.spaces import Box

from surefoot.core.tree import Tree
from surefoot.engines.attributes import attribute
from surefoot.engines.episodes import Tick
from surefoot.tasks.randomizer import Randomizer


class Source(ABC):
    """A simulator. `attributes` are those that `set_attr` changed, and may be tracers.

    A state is a dict with the entries `drawn`, of randomized fields, and `inner`.
    """

    action_space: Box
    limit: int | None
    dt: float | None
    model: Any
    """The nominal `MjModel`, if there is one."""
    randomizer: Randomizer | None = None

    @abstractmethod
    def reset(self, attributes: Mapping[str, Any], fixed: Any, key: jax.Array) -> tuple[Any, Tree]:
        """A fresh state and its observation. `fixed` is this slot's part of `fix`."""

    @abstractmethod
    def step(
        self, attributes: Mapping[str, Any], fixed: Any, state: Any, action: jax.Array
    ) -> tuple[Any, Tick]: ...

    @abstractmethod
    def layers(self, attributes: Mapping[str, Any]) -> list[Any]:
        """Copies of the user's wrappers, outermost first, and object, with `attributes` set."""

    @abstractmethod
    def why_no_gradient(self) -> str | None:
        """A known reason why the simulator has no reverse-mode gradient, with its cure."""

    def call(
        self, attributes: Mapping[str, Any], name: str, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """An attribute or a method's result, and the attributes that the method changed."""
        layers = self.layers(attributes)
        if not callable(value := attribute(layers[0], name)):
            return value, {}
        before = []
        for layer in layers:
            stored = layer.__dict__  # what it changes in place must not be the user's
            stored.update({k: copy.deepcopy(x) for k, x in stored.items() if _is_container(x)})
            before.append({key: (x, _content(x)) for key, x in stored.items()})
        result = value(*args, **kwargs)
        return result, {
            key: x
            for layer, old in zip(layers, before, strict=True)
            for key, x in vars(layer).items()
            if key not in old or x is not old[key][0] or _content(x) != old[key][1]
        }

    def fix(self, keys: jax.Array) -> list[jax.Array]:
        """Arrays `[N, ...]` that are drawn once for each slot, and not at every reset."""
        return []

    def draw(self, key: jax.Array, task: Any = None) -> dict[str, jax.Array]:
        """One episode's randomized fields."""
        if self.randomizer is None:
            return {}
        drawn = self.randomizer.draw(jax.numpy, 1, KeyRandom(key), task)
        return {field: jax.numpy.asarray(value[0], float) for field, value in drawn.items()}


class KeyRandom:
    """Implements `task.Random` for a batch of one."""

    def __init__(self, key: jax.Array) -> None:
        self.key = key

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: tuple[int, ...] = ()) -> jax.Array:
        low, high = jax.numpy.asarray(low), jax.numpy.asarray(high)
        return low + (high - low) * jax.random.uniform(self._next(), (1, *shape))

    def normal(self, shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.normal(self._next(), (1, *shape))

    def _next(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return key


def _is_container(value: Any) -> bool:
    plain = isinstance(value, (dict, list, set, np.ndarray, types.SimpleNamespace))
    return plain or type(value).__name__ == "ConfigDict"


def _content(value: Any) -> bytes | None:
    return cloudpickle.dumps(value) if _is_container(value) else None


def iterations_advice(iterations: int) -> str | None:
    if iterations == 1:
        return None
    return (
        f"MJX has a reverse-mode gradient only with one solver iteration, and this model has "
        f'opt.iterations={iterations}. If its physics allows, set <option iterations="1"/> in it'
    )
