"""How much of their rate short jobs lose by being confined, through a real server, agent and pilot."""

import contextlib
import os
from functools import partial
from statistics import median

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from dirac_wms.pilot.isolation.methods import choose
from scripts.benchmarks.harness import TRUE, run_to_the_end, seconds, serving, show
from tests.support.cluster import Cluster

JOBS = int(os.environ.get("CONFINEMENT_JOBS", 3000))
SLOTS, ROUNDS = 2, 5
MOST_LOST = 0.15


def start(stack: contextlib.ExitStack, method: str) -> Cluster:
    cluster = stack.enter_context(serving())
    if method == "trusted":
        cluster.start_agent(slots=SLOTS)
    else:
        isolation = f"ces.0.isolation={{method: {method}, required: true}}"
        cluster.start_agent("--set", isolation, slots=SLOTS, trust=None)
    run_to_the_end(cluster, TRUE)
    return cluster


def run() -> None:
    faults = {method: choose(method)[1] for method in SANDBOX_METHODS}
    for method, fault in faults.items():
        if fault:
            show(method, fault)
    with contextlib.ExitStack() as stack:
        names = ["trusted", *(method for method, fault in faults.items() if not fault)]
        clusters = {name: start(stack, name) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        # In turn, so that a slow spell of the machine's falls on all alike.
        for _ in range(ROUNDS):
            for name, cluster in clusters.items():
                times[name].append(seconds(partial(run_to_the_end, cluster, f"{TRUE} Parameters = {JOBS};")))
    trusted = JOBS / median(times.pop("trusted"))
    show(f"Trusted: {JOBS} jobs of /bin/true on {SLOTS} slots", f"{trusted:.0f} jobs/s")
    for method, taken in times.items():
        ratio = JOBS / median(taken) / trusted
        show(f"Confined by {method}", f"{ratio:.2f}x", f"{1 - MOST_LOST:.2f}x", ratio > 1 - MOST_LOST)
