"""The envs behind the names `brax/...` and `playground/...`."""

import contextlib
import io
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.bridge.jax_setup import import_simulator, quietly, version_conflict
from surefoot.core.errors import ConfigError, DependencyError, brief, suggest
from surefoot.envs import upstream

BRAX_BACKENDS = ("generalized", "spring", "positional", "mjx")


def names(family: str) -> list[str]:
    if family == "brax":
        return sorted(import_simulator("brax.envs")._envs)
    return sorted(import_simulator("mujoco_playground", "playground").registry.ALL_ENVS)


def lacks(family: str, name: str) -> str | None:
    """What a task of an installed family needs before it can start here, if anything."""
    if family == "brax":
        return version_conflict(BRAX_BACKENDS[0])
    if name in import_simulator("mujoco_playground").dm_control_suite.ALL_ENVS:
        return None
    if not _menagerie().exists():
        return "Playground has yet to download the MuJoCo Menagerie, which it does on first use"
    return None


def build(source: str, env_kwargs: Mapping[str, Any]) -> Any:
    family, _, name = source.partition("/")
    if name not in names(family):
        hint = suggest(
            source, [f"{family}/{known}" for known in names(family)], "See `surefoot list`."
        )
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
