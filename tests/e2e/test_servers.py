"""Two real servers on one MariaDB: held calls, failover, and reverse proxies."""

import hashlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from dirac_wms.client import Client, live
from dirac_wms.core.errors import Conflict
from dirac_wms.wire.errors import Refused
from tests.support.cluster import until
from tests.support.farm import Farm, Pilot
from tests.support.proxies import reverse_proxy

pytestmark = [pytest.mark.e2e, pytest.mark.server, pytest.mark.xdist_group("farm")]


@pytest.fixture(scope="module")
def _farm(mariadb, tmp_path_factory):
    with Farm(
        tmp_path_factory.mktemp("farm"), mariadb, "tls=true", "poll_seconds=60", "duty_lease_seconds=2"
    ) as farm:
        farm.start_together("a", "b")
        yield farm


@pytest.fixture
def farm(_farm):
    for name, server in list(_farm.servers.items()):
        if server.process.poll() is not None:
            _farm.start(name)
    _farm.use(*(server.url for server in _farm.servers.values()))
    yield _farm
    print(_farm.logs())


def by_duties(farm):
    """The server that has the duties, and the other."""

    def holder():
        return next((r["URL"] for r in farm.client.session.call("listServers") if r["Duties"]), None)

    url = until(holder, "a server to take the duties")
    return sorted(farm.servers.values(), key=lambda server: server.url != url)


def test_what_is_done_on_one_server_reaches_a_call_that_is_held_on_the_other(farm):
    holder, other = by_duties(farm)
    token = farm.cli("token", "create", "agent", "--role", "agent", "--site", "far").stdout.strip()
    with other.client() as user, holder.client(token) as agent:
        pilot = Pilot(agent, "far")

        def hears_of(action, **more):
            return pilot.hears_of(action, user, **more)

        jdl = 'Executable = "/bin/true"; Site = "far"; Parameters = 1;'
        (job,) = hears_of(lambda: user.session.call("submitJob", jdl=jdl), free=pilot.room)["jobs"]
        name, attempt = job["job"], {key: job[key] for key in ("job", "attempt")}
        pilot.holding = [[name, 1]]
        pilot.sync(reports=[{**attempt, "key": job["key"], "event": "started"}])

        (orders,) = hears_of(lambda: live.suspend(user, name), live={"words": []})["live"]["orders"]
        assert orders["suspended"]
        live.resume(user, name)
        reply = hears_of(
            lambda: user.session.call("getJobLogPiece", id=name, timeoutSeconds=0), live={"words": []}
        )
        assert reply["live"]["orders"][0]["windows"]
        assert hears_of(lambda: user.kill(name))["stop"] == [[name, 1]]
        pilot.holding = []
        assert "retire" in hears_of(lambda: user.set_site_state("far", "Draining"), free=pilot.room)
        with pytest.raises(Refused, match="revoked"):
            hears_of(lambda: user.revoke_token(user.tokens()[-1]["TokenID"]))
        pilot.connection.close()


def gated_job(farm, site, name, megabytes):
    """It sends a large input back once the file `NAME.go` exists."""
    data = os.urandom(megabytes << 20)
    (farm.work / f"{name}.in").write_bytes(data)
    script = f"echo up > {farm.work}/{name}.up; until [ -e {farm.work}/{name}.go ]; do sleep 0.1; done"
    lines = f'Site = "{site}"; InputSandbox = "{name}.in"; OutputSandbox = "out";'
    job = farm.submit(farm.script_job(f"{script}; mv {name}.in out", lines))
    farm.await_file(f"{name}.up")
    return job, hashlib.sha256(data).digest()


@pytest.mark.parametrize("way", ["urls", "haproxy", "nginx"])
def test_work_goes_on_when_the_server_with_the_duties_is_killed(farm, way, request):
    holder, other = by_duties(farm)
    if way != "urls":
        proxy = reverse_proxy(way, farm.folder, [server.endpoint.port for server in farm.servers.values()])
        url, fingerprint = proxy.__enter__()
        request.addfinalizer(lambda: proxy.__exit__(None, None, None))
        farm.use(url, fingerprint=fingerprint)
    agent = farm.start_agent(site=way)
    job, digest = gated_job(farm, way, way, megabytes=20)
    waiting = farm.spawn("wait", job)

    holder.stop(signal.SIGKILL)
    campaign = farm.submit(f'Executable = "/bin/true"; Site = "{way}"; Parameters = 3;')
    (farm.work / f"{way}.go").touch()
    farm.cli("wait", campaign)
    assert waiting.wait(90) == 0 and farm.job(job)["Attempts"] == 1
    farm.cli("output", job)
    assert hashlib.sha256((farm.work / str(job) / "out").read_bytes()).digest() == digest

    def states():
        return {row["URL"]: (row["State"], "splitter" in row["Duties"]) for row in farm.json("servers")}

    # With so short a lease, a live server that stalls is silent too for a moment.
    until(lambda: states() == {holder.url: ("silent", False), other.url: ("up", True)}, "the hand-over")
    agent.terminate()
    agent.wait(90)


EVENTS = 'Splittable = true; OutputData = "o_%(FirstEvent)s";'
RIVALS = {
    "one name": ('OutputData = "o";', 'OutputData = "o";'),
    "a glob and a name": ('OutputData = "*";', 'OutputData = "o";'),
    "the same events": (
        f"{EVENTS} NbEvents = 20; EventsPerJob = 10;",
        f"{EVENTS} NbEvents = 2; EventsPerJob = 1; FirstEvent = 7;",
    ),
    "the same files": tuple(
        f'InputData = "/race/in/*"; FilesPerJob = {n}; OutputData = "o";' for n in (1, 2)
    ),
}


@pytest.mark.parametrize("kind", RIVALS)
def test_of_rivals_for_a_result_that_reach_both_servers_at_once_one_is_accepted(farm, kind):
    for name in "ab":
        farm.write(f"in/{name}", name)
    farm.cli("data", "put", "in", "/race/in")
    senders = [(farm.servers[name], rest) for name in "ab" for rest in RIVALS[kind]]
    start, rounds = threading.Barrier(len(senders)), range(5)

    def send(server, rest):
        accepted = {}
        with server.client() as client:
            for number in rounds:
                jdl = f'Executable = "/bin/true"; Site = "none"; OutputPath = "/race/{kind}/{number}"; {rest}'
                start.wait(60)
                with suppress(Conflict):
                    accepted[number] = client.session.call("submitJob", jdl=jdl)
        return accepted

    with ThreadPoolExecutor(len(senders)) as pool:
        winners = [pair for each in pool.map(send, *zip(*senders, strict=True)) for pair in each.items()]
    assert sorted(number for number, _ in winners) == list(rounds)
    farm.client.kill([job for _, job in winners])


def test_a_server_with_a_store_of_its_own_is_refused(farm):
    refusal = farm.cli(*farm.words("lone", "shared_folder=own"), code=2).stderr
    assert "its sandbox store: give every server the same `shared_folder`" in refusal


def test_the_database_is_not_copied_from_under_a_server(farm):
    (farm.folder / "spare").mkdir()
    where = ["--state", farm.folder / "spare", "--set", f"database_url={farm.database_url}"]
    target = ["--to", f"sqlite:///{farm.tmp}/j.db", "--provenance-to", f"sqlite:///{farm.tmp}/p.db"]
    assert "stop every server" in farm.cli("db", "copy", *where, *target, code=2).stderr


def test_a_server_with_some_services_leaves_the_rest_to_others(farm):
    some = farm.start("some", "services=[receiver]")
    del farm.servers["some"]
    with some.client() as client:
        job = client.session.call("submitJob", jdl='Executable = "/bin/true"; Site = "nowhere";')
    alone = {"DIRAC_WMS_URL": some.url}
    assert "doesn't run the service monitoring" in farm.cli("status", job, env=alone, code=2).stderr
    for _ in range(8):
        with Client(
            f"{some.url},{farm.servers['a'].url}", farm.endpoint.token, some.endpoint.fingerprint
        ) as client:
            until(lambda: client.status(job)[0]["Status"] == "Waiting", "the Optimizer of another server")
    assert some.stop(signal.SIGTERM) == 0
    assert [row["State"] for row in farm.json("servers") if row["URL"] == some.url] == ["stopped"]
