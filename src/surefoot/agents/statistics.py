"""What an agent counts as it trains, and the metrics made from it.

A *level*, such as `steps` or `episode_return`, is reported as it stands. Every other metric is a
mean over the time since it was last reported: an iteration for a callback, and a row for a run.
"""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from surefoot.agents import distributed
from surefoot.agents.averages import Averages, Metrics, Number, Sums
from surefoot.agents.readings import Reader
from surefoot.core.errors import ConfigError, warn
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree

SUCCESS_RATE = "success_rate"
_AXES = ("steps", "seconds")
_RESERVED = (
    *_AXES,
    *("episode_return", "episode_length", "episodes"),
    *("skipped_updates", "diverged", "bad_gradients", "compile_seconds"),
)


class _Span(NamedTuple):
    """The means over some stretch of training."""

    measured: Averages
    """Ours, from the env's steps."""
    logged: Averages
    """The algorithm's and the user's. They win where a name is in both."""

    @classmethod
    def of(cls, measured: Sums | None = None, logged: Sums | None = None) -> "_Span":
        return cls(Averages(measured), Averages(logged))

    def sums(self) -> list[Sums]:
        return [self.measured.sums(), self.logged.sums()]

    def metrics(self, levels: Metrics, counters: Metrics, reports_success: bool) -> Metrics:
        measured, logged = self.measured.means(), self.logged.means()
        if not reports_success:
            measured.pop(SUCCESS_RATE, None)
        ours = {name: value for name, value in measured.items() if name not in logged}
        return {**levels, **logged, **counters, **ours, **{name: levels[name] for name in _AXES}}


class Statistics:
    """The seconds spent, the episodes that have ended, and the means that are being gathered."""

    def __init__(self, num_envs: int) -> None:
        self.seconds, self._episodes = 0.0, 0
        self._recent = collections.deque[tuple[float, int]](maxlen=max(10, num_envs))
        self._scores = collections.deque[float](maxlen=max(10, num_envs))
        self._reader = Reader()
        self._iteration, self._ended, self._row = _Span.of(), _Span.of(), _Span.of()
        self._levels: Metrics = {}
        self._counters: Metrics = {}
        self._reported: Metrics = {}
        self._refused: set[str] = set()

    @property
    def episode_return(self) -> float:
        return float(np.mean(self._recent, 0)[0]) if self._recent else math.nan

    # Within an iteration.

    def count(self, rollout: Rollout) -> None:
        sums, episodes, scores = self._reader.read(rollout)
        self._scores.extend(scores)
        episodes = [episode for episode in episodes if not episode.diverged]
        self._recent.extend((episode.total, episode.length) for episode in episodes)
        self._episodes += len(episodes)
        sums[SUCCESS_RATE] = sum(episode.success for episode in episodes), len(episodes)
        self._iteration.measured.merge(sums)

    def log(self, name: str, value: Number) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"log takes a metric's name and then its value, but got {name!r}.")
        if name in _RESERVED:
            raise ConfigError(f"{name!r} is a metric that Surefoot counts. Log under another name.")
        self._add(name, value)

    def settle(self, diagnostics: Mapping[str, Number]) -> Metrics:
        """The means of these and of what has been logged, read from a device in one transfer."""
        for name, value in diagnostics.items():
            self._add(name, value)
        return self._iteration.logged.means()

    def report(self, steps: int, counters: Metrics) -> Metrics:
        """End the iteration, and return its metrics."""
        episode_return, length = np.mean(self._recent, 0) if self._recent else (math.nan, math.nan)
        self._levels = {
            "steps": steps,
            "seconds": self.seconds,
            "episode_return": float(episode_return),
            "episode_length": float(length),
            "episodes": self._episodes,
        }
        if self._scores:
            self._levels["monitor_return"] = float(np.mean(self._scores))
        self._counters, self._ended, self._iteration = counters, self._iteration, _Span.of()
        self._reported = self._ended.metrics(self._levels, counters, self._reader.reports_success)
        return dict(self._reported)

    # Within a run.

    def keep(self, metrics: Mapping[str, Number]) -> None:
        """Count the iteration towards the next row, with its metrics as a callback left them."""
        self._row.measured.merge(self._ended.measured.sums())
        logged = self._ended.logged.sums()
        for name, value in metrics.items():
            if name not in self._reported or value is not self._reported[name]:
                self._keep_users(str(name), value)
            elif name in logged:
                self._row.logged.add_sum(name, *logged[name])

    def row(self) -> Metrics:
        """End the row, and return it. Every rank must ask, and rank 0's holds the means of all."""
        late = self._iteration.logged  # what the last callback logged
        self._row.logged.merge(late.sums())
        measured, logged = self._row.sums()
        shares = distributed.to_first((measured, logged, self._reader.reports_success))
        # A name stays its user's, so that no column mixes their values with ours.
        taken = self._row.logged.sums().keys() & self._row.measured.sums().keys()
        self._iteration = _Span.of()
        self._row = _Span.of(logged=dict.fromkeys(sorted(taken), (0.0, 0.0)))
        whole = _Span.of()
        for measured, logged, _ in shares:
            whole.measured.merge(measured)
            whole.logged.merge(logged)
        return whole.metrics(self._levels, self._counters, any(share[2] for share in shares))

    def state_dict(self) -> dict[str, Tree]:
        return {
            "seconds": self.seconds,
            "episodes": self._episodes,
            "recent": list(self._recent),
            "scores": list(self._scores),
            "iteration": self._iteration.sums(),
            "row": self._row.sums(),
            "succeeding": self._reader.succeeding.tolist(),
            "reports_success": self._reader.reports_success,
        }

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        self.seconds, self._episodes = state["seconds"], state["episodes"]
        self._recent.clear()
        self._recent.extend(state["recent"])
        self._scores.clear()
        self._scores.extend(state["scores"])
        self._iteration, self._row = _Span.of(*state["iteration"]), _Span.of(*state["row"])
        self._reader.succeeding = np.array(state["succeeding"], int)
        self._reader.reports_success = state["reports_success"]

    def _add(self, name: str, value: Number) -> None:
        try:
            self._iteration.logged.add(name, value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The metric {name!r} must be a number, not {value!r}.") from error

    def _keep_users(self, name: str, value: Number) -> None:
        try:
            self._row.logged.add(name, value)
        except (TypeError, ValueError):
            if name not in self._refused:
                self._refused.add(name)
                warn(f"The callback's metric {name!r} is {value!r}, no number, and is not logged.")
