"""Runs an agent's policy on observations as users hold them, once or through a `Session`."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.bridge import host
from surefoot.core import masks, spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.nn import RecurrentPolicy
from surefoot.nn.actions import in_own_types
from surefoot.nn.encoder import is_image, subspace
from surefoot.nn.streams import GENERATOR_LOCK


class Predictor(Protocol):
    """What acting needs of an `Agent`."""

    observation_space: Space
    action_space: Space

    @property
    def config(self) -> AgentConfig: ...

    @property
    def policy(self) -> nn.Module: ...

    def inference(self) -> contextlib.AbstractContextManager[None]: ...

    def predict(self, obs: Tree, deterministic: bool = True) -> Any: ...


class Session:
    """Call it with each step's observations, as you would `predict`. Get one from `agent.session`.

    It uses the agent's weights as they are at each call, and changes nothing in its training.
    """

    state: Tensor | None
    """`[num_envs, n]`, or None for a policy with no memory."""

    def __init__(self, agent: Predictor, num_envs: int = 1, deterministic: bool = True) -> None:
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self._agent, self._deterministic = agent, deterministic
        policy, self.state = agent.policy, None
        if isinstance(policy, RecurrentPolicy):
            self.state = policy.initial_state(self.num_envs)

    def __call__(self, obs: Tree) -> Any:
        if self.state is None:
            return self._agent.predict(obs, deterministic=self._deterministic)
        return predict(self._agent, self._advance, obs, self._deterministic)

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


def seen_space(agent: Predictor) -> Space:
    """The observation's entries that the policy reads."""
    keys = agent.config.actor_keys
    if keys and getattr(agent.policy, "masked", False) and masks.MASK not in keys:
        keys = (*keys, masks.MASK)
    return subspace(agent.observation_space, keys)


def predict(agent: Predictor, act: Callable[[Tree], Tree], obs: Tree, deterministic: bool) -> Tree:
    """Actions in the form of `obs`: tensors or NumPy, with its batch axes.

    `act` runs the agent's policy on rows. Entries that the actor does not see may be missing.
    """
    space = seen_space(agent)
    layout, device = spaces.as_tree(space), device_of(agent.policy)
    given: list[Tree] = []
    try:
        tree.map(lambda _, entry: given.append(entry), layout, obs)
        tensors = [host.to_tensor(entry, device) for entry in given]
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ConfigError(
            f"The observation does not have the structure of {space} ({error!r}). Use an env that "
            "gives all that the policy was trained on."
        ) from error
    entries = list(zip(tensors, tree.leaves(layout), strict=True))
    batch = _batch_shape(entries)
    for entry, (_, leaf) in zip(given, entries, strict=True):
        if not is_image(leaf):
            _check_values(host.to_host(entry), leaf)
    rows = tree.unflatten(layout, [x.reshape(batch.numel(), *leaf.shape) for x, leaf in entries])
    if getattr(agent.policy, "masked", False):
        masks.require_choice(host.to_host(rows[masks.MASK]), masks.choices_of(agent.action_space))
    # Random actions use the default generator, which another thread's agent may have.
    with contextlib.nullcontext() if deterministic else GENERATOR_LOCK, agent.inference():
        action = act(rows)
    as_tensors = torch.is_tensor(given[0])
    action = tree.map(lambda x: x.reshape(batch + x.shape[1:]), action)
    action = host.move(action, given[0].device if as_tensors else host.CPU)
    action = in_own_types(agent.policy, action)
    return action if as_tensors else tree.map(lambda x: x.numpy(force=True).copy()[()], action)


def device_of(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), host.CPU)


def _batch_shape(entries: list[tuple[Tensor, spaces.Leaf]]) -> torch.Size:
    """The leading axes that an observation's entries share. Each must fit its space."""
    batches = set()
    for tensor, leaf in entries:
        shape = leaf.shape or ()
        split = tensor.ndim - len(shape)
        if split < 0 or tensor.shape[split:] != shape:
            raise ConfigError(
                f"The observation has shape {tuple(tensor.shape)}, but the agent takes "
                f"{shape}, with or without batch axes before it."
            )
        if is_image(leaf) and tensor.is_floating_point():
            raise ConfigError("The agent takes images as uint8, unscaled, but these are floats.")
        batches.add(tensor.shape[:split])
    if len(batches) > 1:
        raise ConfigError(f"The observation's entries differ in batch shape: {list(batches)}.")
    return batches.pop()


def _check_values(values: np.ndarray, leaf: spaces.Leaf) -> None:
    """Refuse observations that would give an action which looks sound and means nothing."""
    if isinstance(leaf, (Discrete, MultiDiscrete)):
        low, high = spaces.integer_range(leaf)
        if not ((values >= low) & (values <= high)).all():
            raise ConfigError(f"An observation lies outside {leaf}. Pass one of those values.")
    elif values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ConfigError(
            "An observation holds NaN or infinity, so no action for it would mean anything. Check "
            "the sensor or the simulator that gave it."
        )
