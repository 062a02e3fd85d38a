"""From the RUN of a command to its agent, its settings and an env to play in."""

from pathlib import Path
from typing import Any

from surefoot.agents.agent import Agent, state_of
from surefoot.agents.loading import LATEST, load
from surefoot.checkpoints import file as checkpoint
from surefoot.cli.flags import read_env_kwargs
from surefoot.core.errors import CheckpointError, ConfigError, warn
from surefoot.core.files import as_path
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.runs import experiment, folder
from surefoot.runs.imports import import_module


def settings_in(run: Path) -> dict[str, Any]:
    lacking = [key for key in ("algorithm", "task") if key not in folder.read_settings(run)]
    if lacking:
        raise ConfigError(f"{run / folder.CONFIG} has no {lacking[0]}. Put that line back.")
    return experiment.read_config(run / folder.CONFIG)


def policy_file(run: str, best: bool) -> Path:
    path = as_path(run)
    return path / (folder.BEST if best else LATEST) if path.is_dir() else path


def open_policy(
    run: str, best: bool, imports: list[str], device: str = "cpu"
) -> tuple[Agent, dict[str, Any]]:
    """The agent of a run folder or a checkpoint, and the settings of its env."""
    for module in imports:
        import_module(module)
    path = as_path(run)
    if path.is_dir():
        stored = settings_in(path)
        settings = experiment.resolve(stored)  # also imports a user's own algorithm
        file = policy_file(run, best)
        agent = load(file, device=device)
        try:
            folder.check_own(file, checkpoint.read(file), stored)
        except CheckpointError as error:
            warn(str(error))
        return agent, settings
    agent = load(path, device=device)
    saved = state_of(agent).training_env.describe()
    settings = {
        **saved["arguments"],
        "task": saved["name"],
        "made_in_python": not description.can_rebuild(saved),
    }
    return agent, {**settings, "env_seed": None, "device": "cpu"}


def env_to_play(
    run: dict[str, Any],
    num_envs: int,
    engine: str | None,
    options: list[str],
    randomize: bool | None = None,
) -> Env:
    if randomize is False or (randomize and run.get("randomize") in (None, False, "none")):
        run = {**run, "randomize": randomize}
    return experiment.build_env(
        run,
        num_envs=num_envs,
        engine=engine or run.get("engine", "auto"),
        device="cpu",
        requires_grad=False,
        workers=None,
        env_kwargs=run.get("env_kwargs", {}) | read_env_kwargs(options, run),
    )
