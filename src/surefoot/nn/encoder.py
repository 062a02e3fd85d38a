"""From a tree of observations to one feature vector."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, brief, suggest
from surefoot.core.settings import coerce
from surefoot.core.tree import Tree
from surefoot.nn.images import ImageChannels, ImageEncoder, is_image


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


def is_normalized(leaf: Space) -> bool:
    """Whether a `Normalizer` standardises this leaf."""
    return isinstance(leaf, Box) and not is_image(leaf)


class Encoder(nn.Module):
    """Turns the entries `keys` of a batch of observations into `[B, features]`.

    By default vectors are flattened, discrete values become one-hot, images go through a small
    convolutional network, and all are joined in the order of their paths. A `module` replaces all
    that: it takes the observation, or its chosen entries, and returns `[B, features]`.

    `image_channels` says whether an image's channels come before its height and width or after
    them. With `"auto"` they are last if the last axis is shorter than 8.
    """

    def __init__(
        self,
        space: Space,
        keys: Sequence[str] | None = None,
        module: nn.Module | None = None,
        *,
        image_channels: ImageChannels = "auto",
    ) -> None:
        super().__init__()
        self.keys, self.module, self._space = keys, module, subspace(space, keys)
        self._channels = coerce("image_channels", image_channels, ImageChannels)
        if module is not None:
            self.features = self._measure(module)
            return
        leaves = spaces.by_path(self._space)
        self.paths = sorted(leaves)
        parts = [_part(leaves[path], self._channels) for path in self.paths]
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

    def _measure(self, module: nn.Module) -> int:
        """The width of a module's output. It may take Boxes of integers normalised, or raw."""
        if not isinstance(module, nn.Module):
            raise ConfigError(f"networks holds nn.Module objects, not {type(module).__name__}.")
        name, self._normalized = type(module).__name__, False
        try:
            try:
                shape = _output_shape(module, self._example())
            except (RuntimeError, TypeError):
                self._normalized = True
                shape = _output_shape(module, self._example())
        except Exception as error:
            raise ConfigError(
                f"The network {name} fails on a batch from {self._space}: {brief(error)}. It must "
                "take any number of rows, and so keep no recurrent state."
            ) from error
        if len(shape) != 2 or shape[0] != 2:
            raise ConfigError(
                f"The network {name} gave the shape {shape} for 2 observations. It must return "
                "[batch, features]."
            )
        return shape[1]

    def _example(self) -> Tree:
        """Two observations, in the types that the module takes and on its device."""
        device = next((x.device for x in (*self.parameters(), *self.buffers())), host.CPU)

        def example(leaf: spaces.Leaf) -> Tensor:
            rows = host.to_tensor(_nearest_to_zero(leaf), device)
            return rows.float() if self._normalized and is_normalized(leaf) else rows

        return tree.map(example, spaces.as_tree(self._space))


class _Flat(nn.Module):
    def __init__(self, leaf: spaces.Leaf) -> None:
        super().__init__()
        self.features = math.prod(leaf.shape or ())

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.features).float()


class _OneHot(nn.Module):
    source: Tensor
    value: Tensor

    def __init__(self, leaf: spaces.Leaf) -> None:
        super().__init__()
        source, value = spaces.one_hot_code(leaf)
        self.features, self.width = len(value), math.prod(leaf.shape or ())
        self.register_buffer("source", torch.tensor(source), persistent=False)
        self.register_buffer("value", torch.tensor(value), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], self.width)[:, self.source] == self.value).float()


def _part(leaf: spaces.Leaf, channels: ImageChannels) -> _Flat | _OneHot | ImageEncoder:
    if isinstance(leaf, (Discrete, MultiDiscrete)):
        return _OneHot(leaf)
    return ImageEncoder(leaf, channels) if isinstance(leaf, Box) and is_image(leaf) else _Flat(leaf)


def _nearest_to_zero(leaf: spaces.Leaf) -> np.ndarray:
    """Two rows of zeros. Integers stay within their space, since they may be indices."""
    zeros = spaces.zeros(leaf, 2)
    return zeros if zeros.dtype.kind == "f" else zeros.clip(*spaces.integer_range(leaf))


@torch.no_grad()
def _output_shape(module: nn.Module, batch: Tree) -> tuple[int, ...]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        return tuple(module.eval()(batch).shape)
    finally:
        for part, training in modes:
            part.training = training
