"""Surefoot's envs for Gymnasium, as its `SyncVectorEnv` would give them."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from surefoot.adapters.slots import Columns, Seeds, SlotView
from surefoot.bridge.host import to_host
from surefoot.core import settings, tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.engines.episodes import per_row, select
from surefoot.engines.infos import RESERVED
from surefoot.engines.serial import Info
from surefoot.envs.env import Env
from surefoot.envs.restarts import read_mask

Transition = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, Info]

_MODE_NAMES = {
    spelling: mode.name.lower() for mode in AutoresetMode for spelling in (mode, mode.value)
}


class GymnasiumEnv(VectorEnv):
    """A slot restarts as soon as its episode ends. In next-step mode it then waits for a step."""

    def __init__(self, env: Env, autoreset_mode: str | AutoresetMode) -> None:
        mode = _MODE_NAMES.get(autoreset_mode, autoreset_mode)
        mode = settings.coerce("autoreset_mode", mode, Literal["same_step", "next_step"])
        self.autoreset_mode = AutoresetMode[mode.upper()]
        self._env, self._slots = env, SlotView(env)
        self.num_envs, self.render_mode = env.num_envs, "rgb_array"
        self.metadata = self._slots.metadata() | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)
        self._waiting = np.zeros(env.num_envs, bool)
        """The slots that have restarted, though Gymnasium has yet to see it."""
        self._final_obs: Tree = None

    def reset(self, *, seed: Seeds = None, options: Info | None = None) -> tuple[Tree, Info]:
        options, slots = dict(options or {}), self._slots
        mask = read_mask(options.pop("reset_mask", None), self.num_envs)
        afresh = mask if seed is not None or options else mask & ~self._waiting
        obs = tree.map(to_host, slots.reset(seed, afresh, [options or None] * self.num_envs))
        self._waiting = self._waiting & ~mask
        if self._waiting.any():
            obs = select(np, self._waiting, self._final_obs, obs)
        return obs, self._add_rows({}, slots.reset_infos(mask))

    def step(self, actions: Tree) -> Transition:
        late = self.autoreset_mode is AutoresetMode.NEXT_STEP
        return self._step_and_restart_late(actions) if late else self._step_and_restart(actions)

    def render(self) -> tuple[np.ndarray, ...]:
        return tuple(self._env.render(slot) for slot in range(self.num_envs))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self._slots.call(name, None, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """A list or tuple holds a value for each slot."""
        if not isinstance(values, (list, tuple)):
            return self._slots.set(name, values)
        if len(values) != self.num_envs:
            raise ConfigError(f"{len(values)} values cannot be set in {self.num_envs} slots.")
        if not self._slots.separate and all(np.array_equal(x, values[0]) for x in values):
            return self._slots.set(name, values[0])
        for slot, value in enumerate(values):
            self._slots.set(name, value, [slot])

    @property
    def np_random(self) -> Any:
        """Each env's own generator, where the slots are Gymnasium envs."""
        return self.get_attr("np_random") if self._slots.separate else super().np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self._np_random, self._np_random_seed = value, -1

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed") if self._slots.separate else super().np_random_seed

    def close_extras(self, **options: object) -> None:
        self._env.close()

    def _step_and_restart(self, actions: Tree) -> Transition:
        step, everyone = tree.map(to_host, self._env.step(actions)), self._slots.everyone
        columns, other = self._slots.step_infos(step.info)
        info = self._info(columns, other, ~step.done, ours=everyone)
        if step.done.any():
            final_obs = np.full(self.num_envs, None, object)
            for slot in np.flatnonzero(step.done):
                final_obs[slot] = tree.map(lambda x, i=slot: x[i], step.final_obs)
            final_info = self._info(columns, other, step.done, ours=step.done)
            info |= {"final_obs": final_obs, "_final_obs": step.done.copy()}
            info |= {"final_info": final_info, "_final_info": step.done.copy()}
            self._add_rows(info, self._slots.reset_infos(step.done))
        return step.obs, step.reward, step.terminated, step.truncated, info

    def _step_and_restart_late(self, actions: Tree) -> Transition:
        waiting, real = self._waiting, ~self._waiting
        stepped_anyway = waiting.any() and not self._slots.pause(waiting)
        step = tree.map(to_host, self._env.step(actions))
        obs = step.final_obs
        if stepped_anyway:  # they took this step with the others, so they start again
            obs = select(np, real, obs, tree.map(to_host, self._env.reset(mask=waiting)))
        info = self._info(*self._slots.step_infos(step.info), real, ours=real)
        self._add_rows(info, self._slots.reset_infos(waiting))
        self._waiting = step.done & real
        self._final_obs = tree.map(np.copy, obs) if self._waiting.any() else None
        return obs, step.reward * real, step.terminated & real, step.truncated & real, info

    def _info(
        self, columns: Columns, other: list[Info], shown: np.ndarray, ours: np.ndarray
    ) -> Info:
        """The simulator's entries for the slots `shown`, and Surefoot's own for those of `ours`."""
        info: Info = {}
        all_shown = shown.all()
        for key, (values, reported) in columns.items():
            if all_shown and reported is None:
                info[key], info[f"_{key}"] = values, shown.copy()
                continue
            mask = (ours if key in RESERVED else shown) & (True if reported is None else reported)
            if key in RESERVED or mask.any():
                info[key] = np.where(per_row(mask, values), values, values.dtype.type(0))
                info[f"_{key}"] = mask
        return self._add_rows(info, {slot: row for slot, row in enumerate(other) if shown[slot]})

    def _add_rows(self, info: Info, rows: Mapping[int, Info]) -> Info:
        for slot, row in rows.items():
            for key, value in row.items():
                # One that does not fit the array of the other slots' values stays masked out.
                with contextlib.suppress(ValueError, TypeError):
                    self._add_info(info, {key: value}, slot)
        return info
