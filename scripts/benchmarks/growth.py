"""Whether the server's memory levels off as jobs run and are archived. GROWTH_JOBS sets how many."""

import os

from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.messages import PROTOCOL
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.harness import TRUE, databases, memory_mb, serving, show
from tests.support.cluster import Cluster, until

JOBS = int(os.environ.get("GROWTH_JOBS", 100_000))
# A multiple of four, and enough that each is archived well within the time that `until` waits.
WAVES = 4 * max(5, JOBS // 40_000)
_ROOM = {"cores": 500, "memory_mb": 10**7, "disk_mb": 10**7, "gpus": 0}
_END = {"event": "ended", "outcome": "succeeded", "exit_code": 0, "wall_seconds": 60}


class WidePilot:
    """Speaks the protocol, and starts no process."""

    def __init__(self, cluster: Cluster) -> None:
        session = cluster.client.session
        session.call("pollDemand", site="here", ces=[{"name": "ce", "cores": 500, "memory_mb": 10**7}])
        token = session.call("createPilot", site="here", ce="ce")["token"]
        self._connection, self._calls = Connection(Endpoint(cluster.endpoint.url, token), 60), 0

    def run(self, count: int) -> None:
        jobs: list[dict] = []
        while count:
            self._calls += 1
            count -= len(jobs)
            call = {
                "protocol": PROTOCOL,
                "sequence": self._calls,
                "node": {"host": "wide", "total": _ROOM, "attributes": {}},
                "free": _ROOM,
                "wait_seconds": 0 if jobs else 5,
                "holding": [(job["job"], job["attempt"]) for job in jobs],
                "reports": [{name: job[name] for name in ("job", "attempt", "key")} | _END for job in jobs],
            }
            jobs = self._connection.call("sync", call)["jobs"]


def measure(cluster: Cluster) -> None:
    pilot, sizes, wave = WidePilot(cluster), [], JOBS // WAVES
    for _ in range(WAVES):
        cluster.client.submit(cluster.write("wave.jdl", f'{TRUE} Parameters = {wave}; JobGroup = "wave";'))
        pilot.run(wave)
        until(lambda: not cluster.client.jobs(group="wave"), "the campaign to leave the Job DB")
        sizes.append(memory_mb(cluster.server.pid))
    if (counted := cluster.client.session.call("getAccounting")["Total"]["Attempts"]) != wave * WAVES:
        raise SystemExit(f"accounting has {counted} attempts")
    quarters = [max(sizes[n : n + WAVES // 4]) for n in range(0, WAVES, WAVES // 4)]
    show(
        f"  memory in each quarter of {counted:,} jobs", " ".join(f"{size:.0f}" for size in quarters) + " MB"
    )
    growth = quarters[3] / quarters[2] - 1
    show("  the last quarter added", f"{growth:.1%}", "3%", growth < 0.03)


def run() -> None:
    for name, new_database in databases():
        show(f"Both databases on {name}", "")
        settings = [f"provenance_url={url}"] if (url := new_database()) else []
        with serving(new_database(), "archive_after_seconds=0", *settings) as cluster:
            measure(cluster)
