"""Surefoot's envs for TorchRL."""

from typing import Any

import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import EnvBase

from surefoot.bridge import host
from surefoot.core import spaces
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.envs.env import Env

_OUTCOMES = ("reward", "done", "terminated", "truncated")


class TorchRLEnv(EnvBase):
    """A dict observation's entries are top-level keys, and any other is `"observation"`.

    TorchRL wants an episode's last observation from `step`, and asks for a reset afterwards. By
    then the slot has restarted, so that reset only hands over the new observation.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(device=env.device, batch_size=[env.num_envs])
        self._env, self._seed = env, None
        self._restarted = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self._actions = spaces.as_tree(env.action_space)
        entries = _keyed(spaces.as_tree(env.observation_space))
        if taken := entries.keys() & {"action", "next", *_OUTCOMES}:
            raise ConfigError(
                f"TorchRL has its own use for the key {taken.pop()!r}, which is also an entry of "
                "this env's observation. Rename that with transforms.MapObservation."
            )
        self.observation_spec = self._spec(entries)
        self.full_action_spec = self._spec(_named({"action": self._actions}))
        self.reward_spec = data.Unbounded((env.num_envs, 1), device=env.device)
        flag = data.Categorical(2, (env.num_envs, 1), env.device, torch.bool)
        flags = {name: flag.clone() for name in ("done", "terminated", "truncated")}
        self.full_done_spec = data.Composite(flags, shape=self.batch_size, device=env.device)

    def _step(self, tensordict: Any) -> Any:
        step = self._env.step(_unnamed(self._actions, tensordict["action"]))
        self._restarted = step.done.clone()
        columns = {name: getattr(step, name)[:, None] for name in _OUTCOMES}
        return TensorDict(_keyed(step.final_obs) | columns, self.batch_size, self.device)

    def _reset(self, tensordict: Any = None, **options: Any) -> Any:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            obs, self._seed = self._env.reset(self._seed), None
            self._restarted = torch.zeros_like(self._restarted)
        else:
            mask = mask.reshape(-1)
            obs = self._env._restart(mask & ~self._restarted, self._env.observe())
            self._restarted = self._restarted & ~mask
        return TensorDict(_keyed(obs), self.batch_size, self.device)

    def _set_seed(self, seed: Any) -> None:
        self._seed = seed

    def detach(self) -> Any:
        """Cut the gradient graph, and return the current observations."""
        return TensorDict(_keyed(self._env.detach()), self.batch_size, self.device)

    def close(self, *args: Any, **options: Any) -> None:
        self._env.close()
        super().close(*args, **options)

    def _spec(self, space: Any) -> Any:
        size, device = self._env.num_envs, self._env.device
        if isinstance(space, dict):
            return data.Composite(
                {k: self._spec(v) for k, v in space.items()}, shape=(size,), device=device
            )
        shape = (size, *space.shape)
        low, high = (host.to_tensor(bound, device) for bound in spaces.integer_range(space))
        dtype = getattr(torch, spaces.tensor_dtype(space.dtype).name)
        if isinstance(space, MultiBinary):
            return data.Binary(shape=shape, device=device, dtype=dtype)
        if (
            isinstance(space, Box)
            and not space.bounded_below.any()
            and not space.bounded_above.any()
        ):
            return data.Unbounded(shape, device=device, dtype=dtype)
        if isinstance(space, Box):
            return data.Bounded(low.expand(shape), high.expand(shape), shape, device, dtype)
        if low.any():
            raise ConfigError(
                f"TorchRL's categories count from 0, unlike {space}. Shift them with a transform."
            )
        if isinstance(space, Discrete):
            return data.Categorical(int(space.n), shape, device, dtype)
        return data.MultiCategorical((high + 1).expand(shape), shape, device, dtype)


def _keyed(obs: Tree) -> dict[str, Any]:
    return _named(obs if isinstance(obs, dict) else {"observation": obs})


def _named(values: Tree) -> Tree:
    """Tuples as dicts with the keys "0", "1", ..., since a TensorDict holds no tuples."""
    if isinstance(values, tuple):
        values = {str(index): value for index, value in enumerate(values)}
    return (
        {key: _named(value) for key, value in values.items()}
        if isinstance(values, dict)
        else values
    )


def _unnamed(like: Tree, values: Any) -> Tree:
    if isinstance(like, tuple):
        return tuple(_unnamed(child, values[str(index)]) for index, child in enumerate(like))
    return (
        {key: _unnamed(child, values[key]) for key, child in like.items()}
        if isinstance(like, dict)
        else values
    )
