"""Between a network's flat actions and an env's."""

import math

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from surefoot.core import spaces
from surefoot.core.errors import ConfigError

_UNBOUNDED = 1e30  # some envs write float32's largest value for infinity


class ActionMap(nn.Module):
    """Turns flat actions `[..., size]` into the env's shape and units.

    For a Box, ±1 become the bounds and the result is clipped to them. A dimension that lacks a
    bound is not scaled. For discrete spaces, indices from 0 are shifted to the space's `start`.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    radius: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
        if not (self.continuous or isinstance(space, (Discrete, MultiDiscrete, MultiBinary))):
            raise ConfigError(
                f"Agents act in a float Box, Discrete, MultiDiscrete or MultiBinary, not {space}. "
                "Convert it with transforms.MapAction(env, fn, space=...)."
            )
        self.shape = tuple(space.shape or ())
        self.size = math.prod(self.shape)
        low, high = (bound.ravel().astype(np.float64) for bound in spaces.integer_range(space))
        bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
        self.bounded = bool(bounded.all())
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        values = {
            "low": low,
            "high": high,
            "center": (start + end) / 2,
            "radius": (end - start) / 2,
        }
        dtype = torch.float32 if self.continuous else torch.int64
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(value).to(dtype), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        if self.continuous:
            action = torch.addcmul(self.center, action, self.radius).clamp(self.low, self.high)
        else:
            action = action.long() + self.low
        return action.reshape(action.shape[:-1] + self.shape)
