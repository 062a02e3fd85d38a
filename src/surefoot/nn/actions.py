"""Between a network's flat actions and an env's."""

import math
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple
from torch import Tensor, nn

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree

_UNBOUNDED_FLOAT = 1e30  # some envs write float32's largest value for infinity
_UNBOUNDED_SPAN = 2**31 - 1  # Gymnasium writes an integer type's limits for infinity
_OUT_OF_REACH = 3.0  # standard deviations of a new policy's actions


class ActionMap(nn.Module):
    """Turns flat actions `[..., size]` into the env's structure, shapes and units.

    A flat action holds real numbers, then choices, then bits:

    - A Box of floats or integers takes real numbers. ±1 become its bounds, and the result is
      clipped to them. A dimension that lacks a bound is not scaled. Integers are rounded, and
      each gets an equal share of the range.
    - Discrete and MultiDiscrete take choices: indices from 0, which are shifted to `start`.
    - MultiBinary and a Box of bools take bits.

    The results are float32 or int64.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor
    _origin: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape = tuple(space.shape or ())
        self.reals, self.bits, self.bounded = 0, 0, True
        self.choices: list[int] = []
        """The number of options in each choice."""
        self._parts: nn.ModuleList | None = None
        self._exact_bounds: list[np.ndarray] = []
        """The float64 bounds, if no float32 lies between them, as between 0.1 and 0.1."""
        if isinstance(space, (Dict, Tuple)):
            self._add_parts(space)
        else:
            self._add_leaf(spaces.as_tree(space))
        self.size = self.reals + len(self.choices) + self.bits
        self.continuous = self.size == self.reals

    def forward(self, action: Tensor) -> Tree:
        if self._parts is not None:
            pieces = zip(self._parts, action.split(self._sizes, -1), strict=True)
            mapped = [part(piece) for part, piece in pieces]
            return tree.map(mapped.__getitem__, self._places)
        if not self.continuous:
            action = action.long() + self.low
            if self._fixed_bits:
                action = torch.minimum(action, self.high)
        else:
            action = torch.addcmul(self.center, action, self.radius).clamp(self.low, self.high)
            if self._rounds:
                action = action.floor().long() + self._origin
        return action.reshape(action.shape[:-1] + self.shape)

    def inverse(self, action: Tree) -> Tensor:
        """The flat actions that give these, in the type of a distribution's samples."""
        if self._parts is not None:
            pieces: dict[int, Tensor] = {}
            tree.map(pieces.__setitem__, self._places, action)
            parts = cast(Iterable[ActionMap], self._parts)
            return torch.cat([x.inverse(pieces[i]).float() for i, x in enumerate(parts)], -1)
        action = action.reshape(*action.shape[: action.ndim - len(self.shape)], self.size)
        if not self.continuous:
            return (action.long() - self.low).to(torch.float32 if self.bits else torch.int64)
        if self._rounds:  # to the middle of the integer's share
            action = action.long() - self._origin + 0.5
        return torch.where(self.radius > 0, (action.float() - self.center) / self.radius, 0)

    def _in_own_types(self, action: Tree) -> Tree:
        if self._parts is not None:
            parts = list(self._parts)
            return tree.map(lambda place, x: parts[place]._in_own_types(x), self._places, action)  # type: ignore[operator]
        if self._exact_bounds and action.is_cpu:  # no other device is given float64
            return action.double().clamp(*map(torch.tensor, self._exact_bounds))
        return action if self._own_type is None else action.to(self._own_type)

    def _add_parts(self, space: Space) -> None:
        """Lay the leaves side by side: by kind, and then by path, so key order is of no account."""
        parts = {path: ActionMap(leaf) for path, leaf in spaces.by_path(space).items()}
        order = sorted(parts, key=lambda p: (bool(parts[p].bits), bool(parts[p].choices), p))
        self._parts = nn.ModuleList(parts[path] for path in order)
        self._sizes = [parts[path].size for path in order]
        self._places = tree.unflatten(spaces.as_tree(space), map(order.index, parts))
        for part in map(parts.__getitem__, order):
            self.reals, self.bits = self.reals + part.reals, self.bits + part.bits
            self.choices, self.bounded = self.choices + part.choices, self.bounded and part.bounded

    def _add_leaf(self, leaf: spaces.Leaf) -> None:
        low, high = (bound.ravel() for bound in spaces.integer_range(leaf))
        dtype = np.dtype(leaf.dtype)
        self._rounds = dtype.kind != "f"
        self._fixed_bits = dtype.kind == "b" and bool((low == high).any())
        if dtype.kind == "f":
            values = self._scale_floats(low, high)
        elif (low > np.iinfo(np.int64).max).any():
            raise ConfigError(
                f"Actions of {leaf} do not fit in int64. Shift them with transforms.MapAction."
            )
        else:
            low, high = (spaces.as_tensor_type(bound).astype(np.int64) for bound in (low, high))
            if isinstance(leaf, MultiBinary) or dtype.kind == "b":
                self.bits, values = len(low), _index_range(low, high)
            elif isinstance(leaf, Box):
                values = self._scale_integers(low, high)
            else:
                self.choices, values = (high - low + 1).tolist(), _index_range(low, high)
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(spaces.as_tensor_type(value)), False)
        given = np.int64 if self._rounds else np.float32
        contained = isinstance(leaf, MultiBinary) or np.can_cast(given, dtype)
        self._own_type: torch.dtype | None = None if contained else getattr(torch, dtype.name)

    def _scale_floats(self, low: np.ndarray, high: np.ndarray) -> dict[str, np.ndarray]:
        largest = np.finfo(np.float16).max if low.dtype == np.float16 else math.inf
        low, high = low.astype(np.float64), high.astype(np.float64)
        bounded = (low > -_UNBOUNDED_FLOAT) & (high < _UNBOUNDED_FLOAT)
        self.reals, self.bounded = len(low), bool(bounded.all())
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        floor, ceiling = _float32_within(low.clip(min=-largest), high.clip(max=largest))
        if (empty := floor > ceiling).any():
            self._exact_bounds = [low.reshape(self.shape), high.reshape(self.shape)]
        return {
            "low": np.where(empty, low, floor),
            "high": np.where(empty, low, ceiling),
            "center": (start + end) / 2,
            "radius": (end - start) / 2,
        }

    def _scale_integers(self, low: np.ndarray, high: np.ndarray) -> dict[str, np.ndarray]:
        """Integers are counted from an origin, since float32 cannot tell large ones apart."""
        bounded = high.astype(object) - low < _UNBOUNDED_SPAN
        self.reals, self.bounded = len(low), bool(bounded.all())
        origin = np.where(bounded, low, np.clip(0, low, high))
        below, above = ((x - origin).clip(-(2**52), 2**52).astype(float) for x in (low, high))
        below, above = _float32_within(below, above)
        center = np.where(bounded, (above + 1) / 2, 0.5)
        radius = np.where(bounded, center, 1.0)
        return {"low": below, "high": above, "center": center, "radius": radius, "_origin": origin}


def in_own_types(policy: nn.Module, action: Tree) -> Tree:
    """A policy's action in the types that its space's `contains` asks for, such as float16."""
    to_env = getattr(policy, "to_env", None)
    return to_env._in_own_types(action) if isinstance(to_env, ActionMap) else action


def check_reachable(space: Space) -> None:
    """A dimension with one bound is not scaled, so a new policy's actions lie around 0."""
    for leaf in spaces.by_path(space).values():
        low, high = spaces.integer_range(leaf)
        far_above = np.isposinf(high) & (low >= _OUT_OF_REACH)
        far_below = np.isneginf(low) & (high <= -_OUT_OF_REACH)
        if (far_above | far_below).any():
            raise ConfigError(
                f"Actions of {leaf} have one bound, far from 0, where a new policy starts. Every "
                "action would be clipped to it, and nothing learnt. Give the Box both bounds, or "
                "shift it with transforms.MapAction."
            )


def _index_range(low: np.ndarray, high: np.ndarray) -> dict[str, np.ndarray]:
    radius = (high - low) // 2
    return {"low": low, "high": high, "center": low + radius, "radius": radius}


def _float32_within(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float32 bounds nearest to these that do not lie outside them."""
    floor, ceiling = spaces.as_tensor_type(low), spaces.as_tensor_type(high)
    return (
        np.where(floor < low, np.nextafter(floor, math.inf), floor),
        np.where(ceiling > high, np.nextafter(ceiling, -math.inf), ceiling),
    )
