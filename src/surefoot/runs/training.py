"""`train`: learning with a run folder, which a kill at any moment leaves ready to resume."""

import contextlib
import math
import signal
import sys
import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surefoot.agents import distributed
from surefoot.agents.agent import Agent, AnyAgent, join_ranks, says_stop
from surefoot.agents.config import AgentConfig
from surefoot.agents.loading import restore
from surefoot.agents.metrics import Metrics
from surefoot.agents.reconfigure import check_settings, restore_config
from surefoot.checkpoints.file import LATEST, Checkpoint
from surefoot.core import files, machine, signals
from surefoot.core.errors import (
    CheckpointError,
    ConfigError,
    SurefootError,
    brief,
    notify,
    warn,
    warn_once,
)
from surefoot.core.files import PathLike, as_path, quoted
from surefoot.core.settings import coerce, whole_number
from surefoot.envs import description
from surefoot.runs import build, config, folder, plots
from surefoot.runs.config import RunConfig, Settings
from surefoot.runs.evaluation import BestPolicy, Evaluator, film
from surefoot.runs.loggers import Logger, LoggerGroup, WandbLogger
from surefoot.runs.metrics import MetricsLog
from surefoot.runs.progress import Display, printable

Callback = Callable[[Metrics], object]


def train(
    agent: AnyAgent,
    steps: int | None = None,
    out: PathLike | None = None,
    *,
    callback: Callback | None = None,
    save_every: float = 60.0,
    log_every: int = 1000,
    progress: bool = True,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_env: object = None,
    loggers: Iterable[Logger] = (),
) -> Path:
    """Train until `agent.steps` reaches `steps`, and return the run folder.

    If the folder already holds this run, `agent` takes on its checkpoint and goes on from there.
    It is refused if the env is no longer the world that the run began in.
    Ctrl-C and SIGTERM finish the iteration and save before they end the program.

    Args:
        agent: The agent to train.
        steps: The total of env steps, those already taken included. By default those that
            `build` was given, or else the recipe's.
        out: The run folder. By default a new one under `runs/`.
        callback: As for `Agent.learn`. It sees an evaluation's results in the iteration that has
            one, and numbers that it puts in its dict are logged.
        save_every: The seconds between checkpoints.
        log_every: `metrics.csv` gets a row each time that `agent.steps` passes a multiple of this.
        progress: Show a progress bar on standard error.
        eval_every: Score the deterministic policy each time that `agent.steps` passes a multiple
            of this, and at the end. `best.safetensors` then follows that score.
        eval_episodes: The episodes of an evaluation, by default 10.
        eval_env: Where to evaluate: an `Env`, or anything that `make` takes. By default the
            agent's own world, on C MuJoCo and in full physics for a robot.
        loggers: Where else the settings, the rows and a video go.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"train takes an agent, such as surefoot.PPO(env), not {agent!r}.")
    asked: Settings = {"eval_every": eval_every, "eval_episodes": eval_episodes}
    plan = replace(build.plan_of(agent), **{k: x for k, x in asked.items() if x is not None})
    steps = plan.steps if steps is None else whole_number("steps", steps, 0)
    path = folder.fresh_path(plan.algorithm, plan.task) if out is None else as_path(out)
    record = build.describe(agent, steps, path)
    if plan.eval_every is not None:
        record |= {name: getattr(plan, name) for name in asked}
    elif eval_env is not None or plan.eval_episodes != RunConfig.eval_episodes:
        raise ConfigError("Nothing is evaluated without eval_every (--eval-every). Set that too.")
    group = LoggerGroup(loggers if plan.wandb is None else [WandbLogger(plan.wandb), *loggers])
    save_every = coerce("save_every", save_every, float)
    log_every = whole_number("log_every", log_every, 1)
    training = _Training(agent, record, path, group, callback, save_every, log_every, eval_env)
    return training.run(progress)


def train_from_settings(
    settings: Mapping[str, Any], out: PathLike | None, **options: Any
) -> tuple[Path, int]:
    """Build a run and `train` it with these options. Returns its folder and the steps reached."""
    if not config.writable({"env_kwargs": settings.get("env_kwargs", {})}):
        raise ConfigError("TOML has no null, so env_kwargs cannot hold one. Leave it out.")
    agent = build.build_agent(settings, out)
    with agent.env:
        return train(agent, out=out, **options), agent.steps


def ending_for(number: int) -> BaseException:
    """What to raise for a signal that was deferred, once all is saved."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _config_reached(given: AgentConfig, content: Checkpoint) -> AgentConfig:
    """A resumed run's config, with what a callback or a schedule had changed in it."""
    began = tomllib.loads(content["run"] or "")
    reached = tomllib.loads(config.dumps(content["config"]))
    changed = [x for x in vars(given) if x in began and reached.get(x, began[x]) != began[x]]
    kept = {*changed, "schedule_steps"} & content["config"].keys() - {"compile"}
    return replace(given, **{name: content["config"][name] for name in kept})


@dataclass(eq=False)
class _Training:
    """One call of `train`. All ranks learn, and only rank 0 evaluates, logs and sees the folder."""

    agent: AnyAgent
    record: Settings
    """What `config.toml` is to hold."""
    path: Path
    loggers: LoggerGroup
    callback: Callback | None
    save_every: float
    log_every: int
    eval_env: object

    def __post_init__(self) -> None:
        self._eval_every: int | None = self.record.get("eval_every")
        self._total: int = self.record["steps"]
        self._evaluator: Evaluator | None = None
        self._rescued: set[Path] = set()
        self._refusal: SurefootError | None = None

    def run(self, progress: bool) -> Path:
        """Take the folder, resume from it, and learn until the total, a stop or a signal."""
        agent = self.agent
        join_ranks(agent)
        self._is_first = machine.rank() == 0
        with contextlib.ExitStack() as stack:
            if self._is_first:
                stack.enter_context(folder.locked(self.path))
            resumed = self._resume()
            agent._training_state.begin_iteration()  # which may refuse
            if not (resumed or agent.steps):
                check_settings(agent)
            if self._is_first:
                self._start_writing(stack)
            start = self._previous_step = self._saved_step = agent.steps
            self._saved_at = time.monotonic()
            title = f"{type(agent).__name__} on {agent.env.name}"
            if progress and self._is_first and not resumed and (said := agent.env._spec.summary):
                print(*map(printable, said.splitlines()), sep="\n", file=sys.stderr)
            with Display(progress and self._is_first) as display, signals.deferred() as received:
                self._bar, self._signals = display.add(title, start, self._total), received
                # A signal does not wait for the compiler, so there must be a checkpoint first.
                if distributed.anywhere(self._about_to_compile() and not resumed)[0]:
                    self._save()
                with contextlib.suppress(signals.Abandoned):
                    agent.learn(max(0, self._total - start), self._after_iteration)
                    self._save()
                if self._refusal is not None:
                    raise self._refusal
            if self._is_first and agent.steps > start and not received:
                self._send_video()
            if received:
                saved = f"step {self._saved_step:,} saved"
                notify(f"stopped, with {saved}. To go on: surefoot resume {quoted(self.path)}")
                raise ending_for(received[0])
        return self.path

    def _resume(self) -> bool:
        """Have the agent take on the folder's checkpoint, unless it has come as far itself."""
        agent, state, content = self.agent, self.agent._training_state, None
        if self._is_first:
            # An agent or env that was given no seed takes on the folder's. An agent with a history
            # of its own does not: its seed tells whether that history is this run's.
            given = {
                "seed": state.seed_given or agent.steps,
                "env_seed": agent.env._root._seed_given,
                "schedule_steps": agent.config.schedule_steps,
            }
            unspecified = [name for name in given if not given[name]]
            self.record, content = folder.find_resume(
                self.path, self.record | {"seed": agent.seed}, unspecified, agent.steps > 0
            )
            if content:
                world = state.describe_env(agent.learns_from())["world"]
                cure = f"Undo that, or {folder.ways_on(self.path)}"
                description.require_same(content["env"], world, cure)
                if keys := description.other_controls(content["env"], agent.env):
                    raise CheckpointError(f"The run's task had another {', '.join(keys)}. {cure}")
            state.run = config.dumps(self.record)
            if content and agent.steps and agent.steps >= content["steps"]:
                content = None
        self.path, content = distributed.from_first((self.path, content))
        if content is None:
            return False
        try:
            restore_config(agent, _config_reached(agent.config, content))
            restore(agent, content)
        except SurefootError:
            raise
        except (KeyError, ValueError, RuntimeError) as error:
            raise CheckpointError(
                f"{self.path} holds a different run: its checkpoint does not fit this agent "
                f"({brief(error)}). Choose another folder."
            ) from error
        return True

    def _start_writing(self, stack: contextlib.ExitStack) -> None:
        agent, path = self.agent, self.path
        if self._eval_every:
            self._evaluator = Evaluator(agent, self.record["eval_episodes"], self.eval_env)
            stack.callback(self._evaluator.close)
        self._best = BestPolicy(agent, path / folder.BEST, self._evaluator)
        stored = folder.read_settings(path) if (path / folder.CONFIG).exists() else {}
        # A finished run has gone past its steps to the end of an iteration, and keeps its plan.
        if stored.get("steps") != self._total:
            self.record["steps"] = max(self._total, agent.steps)
        with self._explaining_a_full_disk():
            if (recipe := agent._training_state.recipe) is not None and not stored:
                config.write(path / folder.RECIPE, recipe)
            self._restore_config()
            self._metrics = MetricsLog(path, agent.steps)  # which may refuse
            config.write(path / folder.CONFIG, self.record)
        stack.enter_context(self.loggers.session(path, self.record, agent.steps))

    def _after_iteration(self, metrics: Metrics) -> bool:
        evaluator, statistics = self._evaluator, self.agent._training_state.statistics
        scores, answer = {}, None
        try:
            scores = evaluator.score() if evaluator and self._due(self._eval_every) else {}
            metrics.update(scores)
            answer = self.callback(metrics) if self.callback is not None else None
        except SurefootError as error:  # the agent is whole, so the run is saved first
            self._refusal = error
        stopped, interrupted, save_due = distributed.anywhere(
            says_stop(answer),
            bool(self._signals) or self._refusal is not None,
            time.monotonic() - self._saved_at >= self.save_every or self._about_to_compile(),
        )
        if stopped and evaluator and not scores:
            metrics = {**metrics, **evaluator.score()}
        statistics.add_to_row(metrics)
        if stopped or self._due(self.log_every) or self._due(self._eval_every):
            self._log(statistics.end_row())
        if interrupted and not (self._signals or self._refusal):
            self._signals.append(signal.SIGTERM)  # another rank's
        if save_due:
            self._save()
        self._previous_step = self.agent.steps
        return not (stopped or interrupted)

    def _due(self, every: int | None) -> bool:
        """Whether this iteration has passed a multiple of `every`, or is the last."""
        steps, before = self.agent.steps, self._previous_step
        return bool(every and (steps >= self._total or steps // every > before // every))

    def _about_to_compile(self) -> bool:
        agent = self.agent
        return agent._training_state.compiler.is_about_to_start(agent.config, agent.steps)

    def _log(self, row: Metrics) -> None:
        if self._is_first:
            with self._explaining_a_full_disk():
                self._metrics.append(row)
            self.loggers.call("log", {k: v for k, v in row.items() if not math.isnan(v)})
            self._bar.show(row)

    def _save(self) -> None:
        """Write the files in an order that a kill cannot make inconsistent."""
        if self._is_first:
            self.loggers.call("flush")
            with self._explaining_a_full_disk():
                self._restore_config()
                self._metrics.sync()
                # The best policy goes first, since the rows that led to it are not repeated once
                # a checkpoint covers them. But it never stands without a checkpoint.
                writes = [(self._best.save, folder.BEST), (self.agent.save, LATEST)]
                for write, name in writes if (self.path / LATEST).exists() else reversed(writes):
                    self._write_or_rescue(write, self.path / name)
            self._draw()
        else:
            self.agent.save(self.path / LATEST)  # which hands this rank's part to rank 0
        self._saved_at, self._saved_step = time.monotonic(), self.agent.steps

    def _write_or_rescue(self, write: Callable[[Path], None], path: Path) -> None:
        """On Windows, a file that another program has open cannot be replaced."""
        try:
            write(path)
        except CheckpointError as error:
            if not isinstance(error.__cause__, files.HeldOpenError):
                raise
            warn_once(self, f"{error} Training goes on, and each save tries again.")
            self._rescued.add(path)
        else:
            if path in self._rescued:
                self._rescued.remove(path)
                files.rescue_path(path).unlink(missing_ok=True)

    def _restore_config(self) -> None:
        """It makes the folder a run's, and someone may have removed it, or moved the folder."""
        if not (self.path / folder.CONFIG).exists():
            config.write(self.path / folder.CONFIG, self.record)

    def _draw(self) -> None:
        try:
            plots.overview(self.path, self.path / folder.CURVE)
        except Exception as error:
            why = error.strerror if isinstance(error, OSError) else brief(error)  # no random names
            warn_once(
                self,
                f"{self.path / folder.CURVE} could not be drawn ({why}). Training "
                "goes on, and each save tries again.",
            )

    def _send_video(self) -> None:
        """Film the policy if a logger wants that, and give the loggers the newest video."""
        if self.loggers.wants_video():
            try:
                film(self.agent, self._evaluator, self.path / "final.mp4")
            except Exception as error:
                warn(f"The run is saved, but its policy could not be filmed ({brief(error)}).")
        videos = [x for x in self.path.iterdir() if x.suffix.lower() in (".mp4", ".gif")]
        if videos:
            newest = max(videos, key=lambda x: x.stat().st_mtime)
            self.loggers.call("video", newest, self.agent.steps)

    def _explaining_a_full_disk(self) -> contextlib.AbstractContextManager[None]:
        return folder.explaining_a_full_disk(self.path, f"run: surefoot resume {quoted(self.path)}")
