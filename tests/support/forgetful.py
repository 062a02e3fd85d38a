"""An env that only a policy with a memory can master."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows a sign at the first step, and pays 1 for repeating it at the last. Lengths vary."""

    observation_space = spaces.Dict(seen=spaces.Box(-1, 1, (2,)), secret=spaces.Box(-1, 1, (1,)))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.choice([-1, 1]), self.np_random.integers(3, 7)
        return self._observe(self.sign), {}

    def step(self, action):
        right = self.left == 0 and (np.sum(action) > 0) == (self.sign > 0)
        self.left -= 1
        return self._observe(0), float(right), bool(self.left < 0), False, {}

    def _observe(self, shown):
        return {"seen": np.float32([shown, self.left == 0]), "secret": np.float32([self.sign])}
