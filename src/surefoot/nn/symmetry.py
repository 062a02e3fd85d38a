"""Networks that treat left and right alike, by averaging over an input and its mirror image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.nn.actions import ActionMap
from surefoot.tasks.task import Reflection, Reflections


class Recalled(NamedTuple):
    """What a `Recurrent` makes of some observations and their past, as `[B, features]`."""

    own: Tensor
    image: Tensor | None = None
    """The same for their mirror images, if it has a symmetry."""
    mask: Tensor | None = None
    """Their entry `action_mask`, if they have one."""


class _Reflector(nn.Module):
    """Entry i of an image is the entry `source[i]` of the original, times `sign[i]`."""

    source: Tensor
    sign: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.rank = len(shape)
        self.register_buffer("source", torch.arange(math.prod(shape)))
        self.register_buffer("sign", torch.ones(math.prod(shape), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(math.prod(x.shape[: x.ndim - self.rank]), self.source.shape[0])
        return (rows.index_select(1, self.source) * self.sign).to(x.dtype).reshape(x.shape)

    def load(self, reflection: Reflection) -> None:
        self.source.copy_(torch.tensor(reflection.source))
        self.sign.copy_(torch.tensor(reflection.sign))


class Symmetry(nn.Module):
    """An env's mirror, for tensors with any leading axes.

    `policy_for` makes one if `config.symmetry` is set. To do that yourself, make one in `build`,
    and give it to `Actor`, `Policy`, and `Critics` or `Invariant`. The agent fills in its env's
    mirror, and that is saved with the weights. Where the env has none, it changes nothing.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        leaves = spaces.by_path(observation_space)
        self._index = {path: index for index, path in enumerate(sorted(leaves))}
        self._leaves = nn.ModuleList(_Reflector(leaves[path].shape or ()) for path in self._index)
        self._action = _Reflector((ActionMap(action_space).size,))

    def observation(self, obs: Tree) -> Tree:
        """The image of an observation or of some of its entries, normalised or not."""
        leaves = tree.paths(obs).items()
        return tree.unflatten(obs, [self._leaves[self._index[path]](x) for path, x in leaves])

    def action(self, action: Tensor) -> Tensor:
        """The image of flat actions."""
        return self._action(action)

    def spread(self, spread: Tensor) -> Tensor:
        """The image of a magnitude for each entry of an action, which keeps its sign."""
        return spread[..., self._action.source]

    def doubled(self, obs: Tree, keys: Sequence[str] | None = None) -> Tree:
        """A batch, or its entries `keys`, with its image after it."""
        if isinstance(obs, Recalled):
            if obs.image is None:
                raise ConfigError("A symmetric network's Recurrent needs the symmetry too.")
            return Recalled(torch.cat([obs.own, obs.image]))
        obs = obs if keys is None else {key: obs[key] for key in keys}
        return tree.map(lambda x, image: torch.cat([x, image]), obs, self.observation(obs))


def set_mirror(symmetry: Symmetry, mirror: Reflections) -> None:
    """Give a `Symmetry` the mirror of an env."""
    for path, leaf in zip(symmetry._index, symmetry._leaves, strict=True):
        assert isinstance(leaf, _Reflector)
        leaf.load(mirror.observation[path])
    symmetry._action.load(mirror.action)


def halves(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Split the results for a doubled batch into those for the batch and for its image."""
    own, image = x.unflatten(axis, (2, -1)).unbind(axis - 1 if axis < 0 else axis)
    return own, image


class Invariant(nn.Module):
    """A function of observations, such as a value, that is the same for their images.

    `keys` are the entries that `module` reads, if it does not read all.
    """

    def __init__(
        self, module: nn.Module, symmetry: Symmetry, keys: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.module, self.symmetry, self.keys = module, symmetry, keys

    def forward(self, obs: Tree) -> Tensor:
        own, image = halves(self.module(self.symmetry.doubled(obs, self.keys)), 0)
        return (own + image) / 2
