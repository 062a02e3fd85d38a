"""An env that its user has already built. One slot steps the object itself, and more step copies.

Workers of `parallel` make their copies here, so this imports no PyTorch.
"""

import contextlib
import copy
import random
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.objects import layers_of
from surefoot.envs import trials, world
from surefoot.envs.games import is_game
from surefoot.envs.world import Content


def is_built_env(source: object) -> bool:
    """EnvPool's pools are batches, though they subclass `gymnasium.Env`."""
    is_pool = any(base.__name__ == "EnvPoolMixin" for base in type(source).__mro__)
    return (isinstance(source, gym.Env) and not is_pool) or is_game(source)


def name_of_built(env: Any) -> str:
    return spec.id if (spec := getattr(env, "spec", None)) else type(env.unwrapped).__name__


class Copies:
    """Makes copies of an env as it was when it was given."""

    def __init__(self, template: Any, is_rebuilt: bool) -> None:
        self._template, self._is_rebuilt = template, is_rebuilt
        self.__name__ = name_of_built(template)

    def __call__(self, slot: int | None = None) -> Any:
        """Each slot gets its own stream from the env's generators, and None gets one by chance."""
        env, parts = _copy(self._template, self._is_rebuilt)
        luck = np.random.default_rng(slot)
        for part in parts if slot != 0 else ():
            if isinstance(part, np.random.Generator):
                seed = [part.integers(2**31), luck.integers(2**31)]
                part.bit_generator.state = type(part.bit_generator)(seed).state
            elif isinstance(part, np.random.RandomState | random.Random):
                part.seed(int(part.random() * 2**31) ^ int(luck.integers(2**31)))
        return env


def copies_of(env: Any) -> Copies | None:
    """None unless a copy holds all that the env does, and nothing that leads back to it."""
    layers = layers_of(env)
    own = Content(layers).world()
    for is_rebuilt in (False, True):
        with contextlib.suppress(Exception):
            twin = _copy(env, is_rebuilt)[0]
            held = Content(layers_of(twin))
            is_same = held.world().keys() == own.keys() and not world.differences(own, held.world())
            if is_same and held.seen.keys().isdisjoint(map(id, layers)):
                return Copies(twin, is_rebuilt)
    return None


def can_multiply(env: Any) -> bool:
    """Whether to use copies of it unasked. One that may drive hardware or a window stays alone, and
    so does one whose NormalizeObservation must learn the statistics that the policy relies on."""
    layers = layers_of(env)
    if trials.may_reach_out(env, Content(layers)) or any(hasattr(x, "obs_rms") for x in layers):
        return False
    return copies_of(env) is not None


def _copy(env: Any, is_rebuilt: bool) -> tuple[Any, list[Any]]:
    """The copy and its parts. Gymnasium's own way builds many envs anew from their arguments, which
    drops any later edit. That is left for those whose attributes cannot be copied, as Box2D's."""
    layers = [] if is_rebuilt else layers_of(env)
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        vars(memo[id(layer)]).update(copy.deepcopy(vars(layer), memo))
    return copy.deepcopy(env, memo), list(memo.values())
