"""A task's step as kernels, which run before, between and after those of its physics.

The driver runs once, on a batch of one whose arrays are traced. Its floats are kept apart from its
code, so after a `set_attr` it is traced again but seldom compiled again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.simd.physics import CompiledPhysics
from surefoot.engines.simd.random import HashRandom
from surefoot.lanes.arrays import Namespace, Traced, scalars
from surefoot.lanes.functions import equal, fabs, negation
from surefoot.lanes.kernel import Kernel
from surefoot.lanes.program import Program, Scalar
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.task import Array, Sim

_MOST_VALUES = 60_000
"""A larger kernel, such as a network's, takes too long to compile."""


class CompiledTask(NamedTuple):
    kernels: list[Kernel]
    """Those of a whole step, in order."""
    substeps: int
    """The steps that the physics is to take each time that it runs."""
    outputs: Tree
    """The names in the state of the observation, the reward, the endings and the info."""
    dtypes: dict[str, np.dtype]
    """The type that NumPy would give each of those."""


def compile_task(prepared: PreparedTask, physics: CompiledPhysics) -> CompiledTask:
    """Raises whatever the task does, if it cannot be traced."""
    driver, substeps = prepared.driver, prepared.substeps
    physics.state.declare("action", np.zeros(prepared.action_space.shape))
    for path, like in tree.paths({"memory": prepared.memory}).items():
        physics.state.declare(path, like)

    before = _Trace(prepared, physics)
    memory, action = before.memory(), before.load("action")  # which a method may write to
    inputs = driver.control(before.sim(), memory, action)
    asked = before.output("ctrl", inputs["ctrl"])
    kernels = [before.compiled({**inputs, "memory": memory, "action": action}), physics.kernel]

    if driver.task.substep_control is not None:
        between = _Trace(prepared, physics)
        memory, wish = between.memory(), between.load(asked)
        ctrl = driver.task.substep_control(between.sim(), memory, wish)
        kernel = between.compiled({"ctrl": ctrl, "memory": memory, asked: wish})
        kernels[1:], substeps = [kernel, physics.kernel] * substeps, 1

    after = _Trace(prepared, physics)
    memory, obs, outcome = driver.judge(after.sim(), after.memory(), after.load("action"))
    wanted = spaces.as_tree(prepared.observation_space)
    results = (
        tree.map(lambda space, x: x.astype(space.dtype), wanted, obs),
        outcome.reward.astype(np.float32),
        outcome.endings(np.zeros(1, bool)),
        infos.flatten(outcome.info),
    )
    dtypes = {after.output(path, x): x.dtype for path, x in tree.paths(results).items()}
    after.give_up_unless(lambda x: fabs(x) < np.inf, results[:2])
    after.give_up_unless(lambda x: equal(x, x), (memory, results[3]))
    kernels.append(after.compiled({"memory": memory}))
    return CompiledTask(kernels, substeps, tree.unflatten(results, dtypes), dtypes)


class _Trace(Mapping[str, Array]):
    """One kernel in the making. As a mapping, it has the model's fields that vary between slots."""

    def __init__(self, prepared: PreparedTask, physics: CompiledPhysics) -> None:
        self._prepared, self._physics = prepared, physics
        self._program, self._state = Program(_MOST_VALUES), physics.state
        self._random = HashRandom(self._state.load(self._program, "key")[None])

    def sim(self) -> Sim:
        xp: Any = Namespace()
        model, dt = self._prepared.read_only_model, self._prepared.dt
        return Sim(xp, 1, self._random, model, dt, self, self.load)

    def memory(self) -> Tree:
        like = self._prepared.memory
        loaded = tree.unflatten(like, map(self.load, tree.paths({"memory": like})))
        return tree.map(lambda x, own: x.astype(own.dtype), loaded, like)

    def load(self, name: str) -> Traced:
        if name == "time":
            return self.load("ticks") * self._prepared.model.opt.timestep
        return Traced(self._state.load(self._program, name)[None], self._state.arrays[name][0].kind)

    def output(self, name: str, value: Array) -> str:
        """Store a result. A later trace may give it another shape, so that is part of its name."""
        name = f"{name} {value.shape} {value.dtype}"
        self._state.declare(name, np.zeros(value.shape[1:], value.dtype))
        self._store(name, value)
        return name

    def give_up_unless(self, holds: Callable[[Scalar], Scalar], arrays: Tree) -> None:
        """What float32 turns into NaN or infinity may be sound in NumPy's float64."""
        for array in [x for x in tree.leaves(arrays) if x.dtype.kind == "f"]:
            for element in scalars(array, float).flat:
                self._program.gave_up |= negation(holds(element))

    def compiled(self, changes: Mapping[str, Array]) -> Kernel:
        for name, value in tree.paths({**changes, "key": Traced(self._random.keys, int)}).items():
            self._store(name, value)
        return Kernel(self._program, pooled=True)

    def _store(self, name: str, value: Array) -> None:
        cell, shape = self._state.arrays[name]
        row = np.broadcast_to(scalars(value, cell.kind), (1, *shape))
        self._state.store(self._program, name, row.reshape(shape))

    def __contains__(self, name: object) -> bool:
        return name in self._physics.varied

    def __getitem__(self, name: str) -> Array:
        return Traced(self._physics.parameter(self._program, name)[None], float)

    def __iter__(self) -> Iterator[str]:
        return iter(self._physics.varied)

    def __len__(self) -> int:
        return len(self._physics.varied)
