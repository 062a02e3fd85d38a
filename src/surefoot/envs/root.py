"""What every engine's `Env` does alike: checks arguments, seeds, counts faults and saves."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from surefoot.bridge import host
from surefoot.core import ranks, seeding, tree
from surefoot.core.errors import CheckpointError, ConfigError, SimulatorError, warn
from surefoot.core.records import Step
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.engines import table
from surefoot.engines.mujoco_slot import MujocoSlot, Result, data_at
from surefoot.envs import actions, restarts
from surefoot.envs.env import Env

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

CHECK_EVERY = 100
NOT_REVERTED = (
    "{method} has changed {names}, which the loaded state does not hold. That stays as it is now. "
    "For the earlier value, load into a new env."
)

WARNINGS = {
    "diverged": (
        "The simulation of {name} diverged (NaN, infinity or a MuJoCo reset). Such an episode "
        "ends as truncated, and env.check() counts them. If it happens often, use a smaller "
        "time step or smaller actions."
    ),
    "bad_gradients": (
        "The gradient through {name} was not finite in slot {slot}. Such a gradient is zeroed, "
        "and env.check() counts them. If it happens often, use a shorter horizon or another "
        "backend."
    ),
}


class RootEnv(Env):
    """An env that owns its simulator. Engines fill in the private methods."""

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

    @abstractmethod
    def _reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None: ...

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
                seeds = seeding.slot_seeds(seed, self.num_envs, ranks.rank())
            if everything:
                self._random = np.random.default_rng(seeding.derive(seed, "actions", ranks.rank()))
        self._running = False
        self._reset(seeds, chosen)
        self._seeded = self._running = True
        self._moves += 1
        self._were_reset |= chosen
        return self._observe()

    def step(self, action: Tree) -> Step:
        return self._move(actions.batched(action, self._action_spaces, self.num_envs))

    def observe(self) -> Tree:
        return self._observe() if self._running else self.reset()

    def check(self) -> dict[str, int]:
        return dict(self._counts)

    def render(self, slot: int = 0) -> np.ndarray:
        return self._render(self._running_slot(slot))

    def mujoco(self, slot: int = 0) -> "tuple[MjModel, MjData]":
        model, state = self._on_mujoco(self._running_slot(slot), lambda x: (x.model(), x.state()))
        return model, data_at(model, state)

    def set_attr(self, name: str, value: Any) -> None:
        self._require_open()
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            value = host.to_host(value)
            value = value if value.ndim else value.item()
        self._set_attr(name, value)
        self._attributes[name] = value

    def state_dict(self) -> dict[str, Any]:
        self._require_open()
        state = {
            **self._identity(),
            "seed": self._seed,
            "counts": self.check(),
            "random": self._random.bit_generator.state if self._running else None,
            "attributes": {name: v for name, v in self._attributes.items() if self._savable(name)},
            "simulator": self._save() if self._running else None,
            "restarted": self._were_reset | host.to_host(self._ended),
        }
        return tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._require_open()
        saved = {key: state.get(key) for key in self._identity()}
        if saved != self._identity():
            raise CheckpointError(
                f"This state was saved by an env with {saved}, but this env has "
                f"{self._identity()}. Build the env the same way."
            )
        state = tree.map(lambda x: host.to_host(x) if torch.is_tensor(x) else x, state)
        if later := sorted(self._attributes.keys() - state["attributes"].keys()):
            warn(NOT_REVERTED.format(method="set_attr", names=", ".join(later)))
        for name, value in state["attributes"].items():
            self.set_attr(name, value)
        self._seed, self._counts = state["seed"], dict(state["counts"])
        self._seeded = self._running = False
        self._moves += 1
        if state["simulator"] is not None:
            self._random.bit_generator.state = state["random"]
            self._load(state["simulator"])
            self._were_reset, self._ended = self._lost | state.get("restarted", False), False
            self._seeded = self._running = True

    def close(self) -> None:
        if not self._closed:
            self._closed, self._running = True, False
            self._close()

    def _move(self, action: Tree) -> Step:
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
        return step

    def _restarted(self, device: torch.device) -> torch.Tensor:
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

    def _identity(self) -> dict[str, str | int]:
        return {"engine": table.named(self.engine).family, "num_envs": self.num_envs}

    def _savable(self, name: str) -> bool:
        plain = (bool, int, float, str, np.ndarray)
        savable = all(isinstance(leaf, plain) for leaf in tree.leaves(self._attributes[name]))
        if not savable:
            warn(f"The attribute {name!r} is not plain data and is not saved. Set it after a load.")
        return savable

    def _running_slot(self, slot: int) -> int:
        if slot not in range(self.num_envs):
            raise ConfigError(f"There is no slot {slot!r}. Choose 0 to {self.num_envs - 1}.")
        self.observe()
        return int(slot)

    def _require_open(self) -> None:
        if self._closed:
            raise SimulatorError(f"{self.name} is closed. Make a new env.")
