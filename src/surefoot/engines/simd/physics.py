"""A model's step as a kernel, and the memory that it works on."""

import dataclasses
from collections.abc import Collection, Mapping

import mujoco
import numpy as np

from surefoot.dynamics.data import Model, State
from surefoot.dynamics.step import steps
from surefoot.lanes.kernel import Kernel, Layout
from surefoot.lanes.program import Program
from surefoot.tasks.task import model_field

STATE = ("time", *(field.name for field in dataclasses.fields(State)[2:]))
"""The fields of `MjData` that a step takes."""
_MOST_VALUES = 120_000
"""A larger kernel takes too long to compile. A humanoid with 29 joints has about half as many."""


class CompiledPhysics:
    """Takes as many steps as its slot's `substeps` says, and writes the derived `fields`.

    Args:
        varied: The fields of the model that each slot has its own values of.
    """

    def __init__(
        self, model: mujoco.MjModel, fields: Collection[str], varied: Collection[str]
    ) -> None:
        self.model, self.state, self.parameters = model, Layout("state"), Layout("parameters")
        self.varied = varied
        self.derived = sorted(set(fields) - set(STATE))
        data, program = mujoco.MjData(model), Program(_MOST_VALUES)
        self.state.declare("substeps", 0)
        self.state.declare("key", [0, 0])
        self.state.declare("ticks", 0)  # all from here on starts anew with each episode
        self.state.declare("qpos_rest", data.qpos)
        for name in (*STATE[1:], *self.derived):
            self.state.declare(name, getattr(data, name))
        names = [field.name for field in dataclasses.fields(State)]
        before = State(*[self.state.load(program, name)[()] for name in names])
        traced = Model(model, varied, lambda name: self.parameter(program, name))
        count = self.state.load(program, "substeps")[()]
        after, derived = steps(traced, program, before, count, self.derived)
        changed = {name: x for name, x in vars(after).items() if x is not getattr(before, name)}
        for name, value in (changed | derived).items():
            self.state.store(program, name, np.reshape(value, self.state.arrays[name][1]))
        self.kernel = Kernel(program)

    def parameter(self, program: Program, name: str) -> np.ndarray:
        """A field of the model, as the slot has it."""
        self.parameters.declare(name, model_field(self.model, name))
        return self.parameters.load(program, name)

    def for_lanes(self, fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Fields of `MjData`, with the time in steps and `qpos` in two parts."""
        rest = {name: value for name, value in fields.items() if name != "time"}
        ticks, qpos = np.rint(fields["time"] / self.model.opt.timestep), fields["qpos"]
        return rest | {"ticks": ticks, "qpos_rest": qpos - qpos.astype(np.float32)}
