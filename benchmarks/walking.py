"""Trains and scores the legged robots: `python -m benchmarks.walking [ROBOT ...] [--seeds ...]`.

Each run is the default `surefoot train ALGORITHM TASK --randomize`, timed as a whole command from
an empty compilation cache, beside the time that `surefoot/Barkour`'s rate gives for PPO's recipe.
It is scored on randomized 20 s episodes, with noise and pushes, under the file's own physics.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import surefoot as sf
from benchmarks.harness import caches_in
from surefoot.runs import build

SHIPPED = ("Go1", "BarkourVB", "G1")
UNTUNED = {
    "Spot": ("boston_dynamics_spot", ["FL", "FR", "HL", "HR"]),
    "T1": ("booster_t1", ["left_foot_link", "right_foot_link"]),
    "H1": ("unitree_h1", ["left_ankle_link", "right_ankle_link"]),
}
"""No tuning has seen these. They are given nothing but their feet."""


def __getattr__(name: str) -> sf.robots.Joystick:
    """So that the command line finds `benchmarks.walking:Spot`."""
    if name not in UNTUNED:
        raise AttributeError(name)
    return sf.robots.Joystick(sf.robots.menagerie(UNTUNED[name][0]), UNTUNED[name][1])


def barkour_seconds() -> float:
    """The recipe's steps at its steady, compiled rate. Starting and compiling are left out."""
    run = build.resolve({"algorithm": "ppo", "task": "surefoot/Barkour", "randomize": True})
    agent = build.build_agent(run).learn(50_000)
    before, start = agent.steps, time.perf_counter()
    with agent.learn(300_000).env:
        return run["steps"] * (time.perf_counter() - start) / (agent.steps - before)


def train(algorithm: str, robot: str, seed: int, out: Path) -> float:
    task = f"surefoot/{robot}" if robot in SHIPPED else f"benchmarks.walking:{robot}"
    return timed([algorithm, task], seed, out)


def timed(words: list[str], seed: int, out: Path) -> float:
    command = ["train", *words, "--randomize", f"--seed={seed}", f"--out={out}", "--quiet"]
    with tempfile.TemporaryDirectory() as cache:
        empty = os.environ | caches_in(cache)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "surefoot", *command], env=empty, check=True)
        return time.perf_counter() - start


def score(robot: str, run: Path, episodes: int) -> tuple[float, ...]:
    """The velocity error, the yaw error, the share of falls, and the speed when told 0.8 m/s."""
    source = getattr(sf.robots, robot) if robot in SHIPPED else __getattr__(robot)
    agent, full = sf.load(run), {"physics": "full"}
    with sf.make(source, episodes, randomize=True, env_kwargs=full) as env:
        result = sf.evaluate(agent, env, episodes, seed=10_000)
    with sf.make(source, seed=0, env_kwargs=full | {"command": (0.8, 0, 0)}) as env:
        places = []
        for _ in range(2):
            env.rollout(150, agent.predict)
            places.append(env.mujoco()[1].qpos[:2])
        speed = np.linalg.norm(places[1] - places[0]) / (150 * env.dt)
    return result.info["velocity_error"], result.info["yaw_error"], result.terminated, float(speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", nargs="*", default=SHIPPED, help=str([*SHIPPED, *UNTUNED]))
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    parser.add_argument("--episodes", type=int, default=200, help="0 trains and does not score")
    parser.add_argument("--out", type=Path, default="runs/walking", help="runs there are reused")
    args = parser.parse_args()
    folder = args.out if args.algorithm == "ppo" else args.out / args.algorithm
    runs = {(x, seed): folder / f"{x}-{seed}" for x in args.robots for seed in args.seeds}
    if missing := [key for key, path in runs.items() if not path.exists()]:
        print(f"surefoot/Barkour's recipe: {barkour_seconds():.0f} s", flush=True)
    for robot, seed in missing:
        seconds = train(args.algorithm, robot, seed, runs[robot, seed])
        print(f"{robot}, seed {seed}: {seconds:.0f} s", flush=True)
    row = "{}, {}: {:.3f} m/s, {:.3f} rad/s, {:.1%} falls; {:.2f} m/s when told 0.8".format
    for robot in args.robots if args.episodes else ():
        scores = []
        for seed in args.seeds:
            scores.append(score(robot, runs[robot, seed], args.episodes))
            print(row(robot, f"seed {seed}", *scores[-1]), flush=True)
        print(row(robot, "median", *map(statistics.median, zip(*scores, strict=True))), flush=True)


if __name__ == "__main__":
    main()
