"""Prints the seconds that HyperQueue takes for JOBS runs of /bin/true on SLOTS, from the current folder."""

import os
import sys
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def run(client, count):
    job = Job()
    for _ in range(count):
        job.program(["/bin/true"])
    started = time.perf_counter()
    client.wait_for_jobs([client.submit(job)])
    return time.perf_counter() - started


jobs, slots = map(int, sys.argv[1:])
with LocalCluster(os.getcwd(), WorkerConfig(cores=slots)) as cluster:
    run(cluster.client(), 1)
    print(run(cluster.client(), jobs))
