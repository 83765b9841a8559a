"""How a large campaign is taken in, and what others notice of it."""

import time
from pathlib import Path
from statistics import median

from dirac_wms.client import Client
from scripts.benchmarks.harness import TRUE, databases, seconds, serving, show
from tests.support.cluster import Cluster

LARGE = 100_000


def events(cluster: Cluster, subjobs: int) -> Path:
    return cluster.write("campaign.jdl", f"{TRUE} Splittable = true; NbEvents = {subjobs}; EventsPerJob = 1;")


def split(cluster: Cluster, subjobs: int, meanwhile=lambda: None) -> tuple[int, float, float]:
    """The parent, and the seconds until it was acknowledged and until all its subjobs were Waiting."""
    path, started = events(cluster, subjobs), time.perf_counter()
    parent = cluster.client.submit(path)["JobID"]
    acknowledged = time.perf_counter() - started
    while cluster.job(parent)["Subjobs"].get("Waiting") != subjobs:
        meanwhile()
        time.sleep(0.05)
    return parent, acknowledged, time.perf_counter() - started


def measure(cluster: Cluster) -> None:
    login = cluster.cli("token", "create", "other", "--login").stdout
    other, one = Client.from_login(login), cluster.write("one.jdl", TRUE)

    def submit_one() -> float:
        return seconds(lambda: other.submit(one))

    idle = median(time.sleep(0.05) or submit_one() for _ in range(40))
    small, *_ = split(cluster, 100)
    _, _, tenth = split(cluster, LARGE // 10)
    large, acknowledged, whole = split(cluster, LARGE)
    show(f"  {LARGE:,} subjobs acknowledged", f"{acknowledged * 1000:.0f} ms", "1 s", acknowledged < 1)
    show("  all Waiting", f"{whole:.1f} s", "10 s", whole < 10)
    show("  against a tenth of the campaign", f"{whole / tenth:.1f}x", "about 10x", whole < 13 * tenth)
    busy = []
    split(cluster, LARGE, lambda: busy.append(submit_one()))
    figure = f"{median(busy) / idle:.1f}x ({median(busy) * 1000:.0f} ms)"
    show("  another user's submission meanwhile, against idle", figure, "5x", median(busy) < 5 * idle)
    pairs = [[seconds(lambda job=job: cluster.job(job)) for job in (small, large)] for _ in range(100)]
    few, many = map(median, zip(*pairs, strict=True))
    show(
        f"  a parent's status at {LARGE:,} subjobs, against 100",
        f"{many / few:.2f}x",
        "about 1x",
        many < 1.3 * few,
    )


def run() -> None:
    for name, new_database in databases():
        show(name, "")
        with serving(new_database()) as cluster:
            measure(cluster)
