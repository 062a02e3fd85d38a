"""The page's panel: its readings, its controls and the reward's plot."""

import functools
import html
import queue
from collections.abc import Callable

import numpy as np
import viser

from surefoot.deploy.viewer.player import Command, Player
from surefoot.deploy.viewer.plot import reward_plot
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
        self._readings = gui.add_html("")
        self._pause = gui.add_button("Pause")
        self._pause.on_click(self._later(self._toggle_pause))
        gui.add_button("Reset").on_click(self._later(self._reset))
        self.follow = gui.add_checkbox("Camera follows", player.can_travel())
        self._sliders: list[viser.GuiSliderHandle[float]] = []
        self._drawn: Command = None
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
        self._plot.content = reward_plot(self._player.rewards)
        drawn = self._player.command_in_force() if self._player.command is None else None
        if drawn and drawn != self._drawn:  # only as it changes, lest a spectator's move be undone
            self._move_sliders(drawn)
        self._drawn = drawn

    def _rows(self, pace: float) -> dict[str, str]:
        player, rows = self._player, {}
        if player.trained_steps is not None:
            rows["Trained for"] = f"{player.trained_steps:,} steps"
        rows["Episode"] = f"{player.seconds:.2f} s, return {player.episode_return:,.1f}"
        if command := player.command_in_force():
            rows["Command"] = _speeds(*command)
        elif self._sliders:
            rows["Command"] = "the task's own"
        rows["Velocity"] = _speeds(*player.velocity())
        rows["Pace"] = "paused" if self.paused else f"{pace:.0%} of real time"
        rows["Last episode"] = rows["Last push"] = "none yet"
        if ending := player.last_episode:
            rows["Last episode"] = (
                f"{ending.how}, {ending.seconds:.1f} s, return {ending.episode_return:,.1f}"
            )
        if push := player.task_push:
            size = f"{push.force:.3g} N" if push.force else f"{push.torque:.3g} N m"
            rows["Last push"] = f"{size} by the task, {player.clock - push.time:.0f} s ago"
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

    def _move_sliders(self, command: tuple[float, ...]) -> None:
        for slider, value in zip(self._sliders, command, strict=False):
            slider.value = round(value, 2)  # type: ignore[misc]

    def _toggle_random(self) -> None:
        if self._random.value:
            self._player.steer(None)
        else:
            self._obey_sliders()

    def _stop(self) -> None:
        self._random.value = False  # type: ignore[misc]
        self._player.steer((0.0, 0.0, 0.0))
        self._move_sliders((0.0, 0.0, 0.0))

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
