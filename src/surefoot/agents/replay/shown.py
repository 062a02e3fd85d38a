"""The demonstrations that a replay buffer keeps beside an agent's own steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from surefoot.agents.demonstrations import Demonstrations
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree


def as_columns(steps: Demonstrations, encode: Callable[[Tree], Tree]) -> dict[str, Tree]:
    """As a buffer's rows. `starts` are those that say where their step led."""
    if steps.reward is None or steps.terminated is None:
        raise ConfigError(
            "To learn values from demonstrations takes their reward and terminated, and truncated "
            "too if episodes were cut short. Give those, or clone the actions with BC."
        )
    rows = torch.arange(len(steps))
    ends = steps.terminated | (rows == len(steps) - 1)
    ends = ends if steps.truncated is None else ends | steps.truncated
    next_obs, is_whole = steps.final_obs, torch.ones_like(ends)
    if next_obs is None:
        next_obs = tree.map(lambda x: x[torch.where(ends, rows, rows + 1)], steps.obs)
        is_whole = ~ends | steps.terminated
    goes_on = ~ends & is_whole.roll(-1) & _equal_rows(next_obs, steps.obs)
    if not is_whole.any():
        raise ConfigError("No step of these demonstrations says where it led. Give final_obs.")
    return {
        "obs": steps.obs,
        "next_obs": next_obs,
        "action": encode(steps.action),
        "reward": steps.reward.float(),
        "terminated": steps.terminated,
        "successor": torch.where(goes_on, rows + 1, -1),
        "starts": rows[is_whole],
    }


def _equal_rows(led_to: Tree, obs: Tree) -> Tensor:
    """Whether each step led to the next row's observation."""
    same = tree.map(lambda a, b: (a == b.roll(-1, 0)).reshape(len(a), -1).all(1), led_to, obs)
    return torch.stack(tree.leaves(same)).all(0)
