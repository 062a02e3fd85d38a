"""`make`: from a name, a factory or an object to an `Env` on the right engine."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch

from surefoot.bridge.host import Device, resolve_device
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.memory import require_memory
from surefoot.core.settings import coerce, whole_number
from surefoot.envs import gymnasium_ids
from surefoot.envs.engines.host import HostEnv
from surefoot.envs.engines.runner import Runner
from surefoot.envs.engines.serial import Factory, GymSimulator
from surefoot.envs.env import Env
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

ENGINES = ("auto", "serial", "parallel", "native", "jax")


@dataclasses.dataclass(frozen=True)
class _Request:
    """The arguments of `make`, checked."""

    name: str
    named: bool
    num_envs: int
    engine: str
    device: torch.device
    seed: int | None
    max_episode_steps: int | None
    action_repeat: int
    randomize: Any
    requires_grad: bool
    workers: int | None
    env_kwargs: dict[str, Any]

    def limit(self, default: int | None) -> int | None:
        limit = default if self.max_episode_steps is None else self.max_episode_steps
        return None if limit == -1 else limit

    def choose(self, auto: str, possible: Sequence[str], why: str = "") -> str:
        engine = auto if self.engine == "auto" else self.engine
        if engine not in possible:
            raise ConfigError(
                f"{self.name} cannot run on the {engine!r} engine{why and f': {why}'}. "
                f"Use engine={' or '.join(map(repr, possible))}."
            )
        if self.requires_grad and engine != "jax":
            raise ConfigError(
                f"requires_grad=True needs the 'jax' engine, and {self.name} would run on "
                f"{engine!r}. Use a Brax or Playground env, or a Task on 'jax'."
            )
        if self.workers is not None and engine not in ("parallel", "native"):
            raise ConfigError(f"The {engine!r} engine has no workers. Leave workers out.")
        if self.randomize and engine not in ("native", "jax"):
            raise ConfigError(
                f"randomize needs the 'native' or 'jax' engine, and {self.name} would run on "
                f"{engine!r}. Leave it out, or randomize inside the env's own reset."
            )
        return engine


def make(
    source: Any,
    num_envs: int = 1,
    *,
    engine: str = "auto",
    device: Device = "cpu",
    seed: int | None = None,
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    randomize: Any = None,
    requires_grad: bool = False,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Env:
    """Build a batch of environments.

    Args:
        source: A Gymnasium id; a function that returns a `gymnasium.Env`, or a list of them, one
            a slot; `"brax/..."`, `"playground/..."` or such an env object; `"surefoot/..."` or
            a `Task`.
        num_envs: The number of slots. A list of factories brings its own.
        engine: `"serial"`, `"parallel"`, `"native"`, `"jax"`, or `"auto"` to choose by rule.
        device: Where the tensors arrive, wherever the simulator runs.
        seed: Seeds the first `reset`. Every slot gets its own stream.
        max_episode_steps: Replaces the source's limit, in simulator steps. -1 removes it.
        action_repeat: The simulator steps that one `step` takes, with their rewards summed.
        randomize: Model fields to redraw at every reset, or `True` for a task's own.
        requires_grad: Let observations and rewards carry gradients to earlier actions.
        workers: The processes of `parallel`, or the threads of `native`. By default one a core.
        env_kwargs: Options for the simulator.
    """
    if engine not in ENGINES:
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, ENGINES)}")
    if not isinstance(env_kwargs, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {env_kwargs!r}.")
    num_envs = whole_number("num_envs", num_envs, 1)
    if isinstance(source, (list, tuple)):
        if not source or num_envs not in (1, len(source)):
            raise ConfigError(
                f"{len(source)} factories cannot fill {num_envs} slots: give one each."
            )
        num_envs = len(source)
    require_memory(1024 * num_envs, f"{num_envs:,} envs", "Lower num_envs.")
    if max_episode_steps not in (None, -1):
        max_episode_steps = whole_number("max_episode_steps (-1 for none)", max_episode_steps, 1)
    request = _Request(
        name=_name(source),
        named=isinstance(source, str),
        num_envs=num_envs,
        engine=engine,
        device=resolve_device(device),
        seed=None if seed is None else whole_number("seed", seed, 0),
        max_episode_steps=max_episode_steps,
        action_repeat=whole_number("action_repeat", action_repeat, 1),
        randomize=randomize or None,
        requires_grad=coerce("requires_grad", requires_grad, bool),
        workers=None if workers is None else whole_number("workers", workers, 1),
        env_kwargs=dict(env_kwargs or {}),
    )
    env = _build(source, request)
    if isinstance(source, str):
        env._arguments = _as_json(request, env.engine)
    return env


def _build(source: Any, request: _Request) -> Env:
    if isinstance(source, str):
        return _from_gymnasium_id(source, request)
    if isinstance(source, type) and issubclass(source, Task):
        source = _construct(source, request)
    elif request.env_kwargs and not (callable(source) or isinstance(source, (list, tuple))):
        raise ConfigError(f"{request.name} is already built. Give env_kwargs to its constructor.")
    if isinstance(source, Task):
        return _from_task(source, request)
    factories = list(source) if isinstance(source, (list, tuple)) else [source] * request.num_envs
    for factory in factories:
        if not callable(factory):
            built = isinstance(factory, gym.Env)
            raise ConfigError(
                f"An env cannot be made from a {type(factory).__name__}. Pass "
                + ("" if built else "a task's name, a Task, a Brax or Playground env, or ")
                + "a function that builds a new gymnasium.Env, such as `lambda: gym.make(...)`."
            )
    factories = [functools.partial(factory, **request.env_kwargs) for factory in factories]
    return _from_factories(factories, request, None)


def _from_gymnasium_id(name: str, request: _Request) -> Env:
    spec = gymnasium_ids.find(name)
    factory = functools.partial(gymnasium_ids.build, spec, request.env_kwargs)
    obstacle = gymnasium_v5.obstacle(spec, request.env_kwargs)
    if obstacle or request.engine in ("serial", "parallel"):
        return _from_factories(
            [factory] * request.num_envs, request, spec.max_episode_steps, obstacle
        )
    request.choose("native", ("native", "serial", "parallel"))
    with factory() as template:
        task = gymnasium_v5.from_env(spec, template.unwrapped, request.env_kwargs)
    task.max_episode_steps = spec.max_episode_steps
    return _from_task(task, dataclasses.replace(request, engine="native"))


def _from_factories(
    factories: list[Factory], request: _Request, limit: int | None, obstacle: str | None = None
) -> Env:
    auto = "serial" if request.workers is None else "parallel"
    engine = request.choose(auto, ("serial", "parallel"), obstacle or "")
    simulator = GymSimulator(factories)
    runner = Runner(simulator, request.limit(limit), request.action_repeat)
    name = request.name if request.named else simulator.name
    return HostEnv(runner, name, engine, request.num_envs, request.device, request.seed)


def _from_task(task: Task, request: _Request) -> Env:
    from surefoot.envs.engines.native import NativeSimulator
    from surefoot.tasks.compiled import CompiledTask

    engine = request.choose("native", ("native",))
    simulator = NativeSimulator(CompiledTask(task), request.num_envs, request.workers)
    runner = Runner(simulator, request.limit(task.max_episode_steps), request.action_repeat)
    return HostEnv(runner, request.name, engine, request.num_envs, request.device, request.seed)


def _construct(cls: Any, request: _Request) -> Any:
    try:
        return cls(**request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be built with the env_kwargs {request.env_kwargs}: {error}."
        ) from error


def _name(source: Any) -> str:
    while isinstance(source, (list, tuple, functools.partial)):
        source = source.func if isinstance(source, functools.partial) else source[0]
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def _as_json(request: _Request, engine: str) -> dict[str, Any] | None:
    """The arguments that build the same env, less the device. None if JSON cannot hold them."""
    arguments = {**vars(request), "source": request.name, "engine": engine}
    del arguments["name"], arguments["named"], arguments["device"]
    try:
        return json.loads(json.dumps(arguments, default=lambda value: value.item()))
    except (TypeError, ValueError, AttributeError):
        return None
