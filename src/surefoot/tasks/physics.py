"""What `driver` asks of a physics engine."""

from collections.abc import Callable, Mapping
from typing import Protocol

from surefoot.tasks.task import Array, Sim

Fields = Mapping[str, Array]
"""Values for fields of `MjData`, by name. Each broadcasts to `[size, ...]`."""
Reader = Callable[[str], Array]
"""From the name of a field of `MjData` to its values, `[size, ...]`."""
Substep = Callable[[], Fields]


class Physics(Protocol):
    """Some simulations of one model. It is told which fields to write, and knows no task."""

    sim: Sim
    """The simulations as they stand at each read."""

    def start(self, state: Fields) -> None:
        """Go to the model's default state, write `state`, and compute the derived fields."""

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> Array:
        """Write `inputs` and take time steps, writing what `each` gives before every one.

        Returns a mask `[size]` of where that failed.
        """
