"""Shows how training goes: a live bar on a terminal, and a line now and then elsewhere."""

import math
import time
from collections.abc import Mapping
from typing import Self

from rich import progress
from rich.console import Console

_LINE_SECONDS = 15


class Progress:
    def __init__(self, title: str, start: int, total: int, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible, highlight=False)
        self._title, self._total, self._last_line = title, total, time.monotonic()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            disable=not (visible and self._console.is_terminal),
        )
        self._task = self._bar.add_task(title, total=total, completed=start, status="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, metrics: Mapping[str, float]) -> None:
        steps, result = metrics["steps"], metrics["episode_return"]
        status = f"return {'-' if math.isnan(result) else f'{result:,.1f}'}"
        status += f", {steps / metrics['seconds']:,.0f} steps/s"
        self._bar.update(self._task, completed=steps, status=status)
        due = time.monotonic() - self._last_line >= _LINE_SECONDS or steps >= self._total
        if self._bar.disable and due:
            self._last_line = time.monotonic()
            self._console.out(f"{self._title}: {steps:,} of {self._total:,} steps, {status}")
