"""Knows another library's vector env for one, and says what an env made of it cannot do."""

import sys

from gymnasium.vector import VectorEnv

from surefoot.core.errors import ConfigError, notify
from surefoot.engines.vector.envpool import EnvPoolSlots
from surefoot.engines.vector.gymnasium import GymnasiumSlots
from surefoot.engines.vector.slots import VectorSlots
from surefoot.envs.request import Request


def is_one(source: object) -> bool:
    return isinstance(source, VectorEnv) or _is_pool(source) or _is_sb3s(source)


def slots_of(source: object, request: Request) -> VectorSlots:
    if _is_pool(source):
        slots: VectorSlots = EnvPoolSlots(source)
    elif isinstance(source, VectorEnv):
        slots = GymnasiumSlots(source)
    else:
        from surefoot.engines.vector.sb3 import Sb3Slots

        slots = Sb3Slots(source)  # type: ignore[arg-type]
    if problem := _problem(slots, request):
        name = slots.name
        del slots  # so that the source is free for another try
        raise ConfigError(f"This {name} {problem}")
    unseeded = "" if slots.seeded else " It draws from the seed that it was built with, not ours."
    notify(f"{slots.name} cannot save its state, so a resume restarts its episodes.{unseeded}")
    return slots


def _problem(slots: VectorSlots, request: Request) -> str | None:
    limit = request.max_episode_steps
    if request.num_envs not in (1, slots.size):
        return f"has {slots.size} slots, not {request.num_envs}. Leave num_envs out."
    if request.action_repeat > 1 and not slots.can_rest:
        return "cannot hold back a slot that has ended, as action_repeat needs. Repeat in its envs."
    if limit == -1 or (limit and slots.limit and limit > slots.limit):
        return "keeps its own limit, which max_episode_steps can only shorten. Change that one."
    return None


def _is_pool(source: object) -> bool:
    return any(cls.__name__ == "EnvPoolMixin" for cls in type(source).__mro__)


def _is_sb3s(source: object) -> bool:
    module = sys.modules.get("stable_baselines3.common.vec_env")
    return module is not None and isinstance(source, module.VecEnv)
