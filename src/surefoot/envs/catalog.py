"""The tasks that have names here."""

import contextlib
import importlib

import gymnasium as gym

from surefoot.core.errors import ConfigError, DependencyError, suggest
from surefoot.engines.table import Kind, running
from surefoot.envs import gymnasium_ids, jax_names
from surefoot.tasks import gymnasium_v5
from surefoot.tasks.task import Task

_SHIPPED = {"surefoot/Barkour": "surefoot.robots.barkour:Barkour"}


def tasks() -> dict[str, tuple[str, ...]]:
    """Each name that `make` takes, with its engines."""
    gymnasium_ids.register_robotics()
    found: dict[str, tuple[str, ...]] = {}
    newest = {(spec.namespace, spec.name): spec for spec in sorted(gym.registry.values(), key=_age)}
    for spec in sorted(newest.values(), key=lambda spec: spec.id):
        if spec.namespace not in ("phys2d", "tabular") and not spec.id.startswith("GymV2"):
            found[spec.id] = _engines(
                Kind.GYMNASIUM if gymnasium_v5.obstacle(spec, {}) else Kind.V5
            )
    for family in ("brax", "playground"):
        with contextlib.suppress(DependencyError):
            found |= {
                f"{family}/{name}": _engines(Kind.JAX_ENV) for name in jax_names.names(family)
            }
    return dict.fromkeys(_SHIPPED, _engines(Kind.TASK)) | found


def shipped_task(name: str) -> type[Task]:
    if name not in _SHIPPED:
        raise ConfigError(f"There is no task {name!r}. {suggest(name, _SHIPPED)}")
    module, _, cls = _SHIPPED[name].partition(":")
    return getattr(importlib.import_module(module), cls)


def _engines(kind: Kind) -> tuple[str, ...]:
    return tuple(engine.name for engine in running(kind))


def _age(spec: gym.envs.registration.EnvSpec) -> int:
    return spec.version or 0
