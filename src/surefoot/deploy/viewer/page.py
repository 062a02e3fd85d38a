"""The loop that steps the simulation and updates the page, in real time."""

import collections
import time
from collections.abc import Callable

from surefoot.deploy.viewer.panel import Panel
from surefoot.deploy.viewer.player import Player, Policy
from surefoot.deploy.viewer.scene import Scene
from surefoot.deploy.viewer.server import running_server, url_of

_FRAME_SECONDS, _REFRESH_SECONDS, _IDLE_SECONDS = 0.015, 0.2, 0.05
_MAX_CATCH_UP = 0.1
"""Seconds that are made up for after a hold-up. More would show as a burst of speed."""


def serve(
    player: Player, host: str, port: int, title: str, newer: Callable[[], Policy | None] | None
) -> None:
    """Show the player until Ctrl-C. The simulation waits while no page is open."""
    with running_server(host, port, title) as server:
        scene, pacer = Scene(server, player), Pacer()
        panel = Panel(server.gui, player, scene, title)
        print(f"Watch it at {url_of(server)} and stop it with Ctrl-C.", flush=True)
        next_frame = next_refresh = 0.0
        while True:
            panel.apply_inputs()
            if running := bool(server.get_clients()) and not panel.paused:
                player.step()
            if (now := time.monotonic()) >= next_frame:
                with server.atomic():
                    scene.draw(panel.follow.value)
                server.flush()
                # Frames get at most half of the time, and the simulation keeps its pace.
                next_frame = now + max(_FRAME_SECONDS, 2 * (time.monotonic() - now))
            if now >= next_refresh:
                if newer is not None and (found := newer()) is not None:
                    player.set_policy(found)
                panel.refresh(pacer.real_time_factor)
                next_refresh = now + _REFRESH_SECONDS
            if running:
                time.sleep(pacer.wait(time.monotonic(), player.dt))
            else:
                pacer = Pacer()
                time.sleep(_IDLE_SECONDS)


class Pacer:
    """Holds a simulation to real time."""

    def __init__(self) -> None:
        self._due: float | None = None
        self._simulated = 0.0
        self._marks = collections.deque[tuple[float, float]]()
        """The real and the simulated time at each step of the last two seconds."""

    def wait(self, now: float, seconds: float) -> float:
        """How long to sleep after a step that simulated `seconds`."""
        self._due = max((now if self._due is None else self._due) + seconds, now - _MAX_CATCH_UP)
        self._simulated += seconds
        self._marks.append((max(self._due, now), self._simulated))
        while len(self._marks) > 2 and self._marks[0][0] < now - 2:
            self._marks.popleft()
        return max(self._due - now, 0.0)

    @property
    def real_time_factor(self) -> float:
        """Simulated seconds for each real one, lately. It is 1 unless steps take too long."""
        if len(self._marks) < 2:
            return 1.0
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        return min((last - first) / (end - start), 1.0) if end > start else 1.0
