"""`Physics`, which an engine implements, and `Driver`, which runs a task's methods over it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.tasks.task import Array, Control, Memory, Outcome, Sim, Start, Task

START_FIELDS = {name: name for name in ("qpos", "qvel", "ctrl", "act", "mocap_pos", "mocap_quat")}
"""The field of `MjData` that each entry of a `Start` sets."""
CONTROL_FIELDS = {
    "ctrl": "ctrl",
    "push": "xfrc_applied",
    "mocap_pos": "mocap_pos",
    "mocap_quat": "mocap_quat",
}
"""The field of `MjData` that each entry of a `Control` sets."""

Fields = Mapping[str, Array]
"""Values for fields of `MjData`, by name. Each broadcasts to `[size, ...]`."""
Substep = Callable[[], Fields]
"""Gives the inputs of the next substep."""


class Physics(Protocol):
    """Some simulations of one model. It is told which fields to write, and knows no task."""

    sim: Sim
    """The simulations as they stand at each read."""

    def start(self, state: Fields) -> None:
        """Go to the model's default state, write `state`, and compute the derived fields."""

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> Array:
        """Write `inputs` and take time steps, writing what `each` gives before every one.

        Returns a mask `[size]` of where that failed.
        """


class Transition(NamedTuple):
    """What one step of a task gave. Its arrays may be views of the simulation."""

    memory: Memory
    obs: Tree
    outcome: Outcome
    failed: Array


@dataclass(frozen=True)
class Driver:
    """Runs a task on any `Physics`. It keeps nothing between calls."""

    task: Task
    name: str
    substeps: int
    defaults: Mapping[str, np.ndarray]
    """One slot's `START_FIELDS`, as the model has them."""

    def reset(self, physics: Physics, previous: Mapping[str, Tree]) -> tuple[Memory, Tree]:
        """Start episodes. Returns their memory and their first observation."""
        start = self.task.reset(self._before_start(physics.sim, previous))
        physics.start(_data_fields(start, START_FIELDS))
        return self._observe(physics.sim, start.memory)

    def step(self, physics: Physics, memory: Memory, action: Array) -> Transition:
        sim, per_substep = physics.sim, self.task.substep_control
        inputs = self.control(sim, memory, action)
        each = (lambda: {"ctrl": per_substep(sim, memory, inputs["ctrl"])}) if per_substep else None
        failed = physics.advance(inputs, self.substeps, each)
        return Transition(*self.judge(sim, memory, action), failed)

    def control(self, sim: Sim, memory: Memory, action: Array) -> Fields:
        """What comes before the physics. A push lasts one step, and a mocap pose stays."""
        control = self.task.control(sim, memory, action)
        return {"xfrc_applied": 0.0} | _data_fields(control, CONTROL_FIELDS)

    def judge(self, sim: Sim, memory: Memory, action: Array) -> tuple[Memory, Tree, Outcome]:
        """What comes after it: the new memory, the observation, and how the step went."""
        outcome = self.task.reward(sim, memory, action)
        return *self._observe(sim, memory if outcome.memory is None else outcome.memory), outcome

    def _observe(self, sim: Sim, memory: Memory) -> tuple[Memory, Tree]:
        memory = self.task.remember(sim, memory)
        return memory, self.task.observe(sim, memory)

    def _before_start(self, sim: Sim, previous: Mapping[str, Tree]) -> Sim:
        def read(name: str) -> Array:
            if name not in self.defaults:
                raise ConfigError(
                    f"{self.name}.reset reads sim.{name}, but only {', '.join(self.defaults)} "
                    "exist before an episode starts. Read it in remember(), which runs next."
                )
            return sim.xp.repeat(sim.xp.asarray(self.defaults[name])[None], sim.size, axis=0)

        before = sim._with_data(read)
        before.previous = previous
        return before


def _data_fields(record: Start | Control, fields: Mapping[str, str]) -> dict[str, Array]:
    return {field: x for name, field in fields.items() if (x := getattr(record, name)) is not None}
