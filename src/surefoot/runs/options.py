"""Acts on the settings that are neither an algorithm's nor an env's: `experiment.OPTIONS`."""

from collections.abc import Mapping
from pathlib import Path

from surefoot.agents.agent import Agent, AnyAgent
from surefoot.checkpoints.content import LATEST
from surefoot.core import settings
from surefoot.core.tree import Tree
from surefoot.runs import experiment
from surefoot.runs.loggers.wandb import WandbLogger


def apply(
    agent: AnyAgent, run: Mapping[str, Tree], out: Path | None
) -> tuple[dict[str, Tree], dict[str, Tree]]:
    """Give a new run its warm start. Returns what to record, and arguments for `run_in_folder`."""
    given = experiment.options_in(run, type(agent))
    arguments = {key: value for key, value in given.items() if value not in (None, "none")}
    if "eval_every" in given.keys() - arguments.keys():  # switched off, as when resuming
        arguments.pop("eval_episodes", None)
    recorded: dict[str, Tree] = {
        key: settings.coerce(key, arguments.pop(key), str)
        for key in ("wandb", "init")
        if key in arguments
    }
    if "wandb" in recorded:
        arguments["loggers"] = [WandbLogger(recorded["wandb"])]
    if "init" in recorded and not (out and (out / LATEST).exists()):
        Agent.warm_start(agent, recorded["init"])  # an algorithm may have its own of that name
    return recorded, arguments
