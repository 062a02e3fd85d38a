"""Envs with Gymnasium-Robotics' goal interface."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bits(gym.Env):
    """Flip one bit at a time, until they match the goal. Chance alone hardly ever does."""

    def __init__(self, count=10):
        self.count, bits = count, spaces.Box(0, 1, (count,))
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = spaces.Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(0, 2, (2, self.count)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.bits[action] = 1 - self.bits[action]
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self._observe(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # no batches, as in the mazes

    def _observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


class Trail(gym.Env):
    """What it achieves is (slot, episode, step). Its real goal is never met, and it may fall."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(-1e9, 1e9, (3,)), desired_goal=spaces.Box(-1e9, 1e9, (3,))
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, slot=0, falls_at=None, nan_at=None):
        self.slot, self.falls_at, self.nan_at, self.episode = slot, falls_at, nan_at, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), -1.0, self.t == self.falls_at, False, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1) & (achieved[..., 2] % 2 == 0)

    def _observe(self):
        place = np.float32([self.slot, self.episode, np.nan if self.t == self.nan_at else self.t])
        return {"achieved_goal": place, "desired_goal": np.float32([-1, -1, -1])}
