"""`Simulator`, a user's own batch of simulations, and the slots that check and copy its results."""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import Space

from surefoot.bridge import host
from surefoot.core import seeding, snapshot, spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError, SimulatorError
from surefoot.core.settings import read_setting, whole_number
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.runner import Slots, as_dtype
from surefoot.tasks.task import Array

_FIXED = ("num_envs", "observation_space", "action_space", "device", "max_episode_steps", "dt")
_IN_USE = weakref.WeakValueDictionary[int, "SimulatorSlots"]()
"""The slots that are open, by the id of the object that the user gave."""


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
        and text, in any dicts, lists and tuples. With None, a resume restores its
        attributes and restarts every episode."""
        return None

    def load_state_dict(self, state: Tree) -> None:
        """Go back to what `state_dict` returned. `reset` has been called before."""
        raise ConfigError(f"{type(self).__name__} cannot load a state. Give it a load_state_dict.")

    def render(self, slot: int) -> Array:
        """A picture of one slot, as `[height, width, 3]` uint8."""
        raise ConfigError(f"{type(self).__name__} cannot be drawn. Give it a render(slot) method.")

    def close(self) -> None:  # noqa: B027
        """Free what the simulator holds. The env calls this once."""


class SimulatorSlots(Slots):
    """The `batched` engine."""

    def __init__(self, simulator: Simulator, asked: int, source: object) -> None:
        """`asked` is the `num_envs` of `make`, where 1 leaves it to the simulator. `source` is the
        user's object: the simulator itself, or the vector env within it."""
        self._simulator, self._source, self.name = simulator, source, type(source).__name__
        _check_members(simulator)
        if id(source) in _IN_USE:
            raise ConfigError(
                f"This {self.name} already belongs to an env, and two cannot share its slots. "
                "Build another, or pass the class."
            )
        self.size = whole_number(f"{self.name}.num_envs", simulator.num_envs, 1)
        if asked not in (1, self.size):
            raise ConfigError(
                f"This {self.name} has {self.size} slots, not {asked}. Leave num_envs out."
            )
        self.limit = simulator.max_episode_steps
        if self.limit is not None:
            self.limit = whole_number(f"{self.name}.max_episode_steps", self.limit, 1)
        self.observation_space = spaces.as_delivered(simulator.observation_space)
        self.action_space = simulator.action_space
        self.dt = read_setting(f"{self.name}.dt", simulator.dt, float | None)
        self.device = None if simulator.device is None else host.resolve_device(simulator.device)
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._leaf_spaces = tree.paths(self._observation_spaces)
        self.attributes = [attributes.Attributes([source], self.device)]
        self._seed = self._steps = 0
        """These decide the seeds of the episodes that replace those that a load has lost."""
        self._started = False
        _IN_USE[id(source)] = self

    def reset(self, ids: np.ndarray | None, seeds: np.ndarray | None) -> Tree:
        if seeds is not None:
            self._seed, self._steps = int(seeds[0]), 0
        elif not self._started:  # after a load
            seeds = seeding.slot_seeds(seeding.derive(self._seed, f"{self._steps}"), self.size)
        obs = self._simulator.reset(self._mask(ids), copy.copy(seeds))
        self._started = True
        return self._observation("reset", obs, ids)

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        result = self._simulator.step(tree.map(self._rows, action), self._mask(ids))
        self._steps += 1
        if not isinstance(result, tuple) or len(result) != 5:
            raise SimulatorError(
                f"{self.name}.step must return (obs, reward, terminated, truncated, info), not "
                f"{_described(result)}."
            )
        obs, reward, terminated, truncated, info = result
        return SimStep(
            self._observation("step", obs, ids),
            self._as_dtype(self._checked("step", "reward", reward, (), ids), np.float32),
            self._flags("terminated", terminated, ids),
            self._flags("truncated", truncated, ids),
            self._flags("diverged", None, ids),
            self._info(info, ids),
        )

    def render(self, slot: int) -> np.ndarray:
        frame = host.to_host(self._simulator.render(slot))
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise SimulatorError(
                f"{self.name}.render gave {frame.dtype} of shape {frame.shape}. It must give uint8 "
                "of shape (height, width, 3)."
            )
        return frame

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        value = self.attributes[0].call(attributes.attribute(self._source, name), args, kwargs)
        return [attributes.handed_out(value)] * self.size

    def set_attr(self, name: str, value: object) -> None:
        old = attributes.attribute(self._source, name)
        if name in _FIXED:
            raise ConfigError(
                f"A simulator's {name} is fixed once its env is made. Make a new env."
            )
        if torch.is_tensor(old) and isinstance(value, (np.ndarray, int, float)):
            value = torch.tensor(value).to(old.dtype).to(old.device)  # the env made it an array
        else:
            value = copy.copy(value)
        setattr(self._source, name, value)
        self.attributes[0].forget(name)

    def save(self) -> Tree:
        own = snapshot.snapshot(self._simulator.state_dict())
        changes = self.attributes[0].save(only_calls=own is not None)
        return {"own": own, "seed": self._seed, "steps": self._steps, **changes}

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        if snapshot.FOREIGN in snapshot.kinds(own := state["own"]):
            raise CheckpointError(
                f"{self.name}.state_dict gave an object that a checkpoint cannot hold. Return only "
                f"arrays, tensors, numbers and text. {attributes.START_ANEW}"
            )
        self._seed, self._steps = state["seed"], state["steps"]
        if own is None or not self._started:
            self._started = False
            self.reset(None, None)
        self.attributes[0].load_calls(state)
        self.attributes[0].load(state.get("attributes"))
        if own is not None:
            self._simulator.load_state_dict(snapshot.restore(None, own, self.device))
        return np.full(self.size, own is None)

    def close(self) -> None:
        del _IN_USE[id(self._source)]
        self._simulator.close()

    # The methods below depend on the kind of array, so `TensorSlots` replaces most of them.

    _as_dtype = staticmethod(as_dtype)

    def _mask(self, ids: Array | None) -> Array:
        mask = np.zeros(self.size, bool)
        mask[slice(None) if ids is None else ids] = True
        return mask

    def _rows(self, array: Array, ids: Array | None = None) -> Array:
        """A copy of the rows `ids`, or of all."""
        return array.copy() if ids is None else array[ids]

    def _numbers(self, value: object) -> Array | None:
        """An array of real numbers, which may be no copy, or None if `value` is something else."""
        return infos.numeric(host.to_host(value) if isinstance(value, torch.Tensor) else value)

    def _observation(self, method: str, obs: Tree, ids: Array | None) -> Tree:
        found = tree.paths(obs)
        if found.keys() != self._leaf_spaces.keys():
            raise SimulatorError(
                f"{self.name}.{method} gave {_described(obs)} as the observation, which does not "
                f"fit the space {self.observation_space}."
                + (" Return the observation alone, with no info." if method == "reset" else "")
            )
        leaves = []
        for path, space in self._leaf_spaces.items():
            what = f"obs[{path!r}]" if path else "obs"
            rows = self._checked(method, what, found[path], space.shape, ids)
            try:
                leaves.append(self._as_dtype(rows, space.dtype))
            except ValueError as error:
                raise SimulatorError(
                    f"{self.name}.{method} gave {what} outside its space {space}: {error}."
                ) from error
        return tree.unflatten(self._observation_spaces, leaves)

    def _flags(self, what: str, value: Array | None, ids: Array | None) -> Array:
        if value is None:
            return np.zeros(self.size if ids is None else len(ids), bool)
        rows = self._checked("step", what, value, (), ids)
        if rows.dtype != bool and not np.isin(rows, (0, 1)).all():
            raise SimulatorError(
                f"{self.name}.step gave {what} with values other than 0 and 1. Return (obs, "
                "reward, terminated, truncated, info), with bools for the flags."
            )
        return rows.astype(bool, copy=False)

    def _info(self, info: object, ids: Array | None) -> dict[str, Array]:
        """Text and objects are left out, as on every engine."""
        if not isinstance(info, Mapping):
            raise SimulatorError(
                f"{self.name}.step gave {_described(info)} as info. It must be one dict of "
                "[num_envs, ...] arrays, which may be empty."
            )
        entries = {}
        for key, value in infos.flatten(info).items():
            if (array := self._numbers(value)) is not None:
                if array.shape[:1] != (self.size,):
                    raise self._misshapen("step", f"info[{key!r}]", array, array.shape[1:])
                entries[key] = self._rows(array, ids)
        return entries

    def _checked(
        self, method: str, what: str, value: Array, shape: tuple[int, ...], ids: Array | None
    ) -> Array:
        """`_rows` of an array that must have that shape for each slot."""
        array = self._numbers(value)
        if array is None or array.shape != (self.size, *shape):
            raise self._misshapen(method, what, value, shape)
        return self._rows(array, ids)

    def _misshapen(
        self, method: str, what: str, value: object, shape: tuple[int, ...]
    ) -> SimulatorError:
        return SimulatorError(
            f"{self.name}.{method} gave {_described(value)} as {what}. It must be an array or a "
            f"tensor of real numbers, of shape {(self.size, *shape)}: a row for every slot, "
            "whatever the mask."
        )


def _check_members(simulator: Simulator) -> None:
    kind = type(simulator)
    if not hasattr(simulator, "num_envs"):
        raise ConfigError(f"Set {kind.__name__}.num_envs to its number of slots.")
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(simulator, name, None), Space):
            raise ConfigError(f"Set {kind.__name__}.{name} to the Gymnasium space of one slot.")
        spaces.as_tree(getattr(simulator, name))
    if saves_state(simulator) != (kind.load_state_dict is not Simulator.load_state_dict):
        raise ConfigError(f"Give {kind.__name__} both state_dict and load_state_dict, or neither.")


def saves_state(simulator: Simulator) -> bool:
    return type(simulator).state_dict is not Simulator.state_dict


def _described(value: object) -> str:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"one {type(value).__name__}"
