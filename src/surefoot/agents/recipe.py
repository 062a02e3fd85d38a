"""Recipes: tuned settings for one algorithm on one task, with the run's, such as `steps`."""

import functools
import math
import tomllib
from pathlib import Path
from typing import Any

from gymnasium.spaces import Dict

from surefoot.agents import registry
from surefoot.agents.config import AgentConfig
from surefoot.core.settings import field_types
from surefoot.envs.env import Env

Recipe = dict[str, Any]


@functools.cache
def shipped() -> dict[str, dict[str, Recipe]]:
    """The recipes, by algorithm and task. An algorithm's `default` is for every task."""
    files = sorted(Path(__file__).with_name("recipes").glob("*.toml"))
    recipes = {file.stem: tomllib.loads(file.read_text("utf-8")) for file in files}
    for tasks in recipes.values():
        for task, recipe in tasks.items():
            if like := recipe.pop("like", None):  # an earlier task, whose settings lie beneath
                tasks[task] = tasks[like] | recipe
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
    return for_sample(algorithm, env, env.num_envs)


def for_sample(algorithm: type, env: Env, num_envs: int | None) -> Recipe:
    """The recipe for envs like this one, less what needs something that a wrapped env may lack."""
    recipe = for_task(algorithm, env._spec.recipe or env._root.name, num_envs)
    entries = set(env.observation_space) if isinstance(env.observation_space, Dict) else set()
    possible = {x: entries.issuperset(recipe.get(x, ())) for x in ("actor_keys", "critic_keys")}
    possible |= {"her": "desired_goal" in entries, "symmetry": type(env._spec.mirror) is not str}
    return {name: value for name, value in recipe.items() if possible.get(name, True)}


def for_task(algorithm: Any, task: str, num_envs: int | None) -> Recipe:
    """The recipe for a task's name, less the defaults that a subclass's own config changes."""
    if (ancestor := _tuned_ancestor(algorithm)) is None:
        return {}
    tasks, task = tasks_of(ancestor), task.rpartition(":")[2]
    recipe = tasks["default"] | tasks.get(task, {})
    if task in tasks and num_envs and not recipe.get("requires_grad"):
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
