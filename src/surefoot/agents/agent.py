"""`Agent`: what every algorithm shares. An algorithm adds `build` and `iterate`."""

import collections
import contextlib
import dataclasses
import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot import __version__
from surefoot.agents import distributed, state, threads
from surefoot.agents.config import AgentConfig
from surefoot.agents.prediction import predict
from surefoot.bridge import host
from surefoot.checkpoints import file as checkpoint
from surefoot.compiling.compiler import Compiler
from surefoot.core import ranks, seeding, settings, spaces, tree
from surefoot.core.errors import ConfigError, DeviceError, warn
from surefoot.core.records import Act, Rollout
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.env import Env, PolicyFn
from surefoot.envs.make import make
from surefoot.nn import Adam, Encoder, across_ranks
from surefoot.nn.streams import Stream

Metrics = dict[str, float]
Function = TypeVar("Function", bound=Callable[..., Any])

AGENTS: dict[str, type["Agent"]] = {}
"""Every algorithm that this process has defined, by class name."""


class Agent(ABC):
    """Learns in an env, predicts, and saves.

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

    _env: Env | None
    config: Any
    policy: Any
    """A plain `nn.Module` from the env's observations to actions in the env's units."""
    steps: int
    """The env steps taken so far, summed over slots and processes."""

    def __init_subclass__(cls) -> None:
        if (
            AGENTS.get(cls.__name__, cls).__module__.startswith("surefoot.")
            and cls.__name__ in AGENTS
        ):
            raise ConfigError(
                f"A checkpoint names its algorithm by class, and {cls.__name__} is one of "
                "Surefoot's own. Give yours another name."
            )
        AGENTS[cls.__name__] = cls

    def __init__(
        self,
        env: Env,
        config: AgentConfig | None = None,
        *,
        networks: Mapping[str, nn.Module] | None = None,
        device: host.Device | None = None,
        seed: int | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(env, Env):
            raise ConfigError(f"{name} takes an env from surefoot.make(...), not {env!r}.")
        config = self.Config() if config is None else config
        if not isinstance(config, self.Config):
            raise ConfigError(
                f"{name} takes a {self.Config.__name__}, not {type(config).__name__}."
            )
        self.accept(env)
        sizes = (env.observation_space, env.action_space, env.num_envs)
        self._setup(config, *sizes, networks, host.resolve_device(device or env.device), seed)
        self._env = env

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

    def accept(self, env: Env) -> None:  # noqa: B027
        """Raise a `ConfigError` if the algorithm cannot learn in this env."""

    # What an algorithm uses.

    def compiled(self, fn: Function) -> Function:
        """`fn` as one graph, when `config.compile` says so, and as a CUDA graph on a GPU.

        It takes and returns trees of tensors, and may take gradients, draw random numbers and
        change the agent's tensors in place. It must not read a tensor's value in Python or change
        its arguments. Each value of an argument that is no tensor gets its own graph.
        """
        return cast(Function, self._compiler.wrap(fn))

    def collect(self, steps: int, policy: PolicyFn | None = None, *, grad: bool = False) -> Rollout:
        """A rollout on the agent's device, with its steps and episodes counted."""
        env, acting = self.env, policy
        if policy is not None and env.device != self.device:

            def acting(obs: Tree) -> Tree | Act:
                return policy(host.move(obs, self.device))

        self._stagger(steps)
        mode = contextlib.nullcontext() if grad else self.inference()
        with mode, threads.suited_to(self._inventory.weight * env.num_envs // 2):
            rollout = env.rollout(steps, acting)
        self.steps += steps * env.num_envs * across_ranks.processes()
        done = host.to_host(rollout.done)
        if done.any():
            done &= ~host.to_host(rollout.info["diverged"])
            columns = [
                host.to_host(rollout.info[k])[done] for k in ("episode_return", "step_count")
            ]
            self._recent.extend(zip(*(column.tolist() for column in columns), strict=True))
            self._episodes += int(done.sum())
        return rollout if env.device == self.device else host.move(rollout, self.device)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, and modules in evaluation mode. Elsewhere in `iterate` they train."""
        inventory, training = self._inventory, self.policy.training
        inventory.set_training(False)
        try:
            with torch.no_grad():
                yield
        finally:
            inventory.set_training(training)

    def scheduled_rate(self) -> float:
        """The learning rate that the config's schedule gives at `self.steps`."""
        config = self.config
        if config.lr_schedule != "linear":
            return config.learning_rate
        if self.steps >= config.schedule_steps:
            self._warn_once(
                f"The learning rate reached 0 at schedule_steps={config.schedule_steps}, so "
                "further steps teach nothing. Train with a larger schedule_steps."
            )
        return config.learning_rate * max(0.0, 1 - self.steps / config.schedule_steps)

    # What users call.

    @property
    def env(self) -> Env:
        """The training env. A loaded agent rebuilds it when it is first needed."""
        if self._env is None:
            arguments = self._saved_env["arguments"]
            if not description.can_rebuild(self._saved_env):
                raise ConfigError(
                    f"This agent's env ({self._saved_env['name']}) was not made from a plain "
                    "name, so it cannot be rebuilt. To train on, use surefoot.load(path, env=...)."
                )
            device = self.device if self._saved_env["on_agent_device"] else "cpu"
            self._attach(make(**arguments, device=device))
        assert self._env is not None
        return self._env

    def learn(self, steps: int, callback: Callable[[Metrics], Any] | None = None) -> Self:
        """Take `steps` more env steps, rounded up to whole iterations.

        After each iteration `callback` gets its metrics, and may return `False` to stop.
        """
        target = self.steps + settings.whole_number("steps", steps, 0)
        self._join()
        while self.steps < target:
            metrics = self._iteration()
            if callback is not None and distributed.anywhere(says_stop(callback(metrics)))[0]:
                break
        return self

    def predict(self, obs: Tree, deterministic: bool = True) -> Any:
        """Actions in the env's units, answered in kind: tensors or NumPy, batched or not."""
        space, keys = self.observation_space, self.config.actor_keys
        with self.inference():
            return predict(self.policy, space, keys, obs, deterministic)

    def save(self, path: checkpoint.PathLike, training_state: bool = True) -> None:
        """Write one safetensors file, atomically. Without `training_state`, the policy alone.

        Under `torchrun` every rank must call this, and rank 0 writes the file.
        """
        content = self._describe()
        if training_state:
            self._join()
            own = self._training_state()
            if across_ranks.processes() > 1:  # a pickle takes a view's whole storage, on its device
                own = tree.map(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, own)
            content["training"] = distributed.to_first(own)
        if ranks.rank() == 0:
            checkpoint.write(path, content)
        if training_state:
            distributed.anywhere(False)  # no rank goes on to read the file before it is there

    # The inside.

    def _setup(
        self,
        config: AgentConfig,
        observation_space: Space,
        action_space: Space,
        num_envs: int,
        networks: Mapping[str, nn.Module] | None,
        device: torch.device,
        seed: int | None,
    ) -> None:
        if not isinstance(networks, Mapping | None):
            raise ConfigError(f"networks must be a dict with keys among {self.network_names}.")
        settings.check_names(networks or {}, self.network_names, "networks")
        self.config, self.device, self.num_envs = config, device, num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.seed, self._seed_given = seeding.resolve(seed), seed is not None
        self.steps, self._episodes, self._seconds = 0, 0, 0.0
        self._recent = collections.deque[tuple[float, int]](maxlen=max(10, num_envs))
        self._env = None
        self._saved_env: dict[str, Any] = {}
        self._env_state: dict[str, Any] | None = None
        self._network_names = sorted(networks or {})
        self._joined = False
        self._notice: str | None = None
        self._warned: set[str] = set()
        self._compiler = Compiler(self, config.compile, device)
        self._stream = Stream(seeding.derive(self.seed, "learning", ranks.rank()), device)
        self._inventory = state.Inventory({}, [])
        self._own = {*vars(self), "_own"}
        with Stream(seeding.derive(self.seed, "weights"), host.CPU):
            self.build(dict(networks or {}))
        if not isinstance(getattr(self, "policy", None), nn.Module):
            raise ConfigError(f"{type(self).__name__}.build must set self.policy to an nn.Module.")
        for name, value in self._attributes().items():
            setattr(self, name, state.to_device(value, device))
        self._take_inventory()

    def _take_inventory(self) -> None:
        inventory = state.Inventory(vars(self), list(self._attributes()))
        for tensor in inventory.tensors:
            if tensor.device != self.device:
                raise DeviceError(
                    f"This agent trains on {self.device}, but part of it is on {tensor.device}. "
                    "Move that back, or save the agent and load it with device=..."
                )
        self._inventory = inventory
        inventory.set_training(False)

    def _join(self) -> None:
        """Under `torchrun`, start from rank 0's weights. Not before they are needed, so that a
        rank can load an agent and predict by itself."""
        if not self._joined:
            distributed.join(self.device)
            distributed.share(x for x in self._inventory.tensors if isinstance(x, nn.Parameter))
            if not self.steps:  # a user's network may hold random constants too
                encoders = [m for m in self._inventory.modules if isinstance(m, Encoder)]
                distributed.share(x for encoder in encoders for x in encoder.buffers())
            self.seed, self._joined = distributed.from_first(self.seed), True

    def _attributes(self) -> dict[str, Any]:
        """What the algorithm has set."""
        return {name: value for name, value in vars(self).items() if name not in self._own}

    def _iteration(self) -> Metrics:
        env, before = self.env, self.steps
        if self._notice:
            self._warn_once(self._notice)
        start = time.perf_counter()
        if not self._inventory.holds():
            self._take_inventory()
        self._compiler.prepare(self._inventory)
        self._inventory.set_training(True)
        try:
            work = self._inventory.weight * getattr(self.config, "batch_size", self.num_envs)
            with self._stream, torch.enable_grad(), threads.suited_to(work):
                diagnostics = self.iterate()
        finally:
            self._inventory.set_training(False)
        if self.steps == before:
            raise ConfigError(f"{type(self).__name__}.iterate took no steps: call self.collect.")
        skips = [module.skipped for module in self._inventory.modules if isinstance(module, Adam)]
        metrics = _to_floats({**diagnostics, "skipped_updates": sum(skips)})
        if metrics["skipped_updates"]:
            self._warn_once(
                "An update was left out because its gradient was not finite (see the metric "
                "skipped_updates). If that goes on, lower the learning rate or reward_scale."
            )
        self._seconds += time.perf_counter() - start
        episode_return, length = np.mean(self._recent, 0) if self._recent else (math.nan, math.nan)
        return {
            "steps": self.steps,
            "seconds": self._seconds,
            "episode_return": float(episode_return),
            "episode_length": float(length),
            "episodes": self._episodes,
            **metrics,
            **env.check(),
            "compile_seconds": self._compiler.seconds,
        }

    def _stagger(self, steps: int) -> None:
        """Episodes of one length stay in step, so a short rollout sees only one phase of them and
        the policy forgets the others. Restart the slots whose turn comes in the next `steps`."""
        span = self.config.stagger_steps
        taken = self.steps // (self.num_envs * across_ranks.processes())
        if 0 < taken < span:
            turns = np.arange(self.num_envs) * span // self.num_envs
            due = (taken <= turns) & (turns < taken + steps)
            if due.any():
                self.env.reset(mask=due)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _describe(self) -> dict[str, Any]:
        """A checkpoint's content, less the training state."""
        env = self._saved_env if self._env is None else description.describe(self._env, self.device)
        return {
            "agent": type(self).__name__,
            "config": dataclasses.asdict(self.config),
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "env": env,
            "networks": self._network_names,
            "seed": self.seed,
            "steps": self.steps,
            "compiled": self._compiler.active,
            "versions": _versions(),
            "policy": dict(self.policy.state_dict()),
            "training": None,
        }

    def _training_state(self) -> dict[str, Any]:
        return {
            "attributes": state.capture(self._attributes()),
            "env": self._env_state if self._env is None else self._env.state_dict(),
            "random": self._stream.states,
            "calls": self._compiler.calls,
            "seconds": self._seconds,
            "episodes": self._episodes,
            "recent": list(self._recent),
        }

    def _attach(self, env: Env) -> None:
        """Train in `env` from now on, from the saved env's state if it is the same env."""
        self.accept(env)
        if self._env_state is not None:
            described = description.describe(env, self.device)
            if description.identity(described) == description.identity(self._saved_env):
                env.load_state_dict(self._env_state)
            else:
                warn(
                    f"{env} is not built as the checkpoint's env was ({self._saved_env['name']}: "
                    f"{self._saved_env['num_envs']} slots on {self._saved_env['engine']}), so "
                    "training goes on from new episodes."
                )
        self._env, self._env_state = env, None


def says_stop(answer: Any) -> bool:
    """A callback stops learning by returning something false, other than None."""
    return answer is not None and not answer


@functools.cache
def _versions() -> dict[str, str]:
    """An exact resume holds only on these."""
    packages = ("torch", "numpy", "gymnasium", "mujoco")
    return {"surefoot": __version__} | {name: metadata.version(name) for name in packages}


@torch.no_grad()
def _to_floats(values: Mapping[str, Tensor | float]) -> Metrics:
    """The mean of each. Those on a device are read in one transfer."""
    means = {
        k: v.float().mean() if isinstance(v, Tensor) and v.ndim else v for k, v in values.items()
    }
    afar = {k: v.float() for k, v in means.items() if isinstance(v, Tensor) and not v.is_cpu}
    if afar:
        means |= zip(afar, host.to_host(torch.stack(list(afar.values()))), strict=True)
    return {k: float(v.item() if isinstance(v, Tensor) else v) for k, v in means.items()}
