"""`train_seeds`, and the pool of worker processes that trains its runs and those of tuning."""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import re
import traceback
import zlib
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

import cloudpickle

from surefoot.core import machine, references, signals
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import coerce, whole_number
from surefoot.core.tree import Tree
from surefoot.engines import registered
from surefoot.envs.env import Env
from surefoot.runs import build, folder
from surefoot.runs.config import RunConfig, Settings, merge
from surefoot.runs.given import as_words
from surefoot.runs.loggers import Logger
from surefoot.runs.progress import Bar, Display, printable
from surefoot.runs.scoring import MOST_SLOTS, SCORE, scoring_env
from surefoot.runs.training import ending_for, train_from_settings
from surefoot.studies.worker import Parent, Worker

_IN_WORKER = "SUREFOOT_IN_POOL"
_in_pool = contextvars.ContextVar("in_pool", default=False)
_SECONDS_TO_EXIT = 20
_MOST_SEEDS = 10_000


def train_seeds(
    config: Mapping[str, Tree],
    seeds: Iterable[int],
    out: PathLike | None = None,
    *,
    jobs: int = 1,
    save_every: float = 60.0,
    progress: bool = True,
) -> Path:
    """Train a run for each seed into `out/seed-N`, in worker processes, and return `out`.

    Calling it again finishes what is left. If a seed fails, the others go on, and the error is
    raised once they have finished.

    Args:
        config: What a `--config` file would hold: `algorithm`, `task`, `steps` and any settings.
            As for `build`, they may be classes, functions or objects. Each run gets its own copy.
        seeds: The seeds.
        out: By default a folder under `runs/` whose name follows from the settings.
        jobs: How many to train at a time. They share the cores.
        save_every: The seconds between checkpoints.
        progress: Show the runs' progress on standard error.
    """
    if not isinstance(config, Mapping):
        raise ConfigError(f"config must be a dict, with algorithm and task, not {config!r}.")
    if not isinstance(seeds, Iterable):
        raise ConfigError(f"seeds must be a list, such as range(5), not {seeds!r}.")
    numbers = read_seeds([seeds] if isinstance(seeds, str) else [str(seed) for seed in seeds])
    runs = {seed: merge(as_words(config), {"seed": seed}) for seed in numbers}
    with Pool(min(whole_number("jobs", jobs, 1), len(runs)), save_every, progress) as pool:
        first = build.resolve(runs[numbers[0]])
        build.build_config(first)  # so that a mistake is reported once, and at once
        path, steps = study_folder(out, first, "seeds"), {"steps": first["steps"]}
        todo = [Job(f"seed {seed}", runs[seed] | steps, path / f"seed-{seed}") for seed in runs]
        # A mistake in the settings would be the same for every seed.
        waiting = itertools.takewhile(lambda _: all(x.outcome != "refused" for x in todo), todo)
        pool.run(waiting, f"{first['algorithm']} on {first['task']}", len(todo))
    if refused := [job for job in todo if job.outcome == "refused"]:
        raise ConfigError(refused[0].error)
    if failed := [job for job in todo if job.error]:
        raise SurefootError(
            f"{len(failed)} of {len(todo)} seeds failed ({', '.join(job.name for job in failed)}). "
            f"The first: {str(failed[0].error).rstrip('.')}. Running this again tries them again."
        )
    return path


def read_seeds(words: Sequence[str]) -> list[int]:
    """Seeds from words such as `0 1 2`, `0,1,2` or `0-4`."""
    seeds: list[int] = []
    for word in re.findall(r"[^\s,\[\]]+", " ".join(words)):
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < _MOST_SEEDS:
            raise ConfigError(
                f"seeds must be like 0 1 2, or a rising range like 0-4, not {word!r}."
            )
        seeds += range(int(span[1]), int(span[2] or span[1]) + 1)
    if not seeds:
        raise ConfigError("Name at least one seed, as in: --seeds 0-4")
    if twice := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise ConfigError(f"The seed {twice[0]} is named twice, and would give one run. Drop one.")
    return seeds


def study_folder(out: PathLike | None, run: Mapping[str, Tree], kind: str, *more: object) -> Path:
    """The folder for several runs. By default its name follows from their settings and `more`.

    The same command finds its stored folder by that name, so what goes into it must not change.
    """
    if out is None:
        if "linear" in (run.get("lr_schedule"), run.get("clip_schedule")):
            run = {"schedule_steps": run["steps"], **run}
        incidental = RunConfig.names("seed", "incidental")
        essential = sorted((key, str(value)) for key, value in run.items() if key not in incidental)
        digest = zlib.crc32(repr((essential, run["steps"], more)).encode())
        out = Path("runs", f"{folder.stem(run['algorithm'], run['task'])}-{kind}-{digest:08x}")
    path = as_path(out)
    if folder.is_run(path) or path.is_file():
        what = "is a file" if path.is_file() else "holds a single run"
        raise CheckpointError(f"{path} {what}, and cannot hold several. Choose another folder.")
    return path


class Job:
    """A run to train, and to evaluate in its own world or in `world`. A subclass may stop it."""

    def __init__(
        self, name: str, settings: Settings, out: Path, world: Settings | None = None
    ) -> None:
        self.name, self.settings, self.out, self.world = name, settings, out, world
        self.last_row: Mapping[str, float] = {}
        self.error: str | None = None
        self.outcome = ""
        """`refused` for a mistake in its settings, `blocked` by a damaged file or a full disk."""

    def may_go_on(self, row: Mapping[str, float]) -> bool:
        """Asked at each row that has an evaluation."""
        return True

    def end(self) -> str:
        """Called once it has finished or failed. Returns what to tell the user."""
        if self.world and self.outcome == "blocked":  # which is no verdict on a trial's settings
            cure = f"If {self.out} is damaged, remove it. The same command goes on with the search."
            raise CheckpointError(f"{self.error} {cure}")
        if self.error:
            return f"failed: {self.error}"
        scores = [name for name in (SCORE, "episode_return") if name in self.last_row]
        return f"done, {scores[0]} {self.last_row[scores[0]]:,.5g}" if scores else "done"


class Pool:
    """Up to `size` workers, which start when they are needed and end with the `with` block."""

    def __init__(self, size: int, save_every: float, visible: bool) -> None:
        references.require_main()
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
        """Take each job as a worker comes free; a None waits. A signal saves, and is raised."""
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
        specs = registered.to_send(job.settings["task"])
        call = functools.partial(_train, specs, job.settings, job.out, job.world, self._save_every)
        try:
            cloudpickle.dumps(call)
        except Exception as error:
            raise ConfigError(
                f"These settings cannot be sent to another process ({brief(error)}). Give a class "
                "or a function that builds the env there."
            ) from error
        worker = self._idle.pop() if self._idle else self._new_worker()
        self._busy[worker] = job
        self._bars[job] = self._display.add(job.name, 0, job.settings["steps"])
        worker.send(call)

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
                case "row", row:
                    job.last_row = row
                    if row["steps"] < job.settings["steps"]:  # its end gets a line of its own
                        self._bars[job].show(row)
                    if SCORE in row:
                        worker.send(job.may_go_on(row))
                case outcome, _ if received_signals and outcome != "done":  # it was stopped
                    self._release(worker, reusable=False)
                case outcome, error:
                    self._release(worker, reusable=outcome == "done")
                    job.outcome, job.error = outcome, error
                    self.say(f"{job.name}: {job.end()}", even_if_quiet=bool(job.error))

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
        self._pool.send("row", row)
        if SCORE in row:
            self.may_go_on &= self._pool.receive()


def _train(
    specs: list[bytes],
    settings: Settings,
    out: Path,
    world: Settings | None,
    save_every: float,
    pool: Parent,
) -> None:
    """Train one run, within a worker, and tell the pool how it ended."""
    registered.take_in(specs)
    reporter, is_new = _Reporter(pool), not (out / folder.CONFIG).exists()
    try:
        with env_to_score(settings, world) if world else contextlib.nullcontext() as eval_env:
            train_from_settings(
                settings,
                out,
                save_every=save_every,
                progress=False,
                callback=lambda _: reporter.may_go_on,
                loggers=[reporter],
                eval_env=eval_env,
            )
    except SurefootError as error:
        if isinstance(error, ConfigError) and not reporter.started:
            pool.send("refused" if is_new else "blocked", str(error))
        else:
            pool.send("blocked" if isinstance(error, CheckpointError) else "failed", str(error))
    except Exception as error:
        traceback.print_exc()
        pool.send("failed", brief(error))
    else:
        pool.send("done")


def env_to_score(settings: Settings, world: Settings) -> Env:
    """The env of `world`, with the run's own action repeat, which is a part of its policy."""
    run = RunConfig.of(world | settings)
    with build.build_env(world, num_envs=1) as env:
        return scoring_env(env, min(run.eval_episodes, MOST_SLOTS), action_repeat=run.action_repeat)
