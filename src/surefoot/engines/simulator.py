"""`Simulator`: a user's own batch of simulations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.tasks.task import Array

if TYPE_CHECKING:
    import torch


class Simulator(ABC):
    """A batch of simulations, in NumPy or in PyTorch, that `make` turns into an `Env`.

    Set `num_envs` and the spaces, and write `reset` and `step`. The rest is optional. The env adds
    limits, action repeat, restarts, divergence, statistics and the checking of actions.

    Every array, given or returned, has a row for each of the `num_envs` slots. What a method is
    given is its own to keep or change. What it returns is copied, so it may reuse its buffers.
    """

    num_envs: int
    observation_space: Space
    """Of one slot."""
    action_space: Space
    """Of one slot."""
    device: torch.device | str | None = None
    """Where actions and masks arrive, as tensors. With None they are NumPy arrays."""
    max_episode_steps: int | None = None
    dt: float | None = None
    """The simulated seconds that a step takes."""

    @abstractmethod
    def reset(self, mask: Array, seeds: np.ndarray | None) -> Tree:
        """Start a new episode in the slots of the bool `mask`, and leave the others as they are.

        `seeds` holds an integer a slot, always in NumPy, and the first call has them. With None,
        go on with the random numbers that you have.

        Returns the observations. Only the rows of `mask` are read.
        """

    @abstractmethod
    def step(
        self, action: Tree, mask: Array
    ) -> tuple[Tree, Array, Array | None, Array | None, Mapping[str, Tree]]:
        """Advance by one step, and restart nothing.

        `mask` is true everywhere, except within an `action_repeat` for the slots that have
        ended. Those will be reset next and their rows are not read, so step them or skip them.

        Returns `(obs, reward, terminated, truncated, info)`. A flag that is never set may be None.
        NaN or infinity in a slot's observation or reward says that it has diverged.
        """

    def state_dict(self) -> Tree | None:
        """All that later steps depend on, random generators included, as arrays, tensors, numbers
        and text, in any dicts, lists and tuples. With None, a resume restarts every episode."""
        return None

    def load_state_dict(self, state: Tree) -> None:
        """Go back to what `state_dict` returned. `reset` has been called before."""
        raise ConfigError(f"{type(self).__name__} cannot load a state. Give it a load_state_dict.")

    def render(self, slot: int) -> Array:
        """A picture of one slot, as `[height, width, 3]` uint8."""
        raise ConfigError(f"{type(self).__name__} cannot be drawn. Give it a render(slot) method.")

    def close(self) -> None:  # noqa: B027
        """Free what the simulator holds. The env calls this once."""
