"""The agents whose files each release stores, built as a user of the first release would."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
from jax_doubles import Pendulum
from small_agents import small

import surefoot as sf

RELEASES = Path(__file__).parents[1] / "release"
FIRST = RELEASES / "f70b393"


def _split_pendulum():
    box = gym.spaces.Box(-8, 8, (1,), np.float32)
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"),
        lambda obs: {"x": obs[:1], "y": obs[1:2], "speed": obs[2:]},
        gym.spaces.Dict(x=box, y=box, speed=box),
    )


def own_env(case):
    """The env of a case that a checkpoint cannot rebuild, else None."""
    if case == "SHAC":
        return sf.make(Pendulum(), 2, seed=0, requires_grad=True)
    return sf.make(_split_pendulum, 2, seed=0) if case == "PPO-gsde-dict" else None


def users_algorithm():
    """Defines the first release's example of TD3."""
    return runpy.run_path(str(FIRST / "examples/own_algorithm.py"))["TD3"]


def _td3():
    cls = users_algorithm()
    settings = {"learning_starts": 8, "batch_size": 8, "buffer_size": 40, "learning_rate": 1e-2}
    return cls(sf.make("Pendulum-v1", 2, seed=0), cls.Config(net_arch=(4,), **settings), seed=0)


def _randomized_hoppers():
    randomize = {"body_mass": sf.Scale(0.8, 1.2), "dof_damping": sf.Offset(0, 0.5)}
    return sf.make("Hopper-v5", 2, seed=0, randomize=randomize, max_episode_steps=9)


def _tiny(name, env, **settings):
    return small(name, env, net_arch=(4,), **settings)


CASES = {
    "PPO": lambda: _tiny("PPO", sf.make("CartPole-v1", 2, seed=0)),
    "SAC": lambda: _tiny("SAC", sf.make("Hopper-v5", 2, seed=0)),
    "Sunrise": lambda: _tiny("Sunrise", sf.make("Pendulum-v1", 2, seed=0)),
    "SHAC": lambda: _tiny("SHAC", own_env("SHAC")),
    "PPO-gsde-dict": lambda: _tiny(
        "PPO", own_env("PPO-gsde-dict"), use_sde=True, actor_keys=("x", "y"), learning_rate=1e-2
    ),
    "SAC-nstep-randomized": lambda: _tiny(
        "SAC", _randomized_hoppers(), n_steps=3, learning_rate=1e-2
    ),
    "TD3": _td3,
}

RUNS = {
    "run": "ppo Hopper-v5 --num-envs=2 --n-steps=8 --batch-size=16",
    "barkour": "ppo surefoot/Barkour --randomize --num-envs=2 --n-steps=8 --batch-size=16 "
    "--learning-rate=0.01 --schedule-steps=1000",
    "recipe": "ppo HalfCheetah-v5 --num-envs=2 --n-steps=8 --batch-size=16",
}
"""What follows `surefoot train`, for each stored run folder."""


def command_of(name, out):
    small = "--steps=32 --net-arch=4 --seed=0 --no-compile --quiet"
    return ["train", *f"{RUNS[name]} {small}".split(), f"--out={out}"]
