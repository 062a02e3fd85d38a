"""From settings to an agent, and back. Python, the command line and studies all come this way.

A user's settings lie over the task's recipe, and make an agent with its env. `describe` gives the
settings that would make that agent again.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from surefoot.agents import choices, distributed, recipe, registry
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.config import AgentConfig
from surefoot.algorithms import SHIPPED
from surefoot.bridge.host import resolve_device
from surefoot.checkpoints.file import LATEST, Owner
from surefoot.core import machine, references, trust
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import check_names, coerce, field_types
from surefoot.engines.simulator import Simulator
from surefoot.envs import options, table
from surefoot.envs.arguments import name_of
from surefoot.envs.env import Env
from surefoot.envs.make import is_built_batch, make
from surefoot.runs import config, folder
from surefoot.runs.config import RunConfig, Settings

_ALWAYS_RESOLVED = ("steps", "device", "seed", "env_seed", "max_episode_steps", "workers")
"""Resolved settings have these keys even if nobody gave them. A study's default folder is named
by a digest of such settings, so a change here would start stored studies afresh."""


def build(algorithm: str | type[Agent[Any, Any]], task: object, **settings: Any) -> Agent[Any, Any]:
    """The agent, with its env, that `surefoot train` makes from the same words.

    Args:
        algorithm: A name such as `"ppo"` or `"file.py:Class"`, or a subclass of `Agent`.
        task: Anything that `make` takes, or `"file.py:name"`.
        **settings: Those of a config file, which override the task's recipe: the algorithm's,
            the env's such as `num_envs`, and `seed`, `device` and `init`. `train` goes by `steps`,
            `eval_every`, `eval_episodes` and `wandb`, unless it is given others.
    """
    return build_agent(trust.given({"algorithm": algorithm, "task": task, **settings}))


def build_agent(words: Mapping[str, Any], out: PathLike | None = None) -> AnyAgent:
    """`build`, for a run that `out` may hold already, with the recipe and weights it began with."""
    names = {key: name_of(words[key]) for key in ("algorithm", "task") if key in words}
    run = RunConfig.of(named := config.merge({**words, **names}))
    algorithm, source = algorithm_of(words), source_of(words)
    if is_built_batch(source) or isinstance(source, list | tuple):  # which has its own size
        size = len(source) if isinstance(source, list | tuple) else getattr(source, "num_envs", 1)
        named = {"num_envs": size} | named
    beneath = None if _is_stored(words) else _recipe_for(algorithm, source, named)
    if out is not None and beneath is not None:
        distributed.join(resolve_device(run.device))
        if machine.rank() == 0:  # the others need not even see the folder
            beneath = folder.own_recipe(as_path(out), named, beneath)
        beneath = distributed.from_first(beneath)
    settings = _over_recipe(algorithm, named, beneath or {})
    run, agent_config = RunConfig.of(settings), _config(algorithm, settings)
    with contextlib.ExitStack() as on_error:
        env = on_error.enter_context(_make(source, run))
        with choices.as_stored() if run.env_seed is not None else contextlib.nullcontext():
            agent = algorithm(env, agent_config, seed=run.seed)
        if run.init is not None and not (out and (as_path(out) / LATEST).exists()):
            agent.warm_start(run.init)
        on_error.pop_all()
    state, project = agent._training_state, str(Path(run.started_in or ".").resolve())
    state.plan = settings | {
        "started_in": project,
        "made_in_python": not isinstance(words["task"], str),
    }
    state.recipe = beneath
    return agent


def resolve(*layers: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> Settings:
    """The task's shipped recipe, or else `recipe`, overridden by each layer in turn."""
    RunConfig.of(words := config.merge(*layers))
    algorithm = algorithm_of(words)
    if recipe is None:
        recipe = {} if _is_stored(words) else _recipe_for(algorithm, source_of(words), words)
    return _over_recipe(algorithm, words, recipe)


def build_config(settings: Mapping[str, Any]) -> AgentConfig:
    return _config(algorithm_of(settings), settings)


def build_env(settings: Mapping[str, Any], **changes: Any) -> Env:
    """The env of a run, with `changes` to the arguments of `make`."""
    return _make(source_of(settings), RunConfig.of(settings), **changes)


def read_options(settings: Mapping[str, Any], words: Sequence[str] | None) -> dict[str, Any]:
    """The words of `--env-kwargs`, as options of the settings' task."""
    return (
        options.read_words(source_of(settings) if "task" in settings else None, words)
        if words
        else {}
    )


def with_options(settings: Mapping[str, Any], words: Sequence[str] | None) -> Settings:
    return config.merge(settings, {"env_kwargs": read_options(settings, words)})


def _over_recipe(
    algorithm: type[AnyAgent], words: Mapping[str, Any], beneath: Mapping[str, Any]
) -> Settings:
    settings = config.merge(beneath, words)
    run = RunConfig.of(settings)
    if run.env_seed is None:  # a stored config may be a subclass of the one that is declared
        check_names(words, [*RunConfig.names(), *field_types(algorithm.Config)], "A run")
    settings |= {k: v for k, v in vars(run).items() if k in settings or k in _ALWAYS_RESOLVED}
    settings["algorithm_owner"] = registry.owner_of(algorithm)
    if _is_stored(words) and run.workers and "engine" in settings:
        settings["engine"] = table.with_workers(run.engine)
    return settings


def _config(algorithm: type[AnyAgent], settings: Mapping[str, Any]) -> AgentConfig:
    values = {k: v for k, v in settings.items() if k not in RunConfig.names()}
    return registry.stored_config(algorithm.Config, values)


def _make(source: object, run: RunConfig, **changes: Any) -> Env:
    arguments = {name: getattr(run, name) for name in RunConfig.env_names()}
    arguments |= {"seed": run.seed if run.env_seed is None else run.env_seed, "device": run.device}
    return make(source, **arguments | changes)


def _is_stored(words: Mapping[str, Any]) -> bool:
    """A run's own settings are whole, and no recipe may add to them."""
    return "env_seed" in words


# Algorithms and tasks, which Python may give as objects.


def algorithm_of(settings: Mapping[str, Any]) -> type[AnyAgent]:
    """The class that `module:Class` or a bare name stands for.

    A bare name that both Surefoot and a user define is Surefoot's, unless its owner is recorded.
    """
    name = found = settings["algorithm"]
    owner = coerce("algorithm_owner", settings.get("algorithm_owner"), Owner | None)
    if isinstance(name, str) and ":" in name:
        found = references.load(name)
    elif isinstance(name, str):
        theirs = {_name_of(cls): cls for cls in registry.defined("user")}
        known = {"surefoot": SHIPPED, "user": theirs, None: theirs | SHIPPED}[owner]
        found = known.get(name.lower())
    if found is None and owner == "user":
        raise ConfigError(
            f"This run's algorithm {name!r} is your own, and is not defined here. Name its module "
            "with --import MODULE, or run the script that made the run."
        )
    if found is None:
        raise ConfigError(
            f"There is no algorithm {name!r}. {suggest(name, SHIPPED)} Name your own as "
            "module:Class."
        )
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise ConfigError(f"{name} is not a subclass of surefoot.Agent.")
    _check_setting_names(found.Config)
    return found


def source_of(settings: Mapping[str, Any]) -> object:
    """The settings' task, as `make` takes it."""
    task = settings["task"]
    if coerce("made_in_python", settings.get("made_in_python", False), bool):
        raise ConfigError(
            f"This run's env ({task}) or networks were built in Python, so settings cannot "
            "rebuild them. Use the script that made the run: surefoot.train resumes it."
        )
    if isinstance(task, str) and ":" in task:
        return references.load(task)
    return task


def _name_of(algorithm: type[AnyAgent]) -> str:
    return algorithm.__name__.lower()


def _check_setting_names(cls: type[AgentConfig]) -> None:
    if taken := [name for name in RunConfig.names() if name in field_types(cls)]:
        raise ConfigError(
            f"{cls.__name__} has a setting named {taken[0]}, which every run has too, and "
            "config.toml cannot hold both. Rename the setting."
        )


def _recipe_for(algorithm: type[AnyAgent], source: Any, words: Settings) -> Settings:
    """What `recipe.for_env` will give for the env, which needs the recipe before it is made."""
    run = RunConfig.of(words)
    size = run.num_envs if "num_envs" in words else None
    if not (recipe.tasks_of(algorithm) and _needs_sample(source, run)):
        return recipe.for_task(algorithm, source if isinstance(source, str) else "", size)
    one = source[0] if isinstance(source, list | tuple) and source else source
    with make(one, engine=run.engine, env_kwargs=run.env_kwargs) as sample:
        return recipe.for_sample(algorithm, sample, size)


def _needs_sample(source: object, run: RunConfig) -> bool:
    """Whether only an env of this source can tell its recipe, as for a factory or a robot."""
    if isinstance(source, str):
        return source.startswith("surefoot/") and bool(run.env_kwargs)
    is_simulator = isinstance(source, type) and issubclass(source, Simulator)
    return not (is_simulator or is_built_batch(source) or hasattr(source, "action_size"))


# From an agent to its settings.


def plan_of(agent: AnyAgent) -> RunConfig:
    """What `train` does unless it is told otherwise: as `build` was told, or else the recipe."""
    names = {"algorithm": _name_of(type(agent)), "task": agent.env.name}
    plan = agent._training_state.plan or recipe.for_env(type(agent), agent.env) | names
    run = RunConfig.of(plan)
    if run.eval_every is None and "eval_every" in plan:  # switched off, as on resuming
        run.eval_episodes = RunConfig.eval_episodes
    return run


def describe(agent: AnyAgent, steps: int, path: Path = Path()) -> Settings:
    """The `config.toml` of an agent that is to train in `path`, whose code is then trusted."""
    _check_setting_names(type(agent.config))
    env, state, run = agent.env, agent._training_state, plan_of(agent)
    arguments = {name: env._spec.arguments[name] for name in RunConfig.env_names()}
    exact = config.writable(arguments)
    if not exact:  # their text is still enough to tell one run from another
        arguments["env_kwargs"] = {str(k): repr(v) for k, v in arguments["env_kwargs"].items()}
    is_named = bool(state.plan) and not run.made_in_python and not callable(run.randomize)
    is_named &= config.writable({"env_kwargs": run.env_kwargs})
    settings = {
        "algorithm": run.algorithm if ":" in run.algorithm else _name_of(type(agent)),
        "algorithm_owner": registry.owner_of(type(agent)),
        "task": run.task if is_named else env.name,
        "steps": steps,
        "seed": agent.seed,
        "env_seed": env._root._seed,
        "device": _device_name(agent.device),
        **arguments,
    }
    if state.network_names or not (exact and (is_named or env._spec.rebuildable)):
        settings["made_in_python"] = True
    if ":" in settings["algorithm"] + settings["task"]:
        trust.remember(settings)
        settings["started_in"] = config.seen_from(path, Path(run.started_in or "."))
    optional = {"init": run.init or state.started_from, "wandb": run.wandb}
    settings |= {name: value for name, value in optional.items() if value is not None}
    return settings | dataclasses.asdict(agent.config)


def _device_name(device: torch.device) -> str:
    """With the number of a GPU that was chosen. Under `torchrun` each rank finds its own."""
    return str(device) if device.index and machine.world_size() == 1 else device.type
