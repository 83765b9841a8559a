"""The report against what a real Slurm wrote down about the same work."""

from datetime import datetime
from pathlib import Path

import pytest

from tests.batch.contract import start_agent
from tests.support.batch import REAL, real_system
from tests.support.cluster import Cluster, until

pytestmark = [*REAL, pytest.mark.e2e]

SECONDS, IDLE_SECONDS = 4, 2


def completed(slurm):
    """By batch id, the CPUs and the seconds in Slurm's completion log, whose times are whole seconds."""
    found = {}
    for line in Path(slurm.environment["SLURM_JOBCOMP_LOG"]).read_text().splitlines():
        fields = dict(word.split("=", 1) for word in line.split() if "=" in word)
        if fields["JobState"] == "COMPLETED":
            start, end = (datetime.fromisoformat(fields[name]) for name in ("StartTime", "EndTime"))
            found[fields["JobId"]] = (int(fields["ProcCnt"]), (end - start).total_seconds())
    return found


def test_the_report_agrees_with_slurms_records(tmp_path):
    """Slurm also counts a pilot's start, which load can make long. So the payloads give the lower bounds."""
    with real_system("slurm") as slurm, Cluster(tmp_path) as cluster:
        cluster.start_server()
        common = {"type": "slurm", "poll_seconds": 0.3, "slots": 4}
        start_agent(
            cluster,
            slurm.settings(name="pilots", max_pilots=1, max_idle_seconds=IDLE_SECONDS, **common),
            {**common, "name": "direct", "mode": "direct", "spool": str(slurm.folder / "spool-accounting")}
            | {"environment": slurm.environment, "python": slurm.settings()["python"]},
        )
        until(lambda: any(len(site["CEs"]) == 2 for site in cluster.client.sites()), "the CEs")
        jdl = f'Executable = "/bin/sleep"; Arguments = "{SECONDS}"; NumberOfProcessors = 3;'
        jobs = {
            ce: cluster.submit(f'{jdl} CEName = "here/{ce}"; JobType = "{ce}";')
            for ce in ("direct", "pilots")
        }
        cluster.cli("wait", *jobs.values())
        ids = {
            ce: cluster.client.parameters(job)[0]["Parameters"]["LocalBatchId"] for ce, job in jobs.items()
        }
        records = until(
            lambda: (log := completed(slurm)).keys() >= set(ids.values()) and log, "Slurm's records"
        )
        cluster.cli("delete", *jobs.values())
        report = cluster.json("accounting", "--by", "type")
    used = {row["Type"]: row["CoreSeconds"] for row in report["Rows"]}
    held = used["pilots"] + report["Total"]["IdleCoreSeconds"]
    print(records, ids, used, held)
    assert [records[ids[ce]][0] for ce in jobs] == [3, 4]
    assert 3 * SECONDS <= used["direct"] <= 3 * (records[ids["direct"]][1] + 1)
    assert 4 * (SECONDS + IDLE_SECONDS / 2) <= held <= 4 * (records[ids["pilots"]][1] + 1)
    assert report["Total"]["Jobs"] == 2
