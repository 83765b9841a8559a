"""A DRMAA session's cost for each job, which must not grow with the session."""

import os
import time
from unittest.mock import patch

import dirac_wms.drmaa as drmaa
from scripts.benchmarks.harness import seconds, serving, show
from tests.support.cluster import until

SIZES = 1000, 10_000


def measure(count: int, folder: str) -> float:
    """Returns this process's CPU seconds for each job."""

    def work() -> None:
        given = {"remoteCommand": "/bin/echo", "workingDirectory": folder, "transferFiles": "o"}
        template = drmaa.JobTemplate(outputPath=f":out.{count}", **given)
        for _ in range(count // 10):
            session.runJob(template)
        session.runBulkJobs(template, 1, count - count // 10, 1)
        assert len({session.wait(session.JOB_IDS_SESSION_ANY).jobId for _ in range(count)}) == count

    with drmaa.Session() as session:
        began = time.process_time()
        rate = count / seconds(work)
        each = (time.process_time() - began) / count
    assert os.path.getsize(f"{folder}/out.{count}") == count
    show(f"{count:,} jobs, 90% in bulk, transferred, reaped one by one", f"{rate:,.0f} a second")
    show("  the program's CPU for each", f"{1000 * each:.2f} ms")
    return each


def run() -> None:
    with serving(None) as cluster, patch.dict(os.environ, cluster.env):
        cluster.start_agent()
        until(cluster.client.sites, "the agent to register")
        small, large = (measure(count, str(cluster.work)) for count in SIZES)
    show("  its ratio between the two", f"{large / small:.2f}", "1.5", large / small <= 1.5)
