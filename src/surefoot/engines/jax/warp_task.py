"""A `Task` on MuJoCo Warp: the `jax` engine's, with other physics beneath it."""

import dataclasses

import jax
from mujoco import mjx

from surefoot.core.tree import Tree
from surefoot.engines import table
from surefoot.engines.agreement.subject import Subject
from surefoot.engines.episodes import Tick
from surefoot.engines.jax.mjx_task import MjxPhysics, TaskSource
from surefoot.engines.jax.source import Attributes, Fixed, SourceState
from surefoot.engines.jax.under_test import Warp
from surefoot.engines.jax.warp import OnWarp
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.randomizer import Randomizer


class WarpPhysics(MjxPhysics):
    name = Warp.name

    def _stepped(self, data: mjx.Data) -> mjx.Data:
        return mjx.step(self._model, data)

    def _with_forces(self, data: mjx.Data) -> mjx.Data:
        return data  # its model says whether a step works them out


class WarpTaskSource(TaskSource):
    engine, physics = table.WARP, WarpPhysics

    def __init__(
        self, compiled: CompiledTask, randomizer: Randomizer | None, num_envs: int
    ) -> None:
        self._warp, self._num_envs = OnWarp(compiled.model), num_envs
        super().__init__(compiled, randomizer)

    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array
    ) -> tuple[SourceState, Tree]:
        state, obs = super().reset(attributes, fixed, key)
        return self._warp.kept(state), obs

    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, Tick]:
        return self._warp.stepped(*super().step(attributes, fixed, self._warp.whole(state), action))

    def subject(self, fixed: Fixed) -> Subject:
        engine = Warp(self._compiled.model, self._nominal)
        return dataclasses.replace(super().subject(fixed), engine=engine)

    def _put_model(self) -> mjx.Model:
        return self._warp.put_model(bool(self._compiled.fields & FORCES))

    def _make_data(self) -> mjx.Data:
        return self._warp.fresh(self._num_envs)
