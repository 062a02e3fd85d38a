"""`evaluate`: how well a policy does in an env."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from surefoot.agents.acting import Session, device_of
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.metrics import REWARD, Averages, Episode, EpisodeTracker, require_sound
from surefoot.agents.staging import staged
from surefoot.core import seeding
from surefoot.core.errors import ConfigError, warn
from surefoot.core.records import Act
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.envs import restarts
from surefoot.envs.env import Env, PolicyFn
from surefoot.nn import Policy
from surefoot.nn.streams import Stream

_SUSPICIOUSLY_LONG = 100_000


@dataclass(frozen=True)
class Evaluation:
    """The return and the length of each episode, and what else they showed."""

    returns: list[float]
    """That of an episode whose simulation diverged is minus infinity, so diverging never pays."""
    lengths: list[int]
    info: dict[str, float]
    """The mean over the episodes' steps of each `info` entry that has one number a slot."""
    success_rate: float | None
    """The share whose last `success` or `is_success` was true. None if the env reports neither."""
    terminated: float
    """The share that reached a terminal state, or diverged. For a robot, those are its falls."""
    diverged: int = 0
    """How many of the episodes diverged."""

    @property
    def mean(self) -> float:
        """The mean of the episodes' returns."""
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        """The standard deviation of the episodes' returns. It is NaN if any diverged."""
        return math.nan if self.diverged else float(np.std(self.returns))


@torch.no_grad()
def evaluate(
    agent_or_policy: AnyAgent | PolicyFn,
    env: object,
    episodes: int = 10,
    *,
    seed: int | None = 0,
    deterministic: bool = True,
) -> Evaluation:
    """Reset `env` and run `episodes` whole episodes. If an agent trains in it, a copy plays them.

    Each slot plays a share that is fixed beforehand. Taking the first episodes to end would favour
    short ones. Returns are the env's own, before any reward transform. With many agents, an episode
    is one agent's. In place of an `Env`, anything that `make` takes will do.
    """
    episodes, own_seed = whole_number("episodes", episodes, 1), seeding.resolve(seed)
    with staged(agent_or_policy, env, own_seed) as stage:
        policy, device = as_policy(agent_or_policy, stage, deterministic)
        with Stream(seeding.derive(own_seed, "evaluation"), device):
            result = _play(policy, stage, episodes, seed if stage is env else own_seed)
            if result.diverged == episodes:  # random actions tell whether the env is to blame
                diverged = stage.rollout(16).info["diverged"]
                require_sound(int(diverged.sum()), diverged.numel())
    return result


def _play(policy: PolicyFn, env: Env, episodes: int, seed: int | None) -> Evaluation:
    remaining = (episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
    played: list[list[Episode]] = [[] for _ in remaining]
    tracker, averages = EpisodeTracker(), Averages()
    obs, forget = env.reset(seed), restarts.reset_of(policy)
    restarts.tell(forget, torch.ones(env.num_envs, dtype=torch.bool, device=env.device))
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
        if env._spec.carries_over and any(remaining[episode.slot] for episode in ended):
            # A seed clears the task's curriculum, which would give a better policy harder episodes.
            obs = env.reset(seeding.derive(seeding.resolve(seed), "episode", count), step.done)
    env.check()
    results = [episode for slot in played for episode in slot]
    info = {k: v for k, v in averages.means().items() if k != REWARD and not math.isnan(v)}
    successes = sum(episode.success for episode in results)
    return Evaluation(
        returns=[episode.total_reward for episode in results],
        lengths=[episode.length for episode in results],
        info={name.removeprefix("info/"): value for name, value in info.items()},
        success_rate=successes / episodes if tracker.reports_success else None,
        terminated=sum(x.terminated or x.diverged for x in results) / episodes,
        diverged=sum(episode.diverged for episode in results),
    )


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
