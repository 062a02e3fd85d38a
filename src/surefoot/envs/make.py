"""`make`: from a name, a factory or an object to an `Env` on the right engine."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import torch

from surefoot.bridge.host import Device, resolve_device
from surefoot.bridge.jax_setup import cache_compilations, import_jax, import_simulator, jax_has_gpu
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.memory import require_memory
from surefoot.core.settings import coerce, whole_number
from surefoot.engines.parallel.pool import WorkerPool
from surefoot.engines.runner import Runner
from surefoot.engines.serial import Factory, GymSimulator
from surefoot.envs import catalog, description, gymnasium_ids, jax_names
from surefoot.envs.env import Env
from surefoot.envs.host import HostEnv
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
    timeout: float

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
    timeout: float = 120.0,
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
        timeout: The seconds that a worker of `parallel` may take to answer.
    """
    if engine not in ENGINES:
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, ENGINES)}")
    if (timeout := coerce("timeout", timeout, float)) <= 0:
        raise ConfigError(f"timeout must be above 0 seconds, not {timeout}.")
    if not isinstance(env_kwargs, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {env_kwargs!r}.")
    if not (isinstance(randomize, Mapping | bool | None) or callable(randomize)):
        raise ConfigError(f"randomize must be a dict of model fields or True, not {randomize!r}.")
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
        name=description.name_of(source),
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
        timeout=timeout,
    )
    env = _build(source, request)
    arguments = {**vars(request), "source": request.name, "engine": env.engine}
    del arguments["name"], arguments["named"], arguments["device"]
    env._arguments, exact = description.as_plain_data(arguments)
    env._rebuildable = exact and request.named
    return env


def _build(source: Any, request: _Request) -> Env:
    if isinstance(source, str):
        if source.startswith(("brax/", "playground/")):
            request.choose("jax", ("jax",))
            env = jax_names.build(source, request.env_kwargs)
            own = request.randomize is True
            return _from_jax_env(
                env, request, jax_names.default_randomization(source) if own else request.randomize
            )
        if not source.startswith("surefoot/"):
            return _from_gymnasium_id(source, request)
        source = catalog.shipped_task(source)
    if isinstance(source, type) and (issubclass(source, Task) or _is_jax_env(source)):
        source = _construct(source, request)
    elif request.env_kwargs and not (callable(source) or isinstance(source, (list, tuple))):
        raise ConfigError(f"{request.name} is already built. Give env_kwargs to its constructor.")
    if isinstance(source, Task):
        return _from_task(source, request)
    if _is_jax_env(source):
        return _from_jax_env(source, request, request.randomize)
    factories = list(source) if isinstance(source, (list, tuple)) else [source] * request.num_envs
    for factory in factories:
        if not callable(factory):
            built = isinstance(factory, gym.Env)
            raise ConfigError(
                f"An env cannot be made from a {type(factory).__name__}. Pass "
                + ("" if built else "a task's name, a Task, a Brax or Playground env, or ")
                + "a function that builds a new gymnasium.Env, such as `lambda: gym.make(...)`."
            )
    for factory in {id(factory): factory for factory in factories}.values():
        _check_signature(factory, request)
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
    rules = (request.limit(limit), request.action_repeat)
    runner: Runner | WorkerPool
    if engine == "parallel":
        runner = WorkerPool(factories, request.workers, *rules, request.timeout)
    else:
        runner = Runner(GymSimulator(factories), *rules)
    name = request.name if request.named else runner.name
    return HostEnv(runner, name, engine, request.num_envs, request.device, request.seed)


def _from_task(task: Task, request: _Request) -> Env:
    from surefoot.engines.native import NativeSimulator
    from surefoot.tasks.compiled import CompiledTask
    from surefoot.tasks.randomizer import Randomizer

    prefers_jax = request.engine == "auto" and (request.requires_grad or jax_has_gpu())
    engine = request.choose("jax" if prefers_jax else "native", ("native", "jax"))
    compiled, randomizer = CompiledTask(task), None
    if request.randomize:
        how = compiled.task.randomization if request.randomize is True else request.randomize
        if not how:
            raise ConfigError(
                f"{request.name} has no randomization of its own. Pass a dict of model fields, as "
                'in {"body_mass": sf.Scale(0.8, 1.2)}.'
            )
        if callable(request.randomize):
            raise ConfigError(
                "A function given as randomize fits only Brax and Playground envs. Give the task "
                "a `randomization` method, and pass randomize=True."
            )
        randomizer = Randomizer(how, compiled.model, engine)
    if engine == "jax":
        import_simulator("mujoco.mjx")
        from surefoot.engines.jax.mjx_task import TaskSource

        return _on_jax(TaskSource(compiled, randomizer), request)
    simulator = NativeSimulator(compiled, request.num_envs, request.workers, randomizer)
    runner = Runner(simulator, request.limit(task.max_episode_steps), request.action_repeat)
    return HostEnv(runner, request.name, engine, request.num_envs, request.device, request.seed)


def _from_jax_env(env: Any, request: _Request, randomize: Any) -> Env:
    request.choose("jax", ("jax",))
    import_jax()
    cache_compilations()
    from surefoot.engines.jax.brax_style import BraxStyleSource

    return _on_jax(BraxStyleSource(env, randomize), request)


def _on_jax(source: Any, request: _Request) -> Env:
    from surefoot.envs.jax_env import JaxEnv

    return JaxEnv(
        source,
        request.name,
        request.num_envs,
        request.device,
        request.seed,
        request.limit(source.limit),
        request.action_repeat,
        request.requires_grad,
    )


def _is_jax_env(source: Any) -> bool:
    return all(hasattr(source, name) for name in ("reset", "step", "action_size"))


def _check_signature(factory: Any, request: _Request) -> None:
    try:
        inspect.signature(factory).bind(**request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be called with the env_kwargs {request.env_kwargs}: {error}."
        ) from error
    except ValueError:  # it has no signature to check
        pass


def _construct(cls: Any, request: _Request) -> Any:
    try:
        return cls(**request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be built with the env_kwargs {request.env_kwargs}: {error}."
        ) from error
