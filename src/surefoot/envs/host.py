"""The `Env` of the host engines: the single hand-over between NumPy and tensors."""

from collections.abc import Callable
from typing import Any, Generic

import numpy as np
import torch

from surefoot.bridge.host import sender
from surefoot.core import tree
from surefoot.core.errors import warn
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import table
from surefoot.engines.episodes import NUMPY
from surefoot.engines.mujoco_slot import MujocoSlot, Result
from surefoot.engines.runner import Runner, RunnerState, Saved
from surefoot.envs import actions
from surefoot.envs.env import NOT_REVERTED, RootEnv, stack_steps
from surefoot.tasks.task import Array


class HostEnv(RootEnv, Generic[Saved]):
    def __init__(
        self,
        runner: Runner[Saved],
        name: str,
        engine: str,
        num_envs: int,
        device: torch.device,
        seed: int | None,
    ) -> None:
        super().__init__(name, engine, num_envs, device, seed)
        self._runner = runner
        self.observation_space = runner.observation_space
        self.action_space = runner.action_space
        self.dt = runner.dt
        self._deliver: Callable[[Array], torch.Tensor] = sender(device)
        self._changed: dict[str, bool] = {}
        """The attributes that `call` has changed, and whether a saved state holds each."""

    def step(self, action: Tree) -> Step:
        return self._hand_over(super().step(action))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._require_open()
        results = self._runner.call(name, args, kwargs)
        self._changed = self._runner.changed()
        return results

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if objects := [name for name, savable in self._changed.items() if not savable]:
            warn(
                f"call has changed {', '.join(objects)}, which is not plain data and is not saved. "
                "Make that call again after a load."
            )
        if not self._running and any(self._changed.values()):
            warn(
                f"call has changed {', '.join(self._changed)}, which is saved only along with "
                "episodes, and none are running. Call env.reset() before saving."
            )
        return state

    def drawn(self) -> dict[str, torch.Tensor]:
        if not table.named(self.engine).randomizes:
            return {}
        self.observe()
        return tree.map(self._deliver, self._runner.drawn())

    def _visit(self, fn: Callable[[Any], Any], mask: np.ndarray, changes: bool = False) -> Any:
        self._require_open()
        results = self._runner.visit(fn, mask)
        if changes:
            self._changed = self._runner.changed()
        return results

    def _rest(self, mask: np.ndarray) -> bool:
        self._require_open()
        return self._runner.rest(mask)

    def _reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        self._runner.reset(seeds, mask)

    def _step(self, action: Tree) -> Step:
        action = tree.map(actions.checked, self._action_spaces, action)
        self._running = False  # if this is interrupted, only some slots have moved
        step = self._runner.step(action)
        self._running = True
        diverged: Array = step.info["diverged"]
        if NUMPY.maybe(diverged):
            self._count("diverged", diverged)
        return step

    def _advance(self, action: Tree) -> tuple[Step, Tree]:
        # A rollout stays in NumPy, and crosses to the device whole. Only observations cross now.
        step = self._move(action)
        return step, tree.map(self._deliver, step.obs)

    def _stack(self, steps: list[Step]) -> Step:
        return self._hand_over(stack_steps(np, steps))

    def _hand_over(self, step: Step) -> Step:
        deliver = self._deliver
        return Step(
            tree.map(deliver, step.obs),
            tree.map(deliver, step.final_obs),
            deliver(step.reward),
            deliver(step.terminated),
            deliver(step.truncated),
            deliver(step.done),
            {key: deliver(value) for key, value in step.info.items()},
        )

    def _observe(self) -> Tree:
        return tree.map(self._deliver, self._runner.observe())

    def _render(self, slot: int) -> np.ndarray:
        return self._runner.render(slot)

    def _on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        return self._runner.on_mujoco(slot, fn)

    def _set_attr(self, name: str, value: object) -> None:
        self._runner.set_attr(name, value)
        self._changed.pop(name, None)

    def _save(self) -> RunnerState[Saved]:
        return self._runner.save()

    def _load(self, state: RunnerState[Saved]) -> None:
        self._lost = lost = self._runner.load(state)
        before, self._changed = self._changed, self._runner.changed()
        if later := sorted(before.keys() - self._changed.keys()):
            warn(NOT_REVERTED.format(method="call", names=", ".join(later)))
        if lost.any():
            warn(
                f"The episodes in slots {np.flatnonzero(lost).tolist()} of {self.name} could not "
                f"be brought back, so they restart, {self._runner.why_lost}"
            )

    def _close(self) -> None:
        self._runner.close()
