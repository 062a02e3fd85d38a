"""`Agent`: what every algorithm shares. An algorithm adds `build` and `iterate`."""

import contextlib
import dataclasses
import functools
import numbers
import os
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from typing_extensions import TypeVar

from surefoot.agents import acting, attributes, distributed, recipe, registry
from surefoot.agents import networks as users_networks
from surefoot.agents.acting import Session
from surefoot.agents.config import AgentConfig, SettingsWatch
from surefoot.agents.iteration import run_iteration, share_left, stagger
from surefoot.agents.metrics import Metrics, Number, Statistics
from surefoot.agents.reconfigure import change_config, check_settings
from surefoot.agents.state import TrainingState, threads_for
from surefoot.agents.warm_start import warm_start
from surefoot.bridge import host
from surefoot.checkpoints import file
from surefoot.checkpoints.file import Checkpoint, RankState
from surefoot.compiling.compiler import Compiler
from surefoot.core import machine, references, seeding, settings, spaces, tree
from surefoot.core.errors import ConfigError, TooLargeError
from surefoot.core.files import PathLike
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.envs.env import Env, PolicyFn
from surefoot.envs.given import is_built_env
from surefoot.envs.make import make
from surefoot.envs.restarts import OnDevice, reset_of
from surefoot.nn import Policy, across_ranks, modes
from surefoot.nn.actions import check_reachable
from surefoot.nn.encoder import check_encoders, without_privileged
from surefoot.nn.streams import Stream
from surefoot.nn.symmetry import Symmetry, set_mirror

Function = TypeVar("Function", bound=Callable[..., Tree])
ConfigT = TypeVar("ConfigT", bound=AgentConfig, default=AgentConfig, covariant=True)
PolicyT = TypeVar("PolicyT", bound=nn.Module, default=Policy, covariant=True)


class Agent(ABC, Generic[ConfigT, PolicyT]):
    """Learns in an env, predicts, and saves.

    An algorithm subclasses `Agent[ItsConfig]`, which also sets `Config`. A second argument gives
    the type of `policy`, if that is no `surefoot.nn.Policy`.

    Args:
        env: Where to learn. A Gymnasium or PettingZoo env gets one slot, or with no `config`, as
            many copies as the recipe has slots.
        config: The algorithm's settings. By default the recipe of the env's task.
        networks: Your own modules, under the names `"actor"` and `"critic"`. Each takes a batch of
            normalised observations and returns `[B, features]`, and `net_arch` follows it.
        device: Where the networks live. By default the env's.
        seed: Seeds the weights, the exploration and the sampling.
    """

    Config: ClassVar[type[AgentConfig]] = AgentConfig
    network_names: ClassVar[tuple[str, ...]] = ("actor", "critic")
    dropout_in_policy: ClassVar[bool] = False
    """Whether Dropout and its like are on in the policy as it learns. That is wrong for an
    algorithm that learns from the probabilities or the gradients of the actions that it took."""

    config: ConfigT
    """Assign a new one to change settings. A change that cannot take effect is refused."""
    policy: PolicyT
    """A plain `nn.Module` from the env's observations to actions in the env's units."""
    steps: int
    """The env steps taken so far, summed over slots and processes."""
    seed: int
    device: torch.device
    num_envs: int
    observation_space: Space
    action_space: Space

    _training_state: TrainingState
    # These two are saved like an algorithm's attributes, and exist only where they are needed.
    _observation_sample: users_networks.ObservationSample
    _further_fall: list[int]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in () if "Config" in vars(cls) else vars(cls).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, AgentConfig):
                    cls.Config = argument
        registry.register(cls)

    def __init__(
        self,
        env: Env | gym.Env,
        config: ConfigT | None = None,
        *,
        networks: Mapping[str, nn.Module] | None = None,
        device: host.Device | None = None,
        seed: int | None = None,
    ) -> None:
        name = type(self).__name__
        references.require_main()
        if is_built_env(env):
            plan = recipe.for_source(type(self), env, None if config is None else 1)
            size, masked = plan.get("num_envs", 1), plan.get("action_mask", False)
            env = make(env, size, action_mask=masked, seed=seed)
        if not isinstance(env, Env):
            raise ConfigError(
                f"{name} takes an env from surefoot.make(...) or a gymnasium.Env, not {env!r}. "
                "surefoot.build takes names, classes and functions too."
            )
        config = cast(ConfigT, recipe.config_for(type(self), env)) if config is None else config
        if not isinstance(config, self.Config):
            raise ConfigError(
                f"{name} takes a {self.Config.__name__}, not {type(config).__name__}."
            )
        if not spaces.space_nbytes(env.action_space):
            raise ConfigError(
                f"{env.name} takes actions of size 0, so there is nothing to learn. Give its model "
                "actuators: a URDF has none, so add them in MJCF or through an MjSpec."
            )
        keys = without_privileged(env.observation_space) if config.actor_keys is None else None
        self.config = dataclasses.replace(config, actor_keys=keys) if keys else config
        self.accept(env)
        device = host.resolve_device(device or env.device)
        set_up(self, env.observation_space, env.action_space, env.num_envs, networks, device, seed)
        # Only a new agent is checked: a stored one loads as it was saved.
        state = self._training_state
        modules = state.take_inventory(self).modules
        if keys and "actor_keys" not in state.settings.in_build:
            raise ConfigError(
                f"{name}.build does not read actor_keys, so its actor would see more than {keys}. "
                "Pass config.actor_keys to its Encoder, or name all entries there."
            )
        attributes.check_kept(networks or {}, modules)
        with modes.plain_torch():
            if not isinstance(mirror := env._spec.mirror, str):
                for module in [x for x in modules if isinstance(x, Symmetry)]:
                    set_mirror(module, mirror)
            check_encoders(modules, (networks or {}).values(), env.num_envs)
        check_reachable(env.action_space)
        state.attach(env)

    if not typing.TYPE_CHECKING:  # which would take it to allow any name

        def __setattr__(self, name: str, value: object) -> None:
            if name == "config" and "_training_state" in self.__dict__:
                value = change_config(self, value)
            elif "_training_state" in self.__dict__ and not hasattr(self, name):
                self._training_state.settings.check_attribute(self.config, name)
            super().__setattr__(name, value)

    # What an algorithm defines.

    @abstractmethod
    def build(self, networks: Mapping[str, nn.Module]) -> None:
        """Set `self.policy` and all other state, from the spaces, `num_envs` and the config.

        Attributes that are modules, tensors or plain values, or that have a `state_dict`, are
        saved and restored, and modules and tensors are moved to the device. There may be no env.
        """

    @abstractmethod
    def iterate(self) -> Mapping[str, Tensor | float]:
        """Collect some steps, learn from them, and return diagnostics."""

    def accept(self, env: Env) -> None:
        """Raise a `ConfigError` if the algorithm cannot learn in this env."""

    def learns_from(self) -> Mapping[str, object]:
        """What decides what it learns beside its env, such as a teacher, by name.

        The values are texts, numbers and tensors. A run is not resumed once one has changed.
        """
        return {}

    # What an algorithm uses.

    def compiled(self, fn: Function) -> Function:
        """`fn` as one graph, when `config.compile` says so, and as a CUDA graph on a GPU.

        It takes and returns trees of tensors, and may take gradients, draw random numbers and
        change tensors in place. It must not read a tensor's value in Python. Python values that it
        reads are built in, and it is compiled again when one changes.
        """
        return cast(Function, self._training_state.compiler.wrap(fn, self))

    def collect(self, steps: int, policy: PolicyFn | None = None, *, grad: bool = False) -> Rollout:
        """A rollout on the agent's device, with its steps and episodes counted."""
        state, env = self._training_state, self.env
        if policy is not None and env.device != self.device:
            policy = OnDevice(policy, reset_of(policy), self.device)
        stagger(self, steps)
        mode = contextlib.nullcontext() if grad else self.inference()
        with mode, threads_for(state.inventory.multiplications * env.num_envs // 2):
            rollout = env.rollout(steps, policy)
        self.steps += steps * env.num_envs * across_ranks.processes()
        state.statistics.count(rollout)
        rollout = rollout if env.device == self.device else host.move(rollout, self.device)
        if state.inventory.with_statistics:
            self._observation_sample.add(rollout)
        return rollout

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, and the algorithm's modules in evaluation mode. Elsewhere in `iterate`
        they train."""
        inventory = self._training_state.inventory
        training = inventory.training
        inventory.set_training(False)
        try:
            with torch.no_grad():
                yield
        finally:
            inventory.set_training(training)

    def log(self, name: str, value: Number) -> None:
        """Put a value in the next row of metrics, which averages all that came since the last.

        A tensor stands for its mean, and is not read from its device until the iteration ends.
        """
        self._training_state.statistics.log(name, value)

    def scheduled(self, start: float, schedule: str) -> float:
        """A value at `self.steps`. It is `start`, unless `schedule` is `"linear"`: then it falls
        from there, and reaches 0 at the config's `schedule_steps`.

        Steps beyond that still learn. The value rises to at least half of `start`, and falls to 0
        again at the end of those steps.
        """
        return start * share_left(self) if schedule == "linear" else start

    def scheduled_rate(self) -> float:
        """The learning rate that the config's schedule gives at `self.steps`."""
        return self.scheduled(self.config.learning_rate, self.config.lr_schedule)

    def require_memory(self, nbytes: float, what: str, cure: str) -> None:
        """Raise a `TooLargeError` that names `what` and its `cure`, unless the device has room."""
        machine.require_memory(nbytes, what, cure, host.capacity(self.device), to_train=True)

    # What users call.

    @property
    def env(self) -> Env:
        """The training env. A loaded agent rebuilds it when it is first needed."""
        state = self._training_state
        if (env := state.env) is None:
            env = state.rebuild_env()
            self.accept(env)
            state.attach(env)
        return env

    def learn(self, steps: int, callback: Callable[[Metrics], object] | None = None) -> Self:
        """Take `steps` more env steps, rounded up to whole iterations.

        After each iteration `callback` gets its metrics, and may return `False` to stop.
        """
        state, start = self._training_state, self.steps
        target = start + settings.whole_number("steps", steps, 0)
        if state.memory_refusals:
            raise TooLargeError(
                f"This agent can predict here, but not train. {state.memory_refusals[0]}"
            )
        if not start:
            check_settings(self)
        join_ranks(self)
        state.goal = target
        with distributed.learning():
            while self.steps < target:
                metrics = run_iteration(self)
                if callback is not None and distributed.anywhere(says_stop(callback(metrics)))[0]:
                    break
        if self.steps > start and state.has_learnt:
            state.settings.warn_of_unread(self.config)
        return self

    def warm_start(self, path: PathLike) -> Self:
        """Begin from the networks and normalisers of a checkpoint or a run folder.

        The settings, the steps, the optimisers and any replay buffer stay this agent's own. One
        line says what was taken, and what did not fit.
        """
        if self.steps:
            raise ConfigError(
                f"warm_start begins a new run, and this agent has taken {self.steps:,} steps. Call "
                "it on a new agent."
            )
        state = self._training_state
        with modes.plain_torch():
            warm_start(path, self.policy, state.attributes(self), self.config, self.action_space)
        state.started_from = os.path.normpath(path)
        return self

    def predict(self, obs: Tree, deterministic: bool = True) -> Any:
        """Actions in the env's units, answered in kind: tensors or NumPy, batched or not.

        An agent that has a memory acts through `session` instead.
        """
        act = self.policy if deterministic else functools.partial(self.policy, deterministic=False)
        return acting.predict(self, act, obs, deterministic)

    def session(self, num_envs: int = 1, deterministic: bool = True) -> Session:
        """A policy for `num_envs` slots that keeps what the agent remembers of each.

        Call it as you would `predict`, and its `reset(mask)` as episodes begin. `env.rollout`
        and `evaluate` do that themselves.
        """
        return Session(self, num_envs, deterministic)

    def save(self, path: PathLike, training_state: bool = True) -> None:
        """Write one safetensors file, atomically. Without `training_state`, the policy alone.

        Under `torchrun` every rank must call this, and rank 0 writes the file.
        """
        state = self._training_state
        # Where there is no room to train, only a policy alone would load again.
        whole = training_state and not (state.memory_refusals or state.is_policy_alone)
        if whole:
            join_ranks(self)
        with modes.plain_torch():
            content = policy_checkpoint(self)
            if whole:
                content["training"] = distributed.to_first(_rank_state(self))
        try:
            if machine.rank() == 0:
                file.write(path, content)
        finally:
            if training_state:
                distributed.anywhere(False)  # no rank goes on to read the file before it is there


AnyAgent = Agent[AgentConfig, nn.Module]

# The rest are functions, not methods, so that an algorithm's own names cannot clash with them.


def set_up(
    agent: AnyAgent,
    observation_space: Space,
    action_space: Space,
    num_envs: int,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
    seed: int | None,
) -> None:
    """Build an agent that has only its config. It needs no env, since a loaded one has none."""
    if not isinstance(networks, Mapping | None):
        raise ConfigError(f"networks must be a dict with keys among {agent.network_names}.")
    networks = dict(networks or {})
    settings.check_names(networks, agent.network_names, "networks")
    agent.observation_space, agent.action_space = observation_space, action_space
    agent.device, agent.num_envs = device, num_envs
    agent.seed, agent.steps = seeding.resolve(seed), 0
    with modes.plain_torch("meta" if device.type == "meta" else "cpu"):
        state = agent._training_state = TrainingState(
            device,
            Stream(seeding.derive(agent.seed, "learning", machine.rank()), device),
            Compiler(device),
            Statistics(num_envs),
            SettingsWatch(type(agent)),
            seed_given=seed is not None,
            network_names=sorted(networks),
            reserved={*vars(agent), "_training_state"},
        )
        for network in networks.values():
            attributes.mark_users_network(network)
        watching = state.settings.watching(agent.config, building=True)
        with Stream(seeding.derive(agent.seed, "weights"), host.CPU), watching:
            agent.build(networks)
        if not isinstance(getattr(agent, "policy", None), nn.Module):
            raise ConfigError(f"{type(agent).__name__}.build must set self.policy to an nn.Module.")
        modules = attributes.Inventory(state.attributes(agent)).modules
        for module in modules:  # so that an `eval()` in `build` lasts
            vars(module).setdefault(users_networks.TRAINS, module.training)
        quiet = set() if agent.dropout_in_policy else set(agent.policy.modules())
        users_networks.adopt(modules, observation_space, quiet)
        for name, value in state.attributes(agent).items():
            setattr(agent, name, attributes.to_device(value, device))
        if users_networks.with_statistics(modules):
            agent._observation_sample = users_networks.ObservationSample(observation_space, device)


def join_ranks(agent: AnyAgent) -> None:
    """Under `torchrun`, take on rank 0's weights and seed. This waits until they are needed, so
    that a rank can load an agent and predict by itself."""
    state = agent._training_state
    if not state.has_joined_ranks:
        distributed.join(agent.device)
        distributed.share(state.inventory.shared_by_ranks(is_new=not agent.steps))
        agent.seed, state.has_joined_ranks = distributed.from_first(agent.seed), True


def policy_checkpoint(agent: AnyAgent) -> Checkpoint:
    """What prediction needs. The tensors are the agent's own, not copies."""
    cls, state = type(agent), agent._training_state
    return {
        "agent": cls.__name__,
        "owner": registry.owner_of(cls),
        "module": cls.__module__,
        "config": dataclasses.asdict(agent.config),
        "config_class": type(agent.config).__name__,
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.action_space),
        "env": state.describe_env(agent.learns_from()),
        "networks": state.network_names,
        "seed": agent.seed,
        "steps": agent.steps,
        "compiled": state.compiler.active,
        "versions": file.package_versions(),
        "policy": dict(agent.policy.state_dict()),
        "training": None,
        "run": state.run,
    }


def says_stop(answer: object) -> bool:
    """A callback stops learning by returning False or 0, but not by None or an empty container."""
    return isinstance(answer, numbers.Number | np.generic | np.ndarray | Tensor) and not answer


def _rank_state(agent: AnyAgent) -> RankState:
    """All that this process needs in order to train on."""
    state = agent._training_state
    own: RankState = {
        "attributes": attributes.capture(state.attributes(agent)),
        "env": state.saved_env_state if state.env is None else state.env.state_dict(),
        "random": state.stream.states,
        "compiler": state.compiler.state_dict(),
        "settings_read": sorted(state.settings.in_iterations),
        "statistics": state.statistics.state_dict(),
    }
    if across_ranks.processes() > 1:  # a pickle takes a view's whole storage, on its device
        own = tree.map(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, own)
    return own
