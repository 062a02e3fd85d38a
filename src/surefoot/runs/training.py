"""`train`: learning with a run folder, which a kill at any moment leaves ready to resume."""

import contextlib
import functools
import gc
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from surefoot.agents import distributed
from surefoot.agents.agent import Agent, AnyAgent, says_stop, state_of
from surefoot.agents.statistics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.content import Checkpoint
from surefoot.core import ranks, settings, signals, tree
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify
from surefoot.runs import experiment, folder, tables
from surefoot.runs.loading import LATEST
from surefoot.runs.metrics import MetricsLog
from surefoot.runs.plots import plot
from surefoot.runs.progress import Progress


def train(
    agent: AnyAgent,
    steps: int,
    out: str | os.PathLike[str] | None = None,
    *,
    callback: Callable[[Metrics], object] | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
) -> Path:
    """Train until `agent.steps` reaches `steps`, and return the run folder.

    If the folder already holds this run, `agent` takes on its checkpoint and goes on from there.
    Ctrl-C and SIGTERM finish the iteration and save before they end the program.

    Args:
        agent: The agent to train.
        steps: The total of env steps, those already taken included.
        out: The run folder. By default a new one under `runs/`.
        callback: As for `Agent.learn`.
        save_every: The seconds between checkpoints.
        log_every: `metrics.csv` gets a row each time that `agent.steps` passes a multiple of this.
        progress: Show a progress bar on standard error.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"train takes an agent, such as surefoot.PPO(env), not {agent!r}.")
    run = experiment.describe(agent, settings.whole_number("steps", steps, 0))
    return run_in_folder(agent, run, out, callback, save_every, log_every, progress)


def run_in_folder(
    agent: AnyAgent,
    run: dict[str, Any],
    out: str | os.PathLike[str] | None,
    callback: Callable[[Metrics], object] | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
) -> Path:
    """`train`, with the settings to record given."""
    save_every = settings.coerce("save_every", save_every, float)
    log_every = settings.whole_number("log_every", log_every, 1)
    state_of(agent).join(agent)
    with contextlib.ExitStack() as stack:
        path, content, writer = Path(), None, None
        if ranks.rank() == 0:  # the others need not even see the folder
            path = folder.fresh_path(run["algorithm"], run["task"]) if out is None else Path(out)
            stack.enter_context(folder.Claim(path))
            run, content = _find_resume(agent, run | {"seed": agent.seed}, path)
        path, content = distributed.from_first((path, content))
        resumed = content is not None
        if content is not None:
            _resume(agent, content, path)
            del content
        if ranks.rank() == 0:
            writer = stack.enter_context(contextlib.closing(_Writer(agent, run, path)))
        title, total = f"{type(agent).__name__} on {agent.env.name}", run["steps"]
        bar = stack.enter_context(Progress(title, agent.steps, total, progress and bool(writer)))
        received = stack.enter_context(signals.deferred())
        save = writer.save if writer else functools.partial(agent.save, path / LATEST)
        previous, saved_at, saved_step = agent.steps, time.monotonic(), agent.steps
        compiler = state_of(agent).compiler

        def after_iteration(metrics: Metrics) -> bool:
            nonlocal previous, saved_at, saved_step
            stopped, interrupted, due = distributed.anywhere(
                callback is not None and says_stop(callback(metrics)),
                bool(received),
                time.monotonic() - saved_at >= save_every or compiler.about_to_start,
            )
            if writer and (
                stopped or agent.steps >= total or agent.steps // log_every > previous // log_every
            ):
                writer.log(metrics)
                bar.show(metrics)
            previous = agent.steps
            if interrupted and not received:
                received.append(signal.SIGTERM)  # another rank's
            if due:
                save()
                saved_at, saved_step = time.monotonic(), agent.steps
            return not (stopped or interrupted)

        # A signal does not wait for a compiler. It leaves the last checkpoint, so there is one.
        if distributed.anywhere(compiler.about_to_start and not resumed)[0]:
            save()
        with contextlib.suppress(signals.Abandoned):
            agent.learn(max(0, total - agent.steps), after_iteration)
            save()
            saved_step = agent.steps
    if received:
        notify(f"stopped, with step {saved_step:,} saved. To go on: surefoot resume {path}")
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
    return path


def _find_resume(
    agent: AnyAgent, run: dict[str, Any], path: Path
) -> tuple[dict[str, Any], Checkpoint | None]:
    """The run's settings, and the checkpoint that the agent should take on, if there is one."""
    if not (path / folder.CONFIG).exists():
        return run, None
    # An agent or env that was given no seed takes on the folder's. An agent with a history of its
    # own does not: its seed tells whether that history is this run's.
    given = {
        "seed": state_of(agent).seed_given or agent.steps,
        "env_seed": agent.env._root._seed_given,
    }
    unspecified = [key for key in given if not given[key]]
    folder.check_same_run(path, run, unspecified)
    if not (path / LATEST).exists():
        if (path / folder.BEST).exists():
            raise CheckpointError(
                f"{path} has lost its {LATEST}, and starting again would overwrite its results. "
                "Put the file back, or choose another folder."
            )
        return run, None
    stored, content = folder.read_settings(path), checkpoint.read(path / LATEST)
    behind = content["steps"] > agent.steps or not agent.steps
    return run | {key: stored[key] for key in unspecified}, content if behind else None


def _resume(agent: AnyAgent, content: Checkpoint, path: Path) -> None:
    try:
        state_of(agent).restore(agent, content)
    except SurefootError:
        raise
    except (KeyError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} holds a different run: its checkpoint does not fit this agent "
            f"({brief(error)}). Choose another folder."
        ) from error


class _Writer:
    """Writes a run's files, in an order that a kill cannot make inconsistent."""

    def __init__(self, agent: AnyAgent, run: Mapping[str, Any], path: Path) -> None:
        self._agent, self._path = agent, path
        self._best: Checkpoint | None = None
        self._best_return = -math.inf
        if (path / folder.BEST).exists():
            self._best_return = checkpoint.read(path / folder.BEST)["episode_return"]
        with self._reporting():
            tables.write(path / folder.CONFIG, {**run, "steps": max(run["steps"], agent.steps)})
            self._log = MetricsLog(path / folder.METRICS, agent.steps)

    def log(self, metrics: Metrics) -> None:
        with self._reporting():
            self._log.append(metrics)
        if metrics["episode_return"] > self._best_return:
            self._best_return, self._best = metrics["episode_return"], self._snapshot()

    def save(self) -> None:
        with self._reporting():
            self._log.sync()
            # The best policy goes first, since the rows that led to it are not repeated once a
            # checkpoint covers them. But it never stands without a checkpoint.
            writes = [self._save_best, lambda: self._agent.save(self._path / LATEST)]
            for write in writes if (self._path / LATEST).exists() else reversed(writes):
                write()
            plot(self._path, self._path / folder.CURVE)
        gc.collect()  # a figure is a megabyte of cycles, which Python may leave for hours

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it has been reported, if it matters
            self._log.close()

    def _save_best(self) -> None:
        if self._best is not None or self._best_return == -math.inf:
            best = self._best or self._snapshot()
            best["episode_return"] = self._best_return
            checkpoint.write(self._path / folder.BEST, best)
            self._best = None

    def _snapshot(self) -> Checkpoint:
        content = state_of(self._agent).policy_checkpoint(self._agent)
        return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"{self._path} could not be written ({error.strerror}). Its last checkpoint is "
                f"intact. Free some disk space, then run: surefoot resume {self._path}"
            ) from error
