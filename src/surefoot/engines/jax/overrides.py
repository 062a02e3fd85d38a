"""The attributes that `set_attr` and `call` have changed, for a step and for a saved state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.tasks.task import Array


@dataclasses.dataclass(frozen=True)
class Overrides:
    """What `set_attr` has set, as a compiled step takes it.

    A number or an array is an argument of the step, so later values compile nothing. Any other
    value, or one that Python code branches on, is a constant, and each change compiles anew.
    """

    constants: Mapping[str, object]
    arguments: Mapping[str, Array]

    def may_be_argument(self, name: str, value: object) -> bool:
        return isinstance(value, (int, float, np.ndarray)) and self.constants.get(name) is None

    def fits(self, name: str, value: np.ndarray) -> bool:
        """Whether the step already has an argument that can take this value."""
        old = self.arguments.get(name)
        if old is None or old.shape != value.shape:
            return False
        return np.can_cast(value.dtype, old.dtype, "same_kind")

    def with_argument(self, name: str, value: Array) -> Self:
        constants = {key: x for key, x in self.constants.items() if key != name}
        return type(self)(constants, {**self.arguments, name: value})

    def with_constant(self, name: str, value: object) -> Self:
        arguments = {key: x for key, x in self.arguments.items() if key != name}
        return type(self)({**self.constants, name: value}, arguments)


def as_plain(value: object) -> object:
    """An attribute that is a JAX array or a `ConfigDict`, as the plain data that can be saved."""
    if isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = np.array(value)
    if isinstance(value, (np.ndarray, np.generic)) and not value.ndim:
        return value.item()
    return value.to_dict() if is_config(value) else value


def like(old: object, value: object) -> object:
    """A new value for an attribute, with `as_plain` undone."""
    if isinstance(old, jax.Array) and isinstance(value, np.ndarray):
        return jnp.asarray(value)
    return type(old)(value) if is_config(old) and isinstance(value, dict) else value


def is_config(value: object) -> TypeGuard[Any]:
    return type(value).__name__ == "ConfigDict"
