"""Masks, many agents and cloning at their default settings: `python -m benchmarks.features [JOB]`.

It also has some scores of envs with no recipe. Times are CPU-seconds on one thread, less imports
and evaluations.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import surefoot as sf
from benchmarks.defaults import cpu_seconds
from benchmarks.own_envs import renamed

SOLVED, MOST_STEPS = 7, 1_000_000
"""Taxi's mean return over 200 episodes, and the steps after which a run is given up."""


def score(policy: Callable | sf.Agent, source: object, episodes: int, **arguments: object) -> float:
    with sf.make(source, min(episodes, 50), **arguments) as env:
        return sf.evaluate(policy, env, episodes, seed=10_000).mean


class Race:
    """Call it as a learner goes. It says False once Taxi is solved, which it tests now and then."""

    def __init__(self, policy: Callable | sf.Agent) -> None:
        self.policy, self.start, self.due = policy, cpu_seconds(), 20_000

    def __call__(self, steps: int) -> bool:
        if steps < self.due:
            return True
        seconds, self.due = cpu_seconds() - self.start, steps + max(10_000, steps // 10)
        mean = score(self.policy, "Taxi-v4", 200, action_mask=True)
        self.start = cpu_seconds() - seconds
        self.result = f"{mean:.2f} after {steps:,} steps and {seconds:.0f} s"
        return mean <= SOLVED


def taxi(seed: int, algorithm: str = "ppo") -> str:
    race = Race(agent := sf.build(algorithm, "Taxi-v4", seed=seed))
    agent.learn(MOST_STEPS, lambda _: race(agent.steps))
    return race.result


def taxi_sb3(seed: int) -> str:
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.wrappers import ActionMasker

    env = ActionMasker(gym.make("Taxi-v4"), lambda x: x.unwrapped.action_mask(x.unwrapped.s))
    model = MaskablePPO("MlpPolicy", env, seed=seed)

    def act(obs: dict[str, torch.Tensor]) -> np.ndarray:
        seen, legal = obs["observation"].numpy(), obs["action_mask"].numpy()
        return model.predict(seen, action_masks=legal, deterministic=True)[0]

    race = Race(act)
    model.learn(MOST_STEPS // 4, lambda *_: race(model.num_timesteps))
    return race.result


def spread(seed: int) -> str:
    from mpe2.simple_spread_v4 import parallel_env

    start = cpu_seconds()
    agent = sf.build("ppo", parallel_env, seed=seed).learn(1_000_000)
    return f"{cpu_seconds() - start:.0f} s, {score(agent, parallel_env, 600):.1f} an agent"


def clone(seed: int) -> str:
    expert = sf.build("ppo", "Hopper-v5", seed=seed, workers=1).learn(650_000)
    with sf.make("Hopper-v5", 20, seed=seed) as env:
        steps = env.rollout(1000, expert.session(20))
    steps.info["diverged"] |= steps.done.cumsum(0) > steps.done  # keep each slot's first episode
    start = cpu_seconds()
    copy = sf.build("bc", "Hopper-v5", demonstrations=sf.Demonstrations(steps), seed=seed)
    copy.learn(500_000)
    seconds = cpu_seconds() - start
    with tempfile.TemporaryDirectory() as folder:
        copy.save(file := Path(folder, "clone"))
        tuned = sf.build("ppo", "Hopper-v5", init=file, seed=seed, workers=1).learn(200_000)
    scores = [score(x, "Hopper-v5", 50) for x in (expert, copy, tuned)]
    return (
        "expert {:.0f}, clone {:.0f}, 200k steps of PPO {:.0f}, ".format(*scores)
        + f"{seconds:.0f} s"
    )


def no_recipe(seed: int, algorithm: str, name: str, steps: int) -> str:
    source, start = functools.partial(renamed, name), cpu_seconds()
    agent = sf.build(algorithm, source, seed=seed).learn(steps)
    return f"{cpu_seconds() - start:.0f} s, {score(agent, source, 50):.0f}"


JOBS: dict[str, Callable[[int], str]] = {
    "taxi": taxi,
    "taxi-dqn": lambda seed: taxi(seed, "dqn"),
    "taxi-sb3": taxi_sb3,
    "spread": spread,
    "clone": clone,
    "pendulum": lambda seed: no_recipe(seed, "ppo", "Pendulum-v1", 200_000),
    "acrobot": lambda seed: no_recipe(seed, "ppo", "Acrobot-v1", 100_000),
    "hopper": lambda seed: no_recipe(seed, "ppo", "Hopper-v5", 400_000),
    "acrobot-dqn": lambda seed: no_recipe(seed, "dqn", "Acrobot-v1", 100_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for job in args.jobs:
        for seed in args.seeds:
            print(f"{job}, seed {seed}: {JOBS[job](seed)}", flush=True)


if __name__ == "__main__":
    main()
