"""How fast jobs that do nothing go through, with their output captured and every commit synchronous."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from scripts.benchmarks.harness import TRUE, databases, run_to_the_end, seconds, serving, show

JOBS, SLOTS, ROUNDS = 5000, 2, 3


def xargs() -> float:
    command = ["xargs", f"-P{SLOTS}", "-n1", "/bin/true"]
    return seconds(lambda: subprocess.run(command, input=b"x\n" * JOBS, capture_output=True, check=True))


def hyperqueue() -> float:
    # It listens on every address, so it gets a network of its own, where it finds itself as localhost.
    alone = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"]
    alone += ['ip link set lo up; hostname localhost; exec "$@"', "sh"]
    script = Path(__file__).with_name("hyperqueue_jobs.py")
    with tempfile.TemporaryDirectory() as folder:
        command = [*alone, sys.executable, str(script), str(JOBS), str(SLOTS)]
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


def run() -> None:
    limit, peer = rate(xargs), rate(hyperqueue)
    show(f"xargs -P{SLOTS}", f"{limit:.0f} jobs/s")
    show("HyperQueue", f"{peer:.0f} jobs/s")
    for name, new_database in databases():
        own = rate(partial(ours, new_database))
        show(f"dirac-wms on {name}", f"{own:.0f} jobs/s")
        show(
            "  against HyperQueue, and xargs",
            f"{own / peer:.2f}x, {own / limit:.2f}x",
            "1x HyperQueue",
            own >= peer,
        )
