"""What a person at a terminal waits for, and what an idle pilot costs."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from scripts.benchmarks.harness import TRUE, databases, memory_mb, run_to_the_end, seconds, serving, show
from tests.support.cluster import Cluster

COMMAND = str(Path(sys.executable).with_name("dirac-wms"))


def time_to_start(cluster: Cluster) -> float:
    time.sleep(0.2)  # the pilot is idle again, and its call is held
    submitted = time.time()
    job = run_to_the_end(cluster, 'Executable = "/bin/date"; Arguments = "+%s.%N";')
    return float(cluster.client.log(job["JobID"])) - submitted


def command_seconds(cluster: Cluster, *words: str) -> float:
    return seconds(
        lambda: subprocess.run(words, env=cluster.env, cwd=cluster.work, capture_output=True, check=True)
    )


def run() -> None:
    for name, new_database in databases():
        with serving(new_database()) as cluster:
            cluster.start_agent()
            run_to_the_end(cluster, TRUE)
            start = median(time_to_start(cluster) for _ in range(40))
            show(
                f"submission to the payload's start, {name}", f"{start * 1000:.0f} ms", "50 ms", start < 0.05
            )
    with serving() as cluster:
        cluster.start_agent()
        job = str(run_to_the_end(cluster, TRUE)["JobID"])
        commands = ([COMMAND, "status", job], [sys.executable, "-c", "pass"])
        pairs = [[command_seconds(cluster, *words) for words in commands] for _ in range(30)]
        status, python = map(median, zip(*pairs, strict=True))
        figure = f"{status / python:.1f}x ({status * 1000:.0f} ms)"
        show("`status` against `python -c pass`", figure, "6x", status <= 6 * python)
        jdl = str(cluster.write("true.jdl", TRUE))
        whole = median(command_seconds(cluster, COMMAND, "run", jdl) for _ in range(5))
        show("`run` of one trivial job", f"{whole:.2f} s", "3 s", whole < 3)
        pilot = [pid for pid, words in cluster.processes().items() if any(w.endswith(".pyz") for w in words)]
        held = sum(map(memory_mb, pilot))
        show(
            f"an idle pilot's resident memory, over {len(pilot)} processes",
            f"{held:.0f} MB",
            "40 MB",
            0 < held < 40,
        )
