"""A real server with small limits. The test holds SQLite's write lock, so that work piles up."""

import contextlib
import itertools
import json
import os
import re
import signal
import sqlite3

import pytest

from dirac_wms.client import Client
from tests.api.conftest import Server
from tests.support.cluster import Cluster, setting, until
from tests.support.sockets import Sockets, reply_to

pytestmark = pytest.mark.e2e
TRUE = 'Executable = "/bin/true";'
KB = 1024
LIMITS = {"user_threads": 4, "user_queue": 8, "pilot_queue": 2, "connections": 96, "body_mb": 1}
SYNC = {"protocol": 1, "sequence": 1, "holding": [], "reports": []}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("overload")) as cluster:
        cluster.start_server(setting("overload", LIMITS))
        server = Server(cluster)
        server.call(server.operator, "pollDemand", site="A", ces=[{"name": "ce"}])
        yield server
        assert "Traceback" not in cluster.logs()


@pytest.fixture
def sockets(small):
    with Sockets(small.cluster) as sockets:
        yield sockets
    # Whatever became of a request, it has given everything back. The one that is open is the scrape.
    for name, users in (
        ("requests_open", 1),
        ("requests_queued", 0),
        ("request_bytes", 0),
        ("reply_bytes", 0),
    ):
        sockets.await_metric(name, users, callers="users")
        sockets.await_metric(name, 0, callers="pilots")
        sockets.await_metric(name, 0, callers="strangers")


def user(server, name):
    token = server.token(name)
    server.call(token, "whoAmI")
    return token


def pilot(server):
    token = server.call(server.operator, "createPilot", site="A", ce="ce")["token"]
    server.call(token, "sync", **SYNC)
    return token


@contextlib.contextmanager
def writes_stopped(server):
    with contextlib.closing(sqlite3.connect(server.cluster.state / "jobs.db", timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def frozen(pids):
    assert pids
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def refusal(sock):
    reply = reply_to(sock)
    assert int(reply.headers["Retry-After"]) >= 1
    return reply.status, json.load(reply)["error"]["details"]["limit"]


def test_a_flood_fills_only_its_own_share_and_what_is_refused_is_not_done(small, sockets):
    ana, bob = user(small, "ana"), user(small, "bob")
    refused = sockets.metric("refusals_total", callers="users", limit="queue")
    with writes_stopped(small):
        # Three of the four threads, and half of the queue.
        admitted = []
        for count in range(1, 8):
            admitted.append(sockets.post(ana, "submitJob", jdl=TRUE))
            sockets.await_metric("requests_open", count + 1, callers="users")
        for _ in range(20):
            assert refusal(sockets.post(ana, "submitJob", jdl=TRUE)) == (429, "queue")
        assert sockets.metric("requests_queued", callers="users") == 4
        assert sockets.metric("refusals_total", callers="users", limit="queue") == refused + 20
        assert small.post(bob, "listJobs")[0] == 200
        admitted.pop().close()
        sockets.await_metric("requests_queued", 3, callers="users")
    ids = {json.load(reply_to(sock)) for sock in admitted}
    with Client(small.cluster.endpoint.url, ana) as client:
        assert {job["JobID"] for job in client.jobs()} == ids
    assert len(ids) == 6


def test_bodies_are_counted_and_refused_before_they_are_sent(small, sockets):
    ana, bob, eve, its = user(small, "ana"), user(small, "bob"), user(small, "eve"), pilot(small)

    def announce(token, size, *headers):
        return sockets.begin(token, "POST /api/v1/whoAmI", f"Content-Length: {size}", *headers)

    first = announce(ana, 400 * KB)
    sockets.await_metric("request_bytes", 400 * KB, callers="users")
    assert refusal(announce(ana, 400 * KB)) == (429, "bodies")
    announce(bob, 600 * KB)
    sockets.await_metric("request_bytes", 1000 * KB, callers="users")
    assert refusal(announce(eve, 100 * KB)) == (503, "bodies")
    assert announce(eve, 100 * KB, "Expect: 100-continue").recv(12) == b"HTTP/1.1 503"
    chunks = (b"2000\r\n" + b" " * 0x2000 + b"\r\n") * 4
    chunked = sockets.begin(eve, "POST /api/v1/whoAmI", "Transfer-Encoding: chunked", body=chunks)
    assert refusal(chunked) == (503, "bodies")
    assert small.request("POST", "/api/v1/sync", json.dumps(SYNC).ljust(500 * KB), its)[0] == 200

    first.sendall(b"{}".ljust(400 * KB))
    assert reply_to(first).status == 200
    welcome = announce(eve, 2, "Expect: 100-continue")
    assert welcome.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    welcome.sendall(b"{}")
    assert reply_to(welcome).status == 200


def test_replies_that_nobody_reads_do_not_pile_up(small, sockets):
    ana = user(small, "ana")
    text = TRUE + " " * 8000 * KB
    job = small.call(ana, "submitJob", jdl=text)
    body = json.dumps({"id": job})
    request = f"POST /api/v1/getJobJDL HTTP/1.1\r\nAuthorization: Bearer {ana}\r\n"
    unread = sockets.open()
    unread.sendall(f"{request}Content-Length: {len(body)}\r\n\r\n{body}".encode() * 30)
    size = len(json.dumps(text))
    sockets.await_metric("reply_bytes", size, callers="users")
    assert refusal(sockets.post(ana, "getJobJDL", id=job)) == (429, "replies")
    assert sockets.metric("reply_bytes", callers="users") == size
    assert small.post(ana, "getJobStatus", id=job)[0] == 200
    assert json.load(reply_to(unread)) == text


def test_connections_are_kept_for_pilots_and_idle_ones_give_way(small, sockets):
    ana, bob, its = user(small, "ana"), user(small, "bob"), pilot(small)
    # Users have a quarter of the connections, and one user half of those.
    waiting = []
    for count in range(1, 13):
        waiting.append(sockets.begin(ana, "POST /api/v1/whoAmI", "Content-Length: 2"))
        sockets.await_metric("request_bytes", 2 * count, callers="users")
    assert refusal(sockets.post(ana, "whoAmI")) == (429, "connections")
    idle = [sockets.open() for _ in range(200)]
    assert small.post(its, "sync", **SYNC)[0] == small.post(bob, "whoAmI")[0] == 200
    assert sockets.metric("connections") <= 96
    assert sockets.metric("connections_dropped_total", cause="displaced") >= 200 + 12 - 96
    with pytest.raises(ConnectionResetError):
        idle[0].recv(1)
    for sock in waiting:
        sock.sendall(b"{}")
        assert reply_to(sock).status == 200


def test_pilots_calls_queue_up_to_a_limit(small, sockets):
    tokens = [pilot(small) for _ in range(4)]
    with writes_stopped(small):
        calls = []
        for token in tokens[:3]:
            calls.append(sockets.post(token, "sync", **SYNC | {"sequence": 2}))
            sockets.await_metric("requests_open", len(calls), callers="pilots")
            sockets.await_metric("requests_queued", len(calls) - 1, callers="pilots")
        assert refusal(sockets.post(tokens[3], "sync", **SYNC)) == (503, "queue")
        calls.pop().close()
        sockets.await_metric("requests_queued", 1, callers="pilots")
    assert [reply_to(call).status for call in calls] == [200, 200]


def test_a_real_pilot_that_is_refused_reports_later(small):
    cluster, tokens = small.cluster, itertools.cycle([pilot(small) for _ in range(8)])
    agent = cluster.start_agent()
    job = cluster.submit(
        cluster.script_job(f"until [ -e {cluster.work}/go ]; do sleep 0.05; done; echo kept")
    )
    cluster.await_state(job, "Running")
    with Sockets(cluster) as sockets, contextlib.ExitStack() as stack:

        def is_refused(token):
            before = sockets.metric("refusals_total", callers="pilots", limit="queue")
            sockets.post(token, "sync", **SYNC | {"sequence": 2})
            return sockets.metric("refusals_total", callers="pilots", limit="queue") > before

        # A call of the real pilot's that was in the queue would leave a place free when it is abandoned.
        # So it is frozen while the queue fills, and what it has sent is dealt with first.
        with frozen(cluster.pilots()):
            for _ in range(2):
                pilot(small)
            stack.enter_context(writes_stopped(small))
            until(lambda: all(is_refused(next(tokens)) for _ in range(3)), "a queue that stays full")
        (cluster.work / "go").touch()
        until(lambda: re.search("Cut off.* too many requests", cluster.logs()), "the pilot's refusal")
    cluster.await_state(job, "Outputready")
    assert cluster.output(job) == "kept\n"
    agent.terminate()


def test_a_user_over_the_rate_is_slowed_and_loses_nothing(tmp_path):
    with Cluster(tmp_path) as cluster, Sockets(cluster) as sockets:
        cluster.start_server(setting("overload", {"user_rate": 1, "user_burst": 2}))
        sockets.endpoint, server = cluster.endpoint, Server(cluster)
        bob = server.token("bob")

        def refusals():
            return sockets.metric("refusals_total", callers="users", limit="rate")

        until(lambda: server.post(server.operator, "whoAmI")[0] == 429, "a refusal")
        assert server.post(bob, "whoAmI")[0] == 200
        before, made = refusals(), 0
        # Not safe to repeat after an outage, but after a refusal it is.
        while refusals() < before + 2:
            made += 1
            cluster.client.session.call_once("createToken", owner="new")
        # One that came back too soon would have been refused again.
        assert refusals() <= before + made
        assert str(cluster.client.session.call("listTokens")).count("'new'") == made
