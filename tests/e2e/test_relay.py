"""Pilots on a worker that reaches only the login node, in real network namespaces.

worker 10.1.0.2 --- 10.1.0.1 login 10.2.0.1 --- 10.2.0.2 outside

The server is at 10.2.0.1, and the storage on the login node's loopback. The batch system is a stand-in.
"""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import subprocess
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from dirac_wms.agents.relay import kept_access
from dirac_wms.agents.settings import CeSettings
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.relay import RelayClient
from tests.batch.standins.site_folder import StandIn
from tests.pilot.scripted import python39
from tests.support.cluster import Cluster, setting, until
from tests.support.namespaces import Namespace, entered, link
from tests.support.needs import ROOT
from tests.support.storage import S3, WebDAV, XRootD
from tests.wire.servers import Listener, Server

pytestmark = [pytest.mark.e2e, pytest.mark.server]

LOGIN, SERVER, OUTSIDE = "10.1.0.1", "10.2.0.1", "10.2.0.2"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The tests run on the login node."""
    with contextlib.ExitStack() as stack:
        login, worker, outside = (stack.enter_context(Namespace()) for _ in range(3))
        # This comes first, so `relay: true` offers an address that is of no use before the right one.
        link(login, SERVER, outside, OUTSIDE)
        link(login, LOGIN, worker, "10.1.0.2")
        stack.enter_context(entered(login.path))
        kinds = {"s3": S3, "webdav": WebDAV, "xrootd": XRootD}
        storage = {name: stack.enter_context(kind()) for name, kind in kinds.items()}
        cluster = stack.enter_context(Cluster(tmp_path_factory.mktemp("relay"), host=SERVER))
        cluster.start_server(setting("storage_elements", [one.element(n) for n, one in storage.items()]))
        python = cluster.write("python", f'#!/bin/sh\nexec nsenter --net={worker.path} {python39()} "$@"\n')
        pbs = stack.enter_context(StandIn("pbs", cluster.folder / "pbs"))
        ce = {"type": "pbs", "environment": pbs.environment, "python": str(python), "poll_seconds": 0.5}
        yield SimpleNamespace(
            cluster=cluster, worker=worker, outside=outside, storage=storage, pbs=pbs, ce=ce
        )


def options(world, site, **changes):
    # With the machine's own cache, a pilot might have nothing to fetch.
    ces = [{**world.ce, "max_pilots": 1, "files_cache": str(world.cluster.tmp / site), **changes}]
    config = world.cluster.write(f"{site}.yaml", json.dumps({"site": site, "ces": ces}))
    return "--config", config, "--state", world.cluster.folder / site


def start_agent(world, site, *more, env=None, **changes):
    """It returns once its relay knows the storage."""
    agent = world.cluster.spawn("agent", *options(world, site, **changes), *more, env=env)
    until(lambda: site in [each["Site"] for each in world.cluster.client.sites()], "the agent")
    return agent


def access(world, site, relay):
    return kept_access(CeSettings(relay=relay), world.cluster.folder / site)


def connect(host, port, seconds=60):
    return socket.create_connection((host, port), seconds)


def counting_proxy(moved):
    """It leads only to loopback, and counts the bytes by port and direction."""
    counting = threading.Lock()

    def serve(request):
        port, near = int(request.path.rpartition(":")[2]), request.connection
        with connect("127.0.0.1", port) as far:
            request.send_response(200)
            request.end_headers()
            request.close_connection = True
            while data := (source := select.select([far, near], [], [])[0][0]).recv(65536):
                with counting:
                    moved[port, "down" if source is far else "up"] += len(data)
                (near if source is far else far).sendall(data)

    return Server(serve)


def test_the_worker_gets_to_the_server_only_by_the_relay_and_to_nothing_else(world):
    port = world.cluster.endpoint.port
    start_agent(world, "closed", relay=LOGIN)
    given = access(world, "closed", LOGIN)
    with entered(world.outside.path):
        far = Listener(lambda *_: None, port, OUTSIDE)
        # Only the address that was given is bound.
        with pytest.raises(ConnectionRefusedError):
            connect(SERVER, given["port"])
    with far, Listener(lambda *_: None, 0, SERVER) as near:
        others = [far.server_address, near.server_address]
        with entered(world.worker.path):
            with pytest.raises(OSError) as error:
                connect(SERVER, port)
            assert error.value.errno == errno.ENETUNREACH
            with pytest.raises(ConnectionRefusedError):
                connect(LOGIN, port)
            RelayClient(given).tunnel(SERVER, port, connect).close()
            for other in others:
                with pytest.raises(WireError, match="neither the server nor its storage"):
                    RelayClient(given).tunnel(*other, connect)
        assert (far.visits, near.visits) == (0, 0)
        # It isn't for want of a route.
        for other in others:
            connect(*other).close()


def test_a_pilot_gets_its_files_its_jobs_and_their_data_through_it(world):
    cluster, moved, data = world.cluster, Counter(), {name: os.urandom(1 << 20) for name in world.storage}
    for name, content in {**data, "sandbox": b"sandbox"}.items():
        (cluster.work / name).write_bytes(content)
    for name in data:
        cluster.client.put_data(cluster.work / name, f"/exp/{name}", element=name)
    cluster.json("pilots", "publish", ROOT / "agents/pilot-files", "--site", "data")
    state = cluster.folder / "data"
    script = f"cat s3 webdav xrootd sandbox >$1; env; cat {state}/relay.json {state}/pilots/*/*.json; true"
    jobs = [
        cluster.submit(
            cluster.script_job(
                script,
                f"""Site = "data"; InputData = {{"/exp/s3", "/exp/webdav", "/exp/xrootd"}};
                InputSandbox = "sandbox"; Arguments = "to-{name}"; OutputData = "to-{name}";
                OutputSE = "{name}"; OutputPath = "/exp";""",
            )
        )
        for name in data
    ]
    with counting_proxy(moved) as proxy:
        # The server has no proxy, so what passes here is the pilot's own transfers.
        env = {"HTTP_PROXY": proxy.url, "HTTPS_PROXY": proxy.url, "NO_PROXY": SERVER}
        start_agent(world, "data", env=env, relay=True, isolation={"required": True})
        assert [cluster.await_state(job, "Outputready")["Attempts"] for job in jobs] == [1, 1, 1]
    for name in data:
        assert list(cluster.replicas(f"/exp/to-{name}")) == [name]
        cluster.cli("data", "get", f"/exp/to-{name}")
        assert (cluster.work / f"to-{name}").read_bytes() == b"".join(data.values()) + b"sandbox"
    ports = [world.storage[name].port for name in ("s3", "webdav")]
    assert {way for way, size in moved.items() if size > 3 << 20} == {
        (port, way) for port in ports for way in ("up", "down")
    }
    given, printed = access(world, "data", True), cluster.output(jobs[0])
    assert given["hosts"] == [SERVER, LOGIN]
    assert "DIRAC_WMS_SITE=data" in printed and given["secret"] not in printed + cluster.logs(whole=True)
    (pilot,) = cluster.client.pilots(site="data")
    cluster.await_pilot_log(pilot["PilotID"], "Fetched pilot.pyz")


def test_queued_and_running_pilots_outlive_the_agent_and_logs_stream(world):
    cluster, gate = world.cluster, world.cluster.work / "gate"
    script = f"echo one; until [ -e {gate} ]; do sleep 0.05; done; echo two"
    job = cluster.submit(cluster.script_job(script, 'Site = "restarted";'))

    def start():
        return start_agent(world, "restarted", "--trust", "*", relay=True)

    def kill(agent):
        agent.send_signal(signal.SIGKILL)
        agent.wait()

    world.pbs.switch_on("full")
    agent = start()
    until(lambda: any(each["BatchID"] for each in cluster.client.pilots(site="restarted")), "a pilot")
    kill(agent)
    agent = start()
    world.pbs.switch_off("full")
    with cluster.spawn("logs", job, "--follow", stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"one\n"
        kill(agent)
        gate.touch()
        start()
        assert follower.stdout.read() == b"two\n"
    assert cluster.await_state(job, "Outputready")["Attempts"] == 1
    assert len(cluster.client.pilots(site="restarted")) == 1


def test_the_doctor_advises_a_relay_and_tries_it_alone_and_beside_an_agent(world):
    def doctor(code, **changes):
        return world.cluster.json("doctor", *options(world, "checked", **changes), code=code)[-1]

    found = doctor(1)
    assert found["Step"] == "pilot" and "`relay: true`" in found["Advice"]
    relay = f"{LOGIN}:8700"
    assert doctor(0, relay=relay)["Step"] == "pilot"
    assert not (world.cluster.folder / "checked").exists()
    world.cluster.spawn("agent", *options(world, "checked", relay=relay))
    until((world.cluster.folder / "checked/relay.json").exists, "the agent's relay")
    assert doctor(0, relay=relay)["Step"] == "pilot"


@pytest.mark.parametrize("address", [OUTSIDE, "0.0.0.0"])
def test_an_address_that_is_not_the_login_nodes_is_refused(world, address):
    said = world.cluster.cli("agent", *options(world, "wrong", relay=address), code=2).stderr
    assert f"`relay` names {address}" in said and f"{SERVER}, {LOGIN}" in said
