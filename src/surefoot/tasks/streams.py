"""A task's random numbers on NumPy: one generator a slot, drawing as Gymnasium's envs do."""

from collections.abc import Sequence

import numpy as np

from surefoot.tasks.task import Array


class SlotRandom:
    """Implements `task.Random`."""

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self.generators = generators

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        unit = np.array([generator.random(shape) for generator in self.generators])
        return low + np.subtract(high, low) * unit

    def normal(self, shape: tuple[int, ...] = ()) -> np.ndarray:
        return np.array([generator.standard_normal(shape) for generator in self.generators])
