"""This code beside an earlier commit's: `python -m benchmarks.against COMMIT [WORKLOAD ...]`.

The workload `weights` says whether short seeded runs end with the same weights. The others are
those of `benchmarks.speed`, with both versions in one race.
"""

import argparse
import multiprocessing
import sys
import zlib
from functools import partial
from pathlib import Path

from benchmarks.harness import Contestant, Work, race, source_at
from benchmarks.speed import workloads

HERE = Path(__file__).parents[1]
OFF_POLICY = {"batch_size": 32, "learning_starts": 64, "n_steps": 3, "buffer_size": 1000}
ROBOT = {"n_steps": 16, "actor_keys": ["state"], "symmetry": True, "stagger_steps": 50}
SOAP = {
    "n_steps": 16,
    "optimizer": "soap",
    "lr_schedule": "linear",
    "schedule_steps": 1000,
    "recompute_advantages": True,
    "bound_coef": 0.01,
    "freeze_normalizer_after": 256,
}
RUNS = [
    ("PPO", "CartPole-v1", {}, {"n_steps": 16}),
    ("PPO", "Ant-v5", {}, {"n_steps": 16, "use_sde": True}),
    ("PPO", "surefoot/Barkour", {"randomize": True}, {"n_steps": 16, "actor_keys": ["state"]}),
    ("PPO", "surefoot/Go1", {"randomize": True}, ROBOT | {"recurrent": "gru"}),
    ("PPO", "surefoot/Go1Rough", {"randomize": True}, ROBOT),
    ("PPO", "surefoot/G1", {"randomize": True}, ROBOT),
    ("PPO", "Walker2d-v5", {}, SOAP),
    ("SAC", "Hopper-v5", {}, OFF_POLICY),
    ("SAC", "MountainCarContinuous-v0", {}, OFF_POLICY | {"use_sde": True, "train_freq": 4}),
    ("Sunrise", "Pendulum-v1", {}, OFF_POLICY),
    ("XQC", "HalfCheetah-v5", {}, OFF_POLICY | {"critic_net_arch": (32,), "noise_repeat": 4}),
    ("DQN", "Acrobot-v1", {}, OFF_POLICY | {"noise_repeat": 4}),
    ("Distill", "Pendulum-v1", {}, {"n_steps": 16, "batch_size": 32, "recurrent": "lstm"}),
    ("SHAC", "brax/reacher", {"requires_grad": True, "env_kwargs": {"backend": "spring"}}, {}),
]


def _from(root: Path, contestant: Contestant) -> Work:
    sys.path.insert(0, str(root / "src"))
    import surefoot

    assert Path(surefoot.__file__).is_relative_to(root)
    return contestant()


def _checksums(compile: bool) -> list[int]:
    import surefoot as sf

    found = []
    for name, task, options, settings in RUNS:
        cls = getattr(sf, name)
        config = cls.Config(net_arch=(32,), compile=compile, **settings)
        with sf.make(task, 4, seed=0, **options) as env:
            teacher = {"teacher": sf.PPO(env, sf.PPOConfig(), seed=1)} if name == "Distill" else {}
            weights = cls(env, config, seed=0, **teacher).learn(512).policy.state_dict()
        found.append(zlib.crc32(b"".join(x.numpy().tobytes() for x in weights.values())))
    return found


def compare_weights(earlier: Path, compile: bool) -> bool:
    results = []
    for root in (HERE, earlier):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            results.append(process.apply(_from, (root, partial(_checksums, compile))))
    for (name, task, *_), now, then in zip(RUNS, *results, strict=True):
        print(f"{name} on {task}: {'the same' if now == then else 'OTHER'} weights", flush=True)
    return results[0] == results[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument(
        "only",
        nargs="*",
        default=["weights", "ppo-cheetah", "sac-cheetah", "step-cheetah", "gradients"],
    )
    parser.add_argument("--compile", action="store_true", help="compare compiled runs' weights")
    parser.add_argument("--rounds", type=int, default=15)
    args, same = parser.parse_args(), True
    with source_at(args.commit) as folder:
        for name in args.only:
            if name == "weights":
                same = compare_weights(folder, args.compile)
                continue
            ours, roots = workloads("cpu")[name].ours, {"now": HERE, "then": folder}
            timings = race({k: partial(_from, x, ours) for k, x in roots.items()}, args.rounds)
            now, then = timings.values()
            rates = f"{now.rate:,.0f} against {then.rate:,.0f} a second"
            print(f"{name}: {now.ratio_to(then):.2f}x ({rates})", flush=True)
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
