"""A run folder: its files, who may write to it, and whether a run is the one that it holds."""

import contextlib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST, Checkpoint
from surefoot.core import files, machine
from surefoot.core.errors import CheckpointError, ConfigError, notify
from surefoot.core.references import named
from surefoot.core.settings import coerce
from surefoot.envs import table
from surefoot.envs.description import without_folders
from surefoot.runs import config, migrations
from surefoot.runs.config import RunConfig, Settings

CONFIG, METRICS, CURVE, BEST = "config.toml", "metrics.csv", "curve.png", "best.safetensors"
METRICS_LOG = ".metrics.jsonl"
RECIPE = ".recipe.toml"
"""The recipe that the run began with, which a later release may have changed."""
_LOCK = ".lock"


def is_run(path: Path) -> bool:
    """A user's own `config.toml` is not a run's, which always has these keys."""
    keys = {"algorithm", "task", "env_seed"}
    return (path / CONFIG).is_file() and keys <= read_settings(path).keys()


def runs_in(path: Path) -> list[Path]:
    """The run folders at any depth within a folder, or the folder itself."""
    if is_run(path):
        return [path]
    found = [file.parent for file in sorted(path.glob(f"*/**/{CONFIG}")) if is_run(file.parent)]
    if not found:
        raise CheckpointError(f"{path} is not a run folder, and holds none. Check the path.")
    return found


def read_settings(path: Path) -> Settings:
    if not (files.as_path(path) / CONFIG).is_file():
        cure = "Check the path."
        if inner := sorted(path.glob(f"*/{CONFIG}")):
            cure = f"Name one, such as {inner[0].parent}, or repeat the command that made them all."
        raise CheckpointError(f"{path} is not a run folder: it has no {CONFIG}. {cure}")
    return config.read(path / CONFIG)


def read_layer(path: Path, trust: bool = False) -> Settings:
    """The settings from which to build a stored run again."""
    if lacking := [key for key in ("algorithm", "task") if key not in read_settings(path)]:
        raise ConfigError(f"{path / CONFIG} has no {lacking[0]}. Put that line back.")
    layer = config.read_layer(path / CONFIG, trust) | migrations.settings_meant(path / LATEST)
    return migrations.with_owner(layer)


def own_recipe(path: Path, given: Mapping[str, Any], shipped: Settings) -> Settings:
    """The recipe and the engine of the run in this folder, if it is the one that `given` names."""
    stored = read_settings(path) if is_run(path) else {}
    if any(str(stored.get(key)).lower() != given[key].lower() for key in ("algorithm", "task")):
        return shipped
    if (path / RECIPE).exists():
        shipped = config.read(path / RECIPE)
    elif listed := _contrast(stored, shipped, ignored=given):
        notify(f"{path} keeps its own settings where the recipe differs: {listed}.")
        shipped = migrations.recipe_of(stored, shipped)
    kept = {"engine": stored["engine"], "action_mask": stored.get("action_mask", False)}
    return shipped | migrations.settings_meant(path / LATEST) | kept


def fresh_path(algorithm: str, task: str) -> Path:
    """The first of `runs/ppo-Ant-v5-1`, `runs/ppo-Ant-v5-2`, ... that does not exist."""
    number = 1
    while (path := Path("runs", f"{stem(algorithm, task)}-{number}")).exists():
        number += 1
    return path


def stem(algorithm: str, task: str) -> str:
    names = algorithm.lower(), named(task)
    return "-".join(name.rpartition(":")[2].replace("/", "-") for name in names)


def file_version(file: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file is written or replaced. It is None while there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The sole right to write to a run folder. The system takes it back if the process dies."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        _check_empty_or_run(path)
        lock = files.lock(path / _LOCK)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be used as a run folder: {error.strerror}. Choose another path."
        ) from error
    if lock is None:
        raise CheckpointError(
            f"Another process is training in {path}. Stop it first, or choose another folder."
        )
    try:
        files.clear_leftovers(path)
        yield
    finally:
        lock.release()


def _check_empty_or_run(path: Path) -> None:
    visible = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    if visible and not is_run(path):
        raise CheckpointError(
            f"{path} holds other files, such as {visible[0].name}, and no run. Choose a new or "
            f"empty folder. If it was a run's, put back the {CONFIG} that the run wrote."
        )


@contextlib.contextmanager
def explaining_a_full_disk(path: Path, way_on: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} could not be written ({error.strerror}). What it had saved is intact. Free "
            f"some disk space, then {way_on}"
        ) from error


def find_resume(
    path: Path, run: Settings, unspecified: list[str], has_history: bool
) -> tuple[Settings, Checkpoint | None]:
    """The settings to record, and the folder's checkpoint if it has one. Another run is refused.

    The settings that are `unspecified` are taken from the folder. An agent that `has_history` may
    have the config that the run has come to, in place of the one that it began with.
    """
    if not (path / CONFIG).exists():
        return run, None
    stored = read_settings(path) | migrations.settings_meant(path / LATEST)
    content = checkpoint.read(path / LATEST) if (path / LATEST).exists() else None
    if content and has_history:
        unspecified = unspecified + [x for x, y in content["config"].items() if run.get(x) == y]
    if listed := _contrast(stored, run, unspecified, content):
        raise CheckpointError(
            f"{path} holds a different run: its {listed}. Choose another folder, or go on with "
            f"that run by: surefoot resume {files.quoted(path)}"
        )
    if content is None:
        if (path / BEST).exists():
            raise CheckpointError(
                f"{path} has lost its {LATEST}, and starting again would overwrite its results. "
                "Put the file back, or choose another folder."
            )
        return run, None
    if "init" in run and "init" not in stored:
        raise CheckpointError(
            f"{path} holds a different run, which did not start from {run['init']}. Choose a "
            "new folder for the fine-tuned run."
        )
    run = run | {key: stored[key] for key in [*unspecified, "init"] if key in stored}
    check_checkpoint(path / LATEST, content, run)
    _check_ranks(path, content)
    _check_best(path, run)
    return run, content


def check_checkpoint(file: Path, content: Checkpoint, run: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that was not trained under these settings."""
    recorded = content["run"]
    own = tomllib.loads(recorded) if recorded else migrations.settings_of(content, run)
    if listed := _contrast(own, run, ["compile"], content):
        raise CheckpointError(
            f"{file} is not of the run that {CONFIG} describes: its {listed}. If it was copied "
            f"in, put the run's own back. If {CONFIG} was edited, undo that: to go on under other "
            f"settings, start a new run with --init {files.quoted(file)}"
        )


def ways_on(path: Path) -> str:
    """How to go on from a run that cannot be resumed."""
    return (
        f"start a new run from its policy with --init {files.quoted(path)}. Or keep its whole "
        f"training state in a new folder: sf.train(sf.load({str(path)!r}, env), steps, new_folder)"
    )


def _check_ranks(path: Path, content: Checkpoint) -> None:
    """Each process has its own envs and replay buffer, and their number sets the batch size."""
    if content["training"] is None:
        raise CheckpointError(
            f"{path / LATEST} holds a policy alone, which cannot be resumed. Put the run's own "
            f"checkpoint back, or start a new run from it with --init {files.quoted(path)}"
        )
    ranks, now = len(content["training"]), machine.world_size()
    if ranks > now:
        raise CheckpointError(
            f"{path} was trained by {ranks} processes, and with {now} the state of the others "
            f"would be lost. Use as many as before, or {ways_on(path)}"
        )
    if ranks < now:
        notify(f"{path} goes on with {now} processes in place of {ranks}, and so larger batches.")


def _check_best(path: Path, run: Mapping[str, Any]) -> None:
    """Refuse a best policy that is not this run's, whose score the run would go on to trust."""
    if not (path / BEST).exists():
        return
    cure = "Or remove it, and the best is chosen anew from here on."
    try:
        content = checkpoint.read(path / BEST)
        check_checkpoint(path / BEST, content, run)
    except CheckpointError as error:
        raise CheckpointError(f"{str(error).rstrip('.')}. {cure}") from error
    if "best" not in content:
        raise CheckpointError(
            f"{path / BEST} has no score, so the run did not write it, and would overwrite it. "
            f"Move it elsewhere. {cure}"
        )


def differences(one: Settings, other: Settings, ignored: Iterable[str]) -> list[str]:
    """The keys that make two runs of these settings, which are as TOML gives them back."""
    # A setting that one lacks was added after its release, with a default that changes nothing.
    unequal = [key for key in other if key in one and one[key] != other[key]]
    free = {*RunConfig.names("incidental", "watching"), *ignored}
    return [key for key in unequal if key not in free and not _same(key, one[key], other[key])]


def _contrast(
    one: Mapping[str, Any],
    other: Mapping[str, Any],
    ignored: Iterable[str],
    content: Checkpoint | None = None,
) -> str:
    """The first few differences, in words. It is empty if there are none.

    If a checkpoint's `content` knows its files by what they hold, they may have moved.
    """
    one, other = tomllib.loads(config.dumps(one)), tomllib.loads(config.dumps(other))
    pair = without_folders([one, other]) if content and content["env"]["world"] else [one, other]
    keys = differences(pair[0], pair[1], ignored)[:3]
    return ", ".join(f"{key} is {one[key]!r}, not {other[key]!r}" for key in keys)


def _same(key: str, one: Any, other: Any) -> bool:
    """Whether unequal values mean the same. One may be spelt as a person would, as `"1k"`."""
    if key == "engine":  # those of a family share their states
        return table.family(one) == table.family(other)
    for text, number in ((one, other), (other, one)):
        if isinstance(text, str) and isinstance(number, (int, float)):
            with contextlib.suppress(ConfigError):
                return bool(coerce("", text, type(number)) == number)
    return repr(one) == repr(other)  # NaN is not equal to itself
