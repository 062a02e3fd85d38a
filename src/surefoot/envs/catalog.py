"""The tasks that have names here."""

import gymnasium as gym

from surefoot.envs import gymnasium_ids
from surefoot.tasks import gymnasium_v5


def tasks() -> dict[str, tuple[str, ...]]:
    """Each name that `make` takes, with its engines."""
    gymnasium_ids.register_robotics()
    found: dict[str, tuple[str, ...]] = {}
    newest = {(spec.namespace, spec.name): spec for spec in sorted(gym.registry.values(), key=_age)}
    for spec in sorted(newest.values(), key=lambda spec: spec.id):
        if spec.namespace not in ("phys2d", "tabular") and not spec.id.startswith("GymV2"):
            native = () if gymnasium_v5.obstacle(spec, {}) else ("native",)
            found[spec.id] = (*native, "serial", "parallel")
    return found


def _age(spec: gym.envs.registration.EnvSpec) -> int:
    return spec.version or 0
