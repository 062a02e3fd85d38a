"""A `Task` on MJX. Its methods see a batch of one, and the engine maps them over the slots."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core import objects, tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.agreement.subject import Subject
from surefoot.engines.episodes import Tick
from surefoot.engines.jax import stepping, subjects
from surefoot.engines.jax.constants import Constants
from surefoot.engines.jax.source import (
    Attributes,
    Fixed,
    KeyRandom,
    Source,
    SourceState,
    iterations_advice,
)
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.driver import Driver
from surefoot.tasks.physics import Fields, Substep
from surefoot.tasks.randomizer import Randomizer
from surefoot.tasks.task import Memory, Sim, Task

_MEMORY = "inner/memory/"
"""How the paths of a task's memory start in a slot's state."""


class MjxPhysics:
    """The `Physics` of one slot, for the length of one traced call."""

    name = "MJX"

    def __init__(
        self,
        compiled: CompiledTask,
        model: mjx.Model,
        data: mjx.Data,
        random: KeyRandom,
        drawn: Mapping[str, jax.Array],
    ) -> None:
        self._compiled, self._model, self.data = compiled, model, data
        self._shapes, self._random = mujoco.MjData(compiled.model), random
        rows = compiled.derivation.of(jnp, {field: value[None] for field, value in drawn.items()})
        self.sim = Sim(jnp, 1, random, compiled.model, compiled.dt, rows, self._read)

    def start(self, state: Fields) -> None:
        """`data` must be fresh from `make_data`."""
        self.data = self._with_forces(mjx.forward(self._model, self._written(state)))

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> jax.Array:
        def substep(carry: Tree, _: None) -> tuple[Tree, None]:
            self.data, self._random.key = carry
            data = self._written(each()) if each else self.data
            return (self._stepped(data), self._random.key), None

        start = self._written(inputs), self._random.key
        (data, self._random.key), _ = jax.lax.scan(substep, start, length=substeps)
        self.data = self._with_forces(data)
        return ~(jnp.isfinite(data.qpos).all() & jnp.isfinite(data.qvel).all())[None]

    def _stepped(self, data: mjx.Data) -> mjx.Data:
        return stepping.step(self._model, data)

    def _with_forces(self, data: mjx.Data) -> mjx.Data:
        return mjx.rne_postconstraint(self._model, data) if self._compiled.fields & FORCES else data

    def _written(self, fields: Fields) -> mjx.Data:
        def row(name: str) -> jax.Array:
            shape = getattr(self.data, name).shape
            return jnp.broadcast_to(jnp.asarray(fields[name], float), (1, *shape))[0]

        return self.data.replace(**{name: row(name) for name in fields})

    def _read(self, name: str) -> jax.Array:
        shape = np.shape(getattr(self._shapes, name))
        value = getattr(self.data if name in vars(self.data) else self.data._impl, name, None)
        if not isinstance(value, jax.Array) or value.size != np.prod(shape):
            raise ConfigError(
                f"{self._compiled.name} reads sim.{name}, which {self.name} does not have. Do "
                "without it, or use engine='native'."
            )
        return jnp.asarray(value).reshape(1, *shape)


class TaskSource(Source):
    physics = MjxPhysics

    def __init__(self, compiled: CompiledTask, randomizer: Randomizer | None) -> None:
        self._compiled, self.randomizer = compiled, randomizer
        self.model, self.action_space, self.dt = compiled.model, compiled.action_space, compiled.dt
        self.limit = compiled.task.max_episode_steps
        try:
            self._nominal = self._put_model()
        except NotImplementedError as error:
            raise ConfigError(
                f"{self.physics.name} cannot simulate {compiled.name}'s model ({brief(error)}). "
                "Change the model, or use engine='native'."
            ) from error
        self._constants = Constants(self.model)
        self.recalled = {
            f"{_MEMORY}{path}": jnp.asarray(x)[None]
            for path, x in tree.paths({k: compiled.memory[k] for k in compiled.recalled}).items()
        }

    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array
    ) -> tuple[SourceState, Tree]:
        driver, (draw_key, key) = self._driver(attributes), jax.random.split(key)
        drawn, random = self.draw(draw_key, driver.task), KeyRandom(key)
        derived = self._constants.derive(drawn)
        model = self._nominal.tree_replace(drawn | derived)
        physics = self.physics(self._compiled, model, self._make_data(), random, drawn)
        like = {key: self._compiled.memory[key] for key in self._compiled.recalled}
        previous = tree.unflatten(like, [self.recalled[_MEMORY + x] for x in tree.paths(like)])
        memory, obs = driver.reset(physics, previous)
        inner = _inner(physics, memory, random)
        return {"drawn": drawn, "derived": derived, "inner": inner}, _only_row(obs)

    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, Tick]:
        drawn, inner = state["drawn"], state["inner"]
        model, random = (
            self._nominal.tree_replace(drawn | state["derived"]),
            KeyRandom(inner["key"]),
        )
        physics = self.physics(self._compiled, model, inner["data"], random, drawn)
        driver = self._driver(attributes)
        memory, obs, outcome, failed = driver.step(physics, inner["memory"], action[None])
        never = jnp.zeros(1, bool)
        terminated = never if outcome.terminated is None else outcome.terminated != 0
        tick = Tick(obs, outcome.reward, terminated, never, failed, infos.flatten(outcome.info))
        return {**state, "inner": _inner(physics, memory, random)}, _only_row(tick)

    def layers(self, attributes: Attributes) -> list[Task]:
        (task,) = objects.copies([self._compiled.task])
        for name, value in attributes.items():
            self._compiled.check_settable(name)
            setattr(task, name, value)
        return [task]

    def subject(self, fixed: Fixed) -> Subject:
        return subjects.of_task(self._compiled, self.randomizer)

    def why_no_gradient(self) -> str | None:
        return iterations_advice(self._compiled.model.opt.iterations)

    def _put_model(self) -> mjx.Model:
        return mjx.put_model(self.model, impl="jax")

    def _make_data(self) -> mjx.Data:
        return mjx.make_data(self.model, impl="jax")

    def _driver(self, attributes: Attributes) -> Driver:
        return dataclasses.replace(self._compiled.driver, task=self.layers(attributes)[0])


def _inner(physics: MjxPhysics, memory: Memory, random: KeyRandom) -> Tree:
    return {"data": physics.data, "memory": tree.map(jnp.asarray, memory), "key": random.key}


def _only_row(values: Tree) -> Tree:
    return tree.map(lambda x: jnp.asarray(x)[0], values)
