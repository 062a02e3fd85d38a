"""Every agent and every engine goes on in another process exactly as it would have in this one."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Discrete
from helpers import SUPPORT, assert_same, weights
from jax_doubles import Pendulum
from small_agents import small

import surefoot as sf

# An agent's state and its env's are saved apart, so each algorithm and each engine appears, but not
# every pair.
CASES = [
    ("PPO", "parallel"),
    ("PPO", "native"),
    ("SAC", "jax"),
    ("Sunrise", "serial"),
    ("XQC", "native"),
    ("SHAC", "jax"),
    ("Distill", "native"),
    ("DQN", "native"),
]


def make(name, engine):
    source = Pendulum() if engine == "jax" else "Hopper-v5"
    env = sf.make(
        source, 4, engine=engine, seed=0, max_episode_steps=13, requires_grad=name == "SHAC"
    )
    if name == "DQN":
        shape = env.action_space.shape
        env = sf.transforms.MapAction(
            env, lambda x: (x[:, None] - 1.0).expand(4, *shape), Discrete(3)
        )
    return sf.transforms.FrameStack(env, 2)


@pytest.mark.slow
def test_another_process_ends_with_the_same_weights():
    unbroken = {}
    for name, engine in CASES:
        with make(name, engine) as env:
            agent = small(name, env, lr_schedule="linear", schedule_steps=1000).learn(96)
            agent.save(f"{name}-{engine}")
            unbroken[name, engine] = weights(agent.learn(96))
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(SUPPORT)}
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", __file__], check=True, env=environment
    )
    assert_same(torch.load("resumed.pt"), unbroken)


if __name__ == "__main__":
    resumed = {}
    for name, engine in CASES:
        with make(name, engine) as env:
            resumed[name, engine] = weights(sf.load(Path(f"{name}-{engine}"), env).learn(96))
    torch.save(resumed, "resumed.pt")


class Remembering(sf.PPO):
    def build(self, networks):
        super().build(networks)
        self.last = None

    def _collect(self):
        self.last = super()._collect()
        return self.last


class Counting(sf.PPO):
    def build(self, networks):
        super().build(networks)
        self.count = itertools.count()


def test_a_rollout_that_an_algorithm_keeps_comes_back():
    agent = Remembering(sf.make("Pendulum-v1", 2), sf.PPOConfig(n_steps=4)).learn(8)
    agent.save("agent")
    assert_same(sf.load("agent").last, agent.last)


def test_an_algorithm_that_keeps_an_iterator_predicts_and_refuses_to_go_on():
    agent = Counting(sf.make("Pendulum-v1", 2), sf.PPOConfig(n_steps=4)).learn(8)
    agent.save("agent")
    loaded = sf.load("agent")
    assert loaded.predict([0.0, 0, 0]) == agent.predict([0.0, 0, 0])
    with pytest.raises(sf.CheckpointError, match=r"iterator count.*--init"):
        loaded.learn(8)
