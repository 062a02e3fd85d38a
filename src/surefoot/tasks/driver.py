"""The order of a task's methods, written once for every physics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.tasks.physics import Physics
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
        physics.start(_given(start, START_FIELDS))
        return self._look(physics.sim, start.memory)

    def step(self, physics: Physics, memory: Memory, action: Array) -> Transition:
        task, sim = self.task, physics.sim
        inputs = _given(task.control(sim, memory, action), CONTROL_FIELDS)
        inputs.setdefault("xfrc_applied", 0.0)  # a push lasts one step, and a mocap pose stays
        motors = task.substep_control
        each = (lambda: {"ctrl": motors(sim, memory, inputs["ctrl"])}) if motors else None
        failed = physics.advance(inputs, self.substeps, each)
        outcome = task.reward(sim, memory, action)
        memory, obs = self._look(sim, memory if outcome.memory is None else outcome.memory)
        return Transition(memory, obs, outcome, failed)

    def _look(self, sim: Sim, memory: Memory) -> tuple[Memory, Tree]:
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

        before = sim._reading(read)
        before.previous = previous
        return before


def _given(record: Start | Control, fields: Mapping[str, str]) -> dict[str, Array]:
    return {field: x for name, field in fields.items() if (x := getattr(record, name)) is not None}
