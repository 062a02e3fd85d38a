"""Which actions a network may choose from."""

from gymnasium import Space
from torch import Tensor

from surefoot.core import masks
from surefoot.core.errors import ConfigError
from surefoot.core.masks import MASK
from surefoot.core.tree import Tree
from surefoot.nn.symmetry import Recalled


def has_mask(observation_space: Space, action_space: Space) -> bool:
    """Whether the actions are discrete, and the observation has the entry `action_mask`."""
    if not masks.has_entry(observation_space, action_space):
        return False
    if not masks.masked_choices(observation_space, action_space):
        raise ConfigError(
            f"The entry action_mask must be one array of {sum(masks.choices_of(action_space))} "
            f"flags for {action_space}, but the observation is {observation_space}. Make the env "
            "with action_mask=True, or set mask_actions=False if the entry is no such mask."
        )
    return True


def legal_actions(obs: Tree, count: int) -> Tensor:
    """`[B, count]` bools, from observations that have a mask, or from what is recalled of them."""
    return masks.flags(obs.mask if isinstance(obs, Recalled) else obs[MASK], count)
