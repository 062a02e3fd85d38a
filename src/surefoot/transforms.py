"""Transforms wrap an `Env` and are one. They nest in any order, on any engine."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector.utils import batch_space
from torch import Tensor

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.core.machine import host_memory, require_memory
from surefoot.core.records import Step
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.engines.episodes import select
from surefoot.envs import actions
from surefoot.envs.env import Env, RootEnv

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

__all__ = [
    "FlattenObservation",
    "FrameStack",
    "MapAction",
    "MapObservation",
    "MapReward",
    "TimeLimit",
    "Transform",
]


class Transform(Env):
    """Passes everything through to `env`.

    A subclass overrides `observation`, `action` or `reward`, which are pure functions of batches,
    and sets the spaces that change. One that keeps state overrides the `Env` methods too.
    """

    def __init__(self, env: Env) -> None:
        if not isinstance(env, Env):
            raise ConfigError(f"A transform wraps an env from surefoot.make(...), not {env!r}.")
        self.env, self.name = env, f"{type(self).__name__}({env.name})"
        self.num_envs, self.device, self.engine = env.num_envs, env.device, env.engine
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.requires_grad, self.dt, self.group_size = env.requires_grad, env.dt, env.group_size
        self._spec = dataclasses.replace(env._spec, rebuildable=False, clone=None, code=None)
        if not isinstance(self, (TimeLimit, MapReward)):  # which change no observation or action
            why_not = f"no mirror passes through {type(self).__name__}"
            self._spec = dataclasses.replace(self._spec, mirror=why_not, deployment=None)

    def observation(self, obs: Tree) -> Tree:
        """Applied to every observation, `final_obs` included."""
        return obs

    def action(self, action: Tree) -> Tree:
        """From this env's action, checked and on its device, to the wrapped env's."""
        return action

    def reward(self, reward: Tensor) -> Tensor:
        """The rewards to hand on, from the inner env's."""
        return reward

    def reset(self, seed: int | None = None, mask: Any = None) -> Tree:
        return self.observation(self.env.reset(seed, mask))

    def step(self, action: Tree) -> Step:
        if type(self).action is not Transform.action:
            batch = actions.batched(action, self._action_spaces, self.num_envs)
            action = self.action(tree.map(self._accept, self._action_spaces, batch))
        step = self.env.step(action)
        obs, final_obs = self.observation(step.obs), self.observation(step.final_obs)
        if not self._root._masked_choices:  # then any mask is this transform's
            self._require_choice(obs)
        reward = self.reward(step.reward)
        if reward is not step.reward:
            reward = torch.where(step.info["diverged"], 0, reward)
        return dataclasses.replace(step, obs=obs, final_obs=final_obs, reward=reward)

    def observe(self) -> Tree:
        return self.observation(self.env.observe())

    def detach(self) -> Tree:
        self.env.detach()
        return self.observe()

    def check(self) -> dict[str, int]:
        return self.env.check()

    def drawn(self) -> dict[str, Tensor]:
        return self.env.drawn()

    def render(self, slot: int = 0) -> np.ndarray:
        return self.env.render(slot)

    def mujoco(self, slot: int = 0) -> "tuple[MjModel, MjData]":
        return self.env.mujoco(slot)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.env.call(name, *args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.env.set_attr(name, value)

    def state_dict(self) -> dict[str, Any]:
        return self.env.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state)

    def close(self) -> None:
        self.env.close()

    def _restart(self, mask: Tensor, obs: Tree) -> Tree:
        if type(self).reset is not Transform.reset or not self._root._defers:
            return super()._restart(mask, obs)
        return self.observation(self.env._restart(mask, None))

    def _accept(self, space: Space, action: object) -> Tensor:
        """A checked copy on the env's device, so that `action` cannot hide a wrong action."""
        continuous = isinstance(space, Box) and space.dtype.kind == "f"
        if not (continuous and isinstance(action, Tensor)):
            return host.to_tensor(actions.checked(space, action), self.device)
        action = self._copy_in(action).float()
        if action.is_cpu or not self._root._defers:
            actions.checked(space, action)
            return action
        return torch.where(action.isfinite(), action, math.nan)  # for `check` to find, unclipped

    @property
    def _root(self) -> RootEnv:
        return self.env._root


class TimeLimit(Transform):
    """Also truncates each episode after `max_steps` calls to `step`."""

    def __init__(self, env: Env, max_steps: int) -> None:
        super().__init__(env)
        self.max_steps = whole_number("max_steps", max_steps, 1)
        self.name = f"TimeLimit({env.name}, {self.max_steps})"

    def step(self, action: Tree) -> Step:
        step = self.env.step(action)
        over = step.info["step_count"] >= self.max_steps
        obs = self.env._restart(over & ~step.done, step.obs)
        return dataclasses.replace(
            step, obs=obs, truncated=step.truncated | over, done=step.done | over
        )


class MapObservation(Transform):
    """Observes `fn(obs)`. Give `space` if shapes, types or bounds change."""

    def __init__(self, env: Env, fn: Callable[[Tree], Tree], space: Space | None = None) -> None:
        super().__init__(env)
        self._fn = fn
        self.observation_space = spaces.as_delivered(
            env.observation_space if space is None else space
        )
        self._expected = {
            path: ((self.num_envs, *leaf.shape), spaces.tensor_dtype(leaf.dtype).name)
            for path, leaf in tree.paths(spaces.as_tree(self.observation_space)).items()
        }

    def observation(self, obs: Tree) -> Tree:
        # Copies, since `fn` may return a constant, or one tensor twice.
        mapped = tree.map(self._copy_in, self._fn(obs))
        found = {
            path: (tuple(x.shape), str(x.dtype).removeprefix("torch."))
            for path, x in tree.paths(mapped).items()
        }
        if found != self._expected:
            raise ConfigError(
                f"MapObservation's function gave {found}, but its space needs {self._expected}. "
                "Pass space= with the space of what the function returns for one slot."
            )
        return mapped


class MapAction(Transform):
    """Hands `fn(action)` to the wrapped env. Give `space` if the actions that it takes differ."""

    def __init__(self, env: Env, fn: Callable[[Tree], Tree], space: Space | None = None) -> None:
        super().__init__(env)
        self._fn, self.action_space = fn, env.action_space if space is None else space

    def action(self, action: Tree) -> Tree:
        return self._fn(action)


class MapReward(Transform):
    """Pays `fn(reward)`. `info["episode_return"]` keeps the wrapped env's rewards."""

    def __init__(self, env: Env, fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__(env)
        self._fn = fn

    def reward(self, reward: Tensor) -> Tensor:
        mapped = self._copy_in(self._fn(reward)).float()
        if mapped.shape != reward.shape:
            raise ConfigError(
                f"MapReward's function gave the shape {tuple(mapped.shape)}. It must give one "
                f"reward a slot: {tuple(reward.shape)}."
            )
        return mapped


class FlattenObservation(Transform):
    """One float32 vector, as `gymnasium.spaces.flatten` makes it: discrete values are one-hot."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        flat: Any = gym.spaces.flatten_space(env.observation_space)
        self.observation_space = Box(flat.low.astype(np.float32), flat.high.astype(np.float32))
        self._codes = tree.map(self._code, spaces.as_tree(env.observation_space))

    def observation(self, obs: Tree) -> Tensor:
        return torch.cat(tree.leaves(tree.map(lambda code, x: code(x), self._codes, obs)), dim=1)

    def _code(self, leaf: Space) -> Callable[[Tensor], Tensor]:
        if not isinstance(leaf, (Discrete, MultiDiscrete)):
            return lambda x: x.reshape(self.num_envs, -1).float()
        source, value = host.move(spaces.one_hot_code(leaf), self.device)
        return lambda x: (x.reshape(self.num_envs, -1)[:, source] == value).float()


class FrameStack(Transform):
    """Observes the last `size` observations, oldest first, on a new axis after the batch.

    An episode starts with its first observation repeated.
    """

    def __init__(self, env: Env, size: int) -> None:
        super().__init__(env)
        self.size = whole_number("size", size, 1)
        self.name = f"FrameStack({env.name}, {self.size})"
        require_memory(
            (4 * self.num_envs + 4) * self.size * spaces.space_nbytes(env.observation_space),
            f"A stack of {self.size:,} frames for {self.num_envs:,} envs",
            "Stack fewer frames.",
            min(host.capacity(self.device) or math.inf, host_memory()),
        )
        self.observation_space = batch_space(env.observation_space, self.size)
        if not isinstance(mirror := env._spec.mirror, str):
            frames = {path: x.stacked(self.size) for path, x in mirror.observation.items()}
            mirror = mirror._replace(observation=frames)
        self._spec = dataclasses.replace(self._spec, mirror=mirror)
        self._frames: Tree = None
        self._seen = -1

    def reset(self, seed: int | None = None, mask: Any = None) -> Tree:
        old = None if mask is None else self._current()
        fresh = self._filled(self.env.reset(seed, mask))
        if old is not None and not host.to_host(mask).all():
            fresh = select(torch, self._copy_in(mask), fresh, old)
        return self._hold(fresh)

    def step(self, action: Tree) -> Step:
        old = self._current() if self._root._running else None
        step = self.env.step(action)
        final = tree.map(lambda x, new: torch.cat([x[:, 1:], new[:, None]], 1), old, step.final_obs)
        final = select(torch, step.info["diverged"].clone(), old, final)
        obs = self._hold(select(torch, step.done.clone(), self._filled(step.obs), final))
        return dataclasses.replace(step, obs=obs, final_obs=final)

    def observe(self) -> Tree:
        return tree.map(torch.clone, self._current())

    def detach(self) -> Tree:
        self.env.detach()
        return self._hold(tree.map(torch.detach, self._current()))

    def state_dict(self) -> dict[str, Any]:
        frames = self._current() if self._root._running else None
        frames = tree.map(lambda x: x.detach().cpu().clone(), frames)
        return {"env": self.env.state_dict(), "frames": frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "frames" not in state:
            raise CheckpointError("This state has no FrameStack. Wrap the env as it was wrapped.")
        self.env.load_state_dict(state["env"])
        if state["frames"] is not None:
            saved = tree.map(self._copy_in, state["frames"])
            fresh = self._filled(self.env.observe())
            lost = self._copy_in(self._root._lost)  # episodes that could not be brought back
            self._hold(select(torch, lost, fresh, tree.map(lambda _, x: x, fresh, saved)))

    def _restart(self, mask: Tensor, obs: Tree) -> Tree:
        old = self._current()
        fresh = self._filled(self.env._restart(mask, tree.map(lambda x: x[:, -1], old)))
        return self._hold(select(torch, mask, fresh, old))

    def _current(self) -> Tree:
        """The frames. If the wrapped env has moved without us, there is no history to give."""
        if self._seen != self._root._moves or not self._root._running:
            self._hold(self._filled(self.env.observe()))
        return self._frames

    def _hold(self, frames: Tree) -> Tree:
        self._frames, self._seen = frames, self._root._moves
        return tree.map(torch.clone, frames)

    def _filled(self, obs: Tree) -> Tree:
        return tree.map(lambda x: torch.stack([x] * self.size, 1), obs)
