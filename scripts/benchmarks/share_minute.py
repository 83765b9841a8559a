"""Whether fair share holds over one minute, with real pilots and by the payloads' own clocks.

CASES=lengths,three picks cases, and SLOTS=8 the sizes. The payloads sleep, so 64 slots need no 64 cores.
"""

import os
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from dirac_wms.client import Client
from scripts.benchmarks.harness import serving, show
from tests.support.cluster import Cluster, until

MINUTE, POINTS = 60, 5
# A job that would pass the end of the measurement stops there, so that it too gives its times.
PAYLOAD = """#!/bin/bash
start=$EPOCHREALTIME left=$(($2 - EPOCHSECONDS))
if ((left > ${1%.*})); then sleep "$1"; elif ((left > 0)); then sleep "$left"; else exec sleep 60; fi
echo "$start $EPOCHREALTIME"
"""


class Owner(NamedTuple):
    name: str
    seconds: float
    weight: float = 1
    cores: int = 1
    head_start: int = 0  # seconds for which it has had every slot


CASES = {
    "lengths": [Owner("ana", 0.2), Owner("bob", 2)],
    "brief": [Owner("ana", 0.02), Owner("bob", 5)],
    "long": [Owner("ana", 1), Owner("bob", 20)],
    "weights": [Owner("ana", 0.2), Owner("bob", 2, weight=3)],
    "three": [Owner("ana", 0.2), Owner("bob", 1), Owner("cy", 5)],
    "wide": [Owner("ana", 0.2), Owner("bob", 2, cores=2)],
    "newcomer": [Owner("ana", 2, head_start=30), Owner("bob", 0.2)],
}


def submit(cluster: Cluster, owner: Owner, slots: int, stop: int) -> int:
    cluster.cli("shares", "set", owner.weight, "--owner", owner.name)
    jobs = min(int(2 * MINUTE * slots / owner.seconds), 40_000)
    jdl = cluster.write(
        f"{owner.name}.jdl",
        f'Executable = "sleeper"; Arguments = "{owner.seconds:.3f} {stop}"; Parameters = {jobs};'
        f"NumberOfProcessors = {owner.cores};",
    )
    return cluster.submit(jdl, env={"DIRAC_WMS_TOKEN": cluster.client.create_token(owner.name)})


def unseen_seconds() -> float:
    """How long a payload takes to start and to exit, which its own clock misses. Measured in a plain run."""
    unseen = []
    for _ in range(51):
        began = time.time()
        times = subprocess.check_output(["bash", "-c", PAYLOAD, "sleeper", "0.020", str(int(began) + 9)])
        start, end = map(float, times.split())
        unseen.append(time.time() - began - (end - start))
    return median(unseen)


def runs(client: Client, parent: int, folder: Path, unseen: float) -> list[tuple[float, float]]:
    client.output(parent, folder, subjobs=True)
    lines = (path.read_text().split() for path in folder.glob(f"{parent}/*/std.out"))
    return [(float(words[0]) - unseen, float(words[1])) for words in lines if words]


def measure(owners: list[Owner], slots: int) -> list[float]:
    """Each owner's core-seconds in the minute from the last one's first job."""
    unseen = unseen_seconds()
    with serving() as cluster:
        cluster.write("sleeper", PAYLOAD)
        cluster.start_agent(slots=slots)
        until(cluster.client.sites, "the agent to register")
        stop = int(time.time()) + sum(owner.head_start + 5 for owner in owners) + MINUTE + 10
        parents = []
        for owner in owners:
            parents.append(submit(cluster, owner, slots, stop))
            time.sleep(owner.head_start)
        time.sleep(stop + 3 - time.time())
        cluster.client.kill(parents)
        cluster.client.wait(parents)
        times = [runs(cluster.client, parent, cluster.work, unseen) for parent in parents]
    begin = max(min(each)[0] for each in times)
    if begin + MINUTE > stop:
        raise SystemExit("the jobs began too late for a whole minute to be measured")
    return [
        owner.cores * sum(max(min(end, begin + MINUTE) - max(start, begin), 0) for start, end in each)
        for owner, each in zip(owners, times, strict=True)
    ]


def run() -> None:
    for case in os.environ.get("CASES", ",".join(CASES)).split(","):
        owners = CASES[case]
        for slots in map(int, os.environ.get("SLOTS", "2,8,64").split(",")):
            used = measure(owners, slots)
            had = [100 * each / sum(used) for each in used]
            due = [100 * owner.weight / sum(each.weight for each in owners) for owner in owners]
            off = max(abs(a - b) for a, b in zip(had, due, strict=True))
            lengths = " : ".join(f"{owner.seconds:g} s" for owner in owners)
            show(
                f"{case}, {lengths}, {slots} slots, {sum(used) / slots / MINUTE:.0%} busy",
                f"{' : '.join(f'{each:.1f}' for each in had)} %",
                f"{POINTS} points of {' : '.join(f'{each:.0f}' for each in due)}",
                off <= POINTS,
            )
