"""The agents, runs and studies that a release stores. Each is built with documented names."""

import runpy
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
from goals import Bits
from jax_doubles import Pendulum
from simulators import SavedWalk
from small_agents import small

import surefoot as sf

RELEASES = Path(__file__).parents[1] / "release"
FIRST = RELEASES / "f70b393"


class Swing(sf.Task):
    """A pendulum, which MJX compiles in a moment."""

    max_episode_steps = 9
    model = mujoco.MjSpec.from_string(
        '<mujoco><worldbody><camera mode="trackcom"/><body simple="false">'
        '<joint name="x" axis="1 0 0"/><geom size="0.1" pos="0 0 -0.3"/></body></worldbody>'
        '<actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>'
    )

    def reset(self, sim):
        return sf.Start(sim.qpos + sim.random.uniform(-1, 1, (1,)))

    def reward(self, sim, memory, action):
        return sf.Outcome(-(sim.qpos[:, 0] ** 2))

    def observe(self, sim, memory):
        return sim.xp.concatenate([sim.qpos, sim.qvel], axis=1)


def _split_pendulum():
    box = gym.spaces.Box(-8, 8, (1,), np.float32)
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"),
        lambda obs: {"x": obs[:1], "y": obs[1:2], "speed": obs[2:]},
        gym.spaces.Dict(x=box, y=box, speed=box),
    )


def _swings_on_mjx():
    randomize = {"body_mass": sf.Scale(0.8, 1.2), "body_ipos": sf.Offset(-0.01, 0.01)}
    return sf.make(Swing(), 2, seed=0, engine="jax", randomize=randomize)


def _stacked_walks():
    return sf.transforms.FrameStack(sf.make(SavedWalk(2), seed=0), 2)


def _randomized_hoppers():
    randomize = {"body_mass": sf.Scale(0.8, 1.2), "dof_damping": sf.Offset(0, 0.5)}
    return sf.make("Hopper-v5", 2, seed=0, randomize=randomize, max_episode_steps=9)


_OWN_ENVS = {
    "SHAC": lambda: sf.make(Pendulum(), 2, seed=0, requires_grad=True),
    "PPO-gsde-dict": lambda: sf.make(_split_pendulum, 2, seed=0),
    "PPO-mjx": _swings_on_mjx,
    "PPO-simulator-stacked": _stacked_walks,
    "DQN-hindsight": lambda: sf.make(lambda: Bits(3), 2, seed=0, max_episode_steps=5),
}


def own_env(case):
    """The env of a case that a checkpoint cannot rebuild, else None."""
    return _OWN_ENVS[case]() if case in _OWN_ENVS else None


def users_algorithm():
    """Defines the TD3 that a user of the first release wrote."""
    return runpy.run_path(str(RELEASES / "td3.py"))["TD3"]


def _td3():
    cls = users_algorithm()
    settings = {"learning_starts": 8, "batch_size": 8, "buffer_size": 40, "learning_rate": 1e-2}
    return cls(sf.make("Pendulum-v1", 2, seed=0), cls.Config(net_arch=(4,), **settings), seed=0)


def _tiny(name, env, **settings):
    env = sf.make(env, 2, seed=0) if isinstance(env, str) else env
    return small(name, env, net_arch=(4,), **settings)


_FAST = {"learning_rate": 1e-2}
CASES = {
    "PPO": lambda: _tiny("PPO", "CartPole-v1"),
    "SAC": lambda: _tiny("SAC", "Hopper-v5"),
    "Sunrise": lambda: _tiny("Sunrise", "Pendulum-v1"),
    "SHAC": lambda: _tiny("SHAC", own_env("SHAC")),
    "XQC": lambda: _tiny("XQC", "Pendulum-v1", critic_net_arch=(4,), noise_repeat=3),
    "DQN": lambda: _tiny("DQN", "CartPole-v1", noise_repeat=3, **_FAST),
    "Distill": lambda: _tiny("Distill", "Pendulum-v1", **_FAST),
    "TD3": _td3,
    "PPO-gsde-dict": lambda: _tiny(
        "PPO", own_env("PPO-gsde-dict"), use_sde=True, actor_keys=("x", "y"), **_FAST
    ),
    "PPO-lstm": lambda: _tiny("PPO", "Pendulum-v1", recurrent="lstm", recurrent_size=4, **_FAST),
    "PPO-mjx": lambda: _tiny("PPO", own_env("PPO-mjx"), **_FAST),
    "PPO-simulator-stacked": lambda: _tiny("PPO", own_env("PPO-simulator-stacked"), **_FAST),
    "SAC-nstep-randomized": lambda: _tiny("SAC", _randomized_hoppers(), n_steps=3, **_FAST),
    "SAC-gsde": lambda: _tiny("SAC", "Pendulum-v1", use_sde=True, sde_sample_freq=3, **_FAST),
    "DQN-hindsight": lambda: _tiny("DQN", own_env("DQN-hindsight"), her=True, n_steps=1, **_FAST),
}

_PPO = "--num-envs=2 --n-steps=8 --batch-size=16"
_ROBOT = f"--randomize {_PPO} --learning-rate=0.01 --schedule-steps=1000"
RUNS = {
    "run": f"ppo Hopper-v5 {_PPO} --schedule-steps=1000",
    "barkour": f"ppo surefoot/Barkour {_ROBOT}",
    "recipe": f"ppo HalfCheetah-v5 {_PPO}",
    "go1": f"ppo surefoot/Go1 {_ROBOT} --critic-net-arch=4",
    "rough": f"ppo surefoot/Go1Rough {_ROBOT} --critic-net-arch=4",
    "evaluated": "sac Pendulum-v1 --num-envs=2 --learning-starts=8 --batch-size=8 "
    "--buffer-size=100 --eval-every=16 --eval-episodes=2 --max-episode-steps=5",
}
"""What follows `surefoot train`, for each stored run folder."""

SPACE = "learning_rate = { low = 1e-4, high = 1e-2, log = true }\ngamma = [0.9, 0.99]\n"
_SMALL = "--steps=32 --net-arch=4 --no-compile --quiet"
_STUDIED = f"ppo CartPole-v1 {_PPO} {_SMALL} --eval-episodes=4 --eval-every=16"


def command_of(name, out):
    return ["train", *f"{RUNS[name]} {_SMALL} --seed=0".split(), f"--out={out}"]


def seeds_command(seeds, out):
    return ["train", *_STUDIED.split(), f"--seeds={seeds}", f"--out={out}"]


def tune_command(trials, out):
    """It writes its space to the current folder."""
    Path("space.toml").write_text(SPACE)
    search = f"--space=space.toml --trials={trials} --finalists=1 --fresh-seeds=1 --seed=0"
    return ["tune", *_STUDIED.split(), *search.split(), f"--out={out}"]
