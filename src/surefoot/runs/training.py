"""`train`: learning with a run folder, which a kill at any moment leaves ready to resume."""

import contextlib
import functools
import importlib.util
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from surefoot.agents import distributed
from surefoot.agents.agent import Agent, AnyAgent, says_stop, state_of
from surefoot.agents.averages import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.content import LATEST, Checkpoint
from surefoot.core import ranks, settings, signals
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify
from surefoot.core.files import as_path
from surefoot.core.tree import Tree
from surefoot.envs.env import Env
from surefoot.runs import experiment, folder, tables
from surefoot.runs.loggers.logger import Logger, Loggers, checked
from surefoot.runs.loggers.tensorboard import TensorBoardLogger
from surefoot.runs.progress import Progress
from surefoot.runs.scoring import Scorer
from surefoot.runs.writer import Writer

Callback = Callable[[Metrics], object]
_EPISODES = 10


def train(
    agent: AnyAgent,
    steps: int,
    out: str | os.PathLike[str] | None = None,
    *,
    callback: Callback | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
    eval_every: int | None = None,
    eval_episodes: int = _EPISODES,
    eval_env: Env | None = None,
    loggers: Iterable[Logger] = (),
) -> Path:
    """Train until `agent.steps` reaches `steps`, and return the run folder.

    If the folder already holds this run, `agent` takes on its checkpoint and goes on from there.
    Ctrl-C and SIGTERM finish the iteration and save before they end the program.

    Args:
        agent: The agent to train.
        steps: The total of env steps, those already taken included.
        out: The run folder. By default a new one under `runs/`.
        callback: As for `Agent.learn`. It sees an evaluation's results in the iteration that has
            one, and numbers that it puts in its dict are logged.
        save_every: The seconds between checkpoints.
        log_every: `metrics.csv` gets a row each time that `agent.steps` passes a multiple of this.
        progress: Show a progress bar on standard error.
        eval_every: Score the deterministic policy each time that `agent.steps` passes a multiple
            of this, and at the end. `best.safetensors` then follows that score.
        eval_episodes: The episodes of an evaluation.
        eval_env: Where to evaluate. By default a second env like the agent's.
        loggers: Where else the settings, the rows and a video go.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"train takes an agent, such as surefoot.PPO(env), not {agent!r}.")
    run = experiment.describe(agent, settings.whole_number("steps", steps, 0))
    return run_in_folder(
        agent,
        run,
        out,
        callback,
        save_every,
        log_every,
        progress,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        eval_env=eval_env,
        loggers=loggers,
    )


def run_in_folder(
    agent: AnyAgent,
    run: dict[str, Tree],
    out: str | os.PathLike[str] | None,
    callback: Callback | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
    *,
    eval_every: int | None = None,
    eval_episodes: int = _EPISODES,
    eval_env: Env | None = None,
    loggers: Iterable[Logger] = (),
) -> Path:
    """`train`, with the settings to record given."""
    save_every = settings.coerce("save_every", save_every, float)
    log_every, loggers = settings.whole_number("log_every", log_every, 1), checked(loggers)
    eval_episodes = settings.whole_number("eval_episodes", eval_episodes, 1)
    if eval_every is not None:
        eval_every = settings.whole_number("eval_every", eval_every, 1)
        recorded = {"eval_every": eval_every, "eval_episodes": eval_episodes}
        run = run | experiment.options_in(recorded, type(agent))
    elif eval_env is not None or eval_episodes != _EPISODES:
        raise ConfigError("Nothing is evaluated without eval_every (--eval-every). Set that too.")
    state_of(agent).join(agent)
    with contextlib.ExitStack() as stack:
        path, content, writer, scorer = Path(), None, None, None
        if ranks.rank() == 0:  # the others need not even see the folder
            path = folder.fresh_path(run["algorithm"], run["task"]) if out is None else as_path(out)
            stack.enter_context(folder.Claim(path))
            run, content = _find_resume(agent, run | {"seed": agent.seed}, path)
            state_of(agent).run = tables.dumps(run)
        path, content = distributed.from_first((path, content))
        resumed = content is not None
        if content is not None:
            _resume(agent, content, path)
            del content
        if ranks.rank() == 0:
            if eval_every:
                scorer = Scorer(agent, eval_episodes, eval_env)
                stack.callback(scorer.close)
            writer = Writer(agent, run, path, scorer, _with_tensorboard(loggers))
            stack.callback(writer.close)
        title, total = f"{type(agent).__name__} on {agent.env.name}", run["steps"]
        with (
            Progress(title, agent.steps, total, progress and bool(writer)) as bar,
            signals.deferred() as received,
        ):
            rows = _Rows(agent, total, log_every, eval_every, scorer, writer, bar)
            save = writer.save if writer else functools.partial(agent.save, path / LATEST)
            start = agent.steps
            saved_step = _learn(agent, total, callback, rows, save, save_every, resumed, received)
        if writer and agent.steps > start and not received:
            writer.send_video()
    if received:
        notify(f"stopped, with step {saved_step:,} saved. To go on: surefoot resume {path}")
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
    return path


class _Rows:
    """When to evaluate and when to write a row. Only rank 0 has a scorer and a writer."""

    def __init__(
        self,
        agent: AnyAgent,
        total: int,
        log_every: int,
        eval_every: int | None,
        scorer: Scorer | None,
        writer: Writer | None,
        bar: Progress,
    ) -> None:
        self._agent, self._scorer, self._writer, self._bar = agent, scorer, writer, bar
        self._total, self._log_every, self._eval_every = total, log_every, eval_every
        self._previous = agent.steps
        self._scores: Metrics = {}

    def before_callback(self, metrics: Metrics) -> None:
        self._scores = self._scorer.score() if self._scorer and self._due(self._eval_every) else {}
        metrics.update(self._scores)

    def after_callback(self, metrics: Metrics, stopped: bool) -> None:
        if stopped and self._scorer and not self._scores:
            metrics = {**metrics, **self._scorer.score()}
        statistics = state_of(self._agent).statistics
        statistics.keep(metrics)
        if stopped or self._due(self._log_every) or self._due(self._eval_every):
            row = statistics.row()
            if self._writer:
                self._writer.log(row)
                self._bar.show(row)
        self._previous = self._agent.steps

    def _due(self, every: int | None) -> bool:
        steps = self._agent.steps
        return bool(every and (steps >= self._total or steps // every > self._previous // every))


def _learn(
    agent: AnyAgent,
    total: int,
    callback: Callback | None,
    rows: _Rows,
    save: Callable[[], None],
    save_every: float,
    resumed: bool,
    received: list[int],
) -> int:
    """Learn until the total, a callback's stop or a signal. Returns the step that is saved."""
    saved_at, saved_step = time.monotonic(), agent.steps

    def about_to_compile() -> bool:
        return state_of(agent).compiler.is_about_to_start(agent.config, agent.steps)

    def after_iteration(metrics: Metrics) -> bool:
        nonlocal saved_at, saved_step
        rows.before_callback(metrics)
        stopped, interrupted, due = distributed.anywhere(
            callback is not None and says_stop(callback(metrics)),
            bool(received),
            time.monotonic() - saved_at >= save_every or about_to_compile(),
        )
        rows.after_callback(metrics, stopped)
        if interrupted and not received:
            received.append(signal.SIGTERM)  # another rank's
        if due:
            save()
            saved_at, saved_step = time.monotonic(), agent.steps
        return not (stopped or interrupted)

    # A signal does not wait for a compiler. It leaves the last checkpoint, so there is one.
    if distributed.anywhere(about_to_compile() and not resumed)[0]:
        save()
    with contextlib.suppress(signals.Abandoned):
        agent.learn(max(0, total - agent.steps), after_iteration)
        save()
        saved_step = agent.steps
    return saved_step


def _with_tensorboard(loggers: list[Logger]) -> Logger:
    if importlib.util.find_spec("tensorboard") and not any(
        isinstance(logger, TensorBoardLogger) for logger in loggers
    ):
        loggers = [TensorBoardLogger(), *loggers]
    return Loggers(loggers)


def _find_resume(
    agent: AnyAgent, run: dict[str, Tree], path: Path
) -> tuple[dict[str, Tree], Checkpoint | None]:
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
    watching = experiment.options_in(dict.fromkeys(folder.WATCHING), type(agent))
    folder.check_same_run(path, run, [*unspecified, *watching])
    if not (path / LATEST).exists():
        if (path / folder.BEST).exists():
            raise CheckpointError(
                f"{path} has lost its {LATEST}, and starting again would overwrite its results. "
                "Put the file back, or choose another folder."
            )
        return run, None
    stored, content = folder.read_settings(path), checkpoint.read(path / LATEST)
    if experiment.options_in(run, type(agent)).get("init") and "init" not in stored:
        raise CheckpointError(
            f"{path} holds a different run, which did not start from {run['init']}. Choose a new "
            "folder for the fine-tuned run."
        )
    if "init" in stored:
        run = {"init": stored["init"]} | run
    behind = content["steps"] > agent.steps or not agent.steps
    run = run | {key: stored[key] for key in unspecified if key in stored}
    folder.check_own(path / LATEST, content, run)
    folder.check_best(path, run)
    return run, content if behind else None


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
