"""Two servers on MariaDB: how fast news crosses with many calls held, and how fast duties fail over."""

import contextlib
import io
import json
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.harness import seconds, show
from scripts.benchmarks.load import proved_socket
from scripts.benchmarks.watching import cpu_seconds
from tests.support.cluster import until
from tests.support.farm import Farm, Server
from tests.support.mariadb import MariaDB

HELD = int(os.environ.get("DIRAC_WMS_BENCHMARK_HELD", "10000"))
ROOM = {"cores": 1, "memory_mb": 1000, "disk_mb": 1000, "gpus": 0}
CALL = {"protocol": 1, "sequence": 1, "holding": [], "reports": [], "wait_seconds": 100}
NODE = {"host": "node", "total": ROOM, "attributes": {}}
JOB = 'Executable = "/bin/true";'
ROUNDS = 7


def new_pilots(server: Server, count: int) -> list[str]:
    with server.client() as client:
        client.session.call("pollDemand", site="A", ces=[{"name": "ce", "cores": 1, "memory_mb": 1000}])
        return [client.session.call("createPilot", site="A", ce="ce")["token"] for _ in range(count)]


def hold_calls(server: Server, stack: contextlib.ExitStack) -> None:
    """Of pilots that are busy."""
    with ThreadPoolExecutor(4) as pool:
        tokens = [token for some in pool.map(new_pilots, [server] * 4, [HELD // 4] * 4) for token in some]
    body = json.dumps({**CALL, "node": NODE})
    with server.client() as client:
        for number, token in enumerate(tokens, 1):
            head = f"POST /api/v1/sync HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
            sock = stack.enter_context(proved_socket(server.endpoint))
            sock.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            if number % 200 == 0 or number == len(tokens):
                count = partial(client.session.call, "listPilots", state="running", limit=1)
                until(lambda: any(row["PilotID"] >= number - 4 for row in count()), "the calls")  # noqa: B023


def idle_share(server: Server) -> float:
    before = cpu_seconds([server.process.pid])
    time.sleep(3)
    return (cpu_seconds([server.process.pid]) - before) / 3


def crossings(front: Server, back: Server) -> tuple[float, float]:
    """A user of `front` submits and kills, and the pilot's call is held on `back`."""
    starts, kills = [], []
    pilot = Connection(Endpoint(back.url, new_pilots(back, 1)[0]), 120)
    with front.client() as user, pilot, ThreadPoolExecutor(1) as pool:

        def delay(action, **call) -> tuple[float, dict]:
            reply = pool.submit(pilot.call, "sync", {**CALL, "node": NODE, **call})
            time.sleep(0.5)
            return seconds(lambda: (action(), reply.result())), reply.result()

        for _ in range(ROUNDS):
            took, reply = delay(partial(user.session.call, "submitJob", jdl=JOB), free=ROOM)
            starts.append(took)
            job = reply["jobs"][0]["job"]
            took, reply = delay(partial(user.kill, job), holding=[[job, 1]])
            assert reply["stop"]
            kills.append(took)
    return statistics.median(starts), statistics.median(kills)


def split_on(server: Server) -> None:
    with server.client() as client:
        parent = client.session.call("submitJob", jdl=f"{JOB} Parameters = 2;")
        until(lambda: client.status(parent)[0]["Status"] == "Waiting", "the Splitter")


def measure(farm: Farm, stack: contextlib.ExitStack) -> None:
    back, front = farm.start("back"), farm.start("front")
    alone = idle_share(back)
    hold_calls(back, stack)
    show(f"Idle share of a core with no call held, and with {HELD:,}", f"{alone:.1%}, {idle_share(back):.1%}")
    for what, took in zip(("A submission", "A kill"), crossings(front, back), strict=True):
        show(f"{what} reaches a call held on the other server", f"{took:.2f} s", "2 s", took <= 2)
    took = seconds(lambda: (back.stop(), split_on(front)))
    show("Splitting again after SIGKILL of the duties' holder", f"{took:.1f} s")
    took = seconds(lambda: (front.stop(), split_on(farm.start("front"))))
    show("Splitting again after a restart of the only server", f"{took:.1f} s", "5 s", took <= 5)


def run() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        stack.callback((database := MariaDB()).remove)
        farm = Farm(stack.enter_context(tempfile.TemporaryDirectory(prefix="wms-benchmark-")), database)
        try:
            measure(farm, stack)
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                farm.close()
