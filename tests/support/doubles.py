"""Envs whose right answers are known. Workers import this, so it needs no PyTorch."""

import os
import time
import types

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes (slot, episode, step), pays 1 a step, and terminates after `length` steps."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, slot=0, length=None, nested=False):
        self.slot, self.length, self.nested = slot, length, nested
        self.episode, self.t, self.pay = -1, 0, 1.0
        box = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        pair = spaces.Tuple([spaces.Discrete(1000), box])
        self.observation_space = spaces.Dict({"state": box, "pair": pair}) if nested else box
        self.buffer = np.zeros(3)  # reused, as many envs do

    def observe(self):
        self.buffer[:] = self.slot, self.episode, self.t
        return (
            {"state": self.buffer, "pair": (self.t, -self.buffer)} if self.nested else self.buffer
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = 0 if seed is not None else self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        info = {"action": np.array(action), "name": "text"}
        if isinstance(action, np.ndarray):
            action[:] = 99
        return self.observe(), self.pay, self.t == self.length, False, info


def counters(*lengths, nested=False):
    return [lambda i=i, n=n: Counter(i, n, nested) for i, n in enumerate(lengths)]


class Faulty(Counter):
    """Misbehaves in one way, in its constructor, in `reset`, or on the step numbered `when`."""

    def __init__(self, slot=0, fault=None, when=3):
        super().__init__(slot, length=5)
        self.fault, self.when = fault, when
        self.misbehave("constructor")

    def misbehave(self, now):
        fault = self.fault if now == self.when else None
        if fault == "raise":
            raise RuntimeError("the robot fell off the table")
        if fault == "exit":
            os._exit(3)
        if fault == "stall":
            time.sleep(600)
        return fault

    def reset(self, **options):
        obs, info = super().reset(**options)
        return (obs * np.nan if self.misbehave("reset") else obs), info

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        match self.misbehave(self.t):
            case "nan":
                return (
                    obs * np.nan,
                    reward,
                    True,
                    truncated,
                    {**info, "action": info["action"] * np.nan},
                )
            case "huge":
                obs = obs + 1e300
            case "reward":
                reward = np.inf
            case "shape":
                obs = np.zeros(4)
        return obs, reward, terminated, truncated, info


def faulty(fault, when=3, slot=2, count=4):
    return [lambda i=i: Faulty(i, fault if i == slot else None, when) for i in range(count)]


class Match(gym.Env):
    """Shows one of two cues, and pays for the action that belongs to it. One step an episode."""

    def __init__(self, actions="discrete", observations="vector", offset=0.0):
        self.kind, self.offset = observations, offset
        self.action_space, self.answers = {
            "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
            "multidiscrete": (spaces.MultiDiscrete([2, 3], start=[5, 0]), [[5, 2], [6, 0]]),
            "multibinary": (spaces.MultiBinary([2, 1]), [[[0], [1]], [[1], [0]]]),
            "box": (spaces.Box(np.float32([0, -4]), np.float32([2, 0])), [[0.5, -1], [1.5, -3]]),
        }[actions]
        vector = spaces.Box(-np.inf, np.inf, (2,))
        image = spaces.Box(0, 255, (12, 12, 3), np.uint8)
        self.observation_space = {
            "vector": vector,
            "image": image,
            "discrete": spaces.Discrete(2, start=7),
            "dict": spaces.Dict({"cue": vector, "noise": vector, "extra": spaces.Discrete(4)}),
        }[observations]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        vector = np.float32([self.cue, -self.cue]) + np.float32(self.offset)
        image = np.zeros((12, 12, 3), np.uint8)
        image[6 * self.cue : 6 * self.cue + 6] = 255
        noise = self.np_random.normal(size=2).astype(np.float32)
        nested = {"noise": noise, "cue": vector, "extra": 3}
        self.obs = {"vector": vector, "image": image, "discrete": 7 + self.cue, "dict": nested}[
            self.kind
        ]
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.abs(np.asarray(action, float) - self.answers[self.cue])
        return self.obs, 1 - float(np.minimum(miss, 2).mean()), True, False, {}


class Levels(Counter):
    """Has a method for each way of changing what it pays."""

    def __init__(self):
        super().__init__()
        self.weights, self.table = np.zeros(2), {"bonus": [0.0]}
        self.helper = types.SimpleNamespace(bonus=0.0)

    def set_level(self, level):
        self.pay = level

    def set_weight(self, level):
        self.weights[1] = level

    def append(self, level):
        self.table["bonus"].append(np.float32(level))

    def set_on_helper(self, level):
        self.helper.bonus = level

    def read(self, level):
        return level + self.weights.sum()

    def step(self, action):
        obs, pay, *rest = super().step(action)
        return obs, pay + self.weights[1] + self.table["bonus"][-1] + self.helper.bonus, *rest


class Bonus(gym.RewardWrapper):
    bonus = 0.0

    def set_bonus(self, level):
        self.bonus = level

    def reward(self, reward):
        return reward + self.bonus


class Chatty(Counter):
    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"step_count": -1, "episode": {"r": 0.5}} if terminated else {}
        return obs, reward, terminated, truncated, info


class Early(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"always": self.t} | ({"early": self.t} if self.t in (1, 2, 9) else {})


class Nested(Counter):
    action_space = spaces.Dict({"gear": spaces.Discrete(2), "push": spaces.Box(-1, 1, (1,))})

    def step(self, action):
        assert self.action_space.contains(action)
        return *super().step(0)[:4], dict(action)
