"""`misfits`: whether a trained agent can act in another env."""

import json

from surefoot.agents.agent import AnyAgent
from surefoot.core import spaces
from surefoot.envs.env import Env
from surefoot.nn.encoder import subspace

_HARMLESS = {"command_range"}
"""Entries of a task's `deployment` that change the meaning of no observation or action."""


def misfits(agent: AnyAgent, env: Env) -> list[str]:
    """A phrase for each way in which `env` differs from what the agent's policy was trained for.

    It compares the observations that the actor sees, the actions, the action repeat and, where both
    tasks have one, their `deployment`: a robot's joints, gains and gait.
    """
    seen = spaces.by_path(subspace(agent.observation_space, agent.config.actor_keys))
    given, found = spaces.by_path(env.observation_space), []
    for path, leaf in seen.items():
        what = f"the observation {path!r}" if path else "the observation"
        if path not in given:
            entries = ", ".join(map(repr, given)) if "" not in given else "a single array"
            found.append(f"it sees {what}, and the env gives {entries}")
        elif not spaces.same(leaf, given[path]):
            found.append(f"it sees {what} in {leaf}, and the env's is in {given[path]}")
    if not spaces.same(agent.action_space, env.action_space):
        found.append(f"it acts in {agent.action_space}, and the env takes {env.action_space}")
    trained = agent._training_state.training_env.describe()
    then, now = (x.get("action_repeat") for x in (trained["arguments"], env._spec.arguments))
    if then != now:
        found.append(f"it was trained with action_repeat={then}, and the env has {now}")
    then, now = json.loads(json.dumps([trained["deployment"], env._spec.deployment]))
    keys = [key for key in then or () if now and key not in _HARMLESS and then[key] != now.get(key)]
    if keys and not found:
        found.append(f"its task had another {', '.join(keys)}")
    return found
