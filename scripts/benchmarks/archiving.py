"""How fast ended jobs leave the Job DB, and what a job that is matched meanwhile notices of it."""

import threading
import time
from statistics import median

from dirac_wms.client import Client
from scripts.benchmarks.harness import (
    TRUE,
    cpu_seconds,
    databases,
    memory_mb,
    run_to_the_end,
    seconds,
    serving,
    show,
)
from tests.support.cluster import Cluster, until

JOBS = 20_000


def measure(cluster: Cluster) -> None:
    def turnaround() -> float:
        time.sleep(0.05)
        return seconds(lambda: run_to_the_end(cluster, TRUE))

    def archive() -> None:
        with Client.from_login((cluster.state / "operator.login").read_text()) as other:
            other.delete(parent)
            until(lambda: not other.jobs(group="old"), "the campaign to leave the Job DB")

    cluster.start_agent()
    campaign = f'Executable = "/bin/echo"; Arguments = "%s"; Parameters = {JOBS}; JobGroup = "old";'
    parent = run_to_the_end(cluster, campaign)["JobID"]
    idle, before = median(turnaround() for _ in range(20)), memory_mb(cluster.server.pid)
    took, busy, cpu_before = [], [], cpu_seconds(cluster.server.pid)
    archiver = threading.Thread(target=lambda: took.append(seconds(archive)))
    archiver.start()
    while archiver.is_alive():
        busy.append(turnaround())
    grown = memory_mb(cluster.server.pid) - before
    cpu = cpu_seconds(cluster.server.pid) - cpu_before
    if len(cluster.subjobs(parent)) != JOBS:
        raise SystemExit("the archive lacks some of the campaign")
    rate = JOBS / took[0]
    show(f"  {JOBS:,} jobs that ran, archived", f"{rate:,.0f} a second", "2,000", rate >= 2000)
    show("  the server's CPU for each, with the jobs run meanwhile", f"{cpu / JOBS * 1e6:.0f} µs")
    figure = f"{median(busy) / idle:.1f}x ({median(busy) * 1000:.0f} ms)"
    show("  a job's submission to its end meanwhile, against idle", figure, "5x", median(busy) < 5 * idle)
    show(f"  the slowest of those {len(busy)}", f"{max(busy) * 1000:.0f} ms", "1 s", max(busy) < 1)
    show("  the server's memory grew by", f"{grown:.0f} MB")


def run() -> None:
    for name, new_database in databases():
        show(f"Both databases on {name}", "")
        settings = [f"provenance_url={url}"] if (url := new_database()) else []
        with serving(new_database(), *settings) as cluster:
            measure(cluster)
