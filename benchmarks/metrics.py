"""What metrics cost PPO's recipe on HalfCheetah-v5: `python -m benchmarks.metrics`.

One contestant is a whole run: `info` entries, episodes, rows, TensorBoard and the progress bar.
The other takes the same steps and counts nothing. The curve is drawn only at a save, once a
minute, which a median of rounds would hide, so it is timed apart and added.
"""

import argparse
import gc
import os
import queue
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

from benchmarks.harness import Work, race

_GOAL = 0.03
_ROUND_STEPS = 16_384
_SAVE_SECONDS = 60


def training(out: Path | None) -> Work:
    """One long run that pauses between rounds. Without a folder, its metrics are off."""
    import surefoot as sf
    from surefoot.agents.metrics import Statistics
    from surefoot.runs import build

    run = {"algorithm": "ppo", "task": "HalfCheetah-v5", "steps": 10**7, "seed": 0}
    agent = build.build_agent(build.resolve(run | {"compile": True}))
    go, done = queue.SimpleQueue[int](), queue.SimpleQueue[None]()
    until = 0

    def pause(metrics: object) -> None:
        nonlocal until
        if agent.steps >= until:
            done.put(None)
            until = agent.steps + go.get()

    if out is None:
        Statistics.count = lambda self, rollout: None
        learn = partial(agent.learn, run["steps"], pause)
    else:
        os.environ["FORCE_COLOR"], sys.stderr = "1", open(os.devnull, "w")  # noqa: SIM115
        learn = partial(sf.train, agent, run["steps"], out, callback=pause, save_every=10**6)
    thread = threading.Thread(target=learn, daemon=True)
    thread.start()

    def wait() -> None:
        while thread.is_alive():
            try:
                return done.get(timeout=1)
            except queue.Empty:
                continue
        raise SystemExit("Training has ended early.")

    def work() -> float:
        before = agent.steps
        go.put(_ROUND_STEPS)
        wait()
        return agent.steps - before

    wait()
    return work


def drawing(run: Path) -> Work:
    from surefoot.runs import plots

    def work() -> float:
        plots.overview(run, run / "curve.png")
        gc.collect()
        return 1

    return work


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        timings = race({"on": partial(training, run), "off": partial(training, None)}, rounds)
        curve = 1 / race({"curve": partial(drawing, run)}, 5)["curve"].rate
    on, off = timings.values()
    cost = 1 - on.ratio_to(off) + curve / _SAVE_SECONDS
    print(f"With metrics {on.rate:,.0f} steps a second, and without {off.rate:,.0f}")
    print(f"The median ratio is {on.ratio_to(off):.3f}, and a curve takes {curve:.2f} s")
    print(f"Metrics cost {cost:.1%} in all{', MISSED' if cost >= _GOAL else ''}")
    return int(cost >= _GOAL)


if __name__ == "__main__":
    sys.exit(main())
