"""viser's server, on exactly the port that was asked for, and serving only the viewer's own page.

Any site that the user visits can make the browser connect to this machine. The browser names that
site in the header `Origin`, or in `Host` if the site has pointed its own name at this machine.
"""

import contextlib
import errno
import html
import io
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import viser
from websockets.asyncio import server as websocket
from websockets.asyncio.server import serve as _serve
from websockets.datastructures import Headers
from websockets.http11 import Request, Response

from surefoot.core.errors import ConfigError, DependencyError, notify

_POLICY = {"Content-Security-Policy": "connect-src 'self' data: blob:; frame-ancestors 'none'"}
"""The page talks to no other server, and no other page may show it in a frame."""
_REFUSAL = "Open the viewer as localhost, by an IP address, or by the name given to it as --host."


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """A page could ask viser to open a tunnel to this machine through an outside host."""


@contextlib.contextmanager
def running_server(host: str, port: int, title: str = "Surefoot") -> Iterator[viser.ViserServer]:
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        serve = _guarded(listener, host, title)
        no_banner = contextlib.redirect_stdout(io.StringIO())
        with mock.patch.object(websocket, "serve", serve), no_banner:
            server = _Server(address, port, verbose=False)
        try:
            if server.get_port() != port:  # it has gone round the guard, to the next free port
                raise DependencyError("This viser would serve any site. Install viser==1.1.1.")
            yield server
        finally:
            with no_banner:
                server.stop()


def url_of(server: viser.ViserServer) -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"


def _listen(host: str, port: int) -> socket.socket:
    """viser would go on to the next port, while a tab or a tunnel showed whatever holds this."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} is taken, perhaps by another viewer. Stop that, or choose another "
                "port: --port 0 (in Python, port=0) takes any that is free."
            ) from None
        raise ConfigError(
            f"The viewer cannot listen on {host!r}, port {port} ({error}). As the host, give an "
            "address of this machine, or 0.0.0.0 for all of them, and a port above 1023."
        ) from error


def _guarded(listener: socket.socket, host: str, title: str) -> Callable[..., websocket.serve]:
    """A stand-in for the function that viser serves by, as it has no hook for requests."""
    names = {"localhost", host.lower()}
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        notify(f"the page has no password: whoever can reach {host} can watch and steer")
        short = socket.gethostname().lower().partition(".")[0]
        names |= {short, f"{short}.local", socket.getfqdn().lower()}
    script, style = (Path(__file__).with_name(x).read_text() for x in ("page.js", "page.css"))
    head = f"<title>{html.escape(title)}</title><script>{script}</script><style>{style}</style>"

    def serve(handler: Any, *_: object, process_request: Any, **options: Any) -> websocket.serve:
        async def handle(connection: Any) -> None:
            watching = connection.request.path.endswith("?alive")  # page.js, for the viewer's end
            await (connection.wait_closed() if watching else handler(connection))

        def answer(connection: websocket.ServerConnection, request: Request) -> Response | None:
            if not _is_own(request.headers, names):
                return connection.respond(HTTPStatus.FORBIDDEN, _REFUSAL)
            request.headers.pop("Accept-Encoding", None)  # so that viser gives its page as text
            if response := process_request(connection, request):
                response.body = response.body.replace(b"<title>Viser</title>", head.encode())
                length = {"content-length": str(len(response.body))}
                response.headers = Headers({**response.headers, **length, **_POLICY})
            return response

        unheard = logging.Logger(__name__, logging.CRITICAL)  # any site could fill the terminal
        return _serve(handle, sock=listener, process_request=answer, logger=unheard, **options)

    return serve


def _is_own(headers: Headers, names: set[str]) -> bool:
    """The port may be any, as a tunnel has its own. Only a browser is sure to send `Origin`."""
    host = headers.get("Host", "").lower()
    if not {x.lower() for x in headers.get_all("Origin")} <= {f"http://{host}", f"https://{host}"}:
        return False
    name = urlsplit(f"//{host}").hostname or ""
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in names
