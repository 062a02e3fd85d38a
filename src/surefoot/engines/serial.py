"""Gymnasium envs, stepped one after another. Each worker of `parallel` runs one of these too."""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import gymnasium as gym
import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError
from surefoot.core.memory import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos, rendering, tap
from surefoot.engines.episodes import SimStep
from surefoot.engines.mujoco_slot import DataSlot, MujocoSlot
from surefoot.engines.runner import Slots

if TYPE_CHECKING:
    from mujoco import MjData

Factory = Callable[[], gym.Env]

LONGEST_REPLAY = 100_000
"""An episode this long cannot resume: its first actions are dropped, so that memory stays flat."""
MUJOCO_ALARMS = slice(3, 7)
"""MuJoCo's counters of bad positions, velocities, accelerations and controls. It resets itself on
the first three, and goes on with no control on the last."""
_GENERATOR = ("_np_random", "_np_random_seed")


RandomState = Mapping[str, Any] | None


class EpisodeStart(TypedDict):
    seed: int | None
    random: RandomState


class SavedEpisode(TypedDict):
    start: EpisodeStart
    changed: dict[str, Tree]
    wrappers: NotRequired[list[dict[str, Tree]]]
    """The same for each wrapper, innermost first."""
    random: RandomState
    steps: int | None
    """None if there were too many to keep."""
    actions: Tree


class RecordedEnv:
    """One env, and what it takes to replay its current episode."""

    def __init__(self, env: gym.Env, number: int) -> None:
        self.env, self.number = env, number
        self.layers = [attributes.Changes(x, _GENERATOR) for x in _layers(env)]
        self.start: EpisodeStart = {"seed": None, "random": None}
        self.actions = collections.deque[tuple[Tree, int]](maxlen=LONGEST_REPLAY)
        """Each step's batch of actions, and this slot's row in it."""
        self.on_mujoco = isinstance(env, gym.Env) and mujoco_data(env) is not None
        self.alarms = np.zeros(0, int)
        self.reset_info: tap.Info = {}
        self.options: tap.Info | None = None
        self.unread: tap.Info | None = None
        """These three are for adapters: see `tap`."""

    def reset(self, seed: int | None) -> Tree:
        self.start = {"seed": seed, "random": self.random_state() if seed is None else None}
        self.actions.clear()
        options: dict[str, tap.Info] = {"options": self.options} if self.options else {}
        self.options = None
        obs, self.reset_info = self.env.reset(seed=seed, **options)
        # Looked up each time, since some envs rebuild their data at a reset.
        if self.on_mujoco and (data := mujoco_data(self.env)) is not None:
            self.alarms = data.warning.number[MUJOCO_ALARMS]
            self.alarms[:] = 0
        return obs

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Note what changes on the env and on its wrappers."""
        owners = [layer.owner for layer in self.layers]
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.watch(owners))
            yield

    def recorded(self) -> Tree:
        """The episode's actions, time first."""
        batches, rows = zip(*self.actions, strict=True)
        return tree.map(
            lambda *xs: np.stack([x[i] for x, i in zip(xs, rows, strict=True)]), *batches
        )

    def random_state(self) -> RandomState:
        source = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        return None if source is None else source.state

    def set_random_state(self, state: RandomState) -> None:
        if state is not None:
            self.env.unwrapped.np_random.bit_generator.state = state


class GymSlots(Slots[list[SavedEpisode]]):
    """One Gymnasium env a factory."""

    can_rest = True
    why_lost = (
        "since replaying their actions led elsewhere. For an exact resume, an env must draw all "
        "its randomness from self.np_random and carry nothing from one episode to the next."
    )

    def __init__(
        self, factories: Sequence[Factory], first_slot: int = 0, position: np.ndarray | None = None
    ) -> None:
        """`position[0]` is kept at the slot whose env is running, for another process to read."""
        self._position = [0] if position is None else position.data
        self.size, self.first_slot = len(factories), first_slot
        self._slots: list[RecordedEnv] = []
        self._lent: contextlib.ExitStack | None = None
        """Watches for writes to the containers that `call` has returned, until the envs move."""
        self._camera = rendering.Camera()
        try:
            for index, factory in enumerate(factories):
                with self._blame(index):
                    self._slots.append(RecordedEnv(factory(), first_slot + index))
                self._admit(index)
        except BaseException:
            self.close()
            raise
        first = self._slots[0].env
        self.observation_space = spaces.as_delivered(first.observation_space)
        self.action_space = first.action_space
        self.name = first.spec.id if first.spec else type(first.unwrapped).__name__
        fps = first.metadata.get("render_fps")
        self.dt = 1 / fps if fps else None
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._on_mujoco = any(slot.on_mujoco for slot in self._slots)
        self._untimed: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._on_mujoco:
            from surefoot.engines.mujoco_timers import Untimed

            self._untimed = Untimed()

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        self._note_lent()
        observations = []
        for index in ids.tolist():
            self._position[0] = self.first_slot + index
            try:
                observations.append(
                    self._slots[index].reset(None if seeds is None else int(seeds[index]))
                )
            except Exception as error:
                self._name_slot(error)
                raise
        return self._stack(observations)

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        if self._lent:
            self._note_lent()
        if ids is None:
            return self._step_each(self._slots, action)
        chosen = [self._slots[index] for index in ids]
        return self._step_each(chosen, tree.map(lambda leaf: leaf[ids], action))

    def _step_each(self, slots: Sequence[RecordedEnv], action: Tree) -> SimStep:
        given, results = self._rows(action), []  # copies, since an env may write to its action
        position = self._position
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
        if slots[0].unread is not None:
            tap.note_unread(slots, info, gathered)
        return SimStep(self._stack(obs), reward, terminated, truncated, diverged, gathered)

    def render(self, slot: int) -> np.ndarray:
        env = self._slots[slot].env
        data = mujoco_data(env)
        if data is not None:
            return self._camera.shoot(data.model, data)
        return rendering.gymnasium_frame(env)

    def mujoco(self, slot: int) -> MujocoSlot:
        data = mujoco_data(self._slots[slot].env)
        return super().mujoco(slot) if data is None else DataSlot(data)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        self._note_lent()
        results = []
        for index, slot in enumerate(self._slots):
            value = attributes.through_wrappers(slot.env, name)
            if callable(value):
                with self._blame(index), slot.watch():
                    value = value(*args, **kwargs)
            if isinstance(value, (dict, list, set, collections.deque)):
                self._lent = self._lent or contextlib.ExitStack()
                self._lent.enter_context(slot.watch())
            results.append(value)
        return [x.copy() if isinstance(x, np.ndarray) else x for x in results]

    def set_attr(self, name: str, value: object) -> None:
        self._note_lent()
        for slot in self._slots:
            attributes.through_wrappers(slot.env, name)
        for slot in self._slots:
            slot.env.set_wrapper_attr(name, copy.copy(value))
            for layer in slot.layers:
                layer.forget(name)

    def visit(self, fn: Callable[[RecordedEnv], object], ids: np.ndarray) -> list[object]:
        results = []
        for index in ids.tolist():
            self._position[0] = self.first_slot + index
            results.append(fn(self._slots[index]))
        return results

    def changed(self) -> dict[str, bool]:
        return attributes.merged(x.savable() for slot in self._slots for x in slot.layers)

    def save(self) -> list[SavedEpisode]:
        self._note_lent()
        return [
            {
                "start": slot.start,
                "changed": slot.layers[0].packed,
                "wrappers": [layer.packed for layer in slot.layers[1:]],
                "random": slot.random_state(),
                "steps": len(slot.actions) if len(slot.actions) < LONGEST_REPLAY else None,
                "actions": slot.recorded() if slot.actions else None,
            }
            for slot in self._slots
        ]

    def load(self, state: list[SavedEpisode], obs: Tree) -> np.ndarray:
        self._note_lent()
        lost = np.ones(self.size, bool)
        for index, (slot, saved) in enumerate(zip(self._slots, state, strict=True)):
            changed = [saved["changed"], *saved.get("wrappers", ())]
            for layer, packed in zip(slot.layers, changed, strict=False):
                layer.restore(packed)
            if saved["steps"] is not None:
                with self._blame(index):
                    replayed = self._replay(index, saved)
                pairs = tree.map(lambda a, b, i=index: np.array_equal(a[0], b[i]), replayed, obs)
                lost[index] = replayed is None or not all(tree.leaves(pairs))
            slot.set_random_state(saved["random"])
        return lost

    def close(self) -> None:
        self._camera.close()
        for slot in self._slots:
            if isinstance(slot.env, gym.Env):
                slot.env.close()

    def _note_lent(self) -> None:
        if self._lent:
            self._lent.close()
            self._lent = None

    def _replay(self, index: int, saved: SavedEpisode) -> Tree:
        """The observation that the saved episode's actions lead to, or None if it ends early."""
        ids, seed = np.array([index]), saved["start"]["seed"]
        self._slots[index].set_random_state(saved["start"]["random"])
        obs = self.reset(ids, None if seed is None else np.full(self.size, seed))
        for step in range(saved["steps"] or 0):
            action = tree.map(lambda x, t=step: x[t : t + 1], saved["actions"])
            result = self._step_each([self._slots[index]], action)
            if result.terminated[0] or result.truncated[0]:
                return None
            obs = result.obs
        return obs

    def _admit(self, index: int) -> None:
        env, first = self._slots[index].env, self._slots[0].env
        if not isinstance(env, gym.Env):
            raise ConfigError(f"A factory must return a gymnasium.Env, not {type(env).__name__}.")
        if index == 0:
            data = mujoco_data(env)
            each = 4096 + 8 * spaces.space_nbytes(env.observation_space)
            each += 0 if data is None else data.nbuffer + data.model.nbuffer
            require_memory(each * self.size, f"{self.size:,} envs", "Lower num_envs.")
            return
        if env.unwrapped is first.unwrapped:
            raise ConfigError("The factory returned the same env twice. It must build a new one.")
        check_alike(first, env, self.first_slot, self.first_slot + index)

    def _rows(self, action: Tree) -> list[Tree]:
        """A copy of each slot's action."""
        if isinstance(action, np.ndarray):
            return list(action.copy())
        columns = zip(*[leaf.copy() for leaf in tree.leaves(action)], strict=True)
        return [tree.unflatten(action, row) for row in columns]

    def _stack(self, observations: Sequence[Tree]) -> Tree:
        try:
            return tree.map(_stack_leaf, self._observation_spaces, *observations)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise SimulatorError(
                f"An observation does not fit the space {self.observation_space}: {error}. Mend "
                "the env or its observation_space."
            ) from error

    @contextlib.contextmanager
    def _blame(self, index: int) -> Iterator[None]:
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


def mujoco_data(env: gym.Env) -> "MjData | None":
    """The `MjData` of an env that runs on MuJoCo, else None."""
    mujoco, data = sys.modules.get("mujoco"), getattr(env.unwrapped, "data", None)
    return data if mujoco and isinstance(data, mujoco.MjData) else None


def _layers(env: gym.Env) -> list[gym.Env]:
    """An env and then its wrappers, innermost first."""
    return [*_layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def _stack_leaf(space: gym.Space, *rows: object) -> np.ndarray:
    batch = np.array(rows)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"it has shape {batch.shape[1:]}, not {space.shape}")
    return batch if batch.dtype == space.dtype else in_space_dtype(space, batch)


def in_space_dtype(space: gym.Space, batch: np.ndarray) -> np.ndarray:
    """Raises a `ValueError` if that changes an integer."""
    with np.errstate(all="ignore"):  # too large for float32 becomes infinite, and so diverged
        converted = batch.astype(space.dtype, copy=False)
    if converted.dtype.kind != "f" and (converted != batch).any():
        raise ValueError(f"its values do not fit in {space.dtype}")
    return converted


def _column(values: Sequence[object], dtype: type) -> np.ndarray:
    """One number a slot. Some envs wrap theirs in an array."""
    column: np.ndarray = np.array(values, dtype)
    return column if column.ndim == 1 else column.reshape(len(values))


def _flags(values: Sequence[object]) -> np.ndarray:
    return _column(values, bool) if any(values) else np.zeros(len(values), bool)
