"""`action_mask=True`: from wherever a Gymnasium env gives its legal actions, to an observation.

Workers of `parallel` run this, so it imports no PyTorch.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from surefoot.core import masks
from surefoot.core.errors import ActionError, ConfigError, SimulatorError
from surefoot.core.masks import MASK
from surefoot.core.tree import Tree

_WHERE = "the observation's entry action_mask, info['action_mask'] or a method action_masks()"


def as_entries(observation: Any) -> Any:
    """An observation or its space as a dict, to which more entries can be added."""
    return dict(observation) if isinstance(observation, Mapping) else {"observation": observation}


class Masks:
    """Reads the masks of one env or agent, and holds its actions to them."""

    def __init__(self, action_space: gym.Space) -> None:
        self._action_space, self.choices = action_space, masks.choices_of(action_space)
        if not self.choices:
            raise ConfigError(
                f"action_mask needs Discrete or MultiDiscrete actions, not {action_space}."
            )
        self.space = MultiBinary(sum(self.choices))

    def read(self, given: Tree, is_final: bool) -> np.ndarray:
        """A MultiDiscrete space's mask may come as one array for each choice."""
        if given is None and not is_final:
            raise SimulatorError(f"The env gave no mask. At every reset and step, give {_WHERE}.")
        if given is None:
            return np.ones(self.space.shape, np.int8)
        parts = given if isinstance(given, tuple | list) else [given]
        mask = np.concatenate([np.ravel(part) for part in parts])
        if mask.shape != self.space.shape or not ((mask == 0) | (mask == 1)).all():
            raise SimulatorError(
                f"An action mask for {self._action_space} must hold {self.space.n} flags, with 1 "
                f"for legal and 0 for illegal, not {given!r}."
            )
        return mask.astype(np.int8)

    def check(self, mask: np.ndarray, action: Any) -> None:
        if not masks.allows(mask[None], np.asarray(action)[None], self._action_space)[0]:
            raise ActionError(
                f"The action {action} is illegal, as its action_mask is {mask.tolist()}. Give the "
                "policy that entry unchanged, or make the env with action_mask=False."
            )


class MaskEntry(gym.Wrapper):
    """Adds the entry `action_mask`. It refuses an illegal action, before the env sees that."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._masks, self._mask = Masks(env.action_space), np.zeros(0, np.int8)
        entries = as_entries(env.observation_space) | {MASK: self._masks.space}
        self.observation_space = Dict(list(entries.items()))

    def reset(self, **arguments: Any) -> tuple[Tree, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return self._observe(obs, info, False), info

    def step(self, action: Any) -> Any:
        self._masks.check(self._mask, action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (
            self._observe(obs, info, terminated or truncated),
            reward,
            terminated,
            truncated,
            info,
        )

    def _observe(self, obs: Tree, info: Mapping[str, Any], is_final: bool) -> Tree:
        given = (obs := as_entries(obs)).get(MASK, info.get(MASK))
        if given is None and self.env.has_wrapper_attr("action_masks"):
            given = self.env.get_wrapper_attr("action_masks")()
        self._mask = self._masks.read(given, is_final)
        return obs | {MASK: self._mask}


def random_action(space: gym.Space, observation_space: gym.Space, obs: Tree) -> Tree:
    """For one env, from the space's own generator. It is legal, if the observation has a mask."""
    if not masks.masked_choices(observation_space, space):
        return space.sample()
    return masks.random_legal(np.asarray(obs[MASK])[None], space, space.np_random)[0]
