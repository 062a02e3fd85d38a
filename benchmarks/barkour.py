"""Scores a Barkour policy on each engine: `python -m benchmarks.barkour RUN [ENGINE ...]`.

Plays 100 whole episodes under randomization, with the deterministic policy and a seed that
training never saw. The first row is an untrained policy with the same settings.
"""

import math
import sys
from pathlib import Path

import torch

import surefoot as sf
from surefoot.runs.folder import read_settings

EPISODES, STEPS = 100, 1000


def score(label: str, agent: sf.Agent, engine: str, repeat: int) -> None:
    options = {"engine": engine, "action_repeat": repeat, "randomize": True, "seed": 10_000}
    with sf.make("surefoot/Barkour", EPISODES, **options) as env:
        rollout = env.rollout(math.ceil(STEPS / repeat), agent.predict)
    first_episode = rollout.done.cumsum(0) - rollout.done.long() == 0
    error = rollout.info["velocity_error"][first_episode].mean()
    falls = torch.sum(rollout.terminated & first_episode) / EPISODES
    print(f"| {label} | {engine} | {error:.3f} | {falls:.0%} |", flush=True)


def main(run: str, *engines: str) -> None:
    trained, repeat = sf.load(run), read_settings(Path(run))["action_repeat"]
    print("| Policy | Engine | Velocity error, m/s | Episodes that end in a fall |")
    print("|---|---|---|---|")
    env = sf.make("surefoot/Barkour", engine="native")
    score("Untrained", type(trained)(env, trained.config, seed=0), "native", repeat)
    for engine in engines or ("native", "jax"):
        score(f"{type(trained).__name__} at {trained.steps:,} steps", trained, engine, repeat)


if __name__ == "__main__":
    main(*sys.argv[1:])
