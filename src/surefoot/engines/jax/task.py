"""A `Task` on MJX. Its methods see a batch of one, and the engine maps them over the slots."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.checks.comparison import EngineCheck
from surefoot.core import objects, tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.jax.check import DRAWS, Mjx
from surefoot.engines.jax.source import (
    Attributes,
    Fixed,
    KeyRandom,
    Source,
    SourceState,
    State,
    iterations_advice,
)
from surefoot.tasks.driver import Driver, Fields, Substep
from surefoot.tasks.model import can_collide
from surefoot.tasks.prepared import FORCES, PreparedTask
from surefoot.tasks.randomization import Randomizer
from surefoot.tasks.task import Memory, Sim, Task

_MEMORY = "inner/memory/"
"""How the paths of a task's memory start in a slot's state."""
_MOST_PAIRS = 10_000
"""MJX has no broad phase, and each slot would need tens of megabytes for more."""


def mjx_step(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """`mjx.step`, but an actuator at its force limit does not damp, as in C MuJoCo.

    MJX's implicit integrator keeps such a servo's derivative, which can halve what its torque does.
    """
    implicit = model.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST.value
    if not implicit or not model.actuator_forcelimited.any():
        return mjx.step(model, data)
    data = mjx.forward(model, data)
    force, (low, high) = data.actuator_force, model.actuator_forcerange.T
    free = ((model.actuator_forcelimited == 0) | ((low < force) & (force < high)))[:, None]
    gain, bias = model.actuator_gainprm * free, model.actuator_biasprm * free
    return mjx.implicit(model.replace(actuator_gainprm=gain, actuator_biasprm=bias), data)


def task_check(task: PreparedTask, randomizer: Randomizer | None) -> EngineCheck:
    """The check of MJX on a task."""
    engine, fields = Mjx(task.model, advance=mjx_step), frozenset(task.fields)
    draws = randomizer.samples[:DRAWS] if randomizer else ()
    return EngineCheck(task.model, engine, fields, bool(fields & FORCES), draws, task.starts)


class MjxPhysics:
    """The `Physics` of one slot, for the length of one traced call."""

    name = "MJX"

    def __init__(
        self,
        task: PreparedTask,
        model: mjx.Model,
        data: mjx.Data,
        random: KeyRandom,
        drawn: Mapping[str, jax.Array],
    ) -> None:
        self._task, self._model, self.data = task, model, data
        self._shapes, self._random = mujoco.MjData(task.model), random
        rows = task.derivation.of(jnp, {field: value[None] for field, value in drawn.items()})
        self.sim = Sim(jnp, 1, random, task.read_only_model, task.dt, rows, self._read)

    def start(self, state: Fields) -> None:
        """`data` must be fresh from `make_data`."""
        self.data = self._with_forces(mjx.forward(self._model, self._with_fields(state)))

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> jax.Array:
        def substep(carry: Tree, _: None) -> tuple[Tree, None]:
            self.data, self._random.key = carry
            data = self._with_fields(each()) if each else self.data
            return (self._step(data), self._random.key), None

        start = self._with_fields(inputs), self._random.key
        (data, self._random.key), _ = jax.lax.scan(substep, start, length=substeps)
        self.data = self._with_forces(data)
        motion = jnp.concatenate([data.qpos, data.qvel])
        return ~(jnp.abs(motion) <= mujoco.mjMAXVAL).all()[None]  # where C MuJoCo gives up too

    def to_state(self, memory: Memory) -> Tree:
        """The `inner` part of the slot's state."""
        return {"data": self.data, "memory": tree.map(jnp.asarray, memory), "key": self._random.key}

    def _step(self, data: mjx.Data) -> mjx.Data:
        return mjx_step(self._model, data)

    def _with_forces(self, data: mjx.Data) -> mjx.Data:
        return mjx.rne_postconstraint(self._model, data) if self._task.fields & FORCES else data

    def _with_fields(self, fields: Fields) -> mjx.Data:
        def row(name: str) -> jax.Array:
            shape = getattr(self.data, name).shape
            return jnp.broadcast_to(jnp.asarray(fields[name], float), (1, *shape))[0]

        return self.data.replace(**{name: row(name) for name in fields})

    def _read(self, name: str) -> jax.Array:
        shape = np.shape(getattr(self._shapes, name))
        value = getattr(self.data if name in vars(self.data) else self.data._impl, name, None)
        if not isinstance(value, jax.Array) or value.size != np.prod(shape):
            raise ConfigError(
                f"{self._task.name} reads sim.{name}, which {self.name} does not have. Do "
                "without it, or use engine='native'."
            )
        return jnp.asarray(value).reshape(1, *shape)


class TaskSource(Source):
    """Runs a task's `Driver` over `physics`."""

    physics = MjxPhysics

    def __init__(self, task: PreparedTask, randomizer: Randomizer | None) -> None:
        self._prepared, self.randomizer = task, randomizer
        self.model, self.action_space, self.dt = task.model, task.action_space, task.dt
        self.limit = task.task.max_episode_steps
        try:
            self._mjx_model = self._put_model()
        except NotImplementedError as error:
            raise ConfigError(
                f"{self.physics.name} cannot simulate {task.name}'s model ({brief(error)}). "
                "Change the model, or use engine='native'."
            ) from error
        self._recalled = {key: task.memory[key] for key in task.recalled}
        self.carried_over = {
            _MEMORY + path: jnp.asarray(x)[None] for path, x in tree.paths(self._recalled).items()
        }

    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array, previous: State
    ) -> tuple[SourceState, Tree]:
        driver, (draw_key, key) = self._driver(attributes), jax.random.split(key)
        drawn, derived = self.draw_fields(draw_key, driver.task)
        model = self._mjx_model.tree_replace(drawn | derived)
        physics = self.physics(self._prepared, model, self._make_data(), KeyRandom(key), drawn)
        recalled = tree.unflatten(self._recalled, [previous[path] for path in self.carried_over])
        memory, obs = driver.reset(physics, recalled)
        return {"drawn": drawn, "derived": derived, "inner": physics.to_state(memory)}, _row(obs)

    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, SimStep]:
        driver, drawn, inner = self._driver(attributes), state["drawn"], state["inner"]
        model = self._mjx_model.tree_replace(drawn | state["derived"])
        physics = self.physics(self._prepared, model, inner["data"], KeyRandom(inner["key"]), drawn)
        memory, obs, outcome, failed = driver.step(physics, inner["memory"], action[None])
        endings = outcome.endings(jnp.zeros(1, bool))
        step = SimStep(obs, outcome.reward, *endings, failed, infos.flatten(outcome.info))
        return {**state, "inner": physics.to_state(memory)}, _row(step)

    def layers(self, attributes: Attributes) -> list[Task]:
        (task,) = objects.copies([self._prepared.task])
        for name, value in attributes.items():
            self._prepared.check_settable(name)
            setattr(task, name, value)
        return [task]

    def engine_check(self, fixed: Fixed) -> EngineCheck:
        return task_check(self._prepared, self.randomizer)

    def why_no_gradient(self) -> str | None:
        return iterations_advice(self._prepared.model.opt.iterations)

    def _put_model(self) -> mjx.Model:
        if (pairs := can_collide(self.model).sum() // 2) > _MOST_PAIRS:
            raise NotImplementedError(f"it would try {pairs:,} pairs of geoms at every step")
        return mjx.put_model(self.model, impl="jax")

    def _make_data(self) -> mjx.Data:
        return mjx.make_data(self.model, impl="jax")

    def _driver(self, attributes: Attributes) -> Driver:
        return dataclasses.replace(self._prepared.driver, task=self.layers(attributes)[0])


def _row(batch: Tree) -> Tree:
    """The only row of a batch of one."""
    return tree.map(lambda x: jnp.asarray(x)[0], batch)
