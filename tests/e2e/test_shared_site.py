"""Fair share, the archive and accounting together, with real pilots."""

import csv
import sys

import pytest

from tests.support.cluster import until

pytestmark = pytest.mark.e2e

# It burns some CPU, holds some memory, and says what it has used.
MEASURED = f"""#!{sys.executable} -S
import os, resource, sys, time
began, held = time.monotonic(), b"x" * 30_000_000
while time.process_time() < 0.06:
    pass
time.sleep(0.3)
with open(sys.argv[1], "a") as log:
    log.write(f"{{sys.argv[2]}} {{time.process_time()}} {{time.monotonic() - began}}\\n")
os._exit(0)
"""


def test_two_groups_share_a_site_are_archived_and_the_report_equals_what_ran(cluster):
    cluster.start_server("archive_after_seconds=0", "poll_seconds=0.1")
    sizes, parents, log = {"atlas": 42, "cms": 24}, {}, cluster.work / "ran"
    cluster.write("measured", MEASURED)
    cluster.cli("shares", "set", "--group", "atlas", "3")
    for group, size in sizes.items():
        token = cluster.cli("token", "create", f"{group}-user", "--group", group).stdout.strip()
        jdl = f'Executable = "measured"; Arguments = "{log} {group}"; Parameters = {size};'
        parents[group] = cluster.submit(jdl, env={"DIRAC_WMS_TOKEN": token})
        until(lambda: cluster.job(parents[group])["Subjobs"] == {"Waiting": size}, "the subjobs")  # noqa: B023
    cluster.start_agent(slots=4)
    cluster.cli("wait", *parents.values())
    until(lambda: all(cluster.job(job).get("Archived") for job in parents.values()), "the archiver")

    # While both had work.
    history = cluster.json("history", parents["atlas"])
    last_match = max(entry["Time"] for entry in history if entry["Status"] == "Queued")
    atlas, cms = cluster.json("accounting", "--by", "group", "--until", last_match)["Rows"]
    assert 2.2 < atlas["CoreSeconds"] / cms["CoreSeconds"] < 4

    ran = [line.split() for line in log.read_text().splitlines()]
    rows = list(
        csv.DictReader(cluster.cli("accounting", "--by", "group,parent", "--csv").stdout.splitlines())
    )
    assert {row["Group"]: int(row["Parent"]) for row in rows} == parents
    for row in rows:
        cpu, wall = zip(
            *((float(cpu), float(wall)) for group, cpu, wall in ran if group == row["Group"]), strict=True
        )
        assert int(row["Jobs"]) == len(cpu) == sizes[row["Group"]]
        assert float(row["CPUSeconds"]) == pytest.approx(sum(cpu), rel=0.2)
        assert float(row["CoreSeconds"]) > sum(wall) and float(row["PeakMemoryMB"]) > 28
        jobs = [job["Parameters"] for job in cluster.client.parameters(int(row["Parent"]))]
        for field, parameter in (("CPUSeconds", "CPUConsumed"), ("CoreSeconds", "ExecutionTime")):
            assert float(row[field]) == pytest.approx(
                sum(float(job.get(parameter, 0)) for job in jobs), rel=0.01
            )
    shown = cluster.cli("accounting", "--by", "hour", "--plot", "use.png").stdout.splitlines()
    assert shown[-1].split("\t")[:2] == ["Total", "66"]
    assert (cluster.work / "use.png").read_bytes().startswith(b"\x89PNG")
    assert "'2026-02-30' is not a date" in cluster.cli("accounting", "--since", "2026-02-30", code=2).stderr
