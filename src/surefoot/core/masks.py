"""The observation entry that says which discrete actions are legal.

It holds a flag for each action of a Discrete space, or those of each choice of a MultiDiscrete one
side by side. If frames are stacked, the newest counts.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from surefoot.core import spaces
from surefoot.core.errors import SimulatorError

MASK = "action_mask"


def choices_of(action_space: Space) -> list[int]:
    """The number of options in each choice. It is empty for actions that can have no mask."""
    if isinstance(action_space, MultiDiscrete):
        return action_space.nvec.ravel().tolist()
    return [int(action_space.n)] if isinstance(action_space, Discrete) else []


def has_entry(observation_space: Space, action_space: Space) -> bool:
    entries = observation_space.spaces if isinstance(observation_space, Dict) else {}
    return MASK in entries and bool(choices_of(action_space))


def masked_choices(observation_space: Any, action_space: Space) -> list[int]:
    """`choices_of` the actions, if the observation has a mask that fits them."""
    choices = choices_of(action_space)
    shape = observation_space[MASK].shape if has_entry(observation_space, action_space) else None
    return choices if shape and sum(choices) in (shape[-1], math.prod(shape)) else []


def flags(mask: Any, count: int) -> Any:
    """A batch of masks as `[B, count]` bools, in NumPy or in PyTorch."""
    return mask.reshape(mask.shape[0], math.prod(mask.shape[1:]))[:, -count:] != 0


def stuck(mask: np.ndarray, choices: Sequence[int]) -> Any:
    """For each row, whether one of its choices has no legal option."""
    starts = np.cumsum([0, *choices[:-1]])
    return ~np.logical_or.reduceat(flags(mask, sum(choices)), starts, 1).all(1)


def require_choice(mask: np.ndarray, choices: Sequence[int]) -> None:
    if (found := stuck(mask, choices)).any():
        raise SimulatorError(
            f"The action_mask of slot {found.argmax()} allows no action, though its episode has "
            "not ended. End the episode there, or add an action that does nothing."
        )


def allows(mask: np.ndarray, action: np.ndarray, space: Any) -> np.ndarray:
    """For each row, whether its action is in the space and legal."""
    choices = choices_of(space)
    index = (action - spaces.integer_range(space)[0]).reshape(len(mask), -1).astype(int)
    places = index.clip(0, np.array(choices) - 1) + np.cumsum([0, *choices[:-1]])
    legal = np.take_along_axis(flags(mask, sum(choices)), places, 1)
    return (legal & (index >= 0) & (index < choices)).all(1)


def random_legal(mask: np.ndarray, space: Any, random: np.random.Generator) -> np.ndarray:
    """One of each row's legal actions, all equally likely."""
    choices = choices_of(space)
    luck = np.where(legal := flags(mask, sum(choices)), random.random(legal.shape), -1)
    index = np.stack(
        [x.argmax(1) for x in np.split(luck, np.cumsum(choices[:-1], dtype=int), 1)], 1
    )
    return index.reshape(-1, *space.shape) + spaces.integer_range(space)[0]
