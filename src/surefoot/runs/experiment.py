"""A run described by settings: the flat table of `config.toml`, of recipes and of the flags."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from surefoot.agents import registry
from surefoot.agents.agent import Agent, AnyAgent, state_of
from surefoot.agents.config import AgentConfig
from surefoot.algorithms import SHIPPED
from surefoot.checkpoints.content import Owner
from surefoot.checkpoints.migrations import FIRST_ALGORITHMS
from surefoot.core import ranks, settings
from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import as_path
from surefoot.engines import table
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.robots import Joystick
from surefoot.runs import imports, tables
from surefoot.runs.folder import WATCHING

ENV_KEYS = (
    "num_envs",
    "engine",
    "max_episode_steps",
    "action_repeat",
    "randomize",
    "requires_grad",
    "workers",
    "timeout",
    "env_kwargs",
)
RUN_KEYS = (
    "algorithm",
    "algorithm_owner",
    "task",
    "steps",
    "seed",
    "env_seed",
    "device",
    "made_in_python",
    "started_in",
    *ENV_KEYS,
)
OPTIONS = (*WATCHING, "init")
"""More keys of a run, unless its algorithm has a setting of that name."""
_KINDS = {"num_envs": int, "action_repeat": int, "eval_every": int | None, "eval_episodes": int}
"""Read early, so that `1k` and `1000` are one experiment."""


def read_config(path: Path) -> dict[str, Any]:
    """A file of settings. The folder that it names for a user's code is seen from the file."""
    layer = tables.read(path)
    if "started_in" in layer:
        folder = as_path(settings.coerce("started_in", layer["started_in"], str))
        layer["started_in"] = str((as_path(path).resolve().parent / folder).resolve())
    return layer


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Each layer overrides those before it, and `env_kwargs` option by option."""
    merged: dict[str, Any] = {"env_kwargs": {}}
    for layer in layers:
        options = layer.get("env_kwargs", {})
        if not isinstance(options, dict):
            raise ConfigError(f"env_kwargs must be a table of options, not {options!r}.")
        if "seed" in layer and "env_seed" in merged:
            merged["env_seed"] = None  # a new seed is a new seed for the env too
        if "algorithm" in layer:
            merged.pop("algorithm_owner", None)
        if any(":" in str(layer.get(key)) for key in ("algorithm", "task")):
            merged.pop("started_in", None)
        merged |= {**layer, "env_kwargs": merged["env_kwargs"] | options}
    return merged


def resolve(*layers: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The task's shipped recipe, or else `recipe`, overridden by each layer in turn."""
    given = merge(*layers)
    if "algorithm" not in given or "task" not in given:
        raise ConfigError("Name an algorithm and a task, as in: surefoot train ppo CartPole-v1")
    algorithm, task = algorithm_of(given), settings.coerce("task", given["task"], str)
    recipes = _recipes_of(algorithm)
    if "env_seed" in given:  # a run's own settings are whole, and a recipe must add nothing to them
        recipes = {}
    defaults = {"steps": 1_000_000, "device": "cpu"}
    own = recipes and (recipe or recipes.get(task) or recipes.get(_robot_like(task, given), {}))
    merged = merge(defaults, recipes.get("default", {}), own, given)
    known = [*RUN_KEYS, *OPTIONS, *settings.field_types(algorithm.Config)]
    settings.check_names(merged, known, "A run")
    merged["algorithm_owner"] = registry.owner_of(algorithm)
    merged["steps"] = settings.whole_number("steps", merged["steps"], 1)
    for key in ("seed", "env_seed", "max_episode_steps", "workers"):
        merged[key] = settings.coerce(key, merged.get(key), int | None)
    for key in merged.keys() & _KINDS.keys() - settings.field_types(algorithm.Config).keys():
        merged[key] = settings.coerce(key, merged[key], _KINDS[key])
    if merged["workers"] and "engine" in merged and "env_seed" in given:
        merged["engine"] = table.with_workers(merged["engine"])
    schedules = (merged.get("lr_schedule"), merged.get("clip_schedule"))
    if "linear" in schedules and merged.get("schedule_steps") in (None, "none"):
        merged["schedule_steps"] = merged["steps"]
    return merged


def build_agent(run: Mapping[str, Any]) -> AnyAgent:
    """The untrained agent, with its env, that resolved settings describe."""
    algorithm, config = algorithm_of(run), build_config(run)
    env = build_env(run)
    try:
        return algorithm(env, config, seed=run["seed"])
    except BaseException:
        env.close()
        raise


def build_config(run: Mapping[str, Any]) -> AgentConfig:
    algorithm = algorithm_of(run)
    ours = {*RUN_KEYS, *options_in(run, algorithm)}
    return algorithm.Config(**{key: value for key, value in run.items() if key not in ours})


def options_in(run: Mapping[str, Any], algorithm: type[AnyAgent]) -> dict[str, Any]:
    theirs = settings.field_types(algorithm.Config)
    return {key: run[key] for key in OPTIONS if key in run and key not in theirs}


def build_env(run: Mapping[str, Any], **changes: Any) -> Env:
    if run.get("made_in_python"):
        raise ConfigError(
            f"This run's env ({run['task']}) or networks were built in Python, so settings cannot "
            "rebuild them. Use the script that made the run: surefoot.train resumes it."
        )
    arguments = {key: run[key] for key in ENV_KEYS if key in run}
    if isinstance(arguments.get("randomize"), str):
        arguments["randomize"] = settings.coerce("randomize", arguments["randomize"], bool | None)
    seed = run["seed"] if run["env_seed"] is None else run["env_seed"]
    source = run["task"]
    if imports.is_reference(source):
        source = imports.import_object(source, run.get("started_in"))
    elif ":" in source:  # Gymnasium's module:id
        imports.import_module(source.rpartition(":")[0], run.get("started_in"))
    return make(source, **{**arguments, "seed": seed, "device": run["device"], **changes})


def describe(agent: AnyAgent, steps: int) -> dict[str, Any]:
    """The settings that would repeat an agent's run."""
    env = agent.env
    arguments = {key: env._arguments[key] for key in ENV_KEYS}
    exact = tables.writable(arguments)
    if not exact:  # still enough to tell one run from another
        arguments["env_kwargs"] = {str(k): repr(v) for k, v in arguments["env_kwargs"].items()}
    run = {
        "algorithm": algorithm_name(type(agent)),
        "algorithm_owner": registry.owner_of(type(agent)),
        "task": env.name,
        "steps": steps,
        "seed": agent.seed,
        "env_seed": env._root._seed,
        "device": _device_name(agent.device),
        **arguments,
    }
    if state_of(agent).network_names or not (exact and env._rebuildable):
        run["made_in_python"] = True
    if state_of(agent).started_from:
        run["init"] = state_of(agent).started_from
    return run | dataclasses.asdict(agent.config)


def algorithm_of(run: Mapping[str, Any]) -> type[AnyAgent]:
    owner = settings.coerce("algorithm_owner", run.get("algorithm_owner"), Owner | None)
    name = settings.coerce("algorithm", run["algorithm"], str)
    return find_algorithm(name, owner, run.get("started_in"))


def find_algorithm(
    name: str, owner: Owner | None = None, started_in: str | None = None
) -> type[AnyAgent]:
    """The class that `module:Class` or a bare name stands for.

    Where no `owner` is given, a bare name is a user's if they have defined it, so that shipping an
    algorithm takes no name from anyone. Only the first release's four are always ours.
    """
    if owner is None and name.lower() in map(str.lower, FIRST_ALGORITHMS):
        owner = "surefoot"
    theirs = {algorithm_name(cls): cls for cls in registry.defined("user")}
    known = {"surefoot": SHIPPED, "user": theirs, None: SHIPPED | theirs}[owner]
    found = imports.import_object(name, started_in) if ":" in name else known.get(name.lower())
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
    return found


def algorithm_name(cls: type[AnyAgent]) -> str:
    return cls.__name__.lower()


def _robot_like(task: str, run: Mapping[str, Any]) -> str:
    """For any `Joystick`, the shipped one that is most like it. Other tasks keep their name."""
    if not imports.is_reference(task):
        return task
    source = imports.import_object(task, run.get("started_in"))
    if isinstance(source, type) and issubclass(source, Joystick):
        try:
            source = source(**run["env_kwargs"])
        except TypeError:  # which `make` reports
            return task
    if not isinstance(source, Joystick):
        return task
    if len(source.feet) == 2:
        return "surefoot/G1"
    terrain = run["env_kwargs"].get("terrain", source.terrain)
    return "surefoot/Go1" if isinstance(terrain, str) and terrain == "flat" else "surefoot/Go1Rough"


def _recipes_of(cls: type[AnyAgent]) -> dict[str, Any]:
    """Those of a shipped algorithm, which a subclass of the same name shares."""
    name = algorithm_name(cls)
    return tables.recipes().get(name, {}) if issubclass(cls, SHIPPED.get(name, ())) else {}


def _device_name(device: torch.device) -> str:
    """With the number of a GPU that was chosen. Under `torchrun` each rank finds its own."""
    return str(device) if device.index and ranks.world_size() == 1 else device.type
