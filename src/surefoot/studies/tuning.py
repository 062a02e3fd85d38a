"""`tune`: search a space, score the best few on fresh seeds, and write the winner's settings."""

import contextlib
import math
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.trial import FrozenTrial, TrialState

from surefoot.agents.metrics import REWARD
from surefoot.core import seeding, settings, trust
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, brief, notify, warn
from surefoot.core.files import PathLike, as_path, quoted
from surefoot.core.tree import Tree
from surefoot.runs import build
from surefoot.runs import config as run_config
from surefoot.runs.config import RunConfig
from surefoot.runs.scoring import SCORE
from surefoot.studies.comparison import iqm, table
from surefoot.studies.objective import Objective
from surefoot.studies.pool import Pool
from surefoot.studies.search import ENDED, ScoredJob, Search, describe, name_of
from surefoot.studies.seeds import study_folder
from surefoot.studies.space import Space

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
            name_of(self.trial),
            describe(self.trial.params),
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
    name and not from a file, which the space may search only where it describes the world.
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
    base = {**config, "steps": run["steps"], "eval_every": every, "seed": None}
    searched = Space(run_config.read(as_path(space)), str(space), base)
    _check_space(searched, flags or {}, metric)
    path = study_folder(out, run, "tune", searched.table, objective)

    with _explaining_a_full_disk(path), contextlib.ExitStack() as stack, pool:
        search = Search(
            searched,
            objective,
            path,
            storage=storage,
            prune=prune,
            seed=run["seed"],
            jobs=pool.size,
        )
        stack.enter_context(search)
        pool.say(f"Searching in {path}")
        pool.run(search.jobs(trials, seconds), "Trials", trials, len(search.trials(*ENDED)))
        unfinished = search.trials(TrialState.RUNNING)
        if any(map(search.is_in_hand, unfinished)) or not (lock := search.lock("finalists")):
            return f"Other processes are still at work here. The last to finish writes {_BEST}."
        stack.callback(lock.release)
        if unfinished:
            notify(f"{len(unfinished)} trials have not finished, and are left out.")
        tally = ", ".join(f"{len(search.trials(state))} {word}" for state, word in ENDED.items())
        best = sorted(search.trials(TrialState.COMPLETE), key=lambda x: objective.loss(x.values[0]))
        if not best:
            raise SurefootError(f"No trial has finished ({tally}), so there is no best.")
        ranking = _rank_on_fresh_seeds(search, best[:finalists], fresh_seeds, pool)
        winner = search.settings_of(ranking[0].trial, None)
        if not config.get(
            "eval_every"
        ):  # that of the trials follows from `steps`, which may change
            del winner["eval_every"]
        _write_best(path, winner)

    if ranking[0].failures:
        warn("Every finalist failed on a fresh seed, so these settings are not stable.")
    heads = ["Finalist", "Settings", metric, f"IQM on {fresh_seeds} fresh seeds"]
    return (
        f"Trials: {tally}\n{table([heads, *(finalist.row() for finalist in ranking)], 2)}\n"
        f"To train with the first: surefoot train --config {quoted(path / _BEST)}"
    )


@contextlib.contextmanager
def _explaining_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, StorageInternalError) as error:
        raise CheckpointError(
            f"{path} could not be written ({brief(error)}). Free some disk space, and the same "
            "command goes on with the search."
        ) from error


def _read_duration(text: str) -> float:
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).lower()
    if unit not in _SECONDS:
        raise ConfigError(f"budget must be a time such as 90s, 30m or 2h, not {text!r}.")
    return settings.read_setting("budget", number, float, above=0) * _SECONDS[unit]


def _check_space(space: Space, flags: Mapping[str, Tree], metric: str) -> None:
    if twice := [name for name in space.entries_set_by(flags) if name not in space.world_entries]:
        raise ConfigError(
            f"{space.source}: the entry {twice[0]} is also given as a flag. Drop one."
        )
    if space.world_entries and metric.startswith(("episode_", "info/", "success_rate", REWARD)):
        raise ConfigError(
            f"{metric} is measured in training, where each trial has its own "
            f"{space.world_entries[0]}. Choose a --metric that begins with eval_, such as {SCORE}."
        )
    space.check()


def _rank_on_fresh_seeds(
    search: Search, trials: list[FrozenTrial], count: int, pool: Pool
) -> list[_Finalist]:
    """A trial is the best partly by luck, so each trains again on the same few new seeds.

    The winner is the one that fails on the fewest of them, and then the one with the best IQM.
    """
    seeds = [seeding.derive(search.seed, "fresh seeds", index) for index in range(count)]

    def job(trial: FrozenTrial, seed: int) -> ScoredJob:
        out = search.out / "finalists" / name_of(trial) / f"seed-{seed}"
        return ScoredJob(
            search, f"{name_of(trial)}, seed {seed}", search.settings_of(trial, seed), out
        )

    jobs = [[job(trial, seed) for seed in seeds] for trial in trials]
    pool.run([each for row in jobs for each in row], "Fresh seeds", count * len(trials))
    finalists = []
    for trial, row in zip(trials, jobs, strict=True):
        finite = [score for score in map(ScoredJob.score, row) if math.isfinite(score)]
        finalists.append(_Finalist(trial, finite, count - len(finite)))
    return sorted(
        finalists, key=lambda x: (x.failures, search.objective.loss(iqm(x.scores or [0])))
    )


def _write_best(path: Path, winner: Mapping[str, Tree]) -> None:
    """With the recipe's settings, and no seed."""
    run = build.resolve(winner)
    typed = vars(build.build_config(run))
    left_out = set(RunConfig.names("seed"))
    best = {"algorithm": run["algorithm"], "task": run["task"]}
    for key, value in run.items():
        if key not in left_out and (key in typed or value is not None):
            best[key] = typed.get(key, value)
    if ":" in run["algorithm"] + run["task"]:
        best["started_in"] = run_config.seen_from(path, Path(run.get("started_in", ".")))
    run_config.write(path / _BEST, best)
