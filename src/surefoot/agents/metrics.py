"""From an env's steps and an algorithm's diagnostics to metrics.

A *level*, such as `steps` or `episode_return`, is reported as it stands. Every other metric is a
mean over the time since it was last reported: an iteration for a callback, and a row for a run.
"""

import collections
import math
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.agents import distributed
from surefoot.bridge import host
from surefoot.core.errors import ConfigError, SimulatorError, warn_once
from surefoot.core.records import IDLE, Rollout, Step
from surefoot.core.tree import Tree
from surefoot.engines.episodes import Array
from surefoot.engines.infos import RESERVED

Metrics = dict[str, float]
Number = float | np.ndarray | Tensor
"""An array or a tensor stands for its mean."""
Sums = dict[str, tuple[float, float]]
"""For each name, a total and how many values it holds."""

REWARD, SUCCESS_RATE = "reward_per_step", "success_rate"
AXES = ("steps", "seconds")
_COUNTED_BY_SUREFOOT = (
    *AXES,
    *("episode_return", "episode_length", "episodes"),
    *("skipped_updates", "diverged", "bad_gradients", "compile_seconds"),
)
_SUCCESS_KEYS = ("success", "is_success")
_SEQUENCES = (np.ndarray, list, tuple)


class Averages:
    """Running means by name, which never wait for a device until they are read.

    NaN counts as no value, so a name's mean is NaN only if it has had no other.
    """

    def __init__(self, sums: Sums | None = None) -> None:
        self._sums = dict(sums or {})
        self._on_device: list[tuple[str, Tensor]] = []

    def add(self, name: str, value: Number) -> None:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                self._sums.setdefault(name, (0.0, 0.0))
                self._on_device.append((name, value.detach().float().mean()))
                return
            value = (value.detach().float().mean() if value.ndim else value).item()
        try:
            number = float(np.mean(value) if isinstance(value, _SEQUENCES) else value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The metric {name!r} must be a number, not {value!r}.") from error
        self.merge({name: (0.0, 0) if math.isnan(number) else (number, 1)})

    def merge(self, sums: Sums) -> None:
        for name, (total, count) in sums.items():
            old_total, old_count = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = old_total + total, old_count + count

    def sums(self) -> Sums:
        """Whatever is still on a device is read now, in one transfer."""
        if self._on_device:
            (names, tensors), self._on_device = zip(*self._on_device, strict=True), []
            for name, value in zip(names, host.to_host(torch.stack(tensors)).tolist(), strict=True):
                self.add(name, value)
        return self._sums

    def means(self) -> Metrics:
        return {
            k: total / count if count else math.nan for k, (total, count) in self.sums().items()
        }


class Episode(NamedTuple):
    slot: int
    total_reward: float
    """Minus infinity if it diverged, since any other figure could beat a sound episode's."""
    length: int
    terminated: bool
    diverged: bool
    success: bool


def require_sound(diverged: int, steps: int) -> None:
    if diverged >= 0.9 * steps:
        raise SimulatorError(
            f"The simulation diverged in {diverged:,} of {steps:,} steps, so nothing can be learnt "
            "or scored in it. Look for NaN or infinity in the env's options, observations and "
            "rewards, or use a smaller time step."
        )


class EpisodeTracker:
    """Summarises the consecutive steps of one env, with one transfer from a device a batch."""

    def __init__(self, remembered: int = 0) -> None:
        self.monitor_returns = collections.deque[float](maxlen=remembered)
        """The latest that a Monitor or RecordEpisodeStatistics within the env has reported."""
        self.reports_success = False
        self.succeeding = np.zeros(0, int)
        """The slots whose episodes have last reported a success."""

    def summarize(
        self, steps: Step | Rollout, slots: np.ndarray | None = None
    ) -> tuple[Sums, list[Episode]]:
        """The sums of the reward and of each `info/NAME`, and the episodes that ended, in order.

        The sums leave out steps that diverged or were idle. Given `slots`, only those count.
        """
        size, device = steps.done.numel(), steps.done.device
        xp = np if device.type == "cpu" else torch  # NumPy is far quicker on a few numbers

        def grid(x: Tensor) -> Array:
            """An array of `xp`, of shape `[T, N]`."""
            array = x.numpy(force=True) if xp is np else x.detach()
            return array.reshape(-1, steps.done.shape[-1])

        info = {name: grid(x) for name, x in steps.info.items() if x.numel() == size}
        values = {REWARD: grid(steps.reward)} | {
            f"info/{name}": _where_reported(xp, x, info.get(f"_{name}"))
            for name, x in info.items()
            if name not in RESERVED and not (name[:1] == "_" and name[1:] in steps.info)
        }
        done, counted = grid(steps.done), ~(info["diverged"] | info.get(IDLE, False))
        if slots is not None:
            chosen = grid(host.to_tensor(slots, device))
            done, counted = done & chosen, counted & chosen
        table = _stack_floats(xp, list(values.values()))
        present = counted & ~xp.isnan(table)
        sums = _stack_floats(xp, [xp.where(present, table, 0).sum((1, 2)), present.sum((1, 2))])

        ends = [done, info["episode_return"], info["step_count"], grid(steps.terminated)]
        ends += [info["diverged"], *(values[f"info/{k}"] for k in _SUCCESS_KEYS if k in info)]
        if monitored := "episode/r" in info:
            reported = counted & info.get("_episode/r", done)
            ends.append(_where_reported(xp, info["episode/r"], reported))
        if xp is torch:
            packed = host.to_host(torch.cat([sums.flatten(), _stack_floats(xp, ends).flatten()]))
            sums = packed[: sums.numel()].reshape(sums.shape)
            ends = list(packed[sums.size :].reshape(-1, *done.shape))
        named = dict(zip(values, zip(*sums.tolist(), strict=True), strict=True))
        if monitored:
            self.monitor_returns.extend(x for x in ends.pop().ravel().tolist() if not math.isnan(x))
        return named, self._ended_episodes(*ends)

    def _ended_episodes(
        self,
        done: np.ndarray,
        total_reward: np.ndarray,
        length: np.ndarray,
        terminated: np.ndarray,
        diverged: np.ndarray,
        *successes: np.ndarray,
    ) -> list[Episode]:
        self.reports_success |= bool(successes)
        success = np.zeros_like(done)
        if self.reports_success:
            success = self._latest_success(successes, length)
        where = done.nonzero()
        if not len(where[0]):
            return []
        terminated, diverged, success = (x[where] != 0 for x in (terminated, diverged, success))
        returns = np.where(diverged, -np.inf, total_reward[where])
        flags = [terminated, diverged, success & ~diverged]
        columns = [where[1], returns, length[where].astype(int), *flags]
        return list(map(Episode, *(column.tolist() for column in columns)))

    def _latest_success(self, successes: tuple[np.ndarray, ...], length: np.ndarray) -> np.ndarray:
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


def _stack_floats(xp: ModuleType, parts: list[Array]) -> Array:
    return np.array(parts, float) if xp is np else torch.stack([x.float() for x in parts])


class _Period:
    """The means over an iteration or a row.

    The `measured` ones come from the env's steps. The `logged` ones are the algorithm's and the
    user's, and win where a name is in both.
    """

    def __init__(self, measured: Sums | None = None, logged: Sums | None = None) -> None:
        self.measured, self.logged = Averages(measured), Averages(logged)

    def sums(self) -> list[Sums]:
        return [self.measured.sums(), self.logged.sums()]


class Statistics:
    """What an agent counts as it trains: seconds, ended episodes, and the means being gathered."""

    def __init__(self, num_envs: int) -> None:
        self.seconds, self._episodes = 0.0, 0
        self._recent = collections.deque[tuple[float, int]](maxlen=max(10, num_envs))
        self._tracker = EpisodeTracker(max(10, num_envs))
        self._iteration, self._last_iteration, self._row = _Period(), _Period(), _Period()
        self._levels: Metrics = {}
        self._counters: Metrics = {}
        self._reported: Metrics = {}
        self._steps = self._diverged = 0
        """Since it was last judged whether the env is sound."""

    # Within an iteration.

    def count(self, rollout: Rollout) -> None:
        sums, episodes = self._tracker.summarize(rollout)
        self._recent.extend((episode.total_reward, episode.length) for episode in episodes)
        diverged = sum(episode.diverged for episode in episodes)
        self._episodes += len(episodes) - diverged
        sums[SUCCESS_RATE] = sum(episode.success for episode in episodes), len(episodes)
        self._iteration.measured.merge(sums)
        self._steps, self._diverged = self._steps + rollout.done.numel(), self._diverged + diverged
        if self._steps >= max(16, 4 * rollout.done.shape[-1]):  # too many to be so by chance
            diverged, steps, self._diverged, self._steps = self._diverged, self._steps, 0, 0
            require_sound(diverged, steps)

    def log(self, name: str, value: Number) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"log takes a metric's name and then its value, but got {name!r}.")
        if name in _COUNTED_BY_SUREFOOT:
            raise ConfigError(f"{name!r} is a metric that Surefoot counts. Log under another name.")
        self._iteration.logged.add(name, value)

    def add_diagnostics(self, diagnostics: Mapping[str, Number]) -> Metrics:
        """Returns the means of these and of what has been logged, read in one transfer."""
        for name, value in diagnostics.items():
            self._iteration.logged.add(name, value)
        return self._iteration.logged.means()

    def end_iteration(self, steps: int, counters: Metrics) -> Metrics:
        """Returns the iteration's metrics."""
        # One that diverged counts as the worst of the others, so that the curve stays readable.
        worst = min((x for x in self._recent if x[0] > -math.inf), default=(-math.inf, math.nan))
        recent = [x if x[0] > -math.inf else worst for x in self._recent]
        episode_return, length = np.mean(recent or [(math.nan, math.nan)], 0).tolist()
        self._levels = {
            "steps": steps,
            "seconds": self.seconds,
            "episode_return": episode_return,
            "episode_length": length,
            "episodes": self._episodes,
        }
        if self._tracker.monitor_returns:
            self._levels["monitor_return"] = float(np.mean(self._tracker.monitor_returns))
        self._counters, self._last_iteration, self._iteration = counters, self._iteration, _Period()
        self._reported = self._metrics(self._last_iteration, self._tracker.reports_success)
        return dict(self._reported)

    # Within a run.

    def add_to_row(self, metrics: Mapping[str, Number]) -> None:
        """Count the last iteration towards the row, with its metrics as a callback left them."""
        measured, logged = self._last_iteration.sums()
        self._row.measured.merge(measured)
        for name, value in metrics.items():
            if name not in self._reported or value is not self._reported[name]:
                try:
                    self._row.logged.add(str(name), value)
                except ConfigError:
                    message = f"The callback's metric {name!r} is no number, and is not logged."
                    warn_once(self, message)
            elif name in logged:
                self._row.logged.merge({name: logged[name]})

    def end_row(self) -> Metrics:
        """Returns the row. Every rank must ask, and rank 0's holds the means of all."""
        self._row.logged.merge(self._iteration.logged.sums())  # what the last callback logged
        measured, logged = self._row.sums()
        shares = distributed.to_first((measured, logged, self._tracker.reports_success))
        # A name stays its user's, so that no column mixes their values with ours.
        taken = sorted(logged.keys() & measured.keys())
        self._iteration, self._row = _Period(), _Period(logged=dict.fromkeys(taken, (0.0, 0.0)))
        whole = _Period()
        for measured, logged, _ in shares:
            whole.measured.merge(measured)
            whole.logged.merge(logged)
        return self._metrics(whole, any(reports_success for _, _, reports_success in shares))

    def state_dict(self) -> dict[str, Tree]:
        return {
            "seconds": self.seconds,
            "episodes": self._episodes,
            "recent": list(self._recent),
            "scores": list(self._tracker.monitor_returns),
            "iteration": self._iteration.sums(),
            "row": self._row.sums(),
            "succeeding": self._tracker.succeeding.tolist(),
            "reports_success": self._tracker.reports_success,
        }

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        self.seconds, self._episodes = state["seconds"], state["episodes"]
        self._recent = collections.deque(state["recent"], self._recent.maxlen)
        self._tracker.monitor_returns = collections.deque(state["scores"], self._recent.maxlen)
        self._iteration, self._row = _Period(*state["iteration"]), _Period(*state["row"])
        self._tracker.succeeding = np.array(state["succeeding"], int)
        self._tracker.reports_success = state["reports_success"]

    def _metrics(self, period: _Period, reports_success: bool) -> Metrics:
        measured, logged = period.measured.means(), period.logged.means()
        if not reports_success:
            measured.pop(SUCCESS_RATE, None)
        ours = {name: value for name, value in measured.items() if name not in logged}
        axes = {name: self._levels[name] for name in AXES}
        return {**self._levels, **logged, **self._counters, **ours, **axes}
