"""Trains shipped recipes on several seeds and scores them.

    python -m benchmarks.learning ppo:CartPole-v1 sac:Pendulum-v1 [--seeds 0 1 2] [--jobs 2]

A job may carry settings that override its recipe: `ppo:Ant-v5:gamma=0.98:steps=5M`. Gymnasium
tasks are scored on plain Gymnasium envs, on episodes that training never saw. The score is the
return, or the percentage of successes if the env reports them.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def train_and_score(
    job: str, seed: int, episodes: int, out: Path, evaluation_seed: int = 10_000
) -> dict[str, float]:
    start = time.perf_counter()

    import surefoot as sf
    from surefoot.runs import build

    algorithm, task, *overrides = job.split(":")
    settings: dict[str, Any] = dict(word.split("=") for word in overrides)
    run = build.resolve({"algorithm": algorithm, "task": task, "seed": seed, **settings})
    agent = build.build_agent(run)
    folder = out / f"{job.replace(':', '-').replace('/', '-')}-{seed}"
    with agent.env:
        sf.train(agent, run["steps"], folder, progress=False)
    seconds = time.perf_counter() - start
    engine = agent.env.engine if "/" in task else "serial"
    changes = {"engine": engine, "workers": None, "requires_grad": False}
    with build.build_env(run, num_envs=min(episodes, 50), **changes) as env:
        result = sf.evaluate(agent, env, episodes, seed=evaluation_seed)
    score = result.mean if result.success_rate is None else 100 * result.success_rate
    return {"score": score, "steps": agent.steps, "seconds": seconds}


def _run(free: Any, cores: int, *job: Any) -> dict[str, float]:
    place = free.get()
    try:
        if hasattr(os, "sched_setaffinity"):  # its own cores, so that jobs leave each other alone
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[place * cores :][:cores])
        return train_and_score(*job)
    finally:
        free.put(place)


def main() -> None:
    from surefoot.core.machine import cores

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipes", nargs="+", metavar="ALGORITHM:TASK")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, sharing the cores")
    parser.add_argument(
        "--out", type=Path, default=Path("runs", time.strftime("learning-%m%d-%H%M%S"))
    )
    args = parser.parse_args()
    context, jobs = multiprocessing.get_context("spawn"), min(args.jobs, cores())
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool,
    ):
        free = manager.Queue()
        for place in range(jobs):
            free.put(place)
        futures = {
            job: [
                pool.submit(_run, free, cores() // jobs, job, seed, args.episodes, args.out)
                for seed in args.seeds
            ]
            for job in args.recipes
        }
        print(f"| Recipe | Steps | Score, seeds {args.seeds} | Median | Seconds a run |")
        print("|---|---|---|---|---|", flush=True)
        for job, runs in futures.items():
            if error := next(filter(None, (run.exception() for run in runs)), None):
                print(f"| {job} | failed: {error!r} | | | |", flush=True)
                continue
            results = [run.result() for run in runs]
            scores = [result["score"] for result in results]
            cells = [
                job,
                f"{results[0]['steps']:,}",
                ", ".join(f"{value:,.1f}" for value in scores),
                f"{statistics.median(scores):,.1f}",
                ", ".join(f"{result['seconds']:.0f}" for result in results),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
