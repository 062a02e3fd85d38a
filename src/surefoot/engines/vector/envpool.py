"""An EnvPool pool, which can step and reset any of its envs."""

from typing import Any

import numpy as np

from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.vector.slots import VectorSlots

_BOOKKEEPING = ("env_id", "players", "elapsed_step")


class EnvPoolSlots(VectorSlots):
    """A slot is reset as soon as it ends, so its dummy step never comes."""

    seeded, can_rest, cure = False, True, ""

    def __init__(self, pool: Any) -> None:
        config = pool.config
        if pool.is_async or config["max_num_players"] > 1 or not hasattr(pool, "num_envs"):
            raise ConfigError(
                "An EnvPool must step all its envs together, with one player each, by Gymnasium's "
                "interface. Build it with envpool.make_gymnasium, and leave batch_size out."
            )
        super().__init__(pool, pool.observation_space, pool.action_space)
        self.limit = config["max_episode_steps"]

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        if ids is None:
            obs, reward, terminated, truncated, info = self.source.step(action)
        else:
            some = tree.map(lambda x: x[ids], action)
            obs, reward, terminated, truncated, info = self.source.step(some, np.int32(ids))
        for key in _BOOKKEEPING:
            info.pop(key, None)
        obs = self._observation(obs, len(reward))
        return SimStep(
            obs, reward, terminated, truncated, np.zeros_like(truncated), infos.flatten(info)
        )

    def set_attr(self, name: str, value: object) -> None:
        raise ConfigError("An EnvPool's envs are fixed once it is built. Build another.")

    def _picture(self, slot: int) -> object:
        return self.source.render([slot])[0]

    def _reset_all(self, seeds: np.ndarray | None) -> Tree:
        return self.source.reset()[0]

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree:
        return self.source.reset(np.int32(mask.nonzero()[0]))[0]
