"""Where a policy is scored or watched: in an env that it fits, and apart from any training."""

import contextlib
import json
import math
import random
from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.env_copies import copy_of
from surefoot.core import seeding, spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.env import Env, PolicyFn
from surefoot.nn.encoder import subspace

_HARMLESS = {"command_range"}
"""Entries of a task's `deployment` that change the meaning of no observation or action."""


@contextlib.contextmanager
def staged(agent_or_policy: AnyAgent | PolicyFn | None, env: Env, seed: int = 0) -> Iterator[Env]:
    """`env`, or a copy if an agent trains in it. Nothing that is done there reaches a training."""
    if not isinstance(env, Env):
        raise ConfigError(f"A policy acts in an env from surefoot.make(...), not in {env!r}.")
    if isinstance(agent_or_policy, Agent):
        cure = f"To try the policy there all the same, pass agent.session({env.num_envs})."
        require_fit(agent_or_policy, env, cure)
    with contextlib.ExitStack() as stack:
        stack.enter_context(separate_generators(seed))
        if isinstance(agent_or_policy, nn.Module):
            for module in agent_or_policy.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
        yield stack.enter_context(copy_of(env)) if env._root._trains else env


def require_fit(agent: AnyAgent, env: Env, other_cure: str = "") -> None:
    """Observations may have other bounds, as in a larger maze: they still mean the same."""
    if not env._spec.asked_for and (found := _misfits(agent, env, _same_but_for_bounds)):
        raise ConfigError(
            f"{env.name} does not fit the agent: {'; '.join(found)}. Make it, and wrap it, like "
            f"the training env. {other_cure}".rstrip()
        )


def misfits(agent: AnyAgent, env: Env) -> list[str]:
    """A phrase for each way in which `env` differs from what the agent's policy was trained for.

    It compares the observations that the actor sees, the actions, the action repeat and, where both
    tasks have one, their `deployment`: a robot's joints, gains and gait.
    """
    return _misfits(agent, env, spaces.same)


def _misfits(agent: AnyAgent, env: Env, same: Callable[[Space, Space], bool]) -> list[str]:
    seen = spaces.by_path(subspace(agent.observation_space, agent.config.actor_keys))
    given, found = spaces.by_path(env.observation_space), []
    for path, leaf in seen.items():
        what = f"the observation {path!r}" if path else "the observation"
        if path not in given:
            entries = ", ".join(map(repr, given)) if "" not in given else "a single array"
            found.append(f"it sees {what}, and the env gives {entries}")
        elif not same(leaf, given[path]):
            found.append(f"it sees {what} in {leaf}, and the env's is in {given[path]}")
    if not spaces.same(agent.action_space, env.action_space):
        own = agent.action_space
        found.append(f"it acts in {own}, and the env takes actions in {env.action_space}")
    trained = agent._training_state.describe_env()
    then, now = (x.get("action_repeat") for x in (trained["arguments"], env._spec.arguments))
    if then != now:
        found.append(f"it was trained with action_repeat={then}, and the env has {now}")
    then, now = json.loads(json.dumps([trained["deployment"], description.deployment(env)]))
    keys = [key for key in then or () if now and not _alike(then[key], now.get(key))]
    if not found and (keys := [key for key in keys if key not in _HARMLESS]):
        found.append(f"its task had another {', '.join(keys)}")
    return found


def _alike(one: Tree, other: Tree) -> bool:
    """Whether JSON values are equal, but for what another machine may round otherwise."""
    one, other = tree.paths(one), tree.paths(other)
    return one.keys() == other.keys() and all(
        math.isclose(x, y, rel_tol=1e-4, abs_tol=1e-6) if type(x) is type(y) is float else x == y
        for x, y in ((one[path], other[path]) for path in one)
    )


def _same_but_for_bounds(one: Space, other: Space) -> bool:
    if isinstance(one, Box) and isinstance(other, Box):
        return one.dtype == other.dtype and np.array_equal(one.bounded_above, other.bounded_above)
    return spaces.same(one, other)


@contextlib.contextmanager
def separate_generators(seed: int) -> Iterator[None]:
    """An env may draw from Python's and NumPy's own generators, which must not move for others."""
    python, numpy = random.getstate(), np.random.get_state()
    seed = seeding.derive(seed, "apart from training")
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
