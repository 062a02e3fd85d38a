"""Trains and scores the skills: `python -m benchmarks.skills [SKILL ...] [--clips FOLDER]`.

Each run is the default `surefoot train ppo TASK --randomize`, timed as `benchmarks.walking` times
its own. It is scored as `surefoot eval` does: randomized, on C MuJoCo and in full physics.
"""

import argparse
from pathlib import Path

import torch

import surefoot as sf
from benchmarks.published import train
from surefoot.runs.scoring import StoredRun


def score(run: Path, episodes: int) -> str:
    stored = StoredRun.open(run)
    with stored.env(episodes) as env:
        result = sf.evaluate(stored.agent, env, episodes, seed=10_000)
        found = [f"{result.success_rate:.1%} succeed"]
        found += [f"{x} {y:.3f} m" for x, y in result.info.items() if x.endswith("_error")]
        if "top_torque" in result.info:
            env.reset(seed=10_000)
            info = env.rollout(result.lengths[0], stored.agent.predict).info
            for name in ("top_torque", "top_speed"):
                median, most = info[name].amax(0).quantile(torch.tensor([0.5, 1])).tolist()
                found.append(f"{name} {median:.1f} in the median episode and {most:.1f} at most")
    return ", ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("skills", nargs="*", help="Go1GetUp, PandaLift, or the stem of a clip")
    parser.add_argument("--clips", type=Path, help="a folder of CSV clips for the G1")
    parser.add_argument("--fps", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[50, 51, 52])
    parser.add_argument("--episodes", type=int, default=100, help="0 trains and does not score")
    parser.add_argument("--out", type=Path, default="runs/skills", help="runs there are reused")
    args = parser.parse_args()
    jobs = {name: (f"surefoot/{name}", {}) for name in ("Go1GetUp", "PandaLift")}
    for clip in sorted(args.clips.absolute().glob("*.csv")) if args.clips else ():
        jobs[clip.stem] = "surefoot/G1Imitate", {"motion": clip, "fps": args.fps}
    if unknown := set(args.skills) - set(jobs):
        parser.error(f"There is no {unknown.pop()}. Choose from {', '.join(jobs)}.")
    for name in args.skills or jobs:
        for seed in args.seeds:
            train(*jobs[name], seed, run := args.out / f"{name}-{seed}")
            if args.episodes:
                print(f"{name}, seed {seed}: {score(run, args.episodes)}", flush=True)


if __name__ == "__main__":
    main()
