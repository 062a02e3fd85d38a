"""Settings that Python gives as objects, such as a class for a task, and how a run records them.

An object stands in the settings as its name, which carries it along, to a worker too. If it can be
imported, `config.toml` says from where, so that the command line can build the run again.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from torch import nn

from surefoot.bridge.host import CPU
from surefoot.core import references, seeding, trust
from surefoot.core.errors import ConfigError
from surefoot.core.files import as_path
from surefoot.core.objects import layers_of
from surefoot.core.users_code import is_users
from surefoot.envs import upstream
from surefoot.envs.arguments import name_of
from surefoot.envs.env import Env
from surefoot.nn.streams import Stream
from surefoot.runs.config import RunConfig, Settings

ARGUMENTS = ("teacher", "demonstrations")
"""Settings that name a file. An object in that place goes to the algorithm's constructor."""


class Object(str):
    value: Any
    code: str | None
    """The name that imports it, if there is one."""


def as_words(settings: Mapping[str, Any]) -> Settings:
    """A user's own settings, with a name in the place of each object."""
    words = dict(settings)
    for key in {"algorithm", "task", "networks", "transform", *ARGUMENTS}.intersection(words):
        if isinstance(value := words[key], os.PathLike):
            words[key] = os.fspath(value)
        elif not isinstance(value, str | None):
            name = words[key] = Object(name_of(value).strip("<>"))
            name.value, name.code = value, references.where(value)
    if type(task := words.get("task")) is str and (code := upstream.where_registered(task)):
        words.setdefault("task_code", code)
    return trust.given(words)


def value_of(name: str | None) -> Any:
    """The object that a setting stands for. Importing it starts no training."""
    if name is None or isinstance(name, Object):
        return getattr(name, "value", None)
    if not references.names_code(name):
        raise ConfigError(f"{name!r} names no code. Write module:name, or path/to/file.py:name.")
    with references.definitions_only(name):
        return references.load(name)


def task_of(run: RunConfig) -> Any:
    """The run's task, as `make` takes it."""
    if isinstance(run.task, Object):
        return run.task.value
    if run.made_in_python:
        raise ConfigError(
            f"This run's env ({run.task}), networks or transform were built in Python, so settings "
            "cannot rebuild them. Use the script that made the run: surefoot.train resumes it. The "
            "command line can follow a class or a function that is defined at the top of a file."
        )
    if run.task_code and references.names_object(run.task_code):
        return value_of(run.task_code)
    if run.task_code and run.task not in gym.registry:
        value_of(run.task_code)  # which registers it
    if references.names_robot(run.task):
        if not (file := Path(run.started_in or ".").absolute() / as_path(run.task)).is_file():
            cure = "Put it back, or edit the run's task." if run.started_in else "Check the path."
            raise ConfigError(f"There is no robot's file at {file}. {cure}")
        return str(file)
    return references.load(run.task) if ":" in run.task else run.task


def arguments_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x.value for key in ARGUMENTS if isinstance(x := settings.get(key), Object)}


def networks_of(run: RunConfig) -> Any:
    """A function makes them anew for each run, from that run's seed."""
    if not callable(found := value_of(run.networks)) or isinstance(found, nn.Module):
        return found
    with Stream(seeding.derive(seeding.resolve(run.seed), "own networks"), CPU):
        return found()


def transformed(env: Env, transform: Callable[[Env], Env]) -> Env:
    """A second such env can be made to evaluate in, unless it would lack a transform's state."""
    if not isinstance(wrapped := transform(env) if callable(transform) else None, Env):
        raise ConfigError("transform must take an env and return one, such as a FrameStack of it.")
    kinds = [type(layer) for layer in layers_of(wrapped)[1:]]
    keeps_state = any(is_users(kind.step) or is_users(kind.state_dict) for kind in kinds)
    if (clone := env._spec.clone) and not keeps_state:
        wrapped._spec = dataclasses.replace(
            wrapped._spec, clone=lambda n, **changes: transformed(clone(n, **changes), transform)
        )
    return wrapped


def code_of(run: RunConfig) -> dict[str, str | None]:
    """The settings that import the run's objects. None is for one that cannot be imported."""
    found = {"task_code": run.task if isinstance(run.task, Object) else run.task_code}
    found |= {"networks": run.networks, "transform": run.transform}
    code = {key: x.code if isinstance(x, Object) else x for key, x in found.items() if x}
    return {key: name and _within(name, run.started_in) for key, name in code.items()}


def _within(name: str, project: str | None) -> str:
    """A file of the project is named from there, so that the project can move."""
    file, _, attribute = name.rpartition(":")
    with contextlib.suppress(ValueError):
        file = Path(file).relative_to(Path(project or ".").resolve()).as_posix()
    return f"{file}:{attribute}"
