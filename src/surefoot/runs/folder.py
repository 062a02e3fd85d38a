"""A run folder: who may write to it, and whether a run is the one that it holds."""

import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from surefoot.core.errors import CheckpointError
from surefoot.core.files import PARTIAL
from surefoot.engines import table
from surefoot.runs import tables

CONFIG, METRICS, CURVE = "config.toml", "metrics.csv", "curve.png"
BEST = "best.safetensors"
_LOCK = ".lock"

_MAY_CHANGE = ("steps", "device", "workers", "timeout")
"""A resumed run may differ from its folder's settings in these."""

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
            if others and not ((path / CONFIG).exists() and _is_a_runs(path)):
                raise CheckpointError(
                    f"{path} holds other files, such as {others[0].name}, and no run. Choose a "
                    "new or empty folder."
                )
            self._file = open(path / _LOCK, "a")
        except OSError as error:
            raise CheckpointError(
                f"{path} cannot be used as a run folder: {error.strerror}. Choose another path."
            ) from error
        if not _lock(self._file.fileno()):
            self._file.close()
            raise CheckpointError(
                f"Another process is training in {path}. Stop it first, or choose another folder."
            )
        for leftover in path.glob(PARTIAL):
            leftover.unlink()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def read_settings(path: Path) -> dict[str, Any]:
    if not (path / CONFIG).is_file():
        raise CheckpointError(f"{path} is not a run folder: it has no {CONFIG}. Check the path.")
    return tables.read(path / CONFIG)


def check_same_run(path: Path, run: Mapping[str, Any], unspecified: Iterable[str]) -> None:
    """Refuse to go on in a folder whose run has other settings, apart from those `unspecified`."""
    stored, wanted = _comparable(read_settings(path)), _comparable(run)
    # A setting that the folder lacks was added after its release, with a default that keeps it.
    keys = (stored.keys() & wanted.keys()).difference(_MAY_CHANGE, unspecified)
    differences = [key for key in wanted if key in keys and stored[key] != wanted[key]]
    if differences:
        listed = ", ".join(f"{k} is {stored[k]!r}, not {wanted[k]!r}" for k in differences[:3])
        raise CheckpointError(
            f"{path} holds a different run: its {listed}. Choose another folder, or go on with "
            f"that run by: surefoot resume {path}"
        )


def watching(run: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys that surely only watch this run. A user's algorithm may have settings so named."""
    return WATCHING if run.get("algorithm_owner") == "surefoot" else ()


def fresh_path(algorithm: str, task: str) -> Path:
    """The first of `runs/ppo-Ant-v5-1`, `runs/ppo-Ant-v5-2`, ... that does not exist."""
    stem = "-".join(name.rpartition(":")[2].replace("/", "-") for name in (algorithm.lower(), task))
    number = 1
    while (path := Path("runs", f"{stem}-{number}")).exists():
        number += 1
    return path


def _is_a_runs(path: Path) -> bool:
    """A user's own `config.toml` is not a run's, which always has these keys."""
    return {"algorithm", "task", "env_seed"} <= read_settings(path).keys()


def _comparable(run: Mapping[str, Any]) -> dict[str, Any]:
    plain = tomllib.loads(tables.dumps(run))
    return plain | ({"engine": table.named(plain["engine"]).family} if "engine" in plain else {})


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
