"""`TrainingState`: what `Agent` keeps between iterations, beside the algorithm's attributes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from surefoot.agents.attributes import Inventory
from surefoot.agents.config import AgentConfig, SettingsWatch
from surefoot.agents.metrics import Statistics
from surefoot.compiling.compiler import Compiler
from surefoot.core import machine
from surefoot.core.errors import CheckpointError, ConfigError, DeviceError, warn
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.description import Description
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.envs.world import World, of_values
from surefoot.nn.streams import Stream

_WORTH_THREADS = 2**23
"""The multiplications in a forward pass, from which several threads are quicker than one."""


@dataclass(eq=False, repr=False)
class TrainingState:
    """One agent's random stream, compiler, statistics and env.

    It is handed the agent where it needs its attributes. To hold it would make a cycle, and keep a
    dropped agent's replay buffer until the next garbage collection.
    """

    device: torch.device
    stream: Stream
    compiler: Compiler
    statistics: Statistics
    settings: SettingsWatch
    seed_given: bool
    network_names: list[str]
    reserved: set[str]
    """The names of the attributes that `Agent` itself sets."""
    inventory: Inventory = field(default_factory=lambda: Inventory({}))
    has_learnt: bool = False
    has_joined_ranks: bool = False
    iteration_start: int = 0
    """The steps that had been taken when the latest iteration began."""
    goal: int = 0
    """The steps at which the present call of `learn` ends."""
    stalls: dict[nn.Module, tuple[int, int]] = field(default_factory=dict)
    """For each optimiser: its steps, and its skipped updates, when it last stalled."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The run's settings, if `build` made the agent."""
    recipe: dict[str, Any] | None = None
    """The recipe beneath them."""
    transform: Callable[[Env], Env] | None = None
    """What `build` was given to wrap its envs in."""
    started_from: str | None = None
    """The path of its warm start."""
    run: str | None = None
    """The settings of the run folder that it trains in, by which the folder knows its files."""
    env: Env | None = None
    """A loaded agent may have none yet. Then the checkpoint's description and state stand in."""
    saved_env: Description = field(init=False)
    saved_env_state: dict[str, Tree] | None = None
    world: World = field(default_factory=dict)
    """That of `env`, with what `set_attr` had made of it when training began."""
    memory_refusals: list[str] = field(default_factory=list)
    """Why a policy that was loaded alone cannot train on this machine."""
    is_policy_alone: bool = False
    """It was loaded from a checkpoint that holds nothing to train on with."""
    lost_attributes: list[str] = field(default_factory=list)
    """The algorithm's iterators, whose places its checkpoint could not hold."""

    def attributes(self, agent: object) -> dict[str, Tree]:
        """The attributes that the algorithm has set, from `build` onward."""
        return {name: value for name, value in vars(agent).items() if name not in self.reserved}

    def take_inventory(self, agent: object) -> Inventory:
        """List the agent's modules and tensors again, if they are no longer the same."""
        parts = self.attributes(agent)
        if not self.inventory.is_current(parts):
            inventory = Inventory(parts)
            if elsewhere := [x.device for x in inventory.tensors if x.device != self.device]:
                raise DeviceError(
                    f"This agent trains on {self.device}, but part of it is on {elsewhere[0]}. "
                    "Move that back, or save the agent and load it with device=..."
                )
            self.inventory = inventory
            inventory.set_training(False)
        return self.inventory

    def begin_iteration(self) -> None:
        if self.is_policy_alone:
            raise CheckpointError(
                "This agent was loaded from a policy alone, without the critics and optimisers "
                "that it would need to train on. Load the run's checkpoint.safetensors, or begin "
                "a new agent from this file with agent.warm_start(path)."
            )
        if self.lost_attributes:
            raise CheckpointError(
                f"This agent cannot go on as it was, since a checkpoint cannot hold the iterator "
                f"{self.lost_attributes[0]}. Count in a number instead, and begin a new run from "
                "this one with --init or agent.warm_start(path)."
            )
        if self.env is not None and description.SET not in self.world:
            self.world |= description.as_set(self.env)

    def describe_env(self, learns_from: Mapping[str, object] | None = None) -> Description:
        """The world of the training, with what else the agent `learns_from`."""
        if self.env is None:
            return self.saved_env
        known = description.as_set(self.env) if description.SET not in self.world else {}
        known |= self.world | of_values(learns_from or {})
        return description.describe(self.env, self.device, known)

    def attach(self, env: Env) -> None:
        """Train in `env` from now on, from the saved state if that is of the same world."""
        if env is not self.env:
            self.world = description.as_built(env)
        if self.saved_env_state is not None:
            saved = self.saved_env
            given = description.describe(env, self.device, self.world | description.as_set(env))
            then, now = description.identity(saved), description.identity(given)
            found = [f"its {key}" for key in now if now[key] != then.get(key)]
            # The record is of rank 0's env, from which another rank's may rightly differ.
            found += [] if machine.rank() else description.departures(saved, given["world"])
            if found:
                warn(
                    f"{env} differs from the checkpoint's env in {', '.join(found[:5])}, so "
                    "training goes on there, from new episodes."
                )
            else:
                env.load_state_dict(self.saved_env_state)
                self.world |= {k: x for k, x in saved["world"].items() if description.SET in k}
        self.env, self.saved_env_state, env._root._trains = env, None, True

    def rebuild_env(self) -> Env:
        """A new env of the checkpoint's world."""
        saved = self.saved_env
        if not description.can_rebuild(saved):
            raise ConfigError(
                f"This agent's env ({saved['name']}) was not made from a plain name, so it cannot "
                "be rebuilt. To train on, use surefoot.load(path, env=...)."
            )
        env = make(**saved["arguments"], device=self.device if saved["on_agent_device"] else "cpu")
        description.enter(env, saved, "To train in another, use surefoot.load(path, env=...).")
        return env


class Learner(Protocol):
    """What the functions that serve an `Agent` need of it."""

    Config: ClassVar[type[AgentConfig]]
    steps: int
    num_envs: int
    _training_state: TrainingState

    @property
    def config(self) -> AgentConfig: ...

    @property
    def env(self) -> Env: ...

    def iterate(self) -> Mapping[str, torch.Tensor | float]: ...


@contextlib.contextmanager
def threads_for(multiplications: int) -> Iterator[None]:
    """Hold PyTorch to one thread, unless a forward pass of this size is worth more.

    Waking a thread costs more than a small network's products take, and PyTorch's threads then
    spin for milliseconds on the very cores that the simulator's threads need.
    """
    usual = torch.get_num_threads()
    # PyTorch counts the host's cores, of which a container may have only a few.
    wanted = min(usual, machine.cores()) if usual > 1 and multiplications >= _WORTH_THREADS else 1
    if wanted == usual:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
