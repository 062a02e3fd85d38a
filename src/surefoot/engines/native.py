"""The `native` engine: a `Task` in batched NumPy, on `mujoco.batch` and its threads."""

import copy
import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence

import mujoco
import numpy as np
from gymnasium import Space
from mujoco.batch import Batch, SimulationError

from surefoot.core import machine, spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError
from surefoot.core.machine import require_memory
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.mujoco import MUJOCO_ALARMS, Camera, Untimed
from surefoot.engines.runner import Slots, require_fit
from surefoot.tasks.driver import CONTROL_FIELDS, START_FIELDS, Fields, Substep
from surefoot.tasks.model import holding_control
from surefoot.tasks.prepared import FORCES, PreparedTask
from surefoot.tasks.randomization import Randomizer
from surefoot.tasks.task import Memory, Random, Sim, SlotRandom

_NO_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value


class TaskSlots(Slots):
    """Copies of a task: each slot's random stream, memory and randomized model."""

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
        self._simulations = self._simulate(threads, randomized)
        self.attributes = [attributes.Attributes([self._task])]
        self._generators = [np.random.default_rng(0) for _ in range(size)]
        self._memory = tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), prepared.memory)
        self._observation_spaces = spaces.as_tree(self.observation_space)
        self._all_physics = NativePhysics(self._simulations, None, SlotRandom(self._generators))
        self._camera = Camera()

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
            return self._step(self._all_physics, None, action)
        return self._step(NativePhysics(self._simulations, ids, self._random(ids)), ids, action)

    def _step(self, physics: "NativePhysics", ids: np.ndarray | None, action: Tree) -> SimStep:
        if ids is None:
            # The task may write to its action, which an action repeat gives it again.
            memory, action = dict(self._memory), action.copy()
        else:
            memory, action = tree.map(lambda x: x[ids], (self._memory, action))
        with np.errstate(all="ignore"):
            memory, obs, outcome, failed = self._driver.step(physics, memory, action)
            # Copies, since these may be views of arrays that are about to change.
            reward = outcome.reward.astype(np.float32)
            info = {key: value.copy() for key, value in infos.flatten(outcome.info).items()}
            endings = outcome.endings(np.zeros(len(reward), bool))
            return SimStep(self._store(ids, memory, obs), reward, *endings, failed, info)

    def render(self, slot: int) -> np.ndarray:
        return self._camera.shoot(self._prepared.model, self._simulations.posed(slot))

    def mujoco(self, slot: int) -> "NativeSlot":
        return NativeSlot(self._simulations.batch, slot, self._memory)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        value = attributes.attribute(self._task, name)
        if callable(value):
            fixed = self._prepared.fixed()
            with attributes.unshared(self._task):
                value = self.attributes[0].call(value, args, kwargs)
            for changed in [key for key, x in self._prepared.fixed().items() if x != fixed[key]]:
                raise ConfigError(
                    f"{self.name}.{name} changed the task's {changed}, which is fixed once its env "
                    "is made. Make a new env, or use randomize."
                )
        return [attributes.handed_out(value)] * self.size

    def set_attr(self, name: str, value: object) -> None:
        attributes.attribute(self._task, name)
        self._prepared.check_settable(name)
        setattr(self._task, name, copy.copy(value))
        self.attributes[0].forget(name)

    def drawn(self) -> dict[str, np.ndarray]:
        return self._simulations.drawn

    def save(self) -> Tree:
        return {
            **self._simulations.save(),
            "memory": self._memory,
            **self.attributes[0].save(),
            "random": [generator.bit_generator.state for generator in self._generators],
        }

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        for generator, saved in zip(self._generators, state["random"], strict=True):
            generator.bit_generator.state = saved
        if state.get("lost"):
            return np.ones(self.size, bool)
        own = {**self._simulations.save(), "memory": self._memory}
        given = {key: state[key] for key in own}
        given["fields"] = {name: x for name, x in state["fields"].items() if name in own["fields"]}
        if self._randomizer is not None:
            given["drawn"] = self._randomizer.fill_missing(state["drawn"], own["drawn"])
        require_fit(self.name, own, given)
        self._simulations.load(given)
        self.attributes[0].load_calls(state)
        self.attributes[0].load(state.get("attributes"))
        self._memory = tree.map(lambda _, saved: saved, self._memory, state["memory"])
        return np.zeros(self.size, bool)

    def close(self) -> None:
        self._camera.close()
        del self._simulations, self._all_physics  # which ends the threads

    def _simulate(self, threads: int, randomized: Iterable[str]) -> "Simulations":
        return Simulations(self._prepared, self.size, threads, randomized)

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


class Simulations:
    """`size` simulations of a task's model. The threads end when the last view of them is gone."""

    def __init__(
        self, prepared: PreparedTask, size: int, threads: int, randomized: Iterable[str]
    ) -> None:
        self.prepared, self.size = prepared, size
        model, forces = prepared.model, prepared.fields & FORCES
        self._scratch = mujoco.MjData(model)
        self.batch = batch = Batch(model, size, threads, persistent=_persistent(prepared))
        self._delays = DelayLines(batch) if model.nhistory else None
        self._forces = {x: np.zeros((size, *getattr(self._scratch, x).shape)) for x in forces}
        self.fields = {name: batch.bind(name) for name in prepared.fields - forces} | self._forces
        self.drawn: dict[str, np.ndarray] = {name: batch.expand(name) for name in randomized}
        self._drawn_model = copy.copy(model) if forces and self.drawn else None
        written = {*START_FIELDS.values(), *CONTROL_FIELDS.values()}
        self.inputs: dict[str, np.ndarray] = {name: batch.bind(name) for name in written}
        self._warnings, self._untimed = batch.warning[..., 1], Untimed()

    @staticmethod
    def nbytes(prepared: PreparedTask) -> int:
        """About what one simulation takes."""
        state = mujoco.mj_stateSize(prepared.model, mujoco.mjtState.mjSTATE_INTEGRATION)
        whole = mujoco.MjData(prepared.model).nbuffer if _persistent(prepared) else 0
        return 8 * state + 2048 + whole

    def redraw(self, ids: np.ndarray, drawn: Mapping[str, np.ndarray]) -> None:
        for name, value in drawn.items():
            self.drawn[name][ids] = value
        self.batch.set_const(ids)

    def start(self, ids: np.ndarray, state: Fields) -> None:
        try:
            self.batch.reset(ids, stage=_NO_STAGE)
            for name, value in state.items():
                self.inputs[name][ids] = value
            if self._delays is not None:
                for index in ids:
                    self._delays.fill(index, with_ctrl="ctrl" in state)
            self.batch.forward(ids)
        except (SimulationError, mujoco.FatalError, ValueError) as error:
            cause = obstacle(None) or error
            raise SimulatorError(f"A reset of {self.prepared.name} failed: {cause}.") from error
        for array in self._forces.values():
            array[ids] = 0
        if self._forces and self.prepared.forces_at_start:
            self._compute_forces(ids)

    def step(self, ids: np.ndarray | None, substeps: int) -> np.ndarray:
        """Returns a mask, over all slots, of where the physics failed."""
        failed = np.zeros(self.size, bool)
        try:
            with self._untimed:
                self.batch.step(ids, substeps)
        except SimulationError as error:
            failed[error.ids] = True
        except ValueError as error:
            cause = obstacle(None) or error
            raise SimulatorError(f"A step of {self.prepared.name} failed: {cause}.") from error
        if np.count_nonzero(self._warnings):
            failed |= self._warnings[:, MUJOCO_ALARMS].any(axis=1)
        if self._forces:
            self._compute_forces(range(self.size) if ids is None else ids)
        return failed

    def posed(self, slot: int) -> mujoco.MjData:
        """One simulation with its derived fields up to date, until the next call."""
        data = self.batch.get_data(slot, self._scratch)
        mujoco.mj_forward(self.prepared.model, data)
        return data

    def save(self) -> Tree:
        """The fields that the task reads lag the state, so they cannot be computed from it."""
        return {"state": self.batch.state, "fields": self.fields, "drawn": self.drawn}

    def load(self, saved: Tree) -> None:
        for name, array in self.drawn.items():
            array[:] = saved["drawn"][name]
        if self.drawn:
            self.batch.set_const()
        self.batch.reset(stage=_NO_STAGE)
        self.batch.state[:] = saved["state"]
        for name, array in self.fields.items():
            array.flags.writeable = True
            array[:] = saved["fields"][name]

    def _compute_forces(self, ids: Iterable[int]) -> None:
        model, data = self.prepared.model, self._scratch
        for index in ids:
            if self._drawn_model is not None:
                model = self.batch.get_model(index, self._drawn_model)
            mujoco.mj_rnePostConstraint(model, self.batch.get_data(index, data))
            for name, array in self._forces.items():
                array[index] = getattr(data, name)


def _persistent(prepared: PreparedTask) -> bool:
    """Whether each slot needs its own `MjData`: for a pass after the step, or for its plugins."""
    return bool(prepared.fields & FORCES or prepared.model.nplugin)


class DelayLines:
    """The delay lines of actuators and sensors, which MuJoCo starts at zero."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._history = batch, batch.bind("history")
        self._model, self._data = copy.copy(batch.model), mujoco.MjData(batch.model)

    def fill(self, slot: int, with_ctrl: bool) -> None:
        """Fill them as if the slot had long stood in its start state.

        Its past control is its `ctrl`, or else the one that holds its pose. The first action
        cannot be it, for that would then act at once.
        """
        model = self._batch.get_model(slot, self._model)
        data = self._batch.get_data(slot, self._data)
        model.sensor_delay[:] = model.sensor_interval[:] = 0  # so that they read the present
        mujoco.mj_fwdPosition(model, data)
        ctrl = data.ctrl if with_ctrl else holding_control(model, data)
        for index in np.flatnonzero(model.actuator_historyadr >= 0):
            own = ctrl[model.actuator_ctrladr[index] :][: model.actuator_ctrlnum[index]]
            samples = np.tile(own, (model.actuator_history[index, 0], 1))
            mujoco.mj_initCtrlHistory(model, data, index, None, samples)
        mujoco.mj_forward(model, data)
        for index in np.flatnonzero(model.sensor_historyadr >= 0):
            samples = np.tile(data.sensor(index).data, (model.sensor_history[index, 0], 1))
            phase = data.history[model.sensor_historyadr[index]]
            mujoco.mj_initSensorHistory(model, data, index, None, samples, phase)
        self._history[slot] = data.history


class NativeSlot:
    """The `MujocoSlot` of one simulation of a batch."""

    def __init__(
        self, batch: Batch, slot: int, memory: Memory, kicked: Callable[[], None] = lambda: None
    ) -> None:
        self._batch, self._slot, self._memory, self._kicked = batch, slot, memory, kicked

    def model(self) -> mujoco.MjModel:
        return self._batch.get_model(self._slot)

    def state(self) -> np.ndarray:
        return self._batch.state[self._slot].copy()

    def kick(self, change: np.ndarray) -> None:
        self._batch.bind("qvel")[self._slot] += change
        self._kicked()

    def remembered(self, name: str) -> np.ndarray | None:
        rows = self._memory.get(name)
        return rows[self._slot].copy() if isinstance(rows, np.ndarray) else None


class NativePhysics:
    """The `Physics` of the simulations `ids`, or of all of them."""

    def __init__(self, simulations: Simulations, ids: np.ndarray | None, random: Random) -> None:
        self._simulations, self._ids = simulations, ids
        self._rows = rows = slice(None) if ids is None else ids
        prepared, fields = simulations.prepared, simulations.fields

        def read(name: str) -> np.ndarray:
            if name not in fields:
                raise SimulatorError(
                    f"{prepared.name} reads sim.{name} now, but did not when the env was made, so "
                    "it is not kept. Read the same fields on every call, whatever their values."
                )
            return fields[name][rows]

        def shown(array: np.ndarray) -> np.ndarray:
            part = array[rows]
            part.flags.writeable = ids is not None  # which makes it a copy
            return part

        size = simulations.size if ids is None else len(ids)
        drawn = {name: shown(array) for name, array in simulations.drawn.items()}
        parameters = prepared.derivation.of(np, drawn)
        self.sim = Sim(np, size, random, prepared.read_only_model, prepared.dt, parameters, read)
        if ids is None:  # live views, so that a read costs no call
            vars(self.sim).update({name: shown(array) for name, array in fields.items()})

    def start(self, state: Fields) -> None:
        self._simulations.start(np.arange(self._simulations.size)[self._rows], state)

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> np.ndarray:
        simulations, rows = self._simulations, self._rows
        for name, value in inputs.items():
            simulations.inputs[name][rows] = value
        if each is not None:
            return np.any([self.advance(each(), 1) for _ in range(substeps)], axis=0)
        return simulations.step(self._ids, substeps)[rows]


def obstacle(model: mujoco.MjModel | None) -> str | None:
    """Why `native` cannot run this model now, or with None any model, and the cure."""
    for getter in dir(mujoco):
        if getter.startswith("get_mjcb_") and getter != "get_mjcb_time":
            callback = getattr(mujoco, getter)()
            if callback is not None and not isinstance(callback, ctypes._CFuncPtr):  # type: ignore[attr-defined]
                name = getter.removeprefix("get_")
                return (
                    f"the Python callback {name} is installed, which MuJoCo's threads cannot call. "
                    f"Remove it with mujoco.set_{name}(None), and do its work in a Task's control "
                    "method or in a C function"
                )
    try:
        if model is not None:
            Batch(model, 1, 1)
    except ValueError as error:
        return (
            "its model has state that MuJoCo can neither share among threads nor restore "
            f"({error}). Take sleep and ipc out of the model"
        )
    return None
