"""The `serial` engine: Gymnasium envs, stepped in turn. Each worker of `parallel` runs it too."""

import collections
import contextlib
import copy
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import gymnasium as gym
import numpy as np

from surefoot.core import seeding, snapshot, spaces, tree, users_code
from surefoot.core.errors import CheckpointError, ConfigError, DependencyError, SimulatorError
from surefoot.core.machine import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.mujoco import MUJOCO_ALARMS, Camera, DataSlot, MujocoSlot, Untimed
from surefoot.engines.runner import Result, Slots, as_dtype

if TYPE_CHECKING:
    from mujoco import MjData

Factory = Callable[[], gym.Env]
Info = dict[str, object]
RandomState = Mapping[str, Any] | None

LONGEST_REPLAY = 100_000
"""A longer episode cannot be replayed: its first actions are dropped, so that memory stays flat."""
HAS_OTHER_INFO = "_other_info"
"""A flag in a step's info that says that `take_other_info` has something to give."""


class GymSlot:
    """One env, and what it takes to replay its current episode."""

    def __init__(self, env: gym.Env, number: int) -> None:
        self.env, self.number = env, number
        self.attributes = attributes.Attributes(
            [*_layers(env), *users_code.globals_of(_layers(env))]
        )
        self.actions = collections.deque[tuple[Tree, int]](maxlen=LONGEST_REPLAY)
        """Each step's batch of actions, and this slot's row in it."""
        self.on_mujoco = mujoco_data(env) is not None
        self.alarms = np.zeros(0, int)
        """A view of MuJoCo's counters of bad values in this episode."""
        self.other_info: Info | None = None
        """The entries of step infos that arrays cannot hold. None until an adapter wants them."""
        self._start: Mapping[str, Any] = {"seed": None, "random": None}
        """The seed of this episode's reset, or else the random state before it."""
        self._reset_info: Info = {}
        self._options: Info | None = None

    def reset(self, seed: int | None) -> Tree:
        self._start = {"seed": seed, "random": self._random_state() if seed is None else None}
        self.actions.clear()
        options: dict[str, Info] = {"options": self._options} if self._options else {}
        self._options = None
        obs, self._reset_info = self.env.reset(seed=seed, **options)
        # Looked up each time, since some envs rebuild their data at a reset.
        if self.on_mujoco and (data := mujoco_data(self.env)) is not None:
            self.alarms = data.warning.number[MUJOCO_ALARMS]
            self.alarms[:] = 0
        return obs

    def save(self) -> Tree:
        return {
            "start": self._start,
            **self.attributes.save(),
            "random": self._random_state(),
            "steps": len(self.actions) if len(self.actions) < LONGEST_REPLAY else None,
            "actions": self._stacked_actions() if self.actions else None,
        }

    def restore(self, saved: Tree) -> None:
        """Give the env its saved attributes, whatever a replay has made of them."""
        self.attributes.load(saved.get("attributes"))
        self.set_random_state(saved["random"])
        self.alarms[:] = 0

    def hides_state(self, saved: Tree) -> bool:
        """Whether two episodes of the user's env differ, from one seed and the same attributes,
        and not by chance."""
        is_users = users_code.is_users(type(self.env.unwrapped))
        if not (saved.get("attributes") and is_users) or users_code.uses_chance(_layers(self.env)):
            return False
        return self._start_from(saved) != self._start_from(saved)

    @seeding.separate_generators(0)
    def _start_from(self, saved: Tree) -> bytes:
        """A fingerprint of how an episode begins, from the saved attributes."""
        self.restore(saved)
        first = [snapshot.snapshot(self.reset(0))]
        if saved["steps"]:
            with contextlib.suppress(Exception):  # the action may not be legal there
                first += self.env.step(_copied_rows(saved["actions"])[0])[:2]
        return snapshot.fingerprint(snapshot.snapshot(first))

    def attribute(self, name: str) -> object:
        """One that the env or one of its wrappers must have."""
        if self.env.has_wrapper_attr(name):
            return self.env.get_wrapper_attr(name)
        return attributes.attribute(self.env.unwrapped, name)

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
        bases = (base for layer in _layers(self.env)[1:] for base in type(layer).__mro__)
        return any(f"{base.__module__}.{base.__qualname__}" in kinds for base in bases)

    def is_method(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name) and callable(self.env.get_wrapper_attr(name))

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return _copied(self.attributes.call(self.attribute(name), args, kwargs))

    def set_attr(self, name: str, value: object) -> None:
        self.attribute(name)
        self.attributes.call(self.env.set_wrapper_attr, (name, copy.copy(value)), {})


def mujoco_data(env: gym.Env) -> "MjData | None":
    mujoco, data = sys.modules.get("mujoco"), getattr(env.unwrapped, "data", None)
    return data if mujoco and isinstance(data, mujoco.MjData) else None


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
    if reader == os.getpid():
        return info
    kept = {}
    for key, value in info.items():
        with contextlib.suppress(Exception):
            cloudpickle.dumps(value)
            kept[key] = value
    return kept


class GymSlots(Slots):
    """One env from each factory. A load replays each episode, and then restores the attributes."""

    can_pause = True

    def __init__(
        self, factories: Sequence[Factory], first_slot: int = 0, position: np.ndarray | None = None
    ) -> None:
        """`position[0]` is kept at the slot whose env is running, for another process to read."""
        self._position = [0] if position is None else position.data
        self.size, self.first_slot = len(factories), first_slot
        self._slots: list[GymSlot] = []
        self._camera = Camera()
        try:
            for index, factory in enumerate(factories):
                with self._running_slot(index):
                    env = factory()
                if not isinstance(env, gym.Env):
                    raise ConfigError(
                        f"A factory must return a gymnasium.Env, not {type(env).__name__}. To wrap "
                        "an env in Surefoot's transforms, give surefoot.build transform=."
                    )
                self._slots.append(GymSlot(env, first_slot + index))
                self._check_newest()
        except BaseException:
            self.close()
            raise
        self.attributes = [slot.attributes for slot in self._slots]
        first = self._slots[0].env
        self.observation_space = spaces.as_delivered(first.observation_space)
        self.action_space = first.action_space
        self.name = first.spec.id if first.spec else type(first.unwrapped).__name__
        fps = first.metadata.get("render_fps")
        self.dt = 1 / fps if fps else None
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._on_mujoco = any(slot.on_mujoco for slot in self._slots)
        self._untimed = Untimed() if self._on_mujoco else contextlib.nullcontext()

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        observations = []
        for index in ids.tolist():
            seed = None if seeds is None else int(seeds[index])
            with self._running_slot(index):
                observations.append(self._slots[index].reset(seed))
        return self._stack(observations)

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        if ids is None:
            return self._step_each(self._slots, action)
        chosen = [self._slots[index] for index in ids]
        return self._step_each(chosen, tree.map(lambda leaf: leaf[ids], action))

    def _step_each(self, slots: Sequence[GymSlot], action: Tree) -> SimStep:
        given, results, position = _copied_rows(action), [], self._position
        try:
            with self._untimed:
                for slot, own in zip(slots, given, strict=True):
                    position[0] = slot.number
                    results.append(slot.env.step(own))
        except Exception as error:
            self._name_slot(error)
            raise
        for row, slot in enumerate(slots):
            slot.actions.append((action, row))
        try:
            obs, reward, terminated, truncated, info = zip(*results, strict=True)
            reward = _column(reward, np.float32)
            terminated, truncated = _flags(terminated), _flags(truncated)
        except (ValueError, TypeError) as error:
            raise SimulatorError(
                "An env's step must return (observation, reward, terminated, truncated, info), "
                f"with one number for the reward and for each flag ({error})."
            ) from error
        diverged = np.zeros(len(slots), bool)
        if self._on_mujoco and any(b"".join([slot.alarms.tobytes() for slot in slots])):
            diverged[:] = [slot.alarms.any() for slot in slots]
        gathered = infos.gather(info)
        if slots[0].other_info is not None:
            _note_other_info(slots, info, gathered)
        return SimStep(self._stack(obs), reward, terminated, truncated, diverged, gathered)

    def render(self, slot: int) -> np.ndarray:
        if (data := mujoco_data(self._slots[slot].env)) is not None:
            return self._camera.shoot(data.model, data)
        return _picture(self._slots[slot].env)

    def mujoco(self, slot: int) -> MujocoSlot:
        data = mujoco_data(self._slots[slot].env)
        return super().mujoco(slot) if data is None else DataSlot(data)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        def call_one(slot: GymSlot) -> object:
            value = slot.attributes.call(slot.attribute(name), args, kwargs)
            return value.copy() if isinstance(value, np.ndarray) else value

        return self.visit(call_one, np.ones(self.size, bool))

    def set_attr(self, name: str, value: object) -> None:
        for slot in self._slots:
            slot.attribute(name)
        for slot in self._slots:
            slot.env.set_wrapper_attr(name, copy.copy(value))
            slot.attributes.forget(name)

    def visit(self, fn: Callable[[GymSlot], Result], mask: np.ndarray) -> list[Result]:
        results = []
        for index in mask.nonzero()[0].tolist():
            with self._running_slot(index):
                results.append(fn(self._slots[index]))
        return results

    def save(self) -> Tree:
        return [slot.save() for slot in self._slots]

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        lost = np.zeros(self.size, bool)
        for index, (slot, saved) in enumerate(zip(self._slots, state, strict=True)):
            slot.attributes.load_calls(saved)
            with self._running_slot(index):
                is_back = self._replays(index, saved, obs)
                has_iterator = saved.get("attributes") and slot.attributes.keep_an_iterator()
                if has_iterator or (not is_back and slot.hides_state(saved)):
                    raise CheckpointError(
                        f"{self.name} cannot go on where it stopped: it depends on something that "
                        "is not saved, such as an iterator or a closure. Keep its state in "
                        f"attributes, and draw from self.np_random. {attributes.START_ANEW}"
                    )
            if not is_back:
                lost[index] = not saved.get("attributes") or slot.attributes.hold(snapshot.FOREIGN)
        for slot, saved in zip(self._slots, state, strict=True):  # last, as envs may share objects
            slot.restore(saved)
        return lost

    def close(self) -> None:
        self._camera.close()
        for slot in self._slots:
            slot.env.close()

    def _replays(self, index: int, saved: Tree, expected: Tree) -> bool:
        """Take a saved episode's actions again. Returns whether they led to the same place."""
        slot, seed = self._slots[index], saved["start"]["seed"]
        slot.set_random_state(saved["start"]["random"])
        obs = self.reset(np.array([index]), None if seed is None else np.full(self.size, seed))
        for step in range(saved["steps"] or 0):
            action = tree.map(lambda x, t=step: x[t : t + 1], saved["actions"])
            try:
                obs, _, terminated, truncated, *_ = self._step_each([slot], action)
            except Exception:  # it has gone another way, where this action is not legal
                return False
            if terminated[0] or truncated[0]:
                return False
        return all(
            tree.leaves(tree.map(lambda a, b: np.array_equal(a[0], b[index]), obs, expected))
        )

    def _check_newest(self) -> None:
        """The first env tells how much memory all will take, and the others must be like it."""
        first, newest = self._slots[0], self._slots[-1]
        if newest is first:
            data = mujoco_data(first.env)
            each = 4096 + 8 * spaces.space_nbytes(first.env.observation_space)
            each += 0 if data is None else data.nbuffer + data.model.nbuffer
            require_memory(each * self.size, f"{self.size:,} envs", "Lower num_envs.")
        elif newest.env.unwrapped is first.env.unwrapped:
            raise ConfigError("The factory returned the same env twice. It must build a new one.")
        else:
            check_alike(first.env, newest.env, first.number, newest.number)

    def _stack(self, observations: Sequence[Tree]) -> Tree:
        try:
            return tree.map(_stack_leaf, self._observation_spaces, *observations)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise SimulatorError(
                f"An observation does not fit the space {self.observation_space}: {error}. Mend "
                "the env or its observation_space."
            ) from error

    @contextlib.contextmanager
    def _running_slot(self, index: int) -> Iterator[None]:
        """An error within this names the slot."""
        self._position[0] = self.first_slot + index
        try:
            yield
        except Exception as error:
            self._name_slot(error)
            raise

    def _name_slot(self, error: Exception) -> None:
        error.add_note(f"This was raised by the env in slot {self._position[0]}.")


def check_alike(first: object, other: object, first_slot: int, other_slot: int) -> None:
    """Refuse two envs, or two groups of them, whose spaces differ."""
    for kind in ("observation_space", "action_space"):
        if not spaces.same(getattr(first, kind), getattr(other, kind)):
            raise ConfigError(
                f"Slot {other_slot} has the {kind} {getattr(other, kind)}, but slot {first_slot} "
                f"has {getattr(first, kind)}. All envs of a batch need the same spaces."
            )


def _note_other_info(
    slots: Sequence[GymSlot], given: Sequence[Info], gathered: dict[str, np.ndarray]
) -> None:
    """Keep what `gathered` lacks, and flag it there, so that no other step needs a visit."""
    in_arrays = {*gathered, *infos.RESERVED}
    for slot, info in zip(slots, given, strict=True):
        if slot.other_info is not None and not info.keys() <= in_arrays:
            slot.other_info |= {key: _copied(info[key]) for key in info if key not in in_arrays}
    if any(slot.other_info for slot in slots):
        gathered[HAS_OTHER_INFO] = np.ones(len(slots), bool)


def _copied_rows(action: Tree) -> list[Tree]:
    """A copy of each slot's action, since an env may write to it."""
    if isinstance(action, np.ndarray):
        return list(action.copy())
    columns = zip(*[leaf.copy() for leaf in tree.leaves(action)], strict=True)
    return [tree.unflatten(action, row) for row in columns]


def _stack_leaf(space: gym.Space, *rows: object) -> np.ndarray:
    batch = np.array(rows)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"it has shape {batch.shape[1:]}, not {space.shape}")
    return batch if batch.dtype == space.dtype else as_dtype(batch, space.dtype)


def _column(values: Sequence[object], dtype: type) -> np.ndarray:
    """One number a slot. Some envs wrap theirs in an array."""
    column: np.ndarray = np.array(values, dtype)
    return column if column.ndim == 1 else column.reshape(len(values))


def _flags(values: Sequence[object]) -> np.ndarray:
    return _column(values, bool) if any(values) else np.zeros(len(values), bool)


def _picture(env: gym.Env) -> np.ndarray:
    """A picture from an env's own `render`, whatever mode it was built with."""
    inner = env.unwrapped
    if "rgb_array" not in inner.metadata.get("render_modes", ()):
        raise ConfigError(f"{type(inner).__name__} cannot be drawn: it has no 'rgb_array' mode.")
    mode, inner.render_mode = inner.render_mode, "rgb_array"
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    try:
        return np.array(inner.render(), np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise DependencyError(f"{type(inner).__name__} cannot be drawn: {error}") from error
    finally:
        inner.render_mode = mode
