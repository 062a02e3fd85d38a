"""`Env`: a batch of environments that takes and returns tensors."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.memory import require_memory
from surefoot.core.records import Act, Rollout, Step
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.mujoco_slot import not_on_mujoco
from surefoot.envs import actions, restarts
from surefoot.tasks.mirror import Reflections

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

    from surefoot.envs.root import RootEnv

PolicyFn = Callable[[Tree], Tree | Act]


class Env(ABC):
    """A batch of `num_envs` environments, or slots. Build one with `surefoot.make`.

    Every tensor has a leading `num_envs`, arrives on `device`, and is the caller's to keep or
    change. A slot whose episode ends restarts within the same `step`.
    """

    name: str
    num_envs: int
    device: torch.device
    engine: str
    observation_space: Space
    action_space: Space
    requires_grad: bool = False
    dt: float | None = None
    """The simulated seconds that a step takes, where the simulator says."""

    _arguments: dict[str, Any]
    """What `make` was given, as plain data."""
    _rebuildable = False
    """Those arguments alone build this env again."""
    _saves_episodes = True
    """Else a load restarts them all."""
    _takes_seeds = True
    """Else the source's episodes do not follow from the seed of a reset."""
    _another: Callable[[int], Env] | None = None
    """Makes an env like this one, with that many slots, that shares no state with it."""
    _mirror: Reflections | str = "only a Task can declare a mirror"
    """The task's, or why there is none."""
    _deployment: Mapping[str, Any] | None = None
    """What the task says that a robot's program needs, as JSON values."""
    _carries_over = False
    """Its task's episodes start from what the last ones left, until a reset with a seed."""
    _sampler: Space | None = None

    @abstractmethod
    def reset(self, seed: int | None = None, mask: Any = None) -> Tree:
        """Restart every slot, or those where `mask` is true, and return all observations."""

    @abstractmethod
    def step(self, action: Tree) -> Step:
        """Advance every slot by one transition."""

    @abstractmethod
    def observe(self) -> Tree:
        """The observations to act on next. Resets first if nothing has yet."""

    def detach(self) -> Tree:
        """Cut the gradient graph, keep the state, and return the current observations."""
        return self.observe()

    @abstractmethod
    def check(self) -> dict[str, int]:
        """Synchronise, raise deferred errors, and count `diverged` and `bad_gradients` so far."""

    @abstractmethod
    def drawn(self) -> dict[str, torch.Tensor]:
        """The value of each randomized model field in the current episodes, `[N, ...]`."""

    @abstractmethod
    def render(self, slot: int = 0) -> np.ndarray:
        """A picture of one slot, as `[height, width, 3]` uint8."""

    def mujoco(self, slot: int = 0) -> tuple[MjModel, MjData]:
        """Copies of one slot's model, as randomized, and of its data, after an `mj_forward`."""
        raise not_on_mujoco(self.name)

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the simulator, or read an attribute. Returns one result a slot."""

    @abstractmethod
    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of the simulator, in every slot."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Everything needed to go on from here, as a tree of tensors and JSON values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state that an env built the same way has saved."""

    @abstractmethod
    def close(self) -> None:
        """Free the simulator. Closing twice is safe."""

    def rollout(self, steps: int, policy: PolicyFn | None = None) -> Rollout:
        """Take `steps` steps from where the env stands. Without a policy, actions are random.

        A policy that has `reset(mask)` is told of the slots that restart: after each step, and at
        first of those that have since the last such rollout.
        """
        steps = whole_number("steps", steps, 1)
        require_memory(
            4 * steps * self.num_envs * spaces.space_nbytes(self.observation_space),
            f"A rollout of {steps:,} steps of {self.num_envs:,} envs",
            "Take fewer steps at a time.",
            host.capacity(self.device),
        )
        first, acts, results = self.observe(), [], []
        obs = tree.map(torch.clone, first)  # the policy may write to its input
        if forget := restarts.reset_of(policy):
            restarts.tell(forget, self._root._restarted(self.device))
        for _ in range(steps):
            act = self._random_action() if policy is None else policy(obs)
            action, extras = (act.action, act.extras) if isinstance(act, Act) else (act, {})
            action = actions.batched(action, self._action_spaces, self.num_envs)
            result, obs = self._advance(action)
            acts.append((tree.map(self._keep, action), tree.map(self._keep, extras)))
            results.append(result)
            if forget:  # a transform may end an episode that goes on beneath it
                restarts.tell(forget, self._root._restarted(self.device) | self._keep(result.done))
        self.check()
        action, extras = tree.map(lambda *leaves: torch.stack(leaves), *acts)
        stacked = self._stack(results)
        stacked.obs = tree.map(lambda a, b: torch.cat([a[None], b[:-1]]), first, stacked.obs)
        return Rollout(**vars(stacked), action=action, extras=extras)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Env {self.name}: {self.num_envs} slots on {self.engine}, to {self.device}>"

    @functools.cached_property
    def _action_spaces(self) -> Tree:
        return spaces.as_tree(self.action_space)

    @property
    def _root(self) -> RootEnv:
        """The env beneath any transforms."""
        return cast("RootEnv", self)

    def _restart(self, mask: torch.Tensor, obs: Tree) -> Tree:
        """A masked reset within a transform's step. `obs` is current, and serves if none is due."""
        return self.reset(mask=mask) if host.to_host(mask).any() else obs

    def _visit(self, fn: Callable[[Any], Any], mask: np.ndarray, changes: bool = False) -> Any:
        """For adapters: a list of what a function of `engines.tap` gives for these slots, or None
        if they are not Gymnasium envs. With `changes`, it may set their attributes."""
        return None

    def _rest(self, mask: np.ndarray) -> bool:
        """For adapters: leave these slots out of the next step, if the engine can."""
        return False

    def _advance(self, action: Tree) -> tuple[Step, Tree]:
        """One step of a rollout: a record for `_stack`, and observations for the policy to keep."""
        step = self.step(action)
        return step, tree.map(torch.clone, step.obs)

    def _stack(self, steps: list[Step]) -> Step:
        return stack_steps(torch, steps)

    def _keep(self, value: object) -> torch.Tensor:
        """A copy, since a policy may reuse the memory of its outputs."""
        kept = host.to_tensor(value, self.device)
        return kept.clone() if kept is value else kept

    def _random_action(self) -> Tree:
        if self._sampler is None:
            self._sampler = batch_space(self.action_space, self.num_envs)
        # Seeded anew from the root's stream, so that its state is saved along with the env's.
        self._sampler.seed(int(self._root._random.integers(2**63)))
        return self._sampler.sample()


def stack_steps(xp: ModuleType, steps: list[Step]) -> Step:
    """Steps of NumPy arrays or of tensors as one, time first."""
    stack: Any = np.array if xp is np else torch.stack
    info = infos.align(xp, [step.info for step in steps], [step.done for step in steps])
    columns = {
        name: tree.map(lambda *leaves: stack(leaves), *[getattr(step, name) for step in steps])
        for name in vars(steps[0]).keys() - {"info"}
    }
    return Step(**columns, info={key: stack(column) for key, column in info.items()})
