"""What an agent counts as it trains, and the metrics made from it."""

import collections
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from surefoot.bridge import host
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree

Metrics = dict[str, float]


class Statistics:
    """The seconds spent, and the episodes that have ended."""

    def __init__(self, num_envs: int) -> None:
        self.seconds, self._episodes = 0.0, 0
        self._recent = collections.deque[tuple[float, int]](maxlen=max(10, num_envs))
        self._scores = collections.deque[float](maxlen=max(10, num_envs))
        """What a Monitor or RecordEpisodeStatistics within the env has reported."""

    def count(self, rollout: Rollout) -> None:
        done = host.to_host(rollout.done)
        if done.any():
            done &= ~host.to_host(rollout.info["diverged"])
            returns, lengths = (
                host.to_host(rollout.info[name])[done].tolist()
                for name in ("episode_return", "step_count")
            )
            self._recent.extend(zip(returns, lengths, strict=True))
            self._episodes += len(returns)
        if "episode/r" in rollout.info:
            reported = rollout.info.get("_episode/r", rollout.done) & ~rollout.info["diverged"]
            self._scores.extend(
                host.to_host(rollout.info["episode/r"])[host.to_host(reported)].tolist()
            )

    def metrics(self) -> Metrics:
        episode_return, length = np.mean(self._recent, 0) if self._recent else (math.nan, math.nan)
        return {
            "seconds": self.seconds,
            "episode_return": float(episode_return),
            "episode_length": float(length),
            "episodes": self._episodes,
            **({"monitor_return": float(np.mean(self._scores))} if self._scores else {}),
        }

    def state_dict(self) -> dict[str, Tree]:
        return {
            "seconds": self.seconds,
            "episodes": self._episodes,
            "recent": list(self._recent),
            "scores": list(self._scores),
        }

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        self.seconds, self._episodes = state["seconds"], state["episodes"]
        self._recent.clear()
        self._recent.extend(state["recent"])
        self._scores.clear()
        self._scores.extend(state.get("scores", ()))


@torch.no_grad()
def to_floats(values: Mapping[str, Tensor | float]) -> Metrics:
    """The mean of each. Those on a device are read in one transfer."""
    means = {
        k: v.float().mean() if isinstance(v, Tensor) and v.ndim else v for k, v in values.items()
    }
    afar = {k: v.float() for k, v in means.items() if isinstance(v, Tensor) and not v.is_cpu}
    if afar:
        means |= zip(afar, host.to_host(torch.stack(list(afar.values()))), strict=True)
    return {k: float(v.item() if isinstance(v, Tensor) else v) for k, v in means.items()}
