"""`make`: from a name, a factory or an object to an `Env` on the right engine."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import gymnasium as gym
import torch

from surefoot.bridge.host import Device, resolve_device
from surefoot.bridge.jax_setup import cache_compilations, import_jax, import_simulator, import_warp
from surefoot.core import spaces
from surefoot.core.errors import ConfigError, notify, suggest, warn
from surefoot.core.memory import require_memory
from surefoot.core.settings import coerce, whole_number
from surefoot.engines import batched, table
from surefoot.engines.parallel.pool import WorkerPool
from surefoot.engines.runner import LocalRunner, Runner, Saved, Slots
from surefoot.engines.serial import Factory, GymSlots
from surefoot.engines.simulator import Simulator
from surefoot.engines.table import Engine, Kind
from surefoot.engines.tensors import TensorRunner, TensorSlots
from surefoot.envs import catalog, description, gymnasium_ids, jax_names, upstream, vector_envs
from surefoot.envs.env import Env
from surefoot.envs.host import HostEnv
from surefoot.envs.request import Randomize, Request
from surefoot.envs.tensor_env import TensorEnv
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

if TYPE_CHECKING:
    from surefoot.engines.jax.source import Source
    from surefoot.envs.jax_env import JaxEnv
    from surefoot.tasks.compiled import CompiledTask
    from surefoot.tasks.randomizer import Randomizer

Built = TypeVar("Built")


def make(
    source: object,
    num_envs: int = 1,
    *,
    engine: str = "auto",
    device: Device = "cpu",
    seed: int | None = None,
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    randomize: Randomize = None,
    requires_grad: bool = False,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
) -> Env:
    """Build a batch of environments.

    Args:
        source: A Gymnasium id; a function that returns a `gymnasium.Env`, or a list of them, one
            a slot; `"brax/..."`, `"playground/..."` or such an env object; `"surefoot/..."` or
            a `Task`; a `Simulator`, or its class, which is given `num_envs`; a Gymnasium
            `VectorEnv`, an EnvPool pool or a Stable-Baselines3 `VecEnv`.
        num_envs: The number of slots. A list of factories, or a batch that is built, has its own.
        engine: `"serial"`, `"parallel"`, `"native"`, `"jax"`, `"warp"`, `"batched"`, or `"auto"`
            to choose by rule.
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
    if engine not in (engines := ["auto", *(known.name for known in table.ENGINES)]):
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, engines)}")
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
    request = Request(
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
    if not spaces.space_nbytes(env.action_space):
        warn(
            f"The actions of {env.name} have size 0, so no policy can affect it. If it is a MuJoCo "
            "model, add actuators to it: a URDF has none."
        )
    arguments = {**vars(request), "source": request.name, "engine": env.engine}
    arguments["num_envs"] = env.num_envs
    del arguments["name"], arguments["named"], arguments["device"]
    arguments, exact = description.as_plain_data(arguments)
    family = table.named(env.engine).family
    _note(env, arguments=arguments, rebuildable=exact and request.named, family=family)
    if not (isinstance(source, Simulator) or vector_envs.is_one(source)):
        same = dataclasses.replace(request, engine=env.engine, requires_grad=False)
        _note(env, clone=functools.partial(_clone, source, same))
    return env


def _note(env: Env, **facts: Any) -> None:
    env._spec = dataclasses.replace(env._spec, **facts)


def _clone(source: object, request: Request, num_envs: int) -> Env:
    options = {key: value for key, value in vars(request).items() if key not in ("name", "named")}
    options["num_envs"] = num_envs = len(source) if isinstance(source, (list, tuple)) else num_envs
    options["workers"] = request.workers and min(request.workers, num_envs)
    return make(source, **options)


def _build(source: object, request: Request) -> Env:
    if isinstance(source, str):
        if source.startswith(("brax/", "playground/")):
            return _from_jax_name(source, request)
        if not source.startswith("surefoot/"):
            return _from_gymnasium_id(source, request)
        source = catalog.shipped_task(source)
    if isinstance(source, type) and issubclass(source, Simulator):
        request.choose(Kind.SIMULATOR)
        source = _construct(source, request, num_envs=request.num_envs)
    elif isinstance(source, type) and (issubclass(source, Task) or _is_jax_env(source)):
        source = _construct(source, request)
    elif request.env_kwargs and isinstance(source, Task) and hasattr(source, "with_options"):
        source = _construct(source.with_options, request)
    elif request.env_kwargs and not (callable(source) or isinstance(source, (list, tuple))):
        raise ConfigError(f"{request.name} is already built. Give env_kwargs to its constructor.")
    if isinstance(source, Simulator):
        return _from_simulator(source, request)
    if vector_envs.is_one(source):
        return _from_vector_env(source, request)
    if isinstance(source, Task):
        return _from_task(source, request, request.choose(Kind.TASK))
    if _is_jax_env(source):
        return _from_jax_env(source, request, request.randomize)
    if isinstance(source, (list, tuple)):
        return _from_factories([_as_factory(each, request) for each in source], request, None)
    return _from_factories([_as_factory(source, request)] * request.num_envs, request, None)


def _from_gymnasium_id(name: str, request: Request) -> Env:
    spec = gymnasium_ids.find(name)
    factory = functools.partial(gymnasium_ids.build, spec, request.env_kwargs)
    obstacle = gymnasium_v5.obstacle(spec, request.env_kwargs)
    if not obstacle and Kind.TASK in (engine := request.choose(Kind.V5)).runs:
        from surefoot.engines.native import support

        with factory() as template:
            task = gymnasium_v5.from_env(spec, template.unwrapped, request.env_kwargs)
        task.max_episode_steps = spec.max_episode_steps
        if not (obstacle := support.obstacle(task.model)):
            return _from_task(task, request, engine)
    return _from_factories([factory] * request.num_envs, request, spec.max_episode_steps, obstacle)


def _from_factories(
    factories: list[Factory], request: Request, limit: int | None, obstacle: str | None = None
) -> Env:
    engine = request.choose(Kind.GYMNASIUM, obstacle)
    rules = (request.limit(limit), request.action_repeat)
    if engine.workers:
        pool = WorkerPool(factories, request.workers, *rules, request.timeout)
        return _on_host(pool, engine, len(factories), request)
    return _on_host(LocalRunner(GymSlots(factories), *rules), engine, len(factories), request)


def _from_simulator(simulator: Simulator, request: Request) -> Env:
    engine = request.choose(Kind.SIMULATOR)
    if simulator.device is None:
        slots = batched.SimulatorSlots(simulator, request.num_envs)
        runner = LocalRunner(slots, request.limit(slots.limit), request.action_repeat)
        env = _on_host(runner, engine, slots.size, request)
    else:
        slots = TensorSlots(simulator, request.num_envs)
        env = _in_tensors(slots, slots.device, slots.limit, engine, request)
    _note(env, saves_episodes=batched.saves_state(simulator))
    return env


def _from_vector_env(source: object, request: Request) -> Env:
    engine = request.choose(Kind.SIMULATOR)
    slots = vector_envs.slots_of(source, request)
    runner = LocalRunner(slots, request.limit(None), request.action_repeat)
    env = _on_host(runner, engine, slots.size, request)
    _note(env, saves_episodes=False, takes_seeds=slots.seeded)
    return env


def _from_task(task: Task, request: Request, engine: Engine) -> Env:
    from surefoot.engines.native import support
    from surefoot.tasks.compiled import CompiledTask

    if engine is table.NATIVE:
        support.require(request.name)  # MuJoCo cannot even compile a model under a Python callback
    compiled = CompiledTask(task)
    env = _from_compiled(compiled, request, engine)
    _note(env, mirror=compiled.mirror, carries_over=bool(compiled.recalled))
    if deployment := compiled.deployment():
        _note(env, deployment=deployment | {"action_repeat": request.action_repeat})
    return env


def _from_compiled(compiled: "CompiledTask", request: Request, engine: Engine) -> Env:
    from surefoot.engines.native import support
    from surefoot.engines.native.slots import TaskSlots

    randomizer = _randomizer(compiled, request, engine)
    if engine is table.WARP:
        import_warp()
        from surefoot.engines.jax.warp_task import WarpTaskSource

        source = WarpTaskSource(compiled, randomizer, request.num_envs)
        return _checked(_on_jax(source, request), request)
    if engine is table.JAX:
        import_simulator("mujoco.mjx")
        from surefoot.engines.agreement import verdicts
        from surefoot.engines.jax import subjects
        from surefoot.engines.jax.mjx_task import TaskSource

        if not request.free_to_take(table.NATIVE) or support.obstacle(compiled.model):
            return _checked(_on_jax(TaskSource(compiled, randomizer), request), request)
        complaint = verdicts.complaint(subjects.of_task(compiled, randomizer), request.name)
        if complaint is None:
            return _on_jax(TaskSource(compiled, randomizer), request)
        notify(f"{complaint}. So it runs on the 'native' engine.")
        engine = table.NATIVE
    slots = TaskSlots(compiled, request.num_envs, request.workers, randomizer)
    limit = request.limit(compiled.task.max_episode_steps)
    runner = LocalRunner(slots, limit, request.action_repeat)
    return _on_host(runner, engine, slots.size, request)


def _randomizer(compiled: "CompiledTask", request: Request, engine: Engine) -> "Randomizer | None":
    from surefoot.tasks.randomizer import Randomizer

    if not request.randomize:
        return None
    if callable(request.randomize):
        raise ConfigError(
            "A function given as randomize fits only Brax and Playground envs. Give the task "
            "a `randomization` method, and pass randomize=True."
        )
    how = compiled.task.randomization if request.randomize is True else request.randomize
    if not how:
        raise ConfigError(
            f"{request.name} has no randomization of its own. Pass a dict of model fields, as "
            'in {"body_mass": sf.Scale(0.8, 1.2)}.'
        )
    return Randomizer(
        how, compiled.model, engine.name, fixed_constraints=engine.fixed_constraints, task=compiled
    )


def _from_jax_name(name: str, request: Request) -> Env:
    request.choose(Kind.JAX_ENV)  # before the slow part
    env, own = jax_names.build(name, request.env_kwargs), request.randomize is True
    randomize = jax_names.default_randomization(name) if own else request.randomize
    return _from_jax_env(env, request, randomize)


def _from_jax_env(env: object, request: Request, randomize: Randomize) -> Env:
    request.choose(Kind.JAX_ENV)
    import_jax()
    cache_compilations()
    from surefoot.engines.jax.brax_style import BraxStyleSource

    return _checked(_on_jax(BraxStyleSource(env, randomize), request), request)


def _on_host(runner: Runner[Saved], engine: Engine, num_envs: int, request: Request) -> Env:
    name = request.name if request.named else runner.name
    return HostEnv(runner, name, engine.name, num_envs, request.device, request.seed)


def _in_tensors(
    slots: Slots[Saved], place: torch.device, limit: int | None, engine: Engine, request: Request
) -> Env:
    name = request.name if request.named else slots.name
    if place != request.device and place.type != "cpu":
        notify(f"{name} is on {place}. To keep its data there, pass make device={str(place)!r}.")
    runner = TensorRunner(slots, place, request.limit(limit), request.action_repeat)
    return TensorEnv(runner, name, engine.name, slots.size, request.device, request.seed)


def _on_jax(source: "Source", request: Request) -> "JaxEnv":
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


def _checked(env: "JaxEnv", request: Request) -> Env:
    """The env, with a warning if it runs on MJX or Warp, and that gets its model wrong."""
    if subject := env._source.subject(env._fixed):
        from surefoot.engines.agreement import verdicts

        if complaint := verdicts.complaint(subject, request.name):
            warn(f"{complaint}. Change that in the model, or run it as a Task on engine='native'.")
    return env


def _is_jax_env(source: object) -> bool:
    return all(hasattr(source, name) for name in ("reset", "step", "action_size"))


def _as_factory(source: object, request: Request) -> Factory:
    """A function of no arguments, from one that takes the `env_kwargs`."""
    if not callable(source):
        built = isinstance(source, gym.Env)
        raise ConfigError(
            f"An env cannot be made from a {type(source).__name__}. Pass "
            + ("" if built else "a task's name, a Task, a Simulator, a Brax or Playground env, or ")
            + "a function that builds a new gymnasium.Env, such as `lambda: gym.make(...)`."
        )
    try:
        inspect.signature(source).bind(**request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be called with the env_kwargs {request.env_kwargs}: {error}."
        ) from error
    except ValueError:  # it has no signature to check
        pass
    return functools.partial(upstream.build_mended, functools.partial(source, **request.env_kwargs))


def _construct(cls: Callable[..., Built], request: Request, **ours: int) -> Built:
    try:
        return cls(**ours, **request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be built with {''.join(f'{name} and ' for name in ours)}the "
            f"env_kwargs {request.env_kwargs}: {error}."
        ) from error
