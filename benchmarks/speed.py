"""Surefoot beside its peers: `python -m benchmarks.speed [--device D] [WORKLOAD ...]`."""

import argparse
import sys
from dataclasses import dataclass
from functools import partial

from benchmarks import stepping, training
from benchmarks.harness import Contestant, race

OURS = "Surefoot"


@dataclass(frozen=True)
class Workload:
    title: str
    ours: Contestant
    peers: dict[str, tuple[Contestant, float | None]]
    """Each peer, with the ratio of our rate to its rate that is the goal on two CPU cores."""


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

    return {
        "cheetah": native("HalfCheetah-v5", 1000, 1.2),
        "hopper": native("Hopper-v5", 600, 0.9),
        "ant": native("Ant-v5", 250, 0.9),
        "cartpole": Workload(
            "Step 16 CartPole-v1, serial",
            partial(stepping.surefoot, "CartPole-v1", 3000, device),
            {"SyncVectorEnv": (partial(stepping.gymnasium, "CartPole-v1", 3000, "sync"), 0.85)},
        ),
        "p1": ppo("p1", 8192, 4, 2.5),
        "p2": ppo("p2", 5120, 3.5, 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="WORKLOAD", help=", ".join(workloads("cpu")))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--without", nargs="*", default=[], metavar="PEER", help="peers to skip")
    args = parser.parse_args()
    known = workloads(args.device)
    if unknown := set(args.only) - set(known):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(known)}")
    print("| Workload | Library | Rate a second (min to max) | Start-up, s | Ratio | Goal |")
    print("|---|---|---|---|---|---|")
    missed = 0
    for workload in (known[name] for name in args.only or known):
        peers = {name: peer for name, peer in workload.peers.items() if name not in args.without}
        timings = race({OURS: workload.ours} | {n: p[0] for n, p in peers.items()}, args.rounds)
        for name, timing in timings.items():
            ratio, goal = timings[OURS].ratio_to(timing), peers.get(name, (None, None))[1]
            goal = goal if args.device == "cpu" else None
            missed += bool(goal and ratio < goal)
            cells = [
                workload.title if name == OURS else "",
                name,
                f"{timing.rate:,.0f} ({min(timing.rates):,.0f} to {max(timing.rates):,.0f})",
                f"{timing.startup:.0f}",
                "" if name == OURS else f"{ratio:.2f}x",
                f"{goal:.3g}x{', MISSED' if ratio < goal else ''}" if goal else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
