"""A task with its model compiled and its methods tried once, so that mistakes show in `make`."""

import copy
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from surefoot.core import objects, spaces, tree
from surefoot.core.errors import ConfigError, SurefootError, brief, suggest
from surefoot.core.settings import whole_number
from surefoot.core.snapshot import Watch, fingerprint, snapshot
from surefoot.core.tree import Tree
from surefoot.tasks.derived import Derivation
from surefoot.tasks.driver import CONTROL_FIELDS, START_FIELDS, Driver, Fields, Substep
from surefoot.tasks.gymnasium_v5 import V5Task
from surefoot.tasks.model import MODEL_CURE, read_only, servos_pulling_away
from surefoot.tasks.task import (
    Array,
    Control,
    Memory,
    Outcome,
    Sim,
    SlotRandom,
    Start,
    Task,
    model_field,
    tabulate,
)

FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
"""Fields that `mj_step` leaves alone. They take one more pass after it."""
_FIXED = ("model", "substeps", "max_episode_steps", "action_space")
_READABLE = DATA_FIELDS - {"qfrc_inverse", "subtree_linvel", "subtree_angmom", "energy"}
_INPUTS = {*START_FIELDS.values(), *CONTROL_FIELDS.values(), "time", "history", "qacc_warmstart"}
_INPUTS |= {"qfrc_applied", "userdata", "plugin_state"}
_GUESSED_SHAPES = (None, (), (1,), (2,), (3,), (4,))
"""The shapes to try for an entry of `sim.previous`. None is a lone zero, which fits anything."""
_MAX_GUESSES = 2000


class PreparedTask:
    """A private copy of a task, its `MjModel` and spaces, and the `MjData` fields that it reads."""

    def __init__(self, task: Task) -> None:
        (self.task,) = objects.copies([task])
        self.name = type(task).__name__
        self.model = _compile_model(self.name, getattr(task, "model", None))
        self.read_only_model = read_only(self.model)
        """What the task sees as `sim.model`."""
        self.derivation = Derivation(self.model)
        self.substeps = whole_number(f"{self.name}.substeps", task.substeps, 1)
        self.dt = float(self.model.opt.timestep * self.substeps)
        self.action_space = task.action_space or _control_space(self.model)
        if not isinstance(self.action_space, Box):
            raise ConfigError(f"{self.name}.action_space must be a Box, not {self.action_space}.")
        data = mujoco.MjData(self.model)
        defaults = {field: getattr(data, field).copy() for field in START_FIELDS.values()}
        self.driver = Driver(self.task, self.name, self.substeps, defaults)
        mujoco.mj_forward(self.model, data)

        run = self._try_methods(data)
        self.observation_space = spaces.of_batch(run.returned["observation"])
        self.fields, self.memory, self.recalled = run.fields, run.memory, run.recalled
        start = run.returned["start"]
        self.starts = [{name: rows[row] for name, rows in start.items()} for row in range(2)]
        """Samples of where episodes start."""
        self.forces_at_start = not isinstance(task, V5Task)
        """Whether a reset computes `FORCES`. In Gymnasium's envs they are 0 until a step."""
        self.mirror = tabulate(self.task, self.observation_space, self.action_space)
        for name in _never_written(self.model, self.fields):
            raise ConfigError(
                f"{self.name} reads sim.{name}, which MuJoCo never computes with this model's "
                "options and flags. Change those, or do without it."
            )
        if "act" not in start and (pulling := servos_pulling_away(self.model, start["qpos"])):
            raise ConfigError(
                f"{self.name}'s episodes start with act at 0, so the servo {pulling[0]} pulls its "
                "joint away from where it starts. Give Start the act that holds the pose."
            )
        self.deployment()
        if isinstance(vars(self.task).get("model"), mujoco.MjModel):
            self.task.model = self.model  # so the original, with all its meshes, can be freed

    def with_copy_of(self, task: Task) -> "PreparedTask":
        """For a task that differs only in what can be set. They share the model."""
        twin = copy.copy(self)
        (twin.task,) = objects.copies([task])
        twin.driver = dataclasses.replace(self.driver, task=twin.task)
        return twin

    def deployment(self) -> dict[str, Any] | None:
        """The task's `deployment` in plain JSON values, if it has one."""
        if not isinstance(given := self.task.deployment, Mapping):
            return None
        try:
            return json.loads(json.dumps(dict(given), default=lambda array: array.tolist()))
        except (TypeError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"{self.name}.deployment cannot be exported ({brief(error)}). Give it only "
                "numbers, text, arrays, lists and dicts."
            ) from error

    def fixed(self) -> dict[str, object]:
        """A snapshot of the attributes that cannot be set, to compare with a later one."""
        values = {name: getattr(self.task, name) for name in _FIXED}
        return values | {"model": _fingerprints(self.task.model)}

    def check_settable(self, name: str) -> None:
        declared = getattr(type(self.task), name, None)
        is_read_only = isinstance(declared, property) and declared.fset is None
        if is_read_only or name in (*_FIXED, "randomization", "mirror", "_frame_skip", "_xml_file"):
            raise ConfigError(f"A task's {name} is fixed once its env is made. Make a new env.")

    def _try_methods(self, data: mujoco.MjData) -> "_DryRun":
        """Run at two batch sizes, so that no shape fits by luck and a sum over slots shows."""
        before = _fingerprints(self.model)
        with np.errstate(all="ignore"):
            few = _DryRun(self, data, 2)
            attributes = Watch(self.task)  # only now, since a task may fill caches at first
            more = _DryRun(self, data, 5)
        if written := ", ".join(f"self.{name.lstrip('.')}" for name in attributes.changed()):
            raise ConfigError(
                f"{self.name}'s methods change {written}, which all slots and episodes share. Keep "
                "what an episode must remember in its memory, and read the last one's from "
                "sim.previous."
            )
        source = self.task.model
        own = _compile_model(self.name, source) if isinstance(source, mujoco.MjSpec) else source
        if any([x] != before for x in _fingerprints(self.read_only_model, own)):
            raise ConfigError(f"{self.name}'s methods write to its model. {MODEL_CURE}")
        among_more = tree.paths(more.returned)
        for what, rows in tree.paths(few.returned).items():
            if not np.allclose(rows, among_more[what][:2], equal_nan=True):
                raise ConfigError(
                    f"In {self.name}, one slot's {what} depends on the other slots. Give sums and "
                    "norms an axis other than 0, and draw random numbers from sim.random."
                )
        more.fields |= few.fields
        return more


class _DryRun(Task):
    """One reset and a few steps of a task, in slots that all differ and never move.

    The driver gets this both as its task, to hold each method to what it must return, and as its
    physics, to note what is read.

    Attributes:
        fields: The fields of `MjData` that the task reads.
        recalled: The entries of `sim.previous` that it reads.
        memory: One slot's memory, as zeros of a type that holds all that is stored there.
        returned: What each method first returned.
    """

    def __init__(self, prepared: PreparedTask, data: mujoco.MjData, size: int) -> None:
        self._prepared, self._name, self._data, self._size = prepared, prepared.name, data, size
        self._driver = dataclasses.replace(prepared.driver, task=self)
        self.substep_control = prepared.task.substep_control and self._substep_control
        self.fields = set[str]()
        first, self.recalled = _first_memory(size, self._start_afresh)
        previous = {key: first[key] for key in self.recalled if key in first}
        memory = self._start_afresh(tree.map(np.zeros_like, previous))
        space = prepared.action_space
        action = self._distinct_rows(np.zeros(space.shape, space.dtype))
        while True:  # an entry that starts as an integer may become a float, and pass that on later
            later = self._driver.step(self, memory, action).memory
            wider = tree.map(lambda a, b: a.astype(np.result_type(a, b)), memory, later)
            if all(tree.leaves(tree.map(lambda a, b: a.dtype == b.dtype, memory, wider))):
                break
            memory = wider
        self.memory: Memory = tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), memory)

    def _start_afresh(self, previous: Mapping[str, Tree]) -> Memory:
        random = SlotRandom([np.random.default_rng(slot) for slot in range(self._size)])
        model, dt = self._prepared.read_only_model, self._prepared.dt
        self.sim = Sim(np, self._size, random, model, dt, {}, self._read)
        self.returned: dict[str, Tree] = {}
        self._memory_shapes: dict[str, tuple[int, ...]] | None = None
        return self._driver.reset(self, previous)[0]

    def _read(self, field: str) -> np.ndarray:
        if field not in _READABLE:
            raise ConfigError(
                f"{self._name} reads sim.{field}, which is not an MjData field that a step "
                f"computes. {suggest(field, _READABLE, 'Model fields are in sim.model.')}"
            )
        self.fields.add(field)
        rows = self._distinct_rows(np.asarray(getattr(self._data, field)))
        rows.flags.writeable = False
        return rows

    def _distinct_rows(self, value: np.ndarray) -> np.ndarray:
        """A row near `value` for each slot. They all differ if they are floats."""
        offsets = 0.1 * np.arange(1, self._size + 1) * (value.dtype.kind == "f")
        return np.add.outer(offsets, value).astype(value.dtype)

    def start(self, state: Fields) -> None:
        pass

    def advance(self, inputs: Fields, substeps: int, each: Substep | None = None) -> np.ndarray:
        if each is not None:
            each()
        return np.zeros(self._size, bool)

    def reset(self, sim: Sim) -> Start:
        start = self._call("reset", Start, sim)
        self.returned["start"] = self._data_fields("reset", start, START_FIELDS, "qpos")
        self.returned["first memory"] = start.memory
        return start

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        control = self._call("control", Control, sim, memory, action)
        fields = self._data_fields("control", control, CONTROL_FIELDS, "ctrl")
        self.returned.setdefault("control", fields)
        return control

    def _substep_control(self, sim: Sim, memory: Memory, ctrl: Array) -> Array:
        result = self._call("substep_control", object, sim, memory, ctrl)
        self._expect("substep_control", "ctrl", result, ctrl.shape[1:])
        self.returned.setdefault("substep control", result)
        return result

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        outcome = self._call("reward", Outcome, sim, memory, action)
        self._expect("reward", "reward", outcome.reward, ())
        for name in ("terminated", "truncated"):
            if (ending := getattr(outcome, name)) is not None:
                self._expect("reward", name, ending, ())
        self._expect_rows("reward", "info", outcome.info)
        self.returned = vars(outcome) | self.returned
        return outcome

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        memory = self._call("remember", dict, sim, memory)
        shapes = {path: np.shape(leaf) for path, leaf in tree.paths(memory).items()}
        if self._memory_shapes is None:
            self._expect_rows("reset", "memory", memory)
            self._memory_shapes = shapes
        if shapes != self._memory_shapes:
            raise ConfigError(
                f"{self._name}'s memory changes from {self._memory_shapes} after reset to "
                f"{shapes} after reward and remember. Its keys and shapes must stay."
            )
        return memory

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        obs = self._call("observe", object, sim, memory)
        self._expect_rows("observe", "the observation", obs)
        if not tree.leaves(obs):
            raise ConfigError(f"{self._name}.observe returned nothing. Return [size, ...] arrays.")
        self.returned.setdefault("observation", obs)
        return obs

    def _call(self, method: str, returns: type, *args: object) -> Any:
        where = f"{self._name}.{method}"
        try:
            result = getattr(self._prepared.task, method)(*args)
        except SurefootError:
            raise
        except Exception as error:
            if "read-only" in str(error):
                raise ConfigError(f"{where} writes to sim or sim.model. {MODEL_CURE}") from error
            raise ConfigError(
                f"{where} failed on a trial batch of {self._size}: {brief(error)}"
            ) from error
        if not isinstance(result, returns):
            found = type(result).__name__
            raise ConfigError(f"{where} must return a {returns.__name__}, not {found}.")
        return result

    def _expect(self, method: str, what: str, value: Array, row: tuple[int, ...]) -> None:
        if getattr(value, "shape", None) != (shape := (self._size, *row)):
            found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ConfigError(
                f"{self._name}.{method} gave {what} of {found} for a batch of {self._size}. It "
                f"must be an array of shape {shape}."
            )

    def _expect_rows(self, method: str, what: str, values: Tree) -> None:
        for path, leaf in tree.paths(values).items():
            self._expect(method, f"{what}[{path!r}]" if path else what, leaf, np.shape(leaf)[1:])

    def _data_fields(
        self, method: str, record: Start | Control, fields: Mapping[str, str], required: str
    ) -> dict[str, Array]:
        """The entries that were given, each of which has its `MjData` field's shape."""
        given = {x: getattr(record, x) for x in fields}
        given = {name: x for name, x in given.items() if x is not None or name == required}
        for name, value in given.items():
            self._expect(method, name, value, getattr(self._data, fields[name]).shape)
        return given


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


def _fingerprints(*models: object) -> list[bytes]:
    """A fingerprint of each `MjModel`, without its meshes and textures."""
    return [
        fingerprint(snapshot([model_field(x, y) for y in (*MODEL_FIELDS, "hfield_data")]))
        for x in models
        if isinstance(x, mujoco.MjModel)
    ]


def _compile_model(name: str, source: object) -> mujoco.MjModel:
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    if not isinstance(source, (mujoco.MjSpec, str, os.PathLike)):
        raise ConfigError(f"Set {name}.model to the path of an MJCF file, an MjSpec or an MjModel.")
    try:
        if isinstance(source, mujoco.MjSpec):
            return source.copy().compile()
        return mujoco.MjModel.from_xml_path(os.path.expanduser(source))
    except ValueError as error:
        where = "its MjSpec" if isinstance(source, mujoco.MjSpec) else str(source)[:200]
        raise ConfigError(f"MuJoCo cannot load {name}'s model ({where}): {brief(error)}") from error


def _control_space(model: mujoco.MjModel) -> Box:
    limited = model.actuator_ctrllimited.astype(bool)[:, None]
    low, high = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T
    return Box(low, high)
