"""From a tree of observations to one feature vector, and the checks on a user's own network."""

import copy
import math
import random
from collections.abc import Collection, Sequence
from typing import Literal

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
from surefoot.nn.streams import Stream

ImageChannels = Literal["auto", "first", "last"]

_PRIVILEGED = {"privileged", "privileged_state"}
_SHORTEST_SIDE = 8
_LATER_CALLS = 3
_ROUNDING = 1e-4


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


def without_privileged(space: Space) -> tuple[str, ...] | None:
    """The keys that an actor sees unless it is told others. None if nothing is to be kept from it.

    A robot cannot sense `privileged`, which Playground calls `privileged_state`.
    """
    hidden = [path for path in spaces.by_path(space) if _PRIVILEGED.intersection(path.split("/"))]
    if not hidden:
        return None
    entries = space.spaces if isinstance(space, Dict) else {}
    keys = tuple(key for key in entries if key not in _PRIVILEGED)
    if not keys or any(path.split("/")[0] not in _PRIVILEGED for path in hidden):
        raise ConfigError(
            f"An actor sees {hidden[0]!r} only if actor_keys says so, and it cannot be left out of "
            "this observation. Make it one entry of a dict, beside what the robot senses, or "
            "choose the actor's entries with actor_keys."
        )
    return keys


def is_image(leaf: Space) -> bool:
    """A uint8 Box with at least two long axes."""
    long_axes = sum(size >= _SHORTEST_SIDE for size in leaf.shape or ())
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and long_axes >= 2


def is_normalized(leaf: Space) -> bool:
    """Whether a `Normalizer` standardises this leaf."""
    return isinstance(leaf, Box) and not is_image(leaf)


class Encoder(nn.Module):
    """Turns the entries `keys` of a batch of observations into `[B, features]`.

    By default vectors are flattened, discrete values become one-hot, images go through a small
    convolutional network, and all are joined in the order of their paths. A `module` replaces all
    that: it takes the observation, or its chosen entries, and returns `[B, features]`.

    `image_channels` says whether an image's channels come before its height and width or after
    them. With `"auto"` they are the axis that is too short for a side, or that is no side of a
    square, or that is the shortest.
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
            self.features = self._probe(module)
            return
        leaves = spaces.by_path(self._seen_space)
        if not leaves:
            raise ConfigError(f"The observation {space} is empty. Give it an entry to learn from.")
        self.paths = sorted(leaves)
        self._batch_ndim = len(leaves[self.paths[0]].shape or ()) + 1
        parts = [_leaf_encoder(leaves[path], self._image_channels) for path in self.paths]
        self.parts = nn.ModuleList(parts)
        self.features = sum(part.features for part in parts)

    def forward(self, obs: Tree) -> Tensor:
        if self.keys is not None:
            obs = {key: obs[key] for key in self.keys}
        if self.module is not None:
            output = self.module(tree.map(torch.clone, obs) if self._writes_to_input else obs)
            if output.ndim > 2:
                raise _leading_axes(output.shape[:-1])
            return output
        leaves = tree.paths(obs)
        first = leaves[self.paths[0]]
        if first.ndim > self._batch_ndim:
            raise _leading_axes(first.shape[: first.ndim - self._batch_ndim + 1])
        features = [part(leaves[path]) for path, part in zip(self.paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)

    def _probe(self, module: nn.Module) -> int:
        """Run a user's module, and return the width of its output.

        This also finds out whether it writes to its input, and whether it needs Boxes of integers
        as floats, which is how a normaliser gives them.
        """
        if not isinstance(module, nn.Module):
            raise ConfigError(f"networks holds nn.Module objects, not {type(module).__name__}.")
        name, self._takes_floats = type(module).__name__, False
        try:
            try:
                output, self._writes_to_input = _try_out(module, self._example_batch())
            except (RuntimeError, TypeError):
                self._takes_floats = True
                output, self._writes_to_input = _try_out(module, self._example_batch())
        except Exception as error:
            raise ConfigError(
                f"The network {name} fails on a batch from {self._seen_space}: {brief(error)}. "
                "It must take any number of rows, with floats as float32, and keep no recurrent "
                "state."
            ) from error
        shape = tuple(output.shape)
        if len(shape) != 2 or shape[0] != 2:
            raise ConfigError(
                f"The network {name} gave the shape {shape} for 2 observations. It must return "
                "[batch, features]."
            )
        if output.dtype == torch.float64:
            raise ConfigError(
                f"The network {name} returns float64, but the layers after it take float32. End "
                "its forward with .float()."
            )
        return shape[1]

    def _example_batch(self) -> Tree:
        """Two observations, in the types that the module takes and on its device."""
        device = next((x.device for x in (*self.parameters(), *self.buffers())), host.CPU)

        def example(leaf: spaces.Leaf) -> Tensor:
            rows = host.to_tensor(_nearest_to_zero(leaf), device)
            return rows.float() if self._takes_floats and is_normalized(leaf) else rows

        with torch.inference_mode(False):  # within it, tensors do not count writes
            return tree.map(example, spaces.as_tree(self._seen_space))


class _Flat(nn.Module):
    def __init__(self, leaf: spaces.Leaf) -> None:
        super().__init__()
        self.features = math.prod(leaf.shape or ())

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.features).float()


class _OneHot(nn.Module):
    """Each feature says whether the entry `source` of a leaf equals `value`."""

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


class _ConvNet(nn.Module):
    """The network of Mnih et al. (2015), with smaller kernels for images under 36 pixels a side.

    Any axes but height and width, such as a stack of frames, join the channels.
    """

    features = 256

    def __init__(self, leaf: Box, where: ImageChannels) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.channels_last = len(leaf.shape) > 2 and _has_channels_last(leaf.shape, where)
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


def _has_channels_last(shape: tuple[int, ...], where: ImageChannels) -> bool:
    if where != "auto":
        return where == "last"
    first, middle, last = shape[-3:]
    if min(first, last) < _SHORTEST_SIDE:
        return last < _SHORTEST_SIDE
    if middle == last != first or first < min(middle, last):
        return False
    if first == middle != last or last < min(first, middle):
        return True
    raise ConfigError(
        f"An image of shape {shape} could have {first} channels or {last}. Set image_channels to "
        "'first' or 'last', in the config or on your own Encoder."
    )


def check_encoders(
    modules: Sequence[nn.Module], networks: Collection[nn.Module], num_envs: int
) -> None:
    """Refuse the encoders among a new agent's modules that cannot learn."""
    encoders = [module for module in modules if isinstance(module, Encoder)]
    batch_sizes = {3, max(2, num_envs)}
    for encoder in encoders:
        # Only what the user gave is tried: an algorithm knows what its own modules do.
        if encoder.module in networks and any(_remembers(encoder, x) for x in batch_sizes):
            raise ConfigError(
                f"The network {type(encoder.module).__name__} is recurrent: its features for an "
                "observation depend on those that came before, in earlier calls or earlier rows. "
                "Agents learn from shuffled steps, which would scramble that hidden state. Give "
                "networks no state, and use PPO's recurrent='gru' or transforms.FrameStack."
            )
    has_channels = any(isinstance(x, _ConvNet) and len(x.shape) > 2 for x in modules)
    if not has_channels and any(encoder._image_channels != "auto" for encoder in encoders):
        raise ConfigError(
            "image_channels would have no effect: no image with channels goes through the built-in "
            "encoder. An image is a uint8 Box with two axes of 8 or more. Leave it out."
        )


def _leaf_encoder(leaf: spaces.Leaf, channels: ImageChannels) -> _Flat | _OneHot | _ConvNet:
    if isinstance(leaf, (Discrete, MultiDiscrete)):
        return _OneHot(leaf)
    return _ConvNet(leaf, channels) if isinstance(leaf, Box) and is_image(leaf) else _Flat(leaf)


def _leading_axes(axes: torch.Size) -> ConfigError:
    return ConfigError(
        f"An Encoder takes one batch axis, but was given the axes {tuple(axes)}. Flatten a "
        "rollout first: tree.map(lambda x: x.flatten(0, 1), obs)."
    )


def _nearest_to_zero(leaf: spaces.Leaf) -> np.ndarray:
    """Two rows of zeros. Integers stay within their space, since they may be indices."""
    zeros = spaces.zeros(leaf, 2)
    return zeros if zeros.dtype.kind == "f" else zeros.clip(*spaces.integer_range(leaf))


@torch.no_grad()
def _try_out(module: nn.Module, batch: Tree) -> tuple[Tensor, bool]:
    """A module's output, and whether it writes to its input, as `x /= 255` does."""
    versions = [x._version for x in tree.leaves(batch)]
    modes = [(part, part.training) for part in module.modules()]
    try:
        output = module.eval()(tree.map(lambda x: x, batch))  # new containers, the same tensors
        return output.detach(), versions != [x._version for x in tree.leaves(batch)]
    finally:
        for part, training in modes:
            part.training = training


def _remembers(encoder: Encoder, rows: int) -> bool:
    """Whether reordering some rows of one batch changes the features of others, then or later.

    A hidden state follows its row, so it does. Batch and running statistics ignore the order of
    rows, and dropout, counters and caches come out the same in both trials.
    """
    first, later = (_random_batch(encoder, rows, seed) for seed in (0, 1))
    moved = max(2, rows - 1)
    reordered = tree.map(lambda x: torch.cat([x[:moved].flip(0), x[moved:]]), first)
    try:
        plain, again, other = (
            _features_of_copy(encoder, x, later)[moved:] for x in (first, first, reordered)
        )
    except Exception:  # it cannot be copied, or takes only real observations: there is no telling
        return False
    noise = 100 * (plain - again).abs().mean() + _ROUNDING * plain.abs().mean()
    return bool((plain - other).abs().mean() > noise)


@torch.no_grad()
def _features_of_copy(encoder: Encoder, first: Tree, later: Tree) -> Tensor:
    """What a copy of the encoder's module gives for `first`, and then several times for `later`."""
    assert encoder.module is not None
    module = copy.deepcopy(encoder.module).eval()
    batches = tree.map(torch.clone, [first, *[later] * _LATER_CALLS])
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with Stream(0, tree.leaves(first)[0].device):
            for parameter in module.parameters():
                if parameter.is_floating_point() and not parameter.any():
                    parameter.normal_(std=0.1)  # zeros would hide a state
            return torch.cat([module(batch).clone() for batch in batches]).float()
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
