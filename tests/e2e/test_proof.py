"""Nothing of ours sends a token to a listener that hasn't proved to be the server."""

import contextlib
import hashlib
import socket
import ssl
import urllib.request
import xmlrpc.client

import pytest

from dirac_wms.client import Client
from dirac_wms.core.errors import NotAuthenticated, WmsError
from dirac_wms.wire import proof
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Unreachable, Untrusted
from dirac_wms.wire.transport import Connection
from tests.support.cluster import until
from tests.wire.servers import Listener, Server, with_tls_if_asked

pytestmark = pytest.mark.e2e

NO_VARIABLES = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))


def open_tls(port, pin):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols([proof.PROTOCOL_PREFIX + pin])
    return context.wrap_socket(socket.create_connection(("127.0.0.1", port)))


def test_one_loopback_port_serves_pins_bare_tokens_and_stock_clients(cluster):
    cluster.start_server()
    url, token, pin = cluster.endpoint.url, cluster.endpoint.token, cluster.endpoint.fingerprint
    assert url.startswith("http://127.0.0.1:") and len(pin) == 64
    with xmlrpc.client.ServerProxy(url.replace("//", f"//:{token}@") + "/RPC2") as stock:
        assert stock.whoAmI()["fingerprint"] == pin
    with urllib.request.urlopen(f"{url}/sign-in") as page:
        assert page.status == 200
    with Client(url, token) as client:
        assert client.whoami()["role"] == "operator"
        gone = client.create_token("gone")
        client.revoke_token(client.tokens()[-1]["TokenID"])
    for refused, cause in ((gone, "revoked"), ("wms_unknown", "doesn't know the token")):
        with Client(url, refused) as client, pytest.raises(NotAuthenticated, match=cause):
            client.whoami()
    with Client(url, "an.issuers.token") as client, pytest.raises(WmsError, match="DIRAC_WMS_FINGERPRINT"):
        client.whoami()

    saved = cluster.home / ".config/dirac-wms/login"
    saved.parent.mkdir(parents=True)
    saved.write_text(Endpoint(url, token).login_string())
    cluster.cli("jobs", env=NO_VARIABLES)
    assert Endpoint.from_login_string(saved.read_text()) == cluster.endpoint

    cluster.start_agent(env={"DIRAC_WMS_FINGERPRINT": None})
    cluster.cli("wait", cluster.submit('Executable = "/bin/true";'))


def test_a_listener_that_passes_everything_on_to_the_server_gets_no_token(cluster):
    cluster.start_server()
    port, token = cluster.endpoint.port, cluster.endpoint.token

    def pass_on(sock, heard):
        with with_tls_if_asked(sock, stranger.certificate.context) as near, open_tls(port, proof.OWN) as far:
            while data := near.recv(65536):
                heard += data
                far.sendall(data)
                near.sendall(answer := far.recv(65536))
                assert answer.startswith(b"HTTP/1.1 200")

    with Server(None) as stranger, Listener(pass_on) as relay:
        for pin in ("", cluster.endpoint.fingerprint):
            with pytest.raises(Untrusted), Connection(Endpoint(relay.url, token, pin)) as connection:
                connection.call("whoAmI", {})
    assert relay.heard.count(b"GET /proof?") == 1 and not relay.faults
    assert token.encode() not in relay.heard
    assert hashlib.sha256(token.encode()).hexdigest()[:20].encode() not in relay.heard


def test_a_stranger_on_the_servers_port_gets_nothing_and_costs_no_job(cluster):
    cluster.start_server()
    agent = cluster.start_agent(slots=1)
    job = cluster.submit(cluster.script_job(f"until [ -e {cluster.work}/go ]; do sleep 0.05; done"))
    until(lambda: cluster.job(job)["Status"] == "Running", "the job to run")
    cluster.stop_server()

    def listen(sock, heard):
        with with_tls_if_asked(sock, stranger.certificate.context) as near, contextlib.suppress(OSError):
            heard += near.recv(65536)
            near.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")

    with Server(None) as stranger, Listener(listen, cluster.endpoint.port) as squatter:
        for env in ({}, {"DIRAC_WMS_FINGERPRINT": None}):
            for words in (["jobs"], ["portal"]):
                assert "certificate" in cluster.cli(*words, env=env, code=2).stderr
        with pytest.raises(Unreachable, match="fingerprint"):
            cluster.client.session.connection.call("whoAmI", {})
        before = squatter.visits
        until(lambda: squatter.visits > before + 3, "the agent and the pilot to call")
    assert b"Bearer" not in squatter.heard and b"wms_" not in squatter.heard
    cluster.start_server()
    (cluster.work / "go").touch()
    cluster.cli("wait", job)
    assert cluster.job(job)["Attempts"] == 1 and agent.poll() is None


def test_a_listener_without_tls_is_told_nothing_and_the_error_names_the_setting():
    def answer(sock, heard):
        heard += sock.recv(65536)
        sock.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")

    with Listener(answer) as plain, pytest.raises(Untrusted, match=r"doesn't speak TLS.*public_fingerprint"):
        Connection(Endpoint(plain.url, "secret")).call("whoAmI", {})
    assert b"secret" not in plain.heard


def test_a_greeting_may_come_in_pieces_and_no_proof_is_given_in_the_clear(cluster):
    cluster.start_server()
    context, incoming, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO(), ssl.MemoryBIO()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(incoming, outgoing).do_handshake()
    greeting = outgoing.read()
    with socket.create_connection(("127.0.0.1", cluster.endpoint.port), 60) as sock:
        for piece in (greeting[:1], greeting[1:4], greeting[4:100], greeting[100:]):
            sock.sendall(piece)
            cluster.client.whoami()
        assert sock.recv(1) == b"\x16"
    hint = hashlib.sha256(cluster.endpoint.token.encode()).hexdigest()[: proof.HINT_DIGITS]
    for query in (f"hint={hint}&nonce={'0' * 32}", "hint=&nonce=", "hint=%25"):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            urllib.request.urlopen(f"{cluster.endpoint.url}/proof?{query}")
