"""A task's left-right mirror."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.tree import Tree

Reflect = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Mirror:
    """What a task's observations and actions look like in a mirror. `symmetry=True` uses it.

    Each function takes a NumPy batch, and may only swap its entries and change their signs.

    Args:
        observation: A function, or for a dict or a tuple of arrays, one for each.
        action: A function.
    """

    observation: Tree
    action: Reflect


class Reflection(NamedTuple):
    """In the mirror, entry i of a flattened value is `sign[i]` times entry `source[i]`."""

    source: np.ndarray
    sign: np.ndarray

    def stacked(self, count: int) -> "Reflection":
        """That of `count` such values, one after another."""
        starts = len(self.source) * np.arange(count)[:, None]
        return Reflection((starts + self.source).ravel(), np.tile(self.sign, count))


class Reflections(NamedTuple):
    """A `Mirror` as tables."""

    observation: dict[str, Reflection]
    """By the path of each leaf."""
    action: Reflection


def tabulate(name: str, mirror: Mirror, observation_space: Space, action_space: Box) -> Reflections:
    """Try a mirror's functions, and refuse one that is no mirror."""
    leaves, functions = spaces.by_path(observation_space), list[Reflect]()
    try:
        tree.map(
            lambda _, x: functions.append(x), spaces.as_tree(observation_space), mirror.observation
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{name}'s mirror needs a function for each entry of its observation: {list(leaves)}."
        ) from error
    observation = {
        path: _reflection(f"{name}'s mirror of {path or 'observations'}", function, leaf)
        for (path, leaf), function in zip(leaves.items(), functions, strict=True)
    }
    action = _reflection(f"{name}'s mirror of actions", mirror.action, action_space)
    bounds = np.array([action_space.low, action_space.high]).reshape(2, -1)
    if not np.allclose(np.sort(bounds[:, action.source] * action.sign, axis=0), bounds):
        raise ConfigError(
            f"{name}'s mirror takes actions outside {action_space}. Give mirrored entries "
            "mirrored bounds."
        )
    return Reflections(observation, action)


def _reflection(what: str, function: Reflect, leaf: spaces.Leaf) -> Reflection:
    numbered = 1.0 + np.arange(math.prod(leaf.shape or ()))
    rows = np.stack([numbered, -np.sqrt(numbered)])
    try:
        images = np.reshape(function(rows.reshape(2, *leaf.shape or ()).copy()), rows.shape)
    except Exception as error:
        raise ConfigError(
            f"{what} failed on a batch of shape {(2, *(leaf.shape or ()))}: {brief(error)}. It "
            "must return an array of that shape."
        ) from error
    source = (np.abs(np.nan_to_num(images[0])).round() - 1).clip(0, len(numbered) - 1).astype(int)
    sign = np.sign(images[0])
    if not np.allclose(images, rows[:, source] * sign):
        raise ConfigError(f"{what} must only swap entries and change their signs.")
    if not np.allclose(images[:, source] * sign, rows):
        raise ConfigError(f"{what} must give the original back when it is applied twice.")
    if (sign < 0).any() and np.dtype(leaf.dtype).kind in "bu":
        raise ConfigError(f"{what} changes signs, which {leaf.dtype} cannot hold. Use floats.")
    return Reflection(source, sign)
