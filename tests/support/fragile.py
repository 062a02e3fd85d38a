"""A one-step task whose options make a run score, fail, diverge or kill its parent."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

import surefoot as sf
from surefoot.runs import plots, writer

TINY = ["--n-steps=8", "--num-envs=2", "--n-epochs=1", "--net-arch=4", "--no-compile"]


class Paid(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, extras=None):
        if pay < -1:
            raise ValueError("nobody works for that")
        self.pay = pay + sum((extras or {}).values())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.pay < 0:
            raise FloatingPointError("it blew up")
        return np.zeros(1, np.float32), self.pay, True, False, {"cost": self.pay}


class Fragile(sf.PPO):
    """Files in the current folder say where it is to break, once."""

    def iterate(self):
        if sys.argv == ["-c"]:  # in a worker, where drawing would be most of a tiny run's time
            plots.overview, writer.gc = lambda *_: None, SimpleNamespace(collect=lambda: None)
        if Path(f"crash-{self.seed}").exists():
            Path(f"crash-{self.seed}").unlink()
            os._exit(3)
        if self.steps == 32 and Path("kill").exists():
            Path("kill").unlink()
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        return super().iterate()
