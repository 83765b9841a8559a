"""The relay on loopback, with the pilot's and the bootstrap's callers."""

import contextlib
import hashlib
import os
import socket
import stat

import pytest

from dirac_wms.agents.main import load_settings
from dirac_wms.agents.relay import Limits, Relay, kept_access
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.pilot.bootstrap import Store, Unfetched
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.presigned import Transfer
from dirac_wms.wire.relay import RelayClient
from dirac_wms.wire.transport import Connection
from tests.support.cluster import PATIENCE_SECONDS, until
from tests.support.needs import free_port
from tests.wire.servers import Certificate, Listener, Server, echo, tunnel

CE = CeSettings(type="slurm", relay="127.0.0.1")
CONTENT = os.urandom(3 << 20)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(Server(lambda r: r.answer(CONTENT) if r.command == "GET" else echo(r)))


@pytest.fixture
def start(stack, server):
    def start(url=server.url, storage=(), **limits):
        relay = Relay([CE], Endpoint(url, "t"), None, limits=Limits(**limits))
        stack.callback(relay.close)
        if storage is not None:
            relay.allow_storage(storage)
        return relay.access(CE)

    return start


@pytest.fixture
def dial(stack):
    def dial(host, port, seconds=PATIENCE_SECONDS, source="127.0.0.1"):
        return stack.enter_context(socket.create_connection((host, port), seconds, (source, 0)))

    return dial


@pytest.fixture(params=["pilot", "bootstrap"])
def fetch(request, tmp_path):
    """Gets CONTENT from a server by either caller, or raises why not."""

    def by_pilot(url, access):
        with contextlib.closing(Transfer(url, relay=RelayClient(access))) as transfer:
            return b"".join(transfer.get())

    def by_bootstrap(url, access):
        config = PilotConfig(url, "", "", f"{tmp_path}/{os.urandom(4).hex()}/x", relay=access)
        store = Store(config._replace(give_up_seconds=0)._asdict(), "", print)
        return store.read(hashlib.sha256(CONTENT).hexdigest(), len(CONTENT), "a file")

    return by_pilot if request.param == "pilot" else by_bootstrap


def call(url, access, fingerprint=""):
    with Connection(Endpoint(url, "the-pilots-token", fingerprint), relay=RelayClient(access)) as connection:
        return connection.call("echo", {"n": 1})


def port_of(listener):
    return listener.server_address[1]


def repeat(sock, heard):
    while data := sock.recv(65536):
        sock.sendall(data)


def is_closed(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionResetError:
        return True


def test_the_server_proves_itself_through_it_and_the_workers_proxy_is_ignored(server, start, monkeypatch):
    access = start()
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    assert call(server.url, access) == {"n": 1}


def test_it_leads_to_the_server_and_its_storage_and_to_nothing_else(server, start, fetch, stack):
    storage, other = (stack.enter_context(Server(lambda r: r.answer(CONTENT))) for _ in range(2))
    access = start(storage=[storage.url])
    assert fetch(server.url, access) == fetch(storage.url, access) == CONTENT
    for url in (other.url, f"http://localhost:{server.port}", f"http://127.0.0.2:{server.port}"):
        with pytest.raises((WireError, Unfetched), match="neither the server nor its storage") as refusal:
            fetch(url, access)
        # The first would be tried again, and the second would end a pilot.
        assert not isinstance(refusal.value, (Unreachable, Refused))
    assert other.seen == []


def test_storage_is_only_put_off_until_the_server_has_named_it(server, start, dial):
    with pytest.raises(Unreachable, match="has yet to name its storage"):
        RelayClient(start(storage=None)).tunnel("127.0.0.1", free_port(), dial)


def test_a_redirect_to_an_unknown_disk_server_fails_for_good(server, start, stack):
    def redirect(request):
        request.send_response(307)
        request.send_header("Location", f"{disk.url}/f")
        request.send_header("Content-Length", "0")
        request.end_headers()

    disk, door = stack.enter_context(Server(echo)), stack.enter_context(Server(redirect))
    transfer = Transfer(door.url, relay=RelayClient(start(storage=[door.url])))
    with (
        contextlib.closing(transfer),
        pytest.raises(WireError, match=f":{disk.port}: that is neither") as error,
    ):
        list(transfer.get())
    assert (type(error.value), len(door.seen), disk.seen) == (WireError, 1, [])


def test_a_caller_without_the_secret_reaches_nothing(server, start, fetch, dial):
    access = start()
    with pytest.raises((Unreachable, Unfetched), match="doesn't know this pilot's secret"):
        fetch(server.url, {**access, "secret": "guess"})
    for head in (
        b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % server.port,
        b"GET %s/ HTTP/1.1\r\n\r\n" % server.url.encode(),
        b"CONNECT \xff HTTP/1.1\r\nProxy-Authorization: Dirac-Wms \xe9.\xe9\r\n\r\n",
        b"\r\n" * 2,
        b"x" * 8192,
    ):
        sock = dial("127.0.0.1", access["port"])
        sock.sendall(head)
        assert sock.makefile("rb").read().startswith(b"HTTP/1.1 407 ")
    assert server.seen == []


def test_another_listener_at_one_of_its_addresses_is_passed_over_and_gains_nothing(
    server, start, fetch, dial, stack
):
    def pretend(sock, heard):
        heard += sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        heard += sock.recv(65536)

    access = start()
    other = stack.enter_context(Listener(pretend, access["port"], host="127.0.0.2"))
    assert fetch(server.url, {**access, "hosts": ["127.0.0.3", "127.0.0.2", "127.0.0.1"]}) == CONTENT
    assert other.heard.startswith(b"CONNECT") and other.heard.endswith(b"\r\n\r\n")
    assert b"GET" not in other.heard and access["secret"].encode() not in other.heard
    sock = dial("127.0.0.1", access["port"])
    sock.sendall(other.heard)
    assert sock.recv(12) == b"HTTP/1.1 407"


def test_silent_connections_displace_only_each_other(server, start, dial):
    access = start(strangers=4, tunnels=2, head_seconds=PATIENCE_SECONDS * 2)
    slow = dial("127.0.0.1", access["port"], source="127.0.0.2")
    flood = [dial("127.0.0.1", access["port"]) for _ in range(40)]
    assert call(server.url, access) == {"n": 1}
    assert all(map(is_closed, flood[:37]))
    slow.sendall(b"\r\n\r\n")
    assert slow.recv(12) == b"HTTP/1.1 407"


def test_silence_ends_a_connection_before_and_after_the_secret(start, dial, stack):
    far = stack.enter_context(Listener(repeat))
    assert is_closed(dial("127.0.0.1", start(head_seconds=0.05)["port"]))
    assert is_closed(RelayClient(start(far.url, idle_seconds=0.05)).tunnel("127.0.0.1", port_of(far), dial))


def test_at_its_bound_a_pilot_is_told_to_come_back(start, dial):
    with Listener(repeat) as far:
        client = RelayClient(start(far.url, tunnels=1))

        def one_more():
            with contextlib.suppress(Unreachable):
                return client.tunnel("127.0.0.1", port_of(far), dial)

        with one_more(), pytest.raises(Unreachable, match="already carries 1 connections"):
            client.tunnel("127.0.0.1", port_of(far), dial)
        until(one_more, "the first connection's place").close()


def test_a_reader_that_stalls_stops_the_writer_and_loses_nothing(start, dial):
    with Listener(repeat) as far, RelayClient(start(far.url)).tunnel("127.0.0.1", port_of(far), dial) as sock:
        sock.settimeout(0.5)
        sent = hashlib.sha256()
        with pytest.raises(TimeoutError):
            # Far more than the kernel's buffers hold.
            for _ in range(400):
                sent.update(CONTENT[: sock.send(CONTENT)])
        sock.settimeout(PATIENCE_SECONDS)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as echoed:
            assert hashlib.file_digest(echoed, "sha256").digest() == sent.digest()


def test_a_server_that_is_down_is_an_outage_with_its_cause(start):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(Unreachable, match=r"relay won't connect to 127\.0\.0\.1:\d+: Connection refused"):
        call(url, start(url))


def test_it_goes_out_through_the_agents_proxy_and_only_that_resolves_names(
    start, stack, monkeypatch, tmp_path
):
    certificate = Certificate(tmp_path / "server.pem")
    server, proxy = stack.enter_context(Server(echo, certificate)), stack.enter_context(Server(tunnel))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//ana:pass@"))
    resolve = socket.getaddrinfo

    def only_numbers(host, *more, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return resolve(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_numbers)
    url = f"https://wms.invalid:{server.port}"
    access = start(url)
    assert call(url, access, certificate.fingerprint) == {"n": 1}
    (asked,) = proxy.seen
    assert asked.path == f"wms.invalid:{server.port}"
    assert asked.headers["Proxy-Authorization"] == "Basic YW5hOnBhc3M="
    proxy.behaviour = lambda request: request.answer(b"", 403)
    with pytest.raises(WireError, match=f"the proxy 127.0.0.1:{proxy.port}: 403 Forbidden"):
        call(url, access, certificate.fingerprint)


def test_its_port_and_secret_outlast_a_restart_and_a_spell_of_the_port_being_taken(server, tmp_path):
    def restarted():
        return contextlib.closing(Relay([CE], Endpoint(server.url, "t"), tmp_path, has_pilots=True))

    def works(access):
        with contextlib.suppress(Unreachable):
            return call(server.url, access)

    with restarted() as relay:
        first = relay.access(CE)
        assert works(first) and kept_access(CE, tmp_path) == first
    assert stat.S_IMODE((tmp_path / "relay.json").stat().st_mode) == 0o600
    with restarted() as relay:
        assert relay.access(CE) == first and works(first)
    with socket.create_server(("127.0.0.1", first["port"])) as squatter, restarted() as relay:
        second = relay.access(CE)
        assert second["port"] != first["port"] and works(second)
        squatter.close()
        until(lambda: works(first), "the first port to be taken back")
    with restarted() as relay:
        assert relay.access(CE) == second and works(first) and works(second)


def test_a_given_port_that_is_taken_is_named(server):
    ce = CeSettings(type="slurm", relay=f"127.0.0.1:{server.port}")
    with pytest.raises(Conflict, match=f"127.0.0.1:{server.port}: the port is in use"):
        Relay([ce], Endpoint(server.url, "t"), None)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("true", ("", 0)),
        ("Login1", ("login1", 0)),
        ("10.1.0.1:80", ("10.1.0.1", 80)),
        ("[::1]:9", ("::1", 9)),
    ],
)
def test_the_setting_is_true_or_an_address(text, address):
    (ce,) = load_settings(None, [f"ces.0={{relay: '{text}'}}"], None, "slurm", None).ces
    assert ce.relay_address == address


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("{relay: true}", "`relay` is for batch systems"),
        ("{type: slurm, mode: direct, relay: true}", "direct mode"),
        ("{type: slurm, relay: 'http://a:1'}", "HOST:PORT"),
        ("{type: slurm, relay: 'a:65536'}", "HOST:PORT"),
        ("{type: slurm, relay: 'a:0'}", "HOST:PORT"),
        ("{type: slurm, relay: 8080}", "relay"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(BadInput, match=cause):
        load_settings(None, [f"ces.0={settings}"], None, None, None)
