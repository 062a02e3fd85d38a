"""A task's random numbers on NumPy: one generator a slot, drawing as Gymnasium's envs do."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class SlotRandom:
    """Implements `task.Random`."""

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self.generators = generators

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: tuple[int, ...] = ()) -> np.ndarray:
        unit = np.array([generator.random(shape) for generator in self.generators])
        return low + np.subtract(high, low) * unit

    def normal(self, shape: tuple[int, ...] = ()) -> np.ndarray:
        return np.array([generator.standard_normal(shape) for generator in self.generators])
