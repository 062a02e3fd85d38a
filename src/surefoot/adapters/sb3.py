"""Surefoot's envs for Stable-Baselines3, as its `DummyVecEnv` of `Monitor`s would give them."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from surefoot.adapters.slots import SlotView
from surefoot.bridge.host import to_host
from surefoot.core import machine, seeding, tree
from surefoot.core.records import Step
from surefoot.envs.env import Env


class SB3Env(VecEnv):
    def __init__(self, env: Env) -> None:
        self._env, self._slots = env, SlotView(env)
        self._seed: int | None = None
        self._started, self._monitored = time.monotonic(), self._slots.are_wrapped(Monitor)
        super().__init__(env.num_envs, env.observation_space, env.action_space)
        self.metadata = self._slots.metadata() | self.metadata

    def seed(self, seed: int | None = None) -> Sequence[int]:
        """Takes effect at the next reset. Returns the seed that each slot will get."""
        self._seed = seeding.resolve(seed)
        return seeding.slot_seeds(self._seed, self.num_envs, machine.rank()).tolist()

    def reset(self) -> VecEnvObs:
        options = [each or None for each in self._options]
        self._reset_options()
        obs = self._slots.reset(self._seed, options=options)
        self._seed = None
        self._note_resets(self._slots.everyone)
        return tree.map(to_host, obs)

    def step_async(self, actions: np.ndarray) -> None:
        space = self.action_space
        rounds = isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating)
        if rounds and np.asarray(actions).dtype.kind == "f":  # its policies take any Box for floats
            actions = np.rint(actions).astype(np.int64)
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step = tree.map(to_host, self._env.step(self._actions))
        infos = self._infos(step)
        for slot in np.flatnonzero(step.done):
            info = infos[slot]
            info["terminal_observation"] = tree.map(lambda x, i=slot: x[i], step.final_obs)
            # The env's own Monitor knows the score of a game of several lives. It cannot see a
            # limit that lies outside it.
            if not self._monitored[slot] or (info["TimeLimit.truncated"] and "episode" not in info):
                info["episode"] = {
                    "r": float(info["episode_return"]),
                    "l": int(info["step_count"]),
                    "t": time.monotonic() - self._started,
                }
        self._note_resets(step.done)
        return step.obs, step.reward, step.done, infos

    def close(self) -> None:
        self._env.close()

    def get_images(self) -> list[np.ndarray]:
        return [self._env.render(slot) for slot in range(self.num_envs)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":
            return ["rgb_array" for _ in self._get_indices(indices)]
        return self._slots.get(attr_name, self._get_indices(indices))

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._slots.set(attr_name, value, self._get_indices(indices))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        slots = self._get_indices(indices)
        if method_name == "compute_reward" and not self._slots.separate:  # HER asks one slot
            return [method(*args, **kwargs) for method in self._slots.get(method_name, slots)]
        return self._slots.call(method_name, slots, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrapped = self._slots.are_wrapped(wrapper_class)
        return [
            wrapped[i] or issubclass(Monitor, wrapper_class) for i in self._get_indices(indices)
        ]

    def _infos(self, step: Step) -> list[dict[str, Any]]:
        columns, other = self._slots.step_infos(step.info)
        rows = zip(*(values for values, _ in columns.values()), strict=True)
        infos = [dict(zip(columns, row, strict=True)) for row in rows]
        for key, (_, reported) in columns.items():
            for slot in () if reported is None else np.flatnonzero(~reported):
                del infos[slot][key]
        for info, more in zip(infos, other, strict=False):
            info.update(more)
        for info, cut in zip(infos, (step.truncated & ~step.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut
        return infos

    def _note_resets(self, mask: np.ndarray) -> None:
        for slot, info in self._slots.reset_infos(mask).items():
            self.reset_infos[slot] = info
