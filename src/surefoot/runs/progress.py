"""Shows how training goes: live bars on a terminal, and a line now and then elsewhere."""

import datetime
import math
from collections.abc import Iterable, Iterator, Mapping

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from surefoot.agents.metrics import REWARD

_SECONDS_BETWEEN_LINES = 15
_HEADLINE_ENDINGS = ("error", "distance", "cost", "fell", "score")


class Display(Progress):
    """A bar for each run that is training, on standard error. It is live within a `with` block."""

    heading = ""
    """A line above the bars."""

    def __init__(self, visible: bool, transient: bool = False) -> None:
        console = Console(stderr=True, highlight=False)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=12),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column()),  # it wraps
            console=console,
            refresh_per_second=2,
            speed_estimate_period=math.inf,  # rows may come minutes apart; Rich keeps 1,000 of them
            transient=transient,
            disable=not (visible and console.is_terminal),
        )
        self.prints_lines = visible and not console.is_terminal

    def add(self, title: str, start: int, total: int) -> "Bar":
        return Bar(self, title, start, total)

    def get_renderables(self) -> Iterator[RenderableType]:
        if self.heading:
            yield Text(printable(self.heading), "bold")
        yield from super().get_renderables()


class Bar:
    """One run's line in a `Display`."""

    def __init__(self, display: Display, title: str, start: int, total: int) -> None:
        self._display, self._total = display, total
        self._latest: dict[str, float] = {}
        self._last_line = display.get_time()
        self._id = display.add_task(printable(title), total=total, completed=start, status="")

    def show(self, row: Mapping[str, float]) -> None:
        display, steps = self._display, int(row["steps"])
        if row.get("compile_seconds", 0) > self._latest.get("compile_seconds", 0):
            display.reset(self._id)  # that wait will not recur, so the rate is measured anew
        self._latest |= {name: value for name, value in row.items() if not math.isnan(value)}
        display.update(self._id, completed=steps)
        task = next(task for task in display.tasks if task.id == self._id)
        status = [*_results(self._latest), *_pace(task)]
        display.update(self._id, status="  ".join(status))
        line_is_due = display.get_time() - self._last_line >= _SECONDS_BETWEEN_LINES
        if display.prints_lines and (line_is_due or steps >= self._total):
            self._last_line = display.get_time()
            status.insert(0, f"{steps:,} of {self._total:,} steps")
            display.console.out(f"{task.description}: {', '.join(status)}")

    def remove(self) -> None:
        self._display.remove_task(self._id)


def headline_info(metrics: Iterable[str]) -> list[str]:
    """Up to two `info` entries whose names say that they measure how well the task is done."""
    entries = [name for name in metrics if name.startswith("info/") and "reward" not in name]
    return [name for name in entries if name.endswith(_HEADLINE_ENDINGS)][:2]


def printable(name: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


def short(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _results(latest: Mapping[str, float]) -> list[str]:
    """The metrics that matter for this task, the most important first."""
    results = []
    if "episode_return" in latest:
        results.append(f"return {short(latest['episode_return'])}")
    elif REWARD in latest:
        results.append(f"reward/step {short(latest[REWARD])}")
    if "eval_return" in latest:
        results.append(f"eval {short(latest['eval_return'])}")
    if "success_rate" in latest:
        results.append(f"success {latest['success_rate']:.0%}")
    for name in headline_info(latest):
        results.append(f"{printable(name.removeprefix('info/'))} {short(latest[name])}")
    return results


def _pace(task: Task) -> list[str]:
    """The rate and the time that is left, as far as those are known."""
    pace = [f"{task.speed:,.0f} steps/s"] if task.speed else []
    if task.time_remaining:
        pace.append(f"{datetime.timedelta(seconds=round(task.time_remaining))} left")
    return pace
