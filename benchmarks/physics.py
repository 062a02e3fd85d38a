"""Times the `simd` engine beside its peers: `python -m benchmarks.physics [JOB ...]`.

Both sides of a job run in one process and take turns, on the same model under the same random
actions. A ratio is the median over the turns. For the newest MuJoCo, run this in `.venv-newest`.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

import surefoot as sf
from surefoot.engines.mujoco import Untimed
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.lanes import kernel

Turn = Callable[[], float]
"""Does some work, and gives the seconds that a step of one slot took."""

TURNS, NOISE = 7, 0.3
"""Actions are normal, with the spread that PPO's recipes for the robots start with."""


def physics_alone(robot: str, size: int = 128) -> tuple[Turn, Turn]:
    """On one thread. Each step starts from the state that an env under random actions was in."""
    task, states = getattr(sf.robots, robot)(), []
    with sf.make(task, size, engine="native", seed=0) as env:
        env.reset()
        live = env._runner.slots._simulations.batch
        for action in actions(env, 60):
            before = {name: live.bind(name).copy() for name in STATE}
            moved = ~env.step(action).done.numpy()
            states.append(before | {"ctrl": np.where(moved[:, None], live.ctrl, before["ctrl"])})
    physics, batch = CompiledPhysics(task.model, (), ()), Batch(task.model, size, 1)
    blocks, parameters = (kernel.Blocks(x, size) for x in (physics.state, physics.parameters))
    plan, everyone = kernel.Plan([physics.kernel], blocks, parameters, 1), np.arange(size)
    blocks.fill("substeps", task.substeps)

    def in_mujoco(state: dict[str, np.ndarray], ids: np.ndarray = everyone) -> float:
        for name, value in state.items():
            batch.bind(name)[:] = value
        with Untimed():
            return timed(lambda: batch.step(ids, task.substeps))

    def in_lanes(state: dict[str, np.ndarray]) -> float:
        blocks.write(physics.for_lanes(state))
        start, left = time.perf_counter(), plan.run(everyone)
        return time.perf_counter() - start + (in_mujoco(state, left) if len(left) else 0)

    def turn(step: Callable[[dict[str, np.ndarray]], float]) -> float:
        return statistics.mean(map(step, states[20:])) / size

    return functools.partial(turn, in_lanes), functools.partial(turn, in_mujoco)


def whole_step(robot: str, size: int) -> tuple[Turn, Turn]:
    """With randomization and resets, on all cores."""
    make = functools.partial(sf.make, f"surefoot/{robot}", size, randomize=True, seed=0)
    return stepping(make(engine="simd")), stepping(make(engine="native"))


def against_envpool(task: str, size: int = 256) -> tuple[Turn, Turn]:
    """EnvPool is stepped directly, with its threads pinned."""
    import envpool

    env = sf.make(task, size, engine="simd", seed=0)
    pool = envpool.make_gymnasium(task, num_envs=size, seed=0, thread_affinity_offset=0)
    pool.reset()
    steps = [action.double().numpy() for action in actions(env, 50)]
    return stepping(env), lambda: timed(lambda: [*map(pool.step, steps)]) / (len(steps) * size)


def stepping(env: sf.Env) -> Turn:
    env.reset()
    steps = actions(env, 50)
    return lambda: timed(lambda: [*map(env.step, steps)]) / (len(steps) * env.num_envs)


def actions(env: sf.Env, count: int) -> list[torch.Tensor]:
    shape, generator = (count, env.num_envs, *env.action_space.shape), torch.manual_seed(0)
    return list((NOISE * torch.randn(shape, generator=generator)).clamp(-1, 1))


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


JOBS = {
    **{f"physics-{x}": functools.partial(physics_alone, x) for x in ("Go1", "G1")},
    **{
        f"step-{x}-{size}": functools.partial(whole_step, x, size)
        for x, size in [("Go1", 128), *itertools.product(("Go1", "G1", "Go1Rough"), [1024])]
    },
    **{
        f"envpool-{x}": functools.partial(against_envpool, f"{x}-v5")
        for x in ("HalfCheetah", "Ant")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=str([*JOBS]))
    parser.add_argument("--turns", type=int, default=TURNS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{kernel.host().cpu}, {kernel.host().lanes} lanes, MuJoCo {mujoco.__version__}")
    for job in args.jobs:
        sides = JOBS[job]()
        _, *turns = [[turn() * 1e6 for turn in sides] for _ in range(args.turns + 1)]
        ours, theirs = np.median(turns, 0)
        ratio = statistics.median(b / a for a, b in turns)
        print(f"{job:20} {ours:6.1f} µs against {theirs:6.1f}: {ratio:.1f}x", flush=True)


if __name__ == "__main__":
    main()
