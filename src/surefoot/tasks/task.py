"""`Task`: a MuJoCo problem written once, as pure functions of batched arrays."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from gymnasium.spaces import Box

from surefoot.core.tree import Tree

Array = Any
Memory = dict[str, Tree]


class Random(Protocol):
    """Random numbers `[n, *shape]`, each row from its own slot's stream."""

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: tuple[int, ...] = ()) -> Array: ...
    def normal(self, shape: tuple[int, ...] = ()) -> Array: ...


class Sim:
    """A read-only view of `size` simulations.

    Any `MjData` field is an attribute with a leading batch axis: `sim.qpos` is `[size, nq]` and
    `sim.xpos` is `[size, nbody, 3]`. As after `mj_step`, derived fields lag `qpos` by one substep.
    """

    xp: Any
    """The array namespace: NumPy on `native`, `jax.numpy` on `jax`."""
    size: int
    random: Random
    model: Any
    """The nominal `MjModel`, for names and constants."""
    dt: float
    """The seconds that one step of the task takes."""

    def __init__(
        self,
        xp: Any,
        size: int,
        random: Random,
        model: Any,
        dt: float,
        drawn: Mapping[str, Array],
        read: Callable[[str], Array],
    ) -> None:
        self.xp, self.size, self.random, self.model, self.dt = xp, size, random, model, dt
        self._drawn, self._read = drawn, read

    def parameter(self, name: str) -> Array:
        """A model field in this episode, `[size, ...]`: as drawn if it is randomized."""
        if name in self._drawn:
            return self._drawn[name]
        nominal = self.xp.asarray(model_field(self.model, name))
        return self.xp.broadcast_to(nominal, (self.size, *nominal.shape))

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._read(name)


def model_field(model: Any, name: str) -> Array:
    """A field of an `MjModel`, such as `body_mass` or `opt.gravity`."""
    return operator.attrgetter(name)(model)


@dataclass
class Start:
    """The first state of an episode."""

    qpos: Array
    qvel: Array | None = None
    memory: Memory = field(default_factory=dict)


@dataclass
class Control:
    """What acts on the model during a step."""

    ctrl: Array
    """`[size, nu]`"""
    push: Array | None = None
    """`[size, nbody, 6]`: a force and a torque on each body, in the world frame."""


@dataclass
class Outcome:
    """How a step went."""

    reward: Array
    terminated: Array | None = None
    info: dict[str, Array] = field(default_factory=dict)
    memory: Memory | None = None
    """The new memory, if the step changed it."""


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

    @abstractmethod
    def reset(self, sim: Sim) -> Start:
        """Draw the start of an episode. `sim.qpos` and `sim.qvel` hold the model's defaults."""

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
