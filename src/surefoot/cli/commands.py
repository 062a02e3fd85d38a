"""What each command does.

`given` holds the settings that were given as flags, and `env_kwargs` the words of `--env-kwargs`.
"""

import collections
import functools
import json as json_format
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from surefoot.agents import recipe
from surefoot.agents.agent import Agent
from surefoot.agents.evaluation import evaluate
from surefoot.algorithms import SHIPPED
from surefoot.cli.doctor import doctor
from surefoot.core import machine, spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, notify, require, warn
from surefoot.core.files import as_path, quoted
from surefoot.core.settings import whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.deploy.viewer.play import play
from surefoot.envs import catalog
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder, plots
from surefoot.runs.config import Settings
from surefoot.runs.progress import printable
from surefoot.runs.scoring import MOST_SLOTS, StoredRun, policy_file
from surefoot.runs.training import train_from_settings
from surefoot.studies import comparison
from surefoot.studies.seeds import read_seeds, train_seeds


def train(
    given: Settings,
    config_file: str | None = None,
    env_kwargs: Sequence[str] = (),
    out: str | None = None,
    seeds: list[str] | None = None,
    jobs: Any = None,
    save_every: Any = 60,
    quiet: bool = False,
    trust: bool = False,
) -> None:
    settings = build.with_options(_over_file(given, config_file, trust), env_kwargs)
    if seeds is None:
        if jobs is not None:
            raise ConfigError("--jobs is how many seeds train at a time. Add --seeds 0-4.")
        return _train_one(settings, out, save_every, quiet)
    if "seed" in given:
        raise ConfigError("Give --seed or --seeds, not both.")
    options = {"jobs": 1 if jobs is None else jobs, "save_every": save_every, "progress": not quiet}
    path = train_seeds(settings, read_seeds(seeds), out, **options)
    if not quiet:
        print(f"Saved {path}. For its score: surefoot compare {quoted(path)}")


def resume(
    given: Settings, run: str, save_every: Any = 60, quiet: bool = False, trust: bool = False
) -> None:
    _train_one(config.merge(folder.read_layer(as_path(run), trust), given), run, save_every, quiet)


def tune(
    given: Settings,
    space: str,
    config_file: str | None = None,
    env_kwargs: Sequence[str] = (),
    out: str | None = None,
    quiet: bool = False,
    trust: bool = False,
    **options: Any,
) -> None:
    from surefoot.studies import tuning  # which imports Optuna

    settings = _over_file(given, config_file, trust)
    flags = config.merge(given, {"env_kwargs": build.read_options(settings, env_kwargs)})
    settings = config.merge(settings, flags)
    print(tuning.tune(settings, space, out, flags=flags, progress=not quiet, **options))


def _over_file(given: Settings, file: str | None, trust: bool) -> Settings:
    return config.merge({} if file is None else config.read_layer(Path(file), trust), given)


def _train_one(given: Settings, out: str | None, save_every: Any, quiet: bool) -> None:
    path, steps = train_from_settings(given, out, save_every=save_every, progress=not quiet)
    if not quiet and machine.rank() == 0:
        print(f"Saved {path} at {steps:,} steps. Its learning curve is {path / folder.CURVE}")


def compare(
    folders: list[str],
    metric: str | None,
    json: bool,
    out: str | None,
    ranges: str | None,
    trust: bool = False,
) -> None:
    scales = None if ranges is None else config.read_as_written(Path(ranges))
    result = comparison.compare(folders, out, metric=metric, ranges=scales, trust=trust)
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
            tuned = [x for x, cls in SHIPPED.items() if name in recipe.tasks_of(cls)]
            print(f"{name:<43} {', '.join(engines):<27}{', '.join(tuned)}".rstrip())
    for lacks, names in hidden.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        notify(f"not listed, as they cannot start here: {names[0]}{more}. {lacks.rstrip('.')}.")


# The commands that take a trained policy.


def evaluate_run(
    run: str,
    best: bool,
    device: str,
    episodes: Any,
    json: bool,
    stochastic: bool,
    seed: Any,
    trust: bool = False,
    **world: Any,
) -> None:
    episodes = whole_number("episodes", episodes, 1)
    stored = StoredRun.open(run, best, device, trust)
    with _env_to_play(stored, min(episodes, MOST_SLOTS), **world) as env:
        made = env._spec.arguments
        options = made["env_kwargs"] | env._root._changed_attributes()
        options["randomize"] = bool(made["randomize"])
        notify(printable(f"scoring in {env.name} on the {env.engine} engine, with {options}"))
        result = evaluate(stored.agent, env, episodes, seed=seed, deterministic=not stochastic)
    if json:
        fields = {"mean": result.mean, "std": result.std, **vars(result)}
        print(json_format.dumps(tree.map(_within_json, fields)))
        return
    length = sum(result.lengths) / episodes
    print(
        f"No return, since {result.diverged} of {episodes} episodes diverged"
        if result.diverged
        else f"Return {result.mean:,.1f} ± {result.std:,.1f} over {episodes} episodes "
        f"of {length:,.0f} steps"
    )
    shares = {"Succeeded": result.success_rate, "Terminated": result.terminated or None}
    lines = {name: f"{share:.0%}" for name, share in shares.items() if share is not None}
    lines |= {f"info/{printable(name)}": f"{x:.4g}" for name, x in result.info.items()}
    for name, value in lines.items():
        print(f"  {name:<{max(map(len, lines))}}  {value}")


def play_run(
    run: str, best: bool, host: str, port: Any, seed: Any, trust: bool = False, **world: Any
) -> None:
    require("viser", "play")  # before the slow part
    follower = Follower(run, best, trust)
    with _env_to_play(follower.first, 1, truest=False, **world) as env:
        serving = {"host": host, "port": port, "title": f"{run} ({env.name})"}
        play(follower.first.agent, env, seed=seed, newer=follower.newer, **serving)


def film_run(run: str, best: bool, out: str | None, trust: bool = False, **filming: Any) -> None:
    stored, path = StoredRun.open(run, best, trust=trust), out or _beside(run, "video.mp4")
    world = {x: filming.pop(x, None) for x in ("engine", "env_kwargs", "current_world")}
    with _env_to_play(stored, 1, truest=False, **world) as env:
        notify(f"filming {env.name}, which can take minutes without a GPU")
        print(f"Saved {record_video(stored.agent, env, path, **filming)}")


def export_run(run: str, best: bool, out: str | None, trust: bool = False) -> None:
    agent = StoredRun.open(run, best, trust=trust).agent
    print(f"Saved {export(agent, out or _beside(run, 'policy.onnx'))}")


class Follower:
    """The policy of a run folder or a checkpoint, and each that is saved in its place."""

    def __init__(self, run: str, best: bool, trust: bool = False) -> None:
        self._open = functools.partial(StoredRun.open, run, best, trust=trust)
        self._file = policy_file(run, best)
        if as_path(run).is_dir() and not self._file.exists():
            folder.read_layer(as_path(run), trust)  # which refuses a folder that is no run's
            notify(f"waiting for the run to save {self._file}. If it has stopped, resume it.")
            while not self._file.exists():
                time.sleep(0.2)
        self._seen = folder.file_version(self._file)
        self.first = self._open()

    def newer(self) -> Agent | None:
        if (version := folder.file_version(self._file)) in (self._seen, None):
            return None
        self._seen, first = version, self.first
        try:
            newest = self._open()
            for kind in ("observation_space", "action_space"):
                if not spaces.same(getattr(first.agent, kind), getattr(newest.agent, kind)):
                    raise CheckpointError(f"{self._file} now holds a policy of another {kind}.")
        except (SurefootError, OSError) as error:
            warn(f"The viewer goes on with the weights that it has. {error}")
            return None
        return newest.agent


def _env_to_play(
    stored: StoredRun,
    num_envs: int,
    engine: str | None,
    env_kwargs: list[str] | None,
    randomize: bool | None = None,
    **changes: Any,
) -> Env:
    """The run's world, as the flags change it. `--randomize` keeps a run's own draws."""
    changes |= {"engine": engine} if engine else {}
    changes["env_kwargs"] = build.read_options(stored.settings, env_kwargs)
    if randomize is False or (randomize and not stored.settings.get("randomize")):
        changes["randomize"] = randomize
    return stored.env(num_envs, **changes)


def _within_json(number: float) -> float | None:
    """JSON has no NaN or infinity. A null in place of minus infinity might compare as 0."""
    return None if math.isnan(number) else min(max(number, -sys.float_info.max), sys.float_info.max)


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
    "video": film_run,
    "export": export_run,
    "doctor": doctor,
    "plot": plot,
    "list": list_tasks,
}
