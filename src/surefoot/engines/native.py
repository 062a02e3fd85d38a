"""A `Task` on `mujoco.batch`: physics on MuJoCo's own thread pool, the rest in batched NumPy."""

import copy
from typing import Any

import mujoco
import numpy as np
from gymnasium import Space
from mujoco.batch import Batch, SimulationError

from surefoot.core import ranks, spaces, tree
from surefoot.core.errors import SimulatorError
from surefoot.core.memory import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos, rendering
from surefoot.engines.episodes import Tick
from surefoot.engines.mujoco_timers import Untimed
from surefoot.engines.serial import MUJOCO_RESETS
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.randomizer import Randomizer
from surefoot.tasks.streams import SlotRandom
from surefoot.tasks.task import Memory, Sim

_ALL = slice(None)
_NO_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value


class NativeSimulator:
    """A `Simulator` of `size` copies of a task."""

    first_slot = 0

    def __init__(
        self, compiled: CompiledTask, size: int, threads: int | None, randomizer: Randomizer | None
    ) -> None:
        self.name = compiled.name
        self.size, self._compiled, self._task = size, compiled, compiled.task
        self.observation_space = compiled.observation_space
        self.action_space: Space = compiled.action_space
        self.dt: float | None = compiled.dt
        model, forces = compiled.model, compiled.fields & FORCES
        self._scratch = mujoco.MjData(model)
        each = 8 * mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION) + 2048
        each += (
            10 * spaces.space_nbytes(self.observation_space) + bool(forces) * self._scratch.nbuffer
        )
        require_memory(each * size, f"{size:,} envs of {compiled.name}", "Lower num_envs.")

        threads = min(threads or ranks.cores(), size)
        self._batch = batch = Batch(model, size, threads, persistent=bool(forces))
        self._forces = {x: np.zeros((size, *getattr(self._scratch, x).shape)) for x in forces}
        self._fields = {name: batch.bind(name) for name in compiled.fields - forces} | self._forces
        self._views = {name: _read_only(array) for name, array in self._fields.items()}
        self._ctrl, self._push = batch.bind("ctrl"), batch.bind("xfrc_applied")
        self._pushed = False
        self._changed: dict[str, Any] = {}
        self._randomizer = randomizer
        self._drawn = {
            name: batch.expand(name) for name in (randomizer.fields if randomizer else ())
        }
        self._alarms = batch.warning[:, MUJOCO_RESETS, 1]
        self._generators = [np.random.default_rng(0) for _ in range(size)]
        self._memory = tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), compiled.memory)
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._everything = self._view(None)
        self._camera = rendering.Camera()

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        for index, seed in zip(ids, () if seeds is None else seeds, strict=False):
            self._generators[index] = np.random.default_rng(seed)
        batch = self._batch
        if self._randomizer is not None:
            random = SlotRandom([self._generators[index] for index in ids])
            for name, value in self._randomizer.draw(np, len(ids), random).items():
                self._drawn[name][ids] = value
            batch.set_const(ids)
        start = self._task.reset(self._view(ids, self._compiled.start_reader(np, len(ids))))
        batch.reset(ids, stage=_NO_STAGE)
        batch.qpos[ids] = start.qpos
        if start.qvel is not None:
            batch.qvel[ids] = start.qvel
        try:
            batch.forward(ids)
        except SimulationError as error:
            raise SimulatorError(f"A reset of {self._compiled.name} failed: {error}") from error
        for array in self._forces.values():
            array[ids] = 0
        with np.errstate(all="ignore"):
            return self._observe(self._view(ids), start.memory, ids)

    def step(self, ids: np.ndarray | None, action: Tree) -> Tick:
        rows = _ALL if ids is None else ids
        sim = self._everything if ids is None else self._view(ids)
        memory = (
            tree.map(lambda x: x[rows], self._memory) if ids is not None else dict(self._memory)
        )
        control = self._task.control(sim, memory, action)
        self._ctrl[rows] = control.ctrl
        if control.push is not None or self._pushed:
            self._push[rows], self._pushed = 0 if control.push is None else control.push, True
        diverged = self._advance(ids)[rows]
        with np.errstate(all="ignore"):
            outcome = self._task.reward(sim, memory, action)
            # Copies, since these may be views of arrays that are about to change.
            reward = outcome.reward.astype(np.float32)
            info = {key: value.copy() for key, value in infos.flatten(outcome.info).items()}
            never = np.zeros(sim.size, bool)
            terminated = never if outcome.terminated is None else outcome.terminated.astype(bool)
            obs = self._observe(sim, memory if outcome.memory is None else outcome.memory, rows)
        return Tick(obs, reward, terminated, never, diverged, info)

    def render(self, slot: int) -> np.ndarray:
        data = self._batch.get_data(slot, self._scratch)
        mujoco.mj_forward(self._compiled.model, data)
        return self._camera.shoot(self._compiled.model, data)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        value = attributes.attribute(self._task, name)
        return [
            copy.copy(attributes.call(self._task, value, args, kwargs, self._changed))
        ] * self.size

    def set_attr(self, name: str, value: Any) -> None:
        attributes.attribute(self._task, name)
        self._compiled.check_settable(name)
        setattr(self._task, name, copy.copy(value))
        self._changed.pop(name, None)

    def drawn(self) -> dict[str, np.ndarray]:
        return self._drawn

    def save(self) -> Tree:
        return {
            "state": self._batch.state,
            "fields": self._fields,
            "memory": self._memory,
            "drawn": self._drawn,
            "changed": self._changed,
            "random": [generator.bit_generator.state for generator in self._generators],
        }

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        self._changed = attributes.restore(self._task, state["changed"])
        for name, array in self._drawn.items():
            array[:] = state["drawn"][name]
        if self._drawn:
            self._batch.set_const()
        self._batch.reset(stage=_NO_STAGE)
        self._batch.state[:] = state["state"]
        self._pushed = bool(self._push.any())
        for name, array in self._fields.items():  # they lag the state, so cannot be recomputed
            array.flags.writeable = True
            array[:] = state["fields"][name]
        self._memory = tree.map(lambda _, saved: saved, self._memory, state["memory"])
        for generator, saved in zip(self._generators, state["random"], strict=True):
            generator.bit_generator.state = saved
        return np.zeros(self.size, bool)

    def close(self) -> None:
        self._camera.close()
        del self._batch  # its threads end with it

    def _advance(self, ids: np.ndarray | None) -> np.ndarray:
        """Run the physics. Returns a mask, over all slots, of where it failed."""
        failed = np.zeros(self.size, bool)
        try:
            with Untimed():
                self._batch.step(ids, self._compiled.substeps)
        except SimulationError as error:
            failed[error.ids] = True
        if np.count_nonzero(self._alarms):
            failed |= self._alarms.any(axis=1)
        if self._forces:
            data = self._scratch
            for index in range(self.size) if ids is None else ids:
                mujoco.mj_rnePostConstraint(self._compiled.model, self._batch.get_data(index, data))
                for name, array in self._forces.items():
                    array[index] = getattr(data, name)
        return failed

    def _observe(self, sim: Sim, memory: Memory, rows: Any) -> Tree:
        """Bring the memory up to date, store it, and observe."""
        memory = self._task.remember(sim, memory)
        obs = tree.map(_convert, self._observation_spaces, self._task.observe(sim, memory))
        if rows is _ALL:
            self._memory = tree.map(_convert, self._memory, memory)
        else:
            tree.map(lambda stored, new: stored.__setitem__(rows, new), self._memory, memory)
        return obs

    def _view(self, ids: np.ndarray | None, read: Any = None) -> Sim:
        views, compiled = self._views, self._compiled

        def read_rows(name: str) -> np.ndarray:
            if name not in views:
                raise SimulatorError(
                    f"{compiled.name} reads sim.{name} now, but did not when the env was made, so "
                    "it is not kept. Read the same fields on every call, whatever their values."
                )
            return views[name] if ids is None else views[name][ids]

        generators = self._generators if ids is None else [self._generators[i] for i in ids]
        random = SlotRandom(generators)
        drawn = {k: _read_only(x) if ids is None else x[ids] for k, x in self._drawn.items()}
        sim = Sim(
            np, len(generators), random, compiled.model, compiled.dt, drawn, read or read_rows
        )
        if ids is None:
            vars(sim).update(views)  # live views, so that a read costs no call
        return sim


def _convert(like: Any, value: np.ndarray) -> np.ndarray:
    """A copy in the type of an array or a space."""
    return value.astype(like.dtype)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
