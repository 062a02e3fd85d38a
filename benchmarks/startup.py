"""How long the command line takes to answer and to start: `python -m benchmarks.startup`.

Each figure is the median wall time of whole processes. A run is PPO's recipe for HalfCheetah-v5,
with its checkpoint and its plot. It ends with its first compiled iteration, which may follow an
eager one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import caches_in

TRAIN = ["train", "ppo", "HalfCheetah-v5", "--steps=2048", "--seed=0", "--quiet", "--engine=native"]
TRAIN += ["--normalizer-steps=0", "--compile=true"]  # so that its one iteration is a whole one
AHEAD = [*TRAIN, "--steps=4096", "--compile-after=2048"]
COMMANDS = {
    # name: (its words, its exit status)
    "`--help`": (["--help"], 0),
    "`train ppo --help`": (["train", "ppo", "--help"], 0),
    "A mistyped flag": ([*TRAIN, "--gama=0.9"], 2),
    "A run, eager": ([*TRAIN, "--no-compile"], 0),
    "A run, compiled, with an empty cache": (TRAIN, 0),
    "A run, compiled, with a warm cache": (TRAIN, 0),
    "A run, compiled after an eager iteration, with an empty cache": (AHEAD, 0),
}


def seconds(words: list[str], status: int, cache: str) -> float:
    fonts = {"MPLCONFIGDIR": str(Path(tempfile.gettempdir(), "surefoot-benchmark-fonts"))}
    env = os.environ | caches_in(cache) | fonts
    command = [sys.executable, "-m", "surefoot", *words]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if ended.returncode != status:
            raise RuntimeError(f"{command} failed: {ended.stderr}")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    times = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as caches:
            for name, (words, status) in COMMANDS.items():
                cache = tempfile.mkdtemp(dir=caches) if words is AHEAD else caches
                times[name].append(seconds(words, status, cache))
    print("| Command | Seconds |\n|---|---|")
    for name, values in times.items():
        print(f"| {name} | {statistics.median(values):.1f} |")


if __name__ == "__main__":
    main()
