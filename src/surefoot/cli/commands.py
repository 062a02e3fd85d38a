"""What each command does."""

import collections
import json as json_format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.agents.agent import Agent, state_of
from surefoot.agents.evaluation import evaluate
from surefoot.algorithms import SHIPPED
from surefoot.cli.doctor import doctor
from surefoot.cli.flags import read_env_kwargs
from surefoot.core import ranks
from surefoot.core.errors import ConfigError, notify
from surefoot.core.settings import whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.envs import catalog, description
from surefoot.envs.env import Env
from surefoot.runs import experiment, folder, options, plots, tables
from surefoot.runs.loading import LATEST, load
from surefoot.runs.progress import printable
from surefoot.runs.training import run_in_folder


def train(config: str | None = None, **flags: Any) -> None:
    if "env_kwargs" in flags:
        flags["env_kwargs"] = read_env_kwargs(flags["env_kwargs"])
    _train({} if config is None else tables.read(Path(config)), **flags)


def resume(run: str, **flags: Any) -> None:
    _train(folder.read_settings(Path(run)), out=run, **flags)


def _train(
    stored: dict[str, Any], out: Any = None, save_every: Any = 60, quiet: bool = False, **flags: Any
) -> None:
    run = experiment.resolve(stored, flags)
    agent = experiment.build_agent(run)
    with agent.env:
        # What the user typed, such as module:name, is what rebuilds the run.
        record = experiment.describe(agent, run["steps"]) | {"task": run["task"]}
        record |= {"algorithm": run["algorithm"]} if ":" in run["algorithm"] else {}
        record.pop("made_in_python", None)
        if not tables.writable({"env_kwargs": run["env_kwargs"]}):
            raise ConfigError("TOML has no null, so env_kwargs cannot hold one. Leave it out.")
        recorded, more = options.apply(agent, run, out and Path(out))
        record |= recorded
        path = run_in_folder(agent, record, out, None, save_every, progress=not quiet, **more)
    if not quiet and ranks.rank() == 0:
        print(f"Saved {path} at {agent.steps:,} steps. Its learning curve is {path / folder.CURVE}")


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
    agent, run = _open(**which)
    if randomize is False or (randomize and run.get("randomize") in (None, False, "none")):
        run["randomize"] = randomize
    with _env_to_play(run, min(episodes, 64), engine, env_kwargs) as env:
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
    agent, settings = _open(run, best, imports)
    with _env_to_play(settings, 1, engine, env_kwargs) as env:
        print(f"Saved {record_video(agent, env, out or _beside(run, 'video.mp4'), **filming)}")


def export_run(run: str, best: bool, imports: list[str], out: str | None) -> None:
    print(f"Saved {export(_open(run, best, imports)[0], out or _beside(run, 'policy.onnx'))}")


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


def _open(
    run: str, best: bool, imports: list[str], device: str = "cpu"
) -> tuple[Agent, dict[str, Any]]:
    """The agent of a run folder or a checkpoint, and the settings of its env."""
    for module in imports:
        experiment.import_module(module)
    path = Path(run)
    if path.is_dir():
        stored = folder.read_settings(path)
        settings = experiment.resolve(stored)  # also imports a user's own algorithm
        return load(path / (folder.BEST if best else LATEST), device=device), settings
    agent = load(path, device=device)
    saved = state_of(agent).training_env.describe()
    settings = {
        **saved["arguments"],
        "task": saved["name"],
        "made_in_python": not description.can_rebuild(saved),
    }
    return agent, {**settings, "env_seed": None, "device": "cpu"}


def _env_to_play(run: dict[str, Any], num_envs: int, engine: str | None, options: list[str]) -> Env:
    return experiment.build_env(
        run,
        num_envs=num_envs,
        engine=engine or run.get("engine", "auto"),
        device="cpu",
        requires_grad=False,
        workers=None,
        env_kwargs=run.get("env_kwargs", {}) | read_env_kwargs(options),
    )


def _beside(run: str, name: str) -> Path:
    return Path(run, name) if Path(run).is_dir() else Path(run).with_name(name)


COMMANDS: dict[str, Callable[..., int | None]] = {
    "train": train,
    "resume": resume,
    "eval": evaluate_run,
    "video": video,
    "export": export_run,
    "doctor": doctor,
    "plot": plot,
    "list": list_tasks,
}
