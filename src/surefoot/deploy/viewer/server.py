"""The page's server, and the loop that keeps it up to date in real time."""

import collections
import contextlib
import errno
import io
import ipaddress
import socket
import time
from collections.abc import Callable, Iterator

import viser

from surefoot.core.errors import ConfigError, notify
from surefoot.deploy.viewer.panel import Panel
from surefoot.deploy.viewer.player import Player
from surefoot.deploy.viewer.scene import Scene

_FRAME_SECONDS, _REFRESH_SECONDS, _IDLE_SECONDS = 0.015, 0.2, 0.05
_MAX_CATCH_UP = 0.1
"""Seconds that are made up for after a hold-up. More would show as a burst of speed."""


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


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Any page could ask viser to open a tunnel to this machine through an outside host."""


def serve(player: Player, host: str, port: int, title: str, update: Callable[[], None]) -> None:
    """Show the player until Ctrl-C. The simulation waits while no page is open."""
    with running_server(host, port) as server:
        scene, panel, pacer = Scene(server, player), Panel(server.gui, player, title), Pacer()
        print(f"Watch it at {_url(server)} and stop it with Ctrl-C.", flush=True)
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
                update()
                panel.refresh(pacer.real_time_factor)
                next_refresh = now + _REFRESH_SECONDS
            if running:
                time.sleep(pacer.wait(time.monotonic(), player.dt))
            else:
                pacer = Pacer()
                time.sleep(_IDLE_SECONDS)


@contextlib.contextmanager
def running_server(host: str, port: int) -> Iterator[viser.ViserServer]:
    """A server on exactly that port.

    viser would go on to the next, while a tab or an SSH tunnel still showed whatever holds this.
    """
    address = _free_address(host, port)
    with contextlib.redirect_stdout(io.StringIO()):  # its banner
        server = _Server(address, port, verbose=False)
    try:
        if port not in (0, server.get_port()):
            raise _port_taken(port)
        if not ipaddress.ip_address(address).is_loopback:
            notify(f"the page has no password: whoever can reach {host} can watch and steer")
        yield server
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            server.stop()


def _free_address(host: str, port: int) -> str:
    """The host's IP address. viser would wait for ever on one that cannot be listened on."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise _port_taken(port) from None
        raise ConfigError(
            f"The viewer cannot listen on {host!r}, port {port} ({error}). As the host, give an "
            "address of this machine, or 0.0.0.0 for all of them, and a port above 1023."
        ) from error
    return str(address[0])


def _port_taken(port: int) -> ConfigError:
    return ConfigError(
        f"Port {port} is taken, perhaps by another viewer. Stop that, or choose another port: "
        "--port 0 (in Python, port=0) takes any that is free."
    )


def _url(server: viser.ViserServer) -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"
