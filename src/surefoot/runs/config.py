"""A run's settings, and the TOML files that hold them.

Settings are one flat table, which holds the keys of `RunConfig` and those of the algorithm's own
config. Recipes, `--config` files and flags are layers of that table, and a run's `config.toml` is
all of it. The command line's help is made from this file, so it imports no PyTorch.
"""

import contextlib
import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w

from surefoot.core import trust as trusting
from surefoot.core.errors import ConfigError
from surefoot.core.files import as_path, replacing
from surefoot.core.references import has_place
from surefoot.core.settings import DOTTED_THOUSANDS, coerce, field_types, read_setting

Settings = dict[str, Any]

Role = Literal["experiment", "seed", "incidental", "watching"]
"""What a change in a setting makes of a run.

- `experiment`: another experiment.
- `seed`: another run of the same experiment.
- `incidental`: the same run, for longer or on another machine.
- `watching`: the same training, evaluated or logged in another way.
"""

_ASSIGNMENT = r"^([ \t]*[\w-]+[ \t]*=[ \t]*)({})([ \t]*(#.*)?)$"
_BARE_COUNT = re.compile(_ASSIGNMENT.format(r"\d[\d_.]*[kKmMbB]"), re.M)
_DOTTED_COUNT = re.compile(_ASSIGNMENT.format(DOTTED_THOUSANDS.pattern), re.M)


def _field(
    default: Any,
    doc: str = "",
    metavar: str | None = None,
    role: Role = "experiment",
    *,
    env: bool = False,
    at_least: int | None = None,
) -> Any:
    """A field with a `metavar` becomes a flag. One of the `env` is an argument of `make`."""
    metadata = {"doc": doc, "metavar": metavar, "role": role, "env": env, "at_least": at_least}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(kw_only=True)
class RunConfig:
    """The settings of a run that are not its algorithm's. No algorithm may use their names."""

    algorithm: str
    task: str
    algorithm_owner: Literal["surefoot", "user"] | None = None
    """Tells a user's class from a shipped one of the same name."""
    config_class: str | None = None
    """The name of the config's class, where that is a subclass of the algorithm's own."""
    made_in_python: bool = False
    """The env or the networks were objects, which these settings cannot rebuild."""
    task_code: str | None = _field(None, role="incidental")
    """What to import for a task that a script gave as a class or a function, or had registered."""
    started_in: str | None = _field(None, role="incidental")
    """The folder in which to look for a user's code."""

    steps: int = _field(
        1_000_000, "env steps in all, such as 200k or 1e6", "N", "incidental", at_least=1
    )
    seed: int | None = _field(None, "by default a random one, which is recorded", "S", "seed")
    env_seed: int | None = _field(None, role="seed")
    """By default `seed`. Only a run's own `config.toml` has this key."""
    device: str = _field("cpu", "cpu, cuda, mps or auto", "D", "incidental")
    init: str | None = _field(None, "start from this run's or file's networks", "RUN")
    networks: str | None = _field(None, "a function that gives your own networks", "MODULE:NAME")
    transform: str | None = _field(None, "a function that wraps the env", "MODULE:NAME")

    num_envs: int = _field(1, "how many envs step together", "N", env=True)
    engine: str = _field(
        "auto", "auto, fastest, simd, native, serial, parallel or jax", "E", env=True
    )
    max_episode_steps: int | None = _field(None, "the step limit; -1 for none", "N", env=True)
    action_repeat: int = _field(1, "simulator steps an action", "N", env=True)
    action_mask: bool = _field(
        False, "take only legal actions; by default if the env says which", "BOOL", env=True
    )
    randomize: bool | None = _field(None, env=True)
    """It may also be a table of draws."""
    requires_grad: bool = _field(False, env=True)
    workers: int | None = _field(
        None, "processes, or native's threads", "N", "incidental", env=True
    )
    timeout: float = _field(
        120.0, "for a worker to answer (120)", "SECONDS", "incidental", env=True
    )
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, metadata={"env": True})

    eval_every: int | None = _field(
        None, "steps between evaluations, or none", "N", "watching", at_least=1
    )
    eval_episodes: int = _field(10, "episodes in an evaluation (10)", "N", "watching", at_least=1)
    wandb: str | None = _field(None, "also log to Weights & Biases", "PROJECT", "watching")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in ("randomize", "env_kwargs") and (
                isinstance(value, Mapping) or callable(value)
            ):
                continue  # `make` checks these
            if name == "device" and hasattr(value, "type"):  # a torch.device
                value = str(value)
            kind, at_least = field_types(RunConfig)[name], field.metadata.get("at_least")
            setattr(self, name, read_setting(name, value, kind, at_least=at_least))

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """The run's part of a table of settings, converted and checked."""
        if "algorithm" not in settings or "task" not in settings:
            raise ConfigError("Name an algorithm and a task, as in: surefoot train ppo CartPole-v1")
        return cls(**{name: settings[name] for name in cls.names() if name in settings})

    @classmethod
    def names(cls, *roles: Role) -> list[str]:
        """The settings that have one of these roles, or all of them."""
        role_of = {x.name: x.metadata.get("role", "experiment") for x in dataclasses.fields(cls)}
        return [name for name, role in role_of.items() if role in roles or not roles]

    @classmethod
    def env_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("env")]


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Each layer overrides those before it. In `env_kwargs` it does so option by option."""
    merged: Settings = {"env_kwargs": {}}
    for layer in layers:
        options = {} if layer.get("env_kwargs") is None else layer["env_kwargs"]
        if not isinstance(options, Mapping):
            raise ConfigError(f"env_kwargs must be a table of options, not {options!r}.")
        if "seed" in layer and "env_seed" in merged:
            merged["env_seed"] = None  # a new seed is a new seed for the env too
        if "algorithm" in layer:
            merged.pop("algorithm_owner", None)
        if "task" in layer:
            merged.pop("task_code", None)
        if has_place(layer):
            merged.pop("started_in", None)
        merged |= {**layer, "env_kwargs": {**merged["env_kwargs"], **options}}
    return merged


def seen_from(folder: Path, project: Path) -> str:
    """`started_in` for a file in `folder`. Within the project it is relative, so both can move."""
    folder, project = folder.resolve(), project.resolve()
    way = os.path.relpath(project, folder) if project in folder.parents else project
    return Path(way).as_posix()


def read_layer(path: Path, trust: bool = False) -> Settings:
    """Settings to build a run from. A relative `started_in` is taken from the file's folder.

    A file that a user wrote may name any code. One that a run or a study stored needs their trust.
    """
    layer, beside = read(path), as_path(path).parent
    if "started_in" in layer:
        folder = as_path(coerce("started_in", layer["started_in"], str))
        layer["started_in"] = str((as_path(path).resolve().parent / folder).resolve())
    is_stored = (
        layer.keys() & {"env_seed", "started_in"} or (beside / "checkpoint.safetensors").exists()
    )
    if is_stored and not trust:
        trusting.check(layer, path)
    return trusting.given(layer)


def read(path: Path) -> Settings:
    """Settings, whose names may be spelt with hyphens as their flags are."""
    table = read_as_written(path)
    for key in table:
        if "-" in key and key.replace("-", "_") in table:
            raise ConfigError(f"{path} sets both {key} and {key.replace('-', '_')}. Keep one.")
    return {key.replace("-", "_"): value for key, value in table.items()}


def read_as_written(path: Path) -> dict[str, Any]:
    """A TOML file, in which a count such as `1M` needs no quotes."""
    try:
        text = _BARE_COUNT.sub(r'\1"\2"\3', as_path(path).read_text("utf-8-sig"))
        table = tomllib.loads(text)
        # `100.000` stays text, since only its setting's type can say whether it is ambiguous.
        quoted = tomllib.loads(_DOTTED_COUNT.sub(r'\1"\2"\3', text))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Write lines like gamma = 0.99 or task = "Ant-v5".'
        ) from error
    return table | {key: quoted[key] for key in table if isinstance(table[key], float)}


def dumps(table: Mapping[str, Any]) -> str:
    """TOML has no null, so a setting that is None is written as "none"."""
    return tomli_w.dumps({key: "none" if value is None else value for key, value in table.items()})


def write(path: Path, table: Mapping[str, Any]) -> None:
    """A file that already says the same is left as it is, with any comments."""
    with contextlib.suppress(ConfigError):
        if read(path) == tomllib.loads(dumps(table)):
            return
    with replacing(path) as temporary:
        temporary.write_text(dumps(table), encoding="utf-8")


def writable(table: Mapping[str, Any] | None) -> bool:
    try:
        return table is not None and bool(dumps(table))
    except TypeError:
        return False
