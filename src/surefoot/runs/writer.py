"""Writes a run's files, in an order that a kill cannot make inconsistent."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from surefoot.agents.agent import AnyAgent, state_of
from surefoot.agents.averages import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.content import LATEST, Best, Checkpoint
from surefoot.core import files, tree
from surefoot.core.errors import CheckpointError, brief, notify, warn
from surefoot.core.tree import Tree
from surefoot.deploy.video import record_video
from surefoot.runs import folder, plots, scoring, tables
from surefoot.runs.loggers.logger import Logger
from surefoot.runs.metrics import MetricsLog
from surefoot.runs.scoring import Scorer

FINAL_VIDEO = "final.mp4"
_FILMED_STEPS = 500


class Writer:
    def __init__(
        self,
        agent: AnyAgent,
        run: Mapping[str, Tree],
        path: Path,
        scorer: Scorer | None,
        logger: Logger,
    ) -> None:
        self._agent, self._path, self._scorer, self._logger = agent, path, scorer, logger
        self._best = _BestPolicy(agent, path / folder.BEST, scorer)
        self._curve_failed, self._held = False, set[Path]()
        # A finished run has gone past its steps to the end of an iteration, and keeps its plan.
        stored = folder.read_settings(path) if (path / folder.CONFIG).exists() else {}
        steps = run["steps"] if stored.get("steps") == run["steps"] else agent.steps
        self._run = {**run, "steps": max(run["steps"], steps)}
        saved = {"episode_return": state_of(agent).statistics.episode_return}
        with self._reporting():
            self._keep_settings()
            self._log = MetricsLog(path / folder.METRICS, agent.steps, saved)  # which may refuse
            tables.write(path / folder.CONFIG, self._run)
        logger.start(path, self._run, agent.steps)

    def log(self, row: Metrics) -> None:
        with self._reporting():
            self._log.append(row)
        self._best.consider(row)
        self._logger.log(row)

    def save(self) -> None:
        self._logger.flush()
        with self._reporting():
            self._keep_settings()
            self._log.sync()
            # The best policy goes first, since the rows that led to it are not repeated once a
            # checkpoint covers them. But it never stands without a checkpoint.
            writes = [(self._best.save, folder.BEST), (self._agent.save, LATEST)]
            for write, name in writes if (self._path / LATEST).exists() else reversed(writes):
                self._write_or_rescue(write, self._path / name)
        self._draw()
        gc.collect()  # a figure is a megabyte of cycles, which Python may leave for hours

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
            if path not in self._held:
                warn(f"{error} Training goes on, and each save tries again.")
            self._held.add(path)
        else:
            if path in self._held:
                self._held.remove(path)
                files.rescue_path(path).unlink(missing_ok=True)

    def _keep_settings(self) -> None:
        """They make the folder a run's, and someone may have removed them, or moved the folder."""
        if not (self._path / folder.CONFIG).exists():
            tables.write(self._path / folder.CONFIG, self._run)

    def _film(self) -> None:
        agent = self._agent
        notify("filming the final policy")
        with scoring.apart(agent), contextlib.ExitStack() as stack:
            if self._scorer:
                env = self._scorer.env
            else:
                env = stack.enter_context(scoring.twin_of(agent.env, 1))
                scoring.follow_attributes(env, agent.env)
            record_video(agent, env, self._path / FINAL_VIDEO, max_steps=_FILMED_STEPS)

    def _draw(self) -> None:
        try:
            plots.overview(self._path, self._path / folder.CURVE)
        except Exception as error:
            if not self._curve_failed:
                self._curve_failed = True
                warn(
                    f"{self._path / folder.CURVE} could not be drawn ({brief(error)}). Training "
                    "goes on, and each save tries again."
                )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"{self._path} could not be written ({error.strerror}). Its last checkpoint is "
                f"intact. Free some disk space, then run: surefoot resume {self._path}"
            ) from error


class _BestPolicy:
    """The policy at the row with the highest score. Until a row has one, the latest policy."""

    def __init__(self, agent: AnyAgent, path: Path, scorer: Scorer | None) -> None:
        self._agent = agent
        self._metric = scoring.SCORE if scorer else "episode_return"
        self._by = scorer.label if scorer else self._metric
        self._unsaved: Checkpoint | None = None
        stored = checkpoint.read(path).get("best") if path.exists() else None
        self._best: Best = stored or {"score": -math.inf, "by": self._by}
        self._frozen = not scorer and self._best["by"] != self._by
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
        content = state_of(self._agent).policy_checkpoint(self._agent)
        return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)
