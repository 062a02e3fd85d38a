"""`Panel`: the page's controls, readings and plot."""

import functools
import html
import itertools
import queue
from collections.abc import Callable

import matplotlib
import numpy as np
import viser
from matplotlib.colors import to_hex
from viser import uplot

from surefoot.deploy.viewer.player import TOTAL, Player

_AXES = ("Forward, m/s", "Sideways, m/s", "Yaw, rad/s")
_PUSHES = {"Ahead": (1, 0), "Back": (-1, 0), "Left": (0, 1), "Right": (0, -1)}
_PALETTE = [to_hex(matplotlib.colormaps["tab20"](i)) for i in (*range(0, 20, 2), *range(1, 20, 2))]


class Panel:
    """viser calls back from threads of its own, so clicks wait here for `apply_inputs`."""

    _random: viser.GuiCheckboxHandle

    def __init__(self, gui: viser.GuiApi, player: Player, title: str) -> None:
        self._gui, self._player = gui, player
        self._clicks = queue.SimpleQueue[Callable[[], None]]()
        self.paused = False
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.set_panel_label(title)
        gui.main_panel.dock_right()
        gui.main_panel.set_width(360)
        self._readings = gui.add_html("")
        self._pause = gui.add_button("Pause")
        self._pause.on_click(lambda _: self._clicks.put(self._toggle_pause))
        gui.add_button("Reset").on_click(lambda _: self._clicks.put(player.reset))
        self.follow = gui.add_checkbox("Camera follows", player.can_travel())
        self._sliders: list[viser.GuiSliderHandle[float]] = []
        if player.command_range is not None:
            with gui.add_folder("Command"):
                self._add_commands(player.command_range)
        with gui.add_folder("Push"):
            self._strength = gui.add_slider("Speed, m/s", 0.1, 5.0, 0.1, 1.0)
            pushes = gui.add_button_group("Direction", list(_PUSHES))
            pushes.on_click(lambda _: self._clicks.put(functools.partial(self._push, pushes.value)))
        window = gui.add_panel()
        self._rewards = window.add_tab("Reward a step")
        window.float(x=10, y=10, width=380)
        self._plot: viser.GuiUplotHandle | None = None

    def apply_inputs(self) -> None:
        if self._sliders:
            chosen = tuple(float(slider.value) for slider in self._sliders)
            self._player.steer(None if self._random.value else chosen)
        while not self._clicks.empty():
            self._clicks.get()()

    def refresh(self, pace: float) -> None:
        """Update the readings and the plot. `pace` is the share of real time that is kept up."""
        self._readings.content = _table(self._rows(pace))
        names, columns = self._player.rewards.names, self._player.rewards.columns()
        if len(columns[0]) < 2:
            return
        if self._plot is not None and len(self._plot.data) == len(columns):
            if self._plot.data[0][-1] != columns[0][-1]:
                self._plot.data = columns
            return
        if self._plot is not None:  # a term has come that earlier steps did not report
            self._plot.remove()
        lines = [
            uplot.Series(label=name if name == TOTAL else name[len("reward/") :], stroke=colour)
            for name, colour in zip(names, itertools.chain(["black"], itertools.cycle(_PALETTE)))  # noqa: B905
        ]
        with self._rewards:
            self._plot = self._gui.add_uplot(
                columns,
                (uplot.Series(label="seconds"), *lines),
                scales={"x": uplot.Scale(time=False)},
                legend=uplot.Legend(live=False),
                height=170,
            )

    def _rows(self, pace: float) -> dict[str, str]:
        player = self._player
        forward, sideways, yaw = player.velocity()
        rows = {
            "Episode": f"{player.seconds:.2f} s, return {player.episode_return:,.1f}",
            "Velocity": f"{forward:z.2f}, {sideways:z.2f} m/s, yaw {yaw:z.2f} rad/s",
            "Pace": "paused" if self.paused else f"{pace:.0%} of real time",
            "Last episode": "none yet",
            "Last push": "none yet" if player.last_push is None else f"{player.last_push:.2f} m/s",
        }
        if ending := player.last_episode:
            rows["Last episode"] = (
                f"{ending.how}, {ending.seconds:.1f} s, return {ending.episode_return:,.1f}"
            )
        steps = player.trained_steps
        return rows if steps is None else {"Trained for": f"{steps:,} steps", **rows}

    def _add_commands(self, ranges: np.ndarray) -> None:
        """Add sliders, which start at the task's fixed command, or else at half its top speed."""
        self._random = self._gui.add_checkbox("Random", False, hint="The task draws its commands.")
        start = self._player.command or np.clip([ranges[1, 0] / 2, 0, 0], *ranges).round(2)
        for label, low, high, value in zip(_AXES, *ranges, start, strict=True):
            low, high = float(min(round(low, 2), value)), float(max(round(high, 2), value))
            slider = self._gui.add_slider(
                label, low, max(high, low + 0.01), 0.01, float(value), disabled=low == high
            )
            slider.on_update(lambda _: setattr(self._random, "value", False))
            self._sliders.append(slider)

    def _toggle_pause(self) -> None:
        self.paused = not self.paused
        self._pause.label = "Play" if self.paused else "Pause"

    def _push(self, towards: str) -> None:
        self._player.push(*self._strength.value * np.array(_PUSHES[towards]))


def _table(rows: dict[str, str]) -> str:
    cells = "".join(
        f'<tr><td style="opacity: 0.6; width: 7.5em">{html.escape(name)}<td>{html.escape(text)}'
        for name, text in rows.items()
    )
    style = "font-size: 0.8em; font-variant-numeric: tabular-nums; margin: 0 0.7em 0.7em"
    return f'<table style="{style}; white-space: nowrap">{cells}</table>'
