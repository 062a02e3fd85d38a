"""An Optuna study whose trials are run folders, which outlives a kill and may be shared."""

from __future__ import annotations

import contextlib
import json
import math
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from surefoot.core import files, seeding
from surefoot.core.errors import CheckpointError, ConfigError, brief, suggest
from surefoot.core.tree import Tree
from surefoot.runs import experiment, folder
from surefoot.studies.pool import Job
from surefoot.studies.scores import Run
from surefoot.studies.space import Space
from surefoot.studies.worker import Order

JOURNAL = "study.log"
_SEARCHERS = ".searchers"
"""Each process that searches holds a lock in this folder, by which others know that it lives."""
_FIRST_TRIALS = 5
"""So many finish before any is pruned."""


@dataclass(frozen=True)
class Objective:
    metric: str
    minimize: bool

    def column(self, names: Mapping[str, object]) -> str:
        """A task's entry may be named without its `info/`, and an evaluation's is preferred."""
        spellings = (self.metric, f"eval_info/{self.metric}", f"info/{self.metric}")
        return next((name for name in spellings if name in names), self.metric)

    def of(self, run: Run) -> float:
        """The run's last value, or NaN if it has diverged."""
        return math.nan if run.has_diverged() else run.last(self.column(run.columns))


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
        save_every: float,
    ) -> None:
        self.base, self.space, self.objective, self.out = base, space, objective, out
        self.save_every, self._id = save_every, uuid.uuid4().hex
        run = experiment.resolve(base)
        self.steps, self.eval_every = run["steps"], run["eval_every"]
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (out / _SEARCHERS).mkdir(parents=True, exist_ok=True)
        self.study = self._open(storage)
        self.seed = self._agree(run, seed)
        # A sampler that started again from the same seed would draw the same trials again.
        alone = not (self.study.trials or storage)
        self.study.sampler = optuna.samplers.TPESampler(seed=self.seed % 2**32 if alone else None)
        warm_up = self.steps // self.eval_every // 4
        median = optuna.pruners.MedianPruner(_FIRST_TRIALS, warm_up)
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
        found = self.study.get_trials(deepcopy=False, states=states)
        again = {trial.user_attrs.get("continues") for trial in self.study.get_trials(False)}
        return [trial for trial in found if trial.number not in again]

    def ended(self) -> list[FrozenTrial]:
        return self.trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)

    def ranking(self) -> list[FrozenTrial]:
        """The complete trials, the best first."""
        sign = 1 if self.objective.minimize else -1
        return sorted(self.trials(TrialState.COMPLETE), key=lambda trial: sign * trial.values[0])

    def unfinished(self) -> tuple[int, int]:
        """How many trials live processes have in this folder, and how many are in other folders."""
        states = [self._alive(trial) for trial in self.trials(TrialState.RUNNING)]
        return states.count(True), states.count(None)

    def jobs(self, trials: int | None, seconds: float | None) -> Iterator[Job]:
        """New trials, until the study has so many or the time is up."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while time.monotonic() < deadline:
            self._queue_abandoned()
            if trials and len(self.ended()) + len(self.trials(TrialState.RUNNING)) >= trials:
                return
            trial = self.study.ask(self.space.distributions)
            trial.set_user_attr("searcher", self._id)
            if "name" not in trial.user_attrs:
                trial.set_user_attr("name", f"trial-{trial.number}")
            yield _TrialJob(self, trial)

    def _open(self, storage: str | None) -> optuna.Study:
        journal = str(self.out / JOURNAL)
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

    def _agree(self, run: Mapping[str, Tree], seed: int | None) -> int:
        """Record what is searched, or refuse to add to another search. Returns the seed."""
        config = vars(experiment.build_config(run))
        free = {*folder.INCIDENTAL, "wandb", *self.space.table} - {"steps"}
        wanted = {key: value for key, value in (dict(run) | config).items() if key not in free}
        wanted |= {"space": self.space.table, "minimize": self.objective.minimize}
        wanted |= {"metric": self.objective.metric} | ({} if seed is None else {"seed": seed})
        wanted = json.loads(json.dumps(wanted, default=str))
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
        return (stored | wanted)["seed"]

    def _alive(self, trial: FrozenTrial) -> bool | None:
        """Whether the process that runs a trial lives, or None if it works in another folder."""
        searcher = self.out / _SEARCHERS / trial.user_attrs.get("searcher", "unknown")
        if not searcher.exists():
            return None
        if searcher.name == self._id or not (taken := files.lock(searcher.with_suffix(".lock"))):
            return True
        taken.release()
        return False

    def _queue_abandoned(self) -> None:
        for trial in self.trials(TrialState.RUNNING):
            if self._alive(trial) is False:
                # Of two processes that find it, the second is refused here.
                with contextlib.suppress(ValueError, optuna.exceptions.UpdateFinishedTrialError):
                    self.study.tell(trial.number, state=TrialState.FAIL)
                    name = trial.user_attrs.get("name", f"trial-{trial.number}")
                    self.study.enqueue_trial(
                        trial.params, {"name": name, "continues": trial.number}
                    )


class _TrialJob(Job):
    def __init__(self, search: Search, trial: optuna.Trial) -> None:
        self._search, self._trial, self._pruned, self._diverged = search, trial, False, False
        name = trial.user_attrs["name"]
        seed = {"seed": seeding.derive(search.seed, name)}
        run = experiment.resolve(search.base, search.space.layer(trial.params), seed)
        super().__init__(name, Order(run, search.out / name, search.save_every))

    def may_go_on(self, row: Mapping[str, float]) -> bool:
        search = self._search
        if row.get("skipped_updates") and Run(self.order.out).has_diverged():
            self._diverged = True
            return False
        value = row.get(search.objective.column(row), math.nan)
        if not math.isnan(value) and row["steps"] < search.steps:
            # By the evaluation's number, since trials reach it at different steps.
            self._trial.report(value, int(row["steps"]) // search.eval_every)
            self._pruned = self._trial.should_prune()
        return not self._pruned

    def end(self) -> str:
        search, study, metric = self._search, self._search.study, self._search.objective.metric
        drawn = describe(self._trial.params)
        if not self.error:
            run = Run(self.order.out)
            known = search.objective.column(run.columns) in run.columns
            if not (known or search.trials(TrialState.COMPLETE)):
                raise ConfigError(
                    f"A trial has no metric {metric!r}. {suggest(metric, run.columns)}"
                )
            value = search.objective.of(run)
            if self._diverged or run.has_diverged():
                self.error = f"it has diverged by step {run.steps:,}."
            elif not math.isfinite(value):
                self.error = f"it has no finite {metric}."
        if self.error:
            self._trial.set_user_attr("error", self.error)
            study.tell(self._trial, state=TrialState.FAIL)
            self.error += f" ({drawn})"
            return ""
        if self._pruned:
            study.tell(self._trial, state=TrialState.PRUNED)
            return f"pruned at {run.steps:,} steps ({drawn})"
        study.tell(self._trial, value)
        return f"{metric} {value:,.5g} ({drawn})"


def describe(params: Mapping[str, Tree]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in params.items()
    )
