"""`tune`: search a space, score the best few on fresh seeds, and write the winner's settings.

The search is an Optuna study whose trials are run folders. It outlives a kill, and may be shared.
"""

from __future__ import annotations

import contextlib
import json
import math
import string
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

from surefoot.core import files, seeding, settings, trust
from surefoot.core.errors import (
    CheckpointError,
    ConfigError,
    SurefootError,
    brief,
    notify,
    suggest,
    warn,
)
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import build
from surefoot.runs import config as run_config
from surefoot.runs.config import RunConfig
from surefoot.runs.evaluation import SCORE
from surefoot.runs.metrics import Run
from surefoot.studies.comparison import iqm, table
from surefoot.studies.seeds import Job, Pool, study_folder
from surefoot.studies.space import Space

_ENDED = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_JOURNAL = "study.log"
_SEARCHERS = ".searchers"
"""Each process that searches holds a lock in this folder, by which others know that it lives."""
_TRIALS_BEFORE_PRUNING = 5
_BEST = "best.toml"
_EVALUATIONS = 10
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True)
class _Finalist:
    """One of the best trials, and how its settings did on fresh seeds."""

    trial: FrozenTrial
    scores: list[float]
    failures: int

    def row(self) -> list[str]:
        fresh = f"{iqm(self.scores):,.5g}" if self.scores else "-"
        fresh += f" ({self.failures} failed)" if self.failures else ""
        return [
            _name_of(self.trial),
            _describe(self.trial.params),
            f"{self.trial.value:,.5g}",
            fresh,
        ]


def tune(
    config: Mapping[str, Tree],
    space: PathLike,
    out: PathLike | None = None,
    *,
    flags: Mapping[str, Tree] | None = None,
    trials: int | None = None,
    budget: str | None = None,
    metric: str = SCORE,
    minimize: bool = False,
    prune: bool = True,
    finalists: int = 3,
    fresh_seeds: int = 3,
    storage: str | None = None,
    jobs: int = 1,
    save_every: float = 60.0,
    progress: bool = True,
) -> str:
    """Search the TOML file `space` over the settings in `config`, and return a report.

    The options are those of `surefoot tune`. `flags` is the part of `config` that was given by
    name and not from a file, which the space may not search as well.
    """
    if trials is None and budget is None:
        raise ConfigError("Say when to stop, with --trials N or --budget 2h, or both.")
    trials = None if trials is None else settings.whole_number("trials", trials, 1)
    seconds = math.inf if budget is None else _read_duration(budget)
    finalists = settings.whole_number("finalists", finalists, 1)
    fresh_seeds = settings.whole_number("fresh_seeds", fresh_seeds, 0)
    pool, objective = Pool(jobs, save_every, progress), Objective(metric, minimize)

    config = trust.given(config)
    run = build.resolve(config)
    build.build_config(run)  # so that a mistake outside the space is not blamed on an entry
    every = run.get("eval_every") or max(1, run["steps"] // _EVALUATIONS)
    base = {**config, "eval_every": every, "seed": None}
    searched = Space(run_config.read(as_path(space)), str(space), base)
    _check_space(searched, flags or {}, metric)
    path = study_folder(out, run, "tune", searched.table, objective)

    search = Search(base, searched, objective, path, storage=storage, prune=prune, seed=run["seed"])
    with search, pool:
        pool.say(f"Searching in {path}")
        pool.run(search.jobs(trials, seconds), "Trials", trials, len(search.trials(*_ENDED)))
        searchers = [search.searcher_of(trial) for trial in search.trials(TrialState.RUNNING)]
        if here := searchers.count("alive"):
            return f"Other processes have {here} trials in hand. The last to finish writes {_BEST}."
        if elsewhere := searchers.count("elsewhere"):
            notify(f"{elsewhere} trials have not finished on other machines, and are left out.")
        tally = ", ".join(f"{len(search.trials(state))} {word}" for state, word in _ENDED.items())
        best = sorted(search.trials(TrialState.COMPLETE), key=lambda x: objective.loss(x.values[0]))
        if not best:
            raise SurefootError(f"No trial has finished ({tally}), so there is no best.")
        ranking = _rank_on_fresh_seeds(search, best[:finalists], fresh_seeds, pool)

    if ranking[0].failures:
        warn("Every finalist failed on a fresh seed, so these settings are not stable.")
    _write_best(path, config, searched.settings_of(ranking[0].trial.params))
    heads = ["Finalist", "Settings", metric, f"IQM on {fresh_seeds} fresh seeds"]
    return (
        f"Trials: {tally}\n{table([heads, *(finalist.row() for finalist in ranking)], 2)}\n"
        f"To train with the first: surefoot train --config {path / _BEST}"
    )


def _read_duration(text: str) -> float:
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).lower()
    if unit not in _SECONDS:
        raise ConfigError(f"budget must be a time such as 90s, 30m or 2h, not {text!r}.")
    return settings.read_setting("budget", number, float, above=0) * _SECONDS[unit]


def _check_space(space: Space, flags: Mapping[str, Tree], metric: str) -> None:
    if twice := space.entries_set_by(flags):
        raise ConfigError(
            f"{space.source}: the entry {twice[0]} is also given as a flag. Drop one."
        )
    space.check()
    changing = [name for name in space.env_entries if name != "num_envs"]
    if changing and metric in (SCORE, "episode_return"):
        notify(
            f"each trial is scored under its own {', '.join(changing)}. If that changes the "
            "rewards or the difficulty, choose a --metric that it does not change."
        )


def _rank_on_fresh_seeds(
    search: Search, trials: list[FrozenTrial], count: int, pool: Pool
) -> list[_Finalist]:
    """A trial is the best partly by luck, so each trains again on the same few new seeds.

    The winner is the one that fails on the fewest of them, and then the one with the best IQM.
    """
    seeds = [seeding.derive(search.seed, "fresh seeds", index) for index in range(count)]

    def job(trial: FrozenTrial, seed: int) -> Job:
        out = search.out / "finalists" / _name_of(trial) / f"seed-{seed}"
        return Job(f"{_name_of(trial)}, seed {seed}", search.settings_of(trial, seed), out)

    jobs = [[job(trial, seed) for seed in seeds] for trial in trials]
    pool.run([each for row in jobs for each in row], "Fresh seeds", count * len(trials))
    finalists = []
    for trial, row in zip(trials, jobs, strict=True):
        scores = [search.objective.score(Run(each.out)) for each in row if not each.error]
        finite = [score for score in scores if math.isfinite(score)]
        finalists.append(_Finalist(trial, finite, count - len(finite)))
    return sorted(
        finalists, key=lambda x: (x.failures, search.objective.loss(iqm(x.scores or [0])))
    )


def _write_best(path: Path, config: Mapping[str, Tree], found: Mapping[str, Tree]) -> None:
    """With the recipe's settings, but not those that follow from `steps`, which may change."""
    run = build.resolve(config, found)
    typed = vars(build.build_config(run))
    left_out = set(RunConfig.names("seed"))
    if "schedule_steps" not in {*config, *found}:
        left_out.add("schedule_steps")
    best = {"algorithm": run["algorithm"], "task": run["task"]}
    for key, value in run.items():
        if key not in left_out and (key in typed or value is not None):
            best[key] = typed.get(key, value)
    if ":" in run["algorithm"] + run["task"]:
        best["started_in"] = run_config.seen_from(path, Path(run.get("started_in", ".")))
    run_config.write(path / _BEST, best)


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
            if trials and len(self.trials(*_ENDED, TrialState.RUNNING)) >= trials:
                return
            trial = self.study.ask(self.space.distributions)
            trial.set_user_attr("searcher", self._id)
            trial.set_user_attr("name", _name_of(trial))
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
                    attributes = {"name": _name_of(trial), "continues": trial.number}
                    self.study.enqueue_trial(trial.params, attributes)


class _TrialJob(Job):
    def __init__(self, search: Search, trial: optuna.Trial) -> None:
        self._search, self._trial, self._objective = search, trial, search.objective
        self._pruned = self._diverged = False
        name = _name_of(trial)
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
        return f"{self._tell_study()} ({_describe(self._trial.params)})"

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


def _name_of(trial: optuna.Trial | FrozenTrial) -> str:
    """The name of its folder, which a trial that continues another takes over."""
    return trial.user_attrs.get("name", f"trial-{trial.number}")


def _describe(params: Mapping[str, Tree]) -> str:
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
