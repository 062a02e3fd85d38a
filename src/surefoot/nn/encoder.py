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
from surefoot.core.errors import ConfigError, brief, suggest, warn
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


def warn_of_leading_axes(module: nn.Module, given: Tensor) -> None:
    warn(
        f"{type(module).__name__} takes one batch axis, but was given a tensor of shape "
        f"{tuple(given.shape)}, and may mix its axes up. Flatten a rollout first: "
        "tree.map(lambda x: x.flatten(0, 1), obs)."
    )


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
        self.keys, self.module, self._seen_space = keys, module, subspace(space, keys)
        self._image_channels = coerce("image_channels", image_channels, ImageChannels)
        if module is not None:
            self.features = self.__measure(module)
            return
        leaves = spaces.by_path(self._seen_space)
        if not leaves:
            raise ConfigError(f"The observation {space} is empty. Give it an entry to learn from.")
        self.paths = sorted(leaves)
        self.__rank = len(leaves[self.paths[0]].shape or ())
        parts = [_part(leaves[path], self._image_channels) for path in self.paths]
        self.parts = nn.ModuleList(parts)
        self.features = sum(part.features for part in parts)

    def forward(self, obs: Tree) -> Tensor:
        if self.keys is not None:
            obs = {key: obs[key] for key in self.keys}
        if self.module is not None:
            return self.module(tree.map(torch.clone, obs) if self.__writes else obs)
        leaves = tree.paths(obs)
        if leaves[self.paths[0]].ndim > self.__rank + 1:
            warn_of_leading_axes(self, leaves[self.paths[0]])
        features = [part(leaves[path]) for path, part in zip(self.paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def __measure(self, module: nn.Module) -> int:
        """The width of a module's output. It may take Boxes of integers normalised, or raw."""
        if not isinstance(module, nn.Module):
            raise ConfigError(f"networks holds nn.Module objects, not {type(module).__name__}.")
        name, self.__normalized = type(module).__name__, False
        try:
            try:
                shape, self.__writes = _try_out(module, self._example_batch())
            except (RuntimeError, TypeError):
                self.__normalized = True
                shape, self.__writes = _try_out(module, self._example_batch())
        except Exception as error:
            raise ConfigError(
                f"The network {name} fails on a batch from {self._seen_space}: {brief(error)}. "
                "It must take any number of rows, with floats as float32, and keep no recurrent "
                "state."
            ) from error
        if len(shape) != 2 or shape[0] != 2:
            raise ConfigError(
                f"The network {name} gave the shape {shape} for 2 observations. It must return "
                "[batch, features]."
            )
        return shape[1]

    def _example_batch(self) -> Tree:
        """Two observations, in the types that the module takes and on its device."""
        device = next((x.device for x in (*self.parameters(), *self.buffers())), host.CPU)

        def example(leaf: spaces.Leaf) -> Tensor:
            rows = host.to_tensor(_nearest_to_zero(leaf), device)
            return rows.float() if self.__normalized and is_normalized(leaf) else rows

        with torch.inference_mode(False):  # within it, tensors do not count writes
            return tree.map(example, spaces.as_tree(self._seen_space))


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
def _try_out(module: nn.Module, batch: Tree) -> tuple[tuple[int, ...], bool]:
    """The shape of a module's output, and whether it writes to its input, as `x /= 255` does."""
    versions = [x._version for x in tree.leaves(batch)]
    modes = [(part, part.training) for part in module.modules()]
    try:
        shape = tuple(module.eval()(tree.map(lambda x: x, batch)).shape)
        return shape, versions != [x._version for x in tree.leaves(batch)]
    finally:
        for part, training in modes:
            part.training = training
