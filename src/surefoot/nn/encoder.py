"""From a tree of observations to one feature vector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, brief, suggest
from surefoot.core.tree import Tree


def subspace(space: Space, keys: Sequence[str] | None) -> Space:
    """The entries `keys` of a dict space, or the whole space for None."""
    if keys is None:
        return space
    if not isinstance(space, Dict) or not keys:
        raise ConfigError(
            f"actor_keys and critic_keys choose one or more entries of a dict observation, but "
            f"they are {list(keys)} and the observation is {space}. Leave them out."
        )
    for key in keys:
        if key not in space.spaces:
            raise ConfigError(f"The observation has no entry {key!r}. {suggest(key, space.spaces)}")
    return Dict({key: space[key] for key in keys})


def is_image(leaf: Space) -> bool:
    """A uint8 Box with at least two long axes."""
    long_axes = sum(size >= 8 for size in leaf.shape or ())
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and long_axes >= 2


class Encoder(nn.Module):
    """Turns the entries `keys` of a batch of observations into `[B, features]`.

    By default vectors are flattened, discrete values become one-hot, images go through a small
    convolutional network, and all are joined in the order of their paths. A `module` replaces all
    that: it takes the observation, or its chosen entries, and returns `[B, features]`.
    """

    def __init__(
        self, space: Space, keys: Sequence[str] | None = None, module: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.keys, self.module = keys, module
        space = subspace(space, keys)
        if module is not None:
            self.features = _output_width(module, space)
            return
        leaves = tree.paths(spaces.as_tree(space))
        self.paths = sorted(leaves)
        parts = [_part(leaves[path]) for path in self.paths]
        self.parts = nn.ModuleList(parts)
        self.features = sum(part.features for part in parts)

    def forward(self, obs: Tree) -> Tensor:
        if self.keys is not None:
            obs = {key: obs[key] for key in self.keys}
        if self.module is not None:
            return self.module(obs)
        leaves = tree.paths(obs)
        features = [part(leaves[path]) for path, part in zip(self.paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class _Flat(nn.Module):
    def __init__(self, leaf: Any) -> None:
        super().__init__()
        self.features = math.prod(leaf.shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.features).float()


class _OneHot(nn.Module):
    source: Tensor
    value: Tensor

    def __init__(self, leaf: Any) -> None:
        super().__init__()
        source, value = spaces.one_hot_code(leaf)
        self.features, self.width = len(value), math.prod(leaf.shape)
        self.register_buffer("source", torch.tensor(source), persistent=False)
        self.register_buffer("value", torch.tensor(value), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], self.width)[:, self.source] == self.value).float()


class _Image(nn.Module):
    """The network of Mnih et al. (2015), with smaller kernels for images under 36 pixels a side.

    Channels are last if the last axis is shorter than 8, else first. Other axes, such as a stack
    of frames, join the channels.
    """

    features = 256

    def __init__(self, leaf: Any) -> None:
        super().__init__()
        self.channels_last = leaf.shape[-1] < 8
        self.size = tuple(leaf.shape[-3:-1] if self.channels_last else leaf.shape[-2:])
        self.channels = math.prod(leaf.shape) // math.prod(self.size)
        self.scale = 1 / max(1, int(leaf.high.max()))
        large = min(self.size) >= 36
        shapes = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        self.layers = nn.Sequential()
        channels, size = self.channels, np.array(self.size)
        for width, kernel, stride, padding in shapes if large else [(16, 3, 2, 1), (32, 3, 2, 1)]:
            self.layers.extend([nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU()])
            channels, size = width, (size + 2 * padding - kernel) // stride + 1
        flat = channels * int(size.prod())
        self.layers.extend([nn.Flatten(), nn.Linear(flat, self.features), nn.ReLU()])

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.channels_last else x
        return self.layers(x.reshape(x.shape[0], self.channels, *self.size).float() * self.scale)


def _part(leaf: Space) -> _Flat | _OneHot | _Image:
    if isinstance(leaf, (Discrete, MultiDiscrete)):
        return _OneHot(leaf)
    return _Image(leaf) if is_image(leaf) else _Flat(leaf)


def _output_width(module: nn.Module, space: Space) -> int:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"networks holds nn.Module objects, not {type(module).__name__}.")
    device = next((p.device for p in module.parameters()), "cpu")
    sample = tree.map(lambda x: torch.tensor(x).to(device), spaces.zeros(space, 2))
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            shape = tuple(module.eval()(sample).shape)
    except Exception as error:
        raise ConfigError(
            f"The network {type(module).__name__} fails on a batch from {space}: {brief(error)}"
        ) from error
    finally:
        for part, training in modes:
            part.training = training
    if len(shape) != 2 or shape[0] != 2:
        raise ConfigError(
            f"The network {type(module).__name__} gave the shape {shape} for 2 observations. It "
            "must return [batch, features]."
        )
    return shape[1]
