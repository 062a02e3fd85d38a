"""Tries a task's methods on made-up slots, with no physics, and learns what it reads and gives."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeVar, cast

import mujoco
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from mujoco.batch import DATA_FIELDS

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, SurefootError, brief, suggest, warn
from surefoot.core.fingerprints import Snapshot
from surefoot.core.tree import Tree
from surefoot.tasks.driver import CONTROL_FIELDS, START_FIELDS, Driver
from surefoot.tasks.physics import Fields, Substep
from surefoot.tasks.previous import first_memory
from surefoot.tasks.streams import SlotRandom
from surefoot.tasks.task import Array, Control, Memory, Outcome, Sim, Start, Task

_NEVER_COMPUTED = ("qfrc_inverse", "subtree_linvel", "subtree_angmom", "energy")
_INPUTS = {*START_FIELDS.values(), *CONTROL_FIELDS.values(), "time", "history", "qacc_warmstart"}
_INPUTS |= {"qfrc_applied", "userdata", "plugin_state"}
_MIXING_CURE = "Give sums and norms an axis other than 0, and draw random numbers from sim.random."

Result = TypeVar("Result")


class Findings(NamedTuple):
    observation_space: Space
    fields: set[str]
    """The fields of `MjData` that the task reads."""
    memory: Memory
    """One slot's memory, as zeros of a type that holds all that is stored there."""
    given: dict[str, np.ndarray]
    """What each method first returned, by a path such as `"start/qpos"`."""
    recalled: list[str]
    """The entries of `sim.previous` that it reads."""


def examine(driver: Driver, data: mujoco.MjData, dt: float, action_space: Box) -> Findings:
    """Raise a `ConfigError` for the first mistake in the task. `data` has been forwarded."""
    with np.errstate(all="ignore"):
        # At two batch sizes, so that no shape fits by luck and a sum over slots shows.
        few = _trial(driver, data, dt, action_space, 2)
        attributes = Snapshot(driver.task)  # only now, since a task may fill caches at first
        more = _trial(driver, data, dt, action_space, 5)
    impurity = ""
    if written := ", ".join(f"self.{name}" for name in attributes.changed()):
        impurity = (
            f"{driver.name}'s methods change {written}, which all slots and episodes share and "
            "which is not saved. Keep what an episode must remember in its memory."
        )
    for what, rows in few.given.items():
        if not np.allclose(rows, more.given[what][:2], equal_nan=True):
            raise ConfigError(
                f"In {driver.name}, one slot's {what} depends on the other slots. "
                + (impurity or _MIXING_CURE)
            )
    if impurity:
        warn(impurity)
    fields = few.fields | more.fields
    for name in _left_alone(data.model, fields):
        warn(
            f"{driver.name} reads sim.{name}, which MuJoCo never computes with this model's "
            "options and flags. Change those, or do without it."
        )
    return more._replace(fields=fields)


def _left_alone(model: mujoco.MjModel, fields: set[str]) -> list[str]:
    """The derived fields, of these, that a step writes nothing to."""
    data, mark = mujoco.MjData(model), 1234.5
    arrays = {name: np.asarray(getattr(data, name)) for name in sorted(fields - _INPUTS)}
    arrays = {name: x for name, x in arrays.items() if x.size and x.dtype.kind == "f"}
    if not arrays:
        return []
    for array in arrays.values():
        array[...] = mark
    mujoco.mj_step(model, data)
    mujoco.mj_rnePostConstraint(model, data)
    return [name for name, array in arrays.items() if (array == mark).all()]


def _trial(driver: Driver, data: mujoco.MjData, dt: float, space: Box, size: int) -> Findings:
    def checked() -> tuple[Driver, _Frozen]:
        task = _Checked(driver.task, driver.name, data)
        return dataclasses.replace(driver, task=task), _Frozen(driver.name, data, dt, size)

    memory, recalled = first_memory(size, lambda guess: Driver.reset(*checked(), guess)[0])
    previous = {key: tree.map(np.zeros_like, memory[key]) for key in recalled if key in memory}
    driver, physics = checked()
    task = cast(_Checked, driver.task)
    action = _apart(np.zeros(space.shape, space.dtype), size)
    memory, obs = driver.reset(physics, previous)
    while True:  # an entry that starts as an integer may become a float, and pass that on later
        later = driver.step(physics, memory, action).memory
        wider = tree.map(lambda a, b: a.astype(np.result_type(a, b)), memory, later)
        if all(tree.leaves(tree.map(lambda a, b: a.dtype == b.dtype, memory, wider))):
            break
        memory = wider
    blank = tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), memory)
    return Findings(spaces.of_batch(obs), physics.fields, blank, tree.paths(task.given), recalled)


class _Frozen:
    """A `Physics` that never moves, of slots that all differ. It notes which fields are read."""

    def __init__(self, name: str, data: mujoco.MjData, dt: float, size: int) -> None:
        self.fields = fields = set[str]()

        def read(field: str) -> np.ndarray:
            if field not in DATA_FIELDS or field in _NEVER_COMPUTED:
                known = DATA_FIELDS.difference(_NEVER_COMPUTED)
                hint = suggest(field, known, "Model fields are in sim.model.")
                raise ConfigError(
                    f"{name} reads sim.{field}, which is not an MjData field that a step "
                    f"computes. {hint}"
                )
            fields.add(field)
            rows = _apart(np.asarray(getattr(data, field)), size)
            rows.flags.writeable = False
            return rows

        random = SlotRandom([np.random.default_rng(slot) for slot in range(size)])
        self.sim = Sim(np, size, random, data.model, dt, {}, read)

    def start(self, state: Fields) -> None:
        pass

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> np.ndarray:
        if each is not None:
            each()
        return np.zeros(self.sim.size, bool)


class _Checked(Task):
    """Stands in for a task, and holds each of its methods to what it must return."""

    def __init__(self, task: Task, name: str, data: mujoco.MjData) -> None:
        self._task, self._name, self._data = task, name, data
        self._memory_shapes: dict[str, tuple[int, ...]] | None = None
        self.given: dict[str, Tree] = {}
        self.substep_control = task.substep_control and self._substep_control

    def reset(self, sim: Sim) -> Start:
        start = self._run("reset", Start, sim)
        self._expect_fields("reset", start, START_FIELDS, "qpos", sim.size)
        self.given.setdefault("start", vars(start))
        return start

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        control = self._run("control", Control, sim, memory, action)
        self._expect_fields("control", control, CONTROL_FIELDS, "ctrl", sim.size)
        self.given.setdefault("control", vars(control))
        return control

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        outcome = self._run("reward", Outcome, sim, memory, action)
        self._expect("reward", "reward", outcome.reward, (sim.size,))
        if outcome.terminated is not None:
            self._expect("reward", "terminated", outcome.terminated, (sim.size,))
        self._expect_rows("reward", "info", outcome.info, sim.size)
        self.given = vars(outcome) | self.given
        return outcome

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        memory = self._run("remember", dict, sim, memory)
        shapes = {path: np.shape(leaf) for path, leaf in tree.paths(memory).items()}
        if self._memory_shapes is None:
            self._expect_rows("reset", "memory", memory, sim.size)
            self._memory_shapes = shapes
        if shapes != self._memory_shapes:
            raise ConfigError(
                f"{self._name}'s memory changes from {self._memory_shapes} after reset to "
                f"{shapes} after reward and remember. Its keys and shapes must stay."
            )
        return memory

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        obs = self._run("observe", object, sim, memory)
        self._expect_rows("observe", "the observation", obs, sim.size)
        if not tree.leaves(obs):
            raise ConfigError(f"{self._name}.observe returned nothing. Return [size, ...] arrays.")
        self.given.setdefault("observation", obs)
        return obs

    def _substep_control(self, sim: Sim, memory: Memory, ctrl: Array) -> Array:
        result = self._run("substep_control", object, sim, memory, ctrl)
        self._expect("substep_control", "ctrl", result, ctrl.shape)
        self.given.setdefault("substep control", result)
        return result

    def _run(self, method: str, returns: type[Result], sim: Sim, *args: Tree) -> Result:
        try:
            result = getattr(self._task, method)(sim, *args)
        except SurefootError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{self._name}.{method} failed on a trial batch of {sim.size}: {brief(error)}"
            ) from error
        if not isinstance(result, returns):
            raise ConfigError(
                f"{self._name}.{method} must return a {returns.__name__}, not "
                f"{type(result).__name__}."
            )
        return result

    def _expect(self, method: str, what: str, value: Array, shape: tuple[int, ...]) -> None:
        if getattr(value, "shape", None) != shape:
            found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ConfigError(
                f"{self._name}.{method} gave {what} of {found} for a batch of {shape[0]}. It must "
                f"be an array of shape {shape}."
            )

    def _expect_rows(self, method: str, what: str, values: Tree, size: int) -> None:
        for path, leaf in tree.paths(values).items():
            name = f"{what}[{path!r}]" if path else what
            self._expect(method, name, leaf, (size, *np.shape(leaf)[1:]))

    def _expect_fields(
        self, method: str, record: object, fields: Mapping[str, str], required: str, size: int
    ) -> None:
        for name, field in fields.items():
            if (value := getattr(record, name)) is not None or name == required:
                self._expect(method, name, value, (size, *getattr(self._data, field).shape))


def _apart(value: np.ndarray, size: int) -> np.ndarray:
    """`size` rows near `value`, which all differ if they are floats."""
    offsets = 0.1 * np.arange(1, size + 1) * (value.dtype.kind == "f")
    return np.add.outer(offsets, value).astype(value.dtype)
