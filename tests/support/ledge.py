"""An env whose returns are known, which can diverge and can hide a curriculum."""

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box

import surefoot as sf


class Ledge(gym.Env):
    """Ten steps, each of which pays `pay + slope * action - climb * episodes`.

    An action above `edge` diverges from step `at` on, in the episodes whose observation is above
    `where`.
    """

    observation_space = action_space = Box(-1, 1, (1,))

    def __init__(self, pay=-1.0, slope=0.0, climb=0.0, edge=2.0, at=5, where=-2.0):
        self.pay, self.slope, self.climb, self.episodes = pay, slope, climb, 0
        self.edge, self.at, self.where = edge, at, where

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.obs = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        self.t += 1
        reward = self.pay + self.slope * float(action[0]) - self.climb * self.episodes
        if action[0] > self.edge and self.t >= self.at and self.obs[0] > self.where:
            reward = np.nan
        self.episodes += self.t == 10
        return self.obs, reward, False, self.t == 10, {"success": True}


def always(agent, action):
    """Make a PPO's deterministic action this one, whatever it sees."""
    head = [x for x in agent.policy.modules() if isinstance(x, torch.nn.Linear)][-1]
    with torch.no_grad():
        head.weight.zero_()
        head.bias.fill_(action)
    return agent


class Slider(sf.Task):
    """A block on a rail, which tells whether it runs on NumPy."""

    def __init__(self):
        self.model = mujoco.MjSpec.from_string(
            '<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>'
            '<geom size="0.1" contype="0"/></body></worldbody>'
            '<actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>'
        )

    def reset(self, sim):
        return sf.Start(sim.random.uniform(-1, 1, (1,)))

    def reward(self, sim, memory, action):
        place = sim.qpos[:, 0]
        return sf.Outcome(-(place**2), info={"on_numpy": 0 * place + (sim.xp is np)})

    def observe(self, sim, memory):
        return sim.qpos
