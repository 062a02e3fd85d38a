"""What an env's steps say about a policy: rewards, `info` entries, and how episodes ended."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.agents.averages import Sums
from surefoot.bridge import host
from surefoot.core.records import Rollout, Step
from surefoot.engines.episodes import Array
from surefoot.engines.infos import RESERVED

REWARD = "reward_per_step"
_SUCCESS = ("success", "is_success")


class Episode(NamedTuple):
    slot: int
    total: float
    length: int
    terminated: bool
    diverged: bool
    success: bool


class Reading(NamedTuple):
    sums: Sums
    """Of the reward and of each `info/NAME`, without the steps that diverged."""
    episodes: list[Episode]
    """Those that ended, in order."""
    scores: list[float]
    """What a Monitor or RecordEpisodeStatistics within the env has reported."""


class Reader:
    """Reads the consecutive steps of one env, with one transfer from a device for each batch."""

    def __init__(self) -> None:
        self.reports_success = False
        self.succeeding = np.zeros(0, int)
        """The slots whose episodes have last reported a success."""

    def read(self, steps: Step | Rollout, slots: np.ndarray | None = None) -> Reading:
        """Only the `slots` of this mask count, if it is given."""
        size, device = steps.done.numel(), steps.done.device
        xp = np if device.type == "cpu" else torch  # NumPy is far quicker on a few numbers

        def grid(x: Tensor) -> Array:
            """`[T, N]`"""
            array = x.numpy(force=True) if xp is np else x.detach()
            return array.reshape(-1, steps.done.shape[-1])

        info = {name: grid(x) for name, x in steps.info.items() if x.numel() == size}
        values = {REWARD: grid(steps.reward)} | {
            f"info/{name}": _where_reported(xp, x, info.get(f"_{name}"))
            for name, x in info.items()
            if name not in RESERVED and not (name[:1] == "_" and name[1:] in steps.info)
        }
        done, counted = grid(steps.done), ~info["diverged"]
        if slots is not None:
            chosen = grid(host.to_tensor(slots, device))
            done, counted = done & chosen, counted & chosen
        table = _floats(xp, list(values.values()))
        present = counted & ~xp.isnan(table)
        sums = _floats(xp, [xp.where(present, table, 0).sum((1, 2)), present.sum((1, 2))])
        ends = [done, info["episode_return"], info["step_count"], grid(steps.terminated)]
        ends += [info["diverged"], *(values[f"info/{k}"] for k in _SUCCESS if k in info)]
        if monitored := "episode/r" in info:
            ends.append(
                _where_reported(xp, info["episode/r"], counted & info.get("_episode/r", done))
            )
        if xp is torch:
            packed = host.to_host(torch.cat([sums.flatten(), _floats(xp, ends).flatten()]))
            sums = packed[: sums.numel()].reshape(sums.shape)
            ends = list(packed[sums.size :].reshape(-1, *done.shape))
        named = dict(zip(values, zip(*sums.tolist(), strict=True), strict=True))
        scores = [x for x in ends.pop().ravel().tolist() if not math.isnan(x)] if monitored else []
        return Reading(named, self._episodes(*ends), scores)

    def _episodes(
        self,
        done: np.ndarray,
        total: np.ndarray,
        length: np.ndarray,
        terminated: np.ndarray,
        diverged: np.ndarray,
        *successes: np.ndarray,
    ) -> list[Episode]:
        self.reports_success |= bool(successes)
        success = self._follow(successes, length) if self.reports_success else np.zeros_like(done)
        where = done.nonzero()
        if not len(where[0]):
            return []
        flags = [x[where] != 0 for x in (terminated, diverged, success)]
        columns = [where[1], total[where], length[where].astype(int), *flags]
        return list(map(Episode, *(column.tolist() for column in columns)))

    def _follow(self, successes: tuple[np.ndarray, ...], length: np.ndarray) -> np.ndarray:
        """At each step, the last success that the episode has reported, or false."""
        reported = np.full(length.shape, np.nan)
        for values in successes:
            reported = np.fmax(reported, values)
        success, silent = reported > 0, np.isnan(reported)
        for t in np.flatnonzero(silent.any(1)):
            before = success[t - 1] if t else np.isin(range(len(length[0])), self.succeeding)
            success[t] |= silent[t] & before & (length[t] > 1)
        self.succeeding = np.flatnonzero(success[-1])
        return success


def _where_reported(xp: ModuleType, values: Array, mask: Array | None) -> Array:
    return values if mask is None else xp.where(mask != 0, values, xp.nan)


def _floats(xp: ModuleType, parts: list[Array]) -> Array:
    return np.array(parts, float) if xp is np else torch.stack([x.float() for x in parts])
