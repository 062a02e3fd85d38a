"""`make`: from a name, a factory or an object to an `Env` on the right engine."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from surefoot.bridge.host import Device, resolve_device
from surefoot.core import masks, objects, references, spaces
from surefoot.core.errors import ConfigError, suggest, warn
from surefoot.core.machine import require_memory
from surefoot.core.references import named, names_robot
from surefoot.core.settings import coerce, whole_number
from surefoot.engines import vector
from surefoot.engines.simulator import Simulator
from surefoot.envs import catalog, factories, given, options, table, trials, upstream
from surefoot.envs.arguments import as_plain_data, name_of
from surefoot.envs.env import Env
from surefoot.envs.table import Engine, Kind, Randomize, Request
from surefoot.envs.world import Content
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

if TYPE_CHECKING:
    from mujoco import MjModel

    from surefoot.tasks.prepared import PreparedTask
    from surefoot.tasks.randomization import Randomizer


def make(
    source: object,
    num_envs: int = 1,
    *,
    engine: str = "auto",
    device: Device = "cpu",
    seed: int | None = None,
    max_episode_steps: int | None = None,
    action_repeat: int = 1,
    action_mask: bool = False,
    randomize: Randomize = None,
    requires_grad: bool = False,
    workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
) -> Env:
    """Build a batch of environments.

    Args:
        source: A Gymnasium id; a `gymnasium.Env` or a PettingZoo parallel env; the class of one, a
            function that returns one, or a list of those, one a slot;
            `"brax/..."`, `"playground/..."` or such an env object; `"surefoot/..."`, a
            robot's URDF or MJCF file, or a `Task`; a `Simulator`, or its class, which is given
            `num_envs`; a Gymnasium `VectorEnv`, an EnvPool pool or a Stable-Baselines3 `VecEnv`.
        num_envs: The number of slots. A list of factories, or a batch that is built, has its own.
            With many agents, each is a slot, and this is rounded up to whole groups.
        engine: `"serial"`, `"parallel"`, `"simd"`, `"native"`, `"jax"`, `"warp"`, `"batched"`,
            or `"auto"` to choose by rule. `"fastest"` takes `"simd"` for the v5 tasks too.
        device: Where the tensors arrive, wherever the simulator runs.
        seed: Seeds the first `reset`. Every slot gets its own stream.
        max_episode_steps: Replaces the source's limit, in simulator steps. -1 removes it.
        action_repeat: The simulator steps that one `step` takes, with their rewards summed.
        action_mask: Put the legal actions in the observation's entry `action_mask`, from the
            env's `info` or its `action_masks()`, and refuse any other.
        randomize: Model fields to redraw at every reset, or `True` for a task's own.
        requires_grad: Let observations and rewards carry gradients to earlier actions.
        workers: The processes of `parallel`, or the threads of `simd` and `native`. By default
            one a core.
        env_kwargs: Options for the simulator.
        timeout: The seconds that a worker of `parallel` may take to answer.
    """
    if engine not in (engines := [*table.CHOOSERS, *table.ENGINES]):
        raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, engines)}")
    if (timeout := coerce("timeout", timeout, float)) <= 0:
        raise ConfigError(f"timeout must be above 0 seconds, not {timeout}.")
    if not isinstance(env_kwargs, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {env_kwargs!r}.")
    if not (isinstance(randomize, Mapping | bool | None) or callable(randomize)):
        raise ConfigError(f"randomize must be a dict of model fields or True, not {randomize!r}.")
    num_envs = whole_number("num_envs", num_envs, 1)
    if isinstance(source, str | os.PathLike) and names_robot(os.fspath(source)):
        source = os.path.abspath(os.path.expanduser(source))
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
        name=named(name_of(source)),
        named=isinstance(source, str),
        num_envs=num_envs,
        engine=engine,
        device=resolve_device(device),
        seed=None if seed is None else whole_number("seed", seed, 0),
        max_episode_steps=max_episode_steps,
        action_repeat=whole_number("action_repeat", action_repeat, 1),
        action_mask=coerce("action_mask", action_mask, bool),
        randomize=randomize or None,
        requires_grad=coerce("requires_grad", requires_grad, bool),
        workers=None if workers is None else whole_number("workers", workers, 1),
        env_kwargs=options.read(source, env_kwargs or {}),
        timeout=timeout,
    )
    if given.is_built_env(source) and not request.env_kwargs:
        env = factories.from_object(source, copies := given.copies_of(source), request)
        source = copies or source
    else:
        env = _from_any(source, request)
    if request.action_mask and not masks.masked_choices(env.observation_space, env.action_space):
        env.close()
        raise ConfigError(
            f"action_mask=True reads the masks of Gymnasium and PettingZoo envs. {env.name} needs "
            "discrete actions and an observation with the entry action_mask."
        )
    if not spaces.space_nbytes(env.action_space):
        warn(
            f"The actions of {env.name} have size 0, so no policy can affect it. If it is a MuJoCo "
            "model, add actuators to it: a URDF has none."
        )
    _record(env, source, request)
    return env


@contextlib.contextmanager
def borrowed(source: object, **arguments: Any) -> Iterator[Env]:
    """An env for a while. A source that its user has built stays theirs to close."""
    env = make(source, **arguments)
    try:
        yield env
    finally:
        if factories.env_that_steps(source) is env:
            factories.release(source)
        elif not is_built_batch(source):
            env.close()


def is_built_batch(source: object) -> bool:
    """Whether the source is a batch already, which has its own size and cannot be made twice."""
    return isinstance(source, Simulator) or vector.kind_of(source) is not None


def _record(env: Env, source: object, request: Request) -> None:
    """Note in the env's spec how it was made."""
    asked = {**vars(request), "engine": env.engine, "num_envs": env.num_envs}
    del asked["name"], asked["named"], asked["device"]
    arguments, exact = as_plain_data({**asked, "source": name_of(source)})
    clone = functools.partial(_clone, source, asked | {"device": request.device})
    env._spec = dataclasses.replace(
        env._spec,
        arguments=arguments,
        rebuildable=exact and request.named,
        is_exact=exact,
        clone=None if is_built_batch(source) or given.is_built_env(source) else clone,
        code=references.where(source) or upstream.where_registered(source),
        family=table.family(env.engine),
    )


def _with_world(env: Env, layers: list[Any], attributes: bool, **others: object) -> Env:
    """For an env of which no copy is made: it may be hardware, or would have to be compiled."""
    world = Content(layers, others, attributes).world()
    env._spec = dataclasses.replace(env._spec, world=lambda _: world)
    return env


def _clone(source: object, asked: dict[str, Any], num_envs: int, /, **changes: Any) -> Env:
    num_envs = len(source) if isinstance(source, (list, tuple)) else num_envs
    workers = asked["workers"] and min(asked["workers"], num_envs)
    changes["env_kwargs"] = {**asked["env_kwargs"], **changes.get("env_kwargs", {})}
    usual: dict[str, Any] = {"num_envs": num_envs, "workers": workers, "requires_grad": False}
    return make(source, **asked | usual | changes)


def _from_any(source: object, request: Request) -> Env:
    if names_robot(source):
        task = _construct(functools.partial(catalog.shipped_task(source), source), request)
        return _from_task(cast(Task, task), request, table.choose(Kind.TASK, request))
    if isinstance(source, str):
        if source.startswith(("brax/", "playground/")):
            return _from_jax_name(source, request)
        if not source.startswith("surefoot/"):
            return _from_gymnasium_id(source, request)
        source = catalog.shipped_task(source)
    if isinstance(source, given.Copies) and not request.env_kwargs:
        return factories.from_copies(source, request)
    source = _with_env_kwargs(source, request)
    if wrap := vector.kind_of(source):
        env = table.build(Kind.VECTOR, request, wrap(source))  # type: ignore[arg-type]
        return _with_world(env, trials.layers_of(getattr(source, "envs", [source])[0]), False)
    if isinstance(source, Simulator):
        return _with_world(table.build(Kind.SIMULATOR, request, source), [source], False)
    if isinstance(source, Task):
        return _from_task(source, request, table.choose(Kind.TASK, request))
    if _is_jax_env(source):
        return _from_jax_env(source, request, request.randomize)
    return factories.from_callables(source, request)


def _with_env_kwargs(source: object, request: Request) -> object:
    """The object that a class and the `env_kwargs` describe. A factory is given them later."""
    if isinstance(source, type) and issubclass(source, Simulator):
        table.choose(Kind.SIMULATOR, request)  # which may refuse, before the slow part
        return _construct(source, request, num_envs=request.num_envs)
    if isinstance(source, type) and issubclass(source, Task) and hasattr(source, "with_options"):
        # The options that its constructor does not take go to `with_options`.
        taken, asked = inspect.getfullargspec(source), request.env_kwargs
        first = {x: asked[x] for x in asked if taken.varkw or x in taken.args + taken.kwonlyargs}
        source = _construct(source, dataclasses.replace(request, env_kwargs=first))
        request = dataclasses.replace(
            request, env_kwargs={x: asked[x] for x in asked if x not in first}
        )
    if isinstance(source, type) and (issubclass(source, Task) or _is_jax_env(source)):
        return _construct(source, request)
    if request.env_kwargs and isinstance(source, Task) and hasattr(source, "with_options"):
        return _construct(source.with_options, request)
    if request.env_kwargs and not (callable(source) or isinstance(source, (list, tuple))):
        raise ConfigError(f"{request.name} is already built. Give env_kwargs to its constructor.")
    return source


def _from_jax_name(name: str, request: Request) -> Env:
    table.choose(Kind.JAX_ENV, request)  # which may refuse, before the slow part
    env, own = catalog.build_jax_env(name, request.env_kwargs), request.randomize is True
    randomize = catalog.default_randomization(name) if own else request.randomize
    return _from_jax_env(env, request, randomize)


def _from_jax_env(source: object, request: Request, randomize: Randomize) -> Env:
    env = table.build(Kind.JAX_ENV, request, source, randomize)
    model = getattr(source, "mj_model", None) or getattr(
        getattr(source, "sys", 0), "mj_model", None
    )
    return _with_world(env, trials.layers_of(source), True, model=model, randomize=randomize)


def _from_gymnasium_id(name: str, request: Request) -> Env:
    """A v5 task runs as a `Task` where it can, and otherwise as Gymnasium's own env."""
    spec = upstream.gymnasium_spec(name)
    factory = functools.partial(upstream.build_gymnasium, spec, request.env_kwargs)
    obstacle = gymnasium_v5.obstacle(spec, request.env_kwargs)
    if not obstacle and Kind.TASK in (engine := table.choose(Kind.V5, request)).builders:
        with factory() as template:
            task = gymnasium_v5.from_env(spec, template.unwrapped, request.env_kwargs)
        task.max_episode_steps = spec.max_episode_steps
        if not (obstacle := engine.obstacle(task.model)):
            return _from_task(task, request, engine)
    alike, limit = [factory] * request.num_envs, spec.max_episode_steps
    return factories.from_factories(alike, request, limit=limit, obstacle=obstacle)


def _from_task(task: Task, request: Request, engine: Engine) -> Env:
    from surefoot.tasks.prepared import PreparedTask

    _require_no_obstacle(engine, None, request)  # MuJoCo may not even compile the model
    prepared = PreparedTask(task)
    _require_no_obstacle(engine, prepared.model, request)
    env = table.build_task(engine, request, prepared, _randomizer(prepared, request, engine))
    (as_made,) = objects.copies([prepared.task])  # which `set_attr` will not reach
    vars(as_made)["model"] = prepared.model

    def deployment_with(changed: Mapping[str, object]) -> dict[str, Any] | None:
        twin = prepared.with_copy_of(prepared.task)
        for name, value in changed.items():
            setattr(twin.task, name, value)
        found = twin.deployment()
        return found | {"action_repeat": request.action_repeat} if found else None

    def plain_copy() -> Env:
        plain = {
            "num_envs": 2,
            "workers": 1,
            "seed": 0,
            "action_repeat": 1,
            "max_episode_steps": None,
        }
        asked = dataclasses.replace(request, device=resolve_device("cpu"), **plain)  # type: ignore[arg-type]
        return table.ENGINES["native"].builders[Kind.TASK](
            asked, prepared.with_copy_of(as_made), None
        )

    env._spec = dataclasses.replace(
        env._spec,
        mirror=prepared.mirror,
        carries_over=bool(prepared.recalled),
        deployment=deployment_with({}),
        deployment_with=deployment_with,
        world=lambda _: trials.of_task(as_made, plain_copy),
        recipe=task.recipe,
        summary="" if type(task).__str__ is object.__str__ else str(task),
        scoring=dict(task.scoring),
    )
    return env


def _require_no_obstacle(engine: Engine, model: "MjModel | None", request: Request) -> None:
    if reason := engine.obstacle(model):
        raise ConfigError(f"{request.name} cannot run on the {engine.name!r} engine: {reason}.")


def _randomizer(prepared: "PreparedTask", request: Request, engine: Engine) -> "Randomizer | None":
    from surefoot.checks.randomization import check_randomizer
    from surefoot.tasks.randomization import Randomizer

    if not request.randomize:
        return None
    if callable(request.randomize):
        raise ConfigError(
            "A function given as randomize fits only Brax and Playground envs. Give the task "
            "a `randomization` method, and pass randomize=True."
        )
    how = prepared.task.randomization if request.randomize is True else request.randomize
    if not how:
        raise ConfigError(
            f"{request.name} has no randomization of its own. Pass a dict of model fields, as "
            'in {"body_mass": sf.Scale(0.8, 1.2)}.'
        )
    randomizer = Randomizer(
        how, prepared.model, engine.name, fixed_constraints=engine.fixed_constraints, task=prepared
    )
    check_randomizer(randomizer, prepared)
    return randomizer


def _is_jax_env(source: object) -> bool:
    return all(hasattr(source, name) for name in ("reset", "step", "action_size"))


def _construct(cls: Callable[..., object], request: Request, **ours: int) -> object:
    try:
        return cls(**ours, **request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be built with {''.join(f'{name} and ' for name in ours)}the "
            f"env_kwargs {request.env_kwargs}: {error}."
        ) from error
