"""Recipes: the tuned settings for one algorithm on one task, which are shipped in `recipes/`.

A recipe is a table like a config file's. It holds the algorithm's settings, and also the run's,
such as `steps` and `num_envs`.
"""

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

_RUN_SETTINGS = (
    "steps",
    "num_envs",
    "max_episode_steps",
    "action_repeat",
    "requires_grad",
    "env_kwargs",
)
_SHORTEST_ROLLOUT = 16
"""Advantages need some steps to look ahead, however many envs there are."""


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
    recipe = for_env(algorithm, env)
    return algorithm.Config(**{name: x for name, x in recipe.items() if name not in _RUN_SETTINGS})


def for_env(algorithm: type, env: Env) -> Recipe:
    """The recipe for an env that is already made."""
    repeat = env._spec.arguments.get("action_repeat", 1)
    return suited_to(env, for_task(algorithm, task_of(env), env.num_envs, repeat))


def task_of(env: Env) -> str:
    """The name of the task whose recipe an env takes, through any transforms."""
    return env._spec.recipe or env._root.name.rpartition(":")[2]


def for_task(algorithm: Any, task: str, num_envs: int | None, action_repeat: int | None) -> Recipe:
    """The recipe for a task's name, with these settings of the env if they are not None."""
    if (ancestor := _tuned_ancestor(algorithm)) is None:
        return {}
    tasks = tasks_of(ancestor)
    recipe = tasks["default"] | tasks.get(task, {})
    if task in tasks and num_envs:
        recipe |= _for_size(recipe, ancestor.Config, num_envs)
    if "action_repeat" in recipe and action_repeat:  # the same horizons, in simulated time
        longer, gamma = action_repeat / recipe["action_repeat"], ancestor.Config.gamma
        recipe["gamma"] = recipe.get("gamma", gamma) ** longer
        recipe["stagger_steps"] = round(recipe.get("stagger_steps", 0) / longer)
    added = [cls for cls in algorithm.Config.__mro__ if cls not in ancestor.Config.__mro__]
    inherited = field_types(algorithm.Config).keys() - {x for cls in added for x in vars(cls)}
    return {name: x for name, x in recipe.items() if name in inherited or name in _RUN_SETTINGS}


def suited_to(env: Env, recipe: Recipe) -> Recipe:
    """Less what needs something that this env lacks, as a wrapped or a lopsided one may."""
    entries = set(env.observation_space) if isinstance(env.observation_space, Dict) else set()
    possible = {
        "actor_keys": entries.issuperset(recipe.get("actor_keys", ())),
        "critic_keys": entries.issuperset(recipe.get("critic_keys", ())),
        "her": entries.issuperset(("achieved_goal", "desired_goal")),
        "symmetry": not isinstance(env._spec.mirror, str),
    }
    return {name: value for name, value in recipe.items() if possible.get(name, True)}


def _tuned_ancestor(algorithm: type) -> Any:
    """The nearest of its classes that has recipes, or None."""
    ours = [cls for cls in algorithm.__mro__ if registry.owner_of(cls) == "surefoot"]
    return next((cls for cls in ours if cls.__name__.lower() in shipped()), None)


def _for_size(recipe: Recipe, defaults: Any, num_envs: int) -> Recipe:
    """What keeps the env steps for each update about as they were tuned, with so many envs.

    Settings are only doubled and halved, so that those which must divide others still do.
    """
    doublings = round(math.log2(num_envs / recipe["num_envs"]))
    if not doublings or recipe.get("requires_grad"):  # whose `n_steps` is a gradient's reach
        return {}
    if hasattr(defaults, "gradient_steps"):
        names = (
            ["train_freq", "gradient_steps"] if doublings > 0 else ["gradient_steps", "train_freq"]
        )
        lowered, raised = (recipe.get(name, getattr(defaults, name)) for name in names)
        for _ in range(abs(doublings)):
            lowered, raised = (lowered, 2 * raised) if lowered % 2 else (lowered // 2, raised)
        return dict(zip(names, (lowered, raised), strict=True))
    steps = recipe.get("n_steps", defaults.n_steps) * 2 ** max(0, -doublings)
    for _ in range(doublings):
        if steps % 2 == 0 and steps // 2 >= _SHORTEST_ROLLOUT:
            steps //= 2
    return {"n_steps": steps}
