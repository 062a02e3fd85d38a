"""`Env`, a batch of environments in tensors, and `RootEnv`, which every engine's env extends."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from surefoot.bridge import host
from surefoot.core import machine, masks, seeding, spaces, tree
from surefoot.core.errors import ActionError, CheckpointError, ConfigError, SimulatorError, warn
from surefoot.core.machine import require_memory
from surefoot.core.records import Act, Rollout, Step
from surefoot.core.settings import whole_number
from surefoot.core.snapshot import is_plain, restore, snapshot
from surefoot.core.tree import Tree
from surefoot.engines import episodes, infos
from surefoot.engines.mujoco import MujocoSlot, data_at, not_on_mujoco
from surefoot.engines.runner import Result
from surefoot.engines.serial import GymSlot
from surefoot.envs import actions, restarts
from surefoot.envs.world import World
from surefoot.tasks.task import Array, Reflections

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

PolicyFn = Callable[[Tree], Tree | Act]

CHECK_EVERY = 100


WARNINGS = {
    "diverged": (
        "The simulation of {name} diverged (NaN, infinity or a MuJoCo reset). Such an episode "
        "ends as truncated, and env.check() counts them. If it happens often, use a smaller "
        'time step or smaller actions, or raise <size memory="..."/> if MuJoCo ran out of room.'
    ),
    "bad_gradients": (
        "The gradient through {name} was not finite in slot {slot}. Such a gradient is zeroed, "
        "and env.check() counts them. If it happens often, use a shorter horizon or another "
        "backend."
    ),
}


@dataclass(frozen=True)
class EnvSpec:
    """What the rest of Surefoot knows of an env beyond its spaces. `make` fills it in."""

    arguments: dict[str, Any] = field(default_factory=dict)
    """What `make` was given, as plain data."""
    rebuildable: bool = False
    """Whether those arguments alone build this env again."""
    is_exact: bool = False
    """Whether they would, if the source were at hand."""
    clone: Callable[..., Env] | None = None
    """Makes an env like this one that shares no state with it, from a number of slots and any
    changes to the arguments of `make`. Its `env_kwargs` are added to the old ones."""
    code: str | None = None
    """The `file.py:name` or `module:name` that its source can be imported by, if there is one."""
    world: Callable[[Env], World] = field(default=lambda env: {})
    """Gives the world of the env beneath any transforms, as it was made."""
    recipe: str | None = None
    """The recipe that its task names."""
    summary: str = ""
    """What a task that defines `__str__` says of itself."""
    scoring: Mapping[str, Any] | None = None
    """For a `Task`, the `env_kwargs` with which it is scored."""
    asked_for: bool = False
    """It is another world on purpose, so an agent that does not fit it may act there."""
    family: str = ""
    """The engine's name in a saved state, which engines whose states fit each other share."""
    saves_episodes: bool = True
    """If not, loading a state restarts every episode."""
    takes_seeds: bool = True
    """If not, the episodes do not follow from the seed of a reset."""
    carries_over: bool = False
    """Whether episodes start from what the last ones left, until a reset with a seed."""
    mirror: Reflections | str = "only a Task can declare a mirror"
    """The task's mirror, or the reason why there is none."""
    deployment: Mapping[str, Any] | None = None
    """What the task says that a robot's program needs, as JSON values."""
    deployment_with: Callable[[Mapping[str, object]], Mapping[str, Any] | None] | None = None
    """The same, once these of the task's attributes have been changed."""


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
    group_size: int = 1
    """So many consecutive slots are the agents of one game, and restart together."""
    dt: float | None = None
    """The simulated seconds that a step takes, where the simulator says."""

    _spec = EnvSpec()
    _trains = False
    """An agent trains in it, so an evaluation plays in a copy."""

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
        """Take `steps` steps from where the env stands. Without a policy, actions are random
        ones that are legal.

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
            restarts.tell(forget, self._root._take_restarts(self.device))
        for _ in range(steps):
            act = self._random_action(obs) if policy is None else policy(obs)
            action, extras = (act.action, act.extras) if isinstance(act, Act) else (act, {})
            action = actions.batched(action, self._action_spaces, self.num_envs)
            result, obs = self._advance(action)
            acts.append((tree.map(self._copy_in, action), tree.map(self._copy_in, extras)))
            results.append(result)
            if forget:  # a transform may end an episode that goes on beneath it
                restarts.tell(
                    forget, self._root._take_restarts(self.device) | self._copy_in(result.done)
                )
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

    @functools.cached_property
    def _sampler(self) -> Space:
        return batch_space(self.action_space, self.num_envs)

    @functools.cached_property
    def _masked_choices(self) -> list[int]:
        return masks.masked_choices(self.observation_space, self.action_space)

    def _require_choice(self, obs: Tree) -> Tree:
        if self._masked_choices:
            masks.require_choice(host.to_host(obs[masks.MASK]), self._masked_choices)
        return obs

    @property
    def _root(self) -> RootEnv:
        """The env beneath any transforms."""
        return cast("RootEnv", self)

    def _restart(self, mask: torch.Tensor, obs: Tree) -> Tree:
        """A masked reset within a transform's step. `obs` is current, and serves if none is due."""
        return self.reset(mask=mask) if host.to_host(mask).any() else obs

    def _visit(
        self, fn: Callable[[GymSlot], Result], mask: np.ndarray | None = None, changes: bool = False
    ) -> list[Result]:
        """What `fn` gives for these slots, or for all, in whichever process they run.

        The list is empty unless they are Gymnasium envs. With `changes`, `fn` may set attributes.
        """
        return []

    def _pause(self, mask: np.ndarray) -> bool:
        """Leave these slots out of the next step. Returns False if the engine cannot."""
        return False

    def _advance(self, action: Tree) -> tuple[Step, Tree]:
        """One step of a rollout: a record for `_stack`, and observations for the policy to keep."""
        step = self.step(action)
        return step, tree.map(torch.clone, step.obs)

    def _stack(self, steps: list[Step]) -> Step:
        return stack_steps(torch, steps)

    def _copy_in(self, value: object) -> torch.Tensor:
        """A copy on our device, since a policy may reuse the memory of its outputs."""
        kept = host.to_tensor(value, self.device)
        return kept.clone() if kept is value else kept

    def _random_action(self, obs: Tree) -> Tree:
        if self._masked_choices:
            mask = host.to_host(obs[masks.MASK])
            return masks.random_legal(mask, self.action_space, self._root._random)
        # Seeded anew from the root's stream, so that its state is saved along with the env's.
        self._sampler.seed(int(self._root._random.integers(2**63)))
        return self._sampler.sample()


class RootEnv(Env):
    """An env that owns its simulator. It checks arguments, seeds, counts faults and saves.

    Each engine's env fills in the private methods.
    """

    def __init__(
        self, name: str, engine: str, num_envs: int, device: torch.device, seed: int | None
    ) -> None:
        self.name, self.engine, self.num_envs, self.device = name, engine, num_envs, device
        self._seed, self._seed_given = seeding.resolve(seed), seed is not None
        self._random = np.random.default_rng()
        self._seeded = self._running = self._closed = False
        self._next_seeds: np.ndarray | None = None
        """From an adapter: each slot's own seed, for the next reset that is given one."""
        self._moves = 0
        """Counts steps, resets and loads, so that a transform can tell when it missed one."""
        self._lost = np.zeros(num_envs, bool)
        """The slots whose episodes the last load could not bring back."""
        self._were_reset = np.zeros(num_envs, bool)
        self._ended: np.ndarray | torch.Tensor | bool = False
        """With `_were_reset`, the slots that have restarted since a policy was last told."""
        self._defers = False
        """Masks and actions stay on a GPU, unread, so `_restart` needs no `obs`."""
        self._counts = dict.fromkeys(WARNINGS, 0)
        self._attributes: dict[str, object] = {}
        """What `set_attr` has set."""
        self._called: dict[str, Tree] = {}
        """What `call` has changed alike in all slots, packed."""

    @abstractmethod
    def _reset(self, seeds: np.ndarray | None, mask: Array) -> None:
        """The mask is in NumPy, except that an env which `_defers` also takes a tensor, unread."""

    @abstractmethod
    def _step(self, action: Tree) -> Step: ...

    @abstractmethod
    def _observe(self) -> Tree: ...

    @abstractmethod
    def _render(self, slot: int) -> np.ndarray: ...

    @abstractmethod
    def _on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        """What `fn` gives for a running slot's simulation, in whichever process that is."""

    @abstractmethod
    def _set_attr(self, name: str, value: object) -> None: ...

    @abstractmethod
    def _save(self) -> Tree:
        """The simulator's state, as a tree of NumPy arrays and JSON values."""

    @abstractmethod
    def _load(self, state: Tree) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def reset(self, seed: int | None = None, mask: Any = None) -> Tree:
        self._require_open()
        chosen = restarts.read_mask(mask, self.num_envs)
        everything = bool(chosen.all())
        if not (everything or self._running):
            self.reset()
        given = seed is not None
        if not (given or self._seeded):
            seed = self._seed
        seeds = None
        if seed is not None:
            seed = whole_number("seed", seed, 0)
            if not self._seeded:  # this is the seed that would repeat a run
                self._seed, self._seed_given = seed, self._seed_given or given
            seeds, self._next_seeds = self._next_seeds, None
            if seeds is None:
                seeds = seeding.slot_seeds(seed, self.num_envs, machine.rank())
            if everything:
                self._random = np.random.default_rng(
                    seeding.derive(seed, "actions", machine.rank())
                )
        self._running = False
        self._reset(seeds, chosen)
        self.check()
        self._seeded = self._running = True
        self._moves += 1
        self._were_reset |= chosen
        return self._require_choice(self._observe())

    def step(self, action: Tree) -> Step:
        return self._take_step(actions.batched(action, self._action_spaces, self.num_envs))

    def observe(self) -> Tree:
        return self._observe() if self._running else self.reset()

    def check(self) -> dict[str, int]:
        return dict(self._counts)

    def render(self, slot: int = 0) -> np.ndarray:
        return self._render(self._running_slot(slot))

    def mujoco(self, slot: int = 0) -> tuple[MjModel, MjData]:
        model, state = self._on_mujoco(self._running_slot(slot), lambda x: (x.model(), x.state()))
        return model, data_at(model, state)

    def set_attr(self, name: str, value: Any) -> None:
        self._require_open()
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            value = host.to_host(value)
            value = value if value.ndim else value.item()
        self._set_attr(name, value)
        self._attributes[name] = value
        self._called.pop(name, None)

    def state_dict(self) -> dict[str, Any]:
        self._require_open()
        # What calls have changed is saved along with the episodes, if there are any.
        changed = self._attributes if self._running else self._changed_attributes()
        plain = {name: snapshot(x) for name, x in changed.items() if is_plain(x)}
        state = {
            **self._identity(),
            "seed": self._seed,
            "counts": self.check(),
            "random": self._random.bit_generator.state if self._running else None,
            "attributes": plain,
            "unsaved": sorted(changed.keys() - plain.keys()),
            "simulator": self._save() if self._running else None,
            "restarted": self._were_reset | host.to_host(self._ended),
        }
        return tree.map(
            lambda x: torch.tensor(x, device="cpu") if isinstance(x, np.ndarray) else x, state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._require_open()
        saved = {key: state.get(key) for key in self._identity()}
        if saved != self._identity():
            raise CheckpointError(
                f"This state was saved by an env with {saved}, but this env has "
                f"{self._identity()}. Build the env the same way."
            )
        state = tree.map(lambda x: host.to_host(x) if torch.is_tensor(x) else x, state)
        changed = self._changed_attributes() if state["simulator"] is None else self._attributes
        not_held = changed.keys() - state["attributes"].keys()
        if unequal := not_held ^ set(state.get("unsaved", ())):
            raise CheckpointError(
                f"This state does not hold {', '.join(sorted(unequal))}, which set_attr or a call "
                "changed. Load into a new env, after setting any attribute that was an object."
            )
        for name, value in state["attributes"].items():
            self._restore_attr(name, restore(None, value))
        self._seed, self._counts = state["seed"], dict(state["counts"])
        self._seeded = self._running = False
        self._moves += 1
        if state["simulator"] is not None:
            self._random.bit_generator.state = state["random"]
            self._load(state["simulator"])
            self._were_reset, self._ended = self._lost | state["restarted"], False
            self._seeded = self._running = True

    def close(self) -> None:
        if not self._closed:
            self._closed, self._running = True, False
            self._close()

    def _restore_attr(self, name: str, value: object) -> None:
        """Set what was once accepted."""
        self.set_attr(name, value)

    def _changed_attributes(self) -> dict[str, object]:
        """What `set_attr` and `call` have changed, as the later of the two left it."""
        return self._attributes | restore(None, self._called)

    def _take_step(self, action: Tree) -> Step:
        if not self._running:
            self._require_open()
            raise SimulatorError(
                f"{self.name} has not been reset since it was made, or since a step failed. "
                "Call env.reset() before env.step()."
            )
        step = self._step(action)
        self._moves += 1
        self._ended = self._ended | step.done
        if self._moves % CHECK_EVERY == 0:
            self.check()
        self._require_choice(step.obs)
        return step

    def _restart(self, mask: torch.Tensor, obs: Tree) -> Tree:
        if not self._defers:
            return super()._restart(mask, obs)
        self._reset(None, mask)
        self._moves += 1
        self._ended = self._ended | mask
        return self._observe()

    def _take_restarts(self, device: torch.device) -> torch.Tensor:
        """A mask of the slots that have restarted since this was last asked."""
        ended, were_reset = self._ended, self._were_reset
        self._ended, self._were_reset = False, np.zeros_like(were_reset)
        if not isinstance(ended, torch.Tensor):
            return host.to_tensor(were_reset | ended, device)
        ended = host.to_tensor(ended, device)
        return ended | host.to_tensor(were_reset, device) if were_reset.any() else ended

    def _count(self, kind: str, per_slot: np.ndarray) -> None:
        """Add to a count of faults, and warn of the first."""
        first = not self._counts[kind]
        self._counts[kind] += int(per_slot.sum())
        if first and self._counts[kind]:
            warn(WARNINGS[kind].format(name=self.name, slot=np.flatnonzero(per_slot)[0]))

    def _raise_deferred(self, bad_resets: np.ndarray, bad_actions: np.ndarray) -> None:
        """For faults that an engine has counted on its device, for each slot."""
        if bad_resets.any():
            self._running = False
            raise episodes.bad_reset(bad_resets.argmax())
        if bad_actions.any():
            raise ActionError(
                f"An action for slot {bad_actions.argmax()} since the last check held NaN, "
                f"infinity or an integer outside {self.action_space}, and was taken as 0 or the "
                "nearest in it. Look for the cause in the policy."
            )

    def _identity(self) -> dict[str, str | int]:
        return {"engine": self._spec.family, "num_envs": self.num_envs}

    def _running_slot(self, slot: int) -> int:
        if slot not in range(self.num_envs):
            raise ConfigError(f"There is no slot {slot!r}. Choose 0 to {self.num_envs - 1}.")
        self.observe()
        return int(slot)

    def _require_open(self) -> None:
        if self._closed:
            raise SimulatorError(f"{self.name} is closed. Make a new env.")


def stack_steps(xp: ModuleType, steps: list[Step]) -> Step:
    """Steps of NumPy arrays or of tensors as one, time first."""
    stack: Any = np.array if xp is np else torch.stack
    info = infos.align(xp, [step.info for step in steps], [step.done for step in steps])
    columns = {
        name: tree.map(lambda *leaves: stack(leaves), *[getattr(step, name) for step in steps])
        for name in vars(steps[0]).keys() - {"info"}
    }
    return Step(**columns, info={key: stack(column) for key, column in info.items()})
