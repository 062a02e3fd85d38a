"""Writes a run's files, in an order that a kill cannot make inconsistent."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from surefoot.agents.agent import AnyAgent, policy_checkpoint
from surefoot.agents.metrics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST, Best, Checkpoint
from surefoot.core import files, tree
from surefoot.core.errors import CheckpointError, brief, notify, warn, warn_once
from surefoot.core.tree import Tree
from surefoot.deploy.video import record_video
from surefoot.runs import config, evaluation, folder, plots
from surefoot.runs.evaluation import Evaluator
from surefoot.runs.loggers import Logger
from surefoot.runs.metrics import MetricsLog

FINAL_VIDEO = "final.mp4"
_FILMED_STEPS = 500


class Writer:
    """Only rank 0 has one. `run` is the settings to record."""

    def __init__(
        self,
        agent: AnyAgent,
        run: Mapping[str, Tree],
        path: Path,
        evaluator: Evaluator | None,
        logger: Logger,
    ) -> None:
        self._agent, self._path, self._evaluator, self._logger = agent, path, evaluator, logger
        self._best = _BestPolicy(agent, path / folder.BEST, evaluator)
        self._rescued: set[Path] = set()
        # A finished run has gone past its steps to the end of an iteration, and keeps its plan.
        stored = folder.read_settings(path) if (path / folder.CONFIG).exists() else {}
        steps = run["steps"] if stored.get("steps") == run["steps"] else agent.steps
        self._run = {**run, "steps": max(run["steps"], steps)}
        with self._explaining_a_full_disk():
            self._restore_config()
            self._log = MetricsLog(path, agent.steps)  # which may refuse
            config.write(path / folder.CONFIG, self._run)
        logger.start(path, self._run, agent.steps)

    def log(self, row: Metrics) -> None:
        with self._explaining_a_full_disk():
            self._log.append(row)
        self._best.consider(row)
        self._logger.log(row)

    def save(self) -> None:
        self._logger.flush()
        with self._explaining_a_full_disk():
            self._restore_config()
            self._log.sync()
            # The best policy goes first, since the rows that led to it are not repeated once a
            # checkpoint covers them. But it never stands without a checkpoint.
            writes = [(self._best.save, folder.BEST), (self._agent.save, LATEST)]
            for write, name in writes if (self._path / LATEST).exists() else reversed(writes):
                self._write_or_rescue(write, self._path / name)
        self._draw()
        gc.collect()  # a figure leaves a megabyte of reference cycles, which may linger for hours

    def send_video(self) -> None:
        """Film the policy if a logger wants that, and give the loggers the newest video."""
        if self._logger.wants_video:
            try:
                self._film()
            except Exception as error:
                warn(f"The run is saved, but its policy could not be filmed ({brief(error)}).")
        videos = [x for x in self._path.iterdir() if x.suffix.lower() in (".mp4", ".gif")]
        if videos:
            self._logger.video(max(videos, key=lambda x: x.stat().st_mtime), self._agent.steps)

    def close(self) -> None:
        self._logger.close()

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
        if not (self._path / folder.CONFIG).exists():
            config.write(self._path / folder.CONFIG, self._run)

    def _film(self) -> None:
        agent = self._agent
        notify("filming the final policy")
        with evaluation.separate_random_state(agent), contextlib.ExitStack() as stack:
            if self._evaluator:
                env = self._evaluator.env
            else:
                env = stack.enter_context(evaluation.clone_env(agent.env, 1))
                evaluation.follow_attributes(env, agent.env)
            record_video(agent, env, self._path / FINAL_VIDEO, max_steps=_FILMED_STEPS)

    def _draw(self) -> None:
        try:
            plots.overview(self._path, self._path / folder.CURVE)
        except Exception as error:
            why = error.strerror if isinstance(error, OSError) else brief(error)  # no random names
            warn_once(
                self,
                f"{self._path / folder.CURVE} could not be drawn ({why}). Training "
                "goes on, and each save tries again.",
            )

    @contextlib.contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"{self._path} could not be written ({error.strerror}). Its last checkpoint is "
                f"intact. Free some disk space, then run: surefoot resume {self._path}"
            ) from error


class _BestPolicy:
    """The policy at the row with the highest score. Until a row has one, the latest policy."""

    def __init__(self, agent: AnyAgent, path: Path, evaluator: Evaluator | None) -> None:
        self._agent = agent
        self._metric = evaluation.SCORE if evaluator else "episode_return"
        self._by = evaluator.label if evaluator else self._metric
        self._unsaved: Checkpoint | None = None
        stored = checkpoint.read(path).get("best") if path.exists() else None
        self._best: Best = stored or {"score": -math.inf, "by": self._by}
        self._frozen = not evaluator and self._best["by"] != self._by
        self._frozen &= self._best["score"] > -math.inf
        if self._frozen:
            warn(f"{path} was chosen by evaluation, so without eval_every it stays as it is.")

    def consider(self, row: Metrics) -> None:
        score = row.get(self._metric, math.nan)
        to_beat = self._best["score"] if self._best["by"] == self._by else -math.inf
        if score > to_beat and not self._frozen:
            self._best, self._unsaved = {"score": score, "by": self._by}, self._snapshot()

    def save(self, path: Path) -> None:
        if self._unsaved is not None or self._best["score"] == -math.inf:
            content = self._unsaved or self._snapshot()
            content["best"] = self._best
            checkpoint.write(path, content)
            self._unsaved = None

    def _snapshot(self) -> Checkpoint:
        content = policy_checkpoint(self._agent)
        return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)
