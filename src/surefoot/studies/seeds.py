"""`train_seeds`: a run for each seed, and the name of a folder for several runs."""

import collections
import itertools
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from surefoot.core import trust
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.runs import build, folder
from surefoot.runs.config import RunConfig, merge
from surefoot.studies.pool import Job, Pool

_MOST_SEEDS = 10_000


def train_seeds(
    config: Mapping[str, Tree],
    seeds: Iterable[int],
    out: PathLike | None = None,
    *,
    jobs: int = 1,
    save_every: float = 60.0,
    progress: bool = True,
) -> Path:
    """Train a run for each seed into `out/seed-N`, in worker processes, and return `out`.

    Calling it again finishes what is left. If a seed fails, the others go on, and the error is
    raised once they have finished.

    Args:
        config: What a `--config` file would hold: `algorithm`, `task`, `steps` and any settings.
            Your own algorithm or task is named as `file.py:name`, which the workers import.
        seeds: The seeds.
        out: By default a folder under `runs/` whose name follows from the settings.
        jobs: How many to train at a time. They share the cores.
        save_every: The seconds between checkpoints.
        progress: Show the runs' progress on standard error.
    """
    if not isinstance(config, Mapping):
        raise ConfigError(f"config must be a dict, with algorithm and task, not {config!r}.")
    if not isinstance(seeds, Iterable):
        raise ConfigError(f"seeds must be a list, such as range(5), not {seeds!r}.")
    numbers = read_seeds([seeds] if isinstance(seeds, str) else [str(seed) for seed in seeds])
    runs = {seed: merge(trust.given(config), {"seed": seed}) for seed in numbers}
    with Pool(min(whole_number("jobs", jobs, 1), len(numbers)), save_every, progress) as pool:
        first = build.resolve(runs[numbers[0]])
        build.build_config(first)  # so that a mistake is reported once, and at once
        path = study_folder(out, first, "seeds")
        todo = [Job(f"seed {x}", runs[x], first["steps"], path / f"seed-{x}") for x in numbers]
        # A mistake in the settings would be the same for every seed.
        waiting = itertools.takewhile(lambda _: all(x.outcome != "refused" for x in todo), todo)
        pool.run(waiting, f"{first['algorithm']} on {first['task']}", len(todo))
    if refused := [job for job in todo if job.outcome == "refused"]:
        raise ConfigError(refused[0].error)
    if failed := [job for job in todo if job.error]:
        cure = "Running this again tries them again"
        if failed[0].outcome == "unusable":
            cure += f", from the start if you first move {failed[0].out} away"
        raise SurefootError(
            f"{len(failed)} of {len(todo)} seeds failed ({', '.join(job.name for job in failed)}). "
            f"The first: {str(failed[0].error).rstrip('.')}. {cure}."
        )
    return path


def read_seeds(words: Sequence[str]) -> list[int]:
    """Seeds from words such as `0 1 2`, `0,1,2` or `0-4`."""
    seeds: list[int] = []
    for word in re.findall(r"[^\s,\[\]]+", " ".join(words)):
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < _MOST_SEEDS:
            raise ConfigError(
                f"seeds must be like 0 1 2, or a rising range like 0-4, not {word!r}."
            )
        seeds += range(int(span[1]), int(span[2] or span[1]) + 1)
    if not seeds:
        raise ConfigError("Name at least one seed, as in: --seeds 0-4")
    if twice := [seed for seed, count in collections.Counter(seeds).items() if count > 1]:
        raise ConfigError(f"The seed {twice[0]} is named twice, and would give one run. Drop one.")
    return seeds


def study_folder(out: PathLike | None, run: Mapping[str, Tree], kind: str, *more: object) -> Path:
    """The folder for several runs. By default its name follows from their settings and `more`.

    The same command finds its stored folder by that name, so what goes into it must not change.
    """
    if out is None:
        if "linear" in (run.get("lr_schedule"), run.get("clip_schedule")):
            run = {"schedule_steps": run["steps"], **run}
        incidental = RunConfig.names("seed", "incidental")
        essential = sorted((key, str(value)) for key, value in run.items() if key not in incidental)
        digest = zlib.crc32(repr((essential, run["steps"], more)).encode())
        out = Path("runs", f"{folder.stem(run['algorithm'], run['task'])}-{kind}-{digest:08x}")
    path = as_path(out)
    if folder.is_run(path) or path.is_file():
        what = "is a file" if path.is_file() else "holds a single run"
        raise CheckpointError(f"{path} {what}, and cannot hold several. Choose another folder.")
    return path
