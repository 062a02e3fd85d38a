"""`native`'s simulations, with a copy in lanes. C MuJoCo still starts, shows and saves each one."""

from collections.abc import Iterable, Mapping, Sequence

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from surefoot.engines.native import Simulations
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.lanes.kernel import Blocks, Kernel, Plan
from surefoot.tasks.prepared import PreparedTask


class LaneSimulations(Simulations):
    """Its `step` runs in lanes, and leaves to C MuJoCo the slots in which the kernel gives up."""

    def __init__(
        self,
        prepared: PreparedTask,
        size: int,
        threads: int,
        randomized: Iterable[str],
        physics: CompiledPhysics,
    ) -> None:
        super().__init__(prepared, size, threads, randomized)
        self.physics, self.everyone, self.threads = physics, np.arange(size), threads
        self.tries_lanes = True
        self._started_elsewhere = np.zeros(size, bool)
        self._mirrored = {name: self.batch.bind(name) for name in STATE} | self.fields
        for array in self._mirrored.values():
            array.flags.writeable = True
        self.allocate()

    def allocate(self) -> None:
        """Make new memory for all that has been traced so far. It has no slot's state yet."""
        self.state = Blocks(self.physics.state, self.size)
        self.state.fill("qpos", np.nan)  # so a lane that has no slot takes no branch
        self._parameters = Blocks(self.physics.parameters, self.size)
        self._send_parameters(self.everyone)
        self._physics_alone = self.plan([self.physics.kernel])

    def plan(self, kernels: Sequence[Kernel]) -> Plan:
        return Plan(kernels, self.state, self._parameters, self.threads)

    def send(self, ids: np.ndarray, more: Mapping[str, np.ndarray]) -> None:
        """Copy these slots to the lanes, with their rows of some more arrays."""
        rows = {name: array[ids] for name, array in {**self._mirrored, **more}.items()}
        self.state.write(self.physics.for_lanes(rows), ids)

    def fetch(self, ids: np.ndarray, more: Mapping[str, np.ndarray]) -> None:
        """The opposite of `send`."""
        if len(unknown := ids[self._started_elsewhere[ids]]):
            if self.drawn:
                self.batch.set_const(unknown)
            self.batch.reset(unknown, stage=mujoco.mjtStage.mjSTAGE_NONE.value)  # its warnings too
            self._started_elsewhere[unknown] = False
        arrays = {**self._mirrored, **more}
        rows = self.state.read(["ticks", "qpos_rest", *arrays.keys() - {"time"}], ids)
        rows["time"] = rows["ticks"] * self.physics.model.opt.timestep
        rows["qpos"] = rows["qpos"].astype(float) + rows["qpos_rest"]
        for name, array in arrays.items():
            array[ids] = rows[name]

    def take_starts(self, other: "LaneSimulations", ids: np.ndarray) -> None:
        """Into the lanes. C MuJoCo learns of them only if it is ever asked."""
        self.state.copy_slots(other.state, ids, first="ticks")
        self._parameters.copy_slots(other._parameters, ids)
        for name, array in self.drawn.items():
            array[ids] = other.drawn[name][ids]
        self._started_elsewhere[ids] = True

    def step(self, ids: np.ndarray | None, substeps: int) -> np.ndarray:
        left = self.everyone if ids is None else ids
        if self.tries_lanes:
            self.send(ids := left, {})
            self.state.fill("substeps", substeps)
            left = self._physics_alone.run(ids)
            self.fetch(np.setdiff1d(ids, left) if len(left) else ids, {})
        return super().step(left, substeps) if len(left) else np.zeros(self.size, bool)

    def redraw(self, ids: np.ndarray, drawn: Mapping[str, np.ndarray]) -> None:
        super().redraw(ids, drawn)
        self._send_parameters(ids)

    def load(self, saved: Mapping[str, np.ndarray]) -> None:
        super().load(saved)
        self._send_parameters(self.everyone)

    def _send_parameters(self, ids: np.ndarray) -> None:
        """C MuJoCo has derived those that it keeps for each simulation."""
        derived = self.prepared.derivation.of(np, {k: x[ids] for k, x in self.drawn.items()})
        rows = {
            name: self.batch.expand(name)[ids] if name in MODEL_FIELDS else derived[name]
            for name in self._parameters.arrays
        }
        self._parameters.write(rows, ids)
