"""Pilots against a job array on one real Slurm. It needs root, and the array takes several minutes."""

import os
import time

import pytest

from scripts.benchmarks.harness import TRUE, run_to_the_end, seconds, serving, show
from tests.batch.contract import start_agent
from tests.support.batch import real_system

JOBS = 1000


def array(slurm) -> None:
    options = [f"--array=0-{JOBS - 1}", f"--chdir={slurm.work}", f"--output={slurm.work}/array.%a"]
    slurm.run("sbatch", f"--uid={slurm.user}", *options, "--wrap=/bin/true")
    while slurm.run("squeue", "-h"):
        time.sleep(0.25)


def empty(slurm) -> None:
    slurm.run("scancel", f"--user={slurm.user}")
    while slurm.run("squeue", "-h"):
        time.sleep(0.25)


def through_pilots(slurm) -> float:
    """From the submission, so it includes the pilots' own wait and start."""
    with serving() as cluster:
        start_agent(cluster, slurm.settings(type="slurm"))
        while not cluster.client.sites():
            time.sleep(0.05)
        taken = seconds(lambda: run_to_the_end(cluster, f"{TRUE} Parameters = {JOBS};"))
    empty(slurm)
    return taken


def run() -> None:
    os.environ["CPUS"] = "2"  # of the node that scripts/batch-system starts
    try:
        with real_system("slurm") as slurm:
            own, peer = JOBS / through_pilots(slurm), JOBS / seconds(lambda: array(slurm))
    except pytest.skip.Exception as reason:
        show("Slurm", str(reason))
        return
    show("sbatch --array", f"{peer:.1f} jobs/s")
    show(
        "dirac-wms pilots on the same Slurm", f"{own:.0f} jobs/s, {own / peer:.0f}x", "20x", own >= 20 * peer
    )
