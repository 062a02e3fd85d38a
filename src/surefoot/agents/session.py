"""`Session`: an agent's policy at work in some slots, with whatever it remembers of each."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from surefoot.agents.prediction import device_of, predict
from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.nn import RecurrentPolicy
from surefoot.nn.streams import TURN

if TYPE_CHECKING:
    from surefoot.agents.agent import AnyAgent


class Session:
    """Call it with each step's observations, as you would `predict`. Get one from `agent.session`.

    It uses the agent's weights as they are at each call, and changes nothing in its training.
    """

    state: Tensor | None
    """`[num_envs, n]`, or None for a policy with no memory."""

    def __init__(self, agent: "AnyAgent", num_envs: int = 1, deterministic: bool = True) -> None:
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self._agent, self._deterministic = agent, deterministic
        policy, self.state = agent.policy, None
        if isinstance(policy, RecurrentPolicy):
            self.state = policy.initial_state(self.num_envs)

    def __call__(self, obs: Tree) -> Any:
        agent, deterministic = self._agent, self._deterministic
        if self.state is None:
            return agent.predict(obs, deterministic=deterministic)
        space, keys = agent.observation_space, agent.config.actor_keys
        with contextlib.nullcontext() if deterministic else TURN, agent.inference():
            return predict(agent.policy, space, keys, obs, self._advance)

    def reset(self, mask: Any = None) -> None:
        """Forget in the slots where `mask` is true, or in all. Call it as episodes begin."""
        mask = torch.ones(self.num_envs, dtype=torch.bool) if mask is None else mask
        mask = torch.atleast_1d(host.to_tensor(mask, device_of(self._agent.policy)))
        if mask.dtype != torch.bool or mask.shape != (self.num_envs,):
            raise ConfigError(
                f"mask must be bool of shape ({self.num_envs},), with one entry a slot, not "
                f"{mask.dtype} of shape {tuple(mask.shape)}."
            )
        if self.state is not None:
            self.state = self.state.masked_fill(mask[:, None], 0)

    def _advance(self, rows: Tree) -> Tree:
        if (count := len(tree.leaves(rows)[0])) != self.num_envs:
            raise ConfigError(
                f"This session remembers {self.num_envs} slots, but was given {count} "
                f"observations. Give it one step at a time, or use agent.session({count})."
            )
        action, self.state = self._agent.policy(rows, self.state, self._deterministic)
        return action
