"""A million jobs waiting in a thousand queues on MariaDB: matches, their latency, memory and a restart."""

import os
import resource
import signal
import time
from statistics import median, quantiles

from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.claim_loop import claims_a_second
from scripts.benchmarks.harness import TRUE, cpu_seconds, lacks_mariadb, memory_mb, seconds, serving, show
from scripts.benchmarks.load import Pilot, flat_out, paced
from tests.support.cluster import Cluster
from tests.support.mariadb import MariaDB

WAITING = int(os.environ.get("WAITING", 1_000_000))
OWNERS, QUEUES, PILOTS, SITES = 100, 1000, 1000, 10
RATE, ROUNDS, ROUND_SECONDS = 300, 4, 5
# The short backlog has 10,000 jobs half way through its rounds.
FEW = 10_000 + PILOTS + RATE * ROUNDS * ROUND_SECONDS // 2
FLAT_OUT_ROUNDS = 6


class RoomyMariaDB(MariaDB):
    """With a buffer pool that holds the jobs, as docs/operators/sizing.md advises. The default is 128 MB."""

    def programs(self):
        installer, server = super().programs()
        return installer, [*server, "--innodb-buffer-pool-size=2G"]

    @property
    def pid(self) -> int:
        return self._process.pid

    def megabytes(self, url: str) -> float:
        return (
            sum(file.stat().st_size for file in (self._folder / "data" / url.rpartition("/")[2]).iterdir())
            / 2**20
        )


def fill(cluster: Cluster, jobs: int) -> None:
    """One campaign for each queue, which the server splits as it would any other."""
    session = cluster.client.session
    for owner in range(OWNERS):
        token = session.call("createToken", owner=f"owner{owner}", group=f"group{owner % 4}")
        with Connection(Endpoint(cluster.endpoint.url, token)) as user:
            for queue in range(QUEUES // OWNERS):
                wishes = f"Parameters = {jobs // QUEUES}; Requirements = other.Speed > {queue};"
                user.call("submit", {"jdl": TRUE + wishes})
    while sum(queue["Waiting"] for queue in cluster.client.queues()) < jobs:
        time.sleep(1)
    if len(cluster.client.queues()) != QUEUES:
        raise SystemExit(f"the jobs should be in {QUEUES} queues")


def new_pilots(cluster: Cluster, count: int, matched: set[int]) -> list[Pilot]:
    session = cluster.client.session
    for site in range(min(SITES, count)):
        shape = {"name": "ce", "cores": 1, "attributes": {"Speed": 100 + site}, "trusted_owners": ["*"]}
        session.call("pollDemand", site=f"site{site}", ces=[shape])
    made = [session.call("createPilot", site=f"site{number % SITES}", ce="ce") for number in range(count)]
    return [Pilot(cluster, pilot["token"], f"node{pilot['id']}", matched) for pilot in made]


def at_work(cluster: Cluster, matched: set[int]) -> list[Pilot]:
    """Each has its first job."""
    pilots = new_pilots(cluster, PILOTS, matched)
    flat_out(pilots, 0)
    return pilots


def compare_latency(few: list[Pilot], many: list[Pilot]) -> None:
    short, long = [], []
    for _ in range(ROUNDS):
        short += paced(few, RATE, ROUND_SECONDS)
        long += paced(many, RATE, ROUND_SECONDS)
    worst = [quantiles(latencies, n=100)[-1] for latencies in (short, long)]
    for waiting, latencies, p99 in zip((10_000, WAITING), (short, long), worst, strict=True):
        figure = f"{median(latencies) * 1000:.1f} ms, {p99 * 1000:.1f} ms"
        show(f"median and 99th percentile at {RATE} a second, {waiting:,} waiting", figure)
    show("  the ratio at the 99th", f"{worst[1] / worst[0]:.2f}x", "1.5x", worst[1] <= 1.5 * worst[0])


def match_flat_out(cluster: Cluster, database: RoomyMariaDB, pilots: list[Pilot], matched: set[int]) -> float:
    pids, rates, memory = (cluster.server.pid, database.pid, os.getpid()), [], []
    before, matched_before = [cpu_seconds(pid) for pid in pids], len(matched)
    for _ in range(FLAT_OUT_ROUNDS):
        rates.append(flat_out(pilots, ROUND_SECONDS))
        memory.append(memory_mb(cluster.server.pid))
    rate, jobs = median(rates), len(matched) - matched_before
    figure = f"{rate:,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f})"
    show(f"{PILOTS:,} pilots, each call ending one job and taking one", figure, "1,000", rate >= 1000)
    each = [1000 * (cpu_seconds(pid) - used) / jobs for pid, used in zip(pids, before, strict=True)]
    show("  CPU for each: server, MariaDB, load generator", ", ".join(f"{ms:.2f}" for ms in each) + " ms")
    peak, grown = memory_mb(cluster.server.pid, "VmHWM"), memory[-1] - memory[FLAT_OUT_ROUNDS // 2 - 1]
    show("the server's peak memory, with the split", f"{peak:.0f} MB", "300 MB", peak < 300)
    figure = " ".join(f"{mb:.0f}" for mb in memory) + " MB"
    show(
        f"  every {ROUND_SECONDS} s of {jobs:,} matches", figure, "level within 3%", grown < 0.03 * memory[-1]
    )
    return rate


def match_on_two(first: Cluster, pilots: list[Pilot], matched: set[int]) -> float:
    """Half of the pilots go on calling the first server, and as many new ones call a second."""
    with serving(first.database_url, f"shared_folder={first.state}") as second:
        pilots = pilots[: PILOTS // 2] + new_pilots(second, PILOTS // 2, matched)
        for pilot in pilots:
            pilot.has_rivals = True
        flat_out(pilots, 1)
        pids = (first.server.pid, second.server.pid)
        before, matched_before = sum(map(cpu_seconds, pids)), len(matched)
        taken = seconds(lambda: flat_out(pilots, 3 * ROUND_SECONDS))
        rate = (len(matched) - matched_before) / taken
        each = 1000 * (sum(map(cpu_seconds, pids)) - before) / (len(matched) - matched_before)
    show("the same on two servers, and their CPU for each", f"{rate:,.0f}/s, {each:.2f} ms")
    return rate


def restart(cluster: Cluster, matched: set[int]) -> float:
    """From SIGKILL until a pilot has a job."""
    token = cluster.client.session.call("createPilot", site="site0", ce="ce")["token"]
    started = time.perf_counter()
    cluster.stop_server(signal.SIGKILL)
    cluster.start_server()
    flat_out([Pilot(cluster, token, "late", matched)], 0)
    return time.perf_counter() - started


def measure(database: RoomyMariaDB) -> None:
    url, matched = database.new_database(), set()
    with serving(url) as cluster:
        taken = seconds(lambda: fill(cluster, WAITING))
        show(f"{WAITING:,} jobs of {OWNERS} owners split into {QUEUES:,} queues", f"{taken:.0f} s")
        show("  their tables take", f"{database.megabytes(url):,.0f} MB")
        with serving(database.new_database()) as small:
            fill(small, FEW)
            pilots = at_work(cluster, matched)
            compare_latency(at_work(small, set()), pilots)
        rate = match_flat_out(cluster, database, pilots, matched)
        on_two = match_on_two(cluster, pilots, matched)
        slowest = max(restart(cluster, matched) for _ in range(3))
        show("from SIGKILL to the next match, worst of 3", f"{slowest:.1f} s", "5 s", slowest < 5)
    bare = claims_a_second(url, 2 * ROUND_SECONDS)
    show("a bare loop that claims one job a transaction", f"{bare:,.0f}/s")
    show("  dirac-wms against that", f"{rate / bare:.2f}x", "more than 1x", rate > bare)
    show("  on two servers", f"{on_two / bare:.2f}x", "more than 1x", on_two > bare)


def run() -> None:
    if lacks_mariadb():
        return
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    database = RoomyMariaDB()
    try:
        measure(database)
    finally:
        database.remove()
