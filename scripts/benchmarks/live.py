"""How soon a user's commands and a payload's lines arrive, and what following costs the server."""

import base64
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator

from dirac_wms.client import Client, live
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.harness import TRUE, cpu_seconds, databases, serving, show, stat
from tests.support.cluster import Cluster, is_alive, until

ROUNDS = 8
PILOTS = CORES = 100
# Short, so that a lease that isn't renewed runs out while it is watched.
LEASE_SECONDS = 8
# It prints the time at which it writes each line.
CLOCK = "while :; do date +%s.%N; sleep 0.13; done"


def delay(command: Callable[[], object], arrived: Callable[[], bool]) -> float:
    time.sleep(0.2)  # the pilot's call is held again
    started = time.perf_counter()
    command()
    while not arrived():
        if time.perf_counter() - started > 60:
            raise SystemExit("a command never reached its payload")
        time.sleep(0.002)
    return time.perf_counter() - started


def command_delays(cluster: Cluster, number: int) -> tuple[float, ...]:
    job = cluster.submit(cluster.script_job(f"echo $$ > {cluster.work}/pid{number}; exec sleep 600"))
    pid, client = int(cluster.await_file(f"pid{number}")), cluster.client
    cluster.await_state(job, "Running")
    return (
        delay(lambda: live.suspend(client, job), lambda: stat(pid)[0] == "T"),
        delay(lambda: live.resume(client, job), lambda: stat(pid)[0] != "T"),
        delay(lambda: client.kill(job), lambda: not is_alive(pid)),
    )


def follow(cluster: Cluster, job: int, lines: list[tuple[float, float]], end: float) -> None:
    """Notes when each line was written, and when it came."""
    with Client.from_login(cluster.endpoint.login_string()) as client:
        for piece in live.follow(client, job):
            lines += [(float(line), time.time()) for line in piece.data.split()]
            if time.time() > end:
                return


def following(cluster: Cluster, jobs: list[int], seconds: float) -> tuple[float, float]:
    """The longest that a line took, and the server's share of a core, once all followers have caught up."""
    lines: list[tuple[float, float]] = []
    start = time.time() + 3
    threads = [threading.Thread(target=follow, args=(cluster, job, lines, start + seconds)) for job in jobs]
    for thread in threads:
        thread.start()
    time.sleep(start - time.time())
    used = cpu_seconds(cluster.server.pid)
    time.sleep(seconds)
    used = cpu_seconds(cluster.server.pid) - used
    for thread in threads:
        thread.join()
    return max(came - written for written, came in lines if written >= start), used / seconds


class BusyPilot(threading.Thread):
    """Stands in for a full pilot with one followed job, of which it sends a line each second."""

    def __init__(self, cluster: Cluster, stop: threading.Event) -> None:
        super().__init__()
        token = cluster.client.session.call("createPilot", site="many", ce="ce")["token"]
        self._connection = Connection(Endpoint(cluster.endpoint.url, token))
        self._done, self._numbers, self.held = stop, itertools.count(1), []
        room = {"cores": CORES, "memory_mb": 10**6, "disk_mb": 10**6, "gpus": 0}
        node = {"host": self.name, "total": room, "attributes": {}}
        jobs = self._sync(node=node, free=room)["jobs"]
        self.held = [(job["job"], job["attempt"]) for job in jobs]
        self._sync(
            reports=[{**{k: job[k] for k in ("job", "attempt", "key")}, "event": "started"} for job in jobs]
        )

    def run(self) -> None:
        word, offset = {"job": self.held[0][0], "attempt": 1, "windows": []}, 0
        while not self._done.is_set():
            if word["windows"]:
                line = f"{time.time()}\n".encode()
                data = base64.b64encode(line).decode()
                chunk = {"window": word["windows"][0], "offset": offset, "data": data}
                word["telling"] = {"serial": offset, "chunks": [chunk]}
                offset += len(line)
            reply = self._sync(live={"words": [word], "patient": True}, wait_seconds=1)
            for orders in reply.get("live", {}).get("orders", ()):
                word["windows"] = [window["id"] for window in orders["windows"]]
        self._connection.close()

    def _sync(self, **fields: object) -> dict:
        call = {"protocol": 1, "sequence": next(self._numbers), "holding": self.held, "reports": []}
        return self._connection.call("sync", {**call, **fields})


@contextlib.contextmanager
def busy_pilots(cluster: Cluster) -> Iterator[list[int]]:
    """Gives one job of each."""
    parent = cluster.submit(TRUE + f"Parameters = {PILOTS * CORES};")
    until(lambda: cluster.job(parent)["Subjobs"] == {"Waiting": PILOTS * CORES}, "the split")
    cluster.client.session.call("pollDemand", site="many", ces=[{"name": "ce", "cores": CORES}])
    stop = threading.Event()
    pilots: list[BusyPilot] = []
    try:
        for _ in range(PILOTS):
            pilots.append(pilot := BusyPilot(cluster, stop))
            pilot.start()
        yield [pilot.held[0][0] for pilot in pilots]
    finally:
        stop.set()
        for pilot in pilots:
            pilot.join()


def run() -> None:
    for name, new_database in databases():
        with serving(new_database()) as cluster:
            cluster.start_agent()
            rounds = [command_delays(cluster, number) for number in range(ROUNDS)]
            for verb, delays in zip(("suspend", "resume", "kill"), zip(*rounds, strict=True), strict=True):
                worst = max(delays)
                show(f"{verb} to its effect, worst of {ROUNDS}, {name}", f"{worst:.3f} s", "2 s", worst < 2)
            worst, _ = following(cluster, [cluster.submit(cluster.script_job(CLOCK))], 6)
            show(f"a line to its follower, worst in 6 s, {name}", f"{worst:.2f} s", "2 s", worst < 2)
        with (
            serving(new_database(), f"lease_seconds={LEASE_SECONDS}") as cluster,
            busy_pilots(cluster) as jobs,
        ):
            _, share = following(cluster, jobs, 2 * LEASE_SECONDS)
            what = f"server CPU, {PILOTS} of {PILOTS * CORES:,} jobs followed, {name}"
            show(what, f"{share:.0%} of a core", "50%", share < 0.5)
            lost = PILOTS * CORES - cluster.job(1)["Subjobs"].get("Running", 0)
            show(f"  jobs that lost their lease of {LEASE_SECONDS} s", str(lost), "none", not lost)
