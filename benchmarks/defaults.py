"""Our defaults against Stable-Baselines3's, on envs that have no recipe.

    python -m benchmarks.defaults --out build/defaults

Both take the same steps on one thread, and are timed in CPU-seconds, less imports and evaluations.
A score is the mean return of 20 episodes with no exploration. Ours is also scored as it learns,
until it first comes within 1% of the median of SB3's final scores. XQC is held against SB3's SAC.
Each result is kept in the folder, so the same command goes on where it stopped.
"""

import argparse
import functools
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

import surefoot as sf
from benchmarks.own_envs import renamed

SUITE = {
    "CartPole-v1": {"ppo": 50_000, "dqn": 50_000},
    "Pendulum-v1": {"ppo": 100_000, "sac": 6_000},
    "Acrobot-v1": {"ppo": 60_000, "dqn": 60_000},
    "LunarLander-v3": {"ppo": 100_000, "dqn": 60_000},
    "Hopper-v5": {"ppo": 150_000, "sac": 15_000},
    "MiniGrid-DoorKey-5x5-v0": {"ppo": 40_000, "dqn": 40_000},
    "Catch": {"ppo": 15_000, "dqn": 15_000},
    # The defaults were chosen without these.
    "InvertedDoublePendulum-v5": {"ppo": 60_000, "sac": 10_000},
    "HalfCheetah-v5": {"ppo": 100_000, "sac": 12_000},
    "MiniGrid-LavaGapS5-v0": {"ppo": 40_000, "dqn": 40_000},
}
"""The env steps of each algorithm."""
PEERS = {"ppo": "ppo", "dqn": "dqn", "sac": "sac", "xqc": "sac"}
EPISODES = 20
SHARES = (0.03, 0.06, 0.1, 0.14, 0.2, 0.26, 0.33, 0.4, 0.5, 0.6, 0.7, 0.85, 1)
"""Of the steps, after which ours is scored."""


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def score(policy: Callable | sf.Agent, name: str) -> float:
    with sf.make(functools.partial(renamed, name), EPISODES) as env:
        return sf.evaluate(policy, env, EPISODES, seed=10_000).mean


def run_sb3(algorithm: str, name: str, seed: int) -> dict[str, float]:
    import stable_baselines3

    env, start = renamed(name), cpu_seconds()
    kind = "CnnPolicy" if name == "Catch" else "MlpPolicy"
    model = getattr(stable_baselines3, algorithm.upper())(kind, env, seed=seed)
    model.learn(SUITE[name][algorithm])
    seconds = cpu_seconds() - start
    final = score(lambda obs: model.predict(obs.numpy(), deterministic=True)[0], name)
    return {"score": final, "seconds": seconds}


def run_ours(algorithm: str, name: str, seed: int, goal: float, **settings: object) -> dict:
    steps, reached, start = SUITE[name][PEERS[algorithm]], math.inf, cpu_seconds()
    agent = sf.build(algorithm, functools.partial(renamed, name), seed=seed, **settings)
    due = [share * steps for share in SHARES]
    result = {}

    def watch(metrics: object) -> None:
        nonlocal start, reached, due
        if agent.steps >= steps or (reached == math.inf and agent.steps >= due[0]):
            seconds, due = cpu_seconds() - start, [x for x in due if x > agent.steps]
            result.update(score=score(agent, name), seconds=seconds)
            if result["score"] >= goal - 0.01 * abs(goal):
                reached = min(reached, seconds)
            start = cpu_seconds() - seconds

    agent.learn(steps, watch).env.close()
    return result | {"reached": reached}


def kept(out: Path, key: str, run: Callable[..., dict], *arguments: object) -> dict[str, float]:
    if not (file := out / f"{key}.json").exists():
        file.write_text(json.dumps(run(*arguments)))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    parser.add_argument("--algorithms", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--envs", nargs="+", choices=SUITE, default=list(SUITE))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print("| Algorithm | Env | Steps | SB3 | Seconds | Ours | Seconds | To SB3's score | Sooner |")
    print("|---" * 9 + "|")
    for algorithm, name in itertools.product(args.algorithms, args.envs):
        if (peer := PEERS[algorithm]) not in SUITE[name]:
            continue
        runs = [
            kept(args.out, f"sb3-{peer}-{name}-{x}", run_sb3, peer, name, x) for x in args.seeds
        ]
        theirs = {key: median(run[key] for run in runs) for key in runs[0]}
        runs = [
            kept(args.out, f"{algorithm}-{name}-{x}", run_ours, algorithm, name, x, theirs["score"])
            for x in args.seeds
        ]
        ours = {key: median(run[key] for run in runs) for key in runs[0]}
        print(
            f"| {algorithm.upper()} | {name} | {SUITE[name][peer] // 1000}k "
            f"| {theirs['score']:.4g} | {theirs['seconds']:.0f} "
            f"| {ours['score']:.4g} | {ours['seconds']:.0f} | {ours['reached']:.1f} "
            f"| {theirs['seconds'] / ours['reached']:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
