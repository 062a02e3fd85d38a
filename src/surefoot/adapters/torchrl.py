"""Surefoot's envs for TorchRL, as its `SerialEnv` of `GymEnv`s would give them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary
from tensordict import TensorDict
from torch import Tensor
from torchrl import data
from torchrl._utils import seed_generator
from torchrl.envs import EnvBase

from surefoot.adapters.slots import SlotView
from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, SurefootError, suggest
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import select
from surefoot.engines.serial import Info
from surefoot.envs.env import Env

_OUTCOMES = ("reward", "done", "terminated", "truncated")


class TorchRLEnv(EnvBase):
    """A dict observation's entries are top-level keys, and any other is `"observation"`.

    TorchRL wants an episode's last observation from `step`, and asks for a reset afterwards. By
    then the slot has restarted, so that reset only hands over the new observation.
    """

    def __init__(self, env: Env, info_keys: Sequence[str] | Mapping[str, Space]) -> None:
        slots = SlotView(env)
        super().__init__(device=env.device, batch_size=[env.num_envs])
        self._env, self._slots = env, slots
        self._seed: int | None = None
        self._restarted = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self._overstepped: Tensor | None = None
        """The slots that took a step which TorchRL had left them out of."""
        self._actions = spaces.as_tree(env.action_space)
        self._info_spaces = _info_spaces(slots, info_keys)
        entries = _keyed(spaces.as_tree(env.observation_space))
        if taken := entries.keys() & {"action", "next", *_OUTCOMES}:
            raise ConfigError(
                f"TorchRL has its own use for the key {taken.pop()!r}, which is also an entry of "
                "this env's observation. Rename that with transforms.MapObservation."
            )
        if taken := self._info_spaces.keys() & {"action", "next", *_OUTCOMES, *entries}:
            raise ConfigError(f"The key {taken.pop()!r} is taken. Leave it out of info_keys.")
        self.observation_spec = self._spec(entries | self._info_spaces)
        self.full_action_spec = self._spec(_named({"action": self._actions}))
        self.reward_spec = data.Unbounded((env.num_envs, 1), device=env.device)
        flag = data.Categorical(2, (env.num_envs, 1), env.device, torch.bool)
        flags = {name: flag.clone() for name in ("done", "terminated", "truncated")}
        self.full_done_spec = data.Composite(flags, shape=self.batch_size, device=env.device)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        moving = self._mask(tensordict, "_step")
        self._leave_out(moving)
        step = self._env.step(_unnamed(self._actions, tensordict["action"]))
        columns = {name: getattr(step, name)[:, None] for name in _OUTCOMES}
        result = self._tensordict(step.final_obs, step.info, columns)
        if moving is None:
            self._restarted = step.done.clone()
            return result
        self._restarted = torch.where(moving, step.done, self._restarted)
        before = self._skip_tensordict(tensordict).select(*result.keys())
        return result.apply(lambda new, old: select(torch, moving.to(new.device), new, old), before)

    def _reset(
        self,
        tensordict: TensorDict | None = None,
        seed: int | None = None,
        options: Info | None = None,
        set_state: bool = False,
        **unknown: object,
    ) -> TensorDict:
        if refused := [*unknown, *["set_state"] * bool(set_state)]:
            raise ConfigError(
                f"reset takes only seed and options, not {', '.join(refused)}. Pass the env's own "
                "as options={...}."
            )
        env, mask = self._env, self._mask(tensordict, "_reset")
        everyone = mask is None
        if mask is None:
            mask, seed = torch.ones_like(self._restarted), self._seed if seed is None else seed
            self._seed = None
        overstepped = self._overstepped
        fresh = self._restarted if overstepped is None else self._restarted & ~overstepped
        # A new graph starts only where every slot does.
        if seed is not None or options or (everyone and env.requires_grad):
            obs = self._slots.reset(seed, host.to_host(mask), [options] * env.num_envs)
        elif everyone and not fresh.any():
            obs = env.reset()
        else:
            obs = env._restart(mask & ~fresh, env.observe())
        self._restarted = self._restarted & ~mask
        if overstepped is not None:
            self._overstepped = left if (left := overstepped & ~mask).any() else None
        return self._tensordict(obs, _reset_info(self._slots) if self._info_spaces else {})

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Takes effect at the next reset of all slots. Returns a seed for whatever comes next."""
        self._set_seed(seed)
        for _ in range(0 if seed is None or static_seed else self._env.num_envs):
            seed = seed_generator(seed)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed

    def detach(self) -> TensorDict:
        """Cut the gradient graph, and return the current observations."""
        return TensorDict(_keyed(self._env.detach()), self.batch_size, self.device)

    def __getattr__(self, name: str) -> Any:
        """The simulator's attributes and methods, with one value or result a slot."""
        try:
            return super().__getattr__(name)
        except AttributeError as missing:
            slots = vars(self).get("_slots")
            if slots is None or name.startswith("_") or hasattr(type(self), name):
                raise
            try:
                if slots.is_method(name):
                    return lambda *args, **kwargs: slots.call(name, None, *args, **kwargs)
                return slots.get(name)
            except SurefootError:
                raise missing from None

    def close(self, *args: object, **options: object) -> None:
        self._env.close()
        super().close(*args, **options)

    def _mask(self, tensordict: TensorDict | None, key: str) -> Tensor | None:
        mask = None if tensordict is None else tensordict.get(key, None)
        return None if mask is None else mask.reshape(-1).to(self._env.device)

    def _leave_out(self, moving: Tensor | None) -> None:
        """Where slots cannot sit a step out, they take it, and must be reset before the next."""
        overstepped = self._overstepped
        if overstepped is not None and (moving is None or (overstepped & moving).any()):
            raise ConfigError(
                f"{self._env.name} steps all its slots together, so one that '_step' has left out "
                "cannot go on from where it stood. Reset it first."
            )
        if moving is not None and not moving.all() and not self._slots.pause(host.to_host(~moving)):
            self._overstepped = ~moving

    def _tensordict(
        self, obs: Tree, info: Mapping[str, Tree], more: dict[str, Tensor] | None = None
    ) -> TensorDict:
        """An info entry that was not reported is 0."""
        entries = _keyed(obs) | (more or {})
        for key, space in self._info_spaces.items():
            blank = host.to_tensor(spaces.zeros(space, self._env.num_envs), self._env.device)
            given = host.to_tensor(info[key], blank.device) if key in info else blank
            entries[key] = given.to(blank.dtype).reshape(blank.shape)
        return TensorDict(entries, self.batch_size, self.device)

    def _spec(self, space: Tree) -> data.TensorSpec:
        size, device = self._env.num_envs, self._env.device
        if isinstance(space, dict):
            parts = {key: self._spec(part) for key, part in space.items()}
            return data.Composite(parts, shape=(size,), device=device)
        shape = (size, *space.shape)
        low, high = (host.to_tensor(bound, device) for bound in spaces.integer_range(space))
        dtype = getattr(torch, spaces.tensor_dtype(space.dtype).name)
        if isinstance(space, MultiBinary):
            return data.Binary(shape=shape, device=device, dtype=dtype)
        if isinstance(space, Box) and not (space.bounded_below | space.bounded_above).any():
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


def _info_spaces(slots: SlotView, keys: Sequence[str] | Mapping[str, Space]) -> dict[str, Space]:
    """The spaces given, or else those of what a reset and one step report."""
    if isinstance(keys, Mapping) or not keys:
        return dict(keys or {})  # type: ignore[arg-type]
    keys = [keys] if isinstance(keys, str) else keys
    slots.env.reset()
    seen = _reset_info(slots) | tree.map(lambda x: host.to_host(x[0]), slots.env.rollout(1).info)
    for key in keys:
        if key not in seen:
            raise ConfigError(
                f"A reset and a step of {slots.env.name} gave no numeric info entry {key!r}. "
                f"{suggest(key, seen)} For one that comes only later, give info_keys as a dict "
                "of names and spaces."
            )
    return {key: spaces.of_batch(seen[key]) for key in keys}


def _reset_info(slots: SlotView) -> dict[str, np.ndarray]:
    return infos.gather(list(slots.reset_infos(slots.everyone).values()))


def _keyed(obs: Tree) -> dict[str, Tree]:
    return _named(obs if isinstance(obs, dict) else {"observation": obs})


def _named(values: Tree) -> Tree:
    """Tuples as dicts with the keys "0", "1", ..., since a TensorDict holds no tuples."""
    if isinstance(values, tuple):
        values = {str(index): value for index, value in enumerate(values)}
    if isinstance(values, dict):
        return {key: _named(value) for key, value in values.items()}
    return values


def _unnamed(like: Tree, values: Tree) -> Tree:
    if isinstance(like, tuple):
        return tuple(_unnamed(child, values[str(index)]) for index, child in enumerate(like))
    if isinstance(like, dict):
        return {key: _unnamed(child, values[key]) for key, child in like.items()}
    return values
