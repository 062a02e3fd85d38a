"""Copies of a task: each slot's random stream, memory and randomized model."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import Space

from surefoot.core import machine, spaces, tree
from surefoot.core.errors import warn
from surefoot.core.machine import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos, rendering
from surefoot.engines.episodes import SimStep
from surefoot.engines.native.physics import NativePhysics, NativeSlot, Simulations
from surefoot.engines.runner import Slots, require_fit
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import Randomizer
from surefoot.tasks.task import Memory, SlotRandom


class TaskSlots(Slots):
    """The `native` engine."""

    can_pause = True

    def __init__(
        self, prepared: PreparedTask, size: int, threads: int | None, randomizer: Randomizer | None
    ) -> None:
        self.name, self.size, self.dt = prepared.name, size, prepared.dt
        self.observation_space = prepared.observation_space
        self.action_space = prepared.action_space
        each = Simulations.nbytes(prepared) + 10 * spaces.space_nbytes(self.observation_space)
        require_memory(each * size, f"{size:,} envs of {prepared.name}", "Lower num_envs.")

        self._prepared, self._task, self._driver = prepared, prepared.task, prepared.driver
        self._randomizer, self._recalled = randomizer, prepared.recalled
        threads = min(threads or machine.cores_for_rank(), size)
        randomized = randomizer.fields if randomizer else ()
        self._simulations = Simulations(prepared, size, threads, randomized)
        self._changes = attributes.Changes(self._task)
        self.changes = [self._changes]
        self._generators = [np.random.default_rng(0) for _ in range(size)]
        self._memory = tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), prepared.memory)
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._all_physics = NativePhysics(self._simulations, None, SlotRandom(self._generators))
        self._camera = rendering.Camera()

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        if seeds is not None:
            for index in ids:
                self._generators[index] = np.random.default_rng(seeds[index])
        random = self._random(ids)
        previous = {key: tree.map(lambda x: x[ids], self._memory[key]) for key in self._recalled}
        if seeds is not None:
            previous = tree.map(np.zeros_like, previous)
        if self._randomizer is not None:
            self._simulations.redraw(ids, self._randomizer.draw(np, len(ids), random))
        with np.errstate(all="ignore"):
            physics = NativePhysics(self._simulations, ids, random)
            memory, obs = self._driver.reset(physics, previous)
            return self._store(ids, memory, obs)

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        if ids is None:
            # The task may write to its action, which an action repeat gives it again.
            physics, memory, action = self._all_physics, dict(self._memory), action.copy()
        else:
            physics = NativePhysics(self._simulations, ids, self._random(ids))
            memory, action = tree.map(lambda x: x[ids], (self._memory, action))
        with np.errstate(all="ignore"):
            memory, obs, outcome, failed = self._driver.step(physics, memory, action)
            # Copies, since these may be views of arrays that are about to change.
            reward = outcome.reward.astype(np.float32)
            info = {key: value.copy() for key, value in infos.flatten(outcome.info).items()}
            never = np.zeros(len(reward), bool)
            terminated = never if outcome.terminated is None else outcome.terminated.astype(bool)
            return SimStep(self._store(ids, memory, obs), reward, terminated, never, failed, info)

    def render(self, slot: int) -> np.ndarray:
        return self._camera.shoot(self._prepared.model, self._simulations.posed(slot))

    def mujoco(self, slot: int) -> NativeSlot:
        return NativeSlot(self._simulations.batch, slot)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        value = attributes.attribute(self._task, name)
        if callable(value):
            fixed = self._prepared.fixed()
            with attributes.unshared(self._task), self._changes.watch():
                value = value(*args, **kwargs)
            for changed in [key for key, x in self._prepared.fixed().items() if x != fixed[key]]:
                warn(
                    f"{self.name}.{name} changed the task's {changed}, which is fixed once its env "
                    "is made, so that has no effect. Make a new env, or use randomize."
                )
        return [attributes.handed_out(value)] * self.size

    def set_attr(self, name: str, value: object) -> None:
        attributes.attribute(self._task, name)
        self._prepared.check_settable(name)
        setattr(self._task, name, copy.copy(value))
        self._changes.forget(name)

    def drawn(self) -> dict[str, np.ndarray]:
        return self._simulations.drawn

    def save(self) -> Tree:
        return {
            **self._simulations.save(),
            "memory": self._memory,
            "changed": self._changes.packed,
            "random": [generator.bit_generator.state for generator in self._generators],
        }

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        require_fit(self.name, {"memory": self._memory}, {"memory": state["memory"]})
        if self._randomizer is not None:
            drawn = self._randomizer.fill_missing(state["drawn"], self._simulations.drawn)
            state = {**state, "drawn": drawn}
        self._simulations.load(state)
        self._changes.restore(state["changed"])
        self._memory = tree.map(lambda _, saved: saved, self._memory, state["memory"])
        for generator, saved in zip(self._generators, state["random"], strict=True):
            generator.bit_generator.state = saved
        return np.zeros(self.size, bool)

    def close(self) -> None:
        self._camera.close()
        del self._simulations, self._all_physics  # which ends the threads

    def _random(self, ids: np.ndarray) -> SlotRandom:
        return SlotRandom([self._generators[index] for index in ids])

    def _store(self, ids: np.ndarray | None, memory: Memory, obs: Tree) -> Tree:
        """Store the memory, and return a copy of the observation."""
        obs = tree.map(_convert, self._observation_spaces, obs)
        if ids is None:
            self._memory = tree.map(_convert, self._memory, memory)
        else:
            tree.map(lambda stored, new: stored.__setitem__(ids, new), self._memory, memory)
        return obs


def _convert(like: np.ndarray | Space, value: np.ndarray) -> np.ndarray:
    """A copy in the type of an array or a space."""
    return value.astype(like.dtype)
