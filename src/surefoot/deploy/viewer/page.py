"""The page's server, and the loop that keeps it up to date in real time."""

import contextlib
import errno
import io
import ipaddress
import socket
import time
from collections.abc import Callable, Iterator

import viser

from surefoot.core.errors import ConfigError, notify
from surefoot.deploy.viewer.pace import Pace
from surefoot.deploy.viewer.panel import Panel
from surefoot.deploy.viewer.player import Player
from surefoot.deploy.viewer.scene import Scene

_FRAME_SECONDS, _REPORT_SECONDS, _IDLE_SECONDS = 0.015, 0.2, 0.05


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Any page could ask viser to open a tunnel to this machine through an outside host."""


def show(player: Player, host: str, port: int, title: str, update: Callable[[], None]) -> None:
    """Until Ctrl-C. The simulation waits while no page is open."""
    with serving(host, port) as server:
        scene, panel, pace = Scene(server, player), Panel(server.gui, player, title), Pace()
        print(f"Watch it at {_url(server)} and stop it with Ctrl-C.", flush=True)
        next_frame = next_report = 0.0
        while True:
            panel.obey()
            if running := bool(server.get_clients()) and not panel.paused:
                player.step()
            if (now := time.monotonic()) >= next_frame:
                with server.atomic():
                    scene.draw(panel.follow.value)
                server.flush()
                # Frames get at most half of the time, and the simulation keeps its pace.
                next_frame = now + max(_FRAME_SECONDS, 2 * (time.monotonic() - now))
            if now >= next_report:
                update()
                panel.report(pace.share)
                next_report = now + _REPORT_SECONDS
            if running:
                time.sleep(pace.wait(time.monotonic(), player.dt))
            else:
                pace = Pace()
                time.sleep(_IDLE_SECONDS)


@contextlib.contextmanager
def serving(host: str, port: int) -> Iterator[viser.ViserServer]:
    """A server on that very port. viser would go on to the next, while a tab or an SSH tunnel
    still showed whatever holds this one."""
    address = _free_address(host, port)
    with contextlib.redirect_stdout(io.StringIO()):  # its banner
        server = _Server(address, port, verbose=False)
    try:
        if port not in (0, server.get_port()):
            raise _taken(port)
        if not ipaddress.ip_address(address).is_loopback:
            notify(f"the page has no password: whoever can reach {host} can watch and steer")
        yield server
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            server.stop()


def _free_address(host: str, port: int) -> str:
    """The host in numbers. viser would wait for ever on one that cannot be listened on."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise _taken(port) from None
        raise ConfigError(
            f"The viewer cannot listen on {host!r}, port {port} ({error}). As the host, give an "
            "address of this machine, or 0.0.0.0 for all of them, and a port above 1023."
        ) from error
    return str(address[0])


def _taken(port: int) -> ConfigError:
    return ConfigError(
        f"Port {port} is taken, perhaps by another viewer. Stop that, or choose another port: "
        "--port 0 (in Python, port=0) takes any that is free."
    )


def _url(server: viser.ViserServer) -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"
