"""A `Task` on MJX. Its methods see a batch of one, and the engine maps them over the slots."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.core import objects, tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import Tick
from surefoot.engines.jax.constants import Constants
from surefoot.engines.jax.source import KeyRandom, Source, iterations_advice
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.randomizer import Randomizer
from surefoot.tasks.task import Memory, Sim


class TaskSource(Source):
    def __init__(self, compiled: CompiledTask, randomizer: Randomizer | None) -> None:
        self._compiled, self.randomizer = compiled, randomizer
        self.model, self.action_space, self.dt = compiled.model, compiled.action_space, compiled.dt
        self.limit = compiled.task.max_episode_steps
        try:
            self._nominal = mjx.put_model(self.model, impl="jax")
        except NotImplementedError as error:
            raise ConfigError(
                f"MJX cannot simulate {compiled.name}'s model ({brief(error)}). Change the model, "
                "or use engine='native'."
            ) from error
        self._constants = Constants(self.model)
        self._shapes = mujoco.MjData(self.model)

    def reset(self, attributes: Mapping[str, Any], fixed: Any, key: jax.Array) -> tuple[Any, Tree]:
        (task,), (draw_key, key) = self.layers(attributes), jax.random.split(key)
        drawn, random = self.draw(draw_key, task), KeyRandom(key)
        derived = self._constants.derive(drawn)
        start = task.reset(self._sim(None, random, drawn))
        data = mjx.make_data(self.model, impl="jax")
        data = data.replace(qpos=jnp.asarray(start.qpos[0], float))
        if start.qvel is not None:
            data = data.replace(qvel=jnp.asarray(start.qvel[0], float))
        data = mjx.forward(self._nominal.tree_replace(drawn | derived), data)
        memory, obs = self._observe(task, self._sim(data, random, drawn), start.memory)
        inner = {"data": data, "memory": memory, "key": random.key}
        return {"drawn": drawn, "derived": derived, "inner": inner}, obs

    def step(
        self, attributes: Mapping[str, Any], fixed: Any, state: Any, action: jax.Array
    ) -> tuple[Any, Tick]:
        (task,), drawn, inner = self.layers(attributes), state["drawn"], state["inner"]
        model = self._nominal.tree_replace(drawn | state["derived"])
        data, memory, random = inner["data"], inner["memory"], KeyRandom(inner["key"])
        control = task.control(self._sim(data, random, drawn), memory, action[None])
        push = jnp.zeros_like(data.xfrc_applied) if control.push is None else control.push[0]
        data = data.replace(
            ctrl=jnp.asarray(control.ctrl[0], float), xfrc_applied=jnp.asarray(push, float)
        )
        data, _ = jax.lax.scan(
            lambda d, _: (mjx.step(model, d), None), data, length=self._compiled.substeps
        )
        if self._compiled.fields & FORCES:
            data = mjx.rne_postconstraint(model, data)
        sim = self._sim(data, random, drawn)
        outcome = task.reward(sim, memory, action[None])
        memory, obs = self._observe(task, sim, memory if outcome.memory is None else outcome.memory)
        never = jnp.zeros((), bool)
        terminated = never if outcome.terminated is None else outcome.terminated[0] != 0
        broken = ~(jnp.isfinite(data.qpos).all() & jnp.isfinite(data.qvel).all())
        info = {key: jnp.asarray(value[0]) for key, value in infos.flatten(outcome.info).items()}
        inner = {"data": data, "memory": memory, "key": random.key}
        return {**state, "inner": inner}, Tick(
            obs, outcome.reward[0], terminated, never, broken, info
        )

    def layers(self, attributes: Mapping[str, Any]) -> list[Any]:
        (task,) = objects.copies([self._compiled.task])
        for name, value in attributes.items():
            self._compiled.check_settable(name)
            setattr(task, name, value)
        return [task]

    def why_no_gradient(self) -> str | None:
        return iterations_advice(self.model.opt.iterations)

    def _observe(self, task: Any, sim: Sim, memory: Memory) -> tuple[Memory, Tree]:
        memory = tree.map(jnp.asarray, task.remember(sim, memory))
        return memory, tree.map(lambda x: jnp.asarray(x)[0], task.observe(sim, memory))

    def _sim(self, data: Any, random: KeyRandom, drawn: Mapping[str, Any]) -> Sim:
        def read(name: str) -> jax.Array:
            shape = np.shape(getattr(self._shapes, name))
            value = getattr(data if name in vars(data) else data._impl, name, None)
            if value is None or value.size != np.prod(shape):
                raise ConfigError(
                    f"{self._compiled.name} reads sim.{name}, which MJX does not have. Do without "
                    "it, or use engine='native'."
                )
            return jnp.asarray(value).reshape(1, *shape)

        reader = self._compiled.start_reader(jnp, 1) if data is None else read
        rows = {field: value[None] for field, value in drawn.items()}
        return Sim(jnp, 1, random, self.model, self._compiled.dt, rows, reader)
