"""`Agent`: what every algorithm shares. An algorithm adds `build` and `iterate`."""

import contextlib
import functools
import numbers
import os
import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from typing_extensions import TypeVar

from surefoot.agents import attributes, distributed, registry, threads, unread
from surefoot.agents.averages import Metrics, Number
from surefoot.agents.config import AgentConfig
from surefoot.agents.prediction import predict
from surefoot.agents.session import Session
from surefoot.agents.state import TrainingState
from surefoot.agents.warm_start import warm_start
from surefoot.bridge import host
from surefoot.checkpoints import file
from surefoot.core import memory, ranks, seeding, settings, spaces
from surefoot.core.errors import ConfigError, TooLargeError, warn
from surefoot.core.files import PathLike
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.envs.env import Env, PolicyFn
from surefoot.envs.restarts import OnDevice, reset_of
from surefoot.nn import Adam, Policy, across_ranks
from surefoot.nn.inspection import inspect
from surefoot.nn.streams import TURN, Stream

Function = TypeVar("Function", bound=Callable[..., Tree])
ConfigT = TypeVar("ConfigT", bound=AgentConfig, default=AgentConfig, covariant=True)
PolicyT = TypeVar("PolicyT", bound=nn.Module, default=Policy, covariant=True)

_STATE = "_Agent__state"
_LATER_METHODS = ("log", "session", "warm_start")
"""Added since the first release, so a user's mixin that has one wins, wherever it stands."""


class Agent(ABC, Generic[ConfigT, PolicyT]):
    """Learns in an env, predicts, and saves.

    An algorithm subclasses `Agent[ItsConfig]`, which also sets `Config`. A second argument gives
    the type of `policy`, if that is no `surefoot.nn.Policy`.

    Args:
        env: Where to learn.
        config: The algorithm's settings.
        networks: Your own modules, under the names `"actor"` and `"critic"`. Each takes a batch of
            normalised observations and returns `[B, features]`, and `net_arch` follows it.
        device: Where the networks live. By default the env's.
        seed: Seeds the weights, the exploration and the sampling.
    """

    Config: ClassVar[type[AgentConfig]] = AgentConfig
    network_names: ClassVar[tuple[str, ...]] = ("actor", "critic")

    config: ConfigT
    policy: PolicyT
    """A plain `nn.Module` from the env's observations to actions in the env's units."""
    steps: int
    """The env steps taken so far, summed over slots and processes."""
    seed: int
    device: torch.device
    num_envs: int
    observation_space: Space
    action_space: Space

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in () if "Config" in vars(cls) else vars(cls).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, AgentConfig):
                    cls.Config = argument
        for name in _LATER_METHODS:
            owners = [base for base in cls.__mro__ if name in vars(base)]
            if owners[1:] and owners[0] is Agent:
                setattr(cls, name, vars(owners[1])[name])
        registry.register(cls)

    def __init__(
        self,
        env: Env,
        config: ConfigT | None = None,
        *,
        networks: Mapping[str, nn.Module] | None = None,
        device: host.Device | None = None,
        seed: int | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(env, Env):
            raise ConfigError(f"{name} takes an env from surefoot.make(...), not {env!r}.")
        config = cast(ConfigT, self.Config()) if config is None else config
        if not isinstance(config, self.Config):
            raise ConfigError(
                f"{name} takes a {self.Config.__name__}, not {type(config).__name__}."
            )
        if not spaces.space_nbytes(env.action_space):
            raise ConfigError(
                f"{env.name} takes actions of size 0, so there is nothing to learn. Give its model "
                "actuators: a URDF has none, so add them in MJCF or through an MjSpec."
            )
        self.config = config
        self.accept(env)
        sizes = (env.observation_space, env.action_space, env.num_envs)
        device = host.resolve_device(device or env.device)
        doubts = _set_up(self, config, *sizes, networks, device, seed)
        for doubt in (*unread.undeclared(config), *doubts):
            warn(doubt)
        self.__state.take_mirror(env)
        inspect(self.__state.inventory.modules, networks or {}, env.action_space, env.num_envs)
        self.__state.training_env.attach(env)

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

    # What an algorithm uses.

    def compiled(self, fn: Function) -> Function:
        """`fn` as one graph, when `config.compile` says so, and as a CUDA graph on a GPU.

        It takes and returns trees of tensors, and may take gradients, draw random numbers and
        change tensors in place. It must not read a tensor's value in Python. Python values that it
        reads are built in, and it is compiled again when one changes.
        """
        return cast(Function, self.__state.compiler.wrap(fn, self))

    def collect(self, steps: int, policy: PolicyFn | None = None, *, grad: bool = False) -> Rollout:
        """A rollout on the agent's device, with its steps and episodes counted."""
        env, acting = self.env, policy
        if policy is not None and env.device != self.device:
            acting = OnDevice(policy, reset_of(policy), self.device)
        self.__stagger(steps)
        mode = contextlib.nullcontext() if grad else self.inference()
        with mode, threads.suited_to(self.__state.inventory.weight * env.num_envs // 2):
            rollout = env.rollout(steps, acting)
        self.steps += steps * env.num_envs * across_ranks.processes()
        self.__state.statistics.count(rollout)
        return rollout if env.device == self.device else host.move(rollout, self.device)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, and modules in evaluation mode. Elsewhere in `iterate` they train."""
        inventory, training = self.__state.inventory, self.policy.training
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
        self.__state.statistics.log(name, value)

    def scheduled_rate(self) -> float:
        """The learning rate that the config's schedule gives at `self.steps`."""
        config = self.config
        if config.lr_schedule != "linear":
            return config.learning_rate
        assert config.schedule_steps is not None
        if self.__state.iteration_start >= config.schedule_steps:
            self.__state.warn_once(
                f"The learning rate reached 0 at schedule_steps={config.schedule_steps}, so "
                "further steps teach nothing. Train with a larger schedule_steps."
            )
        return config.learning_rate * max(0.0, 1 - self.steps / config.schedule_steps)

    def require_memory(self, nbytes: float, what: str, cure: str) -> None:
        """Raise a `TooLargeError` that names `what` and its `cure`, unless the device has room."""
        memory.require_memory(nbytes, what, cure, host.capacity(self.device))

    # What users call.

    @property
    def env(self) -> Env:
        """The training env. A loaded agent rebuilds it when it is first needed."""
        held = self.__state.training_env
        env = held.env
        if env is None:
            env = held.rebuild()
            self.accept(env)
            held.attach(env)
        return env

    def learn(self, steps: int, callback: Callable[[Metrics], object] | None = None) -> Self:
        """Take `steps` more env steps, rounded up to whole iterations.

        After each iteration `callback` gets its metrics, and may return `False` to stop.
        """
        target = self.steps + settings.whole_number("steps", steps, 0)
        state, iterated = self.__state, self.steps < target
        if state.too_large:
            raise TooLargeError(state.too_large)
        state.join(self)
        with distributed.learning():
            while self.steps < target:
                metrics = self.__iteration()
                if callback is not None and distributed.anywhere(says_stop(callback(metrics)))[0]:
                    break
        if iterated:
            state.warn_of_settings(final=state.has_learnt)
        return self

    def warm_start(self, path: PathLike) -> Self:
        """Begin from the networks and normalisers of a checkpoint or a run folder.

        The settings, the steps, the optimisers and any replay buffer stay this agent's own. One
        line says what was taken, and what did not fit.
        """
        warm_start(self, self.__state.attributes(self), path)
        self.__state.started_from = os.path.normpath(path)
        return self

    def predict(self, obs: Tree, deterministic: bool = True) -> Any:
        """Actions in the env's units, answered in kind: tensors or NumPy, batched or not.

        An agent that has a memory acts through `session` instead.
        """
        space, keys = self.observation_space, self.config.actor_keys
        act = self.policy if deterministic else functools.partial(self.policy, deterministic=False)
        # Random actions use the default generator, which another thread's agent may have.
        with contextlib.nullcontext() if deterministic else TURN, self.inference():
            return predict(self.policy, space, keys, obs, act)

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
        state = self.__state
        content = state.checkpoint(self) if training_state else state.policy_checkpoint(self)
        try:
            if ranks.rank() == 0:
                file.write(path, content)
        finally:
            if training_state:
                distributed.anywhere(False)  # no rank goes on to read the file before it is there

    # The inside, under names that no attribute of a subclass can clash with.

    __state: TrainingState

    def __iteration(self) -> Metrics:
        state, env = self.__state, self.env
        state.iteration_start = self.steps
        if state.notice:
            state.warn_once(state.notice)
        if strangers := vars(self).keys() - state.own_names:
            for message in unread.misplaced(type(self), self.config, strangers):
                state.warn_once(message)
        start = time.perf_counter()
        state.take_inventory(self)
        inventory = state.inventory
        state.compiler.prepare(self.config, self.steps)
        inventory.set_training(True)
        writes = None if state.has_learnt else inventory.writes()
        try:
            work = inventory.weight * getattr(self.config, "batch_size", self.num_envs)
            watching = state.settings.watching(self.config)
            with state.stream, torch.enable_grad(), threads.suited_to(work), watching:
                diagnostics = self.iterate()
        finally:
            inventory.set_training(False)
            state.own_names = set(vars(self))
        name = type(self).__name__
        if self.steps == state.iteration_start:
            raise ConfigError(f"{name}.iterate took no steps: call self.collect.")
        if not isinstance(diagnostics, Mapping):
            raise ConfigError(f"{name}.iterate must return a dict of metrics, not {diagnostics!r}.")
        if state.has_learnt or diagnostics or writes != inventory.writes():  # it has begun to learn
            state.has_learnt = True
            state.warn_of_settings(final=False)
        skips = [module.skipped for module in inventory.modules if isinstance(module, Adam)]
        metrics = state.statistics.settle({**diagnostics, "skipped_updates": sum(skips)})
        if skipped := metrics["skipped_updates"]:
            state.warn_once(
                "An update was left out because its gradient was not finite (see the metric "
                "skipped_updates). If that goes on, lower the learning rate or reward_scale."
            )
        state.statistics.seconds += time.perf_counter() - start
        counters = {"skipped_updates": skipped, **env.check()}
        counters["compile_seconds"] = state.compiler.seconds
        for metric in sorted(diagnostics.keys() & {"steps", "seconds", *counters}):
            state.warn_once(
                f"{name}.iterate returns {metric!r}, which Surefoot counts itself, so that value "
                "is lost. Give it another name."
            )
        return state.statistics.report(self.steps, counters)

    def __stagger(self, steps: int) -> None:
        """Episodes of one length stay in step, so a short rollout sees only one phase of them and
        the policy forgets the others. Restart the slots whose turn comes in the next `steps`."""
        span = self.config.stagger_steps if self.num_envs > 1 else 0
        taken = self.steps // (self.num_envs * across_ranks.processes())
        if 0 < taken < span:
            turns = np.arange(self.num_envs) * span // self.num_envs
            due = (taken <= turns) & (turns < taken + steps)
            if due.any():
                self.env.reset(mask=due)


AnyAgent = Agent[AgentConfig, nn.Module]


def state_of(agent: AnyAgent) -> TrainingState:
    """For the rest of Surefoot. It is no property, which would take a name from algorithms."""
    return vars(agent)[_STATE]


def without_env(
    cls: type[AnyAgent],
    config: AgentConfig,
    observation_space: Space,
    action_space: Space,
    num_envs: int,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
    seed: int,
) -> Agent:
    """An agent that has been built, to restore a checkpoint into."""
    agent = cls.__new__(cls)
    _set_up(agent, config, observation_space, action_space, num_envs, networks, device, seed)
    return cast(Agent, agent)


def says_stop(answer: object) -> bool:
    """A callback stops learning by returning False or 0, but not by None or an empty container."""
    return isinstance(answer, numbers.Number | np.generic | np.ndarray | Tensor) and not answer


def _set_up(
    agent: AnyAgent,
    config: AgentConfig,
    observation_space: Space,
    action_space: Space,
    num_envs: int,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
    seed: int | None,
) -> list[str]:
    """Build it. Returns the warnings that a new agent should give."""
    if not isinstance(networks, Mapping | None):
        raise ConfigError(f"networks must be a dict with keys among {agent.network_names}.")
    networks = dict(networks or {})
    settings.check_names(networks, agent.network_names, "networks")
    agent.config, agent.device, agent.num_envs = config, device, num_envs
    agent.observation_space, agent.action_space = observation_space, action_space
    agent.seed, agent.steps = seeding.resolve(seed), 0
    state = vars(agent)[_STATE] = TrainingState(agent, networks, seed is not None)
    for network in networks.values():
        attributes.note_modes(network)
    watching = state.settings.watching(config, building=True)
    with Stream(seeding.derive(agent.seed, "weights"), host.CPU), watching:
        agent.build(networks)
    if not isinstance(getattr(agent, "policy", None), nn.Module):
        raise ConfigError(f"{type(agent).__name__}.build must set self.policy to an nn.Module.")
    for name, value in state.attributes(agent).items():
        setattr(agent, name, attributes.to_device(value, device))
    doubts = attributes.in_vain(state.attributes(agent), networks)
    state.take_inventory(agent)
    state.own_names = set(vars(agent))
    return doubts
