"""C MuJoCo as a task's `Physics`."""

import copy
from collections.abc import Iterable, Mapping
from typing import TypedDict

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from surefoot.core.errors import SimulatorError, warn
from surefoot.engines.mujoco_timers import Untimed
from surefoot.engines.native import support
from surefoot.engines.native.delays import DelayLines
from surefoot.engines.runner import require_fit
from surefoot.engines.serial import MUJOCO_ALARMS
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.driver import CONTROL_FIELDS, START_FIELDS
from surefoot.tasks.physics import Fields, Substep
from surefoot.tasks.task import Random, Sim

_NO_STAGE = mujoco.mjtStage.mjSTAGE_NONE.value
_OUT_OF_MEMORY = slice(1, 3)
"""MuJoCo's counters of contacts and constraints that it had no room for."""


class PhysicsState(TypedDict):
    state: np.ndarray
    """`[size, n]`: MuJoCo's integration state."""
    fields: dict[str, np.ndarray]
    """What the task reads. These lag the state, so they cannot be computed from it."""
    drawn: dict[str, np.ndarray]


class Simulations:
    """`size` simulations of a task's model. The threads end when the last view of them is gone."""

    def __init__(
        self, compiled: CompiledTask, size: int, threads: int, randomized: Iterable[str]
    ) -> None:
        self.compiled, self.size = compiled, size
        model, forces = compiled.model, compiled.fields & FORCES
        support.require(compiled.name, model)
        self._scratch = mujoco.MjData(model)
        self.batch = batch = Batch(model, size, threads, persistent=_persistent(compiled))
        self._delays = DelayLines(batch) if model.nhistory else None
        self._forces = {x: np.zeros((size, *getattr(self._scratch, x).shape)) for x in forces}
        self.fields = {name: batch.bind(name) for name in compiled.fields - forces} | self._forces
        self.drawn: dict[str, np.ndarray] = {name: batch.expand(name) for name in randomized}
        self._drawn_model = copy.copy(model) if forces and self.drawn else None
        written = {*START_FIELDS.values(), *CONTROL_FIELDS.values()}
        self.inputs: dict[str, np.ndarray] = {name: batch.bind(name) for name in written}
        self._warnings, self._warned = batch.warning[..., 1], False

    @staticmethod
    def nbytes(compiled: CompiledTask) -> int:
        """About what one simulation takes."""
        state = mujoco.mj_stateSize(compiled.model, mujoco.mjtState.mjSTATE_INTEGRATION)
        whole = mujoco.MjData(compiled.model).nbuffer if _persistent(compiled) else 0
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
            cause = support.python_callback() or error
            raise SimulatorError(f"A reset of {self.compiled.name} failed: {cause}.") from error
        for array in self._forces.values():
            array[ids] = 0
        if self._forces and self.compiled.forces_at_start:
            self._compute_forces(ids)

    def step(self, ids: np.ndarray | None, substeps: int) -> np.ndarray:
        """Returns a mask, over all slots, of where the physics failed."""
        failed = np.zeros(self.size, bool)
        try:
            with Untimed():
                self.batch.step(ids, substeps)
        except SimulationError as error:
            failed[error.ids] = True
        except ValueError as error:
            cause = support.python_callback() or error
            raise SimulatorError(f"A step of {self.compiled.name} failed: {cause}.") from error
        if np.count_nonzero(self._warnings):
            failed |= self._warnings[:, MUJOCO_ALARMS].any(axis=1)
            if not self._warned and self._warnings[:, _OUT_OF_MEMORY].any():
                self._warned = True
                warn(
                    f"MuJoCo ran out of memory for {self.compiled.name}'s contacts, and stepped "
                    'without some. Raise <size memory="..."/> in its model.'
                )
        if self._forces:
            self._compute_forces(range(self.size) if ids is None else ids)
        return failed

    def posed(self, slot: int) -> mujoco.MjData:
        """One simulation with its derived fields up to date, until the next call."""
        data = self.batch.get_data(slot, self._scratch)
        mujoco.mj_forward(self.compiled.model, data)
        return data

    def save(self) -> PhysicsState:
        return {"state": self.batch.state, "fields": self.fields, "drawn": self.drawn}

    def load(self, saved: PhysicsState) -> None:
        fields = {name: x for name, x in saved["fields"].items() if name in self.fields}
        given = {"state": saved["state"], "fields": fields, "drawn": saved["drawn"]}
        require_fit(self.compiled.name, self.save(), given)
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
        model, data = self.compiled.model, self._scratch
        for index in ids:
            if self._drawn_model is not None:
                model = self.batch.get_model(index, self._drawn_model)
            mujoco.mj_rnePostConstraint(model, self.batch.get_data(index, data))
            for name, array in self._forces.items():
                array[index] = getattr(data, name)


def _persistent(compiled: CompiledTask) -> bool:
    """Whether each slot needs its own `MjData`: for a pass after the step, or for its plugins."""
    return bool(compiled.fields & FORCES or compiled.model.nplugin)


class NativeSlot:
    """The `MujocoSlot` of one simulation of a batch."""

    def __init__(self, batch: Batch, slot: int) -> None:
        self._batch, self._slot = batch, slot

    def model(self) -> mujoco.MjModel:
        return self._batch.get_model(self._slot)

    def state(self) -> np.ndarray:
        return self._batch.state[self._slot].copy()

    def kick(self, change: np.ndarray) -> None:
        self._batch.bind("qvel")[self._slot] += change


class NativePhysics:
    """The `Physics` of the simulations `ids`, or of all of them."""

    def __init__(self, simulations: Simulations, ids: np.ndarray | None, random: Random) -> None:
        self._simulations, self._ids = simulations, ids
        self._rows = rows = slice(None) if ids is None else ids
        compiled, fields = simulations.compiled, simulations.fields

        def read(name: str) -> np.ndarray:
            if name not in fields:
                raise SimulatorError(
                    f"{compiled.name} reads sim.{name} now, but did not when the env was made, so "
                    "it is not kept. Read the same fields on every call, whatever their values."
                )
            return fields[name][rows]

        def shown(array: np.ndarray) -> np.ndarray:
            part = array[rows]
            part.flags.writeable = ids is not None  # which makes it a copy
            return part

        size = simulations.size if ids is None else len(ids)
        drawn = {name: shown(array) for name, array in simulations.drawn.items()}
        parameters = compiled.derivation.of(np, drawn)
        self.sim = Sim(np, size, random, compiled.model, compiled.dt, parameters, read)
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
