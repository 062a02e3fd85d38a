"""What each command does. `given` holds the settings that were given as flags."""

import collections
import json as json_format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.algorithms import SHIPPED
from surefoot.cli import policies
from surefoot.cli.doctor import doctor
from surefoot.cli.flags import read_yes_or_no
from surefoot.core import machine
from surefoot.core.errors import ConfigError, notify
from surefoot.core.files import as_path
from surefoot.envs import catalog
from surefoot.runs import build, config, folder, plots
from surefoot.runs.config import Settings
from surefoot.runs.training import resolve_for, train_from_settings
from surefoot.studies import comparison
from surefoot.studies.seeds import read_seeds, train_seeds


def train(
    given: Settings,
    config_file: str | None = None,
    out: str | None = None,
    seeds: list[str] | None = None,
    jobs: Any = None,
    save_every: Any = 60,
    quiet: bool = False,
) -> None:
    settings = _over_file(given, config_file)
    if seeds is None:
        if jobs is not None:
            raise ConfigError("--jobs is how many seeds train at a time. Add --seeds 0-4.")
        return _train_one(settings, out, save_every, quiet)
    if "seed" in given:
        raise ConfigError("Give --seed or --seeds, not both.")
    options = {"jobs": 1 if jobs is None else jobs, "save_every": save_every, "progress": not quiet}
    path = train_seeds(settings, read_seeds(seeds), out, **options)
    if not quiet:
        print(f"Saved {path}. For its score: surefoot compare {path}")


def resume(given: Settings, run: str, save_every: Any = 60, quiet: bool = False) -> None:
    _train_one(config.merge(folder.read_layer(as_path(run)), given), run, save_every, quiet)


def tune(
    given: Settings,
    space: str,
    config_file: str | None = None,
    out: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> None:
    from surefoot.studies import tuning  # which imports Optuna

    settings = _over_file(given, config_file)
    print(tuning.tune(settings, space, out, flags=given, progress=not quiet, **options))


def _over_file(given: Settings, file: str | None) -> Settings:
    beneath = {} if file is None else config.read_layer(Path(file))
    return read_yes_or_no(config.merge(beneath, given))


def _train_one(given: Settings, out: str | None, save_every: Any, quiet: bool) -> None:
    settings = resolve_for(out, given)
    path, steps = train_from_settings(settings, out, save_every=save_every, progress=not quiet)
    if not quiet and machine.rank() == 0:
        print(f"Saved {path} at {steps:,} steps. Its learning curve is {path / folder.CURVE}")


def compare(
    folders: list[str], metric: str | None, json: bool, out: str | None, ranges: str | None
) -> None:
    scales = None if ranges is None else config.read_as_written(Path(ranges))
    result = comparison.compare(folders, out, metric=metric, ranges=scales)
    print(json_format.dumps(result.to_dict()) if json else result)
    if out is not None and not json:
        print(f"Saved {out}")


def plot(runs: list[str], out: str, metric: str | list[str], x: str) -> None:
    plots.plot(runs, out, metric=metric, x=x)
    print(f"Saved {out}")


def list_tasks(pattern: str) -> None:
    print(f"Algorithms: {', '.join(SHIPPED)}\n")
    print(f"{'Task':<44}{'Engines':<27}Recipes")
    hidden = collections.defaultdict[str, list[str]](list)
    for name, (engines, lacks) in catalog.entries().items():
        if pattern.lower() in name.lower() and lacks:
            hidden[lacks].append(name)
        elif pattern.lower() in name.lower():
            tuned = [algorithm for algorithm, known in build.recipes().items() if name in known]
            print(f"{name:<43} {', '.join(engines):<27}{', '.join(tuned)}".rstrip())
    for lacks, names in hidden.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        notify(f"not listed, as they cannot start here: {names[0]}{more}. {lacks.rstrip('.')}.")


COMMANDS: dict[str, Callable[..., int | None]] = {
    "train": train,
    "resume": resume,
    "tune": tune,
    "compare": compare,
    "eval": policies.evaluate_run,
    "play": policies.play_run,
    "video": policies.film_run,
    "export": policies.export_run,
    "doctor": doctor,
    "plot": plot,
    "list": list_tasks,
}
