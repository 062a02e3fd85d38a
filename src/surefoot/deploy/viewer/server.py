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
from collections.abc import Awaitable, Callable, Iterator
from http import HTTPStatus
from importlib import resources
from typing import Any
from unittest import mock

import viser
from websockets.asyncio import server as websocket
from websockets.asyncio.server import ServerConnection
from websockets.datastructures import Headers
from websockets.http11 import Request, Response

from surefoot.core.errors import ConfigError, DependencyError, notify

_POLICY = "connect-src 'self' data: blob:; frame-ancestors 'none'"
"""The page talks to no other server, and no other page may show it in a frame."""
_LOCAL_DOMAINS = (".local", ".internal", ".home.arpa")
_REFUSAL = (
    "The viewer serves only its own page. Open it as localhost or by an IP address, or start it "
    "with --host and the name that you use.\n"
)

Handler = Callable[[ServerConnection], Awaitable[None]]


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """A page could ask viser to open a tunnel to this machine through an outside host."""


@contextlib.contextmanager
def running_server(host: str, port: int, title: str = "Surefoot") -> Iterator[viser.ViserServer]:
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        gate = _Gate(listener, host, title)
        # viser has no hook for requests, so the gate stands in for the function that it serves by.
        with mock.patch.object(websocket, "serve", gate.serve), _no_banner():
            server = _Server(address, port, verbose=False)
        try:
            if server.get_port() != port:  # it has gone round the gate, to the next free port
                raise DependencyError(
                    f"With viser {viser.__version__} the viewer cannot keep other sites out. "
                    "Run: pip install viser==1.1.1"
                )
            if not ipaddress.ip_address(address).is_loopback:
                notify(f"the page has no password: whoever can reach {host} can watch and steer")
            yield server
        finally:
            with _no_banner():
                server.stop()


def url_of(server: viser.ViserServer) -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"


def _no_banner() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(io.StringIO())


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


class _Gate:
    """Sees every request before viser does."""

    def __init__(self, listener: socket.socket, host: str, title: str) -> None:
        self._listener, self._serve = listener, websocket.serve
        self._on_network = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        self._names = {"localhost", host.lower()}
        if self._on_network:
            self._names.add(socket.getfqdn().lower())
        script, style = (
            resources.files(__package__).joinpath(name).read_text("utf-8")
            for name in ("page.js", "page.css")
        )
        head = f"<title>{html.escape(title)}</title><script>{script}</script><style>{style}</style>"
        self._head = head.encode()

    def serve(
        self,
        handler: Handler,
        *_: object,
        process_request: Callable[[ServerConnection, Request], Response | None],
        **options: Any,
    ) -> websocket.serve:
        async def handle(connection: ServerConnection) -> None:
            if connection.request and connection.request.path.endswith("?alive"):
                await connection.wait_closed()  # by which page.js learns that the viewer stopped
            else:
                await handler(connection)

        def answer(connection: ServerConnection, request: Request) -> Response | None:
            if not self._admits(request.headers):
                return connection.respond(HTTPStatus.FORBIDDEN, _REFUSAL)
            with contextlib.suppress(KeyError):  # so that viser gives its page as text
                del request.headers["Accept-Encoding"]
            response = process_request(connection, request)
            return response and self._with_our_head(response)

        unheard = logging.Logger(__name__, logging.CRITICAL)  # any site could fill the terminal
        return self._serve(
            handle, sock=self._listener, process_request=answer, logger=unheard, **options
        )

    def _admits(self, headers: Headers) -> bool:
        """The port may be any, as a tunnel has its own. Only a browser is sure to send `Origin`."""
        hosts = headers.get_all("Host")
        if len(hosts) != 1:
            return False
        host = hosts[0].lower()
        own = {f"http://{host}", f"https://{host}"}
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        return self._is_ours(name) and all(x.lower() in own for x in headers.get_all("Origin"))

    def _is_ours(self, name: str) -> bool:
        """Whether no outside site can go by this name."""
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        if name in self._names or name.endswith(".localhost"):
            return True
        return self._on_network and ("." not in name or name.endswith(_LOCAL_DOMAINS))

    def _with_our_head(self, response: Response) -> Response:
        body = bytes(response.body).replace(b"<title>Viser</title>", self._head, 1)
        headers = Headers({**response.headers, "content-length": str(len(body))})
        headers["Content-Security-Policy"] = _POLICY
        return Response(response.status_code, response.reason_phrase, headers, body)
