"""A one-step task whose options make a run score or fail, and an agent that breaks on request."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import surefoot as sf
from surefoot.runs import plots

OWN = [f"{__file__}:Fragile", f"{__file__}:Paid", "--steps=64", "--no-compile"]
OWN += ["--n-steps=8", "--num-envs=2", "--n-epochs=1", "--net-arch=4"]
"""The words of a command that trains these two for four iterations."""

if multiprocessing.parent_process():  # drawing and TensorBoard would be most of a worker's time
    plots.overview = lambda *_: None
    sys.modules["tensorboard"] = None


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
    """A file `crash-SEED` ends its process, and `kill` or `interrupt` its parent's, once.

    It logs its `gamma` as `discount`, so that a search can have a metric that is known beforehand.
    """

    def iterate(self):
        if _take(f"crash-{self.seed}"):
            os._exit(3)
        if self.steps == 32 and _take("kill"):
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        if self.steps == 32 and _take("interrupt"):
            _interrupt_parent()
        return {**super().iterate(), "discount": self.config.gamma}


def _take(name):
    found = Path(name).exists()
    if found:
        Path(name).unlink()
    return found


def _interrupt_parent():
    """Send Ctrl-C to the parent alone, and wait until it has told this process to stop."""
    told, usual = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: told.append(usual(*arguments)))
    os.kill(os.getppid(), signal.SIGINT)
    while not told:
        time.sleep(0.01)
