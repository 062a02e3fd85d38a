"""Layers, and stacks of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from surefoot.core.machine import require_memory

Activation = Literal["tanh", "relu", "elu", "silu", "gelu"]
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU, "gelu": nn.GELU}


class EnsembleLinear(nn.Module):
    """`members` independent linear layers, computed as one batched product.

    Takes `[members, B, in_features]`, or `[B, in_features]` for all members alike, and returns
    `[members, B, out_features]`.
    """

    def __init__(self, members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.members, self.in_features, self.out_features = members, in_features, out_features
        bound = 1 / math.sqrt(in_features)  # as nn.Linear starts
        weight = torch.empty(members, out_features, in_features)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, out_features).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(x.expand(self.members, -1, -1), self.weight.mT) + self.bias

    def extra_repr(self) -> str:
        return f"{self.members} x ({self.in_features} -> {self.out_features})"


class _EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, features))
        self.bias = nn.Parameter(torch.zeros(members, 1, features))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:]) * self.weight + self.bias


def linear(in_features: int, out_features: int, members: int | None = None) -> nn.Module:
    if members is None:
        return nn.Linear(in_features, out_features)
    return EnsembleLinear(members, in_features, out_features)


def mlp(
    in_features: int,
    hidden: Sequence[int],
    out_features: int | None = None,
    *,
    activation: Activation = "relu",
    layer_norm: bool = False,
    members: int | None = None,
) -> nn.Sequential:
    """Hidden layers with activations, then a linear output layer if `out_features` is given.

    With `members`, that many independent networks, whose output is `[members, B, ...]`.
    """
    sizes = [in_features, *hidden]
    weights = (members or 1) * sum(
        a * b for a, b in itertools.pairwise([*sizes, out_features or 0])
    )
    # Weights, gradients, Adam's two moments and two temporaries, of four bytes each.
    what = f"A network of {weights:,} weights"
    require_memory(24 * weights, what, "Use a smaller net_arch.", to_train=True)
    layers = nn.Sequential()
    for fan_in, fan_out in itertools.pairwise(sizes):
        layers.append(linear(fan_in, fan_out, members))
        if layer_norm:
            layers.append(
                _EnsembleLayerNorm(members, fan_out) if members else nn.LayerNorm(fan_out)
            )
        layers.append(ACTIVATIONS[activation]())
    if out_features is not None:
        layers.append(linear(sizes[-1], out_features, members))
    return layers


def init_orthogonal(module: nn.Module, gain: float) -> None:
    """Give each linear layer within `module` orthogonal weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and not layer.weight.is_meta:
            nn.init.orthogonal_(layer.weight, gain)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move `target`'s parameters the fraction `tau` of the way to `source`'s. Copy its buffers."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)
    for kept, current in zip(target.buffers(), source.buffers(), strict=True):
        kept.copy_(current)
