"""`tune`: search a space, score the best few on fresh seeds, and write the winner's settings."""

import math
import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from surefoot.core import seeding, settings
from surefoot.core.errors import ConfigError, SurefootError, notify, warn
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import build
from surefoot.runs import config as run_config
from surefoot.runs.evaluation import SCORE
from surefoot.runs.results import Run
from surefoot.studies.comparison import iqm, table
from surefoot.studies.pool import Job, Pool
from surefoot.studies.search import ENDED, Objective, Search, describe, name_of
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
        return [name_of(self.trial), describe(self.trial.params), f"{self.trial.value:,.5g}", fresh]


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

    run = build.resolve(config)
    build.build_config(run)  # so that a mistake outside the space is not blamed on an entry
    every = settings.read_setting("eval_every", run.get("eval_every"), int | None, at_least=1)
    base = {**config, "eval_every": every or max(1, run["steps"] // _EVALUATIONS), "seed": None}
    searched = Space(run_config.read(as_path(space)), str(space), base)
    _check_space(searched, flags or {}, metric)
    path = study_folder(out, run, "tune", searched.table, objective)

    search = Search(base, searched, objective, path, storage=storage, prune=prune, seed=run["seed"])
    with search, pool:
        pool.say(f"Searching in {path}")
        pool.run(search.jobs(trials, seconds), "Trials", trials, len(search.trials(*ENDED)))
        searchers = [search.searcher_of(trial) for trial in search.trials(TrialState.RUNNING)]
        if here := searchers.count("alive"):
            return f"Other processes have {here} trials in hand. The last to finish writes {_BEST}."
        if elsewhere := searchers.count("elsewhere"):
            notify(f"{elsewhere} trials have not finished on other machines, and are left out.")
        tally = ", ".join(f"{len(search.trials(state))} {word}" for state, word in ENDED.items())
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
        out = search.out / "finalists" / name_of(trial) / f"seed-{seed}"
        return Job(f"{name_of(trial)}, seed {seed}", search.settings_of(trial, seed), out)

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
    left_out = set(run_config.RunConfig.names("seed"))
    if "schedule_steps" not in {*config, *found}:
        left_out.add("schedule_steps")
    best = {"algorithm": run["algorithm"], "task": run["task"]}
    for key, value in run.items():
        if key not in left_out and (key in typed or value is not None):
            best[key] = typed.get(key, value)
    if ":" in run["algorithm"] + run["task"]:
        best["started_in"] = run_config.seen_from(path, Path(run.get("started_in", ".")))
    run_config.write(path / _BEST, best)
