"""An Optuna study whose trials are run folders, which outlives a kill and may be shared."""

import contextlib
import json
import math
import time
import uuid
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from surefoot.core import files, seeding
from surefoot.core.errors import CheckpointError, ConfigError, brief, suggest
from surefoot.core.tree import Tree
from surefoot.runs import build
from surefoot.runs.config import RunConfig
from surefoot.runs.evaluation import SCORE
from surefoot.runs.results import Run
from surefoot.studies.pool import Job
from surefoot.studies.space import Space

ENDED = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_JOURNAL = "study.log"
_SEARCHERS = ".searchers"
"""Each process that searches holds a lock in this folder, by which others know that it lives."""
_TRIALS_BEFORE_PRUNING = 5


@dataclass(frozen=True)
class Objective:
    """What a search optimises. Its `repr` goes into the default name of the study's folder."""

    metric: str
    minimize: bool

    def column(self, names: Container[str]) -> str:
        """A task's entry may be named without its `info/`, and an evaluation's is preferred."""
        spellings = (self.metric, f"eval_info/{self.metric}", f"info/{self.metric}")
        return next((name for name in spellings if name in names), self.metric)

    def score(self, run: Run) -> float:
        """The run's last value, or NaN if it has diverged."""
        return math.nan if _has_diverged(run) else run.last(self.column(run.columns))

    def loss(self, score: float) -> float:
        """A key that sorts the best score first."""
        return score if self.minimize else -score


class Search:
    """Makes jobs of a study's trials. One that is cut short is queued again, with its folder."""

    def __init__(
        self,
        base: Mapping[str, Tree],
        space: Space,
        objective: Objective,
        out: Path,
        *,
        storage: str | None,
        prune: bool,
        seed: int | None,
    ) -> None:
        self.base, self.space, self.objective, self.out = base, space, objective, out
        self._id, run = uuid.uuid4().hex, build.resolve(base)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (out / _SEARCHERS).mkdir(parents=True, exist_ok=True)
        self.study = self._open_study(storage)
        self.seed = self._record_definition(run, seed)
        # A sampler that started again from the same seed would draw the same trials again.
        alone = not (self.study.trials or storage)
        self.study.sampler = optuna.samplers.TPESampler(seed=self.seed % 2**32 if alone else None)
        first_quarter = run["steps"] // run["eval_every"] // 4
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, first_quarter)
        self.study.pruner = median if prune else optuna.pruners.NopPruner()

    def __enter__(self) -> Self:
        (self.out / _SEARCHERS / self._id).touch()  # apart from the lock, whose file may not last
        self._lock = files.lock(self.out / _SEARCHERS / f"{self._id}.lock")
        self._queue_abandoned()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock:
            self._lock.release()

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Those in these states, less the first attempts at trials that were cut short."""
        trials = self.study.get_trials(deepcopy=False)
        continued = {trial.user_attrs.get("continues") for trial in trials}
        return [x for x in trials if x.state in states and x.number not in continued]

    def jobs(self, trials: int | None, seconds: float) -> Iterator[Job]:
        """New trials, until the study has so many or the time is up."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._queue_abandoned()
            if trials and len(self.trials(*ENDED, TrialState.RUNNING)) >= trials:
                return
            trial = self.study.ask(self.space.distributions)
            trial.set_user_attr("searcher", self._id)
            trial.set_user_attr("name", name_of(trial))
            yield _TrialJob(self, trial)

    def settings_of(self, trial: optuna.Trial | FrozenTrial, seed: int) -> dict[str, Tree]:
        return build.resolve(self.base, self.space.settings_of(trial.params), {"seed": seed})

    def searcher_of(self, trial: FrozenTrial) -> Literal["alive", "dead", "elsewhere"]:
        """What has become of the process that took a trial. One in another folder is not known."""
        searcher = self.out / _SEARCHERS / trial.user_attrs.get("searcher", "unknown")
        if not searcher.exists():
            return "elsewhere"
        if searcher.name == self._id or not (lock := files.lock(searcher.with_suffix(".lock"))):
            return "alive"
        lock.release()
        return "dead"

    def _open_study(self, storage: str | None) -> optuna.Study:
        journal = str(self.out / _JOURNAL)
        try:
            return optuna.create_study(
                storage=storage
                or JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal))),
                study_name=self.out.resolve().name if storage else "surefoot",
                direction="minimize" if self.objective.minimize else "maximize",
                load_if_exists=True,
            )
        except Exception as error:  # each database's driver has errors of its own
            where = "The --storage given" if storage else journal
            raise CheckpointError(
                f"{where} cannot be opened as a study ({brief(error)})."
            ) from error

    def _record_definition(self, run: dict[str, Tree], seed: int | None) -> int:
        """Record what is searched, or refuse to add to another search. Returns the study's seed."""
        free = {*RunConfig.names("seed", "incidental"), "wandb", *self.space.table} - {"steps"}
        settings = run | vars(build.build_config(run))
        wanted = {key: value for key, value in settings.items() if key not in free}
        wanted |= {"space": self.space.table, **vars(self.objective)}
        wanted |= {} if seed is None else {"seed": seed}
        wanted = json.loads(json.dumps(wanted, default=str))  # as the study will give it back
        stored = self.study.user_attrs.get("search", {"seed": seeding.resolve(seed)})
        if not self.trials(TrialState.COMPLETE, TrialState.PRUNED):
            stored.pop("metric", None)  # which may have been misspelt
        for key in wanted:
            if key in stored and stored[key] != wanted[key]:
                raise CheckpointError(
                    f"{self.out} holds a different search: its {key} is {stored[key]!r}, not "
                    f"{wanted[key]!r}. Choose another folder."
                )
        self.study.set_user_attr("search", stored | wanted)
        return stored["seed"]

    def _queue_abandoned(self) -> None:
        for trial in self.trials(TrialState.RUNNING):
            if self.searcher_of(trial) == "dead":
                # If two processes find it at once, Optuna refuses the second.
                with contextlib.suppress(ValueError, optuna.exceptions.UpdateFinishedTrialError):
                    self.study.tell(trial.number, state=TrialState.FAIL)
                    attributes = {"name": name_of(trial), "continues": trial.number}
                    self.study.enqueue_trial(trial.params, attributes)


class _TrialJob(Job):
    def __init__(self, search: Search, trial: optuna.Trial) -> None:
        self._search, self._trial, self._objective = search, trial, search.objective
        self._pruned = self._diverged = False
        name = name_of(trial)
        settings = search.settings_of(trial, seeding.derive(search.seed, name))
        super().__init__(name, settings, search.out / name)

    def may_go_on(self, row: Mapping[str, float]) -> bool:
        if row.get("skipped_updates") and _has_diverged(Run(self.out)):
            self._diverged = True
            return False
        value = row.get(self._objective.column(row), math.nan)
        if not math.isnan(value) and row["steps"] < self.settings["steps"]:
            # Trials are matched by the evaluation's number, since they reach it at different steps.
            self._trial.report(value, int(row["steps"]) // self.settings["eval_every"])
            self._pruned = self._trial.should_prune()
        return not self._pruned

    def end(self) -> str:
        return f"{self._tell_study()} ({describe(self._trial.params)})"

    def _tell_study(self) -> str:
        if self.error:
            return self._fail(self.error)
        run, study, metric = Run(self.out), self._search.study, self._objective.metric
        is_logged = self._objective.column(run.columns) in run.columns
        if not is_logged and not self._search.trials(TrialState.COMPLETE):
            raise ConfigError(f"A trial has no metric {metric!r}. {suggest(metric, run.columns)}")
        if self._diverged or _has_diverged(run):
            return self._fail(f"it has diverged by step {run.steps:,}.")
        if not math.isfinite(score := self._objective.score(run)):
            return self._fail(f"it has no finite {metric}.")
        if self._pruned:
            study.tell(self._trial, state=TrialState.PRUNED)
            return f"pruned at {run.steps:,} steps"
        study.tell(self._trial, score)
        return f"{metric} {score:,.5g}"

    def _fail(self, error: str) -> str:
        self.error = error
        self._trial.set_user_attr("error", error)
        self._search.study.tell(self._trial, state=TrialState.FAIL)
        return f"failed: {error}"


def name_of(trial: optuna.Trial | FrozenTrial) -> str:
    """The name of its folder, which a trial that continues another takes over."""
    return trial.user_attrs.get("name", f"trial-{trial.number}")


def describe(params: Mapping[str, Tree]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in params.items()
    )


def _has_diverged(run: Run) -> bool:
    """Whether its last evaluation is not finite, or it has stopped learning.

    It has stopped if its last two rows both skipped updates, and a loss was finite in neither.
    Such a run may still score, with the weights that it is stuck at.
    """
    losses = [values[-2:] for name, values in run.columns.items() if name.endswith("loss")]
    skips = np.diff(run.columns.get("skipped_updates", [0]), prepend=0)[-2:]
    stuck = (skips > 0).sum() == 2 and any(not np.isfinite(loss).any() for loss in losses)
    return bool(stuck or not math.isfinite(run.columns.get(SCORE, [0])[-1]))
