"""`evaluate`: how well a policy does."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.prediction import device_of
from surefoot.bridge import host
from surefoot.core import seeding
from surefoot.core.errors import ConfigError, warn
from surefoot.core.records import Act
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.envs.env import Env, PolicyFn
from surefoot.nn import Policy
from surefoot.nn.streams import Stream

_SUSPICIOUSLY_LONG = 100_000


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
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
    owed = (episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    played: list[list[tuple[float, int]]] = [[] for _ in owed]
    obs = env.reset(seed)
    with Stream(seeding.derive(seeding.resolve(seed), "evaluation"), device):
        for count in itertools.count(1):
            if not owed.any():
                break
            if count == _SUSPICIOUSLY_LONG and not any(played):
                warn(
                    f"No episode of {env.name} has ended in {count:,} steps. If it has no step "
                    "limit, evaluation may never end: make it with max_episode_steps."
                )
            step = env.step(policy(obs))
            obs, ended = step.obs, np.flatnonzero(host.to_host(step.done) & (owed > 0))
            if len(ended):
                returns = host.to_host(step.info["episode_return"])
                lengths = host.to_host(step.info["step_count"])
                for slot in ended:
                    played[slot].append((float(returns[slot]), int(lengths[slot])))
                owed[ended] -= 1
    env.check()
    results = [episode for slot in played for episode in slot]
    return Evaluation([total for total, _ in results], [length for _, length in results])


def as_policy(
    agent_or_policy: AnyAgent | PolicyFn, env: Env, deterministic: bool
) -> tuple[PolicyFn, torch.device]:
    """A function from the env's observations to actions, and the device that it computes on."""
    if isinstance(agent_or_policy, Agent):
        predict = functools.partial(agent_or_policy.predict, deterministic=deterministic)
        return predict, device_of(agent_or_policy.policy)
    if not callable(agent_or_policy):
        raise ConfigError(f"Pass an agent or a function of observations, not {agent_or_policy!r}.")
    fn, device = agent_or_policy, env.device
    if isinstance(fn, nn.Module) and any(True for _ in fn.parameters()):
        device = device_of(fn)
    if isinstance(fn, Policy):
        fn = functools.partial(fn, deterministic=deterministic)

    def policy(obs: Tree) -> Tree:
        action = fn(host.move(obs, device))
        return action.action if isinstance(action, Act) else action

    return policy, device
