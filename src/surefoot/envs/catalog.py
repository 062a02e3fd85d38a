"""The tasks that have names here."""

import contextlib
import importlib
from types import ModuleType
from typing import NamedTuple

import gymnasium as gym

from surefoot.bridge.jax_setup import installed
from surefoot.core.errors import ConfigError, DependencyError, suggest
from surefoot.envs import gymnasium_ids, jax_names
from surefoot.envs.table import Kind, running
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

_SHIPPED = {
    # name: (its module in `surefoot.robots`, its robot in Menagerie)
    "surefoot/Barkour": ("barkour_v0", None),
    "surefoot/BarkourVB": ("shipped", "google_barkour_vb"),
    "surefoot/G1": ("shipped", "unitree_g1"),
    "surefoot/Go1": ("shipped", "unitree_go1"),
    "surefoot/Go1Rough": ("shipped", "unitree_go1"),
}


class Entry(NamedTuple):
    engines: tuple[str, ...]
    lacks: str | None
    """What keeps it from starting on this machine, if anything."""


def tasks() -> dict[str, tuple[str, ...]]:
    """Each name that `make` can start here, with its engines."""
    return {name: entry.engines for name, entry in entries().items() if not entry.lacks}


def entries() -> dict[str, Entry]:
    """Each name that the installed packages know, in its newest version."""
    found = {name: Entry(_engines(Kind.TASK), _lacks(x)) for name, (_, x) in _SHIPPED.items()}
    gymnasium_ids.register_robotics()
    newest = {(spec.namespace, spec.name): spec for spec in sorted(gym.registry.values(), key=_age)}
    for spec in sorted(newest.values(), key=lambda spec: spec.id):
        if spec.namespace not in ("phys2d", "tabular") and not spec.id.startswith("GymV2"):
            kind = Kind.GYMNASIUM if gymnasium_v5.obstacle(spec, {}) else Kind.V5
            found[spec.id] = Entry(_engines(kind), gymnasium_ids.lacks(spec))
    for family in ("brax", "playground"):
        with contextlib.suppress(DependencyError):
            for name in jax_names.names(family):
                lacks = jax_names.lacks(family, name)
                found[f"{family}/{name}"] = Entry(_engines(Kind.JAX_ENV), lacks)
    return found


def shipped_task(name: str) -> type[Task]:
    if name not in _SHIPPED:
        raise ConfigError(f"There is no task {name!r}. {suggest(name, _SHIPPED)}")
    return getattr(_robots(_SHIPPED[name][0]), name.removeprefix("surefoot/"))


def _robots(module: str) -> ModuleType:
    """They are built on this layer, so they are imported only when one is asked for."""
    return importlib.import_module(f"surefoot.robots.{module}")


def _lacks(robot: str | None) -> str | None:
    if robot is None:  # Barkour v0 comes with MJX
        return None if installed("mujoco-mjx") else 'MJX is not installed: pip install ".[jax]"'
    held = _robots("shipped").is_available(robot)
    return None if held else 'MuJoCo Menagerie is not installed: pip install ".[robots]"'


def _engines(kind: Kind) -> tuple[str, ...]:
    return tuple(engine.name for engine in running(kind))


def _age(spec: gym.envs.registration.EnvSpec) -> int:
    return spec.version or 0
