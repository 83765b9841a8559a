"""Prints the seconds that HyperQueue takes for the campaign of `unreliable_nodes`, under the same faults.

hyperqueue_nodes FOLDER runs it all. Each worker is a process of its own, started with its slots as well.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

CURRENT = "hq-current"


def work(folder: str, slots: int) -> None:
    """The Python API starts workers only for its own server folder, so that is pointed at the real one."""
    own = tempfile.mkdtemp(dir=folder)
    cluster = LocalCluster(own)
    Path(own, CURRENT).unlink()
    Path(own, CURRENT).symlink_to(Path(folder, CURRENT).resolve())
    cluster.start_worker(WorkerConfig(cores=slots))
    print("ready", flush=True)
    signal.pause()


def measure(folder: str) -> float:
    # Not at the top, where it would slow each worker's start.
    from scripts.benchmarks.harness import seconds
    from scripts.benchmarks.unreliable_nodes import NODES, PAYLOAD, SLOTS, SUBJOBS, killing

    def start(node: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", __spec__.name, folder, str(SLOTS)]
        return subprocess.Popen(command, env=os.environ | {"DIRAC_WMS_SITE": node}, stdout=subprocess.PIPE)

    def replace(node: str) -> None:
        workers[node].kill()
        workers[node].wait()
        workers[node] = start(node)

    job = Job(default_workdir=folder)
    for _ in range(SUBJOBS):
        job.program(["/bin/sh", "-c", PAYLOAD])
    with LocalCluster(folder) as cluster:
        client, workers = cluster.client(), {node: start(node) for node in NODES}
        try:
            if not all(worker.stdout and worker.stdout.readline() for worker in workers.values()):
                raise SystemExit("a worker didn't start")
            with killing(replace):
                return seconds(lambda: client.wait_for_jobs([client.submit(job)]))
        finally:
            for worker in workers.values():
                worker.kill()


if sys.argv[2:]:
    work(sys.argv[1], int(sys.argv[2]))
else:
    print(measure(sys.argv[1]))
