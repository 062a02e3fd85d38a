"""Surefoot's envs for Gymnasium."""

from typing import Any, Literal

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from surefoot.bridge.host import to_host
from surefoot.core import settings, tree
from surefoot.core.records import Step
from surefoot.engines.episodes import select
from surefoot.envs.env import Env


class GymnasiumEnv(VectorEnv):
    def __init__(self, env: Env, autoreset_mode: str) -> None:
        mode = settings.coerce("autoreset_mode", autoreset_mode, Literal["same_step", "next_step"])
        self._env, self.num_envs, self.render_mode = env, env.num_envs, "rgb_array"
        self.metadata = {
            "autoreset_mode": AutoresetMode[mode.upper()],
            "render_modes": ["rgb_array"],
            "render_fps": round(1 / (env.dt or 1 / 30)),
        }
        self.single_observation_space, self.single_action_space = (
            env.observation_space,
            env.action_space,
        )
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        settings.check_names(options or {}, ["reset_mask"], "reset's options")
        mask = (options or {}).get("reset_mask")
        obs = self._env.reset(seed, mask)
        self._ended &= False if mask is None else ~mask
        return tree.map(to_host, obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = tree.map(to_host, self._env.step(actions))
        if self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP:
            return self._restart_late(step)
        info: dict[str, Any] = _masked(step.info, np.ones(self.num_envs, bool))
        if step.done.any():
            final = np.full(self.num_envs, None, object)
            for slot in np.flatnonzero(step.done):
                final[slot] = tree.map(lambda x, i=slot: x[i], step.final_obs)
            info |= _masked(
                {"final_obs": final, "final_info": _masked(step.info, step.done)}, step.done
            )
        return step.obs, step.reward, step.terminated, step.truncated, info

    def render(self) -> Any:
        return tuple(self._env.render(slot) for slot in range(self.num_envs))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self._env.call(name, *args, **kwargs))

    get_attr = call

    def close_extras(self, **options: Any) -> None:
        self._env.close()

    def _restart_late(self, step: Step) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Slots that ended last time took this step for nothing: start them again."""
        real, obs = ~self._ended, step.final_obs
        if not real.all():
            obs = select(np, real, obs, tree.map(to_host, self._env.reset(mask=~real)))
        self._ended = step.done & real
        return (
            obs,
            step.reward * real,
            step.terminated & real,
            step.truncated & real,
            _masked(step.info, real),
        )


def _masked(info: dict[str, Any], mask: Any) -> dict[str, Any]:
    """Gymnasium gives each entry a mask. Ours have one only where some slots lack them."""
    entries = {key: value for key, value in info.items() if key[:1] != "_" or key[1:] not in info}
    return entries | {f"_{key}": info.get(f"_{key}", True) & mask for key in entries}
