"""Runs a task's methods with no physics, to find its mistakes and what it reads and returns."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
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
from surefoot.tasks.driver import CONTROL_FIELDS, START_FIELDS, Driver, Fields, Substep
from surefoot.tasks.task import Array, Control, Memory, Outcome, Sim, SlotRandom, Start, Task

_NEVER_COMPUTED = ("qfrc_inverse", "subtree_linvel", "subtree_angmom", "energy")
_INPUTS = {*START_FIELDS.values(), *CONTROL_FIELDS.values(), "time", "history", "qacc_warmstart"}
_INPUTS |= {"qfrc_applied", "userdata", "plugin_state"}
_MIXING_CURE = "Give sums and norms an axis other than 0, and draw random numbers from sim.random."
_GUESSED_SHAPES = (None, (), (1,), (2,), (3,), (4,))
"""The shapes to try for an entry of `sim.previous`. None is a lone zero, which fits anything."""
_MAX_GUESSES = 2000

Result = TypeVar("Result")


class Findings(NamedTuple):
    """What a dry run learns of a task."""

    observation_space: Space
    fields: set[str]
    """The fields of `MjData` that the task reads."""
    memory: Memory
    """One slot's memory, as zeros of a type that holds all that is stored there."""
    returned: dict[str, np.ndarray]
    """What each method first returned, by a path such as `"start/qpos"`."""
    recalled: list[str]
    """The entries of `sim.previous` that it reads."""


def dry_run(driver: Driver, data: mujoco.MjData, dt: float, action_space: Box) -> Findings:
    """Raise a `ConfigError` for the first mistake in the task. `data` has been forwarded."""
    with np.errstate(all="ignore"):
        # At two batch sizes, so that no shape fits by luck and a sum over slots shows.
        few = _run_batch(driver, data, dt, action_space, 2)
        attributes = Snapshot(driver.task)  # only now, since a task may fill caches at first
        more = _run_batch(driver, data, dt, action_space, 5)
    side_effect = ""
    if written := ", ".join(f"self.{name}" for name in attributes.changed()):
        side_effect = (
            f"{driver.name}'s methods change {written}, which all slots and episodes share and "
            "which is not saved. Keep what an episode must remember in its memory."
        )
    for what, rows in few.returned.items():
        if not np.allclose(rows, more.returned[what][:2], equal_nan=True):
            raise ConfigError(
                f"In {driver.name}, one slot's {what} depends on the other slots. "
                + (side_effect or _MIXING_CURE)
            )
    if side_effect:
        warn(side_effect)
    fields = few.fields | more.fields
    for name in _never_written(data.model, fields):
        warn(
            f"{driver.name} reads sim.{name}, which MuJoCo never computes with this model's "
            "options and flags. Change those, or do without it."
        )
    return more._replace(fields=fields)


def _never_written(model: mujoco.MjModel, fields: set[str]) -> list[str]:
    """The fields among these that a step should compute, and leaves as they were."""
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


def _run_batch(driver: Driver, data: mujoco.MjData, dt: float, space: Box, size: int) -> Findings:
    def checked() -> tuple[Driver, _StillPhysics]:
        task = _CheckedTask(driver.task, driver.name, data)
        return dataclasses.replace(driver, task=task), _StillPhysics(driver.name, data, dt, size)

    memory, recalled = _first_memory(size, lambda guess: Driver.reset(*checked(), guess)[0])
    previous = {key: tree.map(np.zeros_like, memory[key]) for key in recalled if key in memory}
    driver, physics = checked()
    task = cast(_CheckedTask, driver.task)
    action = _distinct_rows(np.zeros(space.shape, space.dtype), size)
    memory, obs = driver.reset(physics, previous)
    while True:  # an entry that starts as an integer may become a float, and pass that on later
        later = driver.step(physics, memory, action).memory
        wider = tree.map(lambda a, b: a.astype(np.result_type(a, b)), memory, later)
        if all(tree.leaves(tree.map(lambda a, b: a.dtype == b.dtype, memory, wider))):
            break
        memory = wider
    blank = tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), memory)
    returned = tree.paths(task.returned)
    return Findings(spaces.of_batch(obs), physics.fields, blank, returned, recalled)


class _GuessedMemory(Mapping[str, Tree]):
    """Zeros under any key. It notes the keys that are read."""

    def __init__(self, size: int, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
        self._size, self.shapes = size, dict(shapes)

    def __getitem__(self, key: str) -> np.ndarray:
        shape = self.shapes.setdefault(key, None)
        return np.zeros(() if shape is None else (self._size, *shape), int)

    def __iter__(self) -> Iterator[str]:
        raise TypeError("read sim.previous by key, since it has none before the first reset")

    def __len__(self) -> int:
        return len(list(self))


def _first_memory(size: int, reset: Callable[[_GuessedMemory], Memory]) -> tuple[Memory, list[str]]:
    """The memory that a task's very first reset gives, and the keys of `sim.previous` it reads.

    That reset reads the memory before its shapes are known, so they are guessed until it works.
    """
    keys: list[str] = []
    errors: list[ConfigError] = []
    guesses = itertools.product(_GUESSED_SHAPES, repeat=0)
    while len(errors) < _MAX_GUESSES and (shapes := next(guesses, None)) is not None:
        guess = _GuessedMemory(size, dict(zip(keys, shapes, strict=True)))
        try:
            return reset(guess), list(guess.shapes)
        except ConfigError as error:
            errors.append(error)
        if len(guess.shapes) > len(keys):
            keys = list(guess.shapes)
            guesses = itertools.product(_GUESSED_SHAPES, repeat=len(keys))
    if not keys:
        raise errors[0]
    raise ConfigError(
        f"{errors[0]} At that trial sim.previous held zeros of a guessed shape, since the memory's "
        "are not known before reset has run. Use its entries whole, as arrays."
    ) from errors[0]


class _StillPhysics:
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
            rows = _distinct_rows(np.asarray(getattr(data, field)), size)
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


class _CheckedTask(Task):
    """Stands in for a task, and holds each of its methods to what it must return."""

    def __init__(self, task: Task, name: str, data: mujoco.MjData) -> None:
        self._task, self._name, self._data = task, name, data
        self._memory_shapes: dict[str, tuple[int, ...]] | None = None
        self.returned: dict[str, Tree] = {}
        self.substep_control = task.substep_control and self._substep_control

    def reset(self, sim: Sim) -> Start:
        start = self._run("reset", Start, sim)
        self._expect_fields("reset", start, START_FIELDS, "qpos", sim.size)
        self.returned.setdefault("start", vars(start))
        return start

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        control = self._run("control", Control, sim, memory, action)
        self._expect_fields("control", control, CONTROL_FIELDS, "ctrl", sim.size)
        self.returned.setdefault("control", vars(control))
        return control

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        outcome = self._run("reward", Outcome, sim, memory, action)
        self._expect("reward", "reward", outcome.reward, (sim.size,))
        if outcome.terminated is not None:
            self._expect("reward", "terminated", outcome.terminated, (sim.size,))
        self._expect_rows("reward", "info", outcome.info, sim.size)
        self.returned = vars(outcome) | self.returned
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
        self.returned.setdefault("observation", obs)
        return obs

    def _substep_control(self, sim: Sim, memory: Memory, ctrl: Array) -> Array:
        result = self._run("substep_control", object, sim, memory, ctrl)
        self._expect("substep_control", "ctrl", result, ctrl.shape)
        self.returned.setdefault("substep control", result)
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


def _distinct_rows(value: np.ndarray, size: int) -> np.ndarray:
    """`size` rows near `value`, which all differ if they are floats."""
    offsets = 0.1 * np.arange(1, size + 1) * (value.dtype.kind == "f")
    return np.add.outer(offsets, value).astype(value.dtype)
