"""Gymnasium's ids, and mends for other libraries' tasks that fail on current MuJoCo or JAX.

Workers of `parallel` build their envs here, so this imports no PyTorch.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import io
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from packaging.version import Version

from surefoot.core import references
from surefoot.core.errors import ConfigError, DependencyError, brief, how_to_install, suggest
from surefoot.core.users_code import is_users
from surefoot.envs.games import Game, is_game
from surefoot.envs.masking import MaskEntry


def gymnasium_spec(name: str) -> EnvSpec:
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
        extra = "" if robotics else f" Gymnasium-Robotics tasks need: {how_to_install('robotics')}"
        raise ConfigError(f"There is no task {name!r}. {hint}{extra}")
    return gym.registry[name]


def where_registered(name: object) -> str | None:
    """`file.py:id`, for an id that the user's script registers, or the module of its class does."""
    if not isinstance(name, str) or name not in gym.registry:
        return None
    home, entry = references.home_of("__main__"), gym.registry[name].entry_point
    script = Path(sys.modules["__main__"].__file__ or "").read_bytes() if home else b""
    if not re.search(rb"register\(\s*(id\s*=\s*)?.%b['\"]" % re.escape(name).encode(), script):
        module = entry.partition(":")[0] if isinstance(entry, str) else entry.__module__
        is_own = is_users(types.SimpleNamespace(__module__=module))
        home = references.home_of(module) if is_own else None
    return home and f"{home}:{name}"


def register_robotics() -> bool:
    """Register Gymnasium-Robotics' ids, and say whether it is installed."""
    if importlib.util.find_spec("gymnasium_robotics") is None:
        return False
    with contextlib.redirect_stderr(io.StringIO()):  # it prints release notes
        importlib.import_module("gymnasium_robotics")
    return True


def build_gymnasium(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> gym.Env:
    """One env. The step limit and the order of calls are ours to enforce."""
    bare = dataclasses.replace(spec, order_enforce=False, disable_env_checker=True)
    stock = str(spec.entry_point).startswith("gymnasium.envs.mujoco") and not (
        "xml_file" in env_kwargs or "xml_file" in spec.kwargs
    )
    if str(spec.entry_point).startswith("gymnasium_robotics."):
        register_robotics()  # quietly, which a worker has yet to do
        _mend_robotics()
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


def build_from(factory: Callable[[], Any], action_mask: bool) -> gym.Env:
    """One slot's env, or one group's."""
    if is_game(env := _build_mended(factory)):
        return Game(env, action_mask)
    return MaskEntry(env) if action_mask and isinstance(env, gym.Env) else env


def _build_mended(factory: Callable[[], gym.Env]) -> gym.Env:
    """A user's factory may itself be the first to import Gymnasium-Robotics."""
    mended = _mend_robotics.cache_info().currsize
    try:
        return factory()
    except AssertionError:
        if mended or "gymnasium_robotics" not in sys.modules:
            raise
        _mend_robotics()
        return factory()
    finally:
        if "gymnasium_robotics" in sys.modules:
            _mend_robotics()


# Each mend shows one module a library as it expects it, and no other code sees the difference.


@functools.cache
def _mend_robotics() -> None:
    """Gymnasium-Robotics asks whether a NumPy integer is among MuJoCo's joint types, which recent
    MuJoCo denies. Plain integers compare as it expects."""
    import mujoco

    kinds = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    joints = types.SimpleNamespace(**kinds)
    _show("gymnasium_robotics.utils.mujoco_utils", "mujoco", mjtJoint=joints)


@functools.cache
def mend_brax() -> None:
    """Brax's fluid forces, which its swimmer needs, give `clip` an argument that JAX renamed."""
    import jax.numpy as jnp

    rename = {"a_min": "min", "a_max": "max"}
    clip: Callable[..., object] = jnp.clip

    def either_clip(*args: object, **kwargs: object) -> object:
        return clip(*args, **{rename.get(name, name): value for name, value in kwargs.items()})

    _show("brax.fluid", "jp", clip=either_clip)


@functools.cache
def mend_playground() -> None:
    """Playground's reachers compare versions as text, by which 3.17 comes before 3.3."""
    import mujoco

    if Version(mujoco.__version__) >= Version("3.10") and mujoco.__version__ < "3.3":
        _show("mujoco_playground._src.dm_control_suite.reacher", "mujoco", __version__="3.9.0")


def _show(module: str, library: str, **changes: object) -> None:
    """Give `module`, under its name `library`, a copy of that library with `changes`."""
    names = vars(importlib.import_module(module))
    if library in names:
        names[library] = types.SimpleNamespace(**vars(names[library]) | changes)
