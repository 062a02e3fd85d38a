"""What each command does."""

import collections
import inspect
import json as json_format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.agents.evaluation import evaluate
from surefoot.algorithms import SHIPPED
from surefoot.cli.doctor import doctor
from surefoot.cli.flags import SETTING, read_env_kwargs
from surefoot.cli.opening import env_to_play, open_policy, settings_in
from surefoot.cli.play import play_run
from surefoot.core import ranks
from surefoot.core.errors import ConfigError, notify
from surefoot.core.files import as_path
from surefoot.core.settings import whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.envs import catalog
from surefoot.runs import experiment, folder, plots, tables
from surefoot.runs.imports import import_module
from surefoot.runs.launch import launch, resolve_for
from surefoot.runs.progress import printable
from surefoot.runs.studies import comparison
from surefoot.runs.studies.seeds import read_seeds, train_seeds


def train(
    out: str | None = None,
    seeds: list[str] | None = None,
    jobs: Any = None,
    save_every: Any = 60,
    quiet: bool = False,
    **flags: Any,
) -> None:
    config, given = _read_settings(flags)
    if seeds is None:
        if jobs is not None:
            raise ConfigError("--jobs is how many seeds train at a time. Add --seeds 0-4.")
        return _train_one(config, out, save_every, quiet)
    if "seed" in given:
        raise ConfigError("Give --seed or --seeds, not both.")
    options = {"jobs": 1 if jobs is None else jobs, "save_every": save_every, "progress": not quiet}
    path = train_seeds(config, read_seeds(seeds), out, **options)
    if not quiet:
        print(f"Saved {path}. For its score: surefoot compare {path}")


def resume(
    run: str, imports: list[str], save_every: Any = 60, quiet: bool = False, **flags: Any
) -> None:
    for module in imports:
        import_module(module)
    _train_one(experiment.merge(settings_in(as_path(run)), flags), run, save_every, quiet)


def tune(space: str, out: str | None = None, quiet: bool = False, **flags: Any) -> None:
    from surefoot.runs.studies import tuning  # which imports Optuna

    own = inspect.signature(tuning.tune).parameters.keys() - {"config"}
    options = {name: flags.pop(name) for name in own & flags.keys()}
    config, given = _read_settings(flags)
    print(tuning.tune(config, space, out, flags=given, progress=not quiet, **options))


def compare(
    folders: list[str], metric: str | None, json: bool, out: str | None, ranges: str | None
) -> None:
    scales = None if ranges is None else tables.read_as_written(Path(ranges))
    result = comparison.compare(folders, out, metric=metric, ranges=scales)
    print(json_format.dumps(result.to_dict()) if json else result)
    if out is not None and not json:
        print(f"Saved {out}")


def _train_one(config: dict[str, Any], out: str | None, save_every: Any, quiet: bool) -> None:
    path, steps = launch(resolve_for(out, config), out, save_every=save_every, progress=not quiet)
    if not quiet and ranks.rank() == 0:
        print(f"Saved {path} at {steps:,} steps. Its learning curve is {path / folder.CURVE}")


def _read_settings(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `--config` overridden by the other flags', and the latter alone."""
    stored = experiment.read_config(Path(flags.pop("config"))) if "config" in flags else {}
    given = {key.removeprefix(SETTING): value for key, value in flags.items()}
    if words := given.pop("env_kwargs", None):
        given["env_kwargs"] = read_env_kwargs(words, experiment.resolve(stored, given))
    return experiment.merge(stored, given), given


def evaluate_run(
    episodes: Any,
    json: bool,
    stochastic: bool,
    seed: Any,
    engine: Any,
    env_kwargs: list[str],
    randomize: bool | None,
    **which: Any,
) -> None:
    episodes = whole_number("episodes", episodes, 1)
    agent, run = open_policy(**which)
    with env_to_play(run, min(episodes, 64), engine, env_kwargs, randomize) as env:
        result = evaluate(agent, env, episodes, seed=seed, deterministic=not stochastic)
    if json:
        print(json_format.dumps({"mean": result.mean, "std": result.std, **vars(result)}))
    else:
        length = sum(result.lengths) / episodes
        print(
            f"Return {result.mean:,.1f} ± {result.std:,.1f} over {episodes} episodes "
            f"of {length:,.0f} steps"
        )
        shares = {"Succeeded": result.success_rate, "Terminated": result.terminated or None}
        lines = {name: f"{share:.0%}" for name, share in shares.items() if share is not None}
        lines |= {f"info/{printable(name)}": f"{x:.4g}" for name, x in result.info.items()}
        for name, value in lines.items():
            print(f"  {name:<{max(map(len, lines))}}  {value}")


def video(
    run: str,
    best: bool,
    imports: list[str],
    out: str | None,
    engine: Any,
    env_kwargs: list[str],
    **filming: Any,
) -> None:
    agent, settings = open_policy(run, best, imports)
    with env_to_play(settings, 1, engine, env_kwargs) as env:
        print(f"Saved {record_video(agent, env, out or _beside(run, 'video.mp4'), **filming)}")


def export_run(run: str, best: bool, imports: list[str], out: str | None) -> None:
    print(f"Saved {export(open_policy(run, best, imports)[0], out or _beside(run, 'policy.onnx'))}")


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
            tuned = [algorithm for algorithm, known in tables.recipes().items() if name in known]
            print(f"{name:<43} {', '.join(engines):<27}{', '.join(tuned)}".rstrip())
    for lacks, names in hidden.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        notify(f"not listed, as they cannot start here: {names[0]}{more}. {lacks.rstrip('.')}.")


def _beside(run: str, name: str) -> Path:
    path = as_path(run)
    return path / name if path.is_dir() else path.with_name(name)


COMMANDS: dict[str, Callable[..., int | None]] = {
    "train": train,
    "resume": resume,
    "tune": tune,
    "compare": compare,
    "eval": evaluate_run,
    "play": play_run,
    "video": video,
    "export": export_run,
    "doctor": doctor,
    "plot": plot,
    "list": list_tasks,
}
