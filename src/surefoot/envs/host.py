"""The `Env` of the host engines: the single hand-over between NumPy and tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefoot.bridge.host import sender
from surefoot.core import snapshot, tree
from surefoot.core.errors import notify
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines.episodes import NUMPY
from surefoot.engines.mujoco import MujocoSlot
from surefoot.engines.parallel import WorkerPool
from surefoot.engines.runner import LocalRunner, OnRunner, Result, Slots
from surefoot.engines.serial import GymSlot
from surefoot.envs import actions
from surefoot.envs.env import RootEnv, stack_steps
from surefoot.tasks.task import Array

Runner = LocalRunner | WorkerPool

_FIRST_PICTURE_SECONDS = 60.0
"""What a worker may take to start OpenGL, on top of its timeout."""


class HostEnv(RootEnv):
    """The functions that it gives to `_apply` may be pickled, so none of them refers to `self`."""

    def __init__(
        self, runner: Runner, name: str, engine: str, device: torch.device, seed: int | None
    ) -> None:
        super().__init__(name, engine, runner.size, device, seed)
        self._runner, self._all = runner, np.ones(runner.size, bool)
        self.observation_space = runner.observation_space
        self.action_space = runner.action_space
        self.dt = runner.dt
        self._deliver: Callable[[Array], torch.Tensor] = sender(device)

    def step(self, action: Tree) -> Step:
        return self._hand_over(super().step(action))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = self._apply(lambda runner, _: runner.slots.call(name, args, kwargs))
        self._read_changes()
        return results

    def drawn(self) -> dict[str, torch.Tensor]:
        if not self._spec.arguments["randomize"]:
            return {}
        self.observe()
        parts = self._apply(lambda runner, _: [runner.slots.drawn()])
        return tree.map(lambda *rows: self._deliver(np.concatenate(rows)), *parts)

    def _reset(self, seeds: np.ndarray | None, mask: Array) -> None:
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
        step = self._take_step(action)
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
        return self._on_one(slot, lambda slots, i: slots.render(i), _FIRST_PICTURE_SECONDS)

    def _on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        return self._on_one(slot, lambda slots, i: fn(slots.mujoco(i)))

    def _set_attr(self, name: str, value: object) -> None:
        self._apply(lambda runner, _: runner.slots.set_attr(name, value))

    def _visit(
        self, fn: Callable[[GymSlot], Result], mask: np.ndarray | None = None, changes: bool = False
    ) -> list[Result]:
        results = self._apply(lambda runner, own: runner.slots.visit(fn, own), mask)
        if changes:
            self._read_changes()
        return results

    def _pause(self, mask: np.ndarray) -> bool:
        return all(self._apply(lambda runner, own: [runner.pause(own)], mask))

    def _save(self) -> Tree:
        return self._runner.save()

    def _load(self, state: Tree) -> None:
        self._lost = lost = self._runner.load(state)
        self._read_changes()
        if lost.any():
            notify(
                f"{lost.sum()} of the {len(lost)} episodes of {self.name} start again, as their "
                "simulator's state could not be brought back."
            )

    def _close(self) -> None:
        self._runner.close()

    def _apply(
        self, fn: OnRunner[Result], mask: np.ndarray | None = None, grace: float = 0
    ) -> list[Result]:
        self._require_open()
        return self._runner.apply(fn, self._all if mask is None else mask, grace)

    def _on_one(self, slot: int, fn: Callable[[Slots, int], Result], grace: float = 0) -> Result:
        """What `fn` gives for the `Slots` that hold one slot, and for its index among those."""
        return self._apply(
            lambda runner, own: [fn(runner.slots, i) for i in own.nonzero()[0].tolist()],
            np.arange(self.num_envs) == slot,
            grace,
        )[0]

    def _read_changes(self) -> None:
        """Note the plain attributes that `call` has changed alike in every slot."""
        slots = self._apply(lambda runner, _: [x.called for x in runner.slots.attributes])
        each = [{k.lstrip("."): x for layer in slot for k, x in layer.items()} for slot in slots]
        self._called = {
            name: value
            for name, value in each[0].items()
            if not snapshot.kinds(value) & snapshot.NOT_PLAIN
            and len({snapshot.fingerprint(other.get(name)) for other in each}) == 1
        }
