"""Users' own batched simulators, in NumPy and in tensors."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete

import surefoot as sf


class Walk(sf.Simulator):
    """The least that works. A noisy walk, paid for staying near 0, which ends beyond 2."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-1, 1, (1,))

    def __init__(self, num_envs, noise=0.1):
        self.num_envs, self.noise, self.x = num_envs, noise, np.zeros((num_envs, 1))

    def reset(self, mask, seeds):
        if seeds is not None:
            self.random = np.random.default_rng(seeds)
        self.x[mask] = self.noise * self.random.uniform(-10, 10, (mask.sum(), 1))
        return self.x

    def step(self, action, mask):
        action += self.noise * self.random.normal(size=action.shape)  # it is ours to change
        self.x += action
        distance = np.abs(self.x[:, 0])
        return self.x, -distance, distance > 2, None, {"far": {"off": distance}, "name": "text"}


class SavedWalk(Walk):
    def state_dict(self):
        return {"x": self.x, "random": self.random.bit_generator.state}

    def load_state_dict(self, state):
        self.x, self.random.bit_generator.state = state["x"], state["random"]


class Climb(sf.Simulator):
    """Counts its actions in tensors on a device, from a random start, and ends at 5."""

    observation_space = Dict({"height": Box(0, 9, (1,)), "odd": Discrete(2)})
    action_space, max_episode_steps, dt = Discrete(2, start=1), 50, 0.5

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device, self.random = num_envs, device, torch.Generator()
        self.height = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self.pay = torch.ones(num_envs, device=device)

    def observe(self):
        return {"odd": self.height % 2, "height": self.height[:, None]}

    def reset(self, mask, seeds):
        if seeds is not None:
            self.random.manual_seed(int(seeds[0]))
        start = torch.randint(3, (self.num_envs,), generator=self.random).int().to(self.device)
        self.height = torch.where(mask, start, self.height)
        return self.observe()

    def step(self, action, mask):
        self.height = self.height + (action * mask).int()
        return self.observe(), self.pay, self.height >= 5, torch.zeros_like(mask), {"live": mask}

    def state_dict(self):
        return self.height, self.random.get_state()

    def load_state_dict(self, state):
        self.height = state[0]
        self.random.set_state(state[1])
