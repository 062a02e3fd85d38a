"""From settings to an agent, and back.

`resolve` puts the task's recipe beneath what a user gave, and `build_agent` makes the agent, with
its env. A recipe is the tuned settings for one algorithm on one task, shipped in `recipes/`.
"""

import dataclasses
import functools
import importlib
import os
import sys
import tomllib
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from surefoot.agents import registry
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.config import AgentConfig
from surefoot.algorithms import SHIPPED
from surefoot.checkpoints.file import Owner
from surefoot.core import machine
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import as_path
from surefoot.core.settings import check_names, coerce, field_types
from surefoot.envs import table
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.robots import Joystick
from surefoot.runs import config
from surefoot.runs.config import RunConfig, Settings

_ALWAYS_RESOLVED = ("steps", "device", "seed", "env_seed", "max_episode_steps", "workers")
"""Resolved settings have these keys even if nobody gave them. A study's default folder is named
by a digest of such settings, so a change here would start stored studies afresh."""
_file_modules: set[str] = set()
"""The modules that were named by their files."""
_added_folders: set[str] = set()
"""The folders that were put on `sys.path` for them and for other modules."""


def resolve(*layers: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> Settings:
    """The task's shipped recipe, or else `recipe`, overridden by each layer in turn."""
    given = config.merge(*layers)
    is_stored = "env_seed" in given  # a run's own settings are whole, and no recipe may add to them
    if recipe is None:
        recipe = {} if is_stored else recipe_for(given)
    settings = config.merge(recipe, given)
    run, algorithm = RunConfig.of(settings), algorithm_of(settings)
    check_names(settings, [*RunConfig.names(), *field_types(algorithm.Config)], "A run")
    settings |= {k: v for k, v in vars(run).items() if k in settings or k in _ALWAYS_RESOLVED}
    settings["algorithm_owner"] = registry.owner_of(algorithm)
    if is_stored and run.workers and "engine" in settings:
        settings["engine"] = table.with_workers(run.engine)
    schedules = (settings.get("lr_schedule"), settings.get("clip_schedule"))
    if "linear" in schedules and settings.get("schedule_steps") in (None, "none"):
        settings["schedule_steps"] = run.steps
    return settings


def build_agent(settings: Mapping[str, Any]) -> AnyAgent:
    """The untrained agent, with its env, that resolved settings describe."""
    algorithm, agent_config = algorithm_of(settings), build_config(settings)
    env = build_env(settings)
    try:
        return algorithm(env, agent_config, seed=settings["seed"])
    except BaseException:
        env.close()
        raise


def build_config(settings: Mapping[str, Any]) -> AgentConfig:
    ours = RunConfig.names()
    return algorithm_of(settings).Config(**{k: v for k, v in settings.items() if k not in ours})


def build_env(settings: Mapping[str, Any], **changes: Any) -> Env:
    """The env of a run, with `changes` to the arguments of `make`."""
    run = RunConfig.of(settings)
    if run.made_in_python:
        raise ConfigError(
            f"This run's env ({run.task}) or networks were built in Python, so settings cannot "
            "rebuild them. Use the script that made the run: surefoot.train resumes it."
        )
    source: object = run.task
    if is_reference(run.task):
        source = import_object(run.task, run.started_in)
    elif ":" in run.task:  # Gymnasium's module:id
        import_module(run.task.rpartition(":")[0], run.started_in)
    arguments = {name: getattr(run, name) for name in RunConfig.env_names()}
    arguments |= {"seed": run.seed if run.env_seed is None else run.env_seed, "device": run.device}
    return make(source, **arguments | changes)


def describe(agent: AnyAgent, steps: int) -> Settings:
    """The settings that would repeat an agent's run."""
    _check_setting_names(type(agent.config))
    env, state = agent.env, agent._training_state
    arguments = {name: env._spec.arguments[name] for name in RunConfig.env_names()}
    exact = config.writable(arguments)
    if not exact:  # their text is still enough to tell one run from another
        arguments["env_kwargs"] = {str(k): repr(v) for k, v in arguments["env_kwargs"].items()}
    settings = {
        "algorithm": _name_of(type(agent)),
        "algorithm_owner": registry.owner_of(type(agent)),
        "task": env.name,
        "steps": steps,
        "seed": agent.seed,
        "env_seed": env._root._seed,
        "device": _device_name(agent.device),
        **arguments,
    }
    if state.network_names or not (exact and env._spec.rebuildable):
        settings["made_in_python"] = True
    if state.started_from:
        settings["init"] = state.started_from
    return settings | dataclasses.asdict(agent.config)


def _device_name(device: torch.device) -> str:
    """With the number of a GPU that was chosen. Under `torchrun` each rank finds its own."""
    return str(device) if device.index and machine.world_size() == 1 else device.type


# Algorithms.


def algorithm_of(settings: Mapping[str, Any]) -> type[AnyAgent]:
    """The class that `module:Class` or a bare name stands for.

    A bare name that both Surefoot and a user define is Surefoot's, unless its owner is recorded.
    """
    name = coerce("algorithm", settings["algorithm"], str)
    owner = coerce("algorithm_owner", settings.get("algorithm_owner"), Owner | None)
    started_in = settings.get("started_in")
    theirs = {_name_of(cls): cls for cls in registry.defined("user")}
    known = {"surefoot": SHIPPED, "user": theirs, None: theirs | SHIPPED}[owner]
    found = import_object(name, started_in) if ":" in name else known.get(name.lower())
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


# Recipes.


@functools.cache
def recipes() -> dict[str, dict[str, Settings]]:
    """The shipped recipes, by algorithm and task. An algorithm's `default` is for every task."""
    files = sorted(Path(__file__).with_name("recipes").glob("*.toml"))
    shipped = {file.stem: tomllib.loads(file.read_text("utf-8")) for file in files}
    for tasks in shipped.values():
        for task, recipe in tasks.items():
            if like := recipe.pop("like", None):  # an earlier task, whose settings lie beneath
                tasks[task] = tasks[like] | recipe
    return shipped


def recipe_for(settings: Mapping[str, Any]) -> Settings:
    """Only a shipped algorithm has recipes, which a subclass of the same name shares."""
    run, algorithm = RunConfig.of(settings), algorithm_of(settings)
    name = _name_of(algorithm)
    tasks = recipes().get(name) if issubclass(algorithm, SHIPPED.get(name, ())) else None
    if not tasks:
        return {}
    return config.merge(tasks.get("default", {}), tasks.get(_recipe_name(run), {}))


def _recipe_name(run: RunConfig) -> str:
    """The task's name or, for a user's `Joystick`, that of the shipped one most like it."""
    if not is_reference(run.task):
        return run.task
    source = import_object(run.task, run.started_in)
    if isinstance(source, type) and issubclass(source, Joystick):
        try:
            source = source(**run.env_kwargs)
        except TypeError:  # which `make` reports
            return run.task
    if not isinstance(source, Joystick):
        return run.task
    if len(source.feet) == 2:
        return "surefoot/G1"
    terrain = run.env_kwargs.get("terrain", source.terrain)
    return "surefoot/Go1" if isinstance(terrain, str) and terrain == "flat" else "surefoot/Go1Rough"


# A user's own code, which settings name as `module:name` or `path/to/file.py:name`.


def own_path() -> list[str]:
    """`sys.path` for a new process, in which a user's `json.py` must not hide Python's."""
    return [os.path.abspath(entry) for entry in sys.path if entry not in _added_folders]


def is_reference(name: str) -> bool:
    """Whether it names a Python object, as Gymnasium's `module:Task-v0` does not."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def import_object(reference: str, started_in: str | None = None) -> object:
    where, _, name = reference.rpartition(":")
    module = import_module(where, started_in)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ConfigError(f"{where} defines no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def import_module(where: str, started_in: str | None = None) -> ModuleType:
    """Look in the folder that a run was started in, then in the current one."""
    folders = [Path(folder).absolute() for folder in (started_in, ".") if folder]
    if where.endswith(".py"):
        return _import_file(where, [folder / as_path(where) for folder in folders])
    if not where or where.startswith(".") or "/" in where:
        raise ConfigError(f"{where!r} is no module. Write module:name, or path/to/file.py:name.")
    holding = (x for x in folders if PathFinder.find_spec(where.partition(".")[0], [str(x)]))
    return _import(where, next(holding, folders[-1]), where)


def _import_file(where: str, candidates: list[Path]) -> ModuleType:
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        places = " or at ".join(dict.fromkeys(map(os.path.realpath, candidates)))
        raise ConfigError(
            f"{where} cannot be imported: there is no file at {places}. Check its name, and run "
            "from the folder that the path starts in."
        )
    name = path.stem
    if name in _file_modules and name in sys.modules and not _is_at(sys.modules[name], path):
        del sys.modules[name]  # another run's file of the same name
    module = _import(name, path.parent, where)
    if not _is_at(module, path):
        raise ConfigError(f"{where} has the name of another module, {module!r}. Rename the file.")
    _file_modules.add(name)
    return module


def _import(name: str, folder: Path, where: str) -> ModuleType:
    entry = os.path.realpath(folder)
    if name not in sys.modules:
        _added_folders.update({entry}.difference(sys.path))
        sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{where} cannot be imported: {error}. Check its name, and run from its folder."
        ) from error


def _is_at(module: ModuleType, path: Path) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path)
