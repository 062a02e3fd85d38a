"""`TrainingState`: all that an agent needs in order to go on, which saves and restores itself."""

import dataclasses
import functools
from collections.abc import Iterable
from importlib import metadata
from typing import TYPE_CHECKING

from torch import Tensor, nn

from surefoot import __version__
from surefoot.agents import attributes, distributed, registry, unread
from surefoot.agents.attributes import Inventory
from surefoot.agents.statistics import Statistics
from surefoot.agents.training_env import TrainingEnv
from surefoot.checkpoints.content import Checkpoint, RankState
from surefoot.compiling.compiler import Compiler
from surefoot.core import ranks, seeding, spaces, tree
from surefoot.core.errors import DeviceError, warn
from surefoot.core.tree import Tree
from surefoot.envs.env import Env
from surefoot.nn import Encoder, across_ranks, symmetry
from surefoot.nn.streams import Stream

if TYPE_CHECKING:
    from surefoot.agents.agent import AnyAgent


class TrainingState:
    """The state of one agent: its algorithm's attributes, its env, and what `Agent` keeps for it.

    Methods are handed the agent, of which they use only what is public. To hold it here would
    make a cycle, and keep a dropped agent's replay buffer until the next garbage collection.
    """

    def __init__(self, agent: "AnyAgent", network_names: Iterable[str], seed_given: bool) -> None:
        """Called before `build`: whatever the agent gains from then on is the algorithm's."""
        self.network_names, self.seed_given = sorted(network_names), seed_given
        self.stream = Stream(seeding.derive(agent.seed, "learning", ranks.rank()), agent.device)
        self.compiler = Compiler(agent.device)
        self.statistics = Statistics(agent.num_envs)
        self.settings = unread.UnreadSettings(type(agent), agent.config)
        self.training_env = TrainingEnv(agent.device)
        self.inventory = Inventory({})
        self.notice: str | None = None
        """A warning that matters only if the agent trains on."""
        self.has_learnt = False
        self.iteration_start = 0
        """The steps that had been taken when the latest iteration began."""
        self.started_from: str | None = None
        """The path of its warm start."""
        self.too_large: str | None = None
        """Why the agent cannot train here, if only its policy could be built."""
        self.run: str | None = None
        """The settings of the run folder that it trains in, by which the folder knows its files."""
        self.own_names: set[str] = set()
        """The agent's attributes as the algorithm last left them."""
        self._reserved = set(vars(agent))
        self._warned: set[str] = set()
        self._joined = False

    def attributes(self, agent: "AnyAgent") -> dict[str, Tree]:
        """What the algorithm has set."""
        return {k: v for k, v in vars(agent).items() if k not in self._reserved and v is not self}

    def take_inventory(self, agent: "AnyAgent") -> None:
        """List the agent's modules and tensors again, if they are no longer the same."""
        parts = self.attributes(agent)
        if self.inventory.holds(parts):
            return
        inventory = Inventory(parts)
        for tensor in inventory.tensors:
            if tensor.device != agent.device:
                raise DeviceError(
                    f"This agent trains on {agent.device}, but part of it is on {tensor.device}. "
                    "Move that back, or save the agent and load it with device=..."
                )
        self.inventory = inventory
        inventory.set_training(False)

    def take_mirror(self, env: Env) -> None:
        """Fill in each `Symmetry` that the algorithm has built."""
        for module in self.inventory.modules:
            if not isinstance(module, symmetry.Symmetry):
                continue
            if isinstance(env._mirror, str):
                self.warn_once(f"{env.name} trains without symmetry: {env._mirror}.")
            else:
                symmetry.adopt(module, env._mirror)

    def join(self, agent: "AnyAgent") -> None:
        """Under `torchrun`, start from rank 0's weights. Not before they are needed, so that a
        rank can load an agent and predict by itself."""
        if not self._joined:
            distributed.join(agent.device)
            distributed.share(x for x in self.inventory.tensors if isinstance(x, nn.Parameter))
            if not agent.steps:  # a user's network may hold random constants too
                encoders = [m for m in self.inventory.modules if isinstance(m, Encoder)]
                distributed.share(x for encoder in encoders for x in encoder.buffers())
            agent.seed, self._joined = distributed.from_first(agent.seed), True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def warn_of_settings(self, final: bool) -> None:
        for message in self.settings.warnings(final):
            self.warn_once(message)

    def policy_checkpoint(self, agent: "AnyAgent") -> Checkpoint:
        """What prediction needs. The tensors are the agent's own, not copies."""
        cls = type(agent)
        for message in self.settings.misleading(agent.config):
            self.warn_once(message)
        return {
            "agent": cls.__name__,
            "owner": registry.owner_of(cls),
            "module": cls.__module__,
            "config": dataclasses.asdict(agent.config),
            "observation_space": spaces.to_json(agent.observation_space),
            "action_space": spaces.to_json(agent.action_space),
            "env": self.training_env.describe(),
            "networks": self.network_names,
            "seed": agent.seed,
            "steps": agent.steps,
            "compiled": self.compiler.active,
            "versions": _versions(),
            "policy": dict(agent.policy.state_dict()),
            "training": None,
            "run": self.run,
        }

    def checkpoint(self, agent: "AnyAgent") -> Checkpoint:
        """Everything. Under `torchrun` every rank must ask, and only rank 0's is whole."""
        if self.too_large:
            return self.policy_checkpoint(agent)
        self.join(agent)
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
        content = self.policy_checkpoint(agent)
        content["training"] = distributed.to_first(own)
        return content

    def restore(self, agent: "AnyAgent", content: Checkpoint) -> None:
        """Take on a checkpoint's state."""
        cls, device = type(agent), agent.device
        if content["owner"] != registry.owner_of(cls):
            whose = "Surefoot's" if content["owner"] == "surefoot" else "a user's own"
            raise ValueError(f"it holds {whose} {content['agent']}, not {cls.__module__}'s")
        resized = content["env"]["num_envs"] != agent.num_envs
        agent.seed, agent.steps = content["seed"], content["steps"]
        purpose = f"learning from step {agent.steps}"
        self.stream = Stream(seeding.derive(agent.seed, purpose, ranks.rank()), device)
        attributes.restore(agent.policy, content["policy"], device, resized=resized)
        if content["training"] is None:
            self.notice = "This checkpoint held the policy alone. All else starts afresh."
            self.training_env.restore(content["env"], None)
            return
        saved = self._own_share(content["training"])
        for name, value in saved["attributes"].items():
            current = getattr(agent, name, None)
            if name in self._reserved or name.startswith("__") or current is self:
                raise ValueError(f"it sets the reserved attribute {name!r}")
            setattr(agent, name, attributes.restore(current, value, device, resized=resized))
        self.own_names = set(vars(agent))
        for kind in self.stream.states.keys() & saved["random"].keys():
            self.stream.states[kind] = saved["random"][kind]
        self.compiler.load_state_dict(saved["compiler"])
        self.settings.excuse(saved["settings_read"])
        self.statistics.load_state_dict(saved["statistics"])
        self.take_inventory(agent)
        self.training_env.restore(content["env"], saved["env"])

    def _own_share(self, saved: list[RankState]) -> RankState:
        own = saved[ranks.rank() % len(saved)].copy()
        if len(saved) != ranks.world_size():
            self.notice = (
                f"This agent was trained by {len(saved)} processes, and goes on with "
                f"{ranks.world_size()}, so it will differ from an unbroken run."
            )
        if ranks.rank() >= len(saved):  # a new rank must not repeat another's steps
            own["env"], own["random"] = None, {}
        return own


@functools.cache
def _versions() -> dict[str, str]:
    """An exact resume holds only on these."""
    packages = ("torch", "numpy", "gymnasium", "mujoco")
    return {"surefoot": __version__} | {name: metadata.version(name) for name in packages}
