"""Trains and scores the legged robots: `python -m benchmarks.walking [ROBOT ...] [--seeds ...]`.

Each run is the default `surefoot train ALGORITHM TASK --randomize`, timed as a whole command from
an empty compilation cache. `--against COMMIT` times that commit's too, on the first seed. A run is
scored on C MuJoCo in full physics, on randomized 20 s episodes with noise and pushes.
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
from benchmarks.harness import caches_in, source_at

SHIPPED = ("Go1", "BarkourVB", "G1")


def train(algorithm: str, robot: str, seed: int, out: Path, source: Path | None = None) -> str:
    return timed([algorithm, f"surefoot/{robot}"], seed, out, source)


def timed(words: list[str], seed: int, out: Path, source: Path | None = None) -> str:
    """The command's seconds and its peak memory, with this code or with that in `source`."""
    command = ["train", *words, "--randomize", f"--seed={seed}", f"--out={out}", "--quiet"]
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | caches_in(cache)
        variables |= {"PYTHONPATH": str(source / "src")} if source else {}
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "surefoot", *command], env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1024:.0f} MB"


def score(robot: str, run: Path, episodes: int) -> tuple[float, ...]:
    """The velocity error, the yaw error, the share of falls, and the speed when told 0.8 m/s."""
    source = getattr(sf.robots, robot)
    agent, full = sf.load(run), {"physics": "full"}
    with sf.make(source, episodes, engine="native", randomize=True, env_kwargs=full) as env:
        result = sf.evaluate(agent, env, episodes, seed=10_000)
    with sf.make(
        source, engine="native", seed=0, env_kwargs=full | {"command": (0.8, 0, 0)}
    ) as env:
        places = []
        for _ in range(2):
            env.rollout(150, agent.predict)
            places.append(env.mujoco()[1].qpos[:2])
        speed = np.linalg.norm(places[1] - places[0]) / (150 * env.dt)
    return result.info["velocity_error"], result.info["yaw_error"], result.terminated, float(speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", nargs="*", default=SHIPPED, help=", ".join(SHIPPED))
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    parser.add_argument("--episodes", type=int, default=200, help="0 trains and does not score")
    parser.add_argument("--out", type=Path, default="runs/walking", help="runs there are reused")
    parser.add_argument("--against", metavar="COMMIT", help="time this commit's run as well")
    args = parser.parse_args()
    folder = args.out if args.algorithm == "ppo" else args.out / args.algorithm
    runs = {(x, seed): folder / f"{x}-{seed}" for x in args.robots for seed in args.seeds}
    for (robot, seed), path in runs.items():
        if args.against and seed == args.seeds[0]:
            with source_at(args.against) as source:
                cost = train(args.algorithm, robot, seed, source / "run", source)
            print(f"{robot}, seed {seed}, at {args.against}: {cost}", flush=True)
        if not path.exists():
            print(f"{robot}, seed {seed}: {train(args.algorithm, robot, seed, path)}", flush=True)
    row = "{}, {}: {:.3f} m/s, {:.3f} rad/s, {:.1%} falls; {:.2f} m/s when told 0.8".format
    for robot in args.robots if args.episodes else ():
        scores = []
        for seed in args.seeds:
            scores.append(score(robot, runs[robot, seed], args.episodes))
            print(row(robot, f"seed {seed}", *scores[-1]), flush=True)
        print(row(robot, "median", *map(statistics.median, zip(*scores, strict=True))), flush=True)


if __name__ == "__main__":
    main()
