"""Trains and scores the Go1 on rough ground: `python -m benchmarks.rough [--seeds ...]`.

Teacher and student are the two default commands, timed as `benchmarks.walking` times its own. They
are scored on randomized 20 s episodes at `terrain_level=1`, under the file's own physics. The first
seed's are also scored on each kind of ground apart, beside a policy that trained on the flat.
"""

import argparse
import statistics
from pathlib import Path

import surefoot as sf
from benchmarks.walking import timed
from surefoot.robots.patches import KINDS

TASK = "surefoot/Go1Rough"


def score(task: str, run: Path, episodes: int, terrain: str, level: float) -> tuple[float, float]:
    """The velocity error and the share of falls, on bumps and blocks that training never saw."""
    ground = {"physics": "full", "terrain": terrain, "terrain_level": level, "terrain_seed": 1}
    with sf.make(task, episodes, engine="native", randomize=True, env_kwargs=ground) as env:
        result = sf.evaluate(sf.load(run), env, episodes, seed=10_000)
    return result.info["velocity_error"], result.terminated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    parser.add_argument("--episodes", type=int, default=200, help="0 leaves the main scores out")
    parser.add_argument("--each", type=int, default=40, help="episodes on each kind, or 0")
    parser.add_argument("--level", type=float, default=1)
    parser.add_argument("--out", type=Path, default="runs/walking", help="runs there are reused")
    args = parser.parse_args()

    def run(name: str, seed: int) -> Path:
        return args.out / f"{name}-{seed}"

    commands = {run("Go1", args.seeds[0]): (["ppo", "surefoot/Go1"], args.seeds[0])}
    for seed in args.seeds:
        commands[run("teacher", seed)] = ["ppo", TASK], seed
        commands[run("student", seed)] = (
            ["distill", TASK, f"--teacher={run('teacher', seed)}"],
            seed,
        )
    for path in [path for path in commands if not path.exists()]:
        print(f"{path.name}: {timed(*commands[path], path)}", flush=True)

    row = "{}, {}: {:.3f} m/s, {:.1%} falls".format
    for name in ("teacher", "student") if args.episodes else ():
        scores = []
        for seed in args.seeds:
            scores.append(score(TASK, run(name, seed), args.episodes, "rough", args.level))
            print(row(name, f"seed {seed}", *scores[-1]), flush=True)
        print(row(name, "median", *map(statistics.median, zip(*scores, strict=True))), flush=True)
    for kind in KINDS if args.each else ():
        for name, task in [("teacher", TASK), ("student", TASK), ("Go1", "surefoot/Go1")]:
            result = score(task, run(name, args.seeds[0]), args.each, kind, args.level)
            print(row(name, kind, *result), flush=True)


if __name__ == "__main__":
    main()
