"""What the `jax` engine simulates: pure functions of one slot."""

import copy
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from mujoco import MjModel

from surefoot.checks.comparison import EngineCheck
from surefoot.core.snapshot import Watch
from surefoot.core.tree import Tree
from surefoot.engines.attributes import attribute
from surefoot.engines.episodes import SimStep
from surefoot.tasks.derived import LENGTHS, Derivation
from surefoot.tasks.model import set_fields
from surefoot.tasks.randomization import Randomizer
from surefoot.tasks.task import Array, Task

Attributes = Mapping[str, object]
"""What `set_attr` has changed. The values may be tracers."""
Fixed = Sequence[jax.Array]
"""One slot's part of what `Source.draw_fixed` gave."""
State = dict[str, jax.Array]
"""Arrays of a `SourceState`, by their paths, such as `"drawn/body_mass"`."""

_UNUSED_BY_MJX = {"actuator_length0", *LENGTHS}


class SourceState(TypedDict):
    """One slot's state. The paths of its arrays are the keys of a saved state."""

    drawn: dict[str, jax.Array]
    """The randomized model fields."""
    derived: dict[str, jax.Array]
    """The model's constants that follow from them."""
    inner: Tree
    """The source's own, as any pytree."""
    overflow: NotRequired[jax.Array]
    """On Warp, the bits of its `OverflowType` that this episode has set."""


class Source(ABC):
    """A simulator of one slot."""

    engine = "jax"
    action_space: Box
    limit: int | None
    dt: float | None
    model: MjModel | None
    """The nominal `MjModel`, if there is one."""
    randomizer: Randomizer | None = None
    may_have_gradient = True
    """False where it is known to have none, so that JAX is not asked for one."""
    fixed_fields: Sequence[str] = ()
    """The model field of each array that `draw_fixed` gave."""
    copied_at_reset: Sequence[str] = ()
    """The model fields that a step reads from its state, where the reset has put them."""
    has_published_draws = False
    """Whether its draws are those of a benchmark, which are taken as they are."""
    carried_over: Mapping[str, jax.Array] = types.MappingProxyType({})
    """Zeros for each part of the state that `reset` reads from the end of the last episode."""

    @abstractmethod
    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array, previous: State
    ) -> tuple[SourceState, Tree]:
        """A fresh state and its observation. `previous` has the values of `carried_over`."""

    @abstractmethod
    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, SimStep]: ...

    @abstractmethod
    def layers(self, attributes: Attributes) -> Sequence[object]:
        """Copies of the user's wrappers, outermost first, and object, with `attributes` set."""

    @abstractmethod
    def why_no_gradient(self) -> str | None:
        """A known reason why the simulator has no reverse-mode gradient, with its cure."""

    @abstractmethod
    def engine_check(self, fixed: Sequence[jax.Array]) -> EngineCheck | None:
        """What to hold to C MuJoCo, if anything. `fixed` is what `draw_fixed` gave."""

    def call(
        self,
        attributes: Attributes,
        name: str,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> tuple[object, dict[str, object]]:
        """An attribute or a method's result, and the attributes that the method changed."""
        layers = self.layers(attributes)
        if not callable(found := attribute(layers[0], name)):
            return found, {}
        for own in map(vars, layers):  # what the method changes in place must not be the user's
            own.update({key: copy.deepcopy(x) for key, x in own.items() if _is_container(x)})
        watches = [Watch(layer, tuple(layers)) for layer in layers]
        result = found(*args, **kwargs)
        return result, {key.lstrip("."): x for w in watches for key, x in w.changed().items()}

    def model_with(self, fields: Mapping[str, np.ndarray], fixed: Fixed) -> MjModel:
        """A copy of `model` with the values of one slot, which has drawn and derived `fields`."""
        model = copy.copy(self.model)
        set_fields(model, fields)
        return model

    def draw_fixed(self, keys: jax.Array) -> list[jax.Array]:
        """Arrays `[N, ...]` that are drawn once for each slot, and not at every reset."""
        return []

    def draw_fields(self, key: jax.Array, task: Task | None = None) -> tuple[State, State]:
        """One episode's randomized model fields, and the constants that follow from them."""
        if self.randomizer is None:
            return {}, {}
        rows = self.randomizer.draw(jnp, 1, KeyRandom(key), task)
        drawn = {field: jnp.asarray(value[0], float) for field, value in rows.items()}
        return drawn, derived_fields(jnp, self.randomizer.model, drawn)


class KeyRandom:
    """Implements `task.Random` for a batch of one."""

    def __init__(self, key: jax.Array) -> None:
        self.key = key

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> jax.Array:
        low, high = jnp.asarray(low), jnp.asarray(high)
        return low + (high - low) * jax.random.uniform(self._next(), (1, *shape))

    def normal(self, shape: tuple[int, ...] = ()) -> jax.Array:
        return jax.random.normal(self._next(), (1, *shape))

    def _next(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return key


def derived_fields(
    xp: types.ModuleType, model: MjModel, drawn: Mapping[str, Array]
) -> dict[str, Array]:
    """The constants that go into an MJX model with a draw, since MJX has no `mj_setConst`."""
    fields = Derivation(model).of(xp, drawn) if drawn else {}
    return {
        name: xp.asarray(fields[name], float)
        for name in fields
        if name not in drawn and name not in _UNUSED_BY_MJX
    }


def iterations_advice(iterations: int) -> str | None:
    """Why an MJX model with so many solver iterations has no gradient, if it has none."""
    if iterations == 1:
        return None
    return (
        f"MJX has a reverse-mode gradient only with one solver iteration, and this model has "
        f'opt.iterations={iterations}. If its physics allows, set <option iterations="1"/> in it'
    )


def _is_container(value: object) -> bool:
    plain = isinstance(value, (dict, list, set, np.ndarray, types.SimpleNamespace))
    return plain or type(value).__name__ == "ConfigDict"
