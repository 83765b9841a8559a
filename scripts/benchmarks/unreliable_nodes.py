"""A campaign against its ideal time, on nodes that are slow or die, and how soon a new file is taken."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from scripts.benchmarks.harness import TRUE, run_to_the_end, seconds, serving, show
from scripts.benchmarks.short_jobs import IN_ITS_OWN_NETWORK
from tests.support.cluster import Cluster

NODES, SLOTS, SLOWNESS = [f"node{number}" for number in range(8)], 8, 5
SUBJOBS, STEPS, STEP_SECONDS = 540, 4, 2
KILL_SECONDS = 10
SEED = int(os.environ.get("FAULT_SEED", 1))
# Whatever is killed is replaced at once, so all of this counts as alive.
CAPACITY = SLOTS * (len(NODES) - 1 + 1 / SLOWNESS)
IDEAL_SECONDS = SUBJOBS * STEPS * STEP_SECONDS / CAPACITY
TARGET, ARRIVAL_TARGET_SECONDS, ARRIVALS = 1.15, 2, 15
# With an argument, it stops after each step. It prints each step's number.
PAYLOAD = f"""#!/bin/sh
[ "${{DIRAC_WMS_SITE:?}}" = {NODES[0]} ] && seconds={STEP_SECONDS * SLOWNESS} || seconds={STEP_SECONDS}
step=0
[ ! -e state ] || read step <state
while [ $step -lt {STEPS} ]; do
  sleep $seconds
  echo $((step += 1))
  [ -z "$1" ] || [ $step = {STEPS} ] || {{ echo $step >state; exit 85; }}
done
"""
FEATURES = 'Arguments = "stop"; CheckpointFiles = "state"; CheckpointExitCode = 85; Speculate = true;'


@contextlib.contextmanager
def killing(kill: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile nodes are killed, the same ones at the same times in each run."""
    chance, is_over = random.Random(SEED), threading.Event()

    def strike() -> None:
        due = time.monotonic()
        while not is_over.wait((due := due + chance.expovariate(1 / KILL_SECONDS)) - time.monotonic()):
            kill(chance.choice(NODES))

    thread = threading.Thread(target=strike)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def kill_pilot(cluster: Cluster, node: str) -> None:
    for pid in cluster.pilots():
        with contextlib.suppress(OSError):
            if f"/agent-{node}/" in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGKILL)


def ours(attributes: str) -> tuple[float, float]:
    """The seconds, and the share of the slots' time that accounting shows as waste."""
    # The test cluster would otherwise retry with no pause.
    with serving(None, "retry_backoff_seconds=2") as cluster:
        for node in NODES:
            cluster.start_agent(site=node, slots=SLOTS)
            run_to_the_end(cluster, f'{TRUE} Site = "{node}";')
        cluster.write("work.sh", PAYLOAD)
        jdl, records = f'Executable = "work.sh"; Parameters = {SUBJOBS}; {attributes}', []
        with killing(lambda node: kill_pilot(cluster, node)):
            taken = seconds(lambda: records.append(run_to_the_end(cluster, jdl)))
        cluster.client.output(records[0]["JobID"], cluster.work / "out")
        printed = [path.read_text().split() for path in (cluster.work / "out").rglob("std.out")]
        if printed != [[str(step + 1) for step in range(STEPS)]] * SUBJOBS:
            raise SystemExit("a subjob didn't print each of its steps once")
        total = cluster.json("accounting")["Total"]
        return taken, total["WastedCoreSeconds"] / total["CoreSeconds"]


def hyperqueue() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*IN_ITS_OWN_NETWORK, sys.executable, "-m", "scripts.benchmarks.hyperqueue_nodes", folder]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"HyperQueue could not be run in a network namespace:\n{result.stderr[-2000:]}")
    return float(result.stdout.split()[-1])


def arrival_seconds() -> list[float]:
    """From the start of each upload until a payload that has the file says that it runs."""
    with serving() as cluster:
        cluster.start_agent()
        run_to_the_end(cluster, TRUE)
        attributes = 'InputData = "/raw/*"; OpenEnded = true; FilesPerJob = 1;'
        cluster.submit(cluster.script_job(f"date +%s.%N >{cluster.work}/$(cat *.dat)", attributes))
        chance, found = random.Random(SEED), []
        for number in range(ARRIVALS):
            # Out of step with any timer of the server's.
            time.sleep(chance.uniform(0.3, 1.3))
            began = time.time()
            cluster.put(f"/raw/{number}.dat", f"started{number}")
            found.append(float(cluster.await_file(f"started{number}")) - began)
        return found


def run() -> None:
    def ratio(taken: float) -> str:
        return f"{taken / IDEAL_SECONDS:.2f}x, {taken:.0f} s"

    show(f"{SUBJOBS} subjobs of {STEPS * STEP_SECONDS} s, ideally", f"{IDEAL_SECONDS:.0f} s")
    taken, waste = ours(FEATURES)
    is_met = taken <= TARGET * IDEAL_SECONDS
    show("with checkpoints and Speculate", f"{ratio(taken)}, {waste:.1%} wasted", f"{TARGET}x", is_met)
    taken, waste = ours("")
    show("without them", f"{ratio(taken)}, {waste:.1%} wasted")
    show("HyperQueue", ratio(hyperqueue()))
    found = arrival_seconds()
    figure, target = f"{median(found):.2f} s, at most {max(found):.2f} s", ARRIVAL_TARGET_SECONDS
    show("from an arriving file to its running subjob", figure, f"{target} s", max(found) < target)
