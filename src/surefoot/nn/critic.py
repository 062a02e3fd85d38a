"""Action-value functions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surefoot.core.tree import Tree
from surefoot.nn.encoder import Encoder, warn_of_leading_axes
from surefoot.nn.layers import Activation, mlp
from surefoot.nn.symmetry import Symmetry, halves


class Critics(nn.Module):
    """`members` action-value functions on one encoder, computed together. Returns `[members, B]`.

    Actions are `[B, A]` for all, or `[G, B, A]` for G equal groups of consecutive members. With a
    `symmetry`, the mirror images of an observation and an action have their value.
    """

    def __init__(
        self,
        encoder: Encoder,
        action_size: int,
        hidden: Sequence[int],
        *,
        members: int = 2,
        activation: Activation = "relu",
        layer_norm: bool = False,
        symmetry: Symmetry | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.members, self._symmetry = encoder, members, symmetry
        inputs = encoder.features + action_size
        self.body = mlp(
            inputs, hidden, 1, activation=activation, layer_norm=layer_norm, members=members
        )

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        if (symmetry := self._symmetry) is None:
            return self.__values(obs, action)
        actions = torch.cat([action, symmetry.action(action)], -2)
        own, image = halves(self.__values(symmetry.doubled(obs, self.encoder.keys), actions), -1)
        return (own + image) / 2

    def __values(self, obs: Tree, action: Tensor) -> Tensor:
        features = self.encoder(obs)
        if features.ndim > 2:  # it would be taken for the members' axis
            warn_of_leading_axes(self, features)
        if action.ndim == 3 and len(action) > 1:
            action = action[:, None].expand(-1, self.members // len(action), -1, -1).flatten(0, 1)
        return self.body(torch.cat([features.expand(*action.shape[:-1], -1), action], -1))[..., 0]
