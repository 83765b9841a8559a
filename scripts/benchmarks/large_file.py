"""The memory of every process while a large file is put, read and written by a job, and fetched."""

import os
import threading
from collections import defaultdict
from contextlib import suppress

from scripts.benchmarks.harness import memory_mb, run_to_the_end, serving, show
from tests.support.cluster import Cluster

MEGABYTES = 2048
COPY = """Executable = "/bin/mv"; Arguments = "{0} {0}.out";
InputData = "/b/{0}"; OutputData = "{0}.out"; OutputPath = "/b";"""


def peaks_mb(cluster: Cluster, name: str, megabytes: int) -> dict[str, float]:
    """By kind of process, the highest peak that was seen."""
    peaks, done = defaultdict(float), threading.Event()

    def watch() -> None:
        while True:
            last = done.wait(0.01)
            for pid, words in cluster.processes().items():
                kinds = {"serve", "agent", "put", "get"}.intersection(words)
                kinds.update("pilot" for word in words if word.endswith(".pyz"))
                with suppress(OSError, IndexError):
                    for kind in kinds:
                        peaks[kind] = max(peaks[kind], memory_mb(pid, "VmHWM"))
            if last:
                return

    block = os.urandom(1024 * 1024)
    with (cluster.work / name).open("wb") as file:
        file.writelines(block for _ in range(megabytes))
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        cluster.cli("data", "put", name, f"/b/{name}")
        run_to_the_end(cluster, COPY.format(name))
        cluster.cli("data", "get", f"/b/{name}.out")
    finally:
        done.set()
        watcher.join()
    return peaks


def run() -> None:
    with serving() as cluster:
        cluster.start_agent()
        small, large = peaks_mb(cluster, "small", 1), peaks_mb(cluster, "large", MEGABYTES)
    for kind, peak in sorted(large.items()):
        growth = peak - small[kind]
        show(
            f"{kind}: peak with {MEGABYTES} MB, above that with 1 MB",
            f"{growth:.0f} MB",
            "100 MB",
            growth < 100,
        )
