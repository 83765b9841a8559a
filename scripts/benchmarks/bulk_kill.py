"""What one user notices while another kills a large campaign."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from dirac_wms.client import Client
from scripts.benchmarks.harness import TRUE, databases, seconds, serving, show
from tests.support.cluster import Cluster

JOBS = 100_000


def measure(cluster: Cluster) -> None:
    def turnaround() -> None:
        (record,) = other.wait(other.submit(one)["JobID"])
        if record["Status"] != "Outputready":
            raise SystemExit(f"the other user's job ended as {record}")

    # With no patience, an error that the client would have ridden out ends the benchmark.
    other = Client.from_login(cluster.cli("token", "create", "other", "--login").stdout, patience_seconds=0)
    one = cluster.write("one.jdl", TRUE)
    cluster.start_agent()
    turnaround()
    parent = cluster.submit(f'{TRUE} Parameters = {JOBS}; Site = "nowhere";')
    while cluster.job(parent)["Subjobs"].get("Waiting") != JOBS:
        time.sleep(0.2)
    idle, busy = median(seconds(turnaround) for _ in range(20)), []
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(seconds, lambda: cluster.client.kill(parent))
        while not killing.done():
            busy.append(seconds(turnaround))
    if (left := cluster.job(parent)["Subjobs"]) != {"Killed": JOBS}:
        raise SystemExit(f"the campaign ended as {left}")
    show(f"  {JOBS:,} jobs killed", f"{killing.result():.1f} s")
    show("  another user's jobs that ran meanwhile, with no error", f"{len(busy)}", "some", len(busy) > 1)
    show(
        "  from submission to end, against idle", f"{median(busy) / idle:.1f}x ({median(busy) * 1000:.0f} ms)"
    )
    show("  the slowest of those", f"{max(busy) * 1000:.0f} ms", "1 s", max(busy) < 1)


def run() -> None:
    for name, new_database in databases():
        show(name, "")
        with serving(new_database()) as cluster:
            measure(cluster)
