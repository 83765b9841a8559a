import base64
import io
import os
import socket
import subprocess
import sys
import threading

import pytest

from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Busy, Refused, Unreachable, Untrusted, WireError
from dirac_wms.wire.transport import Connection
from tests.support.needs import free_port
from tests.wire.servers import Certificate, Server, echo, tunnel


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture
def certificate(tmp_path):
    return Certificate(tmp_path / "server.pem")


def connect(server, fingerprint="", **options):
    return Connection(Endpoint(server.url, "secret", fingerprint), **options)


def test_calls_carry_the_token_and_share_a_connection():
    with Server(echo) as server, connect(server) as connection:
        assert connection.call("one", {"name": "rené"}) == {"name": "rené"}
        assert connection.call("two", {}) == {}
    first, second = server.seen
    assert first is second
    assert (second.path, second.headers["Authorization"]) == ("/api/v1/two", "Bearer secret")


def test_a_connection_that_the_server_closed_while_idle_is_reopened():
    with Server(echo) as server, connect(server) as connection:
        connection.call("one", {})
        server.seen[0].hang_up()
        assert connection.call("two", {"n": 2}) == {"n": 2}


def test_a_kept_connection_that_dies_under_a_request_gets_one_more_try():
    def second_is_dropped(request):
        return request.hang_up() if len(server.seen) == 2 else echo(request)

    with Server(second_is_dropped) as server, connect(server) as connection:
        connection.call("one", {})
        assert connection.call("two", {"n": 2}) == {"n": 2}
        server.behaviour = lambda request: request.hang_up()
        with pytest.raises(Unreachable):
            connection.call("three", {})
    assert len(server.seen) == 5


def test_a_refusal_keeps_its_parts():
    def refuse(request):
        request.body()
        request.refuse(409, "missing_sandboxes", "upload them", sha256=["ab"])

    with Server(refuse) as server, pytest.raises(Refused, match=r"^upload them$") as caught:
        connect(server).call("submit", {})
    error = caught.value
    assert (error.status, error.code, error.details) == (409, "missing_sandboxes", {"sha256": ["ab"]})


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (200, WireError),
        (302, Refused),
        (500, Refused),
        (429, Busy),
        *((n, Unreachable) for n in (502, 503, 504)),
    ],
)
def test_a_page_from_something_else_is_told_by_its_status(status, kind):
    def page(request):
        request.body()
        request.answer(b"<html>", status)

    with Server(page) as server, pytest.raises(WireError, match=server.url) as caught:
        connect(server).call("x", {})
    assert type(caught.value) is kind


def test_a_closed_port_and_a_silent_server_are_unreachable():
    with pytest.raises(Unreachable, match="refused"):
        Connection(Endpoint(f"http://127.0.0.1:{free_port()}", "t")).call("x", {})
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unreachable, match="timed out"):
        Connection(Endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}", "t")).call("x", {}, timeout=0.05)


@pytest.mark.parametrize("secure", [False, True])
def test_abort_ends_a_held_call_and_holds_until_close(secure, certificate):
    released = threading.Event()

    def hold(request):
        connection.abort()
        released.wait()

    with Server(hold, certificate if secure else None) as server:
        connection = connect(server, server.certificate.fingerprint)
        for _ in range(2):
            with pytest.raises(Unreachable, match="abandoned"):
                connection.call("sync", {})
        released.set()
        assert len(server.seen) == 1
        server.behaviour = echo
        connection.close()
        assert connection.call("sync", {}) == {}


@pytest.mark.parametrize("size", [0, 5, 3_000_000])
def test_files_stream_both_ways(size):
    data, stored, moved = os.urandom(size), [], []

    def store(request):
        stored.append(request.body())
        request.answer(stored[0] if request.command == "GET" else request.headers["X-Key"].encode())

    with Server(store) as server, connect(server) as connection:
        file = io.BytesIO(data + b"not this")
        file.read()
        assert connection.upload("/f", file, size, {"X-Key": "7"}, moved.append) == 7
        sink = io.BytesIO()
        assert connection.download("/f", sink) == size
    assert (sink.getvalue(), moved[-1], moved) == (data, size, sorted(moved))


def test_an_early_refusal_is_read_after_the_pipe_breaks():
    def refuse_unread(request):
        request.refuse(413, "too_large", "far too large")
        request.close_connection = True

    moved = []
    with Server(refuse_unread) as server, open("/dev/zero", "rb") as endless:
        with pytest.raises(Refused, match="far too large"):
            connect(server).upload("/f", endless, 1 << 40, progress=moved.append)
        assert max(moved, default=0) < 1 << 30


def test_a_short_body_is_unreachable():
    def short(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n[1]")
        request.hang_up()

    with Server(short) as server, pytest.raises(Unreachable, match="cut short"):
        connect(server).download("/f", io.BytesIO())


def test_the_callers_own_disk_is_not_taken_for_the_network():
    with Server(lambda request: request.answer(b"data")) as server, open("/dev/full", "wb", 0) as full:
        with pytest.raises(OSError, match="No space"):
            connect(server).download("/f", full)
        with pytest.raises(OSError, match="ended after 2 of 9"):
            connect(server).upload("/f", io.BytesIO(b"ab"), 9)


def test_a_header_cannot_smuggle_a_line():
    with Server(echo) as server, pytest.raises(ValueError, match="printable"):
        connect(server).download("/f", io.BytesIO(), {"X-Key": "a\r\nOther: b"})


def test_only_the_pinned_certificate_gets_the_token(certificate):
    with Server(echo, certificate) as server:
        with pytest.raises(Untrusted, match=certificate.fingerprint):
            connect(server, "0" * 64).call("x", {})
        assert server.seen == []
        assert connect(server, certificate.fingerprint).call("x", {}) == {}


def test_without_a_fingerprint_the_systems_authorities_decide(certificate, monkeypatch):
    with Server(echo, certificate) as server:
        with pytest.raises(Untrusted, match="login string"):
            connect(server).call("x", {})
        assert server.seen == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
        assert connect(server).call("x", {}) == {}


def test_plain_http_is_only_for_loopback(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it tried to connect"))
    with pytest.raises(Untrusted, match="use https"):
        Connection(Endpoint("http://wms.invalid", "t")).call("x", {})


def test_a_proxy_gets_its_own_credentials_and_not_the_token(certificate, monkeypatch):
    with Server(echo, certificate) as server, Server(tunnel) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        with connect(server, certificate.fingerprint) as connection:
            assert connection.call("x", {"a": 1}) == {"a": 1}
    (request,) = proxy.seen
    assert request.path == f"127.0.0.1:{server.port}"
    assert request.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert "secret" not in str(request.headers)


@pytest.mark.parametrize(
    ("rules", "direct"),
    [("*", True), ("a, 127.0.0.1", True), ("127.0.0.0/8", True), ("127.0.0.1:1,27.0.0.1,::1/128", False)],
)
def test_no_proxy(rules, direct, certificate, monkeypatch):
    with Server(echo, certificate) as server, Server(tunnel) as proxy:
        monkeypatch.setenv("https_proxy", f"127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", rules)
        with connect(server, certificate.fingerprint) as connection:
            connection.call("x", {})
    assert len(proxy.seen) == (0 if direct else 1)


@pytest.mark.parametrize(("status", "kind"), [(407, WireError), (503, Unreachable)])
def test_a_proxy_that_refuses_is_named(status, kind, certificate, monkeypatch):
    with Server(echo, certificate) as server, Server(lambda request: request.answer(b"", status)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        with pytest.raises(WireError, match=rf"the proxy .* {status}") as caught:
            connect(server).call("x", {})
    assert type(caught.value) is kind


def test_what_every_command_imports_stays_light():
    code = "import sys, dirac_wms.wire.transport, dirac_wms.wire.retry; print(*sys.modules)"
    root = os.path.dirname(os.path.dirname(sys.modules["dirac_wms"].__file__))
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], text=True, cwd=root).split()
    assert "http.client" in loaded
    assert not {"dataclasses", "tempfile", "urllib.request", "logging", "tarfile"} & set(loaded)
