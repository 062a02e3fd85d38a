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

from surefoot.agents import distributed, recipe, registry
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.config import AgentConfig
from surefoot.algorithms import SHIPPED
from surefoot.bridge.host import resolve_device
from surefoot.checkpoints.file import LATEST, Owner
from surefoot.core import machine, references, trust
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import check_names, coerce, field_types
from surefoot.envs import options, table
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.runs import config, folder, given
from surefoot.runs.config import RunConfig, Settings

_ALWAYS_RESOLVED = ("steps", "device", "seed", "env_seed", "max_episode_steps", "workers")
"""Resolved settings have these keys even if nobody gave them. A study's default folder is named
by a digest of such settings, so a change here would start stored studies afresh."""


def build(algorithm: str | type[Agent[Any, Any]], task: object, **settings: Any) -> Agent[Any, Any]:
    """The agent, with its env, that `surefoot train` makes from the same words.

    Args:
        algorithm: A name such as `"ppo"` or `"file.py:Class"`, or a subclass of `Agent`.
        task: Anything that `make` takes, or `"file.py:name"`, or an `Env`.
        **settings: Those of a config file, which override the task's recipe: the algorithm's,
            the env's such as `num_envs`, and `seed`, `device` and `init`. `train` goes by `steps`,
            `eval_every`, `eval_episodes` and `wandb`, unless it is given others. `networks` is a
            dict of your own modules or a function that returns one, `transform` is a function that
            wraps an `Env`, and a `teacher` or `demonstrations` may be objects.
    """
    return build_agent(given.as_words({"algorithm": algorithm, "task": task} | settings))


def build_agent(words: Mapping[str, Any], out: PathLike | None = None) -> AnyAgent:
    """`build`, for a run that `out` may hold already, with the recipe and weights it began with."""
    run, beneath = RunConfig.of(words), _recipe_for(words)
    is_made = isinstance(getattr(run.task, "value", None), Env)
    if is_made and (late := words.keys() & RunConfig.env_names()):
        raise ConfigError(f"This env is already made. Give {min(late)} to make, and not to build.")
    if out is not None and "env_seed" not in words:
        distributed.join(resolve_device(run.device))
        if machine.rank() == 0:  # the others need not even see the folder
            beneath = folder.own_recipe(as_path(out), words, beneath)
        beneath = distributed.from_first(beneath)
    settings = resolve(words, recipe=beneath)
    algorithm, agent_config = algorithm_of(settings), build_config(settings)
    with contextlib.ExitStack() as on_error:
        env = on_error.enter_context(build_env(settings))
        objects = given.arguments_of(words)
        objects |= {"networks": given.networks_of(run)} if run.networks else {}
        agent = algorithm(env, agent_config, seed=run.seed, **objects)
        if run.init is not None and not (out and (as_path(out) / LATEST).exists()):
            agent.warm_start(run.init)
        on_error.pop_all()
    state = agent._training_state
    state.plan = settings | {"started_in": Path(run.started_in or ".").resolve()}
    state.transform = given.value_of(run.transform)
    state.recipe = None if "env_seed" in words else beneath
    return agent


def resolve(*layers: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> Settings:
    """The task's shipped recipe, or else `recipe`, overridden by each layer in turn."""
    words = config.merge(*layers)
    settings = config.merge(_recipe_for(words) if recipe is None else recipe, words)
    run, algorithm = RunConfig.of(settings), algorithm_of(settings)
    if run.env_seed is None:  # a stored config may be a subclass of the one that is declared
        check_names(words, [*RunConfig.names(), *field_types(algorithm.Config)], "A run")
    elif run.workers:
        run.engine = table.with_workers(run.engine)
    settings |= {k: v for k, v in vars(run).items() if k in settings or k in _ALWAYS_RESOLVED}
    return settings | {"algorithm_owner": registry.owner_of(algorithm)}


def build_config(settings: Mapping[str, Any]) -> AgentConfig:
    values = {k: v for k, v in settings.items() if k not in RunConfig.names()}
    values |= dict.fromkeys(given.arguments_of(values))
    return registry.stored_config(
        algorithm_of(settings).Config, values, settings.get("config_class")
    )


def build_env(settings: Mapping[str, Any], **changes: Any) -> Env:
    """The env of a run, with `changes` to the arguments of `make`."""
    run = RunConfig.of(settings)
    arguments = {name: getattr(run, name) for name in RunConfig.env_names()}
    arguments |= {"seed": run.seed if run.env_seed is None else run.env_seed, "device": run.device}
    if not isinstance(env := given.task_of(run), Env):
        env = make(env, **arguments | changes)
    return env if run.transform is None else given.transformed(env, given.value_of(run.transform))


def read_options(settings: Mapping[str, Any], words: Sequence[str] | None) -> dict[str, Any]:
    """The words of `--env-kwargs`, as options of the settings' task."""
    return options.read_words(given.task_of(RunConfig.of(settings)), words) if words else {}


def with_options(settings: Mapping[str, Any], words: Sequence[str] | None) -> Settings:
    return config.merge(settings, {"env_kwargs": read_options(settings, words)})


# Algorithms and tasks.


def algorithm_of(settings: Mapping[str, Any]) -> type[AnyAgent]:
    """The class that `module:Class` or a bare name stands for.

    A bare name that both Surefoot and a user define is Surefoot's, unless its owner is recorded.
    """
    name = coerce("algorithm", settings["algorithm"], str)
    owner = coerce("algorithm_owner", settings.get("algorithm_owner"), Owner | None)
    theirs = {_name_of(cls): cls for cls in registry.defined("user")}
    known = {"surefoot": SHIPPED, "user": theirs, None: theirs | SHIPPED}[owner]
    found = (
        references.load(name) if ":" in name else getattr(name, "value", known.get(name.lower()))
    )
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


def _name_of(algorithm: type[AnyAgent]) -> str:
    return algorithm.__name__.lower()


def _check_setting_names(cls: type[AgentConfig]) -> None:
    if taken := [name for name in RunConfig.names() if name in field_types(cls)]:
        raise ConfigError(
            f"{cls.__name__} has a setting named {taken[0]}, which every run has too, and "
            "config.toml cannot hold both. Rename the setting."
        )


def _recipe_for(words: Mapping[str, Any]) -> Settings:
    """What `recipe.for_env` will give for the env, which needs the recipe before it is made."""
    run, algorithm = RunConfig.of(words), algorithm_of(words)
    if "env_seed" in words or not recipe.tasks_of(algorithm):  # a run's own settings are whole
        return {}
    size = run.num_envs if "num_envs" in words else None
    how = {"engine": run.engine, "env_kwargs": run.env_kwargs}
    return recipe.for_source(algorithm, given.task_of(run), size, **how)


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
    is_named = bool(state.plan) and not isinstance(run.task, given.Object)
    is_named &= not callable(run.randomize) and config.writable({"env_kwargs": run.env_kwargs})
    source = env._spec.arguments["source"] if env._spec.rebuildable else env.name
    settings = {
        "algorithm": run.algorithm if ":" in run.algorithm else _name_of(type(agent)),
        "algorithm_owner": registry.owner_of(type(agent)),
        "task": run.task if is_named else env._root.name if state.transform else source,
        "steps": steps,
        "seed": agent.seed,
        "env_seed": env._root._seed,
        "device": _device_name(agent.device),
        **arguments,
    }
    code = given.code_of(run if state.plan else dataclasses.replace(run, task_code=env._spec.code))
    has_task = is_named or env._spec.rebuildable or (code.get("task_code") and env._spec.is_exact)
    has_networks = not state.network_names or "networks" in code
    is_whole = exact and has_task and has_networks and all(code.values())
    settings |= code if is_whole else {"made_in_python": True}
    if references.has_place(settings):
        trust.remember(settings)
        settings["started_in"] = config.seen_from(path, Path(run.started_in or "."))
    if type(agent.config) is not agent.Config:
        settings["config_class"] = type(agent.config).__name__
    optional = {"init": run.init or state.started_from, "wandb": run.wandb}
    settings |= {name: value for name, value in optional.items() if value is not None}
    return settings | dataclasses.asdict(agent.config)


def _device_name(device: torch.device) -> str:
    """With the number of a GPU that was chosen. Under `torchrun` each rank finds its own."""
    return str(device) if device.index and machine.world_size() == 1 else device.type
