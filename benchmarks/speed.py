"""Surefoot beside its peers: `python -m benchmarks.speed [--device D] [WORKLOAD ...]`.

Each peer races at all of its settings that could matter, and its best is reported. The command
fails only if a workload breaks.
"""

import argparse
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks import jax_workloads, memory, pair, ranks, stepping, training
from benchmarks.harness import Contestant, Timing, race
from benchmarks.tunings import Tunings, as_it_is, on_threads, pinned_or_not

OURS = "Surefoot"


@dataclass(frozen=True)
class Workload:
    title: str
    ours: Contestant
    peers: dict[str, Tunings]
    rounds: int = 9


def workloads(device: str) -> dict[str, Workload]:
    return _ppo(device) | _off_policy(device) | _stepping(device) | _jax(device)


def _ppo(device: str) -> dict[str, Workload]:
    def against_the_pair(task: str, iterations: int) -> Workload:
        peer = partial(pair.rsl_rl, task, iterations, device)
        tunings = {
            f"{threads}, {'compiled' if compiled else 'eager'}": contestant
            for compiled in (False, True)
            for threads, contestant in on_threads(peer, compiled).items()
        }
        return Workload(
            f"PPO on 64 {task}",
            partial(pair.surefoot, task, iterations, device),
            {
                "rsl_rl on EnvPool": tunings,
                "The physics alone": as_it_is(pair.physics, task, iterations),
            },
        )

    def against_sb3(name: str, steps: int) -> Workload:
        return Workload(
            f"PPO on {training.PPO_WORKLOADS[name][0]}",
            partial(training.surefoot_ppo, name, steps, device),
            {
                peer: on_threads(training.peer_ppo, library, name, steps, device)
                for peer, library in training.PEERS.items()
            },
        )

    def recurrent(task: str, steps: int, peer_steps: int) -> Workload:
        return Workload(
            f"Recurrent PPO on {task}",
            partial(memory.surefoot, task, steps, device),
            {"sb3-contrib": on_threads(memory.sb3_contrib, task, peer_steps, device)},
            rounds=5,
        )

    return {
        "rsl-cheetah": against_the_pair("HalfCheetah-v5", 10),
        "rsl-ant": against_the_pair("Ant-v5", 4),
        "ppo-cheetah": against_sb3("ppo-cheetah", 8192),
        "ppo-cartpole": against_sb3("ppo-cartpole", 5120),
        "recurrent": recurrent("CartPole-v1", 2560, 768),
        "recurrent-pendulum": recurrent("Pendulum-v1", 4096, 4096),
        "ranks": Workload(
            "ppo-cheetah on two ranks of one core",
            partial(ranks.ranks, 2, 8192),
            {"One rank": as_it_is(ranks.ranks, 1, 8192)},
        ),
    }


def _off_policy(device: str) -> dict[str, Workload]:
    def dqn(task: str, steps: int, peer_steps: int) -> Workload:
        return Workload(
            f"DQN on {task}",
            partial(training.surefoot_dqn, task, steps, device),
            {"Stable-Baselines3": on_threads(training.peer_dqn, task, peer_steps, device)},
        )

    peers = {
        peer: on_threads(training.peer_sac, library, 120, device)
        for peer, library in training.PEERS.items()
    }
    return {
        "sac-cheetah": Workload(
            "SAC on HalfCheetah-v5",
            partial(training.surefoot_sac, 200, device),
            peers | {"Its products alone": as_it_is(training.sac_products, 200, device)},
        ),
        "kernel": Workload(
            "sac-cheetah with our matrix product",
            partial(training.surefoot_sac, 200, device),
            {"With PyTorch's": as_it_is(training.sac_without_our_kernel, 200, device)},
        ),
        "sunrise": Workload(
            "Updates of SUNRISE with 5 members",
            partial(training.updates, "Sunrise", 40, device),
            {"Our SAC": as_it_is(training.updates, "SAC", 200, device)},
        ),
        "dqn-acrobot": dqn("Acrobot-v1", 1000, 300),
        "dqn-cartpole": dqn("CartPole-v1", 1536, 512),
        "replay": Workload(
            "Samples of 256 from 1M transitions",
            partial(training.replay_samples, 1_000_000, 2000, device),
            {"From 100k": as_it_is(training.replay_samples, 100_000, 2000, device)},
        ),
        "hindsight": Workload(
            "Relabelled samples of 256 from 1M transitions",
            partial(training.hindsight_samples, 1_000_000, 300, device),
            {"From 100k": as_it_is(training.hindsight_samples, 100_000, 300, device)},
        ),
    }


def _stepping(device: str) -> dict[str, Workload]:
    def native(task: str, steps: int) -> Workload:
        return Workload(
            f"Step 16 {task}, native",
            partial(stepping.surefoot, task, steps, device, engine="native"),
            {"EnvPool": pinned_or_not(stepping.envpool, task, steps, 16)},
        )

    cheetah, barkour = "HalfCheetah-v5", "surefoot/Barkour"
    return {
        "step-cheetah": native(cheetah, 1000),
        "step-hopper": native("Hopper-v5", 600),
        "step-ant": native("Ant-v5", 250),
        "step-cartpole": Workload(
            "Step 16 CartPole-v1, serial",
            partial(stepping.surefoot, "CartPole-v1", 3000, device),
            {"SyncVectorEnv": as_it_is(stepping.gymnasium, "CartPole-v1", 3000, "sync")},
        ),
        "parallel": Workload(
            f"Step 16 {cheetah}, parallel with 2 workers",
            partial(stepping.surefoot, cheetah, 500, device, engine="parallel", workers=2),
            {
                "SyncVectorEnv": as_it_is(stepping.gymnasium, cheetah, 500, "sync"),
                "AsyncVectorEnv": as_it_is(stepping.gymnasium, cheetah, 250, "async"),
            },
        ),
        "envpool": Workload(
            f"Step an EnvPool of 64 {cheetah}, through sf.make",
            partial(stepping.through_us, cheetah, 250, device, 64),
            {"The pool itself": pinned_or_not(stepping.envpool, cheetah, 250, 64)},
        ),
        "step-barkour": Workload(
            "Step 256 Barkours, native",
            partial(stepping.surefoot, barkour, 50, device, 256, engine="native", randomize=True),
            {"The physics alone": as_it_is(stepping.bare_barkour, 50, 256)},
        ),
        "step-rough": Workload(
            "Step 128 Go1s on the hardest rough ground",
            partial(stepping.go1s, device, terrain="rough", terrain_level=1),
            {"On the flat": as_it_is(stepping.go1s, device)},
        ),
    }


def _jax(device: str) -> dict[str, Workload]:
    spring = {"backend": "spring"}
    robots = 64 if device == "cpu" else 4096
    go1s = partial(stepping.surefoot, "surefoot/Go1", 20, device, robots, randomize=True)
    return {
        "mjx": Workload(
            f"Step {robots} Go1s, jax",
            partial(go1s, engine="jax"),
            {"On native": as_it_is(partial(go1s, engine="native"))},
        ),
        "step-brax": Workload(
            "Step 256 Brax hoppers (spring), with restarts",
            partial(stepping.surefoot, "brax/hopper", 150, device, 256, env_kwargs=spring),
            {"A bare jitted step": as_it_is(jax_workloads.bare_hoppers, 150, 256)},
        ),
        "gradients": Workload(
            "Gradients through 10 Brax halfcheetahs",
            partial(jax_workloads.g1_surefoot, 3, device),
            {
                "Pure JAX": as_it_is(jax_workloads.g1_jax, 3),
                "TorchRL": on_threads(jax_workloads.g1_torchrl, 1, device),
            },
        ),
        "cache": Workload(
            "Processes that reach a Brax step, with a warm cache",
            partial(jax_workloads.first_step, True, device),
            {"With an empty cache": as_it_is(jax_workloads.first_step, False, device)},
            rounds=3,
        ),
    }


def rows(workload: Workload, peers: dict[str, Tunings], rounds: int) -> Iterator[list[str]]:
    entered = {f"{peer}: {how}": x for peer in peers for how, x in peers[peer].items()}
    timings = race({OURS: workload.ours} | entered, rounds)
    ours = timings[OURS]
    yield [workload.title, OURS, "", *_cells(ours), ""]
    for peer, tunings in peers.items():
        ratios = {how: ours.ratio_to(timings[f"{peer}: {how}"]) for how in tunings}
        best = min(ratios, key=ratios.__getitem__)
        yield ["", peer, best, *_cells(timings[f"{peer}: {best}"]), f"{ratios[best]:.2f}x"]


def _cells(timing: Timing) -> list[str]:
    rates = timing.rate, min(timing.rates), max(timing.rates)
    numbers = [f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" for rate in rates]
    return ["{} ({} to {})".format(*numbers), f"{timing.startup:.0f}"]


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
    print("| Workload | Library | At its best | Rate a second (min to max) | Start-up, s | Ratio |")
    print("|---|---|---|---|---|---|")
    broken = []
    for name in args.only or known:
        workload = known[name]
        skipped = workload.peers if args.alone else args.without
        peers = {peer: tunings for peer, tunings in workload.peers.items() if peer not in skipped}
        try:
            for cells in rows(workload, peers, args.rounds or workload.rounds):
                print(f"| {' | '.join(cells)} |", flush=True)
        except (EOFError, OSError):  # a contestant's process has ended, and has said why
            traceback.print_exc(limit=0)
            broken.append(name)
    if broken:
        print(f"These workloads broke: {', '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
