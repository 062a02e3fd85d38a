"""Runs a policy on observations as users hold them, and answers in kind."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import nn

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, warn
from surefoot.core.tree import Tree
from surefoot.nn.actions import in_own_types
from surefoot.nn.encoder import subspace
from surefoot.nn.images import is_image


def predict(
    policy: nn.Module,
    space: Space,
    keys: Sequence[str] | None,
    obs: Tree,
    act: Callable[[Tree], Tree],
) -> Tree:
    """`act` runs `policy` on a batch. Entries outside `keys`, which the actor does not see, may be
    missing from `obs`."""
    space = subspace(space, keys)
    leaf_spaces, device = spaces.as_tree(space), device_of(policy)
    try:
        given = tree.leaves(tree.map(lambda _, x: _Held(x), leaf_spaces, obs))
        tensors = [host.to_tensor(held.value, device) for held in given]
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ConfigError(
            f"The observation does not have the structure of {space} ({error!r}). Use an env that "
            "gives all that the policy was trained on."
        ) from error
    batches = set()
    for tensor, leaf in zip(tensors, tree.leaves(leaf_spaces), strict=True):
        split = tensor.ndim - len(leaf.shape)
        if split < 0 or tensor.shape[split:] != leaf.shape:
            raise ConfigError(
                f"The observation has shape {tuple(tensor.shape)}, but the agent takes "
                f"{leaf.shape}, with or without batch axes before it."
            )
        if is_image(leaf) and tensor.is_floating_point():
            raise ConfigError("The agent takes images as uint8, unscaled, but these are floats.")
        batches.add(tensor.shape[:split])
    if len(batches) > 1:
        raise ConfigError(f"The observation's entries differ in batch shape: {list(batches)}.")
    (batch,) = batches
    rows = tree.map(
        lambda leaf, x: x.reshape(batch.numel(), *leaf.shape),
        leaf_spaces,
        tree.unflatten(leaf_spaces, tensors),
    )
    action = act(rows)
    if device == host.CPU:  # elsewhere, looking at values would make the device wait
        shows_nan = all(x.is_floating_point() for x in tree.leaves(action))
        for tensor, leaf in zip(tensors, tree.leaves(leaf_spaces), strict=True):
            _warn_of_strays(tensor.numpy(force=True), leaf, shows_nan)
    first = given[0].value
    action = tree.map(lambda x: x.reshape(batch + x.shape[1:]), action)
    action = host.move(action, first.device if torch.is_tensor(first) else host.CPU)
    action = in_own_types(policy, action)
    if torch.is_tensor(first):
        return action
    return tree.map(lambda x: x.numpy(force=True).copy()[()], action)


def _warn_of_strays(values: np.ndarray, leaf: spaces.Leaf, shows_nan: bool) -> None:
    """Of observations that would give an action which looks sound and means nothing."""
    if isinstance(leaf, (Discrete, MultiDiscrete)):
        low, high = spaces.integer_range(leaf)
        if not ((values >= low) & (values <= high)).all():
            warn(f"An observation lies outside {leaf}. The agent sees it as none of those values.")
    elif not shows_nan and values.dtype.kind == "f" and np.isnan(values).any():
        warn("An observation holds NaN, so the action chosen for it means nothing.")


def device_of(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), host.CPU)


class _Held:
    """Keeps a list of numbers from being taken for a tree."""

    def __init__(self, value: Tree) -> None:
        self.value = value
