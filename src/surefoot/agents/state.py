"""`TrainingState`: what `Agent` keeps between iterations, beside the algorithm's attributes."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from surefoot.agents import attributes, resources
from surefoot.agents.attributes import Inventory
from surefoot.agents.config import AgentConfig
from surefoot.agents.metrics import AXES, Metrics, Number, Statistics
from surefoot.agents.unused_settings import SettingsWatch
from surefoot.checkpoints.file import Checkpoint, RankState
from surefoot.compiling.compiler import Compiler
from surefoot.core import machine, seeding, tree
from surefoot.core.errors import ConfigError, DeviceError, warn, warn_once
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.description import Description
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.nn import Adam, across_ranks, symmetry
from surefoot.nn.streams import Stream


class TrainingState:
    """One agent's random stream, compiler, statistics and env, which it saves and restores.

    Some methods are handed the agent, only to get or set its attributes. To hold it here would
    make a cycle, and keep a dropped agent's replay buffer until the next garbage collection.
    """

    def __init__(
        self,
        device: torch.device,
        num_envs: int,
        seed: int,
        *,
        seed_given: bool,
        settings: SettingsWatch,
        network_names: Iterable[str],
        reserved: Iterable[str],
    ) -> None:
        self.seed_given, self.settings = seed_given, settings
        self.network_names = sorted(network_names)
        self.stream = Stream(seeding.derive(seed, "learning", machine.rank()), device)
        self.compiler = Compiler(device)
        self.statistics = Statistics(num_envs)
        self.training_env = TrainingEnv(device)
        self.inventory = Inventory({})
        self.has_learnt = self.has_joined_ranks = False
        self.iteration_start = 0
        """The steps that had been taken when the latest iteration began."""
        self.known_attributes: set[str] = set()
        """The names of the agent's attributes, as the algorithm last left them."""
        self.memory_refusals: list[str] = []
        """Why a policy that was loaded alone cannot train on this machine."""
        self.started_from: str | None = None
        """The path of its warm start."""
        self.run: str | None = None
        """The settings of the run folder that it trains in, by which the folder knows its files."""
        self._device, self._num_envs, self._reserved = device, num_envs, set(reserved)
        self._started_at = 0.0
        self._resume_warning: str | None = None
        """A warning about a checkpoint that matters only if the agent trains on."""

    def attributes(self, agent: object) -> dict[str, Tree]:
        """The attributes that the algorithm has set, from `build` onward."""
        return {name: value for name, value in vars(agent).items() if name not in self._reserved}

    def take_inventory(self, agent: object) -> None:
        """List the agent's modules and tensors again, if they are no longer the same."""
        parts = self.attributes(agent)
        if self.inventory.is_current(parts):
            return
        inventory = Inventory(parts)
        for tensor in inventory.tensors:
            if tensor.device != self._device:
                raise DeviceError(
                    f"This agent trains on {self._device}, but part of it is on {tensor.device}. "
                    "Move that back, or save the agent and load it with device=..."
                )
        self.inventory = inventory
        inventory.set_training(False)

    def take_mirror(self, env: Env) -> None:
        """Give the task's mirror to each `Symmetry` that the algorithm has built."""
        mirror = env._spec.mirror
        for module in self.inventory.modules:
            if not isinstance(module, symmetry.Symmetry):
                continue
            if isinstance(mirror, str):
                warn_once(self, f"{env.name} trains without symmetry: {mirror}.")
            else:
                symmetry.set_mirror(module, mirror)

    @contextlib.contextmanager
    def iteration(self, agent: object, config: AgentConfig, steps: int) -> Iterator[None]:
        """For `iterate` to run in: the agent's random stream, its threads and training mode."""
        if self._resume_warning:
            warn_once(self, self._resume_warning)
        if added := vars(agent).keys() - self.known_attributes:
            self.settings.warn_of_misplaced(added)
        self.iteration_start, self._started_at = steps, time.perf_counter()
        self.take_inventory(agent)
        self.compiler.prepare(config, steps)
        inventory = self.inventory
        writes = None if self.has_learnt else inventory.parameter_writes()
        work = inventory.multiplications * getattr(config, "batch_size", self._num_envs)
        watching = self.settings.watching(config)
        inventory.set_training(True)
        try:
            with self.stream, torch.enable_grad(), resources.threads_for(work), watching:
                yield
        finally:
            inventory.set_training(False)
            self.known_attributes = set(vars(agent))
        self.has_learnt = self.has_learnt or writes != inventory.parameter_writes()

    def end_iteration(
        self, algorithm: str, diagnostics: Mapping[str, Number], steps: int, env: Env
    ) -> Metrics:
        """The iteration's metrics: what `iterate` returned, and what Surefoot counts."""
        self.has_learnt |= bool(diagnostics)
        skips = sum(x.skipped for x in self.inventory.modules if isinstance(x, Adam))
        logged = self.statistics.add_diagnostics({**diagnostics, "skipped_updates": skips})
        if skipped := logged["skipped_updates"]:
            warn_once(
                self,
                "An update was left out because its gradient was not finite (see the metric "
                "skipped_updates). If that goes on, lower the learning rate or reward_scale.",
            )
        self.statistics.seconds += time.perf_counter() - self._started_at
        counters = {"skipped_updates": skipped, **env.check()}
        counters["compile_seconds"] = self.compiler.seconds
        for name in sorted(diagnostics.keys() & {*AXES, *counters}):
            warn_once(
                self,
                f"{algorithm}.iterate returns {name!r}, which Surefoot counts itself, so that "
                "value is lost. Give it another name.",
            )
        return self.statistics.end_iteration(steps, counters)

    def capture(self, agent: object) -> RankState:
        """All that this process needs in order to train on."""
        own: RankState = {
            "attributes": attributes.capture(self.attributes(agent)),
            "env": self.training_env.state_dict(),
            "random": self.stream.states,
            "compiler": self.compiler.state_dict(),
            "settings_read": sorted(self.settings.read),
            "statistics": self.statistics.state_dict(),
        }
        if across_ranks.processes() > 1:  # a pickle takes a view's whole storage, on its device
            own = tree.map(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, own)
        return own

    def load(self, agent: object, content: Checkpoint, resized: bool) -> None:
        """Take on this process's share of a checkpoint. If `resized`, `num_envs` has changed."""
        purpose = f"learning from step {content['steps']}"
        self.stream = Stream(seeding.derive(content["seed"], purpose, machine.rank()), self._device)
        if content["training"] is None:
            self._resume_warning = "This checkpoint held the policy alone. All else starts afresh."
            self.training_env.restore(content["env"], None)
            return
        saved = self._own_share(content["training"])
        self._load_attributes(agent, saved["attributes"], resized)
        for kind in self.stream.states.keys() & saved["random"].keys():
            self.stream.states[kind] = saved["random"][kind]
        self.compiler.load_state_dict(saved["compiler"])
        self.settings.count_as_read(saved["settings_read"])
        self.statistics.load_state_dict(saved["statistics"])
        self.training_env.restore(content["env"], saved["env"])

    def _own_share(self, saved: list[RankState]) -> RankState:
        own = saved[machine.rank() % len(saved)].copy()
        if len(saved) != machine.world_size():
            self._resume_warning = (
                f"This agent was trained by {len(saved)} processes, and goes on with "
                f"{machine.world_size()}, so it will differ from an unbroken run."
            )
        if machine.rank() >= len(saved):  # a new rank must not repeat another's steps
            own["env"], own["random"] = None, {}
        return own

    def _load_attributes(self, agent: object, saved: Mapping[str, Tree], resized: bool) -> None:
        for name, value in saved.items():
            if name in self._reserved or name.startswith("__"):
                raise ValueError(f"it sets the reserved attribute {name!r}")
            current = getattr(agent, name, None)
            setattr(agent, name, attributes.restore(current, value, self._device, resized=resized))
        self.known_attributes = set(vars(agent))
        self.take_inventory(agent)


class TrainingEnv:
    """The env that an agent trains in.

    A loaded agent may have none yet. Then this holds the checkpoint's description of one, and the
    state that waits for it.
    """

    _saved: Description

    def __init__(self, agent_device: torch.device) -> None:
        self.env: Env | None = None
        self._device = agent_device
        self._waiting: dict[str, Tree] | None = None

    def describe(self) -> Description:
        return self._saved if self.env is None else description.describe(self.env, self._device)

    def state_dict(self) -> dict[str, Tree] | None:
        return self._waiting if self.env is None else self.env.state_dict()

    def restore(self, saved: Description, state: dict[str, Tree] | None) -> None:
        """Go on from a checkpoint's env: at once if there is an env, else when one is attached."""
        self._saved, self._waiting = saved, state
        if self.env is not None:
            self.attach(self.env)

    def attach(self, env: Env) -> None:
        """Train in `env` from now on, from the waiting state if that is of the same env."""
        if self._waiting is not None:
            saved, given = self._saved, description.describe(env, self._device)
            if description.identity(given) == description.identity(saved):
                env.load_state_dict(self._waiting)
            else:
                warn(
                    f"{env} is not built as the checkpoint's env was ({saved['name']}: "
                    f"{saved['num_envs']} slots on {saved['engine']}), so training goes on from "
                    "new episodes."
                )
        self.env, self._waiting = env, None

    def rebuild(self) -> Env:
        """A new env like the checkpoint's."""
        if not description.can_rebuild(self._saved):
            raise ConfigError(
                f"This agent's env ({self._saved['name']}) was not made from a plain name, so it "
                "cannot be rebuilt. To train on, use surefoot.load(path, env=...)."
            )
        device = self._device if self._saved["on_agent_device"] else "cpu"
        return make(**self._saved["arguments"], device=device)
