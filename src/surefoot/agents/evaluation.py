"""`evaluate` and `misfits`: how well a policy does in an env, and whether it can act there."""

import itertools
import json
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from surefoot.agents.acting import Session, device_of
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.metrics import REWARD, Averages, Episode, EpisodeTracker
from surefoot.core import seeding, spaces
from surefoot.core.errors import ConfigError, warn
from surefoot.core.records import Act
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.envs import restarts
from surefoot.envs.env import Env, PolicyFn
from surefoot.nn import Policy
from surefoot.nn.encoder import subspace
from surefoot.nn.streams import Stream

_SUSPICIOUSLY_LONG = 100_000
_HARMLESS = {"command_range"}
"""Entries of a task's `deployment` that change the meaning of no observation or action."""


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode, and what else they showed."""

    returns: list[float]
    lengths: list[int]
    info: dict[str, float]
    """The mean over the episodes' steps of each `info` entry that has one number a slot."""
    success_rate: float | None
    """The share whose last `success` or `is_success` was true. None if the env reports neither."""
    terminated: float
    """The share that reached a terminal state. For a robot, those are its falls."""

    @property
    def mean(self) -> float:
        """The mean of the episodes' returns."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the episodes' returns."""
        return float(np.std(self.returns))


@torch.no_grad()
def evaluate(
    agent_or_policy: AnyAgent | PolicyFn,
    env: Env,
    episodes: int = 10,
    *,
    seed: int | None = 0,
    deterministic: bool = True,
) -> Evaluation:
    """Reset `env` and run `episodes` whole episodes.

    Each slot plays a share that is fixed beforehand. Taking the first episodes to end would favour
    short ones. Returns are the env's own, before any reward transform.
    """
    episodes = whole_number("episodes", episodes, 1)
    policy, device = as_policy(agent_or_policy, env, deterministic)
    own = agent_or_policy._training_state.env if isinstance(agent_or_policy, Agent) else None
    if env._spec.carries_over and own is not None and own._root is env._root:
        warn(
            f"Evaluating in the env that the agent trains in changes what {env.name} carries "
            "between episodes, such as its curriculum's levels. Evaluate in another env."
        )
    remaining = (episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    played: list[list[Episode]] = [[] for _ in remaining]
    tracker, averages = EpisodeTracker(), Averages()
    obs, forget = env.reset(seed), restarts.reset_of(policy)
    restarts.tell(forget, torch.ones(env.num_envs, dtype=torch.bool, device=env.device))
    with Stream(seeding.derive(seeding.resolve(seed), "evaluation"), device):
        for count in itertools.count(1):
            if not remaining.any():
                break
            if count == _SUSPICIOUSLY_LONG and not any(played):
                warn(
                    f"No episode of {env.name} has ended in {count:,} steps. If it has no step "
                    "limit, evaluation may never end: make it with max_episode_steps."
                )
            step = env.step(policy(obs))
            restarts.tell(forget, step.done)
            obs, (sums, ended) = step.obs, tracker.summarize(step, remaining > 0)
            averages.merge(sums)
            for episode in ended:
                played[episode.slot].append(episode)
                remaining[episode.slot] -= 1
    env.check()
    results = [episode for slot in played for episode in slot]
    info = {k: v for k, v in averages.means().items() if k != REWARD and not math.isnan(v)}
    successes = sum(episode.success for episode in results)
    return Evaluation(
        returns=[episode.total_reward for episode in results],
        lengths=[episode.length for episode in results],
        info={name.removeprefix("info/"): value for name, value in info.items()},
        success_rate=successes / episodes if tracker.reports_success else None,
        terminated=sum(episode.terminated for episode in results) / episodes,
    )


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
    trained = agent._training_state.describe_env()
    then, now = (x.get("action_repeat") for x in (trained["arguments"], env._spec.arguments))
    if then != now:
        found.append(f"it was trained with action_repeat={then}, and the env has {now}")
    then, now = json.loads(json.dumps([trained["deployment"], env._spec.deployment]))
    keys = [key for key in then or () if now and key not in _HARMLESS and then[key] != now.get(key)]
    if keys and not found:
        found.append(f"its task had another {', '.join(keys)}")
    return found


def as_policy(
    agent_or_policy: AnyAgent | PolicyFn, env: Env, deterministic: bool
) -> tuple[PolicyFn, torch.device]:
    """A function from the env's observations to actions, which keeps any `reset`, and the device
    that it computes on."""
    if isinstance(agent_or_policy, Agent):
        session = Session(agent_or_policy, env.num_envs, deterministic)
        return session, device_of(agent_or_policy.policy)
    if not callable(agent_or_policy):
        raise ConfigError(f"Pass an agent or a function of observations, not {agent_or_policy!r}.")
    fn, device = agent_or_policy, env.device
    if isinstance(fn, nn.Module) and any(True for _ in fn.parameters()):
        device = device_of(fn)
    options = {"deterministic": deterministic} if isinstance(fn, Policy) else {}

    def act(obs: Tree) -> Tree:
        action = fn(obs, **options)
        return action.action if isinstance(action, Act) else action

    return restarts.OnDevice(act, restarts.reset_of(fn), device), device
