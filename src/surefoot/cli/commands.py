"""What each command does.

`given` holds the settings that were given as flags, and `env_kwargs` the words of `--env-kwargs`.
"""

import collections
import contextlib
import inspect
import json as json_format
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from surefoot.agents.agent import Agent
from surefoot.agents.evaluation import evaluate
from surefoot.agents.loading import load
from surefoot.algorithms import SHIPPED
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST
from surefoot.cli.doctor import doctor
from surefoot.core import machine, spaces
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, notify, require, warn
from surefoot.core.files import as_path
from surefoot.core.settings import parse, whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.deploy.viewer.play import play
from surefoot.envs import catalog, description
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder, plots
from surefoot.runs.config import Settings
from surefoot.runs.evaluation import MOST_SLOTS
from surefoot.runs.progress import printable
from surefoot.runs.training import resolve_for, train_from_settings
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
) -> None:
    settings = _with_options(_over_file(given, config_file), env_kwargs)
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
    env_kwargs: Sequence[str] = (),
    out: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> None:
    from surefoot.studies import tuning  # which imports Optuna

    settings = _with_options(_over_file(given, config_file), env_kwargs)
    flags = _with_options(given, env_kwargs)
    print(tuning.tune(settings, space, out, flags=flags, progress=not quiet, **options))


def _over_file(given: Settings, file: str | None) -> Settings:
    return config.merge({} if file is None else config.read_layer(Path(file)), given)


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


# The commands that take a trained policy.


def evaluate_run(
    run: str,
    best: bool,
    device: str,
    episodes: Any,
    json: bool,
    stochastic: bool,
    seed: Any,
    **world: Any,
) -> None:
    episodes = whole_number("episodes", episodes, 1)
    agent, settings = _open(run, best, device)
    with _env_to_play(settings, min(episodes, MOST_SLOTS), **world) as env:
        result = evaluate(agent, env, episodes, seed=seed, deterministic=not stochastic)
    if json:
        print(json_format.dumps({"mean": result.mean, "std": result.std, **vars(result)}))
        return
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


def play_run(run: str, best: bool, host: str, port: Any, seed: Any, **world: Any) -> None:
    require("viser", "play")  # before the slow part
    follower = Follower(run, best)
    with _env_to_play(follower.settings, 1, **world) as env:
        serving = {"host": host, "port": port, "title": f"{run} ({env.name})"}
        play(follower.agent, env, seed=seed, newer=follower.newer, **serving)


def film_run(
    run: str, best: bool, out: str | None, engine: str | None, env_kwargs: Any, **filming: Any
) -> None:
    agent, settings = _open(run, best)
    with _env_to_play(settings, 1, engine, env_kwargs) as env:
        print(f"Saved {record_video(agent, env, out or _beside(run, 'video.mp4'), **filming)}")


def export_run(run: str, best: bool, out: str | None) -> None:
    agent, _ = _open(run, best)
    print(f"Saved {export(agent, out or _beside(run, 'policy.onnx'))}")


class Follower:
    """The agent of a run folder or a checkpoint, and each that is saved in its place."""

    def __init__(self, run: str, best: bool) -> None:
        self._run, self._best, self._file = run, best, _policy_file(run, best)
        if as_path(run).is_dir() and not self._file.exists():
            folder.read_layer(as_path(run))  # which refuses a folder that is no run's
            notify(f"waiting for the run to save {self._file}. If it has stopped, resume it.")
            while not self._file.exists():
                time.sleep(0.2)
        self._seen = folder.file_version(self._file)
        self.agent, self.settings = _open(run, best)

    def newer(self) -> Agent | None:
        if (version := folder.file_version(self._file)) in (self._seen, None):
            return None
        self._seen = version
        try:
            agent, _ = _open(self._run, self._best)
            for kind in ("observation_space", "action_space"):
                if not spaces.same(getattr(agent, kind), getattr(self.agent, kind)):
                    raise CheckpointError(f"{self._file} now holds a policy of another {kind}.")
        except (SurefootError, OSError) as error:
            warn(f"The viewer goes on with the weights that it has. {error}")
            return None
        self.agent = agent
        return agent


def _open(run: str, best: bool, device: str = "cpu") -> tuple[Agent, Settings]:
    """The agent of a run folder or a checkpoint, and settings that describe its env."""
    path, file = as_path(run), _policy_file(run, best)
    if not path.is_dir():
        agent = load(file, device=device)
        saved = agent._training_state.describe_env()
        names = {"algorithm": type(agent).__name__, "task": saved["name"]}
        in_python = not description.can_rebuild(saved)
        return agent, {**saved["arguments"], **names, "made_in_python": in_python}
    stored = folder.read_layer(path)
    settings = build.resolve(stored)  # which also imports a user's own algorithm
    agent = load(file, device=device)
    try:
        folder.check_checkpoint(file, checkpoint.read(file), stored)
    except CheckpointError as error:
        warn(str(error))
    return agent, settings


def _env_to_play(
    settings: Settings,
    num_envs: int,
    engine: str | None,
    env_kwargs: list[str] | None,
    randomize: bool | None = None,
) -> Env:
    """The run's env on the CPU, as the flags change it. `--randomize` keeps a run's own draws."""
    settings = _with_options(settings, env_kwargs)
    changes: dict[str, Any] = {"engine": engine} if engine else {}
    if randomize is False or (randomize and not settings.get("randomize")):
        changes["randomize"] = randomize
    return build.build_env(
        settings, num_envs=num_envs, device="cpu", requires_grad=False, workers=None, **changes
    )


def _policy_file(run: str, best: bool) -> Path:
    path = as_path(run)
    return path / (folder.BEST if best else LATEST) if path.is_dir() else path


def _beside(run: str, name: str) -> Path:
    path = as_path(run)
    return path / name if path.is_dir() else path.with_name(name)


# The simulator's options.


def _with_options(settings: Settings, words: Sequence[str] | None) -> Settings:
    """The settings, with these `key=value` words and JSON objects among their `env_kwargs`."""
    options: dict[str, object] = {}
    for word in words or ():
        key, equals, text = (part.strip() for part in word.partition("="))
        if key.startswith("{") and isinstance(table := parse(word), dict):
            options |= table
        elif key.startswith("{") or not equals:
            raise ConfigError(f"--env-kwargs takes key=value words or a JSON object, not {word!r}.")
        elif re.fullmatch(r"[-+]?[\d.]+,[\d.,]+", text):
            raise ConfigError(
                f"{word} is ambiguous. Write a number without commas, like 9.81, a list like "
                "[9, 81], or text in quotes."
            )
        elif isinstance(value := parse(text), bool) and text.lower() != str(value).lower():
            options[key] = read_yes_or_no(text, key, settings)
        else:
            options[key] = value
    return config.merge(settings, {"env_kwargs": options})


def read_yes_or_no(word: str, option: str, settings: Settings) -> object:
    """A word such as `no` or `off` is a truth value, unless the task's option takes text."""
    task = str(settings.get("task"))
    maker: Any = gymnasium.registry[task].entry_point if task in gymnasium.registry else task
    with contextlib.suppress(ConfigError, KeyError, TypeError, ValueError):  # it declares nothing
        if isinstance(maker, str):
            maker = build.import_object(maker, settings.get("started_in"))
        declared = inspect.signature(maker).parameters[option]
        kind = inspect.formatannotation(declared.annotation)
        is_text = isinstance(declared.default, str) or "str" in kind or "Literal" in kind
        if is_text and "bool" not in kind:
            return word
    return parse(word)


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
