"""An Optuna study whose trials are run folders. It outlives a kill, and may be shared.

A trial's settings and its pruning follow from the study's seed, from the trial's own rows and from
the trials that it learns from. So a trial that is cut short needs only to be taken up again.
"""

from __future__ import annotations

import itertools
import json
import math
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import optuna
from filelock import BaseFileLock
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from surefoot.core import files, seeding
from surefoot.core.errors import CheckpointError, ConfigError, brief, notify, suggest
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.runs import build
from surefoot.runs.config import RunConfig, Settings, merge
from surefoot.runs.results import Run
from surefoot.runs.scoring import SCORE
from surefoot.studies.journal import Journal
from surefoot.studies.objective import Objective, Reading
from surefoot.studies.pool import Job
from surefoot.studies.space import Space

ENDED = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_JOURNAL = "study.log"
_SEARCHERS = ".searchers"
"""Holds a file for each process that has searched here, and a lock for each trial in hand."""
_SET_ASIDE = ".set-aside"
_TRIALS_BEFORE_PRUNING = 5


class Search:
    """Makes jobs of a study's trials.

    With a `seed`, the order in which `jobs` trials happen to end must not matter. So none learns
    from the `jobs - 1` before it, and each waits for those that it does learn from.
    """

    def __init__(
        self,
        space: Space,
        objective: Objective,
        out: Path,
        *,
        storage: str | None,
        prune: bool,
        seed: int | None,
        jobs: int,
    ) -> None:
        self.space, self.objective, self.out = space, objective, out
        self._id, self._is_shared = uuid.uuid4().hex, storage is not None
        self._lag = None if seed is None else jobs
        self._in_hand: dict[int, BaseFileLock] = {}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (out / _SEARCHERS).mkdir(parents=True, exist_ok=True)
        self._open_study(storage)
        self.seed, self._kept = self._record_definition(seed)
        self._record_world()
        first_quarter = space.base["steps"] // space.base["eval_every"] // 4
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, first_quarter)
        self._pruner = median if prune else optuna.pruners.NopPruner()

    def __enter__(self) -> Self:
        (self.out / _SEARCHERS / self._id).touch()
        return self

    def __exit__(self, *exception: object) -> None:
        for lock in self._in_hand.values():
            lock.release()

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Those in these states, less any that another `continues`, as in 2774f38's studies."""
        trials = self._study.get_trials(deepcopy=False)
        continued = {trial.user_attrs.get("continues") for trial in trials}
        return [x for x in trials if x.state in states and x.number not in continued]

    def jobs(self, trials: int | None, seconds: float) -> Iterator[Job | None]:
        """Trials that were cut short and then new ones, until the study has so many or the time is
        up. It gives None while the next must wait for an earlier one."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._lag and len(self._taken_since(min(self._in_hand, default=None))) >= self._lag:
                yield None
            elif trial := self._take_up():
                yield _TrialJob(self, self._with_params(trial))
            elif trials and len(self.trials(*ENDED, TrialState.RUNNING)) >= trials:
                return
            elif self.trials(TrialState.WAITING):  # someone has queued it through Optuna
                self._study.ask().set_user_attr("searcher", self._id)
            else:
                mine = {"searcher": self._id}
                self._study.add_trial(create_trial(state=TrialState.RUNNING, user_attrs=mine))

    def settings_of(self, trial: FrozenTrial, seed: int | None) -> Settings:
        drawn = self.space.settings_of(trial.params)
        return merge(self._kept, self.space.base, drawn, {"seed": seed})

    def lock(self, name: str) -> BaseFileLock | None:
        """The sole right to a part of the work, unless a living process has it."""
        return files.lock(self.out / _SEARCHERS / f"{name}.lock")

    def is_elsewhere(self, trial: FrozenTrial) -> bool:
        """Whether its folder is on another machine, of which nothing more is known."""
        searcher = self.out / _SEARCHERS / trial.user_attrs.get("searcher", "unknown")
        return self._is_shared and not searcher.exists()

    def is_in_hand(self, trial: FrozenTrial) -> bool:
        if lock := self.lock(name_of(trial)):
            lock.release()
        return lock is None

    def prunes(self, trial: FrozenTrial, scores: dict[int, float]) -> bool:
        """Whether a trial with these scores, by the number of the evaluation, is to stop."""
        so_far = create_trial(state=TrialState.RUNNING, intermediate_values=scores)
        return self._pruner.prune(self._as_seen_by(trial), so_far)

    def report(self, trial: FrozenTrial, scores: dict[int, float]) -> None:
        trial_id = self._id_of(trial)
        for step in scores.keys() - self._storage.get_trial(trial_id).intermediate_values.keys():
            self._storage.set_trial_intermediate_value(trial_id, step, scores[step])

    def tell(self, trial: FrozenTrial, result: float | str | None) -> None:
        """End a trial with its score, with its error, or with None if it was pruned."""
        if isinstance(result, str):
            self._storage.set_trial_user_attr(self._id_of(trial), "error", result)
            self._study.tell(trial.number, state=TrialState.FAIL)
        else:
            self._study.tell(trial.number, result, TrialState.PRUNED if result is None else None)
        self._in_hand.pop(trial.number).release()

    def _take_up(self) -> FrozenTrial | None:
        """The first trial that has not ended, and that no living process has in hand."""
        for trial in self.trials(TrialState.RUNNING):
            if not self.is_elsewhere(trial) and (lock := self.lock(name_of(trial))):
                if not (trial := self._storage.get_trial(self._id_of(trial))).state.is_finished():
                    self._in_hand[trial.number] = lock
                    return trial
                lock.release()
        return None

    def _taken_since(self, first: int | None) -> list[int]:
        """The trials from number `first` on, up to the one that would be taken next."""
        if first is None:
            return []
        ended = {trial.number for trial in self.trials(*ENDED)}
        taken = {*ended, *self._in_hand}
        return list(itertools.takewhile(taken.__contains__, itertools.count(first)))

    def _with_params(self, trial: FrozenTrial) -> FrozenTrial:
        """Draw the settings that it lacks."""
        trial_id, distributions = self._id_of(trial), self.space.distributions
        params = self._as_seen_by(trial).ask(distributions).params
        params |= trial.system_attrs.get("fixed_params", {})
        for name, distribution in distributions.items():
            if name not in trial.params:
                value = distribution.to_internal_repr(params[name])
                self._storage.set_trial_param(trial_id, name, value, distribution)
        self._storage.set_trial_user_attr(trial_id, "name", name_of(trial))
        return self._storage.get_trial(trial_id)

    def _as_seen_by(self, trial: FrozenTrial) -> optuna.Study:
        """A study in memory, which has the results that this trial learns from and no others."""
        seed = seeding.derive(self.seed, "settings", trial.number) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(direction=self._study.direction, sampler=sampler)
        for other in self.trials(*ENDED, TrialState.RUNNING):
            is_later = self._lag and other.number > trial.number
            is_drawn = other.params.keys() == self.space.distributions.keys()
            if other.number == trial.number or is_later or not is_drawn:
                continue
            drawn: Settings = {"params": other.params, "distributions": other.distributions}
            if self._lag and other.number > trial.number - self._lag:
                other = create_trial(state=TrialState.RUNNING, **drawn)
            elif other.state == TrialState.FAIL:  # the worst of all, which the sampler then avoids
                other = create_trial(state=TrialState.PRUNED, **drawn)
            study.add_trial(other)
        return study

    def _id_of(self, trial: FrozenTrial) -> int:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)

    def _open_study(self, storage: str | None) -> None:
        try:
            self._storage = optuna.storages.get_storage(
                storage or JournalStorage(Journal(self.out / _JOURNAL))
            )
            self._study = optuna.create_study(
                storage=self._storage,
                study_name=self.out.resolve().name if storage else "surefoot",
                direction="minimize" if self.objective.minimize else "maximize",
                load_if_exists=True,
            )
        except Exception as error:  # each database's driver has errors of its own
            where = "The --storage given" if storage else self.out / _JOURNAL
            raise CheckpointError(
                f"{where} cannot be opened as a study ({brief(error)})."
            ) from error

    def _record_definition(self, seed: int | None) -> tuple[int, Settings]:
        """Record what is searched, or refuse to add to another search.

        Returns the study's seed, and the settings that it keeps though their recipe has changed.
        """
        run = build.resolve(self.space.base)
        free = {*RunConfig.names("seed", "incidental"), "wandb", *self.space.table} - {"steps"}
        free -= set(self.space.world_entries)  # their values here say where trials are scored
        settings = vars(RunConfig.of(run)) | vars(build.build_config(run))
        wanted = {key: value for key, value in settings.items() if key not in free}
        wanted |= {"space": self.space.table, **vars(self.objective)}
        wanted |= {} if seed is None else {"seed": seed}
        wanted = json.loads(json.dumps(wanted, default=str))  # as the study will give it back
        stored = self._study.user_attrs.get("search", {"seed": seeding.resolve(seed)})
        if not self.trials(TrialState.COMPLETE, TrialState.PRUNED):
            stored.pop("metric", None)  # which may have been misspelt
        given = {*stored.get("given", ()), *self.space.base}
        of_recipes = {"num_envs", *vars(build.build_config(run))} - given
        kept = {key: stored[key] for key in wanted if stored.get(key, wanted[key]) != wanted[key]}
        for key in kept:
            if key not in of_recipes:
                raise self._different(f"its {key} is {stored[key]!r}, not {wanted[key]!r}")
        self._study.set_user_attr("search", wanted | stored | {"given": sorted(given)})
        return stored["seed"], kept

    def _record_world(self) -> None:
        """Record where trials are scored, or refuse to add scores from another world."""
        stored, varied = self._study.user_attrs.get("world"), self.space.world_entries
        if stored and (found := description.differences(stored, self.space.arena.world)):
            raise self._different(f"its world differs from today's in {', '.join(found)}")
        if not stored:
            if varied and self.objective.metric == SCORE and self.trials(TrialState.COMPLETE):
                raise self._different(f"its trials' returns each came from their own {varied[0]}")
            self._study.set_user_attr("world", self.space.arena.world)

    def _different(self, why: str) -> CheckpointError:
        return CheckpointError(
            f"{self.out} holds a different search: {why}. Choose another folder."
        )


class ScoredJob(Job):
    """A run of a search. What befalls its machine or its files is no verdict on its settings."""

    def __init__(self, search: Search, name: str, settings: Mapping[str, Tree], out: Path) -> None:
        super().__init__(name, settings, search.space.base["steps"], out)
        self.arena = search.space.arena
        self._search, self._mishaps = search, set[str]()

    def readings(self) -> list[Reading]:
        return list(self._search.objective.readings(Run(self.out)))

    def score(self) -> float:
        """That of its last policy, or NaN if it has failed or diverged."""
        last = None if self.error else self.readings()[-1]
        return last.score if last and not last.is_stuck else math.nan

    def is_over(self) -> bool:
        return any(reading.steps >= self.steps for reading in self.readings())

    def goes_again(self) -> bool:
        if self.outcome == "done" and not self.is_over():
            self.outcome, self.error = "unusable", "its last evaluation is missing."
        if self.outcome == "halted":
            raise CheckpointError(
                f"The search has stopped, and the same command goes on with it. {self.error}"
            )
        if self.outcome not in ("died", "unusable") or self.outcome in self._mishaps:
            return False
        self._mishaps.add(self.outcome)
        if self.outcome == "unusable":
            names = (self._search.out / _SET_ASIDE / str(n) for n in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            aside.parent.mkdir(exist_ok=True)
            self.out.rename(aside)
            notify(f"{self.name} starts again, and its files are kept in {aside}: {self.error}")
        return True


class _TrialJob(ScoredJob):
    def __init__(self, search: Search, trial: FrozenTrial) -> None:
        self._trial, name = trial, name_of(trial)
        settings = search.settings_of(trial, seeding.derive(search.seed, name))
        super().__init__(search, name, settings, search.out / name)
        self._stop: Reading | None = None
        self._judged = 0

    def may_go_on(self) -> bool:
        """It stops at the first evaluation that calls for that, even one from before a kill."""
        readings = self.readings()
        while self._stop is None and self._judged < len(readings):
            self._judged += 1
            latest, scores = readings[self._judged - 1], self._by_number(readings[: self._judged])
            self._search.report(self._trial, scores)
            is_early = latest.steps < self.steps
            if latest.is_stuck or (is_early and self._search.prunes(self._trial, scores)):
                self._stop = latest
        return self._stop is None

    def is_over(self) -> bool:
        return not self.may_go_on() or super().is_over()

    def end(self) -> str:
        score, metric = self.score(), self._search.objective.metric
        if not self.error:
            self._check_metric()
            last = self._stop or self.readings()[-1]
            if last.is_stuck or (math.isnan(last.score) and last.steps >= self.steps):
                self.error = f"it has diverged, or has no {metric}, at step {last.steps:,}."
        self._search.tell(self._trial, self.error or (None if self._stop else score))
        said = f"pruned at {self._stop.steps:,} steps" if self._stop else f"{metric} {score:,.5g}"
        return f"{f'failed: {self.error}' if self.error else said} ({describe(self._trial.params)})"

    def _by_number(self, readings: list[Reading]) -> dict[int, float]:
        """Trials are matched by the evaluation's number, since they reach it at different steps."""
        every = self.settings["eval_every"]
        return {x.steps // every: x.score for x in readings if x.steps < self.steps}

    def _check_metric(self) -> None:
        objective, known = self._search.objective, Run(self.out).columns
        is_logged = objective.column(known) in known
        if not is_logged and not self._search.trials(TrialState.COMPLETE):
            metric = objective.metric
            raise ConfigError(f"A trial has no metric {metric!r}. {suggest(metric, known)}")


def name_of(trial: FrozenTrial) -> str:
    """The name of its folder."""
    return trial.user_attrs.get("name", f"trial-{trial.number}")


def describe(params: Mapping[str, Tree]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in params.items()
    )
