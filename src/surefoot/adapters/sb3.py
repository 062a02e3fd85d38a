"""Surefoot's envs for Stable-Baselines3."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from surefoot.bridge.host import to_host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.envs.env import Env


class SB3Env(VecEnv):
    def __init__(self, env: Env) -> None:
        self._env, self._seed, self._started = env, None, time.monotonic()
        super().__init__(env.num_envs, env.observation_space, env.action_space)

    def seed(self, seed: Any = None) -> list[Any]:
        """Takes effect at the next reset, as in Stable-Baselines3."""
        self._seed = seed
        return [seed] * self.num_envs

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        return tree.map(to_host, self._env.reset(seed))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        step = tree.map(to_host, self._env.step(self._actions))
        columns = {key: value for key, value in step.info.items() if not key.startswith("_")}
        infos = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        for key in columns.keys() & {key[1:] for key in step.info.keys() - columns.keys()}:
            for slot in np.flatnonzero(~step.info[f"_{key}"]):
                del infos[slot][key]
        for info, cut in zip(infos, (step.truncated & ~step.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut
        for slot in np.flatnonzero(step.done):
            info = infos[slot]
            info["terminal_observation"] = tree.map(lambda x, i=slot: x[i], step.final_obs)
            elapsed = time.monotonic() - self._started
            info["episode"] = {
                "r": float(info["episode_return"]),
                "l": int(info["step_count"]),
                "t": elapsed,
            }
        return step.obs, step.reward, step.done, infos

    def close(self) -> None:
        self._env.close()

    def get_images(self) -> list[np.ndarray]:
        return [self._env.render(slot) for slot in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":
            return ["rgb_array" for _ in self._get_indices(indices)]
        try:
            values = self._env.call(attr_name)
        except ConfigError as error:
            raise AttributeError(str(error)) from error  # which has_attr() expects
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._require_all(indices)
        self._env.set_attr(attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        if method_name != "compute_reward":  # which changes nothing, and which HER asks one slot
            self._require_all(indices)
        results = self._env.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]

    def _require_all(self, indices: Any) -> None:
        if sorted(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ConfigError("A Surefoot env changes all its slots together. Leave indices out.")
