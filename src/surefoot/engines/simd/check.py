"""`simd`'s physics as an engine to hold to C MuJoCo."""

import copy
import functools
import hashlib
from collections.abc import Callable

import mujoco
import numpy as np

from surefoot.checks.comparison import Contacts, EngineCheck, Fields, Step
from surefoot.dynamics import collision, smooth
from surefoot.dynamics.data import Data, Model, State
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.lanes.functions import minimum
from surefoot.lanes.kernel import Blocks, Kernel, Layout, Plan
from surefoot.lanes.program import Program
from surefoot.lanes.tables import Table
from surefoot.tasks.derived import Derivation
from surefoot.tasks.model import set_fields
from surefoot.tasks.prepared import FORCES, PreparedTask
from surefoot.tasks.randomization import Randomizer

_NO_POINTS = Contacts(np.zeros((0, 2), int), np.zeros(0), np.zeros((0, 3)), np.zeros((0, 9)))
_MOST_POINTS = 400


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
            after.setdefault("qacc", after["qacc_warmstart"])
            after["time"] = after["ticks"] * physics.model.opt.timestep
            return {**before, **after}, self._own_points(before)

        return step

    @functools.cached_property
    def _own_points(self) -> Callable[[Fields], Contacts]:
        """C MuJoCo borrows those on a height field alone, where a shape may have no one point."""
        model = self._physics.model
        return _HeightFieldPoints(model) if model.nhfield else lambda _: _NO_POINTS

    def _in_mujoco(self, drawn: Fields, before: Fields) -> Fields:
        """As the env does, where the kernel gives up."""
        set_fields(model := copy.copy(self._physics.model), drawn)
        data = mujoco.MjData(model)
        for name in STATE:
            setattr(data, name, before[name])
        mujoco.mj_step(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        return {x: np.array(getattr(data, x)) for x in (*before, "qacc", *self._physics.derived)}


class _HeightFieldPoints:
    """Gives our contacts with height fields, from a kernel that only finds them."""

    def __init__(self, model: mujoco.MjModel) -> None:
        program, layout, data = Program(), Layout("state"), mujoco.MjData(model)
        for name in STATE[1:]:
            layout.declare(name, getattr(data, name))
        layout.declare("points", np.zeros((_MOST_POINTS, 16)))
        m, cell = Model(model, (), np.asarray), layout.arrays["points"][0]
        d = Data(
            program, State(0, np.zeros(0), *[layout.load(program, name) for name in STATE[1:]])
        )
        smooth.kinematics(m, d)
        collision.collision(m, d)
        for contacts in filter(None, [d.grounded]):
            rows = [
                [*x.geoms, x.margin, *d.origin[m.geom_bodyid[x.geoms[1]]]] for x in contacts.pairs
            ]
            pairs, get = Table(program, rows), contacts.records.get
            with contacts.records.each() as index:
                geoms, (margin,), origin = np.split(pairs[get(index, "pair")], [2, 3])
                point = [get(index, "active"), *geoms, get(index, "depth") + margin]
                point += [*origin + get(index, "pos"), *get(index, "frame").flat]
                for k, x in enumerate(point):
                    program.store(cell, x, minimum(index, _MOST_POINTS - 1) * 16 + k)
        self._state, self._is_field = Blocks(layout, 1), model.geom_type == collision.HFIELD
        self._plan = Plan([Kernel(program)], self._state, self._state, 1)

    def __call__(self, before: Fields) -> Contacts:
        self._state.write({name: before[name] for name in STATE[1:]})
        self._state.fill("points", 0)
        self._plan.run(np.arange(1))
        rows = self._state.read(["points"])["points"][0].astype(float)
        rows = rows[(rows[:, 0] > 0) & self._is_field[rows[:, 1].astype(int)]]
        return Contacts(rows[:, 1:3].astype(int), rows[:, 3], rows[:, 4:7], rows[:, 7:])
