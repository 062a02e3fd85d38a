"""Shows how training goes: a live bar on a terminal, and a line now and then elsewhere."""

import collections
import datetime
import math
import time
from collections.abc import Iterable, Mapping
from typing import Self

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from surefoot.agents.readings import REWARD

_LINE_SECONDS = 15
_RATE_SECONDS = 30
"""The rate is that of about the last so many seconds."""
_BAR_WIDTHS = range(8, 41)
_MOST_ENTRIES = 2
_TELLING = ("error", "distance", "cost", "fell", "score")


class Progress:
    def __init__(self, title: str, start: int, total: int, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible, highlight=False)
        self._title, self._start, self._total = printable(title), start, total
        self._steps, self._latest = start, dict[str, float]()
        self._began = self._last_line = time.monotonic()
        self._marks = collections.deque[tuple[float, int]]()
        self._rate: float | None = None
        self._live: Live | None = None
        if visible and self._console.is_terminal:
            self._live = Live(console=self._console, get_renderable=self._bar, refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def __rich__(self) -> Table:
        return self._bar()

    def show(self, row: Mapping[str, float]) -> None:
        now, self._steps = time.monotonic(), int(row["steps"])
        self._latest = self._latest | {k: v for k, v in row.items() if not math.isnan(v)}
        # By the clock, which counts evaluating and saving. A wait for a compiler will not recur.
        clock = now - row.get("compile_seconds", 0)
        while len(self._marks) > 1 and clock - self._marks[1][0] > _RATE_SECONDS:
            self._marks.popleft()
        then, steps = self._marks[0] if self._marks else (self._began, self._start)
        self._marks.append((clock, self._steps))
        self._rate = (self._steps - steps) / max(clock - then, 1e-6) if clock > then else None
        due = now - self._last_line >= _LINE_SECONDS or self._steps >= self._total
        if due and not self._live:
            self._last_line = now
            status = ", ".join([*self._results(), *self._pace()])
            self._console.out(f"{self._title}: {self._steps:,} of {self._total:,} steps, {status}")

    def _results(self) -> list[str]:
        """What matters for this task, the most telling first."""
        latest = self._latest
        results = []
        if "episode_return" in latest:
            results.append(f"return {short(latest['episode_return'])}")
        elif REWARD in latest:
            results.append(f"reward/step {short(latest[REWARD])}")
        if "eval_return" in latest:
            results.append(f"eval {short(latest['eval_return'])}")
        if "success_rate" in latest:
            results.append(f"success {latest['success_rate']:.0%}")
        for name in telling(latest):
            results.append(f"{printable(name.removeprefix('info/'))} {short(latest[name])}")
        return results

    def _pace(self) -> list[str]:
        rate = [] if self._rate is None else [f"{self._rate:,.0f} steps/s"]
        if self._steps >= self._total:
            return [*rate, f"took {_clock(time.monotonic() - self._began)}"]
        if not self._rate:
            return rate
        return [*rate, f"{_clock((self._total - self._steps) / self._rate)} left"]

    def _bar(self) -> Table:
        """One line. A narrow one loses the title, then the bar, then the lesser results."""
        share = f"{min(100, 100 * self._steps // max(self._total, 1))}%"
        results, pace, width = self._results(), self._pace(), self._console.width

        def status() -> str:
            return "  ".join([share, *results, *pace])

        while cell_len(status()) > width and (results[1:] or pace[1:]):
            results.pop() if results[1:] else pace.pop(0)
        room = width - cell_len(status()) - 1
        cells: list[Text | ProgressBar] = []
        if room - cell_len(self._title) - 1 >= _BAR_WIDTHS[0]:
            cells.append(Text(self._title))
            room -= cell_len(self._title) + 1
        if room >= _BAR_WIDTHS[0]:
            cells.append(ProgressBar(self._total, self._steps, min(room, _BAR_WIDTHS[-1])))
        line = Table.grid(padding=(0, 1))
        line.add_row(*cells, Text(status(), no_wrap=True, overflow="ellipsis"))
        return line


def telling(names: Iterable[str]) -> list[str]:
    """The few `info` entries whose names say that they measure how well the task is done."""
    entries = [name for name in names if name.startswith("info/") and "reward" not in name]
    return [name for name in entries if name.endswith(_TELLING)][:_MOST_ENTRIES]


def printable(name: str) -> str:
    """With control characters spelt out, so that a name cannot move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


def short(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
