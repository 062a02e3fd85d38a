"""The tasks that have names: the list of all, and those of Surefoot, Brax and Playground."""

import contextlib
import importlib
import inspect
import io
import subprocess
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from surefoot.bridge.jax_setup import import_simulator, installed, quietly, version_conflict
from surefoot.core.errors import ConfigError, DependencyError, brief, how_to_install, suggest
from surefoot.core.references import names_robot
from surefoot.envs import upstream
from surefoot.envs.table import Kind, running
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

_SHIPPED = {
    # name: (its module in `surefoot.robots`, its robot in Menagerie)
    "surefoot/Barkour": ("barkour_v0", None),
    "surefoot/BarkourVB": ("shipped", "google_barkour_vb"),
    "surefoot/G1": ("shipped", "unitree_g1"),
    "surefoot/G1Imitate": ("shipped", "unitree_g1"),
    "surefoot/Go1": ("shipped", "unitree_go1"),
    "surefoot/Go1GetUp": ("shipped", "unitree_go1"),
    "surefoot/Go1Rough": ("shipped", "unitree_go1"),
    "surefoot/PandaLift": ("shipped", "franka_emika_panda"),
}
BRAX_BACKENDS = ("generalized", "spring", "positional", "mjx")


class Entry(NamedTuple):
    engines: tuple[str, ...]
    lacks: str | None
    """What keeps it from starting on this machine, if anything."""


def tasks() -> dict[str, tuple[str, ...]]:
    """Each name that `make` can start here, with its engines."""
    return {name: entry.engines for name, entry in entries().items() if not entry.lacks}


def entries() -> dict[str, Entry]:
    """Each name that the installed packages know, in its newest version."""
    found = {name: Entry(_engines(Kind.TASK), _robot_lacks(x)) for name, (_, x) in _SHIPPED.items()}
    upstream.register_robotics()
    by_age = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
    newest = {(spec.namespace, spec.name): spec for spec in by_age}
    for spec in sorted(newest.values(), key=lambda spec: spec.id):
        if spec.namespace not in ("phys2d", "tabular") and not spec.id.startswith("GymV2"):
            kind = Kind.GYMNASIUM if gymnasium_v5.obstacle(spec, {}) else Kind.V5
            found[spec.id] = Entry(_engines(kind), _gymnasium_lacks(spec))
    for family in ("brax", "playground"):
        with contextlib.suppress(DependencyError):
            for name in jax_names(family):
                lacks = _jax_lacks(family, name)
                found[f"{family}/{name}"] = Entry(_engines(Kind.JAX_ENV), lacks)
    return found


def shipped_task(name: str) -> Callable[..., Task]:
    if names_robot(name):
        return _robots("joystick").Joystick
    if name not in _SHIPPED:
        raise ConfigError(f"There is no task {name!r}. {suggest(name, _SHIPPED)}")
    return getattr(_robots(_SHIPPED[name][0]), name.removeprefix("surefoot/"))


def defaults_of(source: Any) -> dict[str, Any]:
    """The defaults of a source's options, as far as it declares them."""
    maker, registered = source[0] if isinstance(source, list | tuple) and source else source, {}
    family, _, name = source.partition("/") if isinstance(source, str) else ("", "", "")
    family = "surefoot" if names_robot(source) else family
    if family == "playground" and name in jax_names(family):
        return import_simulator("mujoco_playground").registry.get_default_config(name).to_dict()
    if family == "brax":
        maker = import_simulator("brax.envs")._envs.get(name)
    elif family == "surefoot":
        maker = shipped_task(source)
    elif family not in ("", "playground") and not _gymnasium_lacks(
        spec := upstream.gymnasium_spec(source)
    ):
        maker, registered = spec.entry_point, spec.kwargs
        maker = load_env_creator(maker) if isinstance(maker, str) else maker
    defaults = {}
    # A class may pass its `**kwargs` on to those above it.
    maker = type(maker) if isinstance(maker, Task) else maker
    for function in reversed(getattr(maker, "__mro__", [maker])):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            for x in inspect.signature(function).parameters.values():
                is_choice = "Literal" in str(x.annotation) and "float" not in str(x.annotation)
                is_text = x.annotation in (str, str | None) or is_choice
                is_open = x.default is x.empty or str in typing.get_args(x.annotation)
                defaults[x.name] = "" if is_text else None if is_open else x.default
    return defaults | registered


def jax_names(family: str) -> list[str]:
    if family == "brax":
        return sorted(import_simulator("brax.envs")._envs)
    return sorted(import_simulator("mujoco_playground", "playground").registry.ALL_ENVS)


def build_jax_env(source: str, env_kwargs: Mapping[str, Any]) -> Any:
    family, _, name = source.partition("/")
    if name not in jax_names(family):
        known = [f"{family}/{other}" for other in jax_names(family)]
        hint = suggest(source, known, "See `surefoot list`.")
        raise ConfigError(f"There is no task {source!r}. {hint}")
    try:
        with quietly():
            return _brax(name, env_kwargs) if family == "brax" else _playground(name, env_kwargs)
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        if not env_kwargs or isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{source} cannot be built with the env_kwargs {dict(env_kwargs)}: {brief(error)}"
        ) from error


def default_randomization(source: str) -> Any:
    """The function that Playground randomizes a task with, or True if there is none."""
    family, _, name = source.partition("/")
    if family != "playground":
        return True
    with quietly():
        return import_simulator("mujoco_playground").registry.get_domain_randomizer(name) or True


def _menagerie() -> Path:
    return Path(import_simulator("mujoco_playground._src.mjx_env").MENAGERIE_PATH)


def _brax(name: str, env_kwargs: Mapping[str, Any]) -> Any:
    backend = env_kwargs.get("backend", BRAX_BACKENDS[0])
    if backend not in BRAX_BACKENDS:
        raise ConfigError(f"Brax has no backend {backend!r}. {suggest(backend, BRAX_BACKENDS)}")
    upstream.mend_brax()
    return import_simulator("brax.envs").get_environment(name, **env_kwargs)


def _playground(name: str, env_kwargs: Mapping[str, Any]) -> Any:
    registry = import_simulator("mujoco_playground", "playground").registry
    upstream.mend_playground()
    config = registry.get_default_config(name)
    if "impl" in config:
        config.impl = "jax"  # Warp, the default, has no gradients and needs a GPU
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return registry.load(name, config, dict(env_kwargs))
    except (subprocess.CalledProcessError, OSError) as error:
        raise DependencyError(
            f"playground/{name} needs the MuJoCo Menagerie's models, and they could not be fetched "
            f"({brief(error)}). Run once with git and a network, or copy that repository to "
            f"{_menagerie()}. The DM Control tasks need no download."
        ) from error


def _robots(module: str) -> ModuleType:
    """They are built on this layer, so they are imported only when one is asked for."""
    return importlib.import_module(f"surefoot.robots.{module}")


def _robot_lacks(robot: str | None) -> str | None:
    if robot is None:  # Barkour v0 comes with MJX
        return None if installed("mujoco-mjx") else f"MJX is not installed: {how_to_install('jax')}"
    held = _robots("shipped").is_available(robot)
    return None if held else f"MuJoCo Menagerie is not installed: {how_to_install('robots')}"


def _gymnasium_lacks(spec: EnvSpec) -> str | None:
    """Why the code of an env cannot be imported here, if it cannot."""
    try:
        if isinstance(spec.entry_point, str):
            with contextlib.redirect_stdout(io.StringIO()):  # pygame says hello
                load_env_creator(spec.entry_point)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        return " ".join(str(error).split())
    return None


def _jax_lacks(family: str, name: str) -> str | None:
    """What a task of an installed family needs before it can start here, if anything."""
    if family == "brax":
        return version_conflict(BRAX_BACKENDS[0])
    if name in import_simulator("mujoco_playground").dm_control_suite.ALL_ENVS:
        return None
    if not _menagerie().exists():
        return "Playground has yet to download the MuJoCo Menagerie, which it does on first use"
    return None


def _engines(kind: Kind) -> tuple[str, ...]:
    return tuple(engine.name for engine in running(kind) if engine.installed)
