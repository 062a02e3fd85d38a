"""Whole default runs against RL Zoo's recipes: `python -m benchmarks.time_to_score [RECIPE ...]`.

Each of our runs is a new process with an empty compilation cache, timed from before its imports to
its last checkpoint. After each, Stable-Baselines3 runs the Zoo's recipe for a while: PPO beside our
PPO, and SAC beside our XQC. Its time for the Zoo's million steps is worked out from the median of
those rates, at its better number of threads.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.harness import Work, caches_in, race
from benchmarks.learning import train_and_score
from benchmarks.training import peer_work
from benchmarks.tunings import on_threads

SEEDS, EVALUATION_SEED = [40, 41, 42, 43, 44], 20_000
"""Kept out of tuning, which uses the defaults of `benchmarks.learning`, and seeds from 100."""
ZOO_STEPS = 1_000_000
RETURNS = {
    "ppo:HalfCheetah-v5": 5819,
    "ppo:Hopper-v5": 2410,
    "ppo:Walker2d-v5": 3479,
    "ppo:Ant-v5": 1327,
    "xqc:HalfCheetah-v5": 9535,
    "xqc:Hopper-v5": 2326,
    "xqc:Walker2d-v5": 3863,
    "xqc:Ant-v5": 4616,
    "xqc:Humanoid-v5": 5000,
}
"""From benchmark.md of RL Baselines3 Zoo, except for the Humanoid's."""
ZOO_PPO = {
    "HalfCheetah-v5": (512, 64, 20, 256),
    "Hopper-v5": (512, 32, 5, 256),
    "Walker2d-v5": (512, 32, 20, 64),
    "Ant-v5": (2048, 64, 10, 64),
}
"""The settings that decide the work: `n_steps`, `batch_size`, `n_epochs` and the width. From the
Zoo's hyperparams/ppo.yml."""


def zoo_ppo(task: str) -> Work:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    n_steps, batch_size, n_epochs, width = ZOO_PPO[task]
    wide = {"net_arch": [width, width], "activation_fn": torch.nn.ReLU}
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(task, seed=0)),
        n_steps=n_steps,
        batch_size=batch_size,
        n_epochs=n_epochs,
        policy_kwargs=wide if width > 64 else None,
        seed=0,
        device="cpu",
    )
    return peer_work(model, n_steps)


def zoo_sac(task: str) -> Work:
    """The Zoo's work for each step is that of the defaults."""
    from stable_baselines3 import SAC

    return peer_work(SAC("MlpPolicy", task, seed=0, device="cpu"), 150)


def zoo_rate(recipe: str) -> float:
    algorithm, task = recipe.split(":")
    peer = zoo_ppo if algorithm == "ppo" else zoo_sac
    timings = race(on_threads(peer, task), 3)
    return max(timing.rate for timing in timings.values())


def our_run(recipe: str, seed: int, out: Path, cache: Path) -> dict[str, float]:
    cache.mkdir(exist_ok=True)
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, caches_in(cache)), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(train_and_score, recipe, seed, 50, out, EVALUATION_SEED).result()


def row(recipe: str, seeds: list[int], out: Path, time_first: bool) -> list[str]:
    runs, rates = [], []
    timed = seeds[:1] if time_first else seeds
    with tempfile.TemporaryDirectory() as caches:
        for seed in seeds:
            cache = Path(caches, str(seed if seed in timed else seeds[0]))
            runs.append(our_run(recipe, seed, out, cache))
            if seed in timed:
                rates.append(zoo_rate(recipe))
            print(f"{recipe}, seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
    returns = [run["score"] for run in runs]
    seconds = [run["seconds"] for run in runs[: len(timed)]]
    theirs = ZOO_STEPS / statistics.median(rates)
    return [
        recipe,
        f"{runs[0]['steps']:,}",
        ", ".join(f"{value:.0f}" for value in returns),
        f"{statistics.median(returns):.0f}",
        f"{RETURNS[recipe]}",
        ", ".join(f"{value:.0f}" for value in seconds),
        f"{theirs:.0f}",
        f"{theirs / statistics.median(seconds):.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RETURNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument(
        "--time-first", action="store_true", help="time one seed, whose cache the others then use"
    )
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("zoo-%m%d-%H%M%S")))
    args = parser.parse_args()
    recipes = [name if ":" in name else f"ppo:{name}" for name in args.recipes or RETURNS]
    if unknown := set(recipes) - set(RETURNS):
        parser.error(f"no recipe {unknown.pop()!r}; choose from {', '.join(RETURNS)}")
    scores = f"Return, seeds {args.seeds} | Median | To pass"
    print(f"| Recipe | Steps | {scores} | Seconds | The Zoo's | Ratio |\n{'|---' * 8}|", flush=True)
    for recipe in recipes:
        print(f"| {' | '.join(row(recipe, args.seeds, args.out, args.time_first))} |", flush=True)


if __name__ == "__main__":
    main()
