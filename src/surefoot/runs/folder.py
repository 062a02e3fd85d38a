"""A run folder: who may write to it, and whether a run is the one that it holds."""

import contextlib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.content import Checkpoint
from surefoot.core import files, settings
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.core.tree import Tree
from surefoot.engines import table
from surefoot.runs import tables

CONFIG, METRICS, CURVE = "config.toml", "metrics.csv", "curve.png"
BEST = "best.safetensors"
_LOCK = ".lock"
_OLDER_LEFTOVERS = (".*.[0-9]*.partial", ".tmp" + "[0-9A-Za-z]" * 6)
"""The temporary files of the first release, and of safetensors under it."""

_MAY_CHANGE = ("steps", "device", "workers", "timeout", "started_in")
"""A resumed run may differ from its folder's settings in these."""

SEEDS = ("seed", "env_seed")
INCIDENTAL = (*SEEDS, *_MAY_CHANGE)
"""Runs that differ only in these are seeds of one experiment."""

WATCHING = ("eval_every", "eval_episodes", "wandb")
"""Settings that change how a run is watched, and nothing in its training."""


class Claim:
    """The sole right to write to a run folder. The system takes it back if the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        path = self.path
        try:
            path.mkdir(parents=True, exist_ok=True)
            others = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
            if others and not (path / CONFIG).exists() and (path / _LOCK).exists():
                raise CheckpointError(
                    f"{path} has lost its {CONFIG}, and holds other files that starting again "
                    "would overwrite. Put the file back, or choose another folder."
                )
            if others and not is_run(path):
                raise CheckpointError(
                    f"{path} holds other files, such as {others[0].name}, and no run. Choose a "
                    f"new or empty folder. (A run's {CONFIG} sets algorithm, task and env_seed.)"
                )
            held = files.lock(path / _LOCK)
        except OSError as error:
            raise CheckpointError(
                f"{path} cannot be used as a run folder: {error.strerror}. Choose another path."
            ) from error
        if held is None:
            raise CheckpointError(
                f"Another process is training in {path}. Stop it first, or choose another folder."
            )
        self._release = held.release
        files.clear_leftovers(path)
        for pattern in _OLDER_LEFTOVERS if others else ():
            for leftover in filter(Path.is_file, path.glob(pattern)):
                leftover.unlink()
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()


def read_settings(path: Path) -> dict[str, Tree]:
    if not (files.as_path(path) / CONFIG).is_file():
        cure = "Check the path."
        if inner := sorted(path.glob(f"*/{CONFIG}")):
            cure = f"Name one, such as {inner[0].parent}, or repeat the command that made them all."
        raise CheckpointError(f"{path} is not a run folder: it has no {CONFIG}. {cure}")
    return tables.read(path / CONFIG)


def agrees_with(path: Path, some_settings: Mapping[str, Tree]) -> bool:
    """Whether it holds a run, and that run has these settings."""
    return is_run(path) and not _differences(read_settings(path), some_settings, ())


def check_same_run(path: Path, run: Mapping[str, Tree], unspecified: Iterable[str]) -> None:
    """Refuse to go on in a folder whose run has other settings, apart from those `unspecified`."""
    if listed := _differences(read_settings(path), run, unspecified):
        raise CheckpointError(
            f"{path} holds a different run: its {listed}. Choose another folder, or go on with "
            f"that run by: surefoot resume {path}"
        )


def check_own(file: Path, content: Checkpoint, run: Mapping[str, Tree]) -> None:
    """Refuse a checkpoint that did not come of these settings."""
    if listed := _differences(_settings_of(content, run), run, ["compile", *WATCHING]):
        raise CheckpointError(
            f"{file} is not of the run that {CONFIG} describes: its {listed}. If it was copied "
            f"in, put the run's own back. If {CONFIG} was edited, undo that: to go on under other "
            f"settings, start a new run with --init {file}"
        )


def check_best(path: Path, run: Mapping[str, Tree]) -> None:
    """Refuse a best policy that is not this run's, whose score the run would go on to trust."""
    if not (path / BEST).exists():
        return
    cure = "Or remove it, and the best is chosen anew from here on."
    try:
        content = checkpoint.read(path / BEST)
        check_own(path / BEST, content, run)
    except CheckpointError as error:
        raise CheckpointError(f"{str(error).rstrip('.')}. {cure}") from error
    if "best" not in content:
        raise CheckpointError(
            f"{path / BEST} has no score, so the run did not write it, and would overwrite it. "
            f"Move it elsewhere. {cure}"
        )


def watching(run: Mapping[str, Tree]) -> tuple[str, ...]:
    """The keys that surely only watch this run. A user's algorithm may have settings so named."""
    return WATCHING if run.get("algorithm_owner") == "surefoot" else ()


def fresh_path(algorithm: str, task: str) -> Path:
    """The first of `runs/ppo-Ant-v5-1`, `runs/ppo-Ant-v5-2`, ... that does not exist."""
    number = 1
    while (path := Path("runs", f"{stem(algorithm, task)}-{number}")).exists():
        number += 1
    return path


def stem(algorithm: str, task: str) -> str:
    return "-".join(name.rpartition(":")[2].replace("/", "-") for name in (algorithm.lower(), task))


def runs_in(path: Path) -> list[Path]:
    """The run folders at any depth within a folder, or the folder itself."""
    if is_run(path):
        return [path]
    found = [file.parent for file in sorted(path.glob(f"*/**/{CONFIG}")) if is_run(file.parent)]
    if not found:
        raise CheckpointError(f"{path} is not a run folder, and holds none. Check the path.")
    return found


def is_run(path: Path) -> bool:
    """A user's own `config.toml` is not a run's, which always has these keys."""
    keys = {"algorithm", "task", "env_seed"}
    return (path / CONFIG).is_file() and keys <= read_settings(path).keys()


def _settings_of(content: Checkpoint, run: Mapping[str, Tree]) -> dict[str, Tree]:
    """Those that a checkpoint was trained under, as far as it tells."""
    if recorded := content.get("run"):
        return tomllib.loads(recorded)
    found = {"algorithm": content["agent"].lower(), "task": content["env"]["name"]}
    found = {key: name for key, name in found.items() if ":" not in run[key]}
    arguments = content["env"]["arguments"]
    found |= arguments if tables.writable(arguments) else {}
    return found | {"seed": content["seed"]} | content["config"]


def _differences(one: Mapping[str, Tree], other: Mapping[str, Tree], free: Iterable[str]) -> str:
    one, other = _comparable(one), _comparable(other)
    # A setting that one lacks was added after its release, with a default that keeps it.
    keys = (one.keys() & other.keys()).difference(_MAY_CHANGE, free)
    differing = [key for key in other if key in keys and not _same(one[key], other[key])]
    return ", ".join(f"{key} is {one[key]!r}, not {other[key]!r}" for key in differing[:3])


def _same(one: Tree, other: Tree) -> bool:
    """Either may be spelt as a person would, such as `"1k"`."""
    for typed, value in ((one, other), (other, one)):
        if isinstance(typed, str) and isinstance(value, (int, float)):
            with contextlib.suppress(ConfigError):
                return settings.coerce("", typed, type(value)) == value
    return one == other or repr(one) == repr(other)  # NaN is not equal to itself


def _comparable(run: Mapping[str, Tree]) -> dict[str, Tree]:
    plain = tomllib.loads(tables.dumps(run))
    return plain | ({"engine": table.named(plain["engine"]).family} if "engine" in plain else {})
