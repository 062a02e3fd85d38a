"""`Averages`: running means by name, which never wait for a device until they are read."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from surefoot.bridge import host

Metrics = dict[str, float]
Number = float | np.ndarray | Tensor
"""An array or a tensor stands for its mean."""
Sums = dict[str, tuple[float, float]]
"""For each name, a total and how many values it holds."""


class Averages:
    """NaN counts as no value, so a name's mean is NaN only if it has had no other."""

    def __init__(self, sums: Mapping[str, tuple[float, float]] | None = None) -> None:
        self._sums: Sums = dict(sums or {})
        self._unread: list[tuple[str, Tensor]] = []

    def add(self, name: str, value: Number) -> None:
        """Raises a `TypeError` or a `ValueError` if `value` is no number."""
        if isinstance(value, Tensor):
            if not value.is_cpu:
                self._sums.setdefault(name, (0.0, 0.0))
                self._unread.append((name, value.detach().float().mean()))
                return
            value = (value.detach().float().mean() if value.ndim else value).item()
        number = float(np.mean(value) if isinstance(value, (np.ndarray, list, tuple)) else value)
        self.add_sum(name, *((0.0, 0) if math.isnan(number) else (number, 1)))

    def add_sum(self, name: str, total: float, count: float) -> None:
        old_total, old_count = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = old_total + total, old_count + count

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, count) in sums.items():
            self.add_sum(name, total, count)

    def sums(self) -> Sums:
        """Whatever is still on a device is read now, in one transfer."""
        if self._unread:
            (names, tensors), self._unread = zip(*self._unread, strict=True), []
            for name, value in zip(names, host.to_host(torch.stack(tensors)).tolist(), strict=True):
                self.add(name, value)
        return self._sums

    def means(self) -> Metrics:
        return {
            k: total / count if count else math.nan for k, (total, count) in self.sums().items()
        }
