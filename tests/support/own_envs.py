"""Small envs as users write them: with masks, and with several agents."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv


class Menu(gym.Env):
    """Each step a few dishes are on offer, and the last of them pays. Any other order is a bug."""

    observation_space = Box(0, 1, (2,), np.float32)

    def __init__(self, how="info", sizes=None, empty_at=None):
        self.how, self.sizes, self.empty_at = how, sizes or [6], empty_at
        self.action_space = MultiDiscrete(sizes) if sizes else Discrete(6, start=2)
        if how == "entry":
            mask = Box(0, 1, (sum(self.sizes),), np.float32)
            self.observation_space = Dict(observation=self.observation_space, action_mask=mask)
        if how == "method":
            self.action_masks = self.flags

    def flags(self):
        return np.concatenate(self.offers).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.offer()

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        assert all(offer[x] for offer, x in zip(self.offers, chosen, strict=True)), "illegal"
        reward = np.mean(
            [x == y.nonzero()[0][-1] for x, y in zip(chosen, self.offers, strict=True)]
        )
        self.time += 1
        obs, info = self.offer()
        return obs, reward, self.time == 5, False, info

    def offer(self):
        shuffled = self.np_random.permutation
        self.offers = tuple(
            (shuffled(n) < n // 2) & (self.time != self.empty_at) for n in self.sizes
        )
        obs = self.np_random.random(2, np.float32)
        if self.how == "entry":
            obs = {"observation": obs, "action_mask": np.float32(self.flags())}
        mask = self.offers if len(self.sizes) > 1 else self.offers[0]
        return obs, {"action_mask": mask} if self.how == "info" else {}


class Relay(ParallelEnv):
    """Agent i leaves after 2 (i + 1) steps. It is paid i + 1 for naming the bit that it sees."""

    metadata = {"name": "relay", "render_modes": ["rgb_array"]}
    possible_agents = ["a", "b", "c"]

    def __init__(self, masked=False, odd_one=False):
        self.masked, self.odd_one, self.pay = masked, odd_one, 1

    def observation_space(self, agent):
        return Box(0, 9, (2,), np.float32)

    def action_space(self, agent):
        return Discrete(3 + (self.odd_one and agent == "c"))

    def reset(self, seed=None, options=None):
        self.random, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        return self.look()

    def step(self, actions):
        assert list(actions) == self.agents and not (self.masked and 2 in actions.values())
        self.time += 1
        rank = {x: self.possible_agents.index(x) + 1 for x in actions}
        rewards = {x: self.pay * rank[x] * float(actions[x] == self.bits[x]) for x in actions}
        left = {x: self.time == 2 * rank[x] for x in actions}
        obs, infos = self.look()
        self.agents = [x for x in actions if not left[x]]
        terminated = {x: left[x] and x != "b" for x in actions}
        return obs, rewards, terminated, {x: left[x] and x == "b" for x in actions}, infos

    def look(self):
        self.bits = {x: int(self.random.integers(2)) for x in self.agents}
        info = {"action_mask": [1, 1, 0]} if self.masked else {}
        obs = {x: np.float32([bit, self.time]) for x, bit in self.bits.items()}
        return obs, {x: info | {"bit": bit} for x, bit in self.bits.items()}

    def state(self):
        return np.array([self.time, len(self.agents)], float)

    def render(self):
        return np.full((8, 8, 3), 30 * self.time, np.uint8)
