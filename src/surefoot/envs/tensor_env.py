"""A `Simulator` in tensors, run by the rules of `episodes` on its device, with no value read.

So no work is skipped: `reset` is called after every step, with a mask that may be empty.
"""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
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
from surefoot.envs import actions
from surefoot.envs.env import stack_steps
from surefoot.envs.host import HostEnv
from surefoot.tasks.task import Array


class TorchOps(episodes.Ops):
    xp = torch

    def is_float(self, values: Tensor) -> bool:
        return values.is_floating_point()


class TensorSlots(SimulatorSlots):
    """In place of `ids` it takes a mask, and it returns a row for every slot."""

    device: torch.device

    def _mask(self, ids: Array | None) -> Tensor:
        if ids is None:
            return torch.ones(self.size, dtype=torch.bool, device=self.device)
        return ids.clone()

    def _rows(self, array: Array, ids: Array | None = None) -> Tensor:
        return array.clone()

    def _numbers(self, value: object) -> Tensor | None:
        if not torch.is_tensor(value) and (value := super()._numbers(value)) is None:
            return None
        tensor = host.to_tensor(value, self.device).detach()
        return None if tensor.is_complex() else tensor

    @staticmethod
    def _as_dtype(batch: Array, dtype: Any) -> Array:
        kind = _torch_dtype(dtype)
        if batch.is_floating_point() and not kind.is_floating_point:
            raise ValueError(f"its values are floats, which may not fit in {dtype}")
        return batch.to(kind)

    def _flags(self, what: str, value: Array | None, ids: Array | None) -> Tensor:
        if value is None:
            return torch.zeros(self.size, dtype=torch.bool, device=self.device)
        if (flags := self._checked("step", what, value, (), ids)).is_floating_point():
            raise SimulatorError(
                f"{self.name}.step gave floats as {what}. Return (obs, reward, terminated, "
                "truncated, info), with bools for the flags."
            )
        return flags.bool()


class TensorRunner(LocalRunner):
    """For slots that take masks and give tensors on `device`."""

    ops = TorchOps()

    def __init__(self, slots: Slots, device: torch.device, limit: int | None, repeat: int) -> None:
        super().__init__(slots, limit, repeat)
        self.device, self.counters = device, host.move(self.counters, device)
        self.bad_resets = torch.zeros(slots.size, dtype=torch.bool, device=device)
        """The slots that have started on NaN or infinity, for the env's `check` to read."""

    def reset(self, seeds: np.ndarray | None, mask: Array) -> None:
        mask = host.to_tensor(mask, self.device)
        obs = self.slots.reset(mask, seeds)
        bad = mask & episodes.non_finite(self.ops, obs, False)
        self.bad_resets = self.bad_resets | bad
        obs = episodes.select(torch, mask & ~bad, obs, self.counters.obs)
        self.counters = episodes.restart(self.ops, self.counters, mask, obs)

    def save(self) -> Tree:
        return super().save() | {"ledger": tree.map(host.to_host, self.counters._asdict())}

    def _simulate(self, action: Tree, live: Array | None) -> tuple[Tree, SimStep]:
        return action, self.slots.step(live, action)

    def _restored(self, saved: episodes.EpisodeCounters) -> episodes.EpisodeCounters:
        return host.move(super()._restored(saved), self.device)


class TensorEnv(HostEnv):
    """Faults are counted on the simulator's device, and `check` reads them."""

    _runner: TensorRunner

    def __init__(
        self, runner: TensorRunner, name: str, engine: str, device: torch.device, seed: int | None
    ) -> None:
        super().__init__(runner, name, engine, device, seed)
        self._place = place = runner.device
        self._defers = place == device and place.type != "cpu"
        self._deliver = lambda x: host.to_tensor(x, device) if x.device != device else x.clone()
        self._diverged = self._bad_actions = torch.zeros_like(runner.bad_resets).long()
        self._integers = {
            id(space): host.move(tree.map(np.int64, spaces.integer_range(space)), place)
            for space in tree.leaves(self._action_spaces)
            if not (isinstance(space, Box) and space.dtype.kind == "f")
        }
        """The lowest and the highest action of each space that has integers."""

    def check(self) -> dict[str, int]:
        runner = self._runner
        counts = torch.stack([self._diverged, self._bad_actions, runner.bad_resets.long()])
        diverged, bad_actions, bad_resets = host.to_host(counts)
        self._diverged = self._bad_actions = torch.zeros_like(self._diverged)
        runner.bad_resets = torch.zeros_like(runner.bad_resets)
        self._count("diverged", diverged)
        self._raise_deferred(bad_resets, bad_actions)
        return super().check()

    def _step(self, action: Tree) -> Step:
        action = tree.map(self._accept, self._action_spaces, action)
        self._running = False  # if this is interrupted, the simulator is half way
        step = self._runner.step(action)
        self._running = True
        self._diverged = self._diverged + step.info["diverged"]
        if not self._defers:
            self.check()
        return step

    def _accept(self, space: spaces.Leaf, action: Tree) -> Tensor:
        bounds = self._integers.get(id(space))
        there = torch.is_tensor(action) and self._defers and action.device == self._place
        if not there or action.is_complex() or (bounds and action.is_floating_point()):
            return host.to_tensor(actions.checked(space, action), self._place)
        action = action.detach().long() if bounds else action.detach().float()
        valid = action.clamp(*bounds) if bounds else action.nan_to_num(0, 0, 0)
        self._bad_actions = self._bad_actions + (valid != action).reshape(self.num_envs, -1).any(1)
        return valid

    def _stack(self, steps: list[Step]) -> Step:
        return self._hand_over(stack_steps(torch, steps))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, spaces.tensor_dtype(dtype).name)
