"""The page's panel: its readings, its controls and the reward's plot."""

import functools
import html
import queue
from collections.abc import Callable

import numpy as np
import viser

from surefoot.deploy.viewer.player import HISTORY_SECONDS, TOTAL, Player, RewardHistory
from surefoot.deploy.viewer.scene import Scene

_AXES = ("Forward, m/s", "Sideways, m/s", "Yaw, rad/s")
_PUSHES = {"Ahead": (1, 0), "Back": (-1, 0), "Left": (0, 1), "Right": (0, -1)}
_PUSH_SPEEDS = (0.1, 5.0)


class Panel:
    """viser calls back from threads of its own, so inputs wait here for `apply_inputs`."""

    _random: viser.GuiCheckboxHandle
    _range: np.ndarray

    def __init__(self, gui: viser.GuiApi, player: Player, scene: Scene, title: str) -> None:
        self._gui, self._player, self._scene = gui, player, scene
        self._inputs = queue.SimpleQueue[Callable[[], None]]()
        self.paused = False
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.set_panel_label(title)
        gui.main_panel.dock_right()  # beside the scene, so that it covers none of it
        gui.main_panel.set_width(330)
        self._pause = gui.add_button("Pause")
        self._pause.on_click(self._later(self._toggle_pause))
        gui.add_button("Reset").on_click(self._later(self._reset))
        self._readings = gui.add_html("")  # below those, which its changing height would move
        self.follow = gui.add_checkbox("Camera follows", player.can_travel())
        self._sliders: list[viser.GuiSliderHandle[float]] = []
        if player.command_range is not None:
            with gui.add_folder("Command"):
                self._add_commands(player.command_range)
        with gui.add_folder("Push"):
            self._strength = gui.add_slider("Speed, m/s", *_PUSH_SPEEDS, 0.1, 1.0)
            pushes = gui.add_button_group("Direction", list(_PUSHES))
            pushes.on_click(lambda _: self._inputs.put(functools.partial(self._push, pushes.value)))
        self._plot = gui.add_html("")

    def apply_inputs(self) -> None:
        while not self._inputs.empty():
            self._inputs.get()()

    def refresh(self, pace: float) -> None:
        """Update the readings and the plot. `pace` is the share of real time that is kept up."""
        rows = (f"<tr><td>{name}<td>{html.escape(x)}" for name, x in self._rows(pace).items())
        self._readings.content = f'<table class="readings">{"".join(rows)}</table>'
        self._plot.content = _reward_plot(self._player.rewards)

    def _rows(self, pace: float) -> dict[str, str]:
        player, rows = self._player, {}
        if player.trained_steps is not None:
            rows["Trained for"] = f"{player.trained_steps:,} steps"
        rows["Episode"] = f"{player.seconds:.2f} s, return {player.episode_return:,.1f}"
        if command := player.command_in_force():
            rows["Command"] = _speeds(*command)
        rows["Velocity"] = _speeds(*player.velocity())
        rows["Pace"] = "paused" if self.paused else f"{pace:.0%} of real time"
        rows["Last episode"] = rows["Last push"] = "none yet"
        if ending := player.last_episode:
            rows["Last episode"] = (
                f"{ending.how}, {ending.seconds:.1f} s, return {ending.episode_return:,.1f}"
            )
        if player.task_push is not None:
            rows["Last push"] = f"{player.task_push:.3g} N, by the task"
        elif player.last_push is not None:
            rows["Last push"] = f"{player.last_push:.2f} m/s"
        return rows

    def _add_commands(self, ranges: np.ndarray) -> None:
        """Add sliders, which start at the task's fixed command, or else at half its top speed."""
        start = self._player.command or np.clip([ranges[1, 0] / 2, 0, 0], *ranges).round(2)
        self._range = np.array(
            [np.fmin(ranges[0].round(2), start), np.fmax(ranges[1].round(2), start)]
        )
        self._random = self._gui.add_checkbox("Random", False, hint="The task draws its commands.")
        self._random.on_update(self._later(self._toggle_random))
        for label, (low, high), value in zip(_AXES, self._range.T.tolist(), start, strict=True):
            slider = self._gui.add_slider(
                label, low, max(high, low + 0.01), 0.01, float(value), disabled=low == high
            )
            slider.on_update(self._later(self._obey_sliders))
            self._sliders.append(slider)
        self._gui.add_button("Stop").on_click(self._later(self._stop))
        self._obey_sliders()

    def _later(self, action: Callable[[], None]) -> Callable[[viser.GuiEvent], None]:
        """A callback for what a spectator does. viser also calls it when we set a value."""
        return lambda event: None if event.client_id is None else self._inputs.put(action)

    def _obey_sliders(self) -> None:
        """A slider's box takes any number, until it is left."""
        self._random.value = False  # type: ignore[misc]
        self._player.steer(tuple(np.clip([x.value for x in self._sliders], *self._range).tolist()))

    def _toggle_random(self) -> None:
        if self._random.value:
            self._player.steer(None)
        else:
            self._obey_sliders()

    def _stop(self) -> None:
        self._random.value = False  # type: ignore[misc]
        self._player.steer((0.0, 0.0, 0.0))
        for slider in self._sliders:
            slider.value = 0.0  # type: ignore[misc]

    def _toggle_pause(self) -> None:
        self.paused = not self.paused
        self._pause.label = "Play" if self.paused else "Pause"

    def _reset(self) -> None:
        self._player.reset()
        self._scene.aim_cameras()

    def _push(self, towards: str) -> None:
        speed = np.clip(self._strength.value, *_PUSH_SPEEDS)
        self._player.push(*speed * np.array(_PUSHES[towards]))


def _speeds(forward: float, sideways: float, yaw: float) -> str:
    return f"{forward:z.2f}, {sideways:z.2f} m/s, yaw {yaw:z.2f} rad/s"


def _reward_plot(history: RewardHistory) -> str:
    """A row for the reward and for each term, with a line on its own scale, and its value."""
    times, *columns = history.columns()
    if not len(times):
        return ""
    ages = times[-1] - times
    rows = [_plot_row(name, ages, x) for name, x in zip(history.names, columns, strict=True)]
    return (
        '<table class="plot"><tr><th class="name">Reward a step<th class="range">'
        f'<th>last {HISTORY_SECONDS} s<th class="value">last 1 s{"".join(rows)}</table>'
    )


def _plot_row(name: str, ages: np.ndarray, values: np.ndarray) -> str:
    """The line is drawn in a unit square, whose scale always reaches to zero."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    span = (high - low) or 1
    across, down, zero = 1 - ages / HISTORY_SECONDS, (high - values) / span, high / span
    points = " ".join(f"{x:.3f},{y:.3f}" for x, y in zip(across, down, strict=True))
    label = name if name == TOTAL else html.escape(name[len("reward/") :])
    return (
        f'<tr><td class="name" title="{label}">{label}'
        f'<td class="range"><div><span>{_number(high)}</span><span>{_number(low)}</span></div>'
        '<td><svg viewBox="0 0 1 1" preserveAspectRatio="none">'
        f'<line x2="1" y1="{zero:.3f}" y2="{zero:.3f}"/><polyline points="{points}"/></svg>'
        f'<td class="value">{_number(values[ages < 0.99].mean())}'
    )


def _number(value: float) -> str:
    """Three digits, or two where zeros or an exponent take up the room."""
    return f"{value:z.3g}" if 0.1 <= abs(value) < 1000 else f"{value:z.2g}"
