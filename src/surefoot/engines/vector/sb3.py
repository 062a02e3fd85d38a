"""A Stable-Baselines3 `VecEnv`, which restarts a slot within the step that ends it."""

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.vector.slots import VectorSlots

_FINAL, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class Sb3Slots(VectorSlots):
    cure = "Pass a DummyVecEnv or a SubprocVecEnv with no VecEnvWrapper around it."

    def __init__(self, source: VecEnv) -> None:
        super().__init__(source, source.observation_space, source.action_space)
        self._bare = isinstance(source, DummyVecEnv | SubprocVecEnv)
        """Its envs can be reset one by one, with no wrapper left out."""

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        before = self._obs
        obs, reward, done, each = self.source.step(action)
        truncated = done & [bool(info.get(_TRUNCATED)) for info in each]
        own = [{k: x for k, x in info.items() if k not in (_FINAL, _TRUNCATED)} for info in each]
        tick = self._tick(obs, reward, done & ~truncated, truncated, infos.gather(own))
        finals = [each[index].get(_FINAL) for index in done.nonzero()[0]]
        return self._restarted(tick, finals, before) if finals else tick

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        self._require(name)
        values = self.source.get_attr(name)
        return self.source.env_method(name, *args, **kwargs) if callable(values[0]) else values

    def set_attr(self, name: str, value: object) -> None:
        """Its own `set_attr` would reach only each env's outermost wrapper."""
        self._require(name)
        if self.source.has_attr("set_wrapper_attr"):
            self.source.env_method("set_wrapper_attr", name, value)
        else:
            self.source.set_attr(name, value)

    def _picture(self, slot: int) -> object:
        return self.source.get_images()[slot]

    def _reset_all(self, seeds: np.ndarray | None) -> Tree:
        if seeds is not None:
            if self._bare:
                return self._reset_some(~self._no, seeds)
            self.source.seed(int(seeds[0]))
        return self.source.reset()

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        if not self._bare:
            return None
        starts = [
            self.source.env_method(
                "reset", seed=None if seeds is None else int(seeds[i]), indices=i
            )
            for i in mask.nonzero()[0].tolist()
        ]
        return self._stacked([obs for ((obs, _),) in starts])

    def _require(self, name: str) -> None:
        if not self.source.has_attr(name):
            raise ConfigError(
                f"The envs of {self.name} have no attribute {name!r}. Check the name."
            )
