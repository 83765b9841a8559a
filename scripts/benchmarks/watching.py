"""What it costs a pilot to watch its payloads, and to keep them apart."""

import os
import time

from dirac_wms.agents.zipapp import build_zipapp
from dirac_wms.pilot.host import procfs
from scripts.benchmarks.harness import seconds, show
from tests.isolation.worker import Sleepers, Worker
from tests.pilot.scripted import ScriptedServer, until
from tests.support.accounts import mapped_accounts

SLOTS = 64
SETTLE_SECONDS = 6
WATCH_SECONDS = 20
SHORT_JOBS = 50


def cpu_seconds(pids: list[int]) -> float:
    """To the nanosecond, since /proc/PID/stat counts in hundredths."""
    threads = [f"/proc/{pid}/task/{thread}" for pid in pids for thread in os.listdir(f"/proc/{pid}/task")]
    return sum(int(procfs.read(f"{thread}/schedstat").split()[0]) for thread in threads) / 1e9


def measure(worker: Worker) -> None:
    def run_short_jobs() -> None:
        for job in [worker.add({"executable": "true"}) for _ in range(SHORT_JOBS)]:
            worker.server.result(job)

    worker.node()
    each = seconds(run_short_jobs) / SHORT_JOBS
    show(f"{worker.method}: /bin/true, {SHORT_JOBS} at once", f"{1000 * each:.1f} ms a job")
    sleepers = Sleepers()
    for _ in range(SLOTS):
        worker.add(f"{sleepers.command}; true", memory_mb=100, disk_mb=100, cpu_limit_seconds=100)
    until(lambda: time.sleep(0.5) or len(sleepers.alive()) == SLOTS)
    time.sleep(SETTLE_SECONDS)
    # The keepers' work is the pilot's too.
    pids = procfs.with_descendants([worker.process.pid])
    before = cpu_seconds(pids)
    time.sleep(WATCH_SECONDS)
    percent = 100 * (cpu_seconds(pids) - before) / WATCH_SECONDS
    what = f"{worker.method}: watching {SLOTS} payloads with every limit"
    show(what, f"{percent:.2f}% of a core", "under 1%", percent < 1)


def run() -> None:
    if os.geteuid():
        show("Watching payloads", "needs root, to make accounts")
        return
    with mapped_accounts() as accounts:
        build_zipapp(accounts.folder)
        for method in ("none", "bubblewrap", "sudo"):
            with ScriptedServer() as server:
                server.lease_seconds = 90
                worker = Worker(accounts, server, method, cores=SLOTS, memory_mb=10**5, disk_mb=10**5)
                try:
                    measure(worker)
                finally:
                    worker.leave()
