"""A task with its model compiled and its methods tried once, so that mistakes show in `make`."""

import copy
import os
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from mujoco.batch import DATA_FIELDS

from surefoot.core import objects, spaces, tree
from surefoot.core.errors import ConfigError, SurefootError, brief, suggest
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.tasks.streams import SlotRandom
from surefoot.tasks.task import Control, Memory, Outcome, Sim, Start, Task

FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
"""Fields that `mj_step` leaves alone. They take one more pass after it."""
_NEVER_COMPUTED = ("qfrc_inverse", "subtree_linvel", "subtree_angmom", "energy")


class CompiledTask:
    """A private copy of a task, its `MjModel` and spaces, and the `MjData` fields that it reads."""

    def __init__(self, task: Task) -> None:
        (self.task,) = objects.copies([task])
        self.name = type(task).__name__
        self.model = _compile_model(self.name, getattr(task, "model", None))
        self.substeps = whole_number(f"{self.name}.substeps", task.substeps, 1)
        self.dt = float(self.model.opt.timestep * self.substeps)
        self.action_space = task.action_space or _control_space(self.model)
        if not isinstance(self.action_space, Box):
            raise ConfigError(f"{self.name}.action_space must be a Box, not {self.action_space}.")
        self.fields: set[str] = set()
        data = mujoco.MjData(self.model)
        mujoco.mj_forward(self.model, data)
        with np.errstate(all="ignore"):
            # At two batch sizes, so that no shape fits by luck and a sum over slots shows.
            few, more = (self._try_methods(data, size) for size in (2, 5))
        for what, rows in few.items():
            if not np.allclose(rows, more[what][:2], equal_nan=True):
                raise ConfigError(
                    f"In {self.name}, one slot's {what} depends on the other slots. Give sums and "
                    "norms an axis other than 0, and draw random numbers from sim.random."
                )

    def check_settable(self, name: str) -> None:
        if name in ("model", "substeps", "max_episode_steps", "action_space", "randomization"):
            raise ConfigError(f"A task's {name} is fixed once its env is made. Make a new env.")

    def start_reader(self, xp: Any, size: int) -> Any:
        """Reads the fields that exist before an episode has started."""

        def read(name: str) -> Any:
            if name not in ("qpos", "qvel"):
                raise ConfigError(
                    f"{self.name}.reset reads sim.{name}, but only qpos and qvel exist before an "
                    "episode starts. Read it in remember(), which runs next."
                )
            default = self.model.qpos0 if name == "qpos" else np.zeros(self.model.nv)
            return xp.tile(xp.asarray(default), (size, 1))

        return read

    def _try_methods(self, data: Any, size: int) -> dict[str, np.ndarray]:
        """Run each method on made-up slots that all differ, and return what they gave."""

        def apart(value: np.ndarray) -> np.ndarray:
            offsets = 0.1 * np.arange(1, size + 1) * (value.dtype.kind == "f")
            return np.add.outer(offsets, value).astype(value.dtype)

        def read(name: str) -> np.ndarray:
            if name not in DATA_FIELDS or name in _NEVER_COMPUTED:
                known = DATA_FIELDS.difference(_NEVER_COMPUTED)
                hint = suggest(name, known, "Model fields are in sim.model.")
                raise ConfigError(
                    f"{self.name} reads sim.{name}, which is not an MjData field that a step "
                    f"computes. {hint}"
                )
            self.fields.add(name)
            rows = apart(np.asarray(getattr(data, name)))
            rows.flags.writeable = False
            return rows

        model = self.model
        random = SlotRandom([np.random.default_rng(slot) for slot in range(size)])
        blank = Sim(np, size, random, model, self.dt, {}, self.start_reader(np, size))
        sim = Sim(np, size, random, model, self.dt, {}, read)
        action = apart(np.zeros(self.action_space.shape, self.action_space.dtype))

        start = self._run("reset", Start, blank)
        self._expect("reset", "qpos", start.qpos, (size, model.nq))
        if start.qvel is not None:
            self._expect("reset", "qvel", start.qvel, (size, model.nv))
        memory = self._run("remember", dict, sim, start.memory)
        self._expect_rows("reset", "memory", memory, size)
        first = self._run("observe", object, sim, memory)
        self._expect_rows("observe", "the observation", first, size)
        if not tree.leaves(first):
            raise ConfigError(f"{self.name}.observe returned nothing. Return [size, ...] arrays.")
        self.observation_space = spaces.of_batch(first)

        control = self._run("control", Control, sim, memory, action)
        self._expect("control", "ctrl", control.ctrl, (size, model.nu))
        if control.push is not None:
            self._expect("control", "push", control.push, (size, model.nbody, 6))
        outcome = self._run("reward", Outcome, sim, memory, action)
        self._expect("reward", "reward", outcome.reward, (size,))
        if outcome.terminated is not None:
            self._expect("reward", "terminated", outcome.terminated, (size,))
        self._expect_rows("reward", "info", outcome.info, size)
        self.memory = self._settle_memory(sim, memory, action)
        """One slot's memory, as zeros of a type that holds all that is stored there."""
        given = {"start": vars(start), "observation": first, **vars(control), **vars(outcome)}
        return {path: x for path, x in tree.paths(given).items() if x is not None}

    def _settle_memory(self, sim: Sim, memory: Memory, action: np.ndarray) -> Memory:
        """An entry that starts as an integer may become a float, and pass that on a step later."""
        while True:
            kept = self._run("reward", Outcome, sim, memory, action).memory
            later = self._run("remember", dict, sim, memory if kept is None else kept)
            if _shapes(later) != _shapes(memory):
                raise ConfigError(
                    f"{self.name}'s memory changes from {_shapes(memory)} after reset to "
                    f"{_shapes(later)} after reward and remember. Its keys and shapes must stay."
                )
            wider = tree.map(lambda a, b: a.astype(np.result_type(a, b)), memory, later)
            if all(tree.leaves(tree.map(lambda a, b: a.dtype == b.dtype, memory, wider))):
                return tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), memory)
            memory = wider

    def _run(self, method: str, returns: type, sim: Sim, *args: Any) -> Any:
        try:
            result = getattr(self.task, method)(sim, *args)
        except SurefootError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{self.name}.{method} failed on a trial batch of {sim.size}: {brief(error)}"
            ) from error
        if not isinstance(result, returns):
            raise ConfigError(
                f"{self.name}.{method} must return a {returns.__name__}, not "
                f"{type(result).__name__}."
            )
        return result

    def _expect(self, method: str, what: str, value: Any, shape: tuple[int, ...]) -> None:
        if getattr(value, "shape", None) != shape:
            found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ConfigError(
                f"{self.name}.{method} gave {what} of {found} for a batch of {shape[0]}. It must "
                f"be an array of shape {shape}."
            )

    def _expect_rows(self, method: str, what: str, values: Tree, size: int) -> None:
        for path, leaf in tree.paths(values).items():
            name = f"{what}[{path!r}]" if path else what
            self._expect(method, name, leaf, (size, *np.shape(leaf)[1:]))


def _shapes(values: Tree) -> dict[str, tuple[int, ...]]:
    return {path: np.shape(leaf) for path, leaf in tree.paths(values).items()}


def _compile_model(name: str, source: Any) -> Any:
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    if not isinstance(source, (mujoco.MjSpec, str, os.PathLike)):
        raise ConfigError(f"Set {name}.model to the path of an MJCF file, an MjSpec or an MjModel.")
    try:
        if isinstance(source, mujoco.MjSpec):
            return source.copy().compile()
        return mujoco.MjModel.from_xml_path(os.fspath(source))
    except ValueError as error:
        where = "its MjSpec" if isinstance(source, mujoco.MjSpec) else str(source)[:200]
        raise ConfigError(f"MuJoCo cannot load {name}'s model ({where}): {brief(error)}") from error


def _control_space(model: Any) -> Box:
    limited = model.actuator_ctrllimited.astype(bool)[:, None]
    low, high = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T
    return Box(low, high)
