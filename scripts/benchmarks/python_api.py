"""What it costs to iterate over a campaign's subjobs as they end."""

import time
from concurrent.futures import ThreadPoolExecutor

from dirac_wms import Job
from scripts.benchmarks.harness import cpu_seconds, serving, show
from tests.support.cluster import Cluster, until

SIZES = (10_000, 100_000)


def measure(cluster: Cluster, size: int) -> list[float]:
    """CPU seconds of server and client for each subjob: while they are killed, and afterwards."""

    def iterate() -> float:
        started = time.process_time() + cpu_seconds(cluster.server.pid)
        if sorted(subjob.index for subjob in handle.as_completed()) != list(range(size)):
            raise SystemExit("not every subjob came exactly once")
        return (time.process_time() + cpu_seconds(cluster.server.pid) - started) / size

    handle = cluster.client.submit(Job(executable="/bin/true", parameters=range(size)))
    until(lambda: handle.status() and handle.record["Subjobs"] == {"Waiting": size}, "the subjobs")
    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(iterate)
        handle.kill()
    return [meanwhile.result(), iterate()]


def run() -> None:
    with serving() as cluster:
        few, many = (measure(cluster, size) for size in SIZES)
    for when, small, large in zip(("with their kill", "that have ended"), few, many, strict=True):
        show(
            f"CPU for each of {SIZES[1]:,} subjobs {when}, against {SIZES[0]:,}",
            f"{large / small:.1f}x ({large * 1e6:.0f} us)",
            "2x",
            large < 2 * small,
        )
