"""An env with every kind of info, for holding adapters to other libraries' vector envs.

Workers import this, so it needs no PyTorch.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Talkative(gym.Env):
    """Observes (slot, resets so far, step, sum of actions). No seed changes what it does."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20, "author": "tests"}
    render_mode = "rgb_array"
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Discrete(3)

    def __init__(self, slot, length):
        self.slot, self.length, self.pay = slot, length, 1.0
        self.resets = self.steps_ever = 0

    def observe(self):
        return np.float32([self.slot, self.resets, self.t, self.total])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets, self.t, self.total = self.resets + 1, 0, (options or {}).get("total", 0)
        return self.observe(), {
            "mask": np.int8([1, 0, self.resets % 2]),
            "level": f"L{self.resets}",
        }

    def step(self, action):
        self.t, self.total, self.steps_ever = self.t + 1, self.total + action, self.steps_ever + 1
        info = {"mask": np.int8([0, 1, self.t % 2]), "speed": self.t / 4, "_private": self.t}
        if self.t == 2:
            info |= {"event": "bump", "costs": {"energy": 0.5 * self.slot, "kind": {"name": "a"}}}
        if self.t == self.length:
            info["is_success"] = self.slot == 0
        return self.observe(), self.pay * self.t, self.t == self.length, False, info

    def render(self):
        return np.full((2, 2, 3), self.slot, np.uint8)

    def raise_pay(self, by):
        self.pay += by
        return self.pay


def talkative(*lengths, limit=4):
    """Factories. An episode longer than `limit` is truncated."""
    return [
        lambda i=i, n=n: gym.wrappers.TimeLimit(Talkative(i, n), limit)
        for i, n in enumerate(lengths)
    ]


class Awkward(gym.Wrapper):
    """Reports an array whose shape varies, and an object that cannot be pickled."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"ragged": np.zeros(self.unwrapped.slot + 1), "stream": (x for x in "a")}


class Arcade(gym.Env):
    """A game of three lives, each of two steps, that pays 20 a step."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.ale = self

    def lives(self):
        return 3 - self.t // 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 20.0, not self.lives(), False, {}
