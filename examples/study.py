"""A whole study: does gSDE help PPO swing up a pendulum? Two variants, five seeds each.

It prints a table and draws a figure. If it is stopped, running it again finishes what is left.
"""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--jobs", type=int, default=2)
args = parser.parse_args()

shared = {"algorithm": "ppo", "task": "Pendulum-v1", "steps": args.steps, "eval_every": 10_000}
variants = {
    "Gaussian": {"use_sde": False, "sde_sample_freq": -1, "log_std_init": 0},
    "gSDE": {"use_sde": True, "sde_sample_freq": 4},
}

folders = {
    name: sf.train_seeds(shared | variant, range(args.seeds), f"runs/study/{name}", jobs=args.jobs)
    for name, variant in variants.items()
}
print(sf.compare(folders, "runs/study/study.pdf"))
print("The figure is runs/study/study.pdf")
