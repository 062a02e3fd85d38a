"""A task's step as kernels, which run before, between and after those of its physics.

The driver runs once, on a batch of one whose arrays are traced. Its floats are kept apart from
its code, so after a `set_attr` it is traced again but seldom compiled again.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.simd.physics import CompiledPhysics
from surefoot.engines.simd.random import HashRandom
from surefoot.lanes.arrays import Namespace, Traced, scalars
from surefoot.lanes.kernel import Kernel
from surefoot.lanes.program import Program
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.task import Array, Sim


class CompiledTask:
    """Raises whatever the task does if it cannot be traced.

    Attributes:
        kernels: Those of a whole step, in order.
        substeps: The steps that the physics is to take each time that it runs.
        outputs: The names in the state of the observation, the reward, the end and the info.
        dtypes: The type that NumPy would give each of those, by its name.
    """

    def __init__(self, prepared: PreparedTask, physics: CompiledPhysics) -> None:
        self._prepared, self._physics = prepared, physics
        self._state = physics.state
        self._state.declare("action", np.zeros(prepared.action_space.shape))
        for path, like in tree.paths(prepared.memory).items():
            self._state.declare(f"memory/{path}", like)
        driver = prepared.driver

        self._begin()
        inputs = driver.control(self._sim, self._memory(), self._load("action"))
        for name, value in inputs.items():
            self._store(name, value)
        self._output("asked", inputs["ctrl"])
        self.kernels, self.substeps = [self._end(), physics.kernel], prepared.substeps

        if driver.task.substep_control is not None:
            self._begin()
            self._store(
                "ctrl", driver.task.substep_control(self._sim, self._memory(), self._load("asked"))
            )
            self.kernels[1:], self.substeps = [self._end(), physics.kernel] * self.substeps, 1

        self._begin()
        memory, obs, outcome = driver.judge(self._sim, self._memory(), self._load("action"))
        for path, value in tree.paths(memory).items():
            self._store(f"memory/{path}", value)
        ended = np.zeros(1, bool) if outcome.terminated is None else outcome.terminated
        obs = tree.map(
            lambda space, x: x.astype(space.dtype), spaces.as_tree(prepared.observation_space), obs
        )
        results = (
            obs,
            outcome.reward.astype(np.float32),
            ended.astype(bool),
            infos.flatten(outcome.info),
        )
        names = [self._output(path, value) for path, value in tree.paths(results).items()]
        self.outputs: Tree = tree.unflatten(results, names)
        self.dtypes = dict(zip(names, [x.dtype for x in tree.leaves(results)], strict=True))
        self.kernels.append(self._end())

    def _begin(self) -> None:
        self._program, prepared = Program(), self._prepared
        self._random = HashRandom(self._state.load(self._program, "key")[None])
        drawn = _Parameters(self._physics.varied, self._parameter)
        xp: Any = Namespace()
        self._sim = Sim(
            xp, 1, self._random, prepared.read_only_model, prepared.dt, drawn, self._load
        )

    def _end(self) -> Kernel:
        self._state.store(self._program, "key", self._random.keys[0])
        return Kernel(self._program, pooled=True)

    def _memory(self) -> Tree:
        names = [f"memory/{path}" for path in tree.paths(self._prepared.memory)]
        return tree.unflatten(self._prepared.memory, map(self._load, names))

    def _parameter(self, name: str) -> Traced:
        return Traced(self._physics.parameter(self._program, name)[None], float)

    def _load(self, name: str) -> Traced:
        if name == "time":
            return self._load("ticks") * self._prepared.model.opt.timestep
        return Traced(self._state.load(self._program, name)[None], self._state.arrays[name][0].kind)

    def _store(self, name: str, value: Array) -> None:
        cell, shape = self._state.arrays[name]
        row = np.broadcast_to(scalars(value, cell.kind), (1, *shape))
        self._state.store(self._program, name, row.reshape(shape))

    def _output(self, name: str, value: Array) -> str:
        """Another trace may give an output another shape, so that is part of its name."""
        name = name if name == "asked" else f"{name} {value.shape} {value.dtype}"
        self._state.declare(name, np.zeros(value.shape[1:], value.dtype))
        self._store(name, value)
        return name


class _Parameters(Mapping[str, Array]):
    """The model's fields that differ between slots. Only those that are read take memory."""

    def __init__(self, names: Collection[str], load: Callable[[str], Traced]) -> None:
        self._names, self._load = names, load

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        return self._load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
