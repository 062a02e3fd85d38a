"""A Gymnasium `VectorEnv`, in any of its three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import NUMPY, SimStep
from surefoot.engines.vector.slots import VectorSlots


class GymnasiumSlots(VectorSlots):
    """In next-step mode a slot is reset as soon as it ends, so its dummy step never comes."""

    cure = 'Pass the id to sf.make, or use gym.make_vec(..., vectorization_mode="sync").'

    def __init__(self, source: VectorEnv) -> None:
        super().__init__(source, source.single_observation_space, source.single_action_space)
        self._inner = inner = source.unwrapped
        self._has_envs = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        # Their metadata is the dict of the envs' class, to which other vector envs write too.
        mode = getattr(inner, "autoreset_mode", None) or source.metadata.get("autoreset_mode")
        self._same_step = AutoresetMode(mode or "NextStep") is AutoresetMode.SAME_STEP
        self._takes_masks = True
        """Until it shows otherwise."""

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        before = self._obs
        *results, info = self.source.step(action)
        tick = self._tick(*results, info={})  # type: ignore[misc]
        done = tick.terminated | tick.truncated
        if not (self._same_step and NUMPY.maybe(done)):
            return tick._replace(info=self._numbers(info))
        finals = info.get("final_obs")
        if finals is not None and getattr(finals, "dtype", None) != np.dtype(object):  # a batch
            finals = [tree.map(lambda x, i=i: x[i], finals) for i in range(self.size)]
        tick = self._restarted(
            tick, [None if finals is None else finals[i] for i in done.nonzero()[0]], before
        )
        return tick._replace(info=self._last_info(info, done))

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        if not self._has_envs:
            return super().call(name, args, kwargs)
        self._require(name)
        return list(self._inner.call(name, *args, **kwargs))  # type: ignore[attr-defined]

    def set_attr(self, name: str, value: object) -> None:
        if not self._has_envs:
            return super().set_attr(name, value)
        self._require(name)
        self._inner.set_attr(name, [value] * self.size)  # type: ignore[attr-defined]

    def _picture(self, slot: int) -> object:
        return self.source.render()[slot]

    def _reset_all(self, seeds: np.ndarray | None) -> Tree:
        return self.source.reset(seed=self._seed(seeds))[0]

    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        """Many a vector env ignores the mask, which shows in the other slots' observations."""
        if type(self.source) is CartPoleVectorEnv:
            return _reset_cart_poles(self.source, mask, self._seed(seeds))
        if self._takes_masks:
            try:
                obs, _ = self.source.reset(
                    seed=self._seed(seeds), options={"reset_mask": mask.copy()}
                )
            except (AssertionError, ValueError, NotImplementedError):  # as some wrappers refuse
                if self._inner is self.source and self._has_envs:
                    raise  # an env's own error
            else:
                obs = self._observation(obs)
                pairs = zip(tree.leaves(obs), tree.leaves(self._obs), strict=True)
                if all(a[~mask].tobytes() == b[~mask].tobytes() for a, b in pairs):
                    return tree.map(lambda x: x[mask], obs)
        self._takes_masks = False
        return None

    def _seed(self, seeds: np.ndarray | None) -> Any:
        if seeds is None:
            return None
        return seeds.tolist() if self._has_envs else int(seeds[0])

    def _require(self, name: str) -> None:
        """An error within an `AsyncVectorEnv` would end its workers."""
        if not all(self._inner.call("has_wrapper_attr", name)):  # type: ignore[attr-defined]
            raise ConfigError(
                f"The envs of {self.name} have no attribute {name!r}. Check the name."
            )

    def _last_info(self, info: Mapping[str, Any], done: np.ndarray) -> dict[str, np.ndarray]:
        """For the slots that ended, `info` is their reset's, and their step's is within it."""
        own = {k: x for k, x in info.items() if k.lstrip("_") not in ("final_obs", "final_info")}
        if not isinstance(final := info.get("final_info"), Mapping):
            return self._numbers(own)
        parts = [
            {key: x[rows] for key, x in self._numbers(part).items()}
            for part, rows in [(own, ~done), (final, done)]
        ]
        order = np.argsort(np.argsort(done, kind="stable"))
        joined = infos.concatenate(parts, [int((~done).sum()), int(done.sum())])
        return _masked_where_needed({key: x[order] for key, x in joined.items()})

    def _numbers(self, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Gymnasium puts the mask of `a/b` at `a/_b`, and we at `_a/b`."""
        flat, found = infos.flatten(info), {}
        for key, value in flat.items():
            group, slash, leaf = key.rpartition("/")
            is_array = isinstance(value, np.ndarray | torch.Tensor)
            if is_array and not leaf.startswith("_") and value.shape[:1] == (self.size,):
                found[key] = host.to_host(value)
                plain = key.removeprefix("sim/") if leaf in infos.RESERVED else key
                if (mask := flat.get(f"{group}{slash}_{leaf}", flat.get(f"_{plain}"))) is not None:
                    found[f"_{key}"] = host.to_host(mask)
        return _masked_where_needed(found)


def _reset_cart_poles(source: Any, mask: np.ndarray, seed: int | None) -> np.ndarray:
    """What `gym.make_vec("CartPole-v1")` gives takes no mask, so the others are put back."""
    kept = {name: getattr(source, name) for name in ("state", "steps", "prev_done")}
    obs, _ = source.reset(seed=seed)
    for name, old in kept.items():
        setattr(source, name, np.where(mask, getattr(source, name), old))
    return obs[mask]


def _masked_where_needed(info: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without text, entries that no slot reports, and the masks of those that all do."""
    kept = {}
    for key, value in info.items():
        mask = info.get(f"_{key}")
        if not key.startswith("_") and value.dtype.kind in "biuf" and (mask is None or mask.any()):
            kept[key] = value
            if mask is not None and not mask.all():
                kept[f"_{key}"] = mask
    return kept
