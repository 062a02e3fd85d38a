"""Which observations are images, how their axes are read, and their network."""

import math
from typing import Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor, nn

ImageChannels = Literal["auto", "first", "last"]

_SHORTEST_SIDE = 8


def is_image(leaf: Space) -> bool:
    """A uint8 Box with at least two long axes."""
    long_axes = sum(size >= _SHORTEST_SIDE for size in leaf.shape or ())
    return isinstance(leaf, Box) and leaf.dtype == np.uint8 and long_axes >= 2


def channels_in_doubt(shape: tuple[int, ...]) -> bool:
    """Whether `"auto"` takes an image's channels to be first, though they may well be last."""
    first, middle, last = shape[-3:]
    plainly_first = first < max(_SHORTEST_SIDE, min(middle, last)) or middle == last != first
    return last >= _SHORTEST_SIDE and not plainly_first


class ImageEncoder(nn.Module):
    """The network of Mnih et al. (2015), with smaller kernels for images under 36 pixels a side.

    With `"auto"`, channels are last if the last axis is shorter than 8, else first. Other axes,
    such as a stack of frames, join the channels.
    """

    features = 256

    def __init__(self, leaf: Box, where: ImageChannels) -> None:
        super().__init__()
        last = leaf.shape[-1] < _SHORTEST_SIDE if where == "auto" else where == "last"
        self.channels_last = last and len(leaf.shape) > 2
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
