"""From a run's settings to its trained folder, as the command line does it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from surefoot.agents import distributed
from surefoot.bridge.host import resolve_device
from surefoot.core.errors import ConfigError
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.runs import experiment, folder, options, tables
from surefoot.runs.loggers.logger import Logger
from surefoot.runs.training import Callback, run_in_folder


def resolve_for(out: PathLike | None, given: Mapping[str, Tree]) -> dict[str, Tree]:
    """A command's settings. If it began its folder under a release's recipe, it keeps that one."""
    run = experiment.resolve(given)
    algorithm = experiment.algorithm_name(experiment.algorithm_of(run))
    replaced = tables.replaced_recipes(algorithm, run["task"])
    if out is None or not replaced:
        return run
    found = next((x for x in replaced if _began_under(x, as_path(out), given)), None)
    distributed.join(resolve_device(run["device"]))  # only rank 0 need see the folder
    return experiment.resolve(given, recipe=distributed.from_first(found))


def _began_under(recipe: Mapping[str, Tree], path: Path, given: Mapping[str, Tree]) -> bool:
    try:
        config = experiment.build_config(experiment.resolve(given, recipe=recipe))
        return folder.agrees_with(path, dataclasses.asdict(config))
    except ConfigError:  # if it is not this recipe's fault, `launch` reports it
        return False


def launch(
    run: Mapping[str, Tree],
    out: PathLike | None,
    *,
    save_every: float = 60,
    progress: bool = True,
    callback: Callback | None = None,
    loggers: Iterable[Logger] = (),
) -> tuple[Path, int]:
    """Train the run that resolved settings describe. Returns its folder and the steps reached."""
    if not tables.writable({"env_kwargs": run["env_kwargs"]}):
        raise ConfigError("TOML has no null, so env_kwargs cannot hold one. Leave it out.")
    agent = experiment.build_agent(run)
    with agent.env:
        # What the user typed, such as module:name, is what rebuilds the run.
        record = experiment.describe(agent, run["steps"]) | {"task": run["task"]}
        record |= {"algorithm": run["algorithm"]} if ":" in run["algorithm"] else {}
        record.pop("made_in_python", None)
        if ":" in run["algorithm"] + run["task"]:
            path = folder.fresh_path(run["algorithm"], run["task"]) if out is None else out
            record["started_in"] = seen_from(as_path(path), Path(run.get("started_in", ".")))
        recorded, more = options.apply(agent, run, None if out is None else as_path(out))
        more["loggers"] = [*more.get("loggers", ()), *loggers]
        record |= recorded
        path = run_in_folder(agent, record, out, callback, save_every, progress=progress, **more)
    return path, agent.steps


def seen_from(run: Path, project: Path) -> str:
    """The way from a run folder to its code. One that lies within the project moves with it."""
    run, project = run.resolve(), project.resolve()
    return Path(os.path.relpath(project, run) if project in run.parents else project).as_posix()
