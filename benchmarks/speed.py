"""Surefoot beside its peers: `python -m benchmarks.speed [--device D] [WORKLOAD ...]`."""

import argparse
import sys
from dataclasses import dataclass
from functools import partial

from benchmarks import jax_workloads, memory, ranks, stepping, training
from benchmarks.harness import Contestant, race

OURS = "Surefoot"


@dataclass(frozen=True)
class Workload:
    title: str
    ours: Contestant
    peers: dict[str, tuple[Contestant, float | None]]
    """Each peer, with the ratio of our rate to its rate that is the goal on two CPU cores."""
    rounds: int = 15


def workloads(device: str) -> dict[str, Workload]:
    def native(task: str, steps: int, goal: float) -> Workload:
        ours = partial(stepping.surefoot, task, steps, device, engine="native")
        peers = {"EnvPool": (partial(stepping.envpool, task, steps), goal)}
        return Workload(f"Step 16 {task}, native", ours, peers)

    def ppo(name: str, steps: int, sb3: float, sbx: float) -> Workload:
        peers = {
            "Stable-Baselines3": (
                partial(training.peer_ppo, "stable_baselines3", name, steps, device),
                sb3,
            ),
            "SBX": (partial(training.peer_ppo, "sbx", name, steps, device), sbx),
        }
        title = f"{name.upper()}: PPO on {training.PPO_WORKLOADS[name][0]}"
        return Workload(title, partial(training.surefoot_ppo, name, steps, device), peers)

    def recurrent(task: str, steps: int, peer_steps: int) -> Workload:
        peers: dict[str, tuple[Contestant, float | None]] = {
            f"sb3-contrib, {threads} thread(s)": (
                partial(memory.sb3_contrib, task, peer_steps, device, threads),
                5,
            )
            for threads in (1, 2)
        }
        ours = partial(memory.surefoot, task, steps, device)
        return Workload(f"Recurrent PPO on {task}", ours, peers, rounds=5)

    return {
        "cheetah": native("HalfCheetah-v5", 1000, 1.2),
        "hopper": native("Hopper-v5", 600, 0.9),
        "ant": native("Ant-v5", 250, 0.9),
        "cartpole": Workload(
            "Step 16 CartPole-v1, serial",
            partial(stepping.surefoot, "CartPole-v1", 3000, device),
            {"SyncVectorEnv": (partial(stepping.gymnasium, "CartPole-v1", 3000, "sync"), 0.85)},
        ),
        "envpool": Workload(
            "Step an EnvPool of 64 HalfCheetah-v5, through sf.make",
            partial(stepping.through_us, "HalfCheetah-v5", 250, device, 64),
            {"The pool itself": (partial(stepping.envpool, "HalfCheetah-v5", 250, 64), 0.9)},
        ),
        "rough": Workload(
            "Step 128 Go1s on the hardest rough ground",
            partial(stepping.go1s, device, terrain="rough", terrain_level=1),
            {"On the flat": (partial(stepping.go1s, device), 0.5)},
        ),
        "p1": ppo("p1", 8192, 4, 2.5),
        "p2": ppo("p2", 5120, 3.5, 2),
        "recurrent": recurrent("CartPole-v1", 2560, 768),
        "recurrent-pendulum": recurrent("Pendulum-v1", 4096, 4096),
        "parallel": Workload(
            "Step 16 HalfCheetah-v5, parallel with 2 workers",
            partial(stepping.surefoot, "HalfCheetah-v5", 500, device, engine="parallel", workers=2),
            {
                "SyncVectorEnv": (partial(stepping.gymnasium, "HalfCheetah-v5", 500, "sync"), 1.4),
                "AsyncVectorEnv": (partial(stepping.gymnasium, "HalfCheetah-v5", 250, "async"), 3),
            },
        ),
        "barkour": Workload(
            "Step 256 Barkours, native",
            partial(
                stepping.surefoot,
                "surefoot/Barkour",
                50,
                device,
                256,
                engine="native",
                randomize=True,
            ),
            {"Bare mujoco.batch": (partial(stepping.bare_barkour, 50, 256), 0.7)},
        ),
        "brax": Workload(
            "Step 256 Brax hoppers (spring), with restarts",
            partial(
                stepping.surefoot, "brax/hopper", 150, device, 256, env_kwargs={"backend": "spring"}
            ),
            {"Bare jitted step": (partial(jax_workloads.bare_hoppers, 150, 256), 0.8)},
        ),
        "g1": Workload(
            "G1: gradients through 10 Brax halfcheetahs",
            partial(jax_workloads.g1_surefoot, 3, device),
            {
                "Pure JAX": (partial(jax_workloads.g1_jax, 3), 1 / 1.3),
                "TorchRL": (partial(jax_workloads.g1_torchrl, 1, device), 3),
            },
            rounds=9,
        ),
        "cache": Workload(
            "Processes a second that reach a Brax step, with a warm cache",
            partial(jax_workloads.first_step, True, device),
            {"With an empty cache": (partial(jax_workloads.first_step, False, device), 3)},
            rounds=3,
        ),
        "s1": Workload(
            "S1: SAC on HalfCheetah-v5",
            partial(training.surefoot_sac, 200, device),
            {
                "Stable-Baselines3": (
                    partial(training.peer_sac, "stable_baselines3", 120, device),
                    2,
                ),
                "SBX": (partial(training.peer_sac, "sbx", 120, device), 1.05),
                "Its products alone": (partial(training.sac_products, 200, device), None),
            },
            rounds=9,
        ),
        "sunrise": Workload(
            "Updates of SUNRISE with 5 members",
            partial(training.updates, "Sunrise", 40, device),
            {"Our SAC": (partial(training.updates, "SAC", 200, device), 1 / 5.5)},
        ),
        "replay": Workload(
            "Samples of 256 from 1M transitions",
            partial(training.replay_samples, 1_000_000, 2000, device),
            {"From 100k": (partial(training.replay_samples, 100_000, 2000, device), None)},
        ),
        "hindsight": Workload(
            "Relabelled samples of 256 from 1M transitions",
            partial(training.hindsight_samples, 1_000_000, 300, device),
            {"From 100k": (partial(training.hindsight_samples, 100_000, 300, device), None)},
        ),
        "dqn": Workload(
            "DQN on Acrobot-v1",
            partial(training.surefoot_dqn, 1000, device),
            {
                f"Stable-Baselines3, {threads} thread(s)": (
                    partial(training.peer_dqn, 300, device, threads),
                    3,
                )
                for threads in (1, 2)
            },
            rounds=9,
        ),
        "ranks": Workload(
            "P1 on two ranks of one core",
            partial(ranks.ranks, 2, 8192),
            {"One rank": (partial(ranks.ranks, 1, 8192), 1.6)},
        ),
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="WORKLOAD", help=", ".join(workloads("cpu")))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, help="by default each workload's own")
    parser.add_argument("--without", nargs="*", default=[], metavar="PEER", help="peers to skip")
    parser.add_argument("--alone", action="store_true", help="skip every peer")
    args = parser.parse_args()
    known = workloads(args.device)
    if unknown := set(args.only) - set(known):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(known)}")
    print("| Workload | Library | Rate a second (min to max) | Start-up, s | Ratio | Goal |")
    print("|---|---|---|---|---|---|")
    missed = 0
    for workload in (known[name] for name in args.only or known):
        skipped = workload.peers if args.alone else args.without
        peers = {name: peer for name, peer in workload.peers.items() if name not in skipped}
        timings = race(
            {OURS: workload.ours} | {n: p[0] for n, p in peers.items()},
            args.rounds or workload.rounds,
        )
        for name, timing in timings.items():
            ratio, goal = timings[OURS].ratio_to(timing), peers.get(name, (None, None))[1]
            goal = goal if args.device == "cpu" else None
            missed += bool(goal and ratio < goal)
            cells = [
                workload.title if name == OURS else "",
                name,
                "{} ({} to {})".format(
                    *map(_number, (timing.rate, min(timing.rates), max(timing.rates)))
                ),
                f"{timing.startup:.0f}",
                "" if name == OURS else f"{ratio:.2f}x",
                f"{goal:.3g}x{', MISSED' if ratio < goal else ''}" if goal else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
