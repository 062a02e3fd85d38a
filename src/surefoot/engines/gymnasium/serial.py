"""Gymnasium envs, stepped one after another. Each worker of `parallel` runs one of these too."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence

import gymnasium as gym
import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError
from surefoot.core.machine import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos, rendering
from surefoot.engines.episodes import SimStep
from surefoot.engines.gymnasium.slot import HAS_OTHER_INFO, GymSlot, Info, SavedEpisode
from surefoot.engines.mujoco_slot import DataSlot, MujocoSlot
from surefoot.engines.runner import Result, Slots, in_space_dtype

Factory = Callable[[], gym.Env]


class GymSlots(Slots):
    """One env from each factory. A saved episode is brought back by replaying its actions."""

    can_pause = True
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
        self._slots: list[GymSlot] = []
        self._watching: contextlib.ExitStack | None = None
        """Watches for writes to the containers that `call` has returned, until the envs move."""
        self._camera = rendering.Camera()
        try:
            for index, factory in enumerate(factories):
                with self._running_slot(index):
                    env = factory()
                if not isinstance(env, gym.Env):
                    raise ConfigError(
                        f"A factory must return a gymnasium.Env, not {type(env).__name__}."
                    )
                self._slots.append(GymSlot(env, first_slot + index))
                self._check_newest()
        except BaseException:
            self.close()
            raise
        self.changes = [layer for slot in self._slots for layer in slot.layers]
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
        self._stop_watching()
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
        if self._watching:
            self._stop_watching()
        if ids is None:
            return self._step_each(self._slots, action)
        chosen = [self._slots[index] for index in ids]
        return self._step_each(chosen, tree.map(lambda leaf: leaf[ids], action))

    def _step_each(self, slots: Sequence[GymSlot], action: Tree) -> SimStep:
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
        if slots[0].other_info is not None:
            _note_other_info(slots, info, gathered)
        return SimStep(self._stack(obs), reward, terminated, truncated, diverged, gathered)

    def render(self, slot: int) -> np.ndarray:
        if (data := self._slots[slot].mujoco_data()) is not None:
            return self._camera.shoot(data.model, data)
        return rendering.gymnasium_frame(self._slots[slot].env)

    def mujoco(self, slot: int) -> MujocoSlot:
        data = self._slots[slot].mujoco_data()
        return super().mujoco(slot) if data is None else DataSlot(data)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        self._stop_watching()
        results = []
        for index, slot in enumerate(self._slots):
            value = attributes.through_wrappers(slot.env, name)
            if callable(value):
                with self._running_slot(index), slot.watch():
                    value = value(*args, **kwargs)
            if isinstance(value, (dict, list, set, collections.deque)):
                self._watching = self._watching or contextlib.ExitStack()
                self._watching.enter_context(slot.watch())
            results.append(value)
        return [x.copy() if isinstance(x, np.ndarray) else x for x in results]

    def set_attr(self, name: str, value: object) -> None:
        self._stop_watching()
        for slot in self._slots:
            attributes.through_wrappers(slot.env, name)
        for slot in self._slots:
            slot.env.set_wrapper_attr(name, copy.copy(value))
            for layer in slot.layers:
                layer.forget(name)

    def visit(self, fn: Callable[[GymSlot], Result], mask: np.ndarray) -> list[Result]:
        results = []
        for index in mask.nonzero()[0].tolist():
            self._position[0] = self.first_slot + index
            results.append(fn(self._slots[index]))
        return results

    def save(self) -> list[SavedEpisode]:
        self._stop_watching()
        return [slot.save() for slot in self._slots]

    def load(self, state: list[SavedEpisode], obs: Tree) -> np.ndarray:
        self._stop_watching()
        lost = np.ones(self.size, bool)
        for index, (slot, saved) in enumerate(zip(self._slots, state, strict=True)):
            slot.restore_attributes(saved)
            if saved["steps"] is not None:
                with self._running_slot(index):
                    replayed = self._replay(index, saved)
                pairs = tree.map(lambda a, b, i=index: np.array_equal(a[0], b[i]), replayed, obs)
                lost[index] = replayed is None or not all(tree.leaves(pairs))
            slot.set_random_state(saved["random"])
        return lost

    def close(self) -> None:
        self._camera.close()
        for slot in self._slots:
            slot.env.close()

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching.close()
            self._watching = None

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

    def _check_newest(self) -> None:
        """The first env tells how much memory all will take, and the others must be like it."""
        first, newest = self._slots[0], self._slots[-1]
        if newest is first:
            data = first.mujoco_data()
            each = 4096 + 8 * spaces.space_nbytes(first.env.observation_space)
            each += 0 if data is None else data.nbuffer + data.model.nbuffer
            require_memory(each * self.size, f"{self.size:,} envs", "Lower num_envs.")
        elif newest.env.unwrapped is first.env.unwrapped:
            raise ConfigError("The factory returned the same env twice. It must build a new one.")
        else:
            check_alike(first.env, newest.env, first.number, newest.number)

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
        slot.note_other_info(info, in_arrays)
    if any(slot.other_info for slot in slots):
        gathered[HAS_OTHER_INFO] = np.ones(len(slots), bool)


def _stack_leaf(space: gym.Space, *rows: object) -> np.ndarray:
    batch = np.array(rows)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"it has shape {batch.shape[1:]}, not {space.shape}")
    return batch if batch.dtype == space.dtype else in_space_dtype(space, batch)


def _column(values: Sequence[object], dtype: type) -> np.ndarray:
    """One number a slot. Some envs wrap theirs in an array."""
    column: np.ndarray = np.array(values, dtype)
    return column if column.ndim == 1 else column.reshape(len(values))


def _flags(values: Sequence[object]) -> np.ndarray:
    return _column(values, bool) if any(values) else np.zeros(len(values), bool)
