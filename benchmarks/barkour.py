"""Scores a Barkour policy on each engine: `python -m benchmarks.barkour RUN [ENGINE ...]`.

Plays 100 whole episodes under randomization, with the deterministic policy and a seed that
training never saw. The first row is an untrained policy with the same settings.
"""

import sys

import torch

import surefoot as sf

EPISODES, STEPS = 100, 1000


def score(label: str, agent: sf.Agent, engine: str) -> None:
    with sf.make("surefoot/Barkour", EPISODES, engine=engine, randomize=True, seed=10_000) as env:
        rollout = env.rollout(STEPS, agent.predict)
    first_episode = rollout.done.cumsum(0) - rollout.done.long() == 0
    error = rollout.info["velocity_error"][first_episode].mean()
    falls = torch.sum(rollout.terminated & first_episode) / EPISODES
    print(f"| {label} | {engine} | {error:.3f} | {falls:.0%} |", flush=True)


if __name__ == "__main__":
    trained = sf.load(sys.argv[1])
    print(
        "| Policy | Engine | Velocity error, m/s | Episodes that end in a fall |\n|---|---|---|---|"
    )
    env = sf.make("surefoot/Barkour", engine="native")
    score("Untrained", type(trained)(env, trained.config, seed=0), "native")
    for name in sys.argv[2:] or ["native", "jax"]:
        score(f"{type(trained).__name__} at {trained.steps:,} steps", trained, name)
