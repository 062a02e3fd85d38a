"""`surefoot margins`: where a robot's policy gives way, as one factor at a time is made harder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.agents.evaluation import evaluate
from surefoot.core.errors import ConfigError, notify
from surefoot.core.files import PathLike
from surefoot.core.settings import whole_number
from surefoot.envs.description import deployment
from surefoot.runs.plots import new_figure
from surefoot.runs.progress import printable
from surefoot.runs.scoring import MOST_SLOTS, StoredRun, scoring_env
from surefoot.studies.comparison import table


class Factor(NamedTuple):
    title: str
    unit: float
    """The size of the title's unit."""
    multiples: Sequence[float]
    """From easy to hard, in multiples of the hardest value of the training."""
    usual: float
    """Stands in for that value where it is 0 or less."""

    def values(self, trained: Sequence[float]) -> list[float]:
        hardest = max(trained) if self.multiples[-1] > 1 else min(trained)
        return [x * (hardest if hardest > 0 else self.usual) for x in self.multiples]


def _factors(mass: float) -> dict[str, Factor]:
    """By the name of the robot's argument."""
    return {
        "latency": Factor("Delay (ms)", 1e-3, (0, 1, 1.5, 2, 3), 0.02),
        "friction": Factor("Friction", 1, (2, 1, 0.7, 0.4, 0.2), 0.5),
        "payload": Factor("Payload (% of mass)", 0.01, (0, 1, 2, 4, 6), 0.15),
        "strength": Factor("Motor strength (%)", 0.01, (1.2, 1, 0.8, 0.6, 0.4), 0.9),
        "push": Factor("Hardest push (N)", 1, (0, 1, 2, 4, 6), 5 * mass),
    }


class Point(NamedTuple):
    error: float
    """NaN for a task that follows no velocity."""
    falls: float
    """For a task that can succeed, every episode that does not."""

    def gives_way(self, usual: "Point") -> bool:
        return self.falls > usual.falls + 0.2 or self.error > 1.5 * usual.error


class Sweep(NamedTuple):
    """One factor's scores, by its value in the title's unit."""

    title: str
    points: dict[float, Point]
    trained: Sequence[float]
    """The lowest and the highest value of the training, unless that drew none."""


class Margins:
    """A policy's scores in the world of `surefoot eval`, randomized, with the same seeds in all."""

    def __init__(self, run: StoredRun, episodes: int, seed: int, current_world: bool) -> None:
        episodes = whole_number("episodes", episodes, 1)

        def play(options: Mapping[str, Any]) -> Point:
            slots = min(episodes, MOST_SLOTS)
            with scoring_env(world, slots, randomize=True, env_kwargs=options) as env:
                result = evaluate(run.agent, env, episodes, seed=seed)
            falls = result.terminated if result.success_rate is None else 1 - result.success_rate
            return Point(result.info.get("velocity_error", np.nan), falls)

        with run.env(1, current_world) as world:
            ranges = (deployment(world) or {}).get("trained_on", {})
            if "push" not in ranges:
                raise ConfigError(
                    f"margins needs the run of a legged robot, and {world.name} is none. To score "
                    "it in other worlds, use: surefoot eval RUN --env-kwargs KEY=VALUE"
                )
            recorded = (run.world["deployment"] or {}).get("trained_on")
            ranges, was_drawn = recorded or ranges, recorded and run.settings["randomize"] is True
            self.title, self.usual, self.sweeps = printable(world.name), play({}), list[Sweep]()
            for name, factor in _factors(world.call("mass")[0]).items():
                notify(f"scoring against {name}")
                ends = (0, np.max(ranges[name])) if name == "push" else ranges[name]
                points = {
                    round(x / factor.unit, 6): play({name: x if name == "push" else (x, x)})
                    for x in factor.values(ends)
                }
                drawn = [round(x / factor.unit, 6) for x in ends if was_drawn]
                self.sweeps.append(Sweep(factor.title, points, drawn))

    def __str__(self) -> str:
        rows = [["Factor", "Value", "Error (m/s)", "Falls", "Trained on", "Gives way"]]
        rows.append(["All at random", "", f"{self.usual.error:.3f}", f"{self.usual.falls:.0%}"])
        for title, points, trained in self.sweeps:
            for index, (x, point) in enumerate(points.items()):
                marks = trained and trained[0] <= x <= trained[1], point.gives_way(self.usual)
                numbers = f"{x:.4g}", f"{point.error:.3f}", f"{point.falls:.0%}"
                rows.append(["" if index else title, *numbers, *("yes" * bool(y) for y in marks)])
        return "\n".join(line.rstrip() for line in table(rows).splitlines())

    def draw(self, out: PathLike) -> None:
        with new_figure(out, size=(13, 5), dpi=120) as figure:
            grid = figure.subplots(2, len(self.sweeps), sharex="col", sharey="row")
            for (title, points, trained), column in zip(self.sweeps, grid.T, strict=True):
                x, scores = np.array(list(points)), np.array(list(points.values())) * [1, 100]
                lost = [point.gives_way(self.usual) for point in points.values()]
                for axes, y in zip(column, scores.T, strict=True):
                    axes.plot(x, y, "o-", color="#0072B2")
                    axes.plot(x[lost], y[lost], "X", color="#D55E00", markersize=11)
                    if trained:
                        axes.axvspan(*trained, color="#009E73", alpha=0.15)
                column[1].set(xlabel=title, ylim=(-5, 105))
            grid[0, 0].set(ylabel="Velocity error (m/s)", ylim=(0, None))
            grid[1, 0].set(ylabel="Episodes that fall (%)")
            figure.suptitle(
                f"{self.title}: green is what it was trained on, and ✖ where it gives way"
            )
