"""A task and an agent whose scores are known beforehand."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import surefoot as sf

FACTOR = 1


class Toll(gym.Env):
    """Each of six steps costs `toll`, and action 2 makes step `lasts` diverge."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, toll=1.0, size=1, lasts=2):
        self.lasts = lasts
        self.toll, self.observation_space = toll, gym.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self.steps += 1
        value = np.nan if action == 2 and self.steps == self.lasts else 0
        obs = np.full(self.observation_space.shape, value, np.float32)
        reward = -self.toll * FACTOR * (2 if action == 1 else 1)
        return obs, reward, self.steps == 6, False, {"toll": self.toll}


class Fixed(sf.PPO):
    """It takes action 0, but action 1 until step 32, and always action 2 if `gamma` is 0."""

    def build(self, networks):
        super().build(networks)
        self._prefer()

    def iterate(self):
        metrics = super().iterate()
        self._prefer()
        return metrics

    def _prefer(self):
        *_, bias = (x for x in self.policy.parameters() if x.shape == (3,))
        bias.data[:] = 0
        bias.data[2 if self.config.gamma == 0 else int(self.steps <= 32)] = 100


def write(path, factor=1):
    """A user's own copy of the task, as a new process would find it."""
    task = Path(__file__).read_text().partition("class Fixed")[0]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(task.replace("FACTOR = 1", f"FACTOR = {factor}"))
    sys.modules.pop(Path(path).stem, None)
    importlib.invalidate_caches()
