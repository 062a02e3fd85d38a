"""Search a space, score the best few on fresh seeds, and write the winner's settings.

The search is an Optuna study whose trials are run folders. It outlives a kill, and may be shared.
"""

from __future__ import annotations

import contextlib
import json
import math
import shutil
import string
import time
import uuid
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from filelock import BaseFileLock, FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from surefoot.agents.metrics import REWARD
from surefoot.core import files, seeding, settings, trust
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify, suggest
from surefoot.core.files import PathLike, as_path, quoted
from surefoot.core.references import has_place
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.runs import build, folder, given
from surefoot.runs import config as run_config
from surefoot.runs.config import RunConfig, Settings
from surefoot.runs.metrics import Run
from surefoot.runs.scoring import SCORE
from surefoot.studies.comparison import iqm, table
from surefoot.studies.seeds import Job, Pool, study_folder
from surefoot.studies.space import Space

_ENDED = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_JOURNAL = "study.log"
_SEARCHERS = ".searchers"
"""Holds a file for each process that has searched here, and a lock for each trial in hand."""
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


def search_for(
    config: Mapping[str, Tree],
    space: Mapping[str, Tree] | PathLike,
    out: PathLike | None,
    flags: Container[str],
    *,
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
) -> tuple[dict[str, Any], Path, str]:
    """Search the `space` over the settings in `config`. Returns the fields of a `Tuning`.

    `flags` names the settings that were given by name and not from a file, which the space may
    search only where they describe the world.
    """
    if trials is None and budget is None:
        raise ConfigError("Say when to stop, with --trials N or --budget 2h, or both.")
    trials = None if trials is None else settings.whole_number("trials", trials, 1)
    seconds = math.inf if budget is None else _read_duration(str(budget))
    finalists = settings.whole_number("finalists", finalists, 1)
    fresh_seeds = settings.whole_number("fresh_seeds", fresh_seeds, 0)
    pool, objective = Pool(jobs, save_every, progress), Objective(metric, minimize)

    config = given.as_words(config)
    run = build.resolve(config)
    build.build_config(run)  # so that a mistake outside the space is not blamed on an entry
    every = run.get("eval_every") or max(1, run["steps"] // _EVALUATIONS)
    base = {**config, "steps": run["steps"], "eval_every": every, "seed": None}
    if isinstance(space, Mapping):  # as a file would give it, with lists for tuples and arrays
        searched = Space(json.loads(json.dumps(space, default=_as_list)), "The space", base)
    else:
        searched = Space(run_config.read(as_path(space)), str(space), base)
    _check_space(searched, flags, metric)
    path = study_folder(out, run, "tune", searched.table, objective)

    lag = 0 if run["seed"] is None else pool.size
    search = Search(base, searched, objective, path, storage, prune, lag)
    with folder.explaining_a_full_disk(path, "repeat the command."):
        search.open(run["seed"])
        with contextlib.closing(search), pool:
            pool.say(f"Searching in {path}")
            pool.run(search.jobs(trials, seconds), "Trials", trials, len(search.trials(*_ENDED)))
            unfinished = [_name_of(trial) for trial in search.trials(TrialState.RUNNING)]
            if not all(map(search.take, [*unfinished, "finalists"])):
                note = f"Others are still searching here. The last to finish writes {_BEST}."
                return {}, path, note
            if unfinished:
                notify(f"{len(unfinished)} trials have not finished, and are left out.")
            tally = ", ".join(f"{len(search.trials(x))} {word}" for x, word in _ENDED.items())
            best = search.trials(TrialState.COMPLETE)
            best.sort(key=lambda x: objective.loss(x.values[0]))
            if not best:
                raise SurefootError(f"No trial has finished ({tally}), so there is no best.")
            ranking = _rank_on_fresh_seeds(search, best[:finalists], fresh_seeds, pool)

    if ranking[0].failures:
        notify("every finalist failed on a fresh seed, so these settings are not stable.")
    every_as_given = {"eval_every": run.get("eval_every")}
    can_train = _write_best(path, search.settings_of(ranking[0].trial, None) | every_as_given)
    heads = ["Finalist", "Settings", metric, f"IQM on {fresh_seeds} fresh seeds"]
    report = f"Trials: {tally}\n{table([heads, *(finalist.row() for finalist in ranking)], 2)}"
    if can_train:
        report += f"\nTo train with the first: surefoot train --config {quoted(path / _BEST)}"
    values = searched.settings_of(ranking[0].trial.params)
    return {k: x for k, x in values.items() if k != "env_kwargs" or x}, path, report


def _as_list(choices: Any) -> Any:
    if not (hasattr(choices, "tolist") or isinstance(choices, range)):
        raise ConfigError(f"A space holds numbers, text, lists and dicts, not {choices!r}.")
    return np.asarray(choices).tolist()


def _read_duration(text: str) -> float:
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).lower()
    if unit not in _SECONDS:
        raise ConfigError(f"budget must be a time such as 90s, 30m or 2h, not {text!r}.")
    return settings.read_setting("budget", number, float, above=0) * _SECONDS[unit]


def _check_space(space: Space, flags: Container[str], metric: str) -> None:
    if twice := [name for name in space.table if name in flags and name not in space.world_entries]:
        raise ConfigError(
            f"{space.source}: the entry {twice[0]} is also given as a flag. Drop one."
        )
    space.check()
    if space.world_entries and metric.startswith(("episode_", "info/", "success_rate", REWARD)):
        raise ConfigError(
            f"{metric} is measured in training, where each trial has its own "
            f"{space.world_entries[0]}. Choose a --metric that begins with eval_, such as {SCORE}."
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
        name = f"{_name_of(trial)}, seed {seed}"
        return Job(name, search.settings_of(trial, seed), out, search.space.world)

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


def _write_best(path: Path, winner: Settings) -> bool:
    """With the recipe's settings, and no seed. Returns whether the file alone can make a run."""
    run = build.resolve(winner)
    typed = vars(build.build_config(run))
    best = {"algorithm": run["algorithm"], "task": run["task"]}
    for key, value in run.items():
        if key not in RunConfig.names("seed") and (key in typed or value is not None):
            best[key] = typed.get(key, value)
    code = given.code_of(RunConfig.of(run))
    is_whole = all(code.values()) and not given.arguments_of(run)
    best |= code if is_whole else {"made_in_python": True}
    if has_place(best):
        trust.remember(best)
        best["started_in"] = run_config.seen_from(path, Path(run.get("started_in", ".")))
    run_config.write(path / _BEST, best)
    return is_whole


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
        """The run's last value, or NaN if it has diverged or is unfinished."""
        is_sound = math.isfinite(run.columns.get(SCORE, [math.nan])[-1]) and not _is_stuck(run)
        is_sound &= run.steps >= run.planned_steps
        return run.last(self.column(run.columns)) if is_sound else math.nan

    def loss(self, score: float) -> float:
        """A key that sorts the best score first."""
        return score if self.minimize else -score


@dataclass
class Search:
    """Makes jobs of a study's trials. One that is cut short is taken up again as it was.

    With a `lag`, a trial learns only from those at least so many before it, and waits for them. So
    the order in which trials happen to end does not matter.
    """

    base: Settings
    space: Space
    objective: Objective
    out: Path
    url: str | None
    prune: bool
    lag: int

    def open(self, seed: int | None) -> None:
        self._id, self.in_hand = uuid.uuid4().hex, dict[str, BaseFileLock]()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (self.out / _SEARCHERS).mkdir(parents=True, exist_ok=True)
        (self.out / _SEARCHERS / self._id).touch()
        self._open_study(self.url)
        self.seed = self._record_definition(build.resolve(self.base), seed)

    def close(self) -> None:
        for lock in self.in_hand.values():
            lock.release()

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        """Those in these states, less the first attempts at trials that were cut short."""
        trials = self.study.get_trials(deepcopy=False)
        continued = {trial.user_attrs.get("continues") for trial in trials}
        return [x for x in trials if x.state in states and x.number not in continued]

    def jobs(self, trials: int | None, seconds: float) -> Iterator[Job | None]:
        """Trials that were cut short and then new ones, until there are so many or time is up."""
        deadline, numbers = time.monotonic() + seconds, {}
        while time.monotonic() < deadline:
            running = filter(self._is_here, self.trials(TrialState.RUNNING))
            if trial := next((x for x in running if self.take(_name_of(x))), None):
                numbers[_name_of(trial)] = trial.number
                while 0 < self.lag <= trial.number - min(numbers[x] for x in self.in_hand):
                    yield None
                yield _TrialJob(self, self._with_params(trial))
            elif trials and len(self.trials(*_ENDED, TrialState.RUNNING)) >= trials:
                return
            else:
                self.study.ask().set_user_attr("searcher", self._id)

    def take(self, name: str) -> bool:
        """Take a part of the work in hand, unless a living process has it."""
        if lock := files.lock(self.out / _SEARCHERS / f"{name}.lock"):
            self.in_hand[name] = lock
        return lock is not None

    def settings_of(self, trial: FrozenTrial, seed: int | None) -> Settings:
        return run_config.merge(self.base, self.space.settings_of(trial.params), {"seed": seed})

    def prunes(self, trial: FrozenTrial) -> bool:
        first_quarter = self.base["steps"] // self.base["eval_every"] // 4
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, first_quarter)
        trial = self.storage.get_trial(trial._trial_id)
        return self.prune and pruner.prune(self._as_seen_by(trial), trial)

    def _is_here(self, trial: FrozenTrial) -> bool:
        """Whether its folder is on this machine."""
        searcher = self.out / _SEARCHERS / trial.user_attrs.get("searcher", "unknown")
        return not self.url or searcher.exists()

    def _with_params(self, trial: FrozenTrial) -> FrozenTrial:
        drawn = self._as_seen_by(trial).ask(self.space.distributions).params
        drawn |= trial.system_attrs.get("fixed_params", {})
        for name, kind in self.space.distributions.items():
            if name not in trial.params:
                value = kind.to_internal_repr(drawn[name])
                self.storage.set_trial_param(trial._trial_id, name, value, kind)
        self.storage.set_trial_user_attr(trial._trial_id, "name", _name_of(trial))
        return self.storage.get_trial(trial._trial_id)

    def _as_seen_by(self, trial: FrozenTrial) -> optuna.Study:
        """A study in memory, with a seed of this trial's and the results that it learns from."""
        seed = seeding.derive(self.seed, "settings", trial.number) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(direction=self.study.direction, sampler=sampler)
        ended = self.trials(TrialState.COMPLETE, TrialState.PRUNED)
        study.add_trials(x for x in ended if not self.lag or x.number <= trial.number - self.lag)
        return study

    def _open_study(self, storage: str | None) -> None:
        journal = self.out / _JOURNAL
        try:
            self.storage = optuna.storages.get_storage(storage or _open_journal(journal))
            self.study = optuna.create_study(
                storage=self.storage,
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
        free = {*RunConfig.names("seed", "incidental"), "wandb", *self.space.table}
        free -= {"steps", *self.space.world_entries}
        settings = vars(RunConfig.of(run)) | vars(build.build_config(run))
        wanted = {key: value for key, value in settings.items() if key not in free}
        wanted |= {"space": self.space.table, **vars(self.objective)}
        wanted |= {} if seed is None else {"seed": seed}
        wanted = json.loads(json.dumps(wanted, default=str))  # as the study will give it back
        stored = self.study.user_attrs.get("search", {"seed": seeding.resolve(seed)})
        if not self.trials(TrialState.COMPLETE, TrialState.PRUNED):
            stored.pop("metric", None)  # which may have been misspelt
        for key in [key for key in wanted if stored.get(key, wanted[key]) != wanted[key]]:
            if key in self.base or key not in {"num_envs", *vars(build.build_config(run))}:
                raise self._different(f"its {key} is {stored[key]!r}, not {wanted[key]!r}")
            self.base[key] = stored[key]  # its recipe may have changed
        if "world" not in stored and stored.get("metric") == SCORE and self.space.world_entries:
            raise self._different("each of its trials was scored in a world of its own")
        with build.build_env(self.space.world, num_envs=1) as env:
            world = description.describe(env, env.device)
        if found := description.differences(stored.get("world", world), world):
            raise self._different(f"its world differs from today's in {', '.join(found)}")
        self.study.set_user_attr("search", wanted | {"world": world} | stored)
        return stored["seed"]

    def _different(self, why: str) -> CheckpointError:
        return CheckpointError(f"{self.out} holds a different search: {why}. Use another folder.")


def _open_journal(path: Path) -> JournalStorage:
    """A kill or a full disk may have left half a line. The lock dies with its process."""
    lock: Any = FileLock(path.with_name(f".{path.name}.lock"))
    with lock, open(path, "a+b") as file:
        file.seek(0)
        sound = 0
        with contextlib.suppress(ValueError):
            for line in file:
                json.loads(line[: line.index(b"\n")].decode())
                sound += len(line)
        if file.read():  # more lines follow the damaged one, and build on it
            shutil.copy(path, path.with_suffix(".damaged.log"))
        file.truncate(sound)
    return JournalStorage(JournalFileBackend(str(path), lock))


class _TrialJob(Job):
    def __init__(self, search: Search, trial: FrozenTrial) -> None:
        self._search, self._trial, self._objective = search, trial, search.objective
        self._pruned, self._judged = False, 0
        name = _name_of(trial)
        settings = search.settings_of(trial, seeding.derive(search.seed, name))
        super().__init__(name, settings, search.out / name, search.space.world)

    def may_go_on(self, row: Mapping[str, float]) -> bool:
        self._report(run := Run(self.out))
        return not (self._pruned or _is_stuck(run))

    def _report(self, run: Run) -> None:
        """Judge each new evaluation in turn, even those from before a kill."""
        storage = self._search.storage
        values = dict(run.curve(self._objective.column(run.columns)).T)
        for steps, score in run.curve(SCORE).T:
            if self._judged < steps < self.settings["steps"] and not self._pruned:
                # Trials are matched by the evaluation's number, which comes at different steps.
                self._judged, number = steps, int(steps) // self.settings["eval_every"]
                value = float(values.get(steps, math.nan)) if score > -math.inf else math.nan
                storage.set_trial_intermediate_value(self._trial._trial_id, number, value)
                self._pruned = steps in values and self._search.prunes(self._trial)

    def end(self) -> str:
        super().end()
        search, number, score = self._search, self._trial.number, self._score()
        if self.error:
            search.storage.set_trial_user_attr(self._trial._trial_id, "error", self.error)
            search.study.tell(number, state=TrialState.FAIL)
            said = f"failed: {self.error}"
        elif self._pruned:
            search.study.tell(number, state=TrialState.PRUNED)
            said = f"pruned at {self._judged:,.0f} steps"
        else:
            search.study.tell(number, score)
            said = f"{self._objective.metric} {score:,.5g}"
        search.in_hand.pop(self.name).release()
        return f"{said} ({_describe(self._trial.params)})"

    def _score(self) -> float:
        if self.error:
            return math.nan
        run, metric = Run(self.out), self._objective.metric
        is_logged = self._objective.column(run.columns) in run.columns
        if not is_logged and not self._search.trials(TrialState.COMPLETE):
            raise ConfigError(f"A trial has no metric {metric!r}. {suggest(metric, run.columns)}")
        self._report(run)
        if not (math.isfinite(score := self._objective.score(run)) or self._pruned):
            self.error = f"it has diverged, or has no {metric}, at step {run.steps:,}."
        return score


def _name_of(trial: FrozenTrial) -> str:
    """The name of its folder, which a trial that continues another takes over."""
    return trial.user_attrs.get("name", f"trial-{trial.number}")


def _describe(params: Mapping[str, Tree]) -> str:
    return ", ".join(
        f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in params.items()
    )


def _is_stuck(run: Run) -> bool:
    """Whether its last two rows both skipped updates, and a loss was finite in neither.

    Such a run may still score, with the weights that it is stuck at.
    """
    losses = [values[-2:] for name, values in run.columns.items() if name.endswith("loss")]
    skips = np.diff(run.columns.get("skipped_updates", [0]), prepend=0)[-2:]
    return (skips > 0).sum() == 2 and any(not np.isfinite(loss).any() for loss in losses)
