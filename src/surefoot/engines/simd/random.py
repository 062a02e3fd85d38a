"""A step's random numbers: hashes of a counter, which a kernel and NumPy compute alike."""

import math
from typing import Any

import numpy as np

from surefoot.lanes.arrays import Traced
from surefoot.tasks.task import Array


def key_of(generator: np.random.Generator) -> np.ndarray:
    """A slot's counter and its stream, from a generator that stays as it is."""
    return np.random.default_rng(generator.bit_generator.state["state"]["state"]).integers(
        -(2**31), 2**31, 2, np.int32
    )


class HashRandom:
    """Implements `task.Random`. `keys` is `[size, 2]`, of int32 or of a program's scalars."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys if keys.dtype == object else keys.view(np.uint32)

    def uniform(self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()) -> Array:
        counters = self.keys[:, :1] + np.arange(count := math.prod(shape), dtype=np.uint32)
        bits = _mixed(_mixed(counters) ^ self.keys[:, 1:]) >> 8
        self.keys[:, 0] += count
        unit = (bits * 2.0**-24).reshape(len(bits), *shape)
        return low + np.subtract(high, low) * (
            Traced(unit, float) if bits.dtype == object else unit
        )

    def normal(self, shape: tuple[int, ...] = ()) -> Array:
        """By Box and Muller's transform."""
        radius = np.sqrt(-2 * np.log(1 - self.uniform(shape=shape)))
        return radius * np.cos(self.uniform(-math.pi, math.pi, shape))


def _mixed(x: Any) -> Any:
    """A permutation of 32-bit words, in which each bit changes half of the others."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
