"""`simd`'s physics as an engine to hold to C MuJoCo."""

import copy
import hashlib

import mujoco
import numpy as np

from surefoot.checks.comparison import Contacts, EngineCheck, Fields, Step
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.lanes.kernel import Blocks, Plan
from surefoot.tasks.derived import Derivation
from surefoot.tasks.model import set_fields
from surefoot.tasks.prepared import FORCES, PreparedTask
from surefoot.tasks.randomization import Randomizer

_NO_POINTS = Contacts(np.zeros((0, 2), int), np.zeros(0), np.zeros((0, 3)), np.zeros((0, 9)))
"""C MuJoCo borrows none of our points of contact, so they must be its own."""


def task_check(
    task: PreparedTask, randomizer: Randomizer | None, physics: CompiledPhysics
) -> EngineCheck:
    fields, draws = frozenset(task.fields), randomizer.samples if randomizer else ()
    return EngineCheck(task.model, Simd(physics), fields, bool(fields & FORCES), draws, task.starts)


class Simd:
    """Implements `checks.comparison.Engine`, with the very kernel that the env will run."""

    name, caps_contacts = "simd", False

    def __init__(self, physics: CompiledPhysics) -> None:
        self._physics, self._derivation = physics, Derivation(physics.model)

    def version(self) -> str:
        kernel = self._physics.kernel
        return kernel.code.digest + hashlib.sha256(kernel.constants.data).hexdigest()

    def stepper(self, drawn: Fields, forces: bool) -> Step:
        physics, slot = self._physics, np.arange(1)
        state, parameters = Blocks(physics.state, 1), Blocks(physics.parameters, 1)
        values = self._derivation.of(np, drawn)
        parameters.write({name: values[name] for name in physics.parameters.arrays})
        state.fill("qpos", np.nan)
        state.fill("substeps", 1)
        plan = Plan([physics.kernel], state, parameters, 1)

        def step(before: Fields) -> tuple[Fields, Contacts]:
            cold = {"qacc_warmstart": 0 * before["qvel"]}  # so the solver is proven too
            state.write(physics.for_lanes({name: before[name] for name in STATE} | cold))
            if len(plan.run(slot)):
                return self._in_mujoco(drawn, before), _NO_POINTS
            after = {name: x[0] for name, x in state.read(physics.state.arrays).items()}
            after |= {
                "qacc": after["qacc_warmstart"],
                "time": after["ticks"] * physics.model.opt.timestep,
            }
            return {**before, **after}, _NO_POINTS

        return step

    def _in_mujoco(self, drawn: Fields, before: Fields) -> Fields:
        """As the env does, where the kernel gives up."""
        set_fields(model := copy.copy(self._physics.model), drawn)
        data = mujoco.MjData(model)
        for name in STATE:
            setattr(data, name, before[name])
        mujoco.mj_step(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        return {x: np.array(getattr(data, x)) for x in (*before, "qacc", *self._physics.derived)}
