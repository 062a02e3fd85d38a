"""`train`: learning with a run folder, which a kill at any moment leaves ready to resume."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.agents import distributed
from surefoot.agents.agent import Agent, AnyAgent, join_ranks, says_stop
from surefoot.agents.loading import restore
from surefoot.agents.metrics import Metrics
from surefoot.bridge.host import resolve_device
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST, Checkpoint
from surefoot.core import machine, signals
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import coerce, whole_number
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder
from surefoot.runs.config import RunConfig, Settings
from surefoot.runs.evaluation import Evaluator
from surefoot.runs.loggers import Logger, LoggerGroup, WandbLogger, check_loggers
from surefoot.runs.progress import Bar, Display
from surefoot.runs.writer import Writer

Callback = Callable[[Metrics], object]


def train(
    agent: AnyAgent,
    steps: int,
    out: PathLike | None = None,
    *,
    callback: Callback | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
    eval_every: int | None = None,
    eval_episodes: int = RunConfig.eval_episodes,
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
    record = build.describe(agent, whole_number("steps", steps, 0))
    options = _Options(
        callback, save_every, progress, loggers, eval_every, eval_episodes, eval_env, log_every
    )
    path = folder.fresh_path(record["algorithm"], record["task"]) if out is None else as_path(out)
    return _train(agent, record, path, options)


def train_from_settings(
    settings: Mapping[str, Any],
    out: PathLike | None,
    *,
    save_every: float = 60.0,
    progress: bool = True,
    callback: Callback | None = None,
    loggers: Iterable[Logger] = (),
) -> tuple[Path, int]:
    """Train the run that resolved settings describe. Returns its folder and the steps reached."""
    run = RunConfig.of(settings)
    if not config.writable({"env_kwargs": run.env_kwargs}):
        raise ConfigError("TOML has no null, so env_kwargs cannot hold one. Leave it out.")
    if run.eval_every is None and "eval_every" in settings:  # switched off, as on resuming
        run.eval_episodes = RunConfig.eval_episodes
    if run.wandb is not None:
        loggers = [WandbLogger(run.wandb), *loggers]
    options = _Options(callback, save_every, progress, loggers, run.eval_every, run.eval_episodes)
    agent = build.build_agent(settings)
    with agent.env:
        path = folder.fresh_path(run.algorithm, run.task) if out is None else as_path(out)
        record = _record(agent, run, path)
        is_new = not (path / LATEST).exists()
        if is_new and run.init is not None:
            agent.warm_start(run.init)
        path = _train(agent, record, path, options, build.recipe_for(settings) if is_new else None)
    return path, agent.steps


def resolve_for(out: PathLike | None, given: Mapping[str, Any]) -> Settings:
    """Resolve a command's settings. If `out` holds its run, that keeps the recipe it began with."""
    if out is None or "env_seed" in given:  # a run's own settings need no recipe
        return build.resolve(given)
    recipe = build.recipe_for(given)
    distributed.join(resolve_device(RunConfig.of(given).device))
    if machine.rank() == 0:  # the others need not even see the folder
        recipe = folder.own_recipe(as_path(out), given, recipe)
    return build.resolve(given, recipe=distributed.from_first(recipe))


def _record(agent: AnyAgent, run: RunConfig, path: Path) -> Settings:
    """The `config.toml` of an agent that `run` built. Code is named as the user named it."""
    record = build.describe(agent, run.steps) | {"task": run.task}
    record.pop("made_in_python", None)
    if ":" in run.algorithm:
        record["algorithm"] = run.algorithm
    if ":" in run.algorithm + run.task:
        record["started_in"] = config.seen_from(path, Path(run.started_in or "."))
    optional = {"wandb": run.wandb, "init": run.init}
    return record | {key: value for key, value in optional.items() if value is not None}


@dataclass
class _Options:
    """The arguments of `train` that say how a run is watched and saved, checked."""

    callback: Callback | None
    save_every: float
    progress: bool
    loggers: Iterable[Logger]
    eval_every: int | None
    eval_episodes: int
    eval_env: Env | None = None
    log_every: int = 1000

    def __post_init__(self) -> None:
        self.save_every = coerce("save_every", self.save_every, float)
        self.log_every = whole_number("log_every", self.log_every, 1)
        self.loggers = check_loggers(self.loggers)
        self.eval_episodes = whole_number("eval_episodes", self.eval_episodes, 1)
        if self.eval_every is not None:
            self.eval_every = whole_number("eval_every", self.eval_every, 1)
        elif self.eval_env is not None or self.eval_episodes != RunConfig.eval_episodes:
            raise ConfigError(
                "Nothing is evaluated without eval_every (--eval-every). Set that too."
            )


def _train(
    agent: AnyAgent, record: Settings, path: Path, options: _Options, recipe: Settings | None = None
) -> Path:
    """Take the folder, resume from it, and learn. Only rank 0 needs to see the folder."""
    if options.eval_every:
        record = record | {"eval_every": options.eval_every, "eval_episodes": options.eval_episodes}
    join_ranks(agent)
    with contextlib.ExitStack() as stack:
        content, evaluator, writer = None, None, None
        if machine.rank() == 0:
            stack.enter_context(folder.locked(path))
            record, content = _find_resume(agent, record | {"seed": agent.seed}, path)
            agent._training_state.run = config.dumps(record)
        path, content = distributed.from_first((path, content))
        resumed = content is not None
        if content is not None:
            _resume(agent, content, path)
            del content  # which may be as large as a replay buffer
        if machine.rank() == 0:
            if options.eval_every:
                evaluator = Evaluator(agent, options.eval_episodes, options.eval_env)
                stack.callback(evaluator.close)
            if recipe is not None and not (path / folder.CONFIG).exists():
                config.write(path / folder.RECIPE, recipe)
            writer = Writer(agent, record, path, evaluator, LoggerGroup(options.loggers))
            stack.callback(writer.close)
        title, start = f"{type(agent).__name__} on {agent.env.name}", agent.steps
        with Display(options.progress and bool(writer)) as display, signals.deferred() as received:
            bar = display.add(title, start, record["steps"])
            loop = _Loop(agent, record["steps"], path, options, evaluator, writer, bar, received)
            loop.run(resumed)
        if writer and agent.steps > start and not received:
            writer.send_video()
    if received:
        notify(f"stopped, with step {loop.saved_step:,} saved. To go on: surefoot resume {path}")
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])
    return path


@dataclass
class _Loop:
    """Evaluates, logs and saves between iterations. Only rank 0 has an evaluator and a writer."""

    agent: AnyAgent
    total: int
    path: Path
    options: _Options
    evaluator: Evaluator | None
    writer: Writer | None
    bar: Bar
    received_signals: list[int]

    def __post_init__(self) -> None:
        self.saved_step = self._previous_step = self.agent.steps
        self._saved_at = time.monotonic()

    def run(self, resumed: bool) -> None:
        """Learn until the total, a callback's stop or a signal."""
        # A signal does not wait for the compiler to finish, so there must be a checkpoint first.
        if distributed.anywhere(self._about_to_compile() and not resumed)[0]:
            self._save()
        with contextlib.suppress(signals.Abandoned):
            self.agent.learn(max(0, self.total - self.agent.steps), self._after_iteration)
            self._save()

    def _after_iteration(self, metrics: Metrics) -> bool:
        options = self.options
        scores = self.evaluator.score() if self.evaluator and self._due(options.eval_every) else {}
        metrics.update(scores)
        stopped, interrupted, save_due = distributed.anywhere(
            options.callback is not None and says_stop(options.callback(metrics)),
            bool(self.received_signals),
            time.monotonic() - self._saved_at >= options.save_every or self._about_to_compile(),
        )
        if stopped and self.evaluator and not scores:
            metrics = {**metrics, **self.evaluator.score()}
        self._log(metrics, stopped)
        if interrupted and not self.received_signals:
            self.received_signals.append(signal.SIGTERM)  # another rank's
        if save_due:
            self._save()
        self._previous_step = self.agent.steps
        return not (stopped or interrupted)

    def _log(self, metrics: Metrics, stopped: bool) -> None:
        statistics = self.agent._training_state.statistics
        statistics.add_to_row(metrics)
        if stopped or self._due(self.options.log_every) or self._due(self.options.eval_every):
            row = statistics.end_row()
            if self.writer:
                self.writer.log(row)
                self.bar.show(row)

    def _save(self) -> None:
        if self.writer:
            self.writer.save()
        else:
            self.agent.save(self.path / LATEST)  # which hands this rank's part to rank 0
        self._saved_at, self.saved_step = time.monotonic(), self.agent.steps

    def _due(self, every: int | None) -> bool:
        """Whether this iteration has passed a multiple of `every`, or is the last."""
        steps, before = self.agent.steps, self._previous_step
        return bool(every and (steps >= self.total or steps // every > before // every))

    def _about_to_compile(self) -> bool:
        agent = self.agent
        return agent._training_state.compiler.is_about_to_start(agent.config, agent.steps)


def _find_resume(
    agent: AnyAgent, record: Settings, path: Path
) -> tuple[Settings, Checkpoint | None]:
    """The settings to record, and the checkpoint that the agent should take on, if there is one."""
    if not (path / folder.CONFIG).exists():
        return record, None
    # An agent or env that was given no seed takes on the folder's. An agent with a history of its
    # own does not: its seed tells whether that history is this run's.
    given = {
        "seed": agent._training_state.seed_given or agent.steps,
        "env_seed": agent.env._root._seed_given,
    }
    unspecified = [key for key in given if not given[key]]
    folder.check_same_run(path, record, unspecified)
    if not (path / LATEST).exists():
        if (path / folder.BEST).exists():
            raise CheckpointError(
                f"{path} has lost its {LATEST}, and starting again would overwrite its results. "
                "Put the file back, or choose another folder."
            )
        return record, None
    stored, content = folder.read_settings(path), checkpoint.read(path / LATEST)
    if "init" in record and "init" not in stored:
        raise CheckpointError(
            f"{path} holds a different run, which did not start from {record['init']}. Choose a "
            "new folder for the fine-tuned run."
        )
    record = record | {key: stored[key] for key in [*unspecified, "init"] if key in stored}
    folder.check_checkpoint(path / LATEST, content, record)
    folder.check_best(path, record)
    is_behind = agent.steps < content["steps"] or not agent.steps
    return record, content if is_behind else None


def _resume(agent: AnyAgent, content: Checkpoint, path: Path) -> None:
    try:
        restore(agent, content)
    except SurefootError:
        raise
    except (KeyError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} holds a different run: its checkpoint does not fit this agent "
            f"({brief(error)}). Choose another folder."
        ) from error
