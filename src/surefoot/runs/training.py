"""`train`: learning with a run folder, which a kill at any moment leaves ready to resume."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from surefoot.agents import checkpoint
from surefoot.agents.agent import Agent, Metrics
from surefoot.agents.loading import LATEST
from surefoot.core import settings, tree
from surefoot.core.errors import CheckpointError, ConfigError, notify
from surefoot.runs import experiment, folder, tables
from surefoot.runs.metrics import MetricsLog
from surefoot.runs.plots import plot
from surefoot.runs.progress import Progress


def train(
    agent: Agent,
    steps: int,
    out: str | os.PathLike[str] | None = None,
    *,
    callback: Callable[[Metrics], Any] | None = None,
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
    agent: Agent,
    run: dict[str, Any],
    out: str | os.PathLike[str] | None,
    callback: Callable[[Metrics], Any] | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
) -> Path:
    """`train`, with the settings to record given."""
    save_every = settings.coerce("save_every", save_every, float)
    log_every = settings.whole_number("log_every", log_every, 1)
    path = folder.fresh_path(run["algorithm"], run["task"]) if out is None else Path(out)
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.Claim(path))
        run = _resume(agent, run, path)
        writer = stack.enter_context(contextlib.closing(_Writer(agent, run, path)))
        title = f"{type(agent).__name__} on {agent.env.name}"
        bar = stack.enter_context(Progress(title, agent.steps, run["steps"], progress))
        signals = stack.enter_context(_deferred_signals())
        previous, saved_at = agent.steps, time.monotonic()

        def after_iteration(metrics: Metrics) -> bool:
            nonlocal previous, saved_at
            answer = None if callback is None else callback(metrics)
            stopped = answer is not None and not answer
            if (
                stopped
                or agent.steps >= run["steps"]
                or agent.steps // log_every > previous // log_every
            ):
                writer.log(metrics)
                bar.show(metrics)
            previous = agent.steps
            if time.monotonic() - saved_at >= save_every:
                writer.save()
                saved_at = time.monotonic()
            return not (stopped or signals)

        agent.learn(max(0, run["steps"] - agent.steps), after_iteration)
        writer.save()
    if signals:
        notify(f"stopped and saved at step {agent.steps:,}. To go on: surefoot resume {path}")
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
    return path


def _resume(agent: Agent, run: dict[str, Any], path: Path) -> dict[str, Any]:
    """Bring the agent up to the folder's checkpoint, if it has one. Returns the run's settings."""
    if not (path / folder.CONFIG).exists():
        return run
    # An agent or env that was given no seed takes on the folder's, unless it has its own history.
    given = {"seed": agent._seed_given, "env_seed": agent.env._root._seed_given}
    unspecified = [key for key in given if not (given[key] or agent.steps)]
    folder.check_same_run(path, run, unspecified)
    if not (path / LATEST).exists():
        if (path / folder.BEST).exists():
            raise CheckpointError(
                f"{path} has lost its {LATEST}, and starting again would overwrite its results. "
                "Put the file back, or choose another folder."
            )
        return run
    content = checkpoint.read(path / LATEST)
    if content["steps"] > agent.steps or not agent.steps:
        env = agent.env
        try:
            agent._restore(content)
        except (KeyError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"{path} holds a different run: its checkpoint does not fit this agent "
                f"({' '.join(str(error).split())[:300]}). Choose another folder."
            ) from error
        agent._attach(env)
    stored = folder.read_settings(path)
    return run | {key: stored[key] for key in unspecified}


class _Writer:
    """Writes a run's files, in an order that a kill cannot make inconsistent."""

    def __init__(self, agent: Agent, run: Mapping[str, Any], path: Path) -> None:
        self._agent, self._path = agent, path
        self._best: dict[str, Any] | None = None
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
            self._agent.save(self._path / LATEST)
            if self._best is not None or self._best_return == -math.inf:
                best = (self._best or self._snapshot()) | {"episode_return": self._best_return}
                checkpoint.write(self._path / folder.BEST, best)
                self._best = None
            plot(self._path, self._path / folder.CURVE)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it has been reported, if it matters
            self._log.close()

    def _snapshot(self) -> dict[str, Any]:
        content = self._agent._describe()
        copy = tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content["policy"])
        return content | {"policy": copy}

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"{self._path} could not be written ({error.strerror}). Its last checkpoint is "
                f"intact. Free some disk space, then run: surefoot resume {self._path}"
            ) from error


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Yields a list that SIGINT and SIGTERM are noted in. A second Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    usual = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)
