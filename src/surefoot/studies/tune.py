"""`tune`: the search of `tuning.py`, as Python calls it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.agents.agent import Agent
from surefoot.core.files import PathLike
from surefoot.core.tree import Tree


@dataclass(frozen=True)
class Tuning:
    """What a search has found. Printed, it gives the table of its finalists."""

    best: dict[str, Any]
    """The winner's values of what was searched. It is empty while other processes search on."""
    folder: Path
    report: str

    def __str__(self) -> str:
        return self.report


def tune(
    algorithm: str | type[Agent[Any, Any]],
    task: object,
    space: Mapping[str, Tree] | PathLike,
    *,
    trials: int | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Tuning:
    """Search for good settings, in worker processes, as `surefoot tune` does.

    Args:
        algorithm: As for `build`.
        task: As for `build`.
        space: A dict or a TOML file. Each entry is a list of choices, or a range such as
            `{"low": 1e-4, "high": 1e-2, "log": True}`.
        trials: How many the study is to have in all. Calling this again goes on with it.
        out: The study's folder. By default one under `runs/`.
        **options: The settings that all trials share, as for `build`, and the command's other
            options: `budget`, `metric`, `minimize`, `prune`, `finalists`, `fresh_seeds`,
            `storage`, `jobs`, `save_every` and `progress`.
    """
    from surefoot.studies.tuning import search_for  # which imports Optuna

    own = {name: options.pop(name) for name in search_for.__kwdefaults__ or () if name in options}
    config = {"algorithm": algorithm, "task": task} | options
    return Tuning(*search_for(config, space, out, options, trials=trials, **own))
