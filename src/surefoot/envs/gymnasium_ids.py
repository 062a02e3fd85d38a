"""Gymnasium ids: finding them, and building one env without Gymnasium's per-step wrappers."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from surefoot.core.errors import ConfigError, DependencyError, brief, suggest
from surefoot.envs import upstream


def find(name: str) -> EnvSpec:
    """The spec of an id, or of `module:id`. Gymnasium-Robotics registers its ids on demand."""
    module, _, name = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ConfigError(f"The module {module!r} cannot be imported: {error}.") from error
    robotics = name in gym.registry or register_robotics()
    if name not in gym.registry:
        newest = [known for known in gym.registry if known.lower().startswith(f"{name.lower()}-v")]
        hint = suggest(name, newest[-1:] or gym.registry, "`surefoot list` shows the known tasks.")
        extra = "" if robotics else ' Gymnasium-Robotics tasks need: pip install ".[robotics]"'
        raise ConfigError(f"There is no task {name!r}. {hint}{extra}")
    return gym.registry[name]


def register_robotics() -> bool:
    """Register Gymnasium-Robotics' ids, and say whether it is installed."""
    if importlib.util.find_spec("gymnasium_robotics") is None:
        return False
    with contextlib.redirect_stderr(io.StringIO()):  # it prints release notes
        importlib.import_module("gymnasium_robotics")
    return True


def lacks(spec: EnvSpec) -> str | None:
    """Why the code of an env cannot be imported here, if it cannot."""
    try:
        if isinstance(spec.entry_point, str):
            with contextlib.redirect_stdout(io.StringIO()):  # pygame says hello
                load_env_creator(spec.entry_point)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        return " ".join(str(error).split())
    return None


def build(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> gym.Env:
    """One env. The step limit and the order of calls are ours to enforce."""
    bare = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
    stock = str(spec.entry_point).startswith("gymnasium.envs.mujoco") and not (
        "xml_file" in env_kwargs or "xml_file" in spec.kwargs
    )
    if str(spec.entry_point).startswith("gymnasium_robotics."):
        register_robotics()  # quietly, which a worker has yet to do
        upstream.mend_robotics()
    try:
        with _silent_mujoco() if stock else contextlib.nullcontext():
            return gym.make(bare, max_episode_steps=-1, **env_kwargs)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise DependencyError(f"{spec.id} cannot be built: {brief(error)}") from error
    except (TypeError, ValueError, OSError) as error:
        if not env_kwargs:
            raise
        raise ConfigError(
            f"{spec.id} cannot be built with the env_kwargs {dict(env_kwargs)}: "
            f"{_misspelt(spec, env_kwargs, error) or brief(error)}"
        ) from error


def _misspelt(spec: EnvSpec, env_kwargs: Mapping[str, Any], error: Exception) -> str | None:
    for name in env_kwargs:
        if f"unexpected keyword argument '{name}'" in str(error):
            entry: Any = spec.entry_point
            known = inspect.signature(entry if callable(entry) else load_env_creator(entry))
            return f"it has no option {name!r}. {suggest(name, known.parameters)}"
    return None


@contextlib.contextmanager
def _silent_mujoco() -> Iterator[None]:
    """Gymnasium's own models use deprecated attributes, which its users cannot mend."""
    import mujoco

    usual, silent = mujoco.MjLogConfig.get(), mujoco.MjLogConfig.get()
    silent.logto_console = silent.logto_file = False
    silent.set()
    try:
        yield
    finally:
        usual.set()
