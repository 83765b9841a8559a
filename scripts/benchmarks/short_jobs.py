"""How fast jobs that do nothing go through, with their output captured and every commit synchronous."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import pytest

from scripts.benchmarks import htcondor_jobs
from scripts.benchmarks.harness import TRUE, databases, run_to_the_end, seconds, serving, show

JOBS, SLOTS, ROUNDS = 5000, 2, 3
# All 5,000 would take it several minutes.
HTCONDOR_JOBS = int(os.environ.get("HTCONDOR_JOBS", 500))
# HyperQueue listens on every address, so it gets a network of its own, where it finds itself as localhost.
IN_ITS_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"]
IN_ITS_OWN_NETWORK += ['ip link set lo up; hostname localhost; exec "$@"', "sh"]
TARGETS = {("SQLite", "HyperQueue"): 2, ("SQLite", "HTCondor"): 40, ("MariaDB", "HyperQueue"): 1.5}


def xargs() -> float:
    command = ["xargs", f"-P{SLOTS}", "-n1", "/bin/true"]
    return seconds(lambda: subprocess.run(command, input=b"x\n" * JOBS, capture_output=True, check=True))


def hyperqueue() -> float:
    script = Path(__file__).with_name("hyperqueue_jobs.py")
    with tempfile.TemporaryDirectory() as folder:
        command = [*IN_ITS_OWN_NETWORK, sys.executable, str(script), str(JOBS), str(SLOTS)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"HyperQueue could not be run in a network namespace:\n{result.stderr[-2000:]}")
    return float(result.stdout.split()[-1])


def ours(new_database) -> float:
    with serving(new_database()) as cluster:
        cluster.start_agent(slots=SLOTS)
        run_to_the_end(cluster, TRUE)
        return seconds(lambda: run_to_the_end(cluster, f"{TRUE} Parameters = {JOBS};"))


def rate(measure) -> float:
    return JOBS / median(measure() for _ in range(ROUNDS))


def htcondor() -> float | None:
    try:
        return htcondor_jobs.jobs_a_second(HTCONDOR_JOBS, SLOTS)
    except pytest.skip.Exception as reason:
        show("HTCondor", str(reason))
        return None


def against(peer: str, own: float, theirs: float, target: float | None) -> None:
    figure = f"{own / theirs:.2f}x"
    show(f"  against {peer}", figure, f"{target:g}x" if target else "", own >= (target or 0) * theirs)


def run() -> None:
    peers = {f"xargs -P{SLOTS}": rate(xargs), "HyperQueue": rate(hyperqueue)}
    if condor := htcondor():
        peers["HTCondor"] = condor
    for peer, theirs in peers.items():
        show(peer, f"{theirs:.1f} jobs/s")
    for name, new_database in databases():
        own = rate(partial(ours, new_database))
        show(f"dirac-wms on {name}", f"{own:.0f} jobs/s")
        for peer, theirs in peers.items():
            against(peer, own, theirs, TARGETS.get((name, peer)))
