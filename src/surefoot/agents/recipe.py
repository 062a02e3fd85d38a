"""Recipes: tuned settings for one algorithm on one task, with the run's, such as `steps`."""

import functools
import math
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from surefoot.agents import registry
from surefoot.agents.config import AgentConfig
from surefoot.core import spaces
from surefoot.core.references import names_robot
from surefoot.core.seeding import separate_generators
from surefoot.core.settings import field_types
from surefoot.engines.simulator import Simulator
from surefoot.envs import table
from surefoot.envs.env import Env
from surefoot.envs.games import offers_mask
from surefoot.envs.given import can_multiply, copies_of, is_built_env
from surefoot.envs.make import borrowed, is_built_batch
from surefoot.nn.encoder import is_image
from surefoot.tasks.task import Task

Recipe = dict[str, Any]

_IMAGES, _CHOICES, _OTHER = "any with images", "any with choices", "any other"
"""A task with no recipe of its own gets the first of these that fits it and exists."""
_OF_THE_POLICY = ["net_arch", "activation", "normalize_observations", "actor_keys", "symmetry"]
_OF_THE_POLICY += ["action_repeat", "max_episode_steps"]


@functools.cache
def shipped() -> dict[str, dict[str, Recipe]]:
    """The recipes, by algorithm and task. An algorithm's `default` is for every task."""
    files = sorted(Path(__file__).with_name("recipes").glob("*.toml"))
    recipes = {file.stem: tomllib.loads(file.read_text("utf-8")) for file in files}
    for tasks in recipes.values():
        for task, recipe in tasks.items():
            if like := recipe.pop("like", None):  # an earlier task, whose settings lie beneath
                tasks[task] = tasks[like] | recipe
    for task, recipe in recipes["ppo"].items():  # so that PPO can go on from a cloned policy
        recipes["bc"].setdefault(task, {x: recipe[x] for x in _OF_THE_POLICY if x in recipe})
    return recipes


def tasks_of(algorithm: type) -> dict[str, Recipe]:
    """An algorithm's recipes, by task."""
    ancestor = _tuned_ancestor(algorithm)
    return shipped()[ancestor.__name__.lower()] if ancestor else {}


def config_for(algorithm: Any, env: Env) -> AgentConfig:
    """The config of an agent that was given none."""
    recipe, names = for_env(algorithm, env), field_types(algorithm.Config)
    return algorithm.Config(**{name: x for name, x in recipe.items() if name in names})


def for_env(algorithm: type, env: Env) -> Recipe:
    """The recipe of an env's task, for its size."""
    return _for_sample(algorithm, env, env.num_envs)


def for_source(algorithm: type, source: Any, size: int | None, **arguments: Any) -> Recipe:
    """What `for_env` will give for an env of this source and size, which is yet to be made with
    these arguments of `make`. It also says whether to make it with `action_mask`."""
    if isinstance(source, Env):
        return for_env(algorithm, source)
    if not (tasks := tasks_of(algorithm)):
        return {}
    if is_built_batch(source):  # which keeps its own size
        own_size = getattr(source, "num_envs", None)
        return for_task(algorithm, _kind_of(source, tasks), own_size) | {"num_envs": 1}
    if Simulator in getattr(source, "__mro__", ()) or hasattr(source, "action_size"):
        return for_task(algorithm, _kind_of(source, tasks), size)  # these are dear to build
    is_task = isinstance(source, Task) or Task in getattr(source, "__mro__", ())
    if isinstance(source, str):
        is_task = names_robot(source) or source.startswith("surefoot/")
        varies = names_robot(source) or (is_task and arguments.get("env_kwargs"))
        is_known = is_task or source in tasks or source.startswith(("brax/", "playground/"))
        if is_known and not varies:
            return for_task(algorithm, source, size)
        arguments["engine"] = arguments.get("engine", "auto") if is_task else "serial"
    elif isinstance(source, list | tuple) and source:
        source, size = source[0], len(source)
    elif is_built_env(source):
        size, source = size or (None if can_multiply(source) else 1), copies_of(source) or source
    if is_task and arguments.get("engine", "auto") in (*table.CHOOSERS, "simd"):
        arguments["engine"] = "native"
    # Only an env can tell which task a factory makes, or which robot's recipe suits it.
    with separate_generators(0), borrowed(source, **arguments) as sample:
        recipe = _for_sample(algorithm, sample, size) | ({"num_envs": size} if size else {})
        return recipe | ({"action_mask": True} if any(sample._visit(offers_mask)) else {})


def _for_sample(algorithm: type, env: Env, num_envs: int | None) -> Recipe:
    """The recipe for envs like this one, less what needs something that a wrapped env may lack."""
    task, tasks = (env._spec.recipe or env._root.name).rpartition(":")[2], tasks_of(algorithm)
    recipe = for_task(algorithm, task if task in tasks else _kind_of(env, tasks), num_envs)
    entries = set(env.observation_space) if isinstance(env.observation_space, Dict) else set()
    possible = {x: entries.issuperset(recipe.get(x, ())) for x in ("actor_keys", "critic_keys")}
    possible |= {"her": "desired_goal" in entries, "symmetry": type(env._spec.mirror) is not str}
    possible["n_steps"] = not (possible["her"] and "gradient_steps" in recipe)  # as hindsight needs
    return {name: value for name, value in recipe.items() if possible.get(name, True)}


def _kind_of(env: object, tasks: Container[str]) -> str:
    """Which general recipe suits anything that has a slot's spaces, or lacks them."""
    seen, actions = (
        getattr(env, f"single_{name}", getattr(env, name, None))
        for name in ("observation_space", "action_space")
    )
    leaves = spaces.by_path(seen).values() if isinstance(seen, Space) else ()
    fits = {
        _IMAGES: any(map(is_image, leaves)),
        _CHOICES: isinstance(actions, Discrete | MultiDiscrete),
    }
    return next((kind for kind in fits if fits[kind] and kind in tasks), _OTHER)


def for_task(algorithm: Any, task: str, num_envs: int | None) -> Recipe:
    """The recipe for a task's name, less the defaults that a subclass's own config changes."""
    if (ancestor := _tuned_ancestor(algorithm)) is None:
        return {}
    tasks = tasks_of(ancestor)
    own = tasks.get(task, tasks.get(_OTHER))
    recipe = tasks["default"] | (own or {})
    if own and num_envs and "num_envs" in recipe and not recipe.get("requires_grad"):
        recipe |= _for_size(vars(ancestor.Config()) | recipe, num_envs)
    added = [cls for cls in algorithm.Config.__mro__ if cls not in ancestor.Config.__mro__]
    return {name: x for name, x in recipe.items() if not any(name in vars(c) for c in added)}


def _tuned_ancestor(algorithm: type) -> Any:
    """The nearest of its classes that has recipes, or None."""
    ours = [cls for cls in algorithm.__mro__ if registry.owner_of(cls) == "surefoot"]
    return next((cls for cls in ours if cls.__name__.lower() in shipped()), None)


def _for_size(tuned: Recipe, num_envs: int) -> Recipe:
    """What keeps the env steps for each update about as they were tuned, with so many envs."""
    more = 2 ** round(math.log2(num_envs / tuned["num_envs"]))
    if "gradient_steps" not in tuned:  # advantages need some steps to look ahead
        return {"n_steps": max(16, round(tuned["n_steps"] / more))}
    if more < 1:
        return {"train_freq": round(tuned["train_freq"] / more)}
    return {"gradient_steps": tuned["gradient_steps"] * more}
