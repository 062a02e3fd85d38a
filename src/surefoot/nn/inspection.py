"""Checks that a new agent's networks can learn from what they are given."""

import copy
import random
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, warn
from surefoot.core.tree import Tree
from surefoot.nn.encoder import Encoder, channels_in_doubt, is_image
from surefoot.nn.streams import Stream

_LATER_CALLS = 3
_ROUNDING = 1e-4
_OUT_OF_REACH = 3.0  # standard deviations of a new policy's actions


def check_networks(
    modules: Sequence[nn.Module],
    networks: Mapping[str, nn.Module],
    action_space: Space,
    num_envs: int,
) -> None:
    """Refuse, or warn of, networks that cannot learn. Only a new agent is checked: a stored one
    loads as it was saved."""
    encoders = [module for module in modules if isinstance(module, Encoder)]
    for encoder in encoders:
        # Only what the user gave is tried: an algorithm knows what its own modules do.
        if encoder.module is not None and encoder.module in networks.values():
            _require_no_memory(encoder, encoder.module, num_envs)
    for message in dict.fromkeys([*_image_warnings(encoders), *_bound_warnings(action_space)]):
        warn(message)


def _image_warnings(encoders: list[Encoder]) -> list[str]:
    images = [
        (encoder._image_channels, leaf.shape)
        for encoder in encoders
        if encoder.module is None
        for leaf in spaces.by_path(encoder._seen_space).values()
        if is_image(leaf) and leaf.shape is not None and len(leaf.shape) > 2
    ]
    if not images and any(encoder._image_channels != "auto" for encoder in encoders):
        return [
            "image_channels has no effect: no image with channels goes through the built-in "
            "encoder. An image is a uint8 Box with two axes of 8 or more."
        ]
    return [
        f"An image of shape {shape} is read as {shape[-3]} channels of {shape[-2]} x {shape[-1]} "
        f"pixels. If it has {shape[-1]} channels, set image_channels='last' in the config, or on "
        "your own algorithm's Encoder. If it is read rightly, set image_channels='first'."
        for where, shape in images
        if where == "auto" and channels_in_doubt(shape)
    ]


def _bound_warnings(action_space: Space) -> list[str]:
    """A dimension with one bound is not scaled, so a new policy's actions lie around 0."""
    return [
        f"Actions of {leaf} have one bound, far from 0, where a new policy starts. Every action "
        "would be clipped to it, and nothing learnt. Give the Box both bounds, or shift it with "
        "transforms.MapAction."
        for leaf in spaces.by_path(action_space).values()
        if isinstance(leaf, Box)
        and (
            (np.isposinf(leaf.high) & (leaf.low >= _OUT_OF_REACH)).any()
            or (np.isneginf(leaf.low) & (leaf.high <= -_OUT_OF_REACH)).any()
        )
    ]


def _require_no_memory(encoder: Encoder, module: nn.Module, num_envs: int) -> None:
    for rows in sorted({3, max(2, num_envs)}):
        first, later = (_random_batch(encoder, rows, seed) for seed in (0, 1))
        if _remembers(module, first, later):
            raise ConfigError(
                f"The network {type(module).__name__} is recurrent: its features for an "
                "observation depend on those that came before, in earlier calls or earlier rows. "
                "Agents learn from shuffled steps, which would scramble that hidden state. Give "
                "networks no state, and use PPO's recurrent='gru' or transforms.FrameStack."
            )


def _remembers(module: nn.Module, first: Tree, later: Tree) -> bool:
    """Whether reordering some rows of one batch changes the features of others, then or later.

    A hidden state follows its row, so it does. Batch and running statistics ignore the order of
    rows, and dropout, counters and caches come out the same in both trials.
    """
    moved = max(2, len(tree.leaves(first)[0]) - 1)
    reordered = tree.map(lambda x: torch.cat([x[:moved].flip(0), x[moved:]]), first)
    try:
        plain, again, other = (
            _features_of_copy(module, x, later)[moved:].float() for x in (first, first, reordered)
        )
    except Exception:  # it cannot be copied, or takes only real observations: there is no telling
        return False
    noise = 100 * (plain - again).abs().mean() + _ROUNDING * plain.abs().mean()
    return bool((plain - other).abs().mean() > noise)


@torch.no_grad()
def _features_of_copy(module: nn.Module, first: Tree, later: Tree) -> Tensor:
    """What a copy of `module` gives for `first` and then several times for `later`, joined."""
    module = copy.deepcopy(module).eval()
    batches = tree.map(torch.clone, [first, *[later] * _LATER_CALLS])
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with Stream(0, tree.leaves(first)[0].device):
            for parameter in module.parameters():
                if (
                    parameter.is_floating_point() and not parameter.any()
                ):  # zeros would hide a state
                    parameter.normal_(std=0.1)
            return torch.cat([module(batch).clone() for batch in batches])
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _random_batch(encoder: Encoder, rows: int, seed: int) -> Tree:
    """Observations as the encoder's module takes them. Boxes of floats come normalised."""
    generator = np.random.default_rng(seed)

    def draw(leaf: spaces.Leaf, example: Tensor) -> Tensor:
        shape = (rows, *example.shape[1:])
        if example.is_floating_point():
            return host.to_tensor(generator.normal(size=shape), example.device)
        low, high = (spaces.as_tensor_type(x).astype(np.int64) for x in spaces.integer_range(leaf))
        values = generator.integers(low, high, shape, endpoint=True)
        return host.to_tensor(values, example.device).to(example.dtype)

    return tree.map(draw, spaces.as_tree(encoder._seen_space), encoder._example_batch())
