"""A `Simulator` in tensors, run by the rules of `episodes` on its device, with no value read.

So no work is skipped: `reset` is called after every step, with a mask that may be empty.
"""

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import SimulatorError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.episodes import SimStep
from surefoot.engines.runner import LocalRunner, Slots
from surefoot.engines.simulator import SimulatorSlots
from surefoot.tasks.task import Array


class TorchOps(episodes.Ops):
    xp = torch

    def maybe(self, mask: Tensor) -> bool:
        return True

    def surely(self, mask: Tensor) -> bool:
        return False

    def cleared(self, column: Tensor, mask: Tensor) -> Tensor:
        return column.masked_fill(mask, 0)

    def is_float(self, values: Tensor) -> bool:
        return values.is_floating_point()


TORCH = TorchOps()


class TensorSlots(SimulatorSlots):
    """In place of `ids` it takes a mask, and it returns a row for every slot."""

    device: torch.device

    def _mask(self, ids: Array | None) -> Tensor:
        if ids is None:
            return torch.ones(self.size, dtype=torch.bool, device=self.device)
        return ids.clone()

    def _rows(self, array: Array, ids: Array | None) -> Tensor:
        return array.clone()

    def _copy(self, action: Array) -> Tensor:
        return action.clone()

    def _numbers(self, value: object) -> Tensor | None:
        if not torch.is_tensor(value) and (value := super()._numbers(value)) is None:
            return None
        tensor = host.to_tensor(value, self.device).detach()
        return None if tensor.is_complex() else tensor

    def _as_reward(self, rows: Array) -> Tensor:
        return rows.float()

    def _in_space(self, space: Space, rows: Array) -> Tensor:
        dtype = getattr(torch, spaces.tensor_dtype(space.dtype).name)
        if rows.is_floating_point() and not dtype.is_floating_point:
            raise ValueError(f"its values are floats, which may not fit in {space.dtype}")
        return rows.to(dtype)

    def _flags(self, what: str, value: Array | None, ids: Array | None) -> Tensor:
        if value is None:
            return torch.zeros(self.size, dtype=torch.bool, device=self.device)
        if (flags := self._array("step", what, value, ())).is_floating_point():
            raise SimulatorError(
                f"{self.name}.step gave floats as {what}. Return (obs, reward, terminated, "
                "truncated, info), with bools for the flags."
            )
        return flags != 0


class TensorRunner(LocalRunner):
    """For slots that take masks and give tensors on `device`."""

    def __init__(self, slots: Slots, device: torch.device, limit: int | None, repeat: int) -> None:
        super().__init__(slots, limit, repeat)
        self.device, self.counters = device, host.move(self.counters, device)
        self.bad_resets = torch.zeros(slots.size, dtype=torch.bool, device=device)
        """The slots that have started on NaN or infinity, for the env's `check` to read."""

    def reset(self, seeds: np.ndarray | None, mask: Array) -> None:
        mask = host.to_tensor(mask, self.device)
        obs = self.slots.reset(mask, seeds)
        bad = mask & episodes.non_finite(TORCH, obs, False)
        self.bad_resets = self.bad_resets | bad
        obs = episodes.select(torch, mask & ~bad, obs, self.counters.obs)
        self.counters = episodes.restart(TORCH, self.counters, mask, obs)

    def step(self, action: Tree) -> Step:
        _, ended, result = episodes.advance(
            TORCH, self._simulate, action, self.counters, self.limit, self.repeat
        )
        self.counters, done = ended, result.terminated | result.truncated
        self.reset(None, done)
        return episodes.report(result, done, ended, self.counters.obs)

    def save(self) -> Tree:
        return {
            "ledger": tree.map(host.to_host, self.counters._asdict()),
            "slots": self.slots.save(),
        }

    def _simulate(self, action: Tree, live: Array | None) -> tuple[Tree, SimStep]:
        return action, self.slots.step(live, action)

    def _restored(self, saved: episodes.EpisodeCounters) -> episodes.EpisodeCounters:
        return host.move(super()._restored(saved), self.device)
