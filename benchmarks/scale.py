"""Time and memory at ten times the usual size: `python -m benchmarks.scale [JOB ...]`.

Each size is a new process, which trains into a run folder. Its first iterations, which compile, are
not timed. `cores` splits an iteration into the physics, which threads share, and the serial rest.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

PPO = {"algorithm": "ppo", "task": "HalfCheetah-v5", "lr_schedule": "constant", "steps": 102_400}
SAC = {"algorithm": "sac", "task": "HalfCheetah-v5", "num_envs": 100, "gradient_steps": 1}
FILLED = {"steps": 100_000, "buffer_size": 100_000, "learning_starts": 0}
JOBS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    # name: (the usual run, what ten times it changes)
    "envs": (PPO, {"num_envs": 640}),
    "steps": (PPO, {"steps": 1_024_000}),
    "replay": (SAC | FILLED, {"steps": 1_000_000, "buffer_size": 1_000_000}),
}
SPLIT = ("HalfCheetah-v5", "Ant-v5", "surefoot/Go1")


def agent_for(settings: dict[str, Any]) -> Any:
    from surefoot.runs import build

    run = build.resolve({"seed": 0, "compile": True} | settings)
    return build.build_agent(run).learn(8192)


def compile_beforehand(settings: dict[str, Any]) -> None:
    """So that the compiler's memory is not counted."""
    agent_for(settings)


def cost(settings: dict[str, Any]) -> tuple[float, float]:
    """The microseconds a step, and the most megabytes that the process held."""
    import surefoot as sf

    agent = agent_for(settings)
    with tempfile.TemporaryDirectory() as folder:
        sf.train(agent, agent.steps + 1, folder, progress=False)  # which imports the plotting
        before, start = agent.steps, time.perf_counter()
        sf.train(agent, before + settings["steps"], folder, progress=False)
        each = 1e6 * (time.perf_counter() - start) / (agent.steps - before)
    return each, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def split(task: str) -> tuple[float, float]:
    """The microseconds of a step that are physics, on one thread, and those that are not."""
    from mujoco.batch import Batch

    robot = {"randomize": True} if "/" in task else {}
    agent = agent_for({"algorithm": "ppo", "task": task, "workers": 1, "compile": True} | robot)
    physics, step = 0.0, Batch.step

    def timed_step(*args: Any) -> None:
        nonlocal physics
        start = time.perf_counter()
        step(*args)
        physics += time.perf_counter() - start

    agent.learn(16_384)  # past the early audits
    before, start = agent.steps, time.perf_counter()
    with mock.patch.object(Batch, "step", timed_step):
        steps = agent.learn(40_960).steps - before
    return 1e6 * physics / steps, 1e6 * (time.perf_counter() - start - physics) / steps


def apart(function: Any, argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "cores"], metavar="JOB")
    jobs = parser.parse_args().jobs
    if unknown := set(jobs) - {*JOBS, "cores"}:
        parser.error(f"no job {unknown.pop()!r}; choose from {', '.join(JOBS)}, cores")
    for name in (job for job in jobs if job in JOBS):
        usual, changes = JOBS[name]
        for size, settings in {"usual": usual, "ten times": usual | changes}.items():
            apart(compile_beforehand, settings)
            print("{}, {}: {:.1f} us a step, {:.0f} MB".format(name, size, *apart(cost, settings)))
    for task in SPLIT if "cores" in jobs else ():
        physics, rest = apart(split, task)
        rates = ", ".join(f"{n}: {1e6 / (physics / n + rest):,.0f}" for n in (2, 16, 64))
        print(f"{task}: {physics:.1f} us of physics, {rest:.1f} us serial. Estimates for {rates}")


if __name__ == "__main__":
    main()
