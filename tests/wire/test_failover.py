"""A connection that knows several servers."""

import contextlib
import io
import socket

import pytest

from dirac_wms.client.credentials import find_endpoint, save_login
from dirac_wms.client.records import Listener
from dirac_wms.client.session import Session
from dirac_wms.core.errors import Unavailable
from dirac_wms.wire import choice, transport
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, Unreachable
from dirac_wms.wire.transport import Connection
from tests.support.needs import free_port
from tests.wire.servers import Certificate, Server


@pytest.fixture(autouse=True)
def nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(choice, "_failed_at", {})
    monkeypatch.setattr(choice, "_answered_at", {})


@pytest.fixture
def serve():
    """Starts a healthy server that treats every other request so."""

    def start(behaviour=lambda request: request.answer(request.server.url), health=200, **options):
        def respond(request):
            if request.path == "/healthz":
                request.answer({}, health)
            else:
                server.asked.append((request.path, request.body()))
                behaviour(request)

        server = stack.enter_context(Server(respond, **options))
        server.asked = []
        return server

    with contextlib.ExitStack() as stack:
        yield start


def tried_in_order(*urls, fingerprint=""):
    for url in urls:
        choice.failed(Endpoint(url, "t"))
    return Endpoint(",".join(urls), "t", fingerprint)


def test_a_list_is_read_as_people_write_it_and_fits_a_login_string():
    endpoint = Endpoint(" https://a:1/, https://b/wms\r\nhttps://a:1 ,", "t")
    assert endpoint.url == "https://a:1,https://b/wms"
    assert [(s.host, s.port, s.path) for s in endpoint.servers] == [("a", 1, ""), ("b", 443, "/wms")]
    assert Endpoint.from_login_string(endpoint.login_string()) == endpoint
    assert endpoint.shares_a_server_with("https://c,https://a:1")
    assert not endpoint.shares_a_server_with("https://a:2")
    with pytest.raises(ValueError, match="not 'b:2'"):
        Endpoint("https://a,b:2", "t")
    with pytest.raises(ValueError, match="at most 32"):
        Endpoint(",".join(f"https://s{n}" for n in range(33)), "t")


def test_a_saved_token_goes_only_to_the_servers_that_it_was_saved_with(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("BEARER_TOKEN", "an.issuers.token")
    monkeypatch.delenv("DIRAC_WMS_TOKEN", raising=False)
    save_login(Endpoint("https://a,https://b", "saved"))
    monkeypatch.setenv("DIRAC_WMS_URL", "https://b/")
    assert find_endpoint() == Endpoint("https://b", "saved")
    monkeypatch.setenv("DIRAC_WMS_URL", "https://b,https://c")
    assert find_endpoint().token == "an.issuers.token"


def test_connections_spread_out_and_each_keeps_to_its_server(serve):
    urls = {serve().url, serve().url}
    chosen = set()
    for _ in range(40):
        with Connection(Endpoint(",".join(urls), "t")) as connection:
            (one,) = {connection.call("x", {}) for _ in range(3)}
            chosen.add(one)
    assert chosen == urls


def test_an_old_connection_chooses_again(serve, monkeypatch):
    monkeypatch.setattr(transport, "_LOYAL_SECONDS", -1)
    urls = {serve().url, serve().url}
    with Connection(Endpoint(",".join(urls), "t")) as connection:
        assert {connection.call("x", {}) for _ in range(40)} == urls


def test_servers_that_are_down_frozen_or_unwell_never_get_the_request(serve, monkeypatch):
    monkeypatch.setattr(transport, "_GREETING_SECONDS", 0.3)
    unwell, good = serve(health=503), serve()
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        urls = (f"http://127.0.0.1:{port}" for port in (free_port(), frozen.getsockname()[1]))
        with Connection(tried_in_order(*urls, unwell.url, good.url)) as connection:
            assert connection.upload("/file", io.BytesIO(b"abc"), 3) == good.url
            connection.close()
            # Now the good one is tried first, and so has to greet in time too.
            monkeypatch.setattr(transport, "_GREETING_SECONDS", 60)
            assert connection.call("x", {}) == good.url
        with frozen.accept()[0] as visitor:
            greeting = visitor.recv(10000)
            assert greeting.startswith(b"\x16") and len(greeting) == 5 + int.from_bytes(greeting[3:5])
    assert good.asked[0] == ("/file", b"abc")
    assert not unwell.asked and len(unwell.seen) <= 1


def test_a_server_with_the_wrong_certificate_gets_no_token_and_stops_nobody(serve, tmp_path):
    right = Certificate(tmp_path / "right")
    wrong, good = serve(certificate=Certificate(tmp_path / "wrong")), serve(certificate=right)
    with Connection(tried_in_order(wrong.url, good.url, fingerprint=right.fingerprint)) as connection:
        assert connection.call("x", {}) == good.url
    assert not wrong.seen


def test_the_error_names_every_server():
    urls = [f"http://127.0.0.1:{free_port()}/{name}" for name in "ab"]
    with pytest.raises(Unreachable) as raised:
        Connection(Endpoint(",".join(urls), "t")).call("x", {})
    assert all(f"can't reach {url}: Connection refused" in str(raised.value) for url in urls)


def test_a_server_without_the_service_passes_the_request_on(serve):
    other, good = serve(lambda request: request.refuse(421, "misdirected", "not here")), serve()
    with Connection(tried_in_order(other.url, good.url)) as connection:
        assert connection.call("x", {}) == good.url
    with pytest.raises(Refused, match="not here"):
        Connection(Endpoint(other.url, "t")).call("x", {})


@pytest.mark.parametrize("fail", [lambda r: r.hang_up(), lambda r: r.answer(b"<html>", 502)])
@pytest.mark.parametrize("is_safe", [True, False])
def test_a_request_that_may_have_acted_is_repeated_only_if_that_is_safe(serve, fail, is_safe):
    def die_in_the_act(request):
        acted.extend([request] if request.path.endswith("act") else [])
        fail(request) if acted == [request] else request.answer("done")

    acted, servers = [], [serve(die_in_the_act), serve(die_in_the_act)]
    session = Session(tried_in_order(*(server.url for server in servers)), Listener(), 60)
    assert session.call("whoAmI") == "done"
    if is_safe:
        assert session.call("act") == "done"
    else:
        with pytest.raises(Unavailable):
            session.call_once("act")
    session.connection.close()
    acts = [sum(path.endswith("act") for path, _ in server.asked) for server in servers]
    assert sorted(acts) == [int(is_safe), 1]
