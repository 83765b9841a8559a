"""Short jobs on a real HTCondor pool of one node, which needs root."""

import os
import time
from pathlib import Path

from tests.support.batch import real_system

_SUBMIT = """executable = /bin/true
transfer_executable = false
should_transfer_files = no
output = out.$(Process)
error = err.$(Process)
log = events
queue {jobs}
"""
_STALL_SECONDS = 120
_SUCCESS = b"Normal termination (return value 0)"


def jobs_a_second(jobs: int, slots: int) -> float:
    """From the first job's end, so that a run with few jobs isn't charged for submission and negotiation."""
    os.environ["CPUS"] = str(slots)  # of the node that scripts/batch-system starts
    with real_system("htcondor") as pool:
        (pool.work / "jobs.sub").write_text(_SUBMIT.format(jobs=jobs))
        variables = [f"{name}={value}" for name, value in pool.environment.items()]
        as_user = ["sudo", "-u", pool.user, "env", f"--chdir={pool.work}", *variables]
        pool.run(*as_user, "condor_submit", "jobs.sub")
        first, started = _await(pool.work / "events", 1)
        return (jobs - first) / (_await(pool.work / "events", jobs)[1] - started)


def _await(events: Path, wanted: int) -> tuple[int, float]:
    """How many jobs have succeeded, and when that was seen. Asking `condor_q` would slow the pool."""
    while (ended := events.read_bytes().count(_SUCCESS)) < wanted:
        if time.time() - events.stat().st_mtime > _STALL_SECONDS:
            raise SystemExit(f"HTCondor stalled after {ended} jobs")
        time.sleep(0.1)
    return ended, time.perf_counter()
