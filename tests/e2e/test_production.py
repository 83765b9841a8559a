"""A whole production on a real server and agent, against a local run of the same work."""

import random
import signal

import pytest

from tests.support.cluster import until

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

RUNS, FILES_A_RUN, EVENTS_A_FILE = 10, 100, 3
PEDESTAL, CUT = 7, 300
STAGES = {
    "reco": 'InputData = "/d/raw/**"; InputDataQuery = Quality == "OK"; FilesPerJob = 30;',
    "select": 'InputData = "/d/reco/**/reco.txt"; FilesPerJob = 4;',
    "count": 'InputData = "/d/select/**/select.txt"; FilesPerJob = 2;'
    'MergeExecutable = "total.sh"; MergeOutputData = "total.txt";',
}
INPUT = 'xargs cat < "$DIRAC_WMS_INPUT_LIST"'


def write_stage(cluster, name, program):
    cluster.write(f"{name}.sh", f"#!/bin/sh\n{INPUT} | awk '{program}' > {name}.txt\n")
    output = f'OutputData = "{name}.txt"; OutputPath = "/d/{name}";'
    text = f'Executable = "{name}.sh"; OpenEnded = true; JobGroup = "all"; {STAGES[name]} {output}'
    return cluster.write(f"{name}.jdl", text)


def take_data():
    """By run and file, each event's counts. The last event of a file passes the cut, so no loss can hide."""
    chance = random.Random(1)
    return [
        {
            f"r{run}f{file:02}": [*(chance.randrange(600) for _ in range(EVENTS_A_FILE - 1)), 600 + file]
            for file in range(FILES_A_RUN)
        }
        for run in range(RUNS)
    ]


def local_run(runs):
    lines = []
    for name, counts in (pair for files in runs for pair in files.items()):
        energies = [count - PEDESTAL for count in counts if count - PEDESTAL > CUT]
        lines.append(f"{name} {len(energies)} {sum(energies)}")
    return lines


def upload(cluster, files, quality):
    paths = [
        cluster.write(f"raw/{name}", "".join(f"{name} {count}\n" for count in counts))
        for name, counts in files.items()
    ]
    cluster.client.put_data(paths, "/d/raw/", metadata={"Quality": quality})


def crash(cluster):
    cluster.stop_server(signal.SIGKILL)
    cluster.start_server()


def test_a_production_that_is_killed_and_mended_half_way_equals_a_local_run(cluster):
    runs = take_data()
    expected = local_run(runs)
    cluster.start_server()
    cluster.start_agent(slots=2)
    cluster.write("total.sh", f"#!/bin/sh\n{INPUT} | LC_ALL=C sort > total.txt\n")
    programs = {
        "reco": f"{{print $1, $2 + {PEDESTAL}}}",  # the bug
        "select": f"$2 > {CUT}",
        "count": "{n[$1]++; sum[$1] += $2} END {for (name in n) print name, n[name], sum[name]}",
    }
    reco, select, count = (cluster.submit(write_stage(cluster, *pair)) for pair in programs.items())

    for files in runs[:4]:
        upload(cluster, files, "OK")
    upload(cluster, {f"bad{number}": [999] for number in range(5)}, "BAD")
    until(lambda: cluster.job(count)["Files"]["Done"], "the bug to reach the last stage")
    upload(cluster, runs[4], "OK")
    crash(cluster)
    upload(cluster, runs[5], "OK")
    cluster.cli("mend", reco, write_stage(cluster, "reco", f"{{print $1, $2 - {PEDESTAL}}}"), "--all")
    for files in runs[6:]:
        upload(cluster, files, "OK")
    cluster.cli("close", "-g", "all")
    assert [job["Status"] for job in cluster.client.wait([reco, select, count])] == ["Outputready"] * 3

    assert cluster.client.read_data("/d/count/total.txt").decode().splitlines() == expected
    assert cluster.job(reco)["Files"] == {"Waiting": 0, "Processing": 0, "Done": 1000, "Failed": 0}
