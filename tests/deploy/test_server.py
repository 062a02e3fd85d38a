"""Whom the viewer's server answers. Every request goes to 127.0.0.1, whatever its headers say."""

import contextlib
import socket

import pytest
import viser
from browser import playing
from helpers import zeros
from puck import Puck

import surefoot as sf
from surefoot.deploy.viewer.server import running_server

WEBSOCKET = (
    "Upgrade: websocket",
    "Connection: Upgrade",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Version: 13",
    f"Sec-WebSocket-Protocol: viser-v{viser.__version__}",
)


@pytest.fixture(scope="module")
def ports():
    """Of a viewer on this machine alone, and of one on every address."""
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "Trainer")
        patch.setattr(socket, "getfqdn", lambda: "trainer.lab.example")
        found = {}
        for host in ("127.0.0.1", "0.0.0.0"):
            env = sf.make(Puck())
            url = stack.enter_context(playing(lambda obs, env=env: zeros(env), env, host=host))
            found[host] = int(url.rpartition(":")[2])
        yield found


def status(port, *headers):
    request = "\r\n".join(["GET / HTTP/1.1", *headers, "", ""]).replace("PORT", str(port))
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(request.encode())
        return int(connection.makefile("rb").readline().split()[1])


@pytest.mark.parametrize("listening", ["127.0.0.1", "0.0.0.0"])
def test_only_the_viewers_own_page_may_open_its_websocket(listening, ports, capfd):
    def opens(*origins):
        headers = ("Host: 127.0.0.1:PORT", *(f"Origin: {x}" for x in origins), *WEBSOCKET)
        return status(ports[listening], *headers)

    assert opens("http://127.0.0.1:PORT") == 101
    for origin in (
        *("http://other.example", "http://other.example:PORT", "null", "", "file://"),
        *("http://127.0.0.1:1", "http://127.0.0.1", "http://localhost:PORT"),
        *("http://127.0.0.1:PORT.other.example", "http://127.0.0.1:PORT@other.example"),
    ):
        assert opens(origin) == opens("http://127.0.0.1:PORT", origin) == 403, origin
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("host", "locally", "on_a_network"),
    [
        ("localhost:PORT", True, True),
        ("LocalHost:9000", True, True),  # the near end of a tunnel
        ("[::1]:9000", True, True),
        ("192.0.2.7", True, True),
        ("trainer:PORT", False, True),
        ("trainer.local:PORT", False, True),
        ("trainer.lab.example:PORT", False, True),
        ("trainer.other.example:PORT", False, False),
        ("other.example:PORT", False, False),  # a site that points its name at this machine
        ("localhost.other.example:PORT", False, False),
        ("127.0.0.1.other.example:PORT", False, False),
        ("example.:PORT", False, False),
    ],
)
def test_it_answers_only_to_names_that_no_outside_site_can_have(host, locally, on_a_network, ports):
    for port, served in zip(ports.values(), (locally, on_a_network), strict=True):
        page = status(port, f"Host: {host}")
        opened = status(port, f"Host: {host}", f"Origin: http://{host}", *WEBSOCKET)
        assert (page, opened) == ((200, 101) if served else (403, 403))


def test_a_request_with_no_host_or_with_two_is_refused(ports):
    port = ports["127.0.0.1"]
    assert status(port) == 403 and status(port, "Host: localhost", "Host: other.example") >= 400


def test_a_port_that_is_taken_and_a_host_that_is_not_ours_are_refused(ports):
    env, taken = sf.make(Puck()), ports["127.0.0.1"]
    with pytest.raises(sf.ConfigError, match=f"Port {taken} is taken.*--port 0"):
        sf.play(lambda obs: zeros(env), env, port=taken)
    with pytest.raises(sf.ConfigError, match="at most 65535"):
        sf.play(lambda obs: zeros(env), env, port=65536)
    with pytest.raises(sf.ConfigError, match="an address of this machine"):
        sf.play(lambda obs: zeros(env), env, host="no..host")


def test_no_page_can_open_a_tunnel(monkeypatch):
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("it opened one"))
    with running_server("localhost", 0) as server:
        assert server.get_host() == "127.0.0.1" and server.request_share_url() is None


def test_the_port_is_free_again_after_ctrl_c(capsys):
    def interrupt():
        raise KeyboardInterrupt

    env = sf.make(Puck())
    sf.play(lambda obs: zeros(env), env, port=0, newer=interrupt)
    (line,) = capsys.readouterr().out.splitlines()
    socket.create_server(("127.0.0.1", int(line.split()[3].rpartition(":")[2]))).close()
