"""One Gymnasium env of a batch, in whichever process it runs."""

import collections
import contextlib
import copy
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import cloudpickle
import gymnasium as gym
import numpy as np

from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos
from surefoot.engines.mujoco_slot import MUJOCO_ALARMS

if TYPE_CHECKING:
    from mujoco import MjData

Info = dict[str, object]
RandomState = Mapping[str, Any] | None

LONGEST_REPLAY = 100_000
"""An episode this long cannot resume: its first actions are dropped, so that memory stays flat."""
HAS_OTHER_INFO = "_other_info"
"""A flag in a step's info that says that `take_other_info` has something to give."""
_GENERATOR = ("_np_random", "_np_random_seed")


class SavedEpisode(TypedDict):
    start: Mapping[str, Any]
    """The `seed` of the episode's reset, or else the `random` state before it."""
    changed: dict[str, Tree]
    """The attributes that `call` has changed on the env."""
    wrappers: list[dict[str, Tree]]
    """The same for each wrapper, innermost first."""
    random: RandomState
    steps: int | None
    """None if there were too many to keep."""
    actions: Tree


class GymSlot:
    """One env, and what it takes to replay its current episode."""

    def __init__(self, env: gym.Env, number: int) -> None:
        self.env, self.number = env, number
        self.layers = [attributes.Changes(layer, _GENERATOR) for layer in _layers(env)]
        self.actions = collections.deque[tuple[Tree, int]](maxlen=LONGEST_REPLAY)
        """Each step's batch of actions, and this slot's row in it."""
        self.on_mujoco = self.mujoco_data() is not None
        self.alarms = np.zeros(0, int)
        """A view of MuJoCo's counters of bad values in this episode."""
        self.other_info: Info | None = None
        """The entries of step infos that arrays cannot hold. None until an adapter wants them."""
        self._start: Mapping[str, Any] = {"seed": None, "random": None}
        self._reset_info: Info = {}
        self._options: Info | None = None

    def reset(self, seed: int | None) -> Tree:
        self._start = {"seed": seed, "random": self._random_state() if seed is None else None}
        self.actions.clear()
        options: dict[str, Info] = {"options": self._options} if self._options else {}
        self._options = None
        obs, self._reset_info = self.env.reset(seed=seed, **options)
        # Looked up each time, since some envs rebuild their data at a reset.
        if self.on_mujoco and (data := self.mujoco_data()) is not None:
            self.alarms = data.warning.number[MUJOCO_ALARMS]
            self.alarms[:] = 0
        return obs

    def mujoco_data(self) -> "MjData | None":
        mujoco, data = sys.modules.get("mujoco"), getattr(self.env.unwrapped, "data", None)
        return data if mujoco and isinstance(data, mujoco.MjData) else None

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Note what changes on the env and on its wrappers."""
        owners = [layer.owner for layer in self.layers]
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.watch(owners))
            yield

    def save(self) -> SavedEpisode:
        return {
            "start": self._start,
            "changed": self.layers[0].packed,
            "wrappers": [layer.packed for layer in self.layers[1:]],
            "random": self._random_state(),
            "steps": len(self.actions) if len(self.actions) < LONGEST_REPLAY else None,
            "actions": self._stacked_actions() if self.actions else None,
        }

    def restore_attributes(self, saved: SavedEpisode) -> None:
        changed = [saved["changed"], *saved["wrappers"]]
        for layer, packed in zip(self.layers, changed, strict=False):
            layer.restore(packed)

    def set_random_state(self, state: RandomState) -> None:
        if state is not None:
            self.env.unwrapped.np_random.bit_generator.state = state

    def _random_state(self) -> RandomState:
        source = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        return None if source is None else source.state

    def _stacked_actions(self) -> Tree:
        """The episode's actions, time first."""
        batches, rows = zip(*self.actions, strict=True)
        return tree.map(
            lambda *xs: np.stack([x[i] for x, i in zip(xs, rows, strict=True)]), *batches
        )

    # An `Env` has only numeric step infos, and treats all slots alike. Other libraries' vector envs
    # give every info and reach each env by itself, so their adapters use the methods below.

    def identity(self) -> tuple[int, int]:
        """Equal for two slots only if they step the very same env."""
        return os.getpid(), id(self.env.unwrapped)

    def keep_other_info(self) -> None:
        self.other_info = {}

    def note_other_info(self, info: Info, in_arrays: set[str]) -> None:
        if self.other_info is not None and not info.keys() <= in_arrays:
            self.other_info |= {key: _copied(info[key]) for key in info if key not in in_arrays}

    def take_other_info(self, reader: int) -> Info:
        """`reader` is the id of the process that asks."""
        info, self.other_info = self.other_info or {}, {}
        return _sendable(info, reader)

    def reset_info(self, reader: int) -> Info:
        given = self._reset_info if isinstance(self._reset_info, Mapping) else {}
        info = {key: _copied(x) for key, x in given.items() if key not in infos.RESERVED}
        return _sendable(info, reader)

    def set_options(self, options: Sequence[Info | None]) -> None:
        """Give the next reset its options. `options` has an entry for every slot of the batch."""
        self._options = copy.deepcopy(options[self.number])

    def is_wrapped(self, kinds: Collection[str]) -> bool:
        """The classes are given by name, so that a worker need not import their libraries."""
        bases = (base for layer in self.layers[1:] for base in type(layer.owner).__mro__)
        return any(f"{base.__module__}.{base.__qualname__}" in kinds for base in bases)

    def is_method(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name) and callable(self.env.get_wrapper_attr(name))

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        found = attributes.through_wrappers(self.env, name)
        with self.watch():
            return _copied(found(*args, **kwargs) if callable(found) else found)

    def set_attr(self, name: str, value: object) -> None:
        attributes.through_wrappers(self.env, name)
        with self.watch():
            self.env.set_wrapper_attr(name, copy.copy(value))


def _layers(env: gym.Env) -> list[gym.Env]:
    """An env and then its wrappers, innermost first."""
    return [*_layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def _copied(value: object) -> object:
    """A copy of arrays and containers, since an env may reuse them. Other objects are shared."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, (np.ndarray, list, set)) else value


def _sendable(info: Info, reader: int) -> Info:
    """The info without what cannot leave this process, if the reader is another process."""
    return info if reader == os.getpid() else {k: x for k, x in info.items() if _picklable(x)}


def _picklable(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
