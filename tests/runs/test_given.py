"""Runs that a script makes from its own classes and functions, and the command line after it."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import surefoot as sf

pytestmark = pytest.mark.slow

SCRIPT = """
import gymnasium as gym, numpy as np, torch, surefoot as sf

class Coin(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def __init__(self, pay=1.0):
        self.pay = pay
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}

def networks():
    return {"actor": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 4))}

def stacked(env):
    return sf.transforms.FrameStack(env, 3)

gym.register("Coin-v0", entry_point=Coin, kwargs={"pay": 5.0})
FEW = {"num_envs": 2, "n_steps": 8, "steps": 32}
"""


def script(*lines, guard="if __name__ == '__main__':"):
    Path("coin.py").write_text(SCRIPT + guard + "".join(f"\n    {line}" for line in lines))
    subprocess.run([sys.executable, "coin.py"], check=True)


def surefoot(*words):
    command = [sys.executable, "-m", "surefoot", *words]
    return subprocess.run(command, capture_output=True, text=True)


def score(run):
    return json.loads(surefoot("eval", run, "--json").stdout or "{}").get("mean")


def test_the_command_line_follows_what_can_be_imported():
    script(
        "own = {'networks': networks, 'transform': stacked, 'env_kwargs': {'pay': 2.0}}",
        "sf.train(sf.build('ppo', Coin, eval_every=16, **own, **FEW), out='class')",
        "sf.train(sf.PPO(sf.make('Coin-v0', 2), sf.PPOConfig(n_steps=8)), 16, 'id')",
        "sf.train(sf.build('ppo', lambda: Coin(), **FEW), out='lambda')",
    )
    assert tomllib.loads(Path("class/config.toml").read_text())["task_code"] == "coin.py:Coin"
    assert (score("class"), score("id")) == (2, 5)
    assert "48 steps" in surefoot("resume", "class", "--steps", "48").stdout
    assert "top of a file" in surefoot("eval", "lambda").stderr


def test_a_script_with_no_guard_does_not_train_again():
    script("sf.train(sf.build('ppo', Coin, **FEW), out='run')", guard="if True:")
    assert "__main__" in surefoot("eval", "run").stderr


def test_seeds_and_trials_take_all_that_build_does():
    script(
        "own = {'algorithm': 'ppo', 'networks': networks, 'transform': stacked} | FEW",
        "tasks = {'object': Coin(3.0), 'lambda': lambda: Coin(4.0), 'id': 'Coin-v0'}",
        "for name, task in tasks.items():",
        "    sf.train_seeds(own | {'task': task, 'eval_every': 16}, [0, 1], name)",
        "found = sf.tune(task=Coin, space={'gamma': (0.5, 0.9)}, trials=2, out='study',",
        "    finalists=1, fresh_seeds=1, **own)",
        "assert found.best in ({'gamma': 0.5}, {'gamma': 0.9}) and 'best.toml' in str(found)",
    )
    scores = [sf.compare([name]).to_dict() for name in ("object", "lambda")]
    assert "3.0" in str(scores[0]) and "4.0" in str(scores[1])
    assert score("id/seed-1") == 5
    assert not surefoot("train", "--config", "study/best.toml", "--out", "best").returncode


def test_networks_from_a_function_follow_the_seed():
    def weights(seed):
        net = lambda: {"actor": torch.nn.Linear(4, 3)}  # noqa: E731
        return sf.build("ppo", "CartPole-v1", networks=net, seed=seed).policy.actor.encoder.module

    assert torch.equal(weights(0).weight, weights(0).weight)
    assert not torch.equal(weights(0).weight, weights(1).weight)


def test_build_takes_a_made_env_but_cannot_change_it():
    env = sf.transforms.FrameStack(sf.make("CartPole-v1", 2), 2)
    assert sf.build("ppo", env).env is env
    with pytest.raises(sf.ConfigError, match="already made"):
        sf.build("ppo", env, num_envs=4)


def test_a_transform_with_a_state_is_not_made_anew_to_score_in():
    class Counting(sf.transforms.Transform):
        def step(self, action):
            return super().step(action)

    with pytest.raises(sf.ConfigError, match="eval_env"):
        sf.train(sf.build("ppo", "CartPole-v1", transform=Counting, eval_every=1), 1, "run")
