"""Whole default PPO runs against RL Zoo's recipes: `python -m benchmarks.time_to_score [TASK ...]`.

Each of our runs is a new process with an empty compilation cache, timed from before its imports to
its last checkpoint. After each, Stable-Baselines3 runs the Zoo's recipe for a while. Its time for
the Zoo's million steps is worked out from the median of those rates.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import Work, race
from benchmarks.learning import train_and_score
from benchmarks.training import peer_work

SEEDS, EVALUATION_SEED = [3, 4, 5], 20_000
"""Kept out of tuning, which uses the defaults of `benchmarks.learning`, and seed 100."""
ZOO_STEPS = 1_000_000
ZOO = {
    "HalfCheetah-v5": (5819, 512, 64, 20, 256),
    "Hopper-v5": (2410, 512, 32, 5, 256),
    "Walker2d-v5": (3479, 512, 32, 20, 64),
    "Ant-v5": (1327, 2048, 64, 10, 64),
}
"""The published return, and the settings that decide the work: `n_steps`, `batch_size`, `n_epochs`
and the width. From benchmark.md and hyperparams/ppo.yml of RL Baselines3 Zoo."""


def zoo_recipe(task: str) -> Work:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    _, n_steps, batch_size, n_epochs, width = ZOO[task]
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


def in_a_cold_process(fn: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"), empty)
        with mock.patch.dict(os.environ, caches), ProcessPoolExecutor(1, context) as pool:
            return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(ZOO))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("zoo-%m%d-%H%M%S")))
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(ZOO):
        parser.error(f"no task {unknown.pop()!r}; choose from {', '.join(ZOO)}")
    print(
        f"| Task | Steps | Return, seeds {args.seeds} | Median | Zoo's | Seconds | Zoo's | Ratio |"
    )
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for task in args.tasks or ZOO:
        runs, rates = [], []
        for seed in args.seeds:
            job = (f"ppo:{task}", seed, 50, args.out, EVALUATION_SEED)
            runs.append(in_a_cold_process(train_and_score, *job))
            rates += race({"Zoo": partial(zoo_recipe, task)}, 3)["Zoo"].rates
        returns, seconds = ([run[key] for run in runs] for key in ("score", "seconds"))
        theirs = ZOO_STEPS / statistics.median(rates)
        cells = [
            task,
            f"{runs[0]['steps']:,}",
            ", ".join(f"{value:.0f}" for value in returns),
            f"{statistics.median(returns):.0f}",
            f"{ZOO[task][0]}",
            ", ".join(f"{value:.0f}" for value in seconds),
            f"{theirs:.0f}",
            f"{theirs / statistics.median(seconds):.1f}x",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
