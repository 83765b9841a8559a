"""Estimates pi from eight seeds on this machine, and refines the figure as each job ends: `python scan.py`.

With `wms.Client()` in place of `wms.local_server()` the same jobs run on your clusters.
"""

import statistics

import dirac_wms as wms

THROW_DARTS = """
import random, sys
random.seed(int(sys.argv[1]))
print(4 * sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range(100_000)) / 100_000)
"""

darts = wms.Job(
    executable="python3",
    arguments=["-c", THROW_DARTS, wms.placeholder("seed")],
    parameters={"seed": range(8)},
    wall_time="5 min",
)

with wms.local_server() as client:
    estimates: list[float] = []
    for subjob in client.submit(darts).as_completed():
        if not subjob.succeeded:
            print(f"seed {subjob.index} failed: {subjob.stderr()}")
            continue
        estimates.append(float(subjob.stdout()))
        print(f"pi = {statistics.mean(estimates):.4f}, from {len(estimates)} of {darts.count} seeds")
