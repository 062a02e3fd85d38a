"""The pool of worker processes that trains the runs of `train_seeds` and of tuning."""

import contextlib
import contextvars
import errno
import functools
import os
import traceback
from collections.abc import Iterable, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Literal, Self, cast

from surefoot.core import machine, references, signals
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify
from surefoot.core.settings import coerce, whole_number
from surefoot.core.tree import Tree
from surefoot.runs.loggers import Logger
from surefoot.runs.progress import Bar, Display, printable
from surefoot.runs.scoring import SCORE
from surefoot.runs.training import ending_for, train_from_settings
from surefoot.studies.arena import Arena
from surefoot.studies.worker import Parent, Worker

Outcome = Literal["done", "refused", "unusable", "halted", "failed", "died"]
"""How a job ended.

- `refused`: it did not start, for a mistake in its settings.
- `unusable`: it did not start, for the files that its folder holds.
- `halted`: the disk is full, or the world in which it is to be scored has changed.
- `failed`: it raised any other error.
- `died`: its process ended.
"""

_IN_WORKER = "SUREFOOT_IN_POOL"
_in_pool = contextvars.ContextVar("in_pool", default=False)
_SECONDS_TO_EXIT = 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Job:
    """A run to train, from the settings that a user would give. A subclass may stop it early."""

    arena: Arena | None = None
    """Where it is evaluated, if not in its own world."""

    def __init__(self, name: str, settings: Mapping[str, Tree], steps: int, out: Path) -> None:
        self.name, self.settings, self.steps, self.out = name, settings, steps, out
        self.last_row: Mapping[str, float] = {}
        self.error: str | None = None
        self.outcome: Outcome | None = None

    def may_go_on(self) -> bool:
        """Asked at each row that has an evaluation."""
        return True

    def goes_again(self) -> bool:
        """Asked once it has an outcome."""
        return False

    def end(self) -> str:
        """Called once it has finished or failed. Returns what to tell the user."""
        if self.error:
            return f"failed: {self.error}"
        scores = [name for name in (SCORE, "episode_return") if name in self.last_row]
        return f"done, {scores[0]} {self.last_row[scores[0]]:,.5g}" if scores else "done"


class Pool:
    """Up to `size` workers, which start when they are needed and end with the `with` block."""

    def __init__(self, size: int, save_every: float, visible: bool) -> None:
        if machine.world_size() > 1:
            raise ConfigError("Seeds and trials start processes of their own. Leave out torchrun.")
        if _IN_WORKER in os.environ or _in_pool.get():
            raise ConfigError(
                "A run imports the script that starts the runs, which would start them again. Put "
                "that call under `if __name__ == '__main__':`."
            )
        self.size, self._visible = whole_number("jobs", size, 1), visible
        self._save_every = coerce("save_every", save_every, float)
        self._display = Display(visible, transient=True)
        self._idle: list[Worker] = []
        self._busy: dict[Worker, Job] = {}
        self._bars: dict[Job, Bar] = {}

    def __enter__(self) -> Self:
        _in_pool.set(True)
        return self

    def __exit__(self, *exception: object) -> None:
        _in_pool.set(False)
        for worker in self._idle:
            worker.dismiss()
        for worker in self._busy:
            worker.close(0)
        for worker in self._idle:
            worker.close(_SECONDS_TO_EXIT)

    def say(self, text: str, even_if_quiet: bool = False) -> None:
        if self._visible or even_if_quiet:
            self._display.console.out(printable(text))

    def run(self, jobs: Iterable[Job | None], title: str, total: int | None, done: int = 0) -> None:
        """Take each job as a worker comes free, and ask again later after a None. A signal saves
        those in hand, and is raised."""
        waiting, started = iter(jobs), list[Job]()
        with self._display, signals.deferred() as received:
            while not received:
                if len(self._busy) < self.size and (job := next(waiting, None)):
                    self._start(job)
                    started.append(job)
                elif self._busy:
                    ended = done + len(started) - len(self._busy)
                    count = f"{ended} of {total}" if total else ended
                    failed = sum(bool(job.error) for job in started)
                    self._display.heading = f"{title}: {count} ended, {failed} failed"
                    self._handle_messages(received)
                else:
                    break
            for worker in self._busy:
                worker.terminate()
            while self._busy:
                self._handle_messages(received)
        if received:
            notify("stopped and saved. The same command goes on from here.")
            raise ending_for(received[0])

    def _start(self, job: Job) -> None:
        worker = self._idle.pop() if self._idle else self._new_worker()
        self._busy[worker] = job
        self._bars[job] = self._display.add(job.name, 0, job.steps)
        worker.send(functools.partial(_train, job.settings, job.out, job.arena, self._save_every))

    def _new_worker(self) -> Worker:
        # The engines take their share of the cores from this variable, as they do under torchrun.
        environment = {"LOCAL_WORLD_SIZE": str(self.size), _IN_WORKER: "1"}
        if self.size > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, machine.cores_for_rank() // self.size))
        return Worker(environment, references.own_path())

    def _handle_messages(self, received_signals: list[int]) -> None:
        """Act on what the workers send within a moment, which is how long a signal may wait."""
        ready = wait([worker.connection for worker in self._busy], timeout=0.2)
        for worker, job in [pair for pair in self._busy.items() if pair[0].connection in ready]:
            match worker.receive():
                case "printed", line:
                    if not received_signals:  # after one, each run only says how to resume it
                        line = line.removeprefix("surefoot: ")
                        self.say(f"{job.name}: {line}", even_if_quiet=True)
                case "row" | "evaluation" as kind, row:
                    job.last_row = row
                    if row["steps"] < job.steps:  # its end gets a line of its own
                        self._bars[job].show(row)
                    if kind == "evaluation":
                        worker.send(job.may_go_on())
                case outcome, _ if received_signals and outcome != "done":  # it was stopped
                    self._release(worker, reusable=False)
                case outcome, error:
                    self._release(worker, reusable=outcome == "done")
                    job.outcome, job.error = cast(Outcome, outcome), error
                    if not job.goes_again():
                        self.say(f"{job.name}: {job.end()}", even_if_quiet=bool(job.error))
                    elif not received_signals:
                        self._start(job)

    def _release(self, worker: Worker, reusable: bool) -> None:
        """A worker whose run has failed is not used again, since its device may be unusable."""
        self._bars.pop(self._busy.pop(worker)).remove()
        if reusable:
            self._idle.append(worker)
        else:
            worker.dismiss()
            worker.close(_SECONDS_TO_EXIT)


class _Reporter(Logger):
    """Sends a run's rows to the pool, and after an evaluation waits to hear whether to go on."""

    def __init__(self, pool: Parent) -> None:
        self._pool, self.started, self.may_go_on = pool, False, True

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        self.started = True

    def log(self, row: Mapping[str, float]) -> None:
        if SCORE in row and self.may_go_on:
            self._pool.send("evaluation", row)
            self.may_go_on = self._pool.receive()
        else:
            self._pool.send("row", row)


def _train(
    settings: Mapping[str, Tree], out: Path, arena: Arena | None, save_every: float, pool: Parent
) -> None:
    """Train one run, within a worker, and tell the pool how it ended."""
    reporter, had_files = _Reporter(pool), any(out.glob("[!.]*"))
    outcome: Outcome = "halted"
    try:
        with arena.env_for(settings) if arena else contextlib.nullcontext() as eval_env:
            outcome = "unusable" if had_files else "refused"
            train_from_settings(
                settings,
                out,
                save_every=save_every,
                progress=False,
                callback=lambda _: reporter.may_go_on,
                loggers=[reporter],
                eval_env=eval_env,
            )
    except Exception as error:
        is_writing = reporter.started and isinstance(error, CheckpointError)
        if is_writing or any(getattr(x, "errno", 0) in _NO_ROOM for x in (error, error.__cause__)):
            outcome = "halted"
        elif reporter.started or not isinstance(error, (ConfigError, CheckpointError)):
            outcome = "failed"
        if not isinstance(error, SurefootError):
            traceback.print_exc()
        pool.send(outcome, str(error) if isinstance(error, SurefootError) else brief(error))
    else:
        pool.send("done")
