"""`surefoot tune`: search a space, score the best few on fresh seeds, and write the winner."""

import collections
import math
import string
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from optuna.trial import FrozenTrial

from surefoot.core import seeding, settings
from surefoot.core.errors import ConfigError, SurefootError, notify, warn
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import experiment, folder, launch, tables
from surefoot.runs.scoring import SCORE
from surefoot.studies import seeds
from surefoot.studies.pool import Job, Pool
from surefoot.studies.scores import Run, iqm, table
from surefoot.studies.search import Objective, Search, describe
from surefoot.studies.space import Space
from surefoot.studies.worker import Order

BEST = "best.toml"
_EVALUATIONS = 10
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def tune(
    config: Mapping[str, Tree],
    space: PathLike,
    out: PathLike | None = None,
    *,
    flags: Mapping[str, Tree],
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
    """Returns the report. `flags` are those of the settings that the space may not search."""
    if trials is None and budget is None:
        raise ConfigError("Say when to stop, with --trials N or --budget 2h, or both.")
    trials = None if trials is None else settings.whole_number("trials", trials, 1)
    seconds = None if budget is None else _read_duration(budget)
    finalists = settings.whole_number("finalists", finalists, 1)
    fresh_seeds = settings.whole_number("fresh_seeds", fresh_seeds, 0)
    save_every, pool = settings.coerce("save_every", save_every, float), Pool(jobs, progress)
    run = experiment.resolve(config)
    base = {**config, "eval_every": _eval_every(run), "seed": None}
    experiment.build_config(run)
    searched = _read_space(as_path(space), base, flags, metric)
    objective = Objective(metric, minimize)
    path = (
        seeds.default_path(run, "tune", searched.table, objective) if out is None else as_path(out)
    )
    seeds.check_holds_no_run(path)
    options = {"storage": storage, "prune": prune, "seed": run["seed"], "save_every": save_every}
    with Search(base, searched, objective, path, **options) as search, pool:
        pool.say(f"Searching in {path}")
        pool.run(search.jobs(trials, seconds), "Trials", trials, len(search.ended()))
        here, elsewhere = search.unfinished()
        if here:
            return f"Other processes have {here} trials in hand. The last to finish writes {BEST}."
        if elsewhere:
            notify(f"{elsewhere} trials have not finished on other machines, and are left out.")
        best = search.ranking()[:finalists]
        if not best:
            raise SurefootError(f"No trial has finished ({_tally(search)}), so there is no best.")
        scores = _score_afresh(search, best, fresh_seeds, pool)
    return _conclude(search, best, scores, config)


def _read_duration(text: str) -> float:
    number = text.strip().rstrip(string.ascii_letters)
    unit = text.strip().removeprefix(number).lower()
    if unit not in _SECONDS and unit:
        raise ConfigError(f"budget must be a time such as 90s, 30m or 2h, not {text!r}.")
    return settings.read_setting("budget", number, float, above=0) * _SECONDS.get(unit, 1)


def _eval_every(run: Mapping[str, Tree]) -> int:
    if "eval_every" in settings.field_types(experiment.algorithm_of(run).Config):
        raise ConfigError("Tuning needs the name eval_every, which this algorithm has. Rename it.")
    every = settings.read_setting("eval_every", run.get("eval_every"), int | None, at_least=1)
    return every or max(1, run["steps"] // _EVALUATIONS)


def _read_space(
    path: Path, base: Mapping[str, Tree], flags: Mapping[str, Tree], metric: str
) -> Space:
    space = Space(path, base)
    if twice := [name for name in space.table if space.is_given(name, flags)]:
        raise ConfigError(f"{path}: the entry {twice[0]} is also given as a flag. Drop one.")
    space.check()
    changing = [name for name in space.changes_the_env if name != "num_envs"]
    if changing and metric in (SCORE, "episode_return"):
        notify(
            f"each trial is scored under its own {', '.join(changing)}. If that changes the "
            "rewards or the difficulty, choose a --metric that it does not change."
        )
    return space


def _score_afresh(
    search: Search, best: list[FrozenTrial], count: int, pool: Pool
) -> list[list[float]]:
    """A trial is the best partly by luck, so each trains again on the same few new seeds."""
    fresh = [seeding.derive(search.seed, "fresh seeds", index) for index in range(count)]
    jobs: list[list[Job]] = []
    for trial in best:
        name, layer = trial.user_attrs["name"], search.space.layer(trial.params)
        jobs.append([])
        for seed in fresh:
            run = experiment.resolve(search.base, layer, {"seed": seed})
            order = Order(run, search.out / "finalists" / name / f"seed-{seed}", search.save_every)
            jobs[-1].append(Job(f"{name}, seed {seed}", order))
    pool.run([job for each in jobs for job in each], "Fresh seeds", count * len(best))
    return [
        [math.nan if job.error else search.objective.of(Run(job.order.out)) for job in each]
        for each in jobs
    ]


def _conclude(
    search: Search, best: list[FrozenTrial], scores: list[list[float]], config: Mapping[str, Tree]
) -> str:
    """The winner is the one that failed on the fewest fresh seeds, and then has the best IQM."""
    sign, ranked = 1 if search.objective.minimize else -1, []
    for place, (trial, each) in enumerate(zip(best, scores, strict=True)):
        finite = [score for score in each if np.isfinite(score)]
        failures, middle = len(each) - len(finite), float(iqm(finite)) if finite else 0.0
        fresh = f"{middle:,.5g}" if finite else "-"
        fresh += f" ({failures} failed)" if failures else ""
        row = [trial.user_attrs["name"], describe(trial.params), f"{trial.value:,.5g}", fresh]
        ranked.append((failures, sign * middle, place, row))
    ranked.sort()
    if ranked[0][0]:
        warn("Every finalist failed on a fresh seed, so these settings are not stable.")
    _write_best(search, best[ranked[0][2]], config)
    afresh = f"IQM on {len(scores[0])} fresh seeds"
    heads = ["Finalist", "Settings", search.objective.metric, afresh]
    return (
        f"Trials: {_tally(search)}\n{table([heads, *(row for *_, row in ranked)], 2)}\n"
        f"To train with the first: surefoot train --config {search.out / BEST}"
    )


def _write_best(search: Search, trial: FrozenTrial, config: Mapping[str, Tree]) -> None:
    """With the recipe's settings, but not those that follow from `steps`, which may change."""
    layer = search.space.layer(trial.params)
    run = experiment.resolve(config, layer)
    typed = vars(experiment.build_config(run))
    derived = {*folder.SEEDS, *({"schedule_steps"} - config.keys() - layer.keys())}
    first = {key: run[key] for key in ("algorithm", "task")}
    kept = {key: typed.get(key, value) for key, value in run.items() if key not in derived}
    best = first | {key: value for key, value in kept.items() if value is not None or key in typed}
    if ":" in run["algorithm"] + run["task"]:
        best["started_in"] = launch.seen_from(search.out, Path(run.get("started_in", ".")))
    tables.write(search.out / BEST, best)


def _tally(search: Search) -> str:
    words = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}
    counts = collections.Counter(trial.state.name for trial in search.ended())
    return ", ".join(f"{counts[state]} {word}" for state, word in words.items())
