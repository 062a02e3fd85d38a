"""Envs whose metrics are known, and short runs to read them from."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from small_agents import small

import surefoot as sf
from surefoot.runs.metrics import read_metrics

RUN = Path("my runs/essai n°1")


class Reporter(gym.Env):
    """Pays 1 a step for `length` steps. Its info is `report(episode, step)`, the first (0, 1)."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, report, length=4):
        self.report, self.length, self.episode = report, length, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = 0 if seed is not None else self.episode + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        info = self.report(self.episode, self.t)
        return np.zeros(1, np.float32), 1.0, self.t == self.length, False, info


def reporters(*reports, length=4, **options):
    return sf.make([lambda r=r: Reporter(r, length) for r in reports], seed=0, **options)


def agent(seed=0, task="CartPole-v1", **settings):
    """An iteration is 32 steps."""
    return small("PPO", sf.make(task, 4, seed=seed), seed=seed, **settings)


def train(learner, steps, out=RUN, **options):
    return sf.train(learner, steps, out, **{"log_every": 1, "progress": False, **options})


def column(name, run=RUN):
    """A metric by steps, where it has a value."""
    table = read_metrics(Path(run))
    return {row["steps"]: row[name] for row in table if not math.isnan(row[name])}


def rows(run=RUN):
    """The metrics, less the timings. As text, so that NaN equals NaN."""
    return [
        str({k: v for k, v in row.items() if "seconds" not in k}) for row in read_metrics(Path(run))
    ]


class KilledError(Exception):
    """Ends a run as a kill does: with no save."""


def kill_at(steps, then=lambda metrics: None):
    def callback(metrics):
        if metrics["steps"] == steps:
            raise KilledError
        then(metrics)

    return callback
