"""The `Env` of a simulator that works in tensors. On an accelerator a step reads nothing back."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ActionError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines.episodes import bad_reset
from surefoot.engines.tensors import TensorRunner
from surefoot.envs import actions
from surefoot.envs.env import stack_steps
from surefoot.envs.host import HostEnv


class TensorEnv(HostEnv):
    """Faults are counted on the simulator's device, and `check` reads them."""

    _runner: TensorRunner

    def __init__(
        self,
        runner: TensorRunner,
        name: str,
        engine: str,
        device: torch.device,
        seed: int | None,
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
        if bad_resets.any():
            self._running = False
            raise bad_reset(bad_resets.argmax())
        if bad_actions.any():
            raise ActionError(
                f"An action for slot {bad_actions.argmax()} since the last check held NaN, "
                f"infinity or a value outside {self.action_space}, and was taken as 0 or the "
                "nearest in it. Look for the cause in the policy."
            )
        return super().check()

    def _reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        super()._reset(seeds, mask)
        self.check()

    def _restart(self, mask: Tensor, obs: Tree) -> Tree:
        if not self._defers:
            return super()._restart(mask, obs)
        self._runner.reset(None, mask)
        self._moves += 1
        self._ended = self._ended | mask
        return self._observe()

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
