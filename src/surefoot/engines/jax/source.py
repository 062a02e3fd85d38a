"""What the `jax` engine simulates: pure functions of one slot."""

import copy
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

import cloudpickle
import jax
import numpy as np
from gymnasium.spaces import Box

from surefoot.core.tree import Tree
from surefoot.engines import table
from surefoot.engines.attributes import attribute
from surefoot.engines.episodes import Tick
from surefoot.tasks.randomizer import Randomizer
from surefoot.tasks.task import Array, Task, model_field

if TYPE_CHECKING:
    from mujoco import MjModel

    from surefoot.engines.agreement.subject import Subject

Attributes = Mapping[str, object]
"""What `set_attr` has changed. The values may be tracers."""
Fixed = Sequence[jax.Array]
"""One slot's part of what `Source.fix` drew."""


class SourceState(TypedDict):
    """One slot's state. The paths of its arrays are the keys of a saved state."""

    drawn: dict[str, jax.Array]
    """The randomized model fields."""
    derived: dict[str, jax.Array]
    """The model's constants that follow from them."""
    inner: Tree
    """The source's own, as any pytree."""
    overflow: NotRequired[jax.Array]
    """On Warp, the bits of `Overflow` that this episode has set."""


class Source(ABC):
    """A simulator of one slot."""

    engine: table.Engine = table.JAX
    action_space: Box
    limit: int | None
    dt: float | None
    model: "MjModel | None"
    """The nominal `MjModel`, if there is one."""
    randomizer: Randomizer | None = None
    fixed_fields: Sequence[str] = ()
    """The model field of each array that `fix` gave."""
    recalled: Mapping[str, jax.Array] = types.MappingProxyType({})
    """What `reset` reads of the state that the last episode ended in, by path. Here it is zeros."""

    @abstractmethod
    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array
    ) -> tuple[SourceState, Tree]:
        """A fresh state and its observation."""

    @abstractmethod
    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, Tick]: ...

    @abstractmethod
    def layers(self, attributes: Attributes) -> Sequence[object]:
        """Copies of the user's wrappers, outermost first, and object, with `attributes` set."""

    @abstractmethod
    def why_no_gradient(self) -> str | None:
        """A known reason why the simulator has no reverse-mode gradient, with its cure."""

    def call(
        self,
        attributes: Attributes,
        name: str,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> tuple[object, dict[str, object]]:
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

    def subject(self, fixed: Sequence[jax.Array]) -> "Subject | None":
        """What to hold to C MuJoCo, if this runs on MJX. `fixed` is what `fix` gave."""
        return None

    def nominal(self, path: str) -> np.ndarray | None:
        """The model's own value for a part of the state that follows from what is drawn.

        Older saved states lack some of those, and were stepped with this.
        """
        group, _, field = path.partition("/")
        linked = self.randomizer.linked if self.randomizer else ()
        if group == "derived" or (group == "drawn" and field in linked):
            return np.asarray(model_field(self.model, field))
        return None

    def model_with(self, fields: Mapping[str, np.ndarray], fixed: Fixed) -> "MjModel":
        """A copy of `model` with the values of one slot, which has drawn and derived `fields`."""
        from surefoot.tasks import trials

        model = copy.copy(self.model)
        trials.write(model, fields)
        return model

    def after(self, recalled: Mapping[str, jax.Array]) -> "Source":
        """The source for a slot whose last episode ended with these values."""
        twin = copy.copy(self)
        twin.recalled = recalled
        return twin

    def fix(self, keys: jax.Array) -> list[jax.Array]:
        """Arrays `[N, ...]` that are drawn once for each slot, and not at every reset."""
        return []

    def draw(self, key: jax.Array, task: Task | None = None) -> dict[str, jax.Array]:
        """One episode's randomized fields."""
        if self.randomizer is None:
            return {}
        drawn = self.randomizer.draw(jax.numpy, 1, KeyRandom(key), task)
        return {field: jax.numpy.asarray(value[0], float) for field, value in drawn.items()}


class KeyRandom:
    """Implements `task.Random` for a batch of one."""

    def __init__(self, key: jax.Array) -> None:
        self.key = key

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> jax.Array:
        low, high = jax.numpy.asarray(low), jax.numpy.asarray(high)
        return low + (high - low) * jax.random.uniform(self._next(), (1, *shape))

    def normal(self, shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.normal(self._next(), (1, *shape))

    def _next(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return key


def _is_container(value: object) -> bool:
    plain = isinstance(value, (dict, list, set, np.ndarray, types.SimpleNamespace))
    return plain or type(value).__name__ == "ConfigDict"


def _content(value: object) -> bytes | None:
    return cloudpickle.dumps(value) if _is_container(value) else None


def iterations_advice(iterations: int) -> str | None:
    if iterations == 1:
        return None
    return (
        f"MJX has a reverse-mode gradient only with one solver iteration, and this model has "
        f'opt.iterations={iterations}. If its physics allows, set <option iterations="1"/> in it'
    )
