"""`Task`: a MuJoCo problem written once, as pure functions of batched arrays, and its mirror."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, brief, suggest
from surefoot.core.tree import Tree

if TYPE_CHECKING:
    from mujoco import MjModel

Array = Any
"""An array of `sim.xp`: NumPy's or JAX's."""
Memory = dict[str, Tree]
Reflect = Callable[[np.ndarray], np.ndarray]


class Random(Protocol):
    """Random numbers `[n, *shape]`, each row from its own slot's stream."""

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> Array: ...
    def normal(self, shape: tuple[int, ...] = ()) -> Array: ...


class SlotRandom:
    """`Random` on NumPy: one generator for each slot, which draws as Gymnasium's envs do."""

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self.generators = generators

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        unit = np.array([generator.random(shape) for generator in self.generators])
        return low + np.subtract(high, low) * unit

    def normal(self, shape: tuple[int, ...] = ()) -> np.ndarray:
        return np.array([generator.standard_normal(shape) for generator in self.generators])


class Sim:
    """A read-only view of `size` simulations.

    Any `MjData` field is an attribute with a leading batch axis: `sim.qpos` is `[size, nq]` and
    `sim.xpos` is `[size, nbody, 3]`. As after `mj_step`, derived fields lag `qpos` by one substep.
    """

    xp: ModuleType
    """The array namespace: NumPy on `native`, `jax.numpy` on `jax`."""
    size: int
    random: Random
    model: MjModel
    """The nominal `MjModel`, for names and constants."""
    dt: float
    """The seconds that one step of the task takes."""
    previous: Mapping[str, Tree]
    """In `reset` alone: the memory that each slot's last episode ended with. It is zeros at first,
    and after a reset with a seed."""

    def __init__(
        self,
        xp: ModuleType,
        size: int,
        random: Random,
        model: MjModel,
        dt: float,
        drawn: Mapping[str, Array],
        read: Callable[[str], Array],
    ) -> None:
        self.xp, self.size, self.random, self.model, self.dt = xp, size, random, model, dt
        self._drawn, self._read = drawn, read

    @property
    def randomized(self) -> bool:
        """Whether the env was made with `randomize`, for what varies outside the model."""
        return bool(self._drawn)

    def parameter(self, name: str) -> Array:
        """A model field in this episode, `[size, ...]`: as drawn if it is randomized."""
        if name in self._drawn:
            return self._drawn[name]
        nominal = self.xp.asarray(model_field(self.model, name))
        return self.xp.broadcast_to(nominal, (self.size, *nominal.shape))

    def sensor(self, name: str) -> Array:
        """The reading of one of the model's sensors, `[size, dim]`."""
        try:
            sensor = self.model.sensor(name)
        except KeyError:
            known = [self.model.sensor(index).name for index in range(self.model.nsensor)]
            raise ConfigError(
                f"The model has no sensor {name!r}. {suggest(name, filter(None, known))}"
            ) from None
        first = int(sensor.adr[0])
        return self.sensordata[:, first : first + int(sensor.dim[0])]

    def _with_data(self, read: Callable[[str], Array]) -> Sim:
        """The same simulations, with other values for the fields of `MjData`."""
        return Sim(self.xp, self.size, self.random, self.model, self.dt, self._drawn, read)

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._read(name)


def model_field(model: MjModel, name: str) -> Array:
    """A field of an `MjModel`, such as `body_mass` or `opt.gravity`."""
    return operator.attrgetter(name)(model)


@dataclass
class Start:
    """The first state of an episode. What is left out is as the model has it."""

    qpos: Array
    qvel: Array | None = None
    memory: Memory = field(default_factory=dict)
    _: KW_ONLY
    ctrl: Array | None = None
    """`[size, nu]`: the control in force at the start, which also fills the actuators' delays."""
    act: Array | None = None
    """`[size, na]`: the actuators' activations."""
    mocap_pos: Array | None = None
    """`[size, nmocap, 3]`"""
    mocap_quat: Array | None = None
    """`[size, nmocap, 4]`"""


@dataclass
class Control:
    """What acts on the model during a step."""

    ctrl: Array
    """`[size, nu]`"""
    push: Array | None = None
    """`[size, nbody, 6]`: a force and a torque on each body, in the world frame."""
    _: KW_ONLY
    mocap_pos: Array | None = None
    """`[size, nmocap, 3]`. Left out, the mocap bodies stay where they are."""
    mocap_quat: Array | None = None
    """`[size, nmocap, 4]`"""


@dataclass
class Outcome:
    """How a step went."""

    reward: Array
    terminated: Array | None = None
    info: dict[str, Array] = field(default_factory=dict)
    memory: Memory | None = None
    """The new memory, if the step changed it."""
    _: KW_ONLY
    truncated: Array | None = None
    """Where the episode is over with no failure, as it is at a time limit."""

    def endings(self, never: Array) -> tuple[Array, Array]:
        """`terminated` and `truncated` as masks. `never` is a mask of nothing."""
        terminated = never if self.terminated is None else self.terminated != 0
        return terminated, never if self.truncated is None else (self.truncated != 0) & ~terminated


@dataclass(frozen=True)
class Mirror:
    """What a task's observations and actions look like in a mirror. `symmetry=True` uses it.

    Each function takes a NumPy batch, and may only swap its entries and change their signs.

    Args:
        observation: A function, or for a dict or a tuple of arrays, one for each.
        action: A function.
    """

    observation: Tree
    action: Reflect


class Task(ABC):
    """A robot and what it should do, for the `native` and `jax` engines.

    Methods are pure functions of batches: they compute with `sim.xp`, draw from `sim.random`,
    write to nothing, and do not branch on array values. What an episode must remember goes in
    `memory`, a dict of `[size, ...]` arrays whose keys and shapes never change.

    A reset runs `reset`, `remember`, `observe`. A step runs `control`, `substeps` of physics,
    `reward`, `remember`, `observe`.
    """

    model: Any
    """The path of an MJCF file, an `MjSpec` or an `MjModel`."""
    substeps: int = 1
    max_episode_steps: int | None = 1000
    action_space: Box | None = None
    """By default, the actuators' control ranges."""
    randomization: Any = None
    """What `randomize=True` means: a dict as `make` takes, or a method that takes a `Sim` and
    returns a dict of model fields `[size, ...]`."""
    mirror: Mirror | str | None = None
    """Its left-right mirror, for `symmetry=True`, or a phrase that says why it has none."""
    substep_control: Callable[[Sim, Memory, Array], Array] | None = None
    """Define it as a method `(sim, memory, ctrl)` to turn `Control.ctrl` into the controls of each
    substep, as a motor's own electronics do."""
    deployment: Mapping[str, Any] | None = None
    """What a robot's program needs beside the policy, as JSON values. `export` writes it."""
    recipe: str | None = None
    """The shipped task whose tuned settings suit this one, such as `"surefoot/Go1"`."""
    scoring: Mapping[str, Any] = MappingProxyType({})
    """The `env_kwargs` with which a policy is scored, such as a slower and truer physics."""

    @abstractmethod
    def reset(self, sim: Sim) -> Start:
        """Draw the start of an episode. `sim` has the model's defaults for a `Start`'s fields."""

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        """Turn an action into controls and pushes. By default the action is the control."""
        return Control(action)

    @abstractmethod
    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        """Judge the state that the action led to."""

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        """Bring the memory up to date before each observation, such as a history of readings."""
        return memory

    @abstractmethod
    def observe(self, sim: Sim, memory: Memory) -> Tree:
        """The observation: an array `[size, ...]`, or a dict or tuple of them."""


class Reflection(NamedTuple):
    """In the mirror, entry i of a flattened value is `sign[i]` times entry `source[i]`."""

    source: np.ndarray
    sign: np.ndarray

    def stacked(self, count: int) -> Reflection:
        """That of `count` such values, one after another."""
        starts = len(self.source) * np.arange(count)[:, None]
        return Reflection((starts + self.source).ravel(), np.tile(self.sign, count))


class Reflections(NamedTuple):
    """A `Mirror` as tables."""

    observation: dict[str, Reflection]
    """By the path of each leaf."""
    action: Reflection


def tabulate(task: Task, observation_space: Space, action_space: Box) -> Reflections | str:
    """Try a task's mirror, and refuse one that is no mirror. A phrase says why there is none."""
    name, mirror = type(task).__name__, task.mirror
    if not isinstance(mirror, Mirror):
        return mirror if isinstance(mirror, str) else "it declares no mirror (see surefoot.Mirror)"
    leaves, functions = spaces.by_path(observation_space), list[Reflect]()
    try:
        tree.map(
            lambda _, x: functions.append(x), spaces.as_tree(observation_space), mirror.observation
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{name}'s mirror needs a function for each entry of its observation: {list(leaves)}."
        ) from error
    observation = {
        path: _reflection(f"{name}'s mirror of {path or 'observations'}", function, leaf)
        for (path, leaf), function in zip(leaves.items(), functions, strict=True)
    }
    action = _reflection(f"{name}'s mirror of actions", mirror.action, action_space)
    bounds = np.array([action_space.low, action_space.high]).reshape(2, -1)
    if not np.allclose(np.sort(bounds[:, action.source] * action.sign, axis=0), bounds):
        raise ConfigError(
            f"{name}'s mirror takes actions outside {action_space}. Give mirrored entries "
            "mirrored bounds."
        )
    return Reflections(observation, action)


def _reflection(what: str, function: Reflect, leaf: spaces.Leaf) -> Reflection:
    numbered = 1.0 + np.arange(math.prod(leaf.shape or ()))
    rows = np.stack([numbered, -np.sqrt(numbered)])
    try:
        images = np.reshape(function(rows.reshape(2, *leaf.shape or ()).copy()), rows.shape)
    except Exception as error:
        raise ConfigError(
            f"{what} failed on a batch of shape {(2, *(leaf.shape or ()))}: {brief(error)}. It "
            "must return an array of that shape."
        ) from error
    source = (np.abs(np.nan_to_num(images[0])).round() - 1).clip(0, len(numbered) - 1).astype(int)
    sign = np.sign(images[0])
    if not np.allclose(images, rows[:, source] * sign):
        raise ConfigError(f"{what} must only swap entries and change their signs.")
    if not np.allclose(images[:, source] * sign, rows):
        raise ConfigError(f"{what} must give the original back when it is applied twice.")
    if (sign < 0).any() and np.dtype(leaf.dtype).kind in "bu":
        raise ConfigError(f"{what} changes signs, which {leaf.dtype} cannot hold. Use floats.")
    return Reflection(source, sign)
