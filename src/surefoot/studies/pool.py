"""Trains runs in worker processes, some at a time, under one display."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from surefoot.core import ranks, signals
from surefoot.core.errors import ConfigError, notify
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.runs import imports
from surefoot.runs.progress import Progress, printable
from surefoot.studies.worker import STOP, Order, send

# Ctrl-C reaches the whole process group. A worker leaves it to the pool, which passes it on.
_WORKER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from surefoot.studies.worker import main; main()"
)
_IN_WORKER = "SUREFOOT_IN_POOL"
_EXIT_SECONDS = 20
_LAST = ("refused", "failed")
"""After these messages a worker ends."""


class Job:
    """A run to train. A subclass may watch it."""

    def __init__(self, name: str, order: Order) -> None:
        self.name, self.order = name, order
        self.error: str | None = None
        self.refused = False
        """It failed before it started, for a mistake in its settings."""
        self.last_row: Mapping[str, float] = {}

    def may_go_on(self, row: Mapping[str, float]) -> bool:
        """Asked at each row that has an evaluation."""
        return True

    def end(self) -> str:
        """Called once it has finished or failed. Returns what to tell the user."""
        shown = [name for name in ("eval_return", "episode_return") if name in self.last_row]
        return ", ".join(["done", *(f"{name} {self.last_row[name]:,.5g}" for name in shown[:1])])


class Pool:
    def __init__(self, jobs: int, visible: bool) -> None:
        if ranks.world_size() > 1:
            raise ConfigError("Seeds and trials start processes of their own. Leave out torchrun.")
        if _IN_WORKER in os.environ:
            raise ConfigError(
                "A run imports the script that starts the runs, which would start them again. Put "
                "that call under `if __name__ == '__main__':`."
            )
        self._jobs = whole_number("jobs", jobs, 1)
        self._events = queue.SimpleQueue[tuple[_Worker, str, Tree]]()
        self._workers: list[_Worker] = []
        self._display = _Display(visible)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.tell(None)
        for worker in self._workers:
            worker.close()

    def say(self, text: str) -> None:
        self._display.say(text)

    def run(self, jobs: Iterable[Job], title: str, total: int | None, done: int = 0) -> None:
        """Take each job as a worker comes free. A signal saves those in hand, and is raised."""
        waiting, stopping = iter(jobs), False
        with self._display.showing(title, done, total), signals.deferred() as received:
            while True:
                if received and not stopping:
                    stopping = True
                    for worker in self._workers:
                        worker.tell(STOP)
                while not received and self._busy() < self._jobs and (job := next(waiting, None)):
                    self._start(job)
                if not self._busy():
                    break
                with contextlib.suppress(queue.Empty):
                    self._handle(*self._events.get(timeout=0.2), received)
        if received:
            notify("stopped and saved. The same command goes on from here.")
            raise (
                KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
            )

    def _busy(self) -> int:
        return sum(worker.job is not None for worker in self._workers)

    def _start(self, job: Job) -> None:
        if self._busy() == len(self._workers):
            self._workers.append(_Worker(self._jobs, self._events))
        worker = next(worker for worker in self._workers if worker.job is None)
        worker.job, worker.name = job, job.name
        self._display.waiting(job)
        worker.tell(job.order)

    def _handle(self, worker: "_Worker", kind: str, value: Tree, stopping: list[int]) -> None:
        job = worker.job
        if kind in (*_LAST, "died") and worker in self._workers:
            self._workers.remove(worker)
            worker.close()
        if kind == "said" and not stopping:
            self._display.say(f"{worker.name}: {value.removeprefix('surefoot: ')}", always=True)
        elif job is None or kind == "said":
            return
        elif kind == "started":
            self._display.started(job, value)
        elif kind in ("row", "scored"):
            job.last_row = value
            self._display.show(job, value)
            if kind == "scored":
                worker.tell(job.may_go_on(value))
        else:
            worker.job, job.error, job.refused = None, value, kind == "refused"
            if kind == "died" and stopping:
                return
            outcome = job.end()
            self._display.ended(job, f"failed: {job.error}" if job.error else outcome)


class _Worker:
    def __init__(self, jobs: int, events: "queue.SimpleQueue[tuple[_Worker, str, Tree]]") -> None:
        self.job: Job | None = None
        self.name, self._events = "", events
        # As under torchrun, by which the engines know their share of the cores.
        environment = {"OMP_NUM_THREADS": str(max(1, ranks.cores() // jobs))} if jobs > 1 else {}
        environment |= os.environ | {"LOCAL_WORLD_SIZE": str(jobs), _IN_WORKER: "1"}
        environment["PYTHONPATH"] = os.pathsep.join(imports.own_path())
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
        )
        self._relay = threading.Thread(target=self._relay_text, daemon=True)
        self._relay.start()
        threading.Thread(target=self._relay_messages, daemon=True).start()

    def tell(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # its death is reported by itself
            send(self.process.stdin, message)

    def close(self) -> None:
        """One that is in the middle of a job ends at once, and any other in its own time."""
        assert self.process.stdin
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self.job else _EXIT_SECONDS)
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def _relay_text(self) -> None:
        assert self.process.stderr
        with self.process.stderr as pipe:
            for line in pipe:
                self._events.put((self, "said", line.decode(errors="replace").rstrip()))

    def _relay_messages(self) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while (message := pickle.load(pipe))[0] not in _LAST:
                self._events.put((self, message[0], message[1]))
            self._report_end(*message)
            return
        code = self.process.wait()
        why = f"ended with code {code}" if code >= 0 else f"was ended by signal {-code}"
        hint = ", as when memory runs out" if code == -9 else ""
        self._report_end("died", f"its process {why}{hint}.")

    def _report_end(self, kind: str, text: str) -> None:
        self._relay.join(5)  # its last words come first
        self._events.put((self, kind, text))


class _Display:
    """A bar for each job in hand, below a line for each that has ended."""

    def __init__(self, visible: bool) -> None:
        self._console, self._visible = Console(stderr=True, highlight=False), visible
        self._bars: dict[Job, Progress | Text] = {}
        self._title, self._done, self._failed = "", 0, 0
        self._total: int | None = None

    @contextlib.contextmanager
    def showing(self, title: str, done: int, total: int | None) -> Iterator[None]:
        self._title, self._done, self._failed, self._total = printable(title), done, 0, total
        live = Live(
            console=self._console, get_renderable=self._draw, refresh_per_second=2, transient=True
        )
        with live if self._visible and self._console.is_terminal else contextlib.nullcontext():
            yield

    def say(self, text: str, always: bool = False) -> None:
        if self._visible or always:
            self._console.out(printable(text))

    def waiting(self, job: Job) -> None:
        self._bars[job] = Text(f"{job.name} is starting")

    def started(self, job: Job, steps: int) -> None:
        self._bars[job] = Progress(job.name, steps, job.order.run["steps"], self._visible)

    def show(self, job: Job, row: Mapping[str, float]) -> None:
        # A finished job gets a line of its own.
        if isinstance(bar := self._bars[job], Progress) and row["steps"] < job.order.run["steps"]:
            bar.show(row)

    def ended(self, job: Job, outcome: str) -> None:
        del self._bars[job]
        self._done, self._failed = self._done + 1, self._failed + bool(job.error)
        self.say(f"{job.name}: {outcome}", always=bool(job.error))

    def _draw(self) -> Group:
        count = f"{self._done}" if self._total is None else f"{self._done} of {self._total}"
        failed = f", {self._failed} failed" if self._failed else ""
        return Group(
            Text(f"{self._title}: {count} ended{failed}", "bold"), *list(self._bars.values())
        )
