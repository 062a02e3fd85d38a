"""`TrainingState`: what `Agent` keeps between iterations, beside the algorithm's attributes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from surefoot.agents.attributes import Inventory
from surefoot.agents.config import SettingsWatch
from surefoot.agents.metrics import Statistics
from surefoot.compiling.compiler import Compiler
from surefoot.core import machine
from surefoot.core.errors import ConfigError, DeviceError, warn
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.description import Description
from surefoot.envs.env import Env
from surefoot.envs.make import make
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
    known_attributes: set[str] = field(default_factory=set)
    """The names of the agent's attributes, as the algorithm last left them."""
    inventory: Inventory = field(default_factory=lambda: Inventory({}))
    has_learnt: bool = False
    has_joined_ranks: bool = False
    iteration_start: int = 0
    """The steps that had been taken when the latest iteration began."""
    started_from: str | None = None
    """The path of its warm start."""
    run: str | None = None
    """The settings of the run folder that it trains in, by which the folder knows its files."""
    env: Env | None = None
    """A loaded agent may have none yet. Then the checkpoint's description and state stand in."""
    saved_env: Description = field(init=False)
    saved_env_state: dict[str, Tree] | None = None
    memory_refusals: list[str] = field(default_factory=list)
    """Why a policy that was loaded alone cannot train on this machine."""
    resume_warning: str | None = None
    """A warning about a checkpoint that matters only if the agent trains on."""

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

    def describe_env(self) -> Description:
        return self.saved_env if self.env is None else description.describe(self.env, self.device)

    def attach(self, env: Env) -> None:
        """Train in `env` from now on, from the saved state if that is of the same env."""
        if self.saved_env_state is not None:
            saved, given = self.saved_env, description.describe(env, self.device)
            if description.identity(given) == description.identity(saved):
                env.load_state_dict(self.saved_env_state)
            else:
                warn(
                    f"{env} is not built as the checkpoint's env was ({saved['name']}: "
                    f"{saved['num_envs']} slots on {saved['engine']}), so training goes on from "
                    "new episodes."
                )
        self.env, self.saved_env_state = env, None

    def rebuild_env(self) -> Env:
        """A new env like the checkpoint's."""
        if not description.can_rebuild(self.saved_env):
            raise ConfigError(
                f"This agent's env ({self.saved_env['name']}) was not made from a plain name, so "
                "it cannot be rebuilt. To train on, use surefoot.load(path, env=...)."
            )
        device = self.device if self.saved_env["on_agent_device"] else "cpu"
        return make(**self.saved_env["arguments"], device=device)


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
