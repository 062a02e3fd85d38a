"""Times contestants side by side.

Each contestant lives in its own process, so that no thread pool disturbs another's. They take
turns, round after round, so that a drift in the machine's speed falls on all alike.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

Work = Callable[[], float]
"""Does one round of work, and returns how many units (env steps, say) that was."""
Contestant = Callable[[], Work]
"""Sets up, and returns its work."""


@dataclass(frozen=True)
class Timing:
    rates: list[float]
    """Units a second, in each round."""
    startup: float
    """The seconds of imports, set-up and compilation: the first round, less a usual one."""

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def ratio_to(self, other: "Timing") -> float:
        """The median of the ratios within each round."""
        return statistics.median(a / b for a, b in zip(self.rates, other.rates, strict=True))


def caches_in(folder: object) -> dict[str, str]:
    """Variables under which a process keeps all that it compiles in `folder`, and finds no more."""
    return dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"), str(folder))


@contextlib.contextmanager
def source_at(commit: str) -> Iterator[Path]:
    """A folder that holds an earlier commit's `src`."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", commit, "src"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def race(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, Timing]:
    context = multiprocessing.get_context("spawn")
    pipes, processes, first = {}, [], {}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    try:
        for name, contestant in contestants.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(contestant, theirs)))
            processes[-1].start()
            theirs.close()
            first[name] = pipes[name].recv()
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(0.1)  # lets the last one's threads stop spinning
                pipe.send(True)
                results[name].append(pipe.recv())
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join(10)
            process.kill()
    return {
        name: Timing(
            [units / seconds for units, seconds in timed],
            max(0, first[name] - statistics.median(seconds for _, seconds in timed)),
        )
        for name, timed in results.items()
    }


def _serve(contestant: Contestant, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    work = contestant()
    work()
    pipe.send(time.perf_counter() - start)
    try:
        while pipe.recv():
            start = time.perf_counter()
            units = work()
            pipe.send((units, time.perf_counter() - start))
    except EOFError:
        pass
