"""One campaign on real Slurm, HTCondor and Grid Engine at once."""

import hashlib
import json

import pytest

from dirac_wms.services.scheduling.run_times import SHORT_SECONDS
from tests.support.batch import REAL, real_system
from tests.support.cluster import Cluster, until

pytestmark = [*REAL, pytest.mark.e2e]

EVENTS, EVENTS_PER_JOB = 1003, 100
# Each site has one slot, so no subjob gets past the wait until all three sites are running one.
# A pilot would take very short jobs ahead, and each that it handed back would count as an attempt.
SIMULATE = """\
sleep {short}
touch {meeting}/$1
until [ $(ls {meeting} | wc -l) -ge 3 ]; do sleep 0.1; done
for event in $(seq $1 $(($1 + $2 - 1))); do printf %s $event | sha1sum; done >hits.txt
"""


def test_a_campaign_runs_on_three_systems_at_once_and_merges(tmp_path):
    with (
        real_system("gridengine") as sge,
        real_system("htcondor") as htcondor,
        real_system("slurm") as slurm,
        Cluster(tmp_path) as cluster,
    ):
        meeting = slurm.work / "meeting"
        meeting.mkdir()
        meeting.chmod(0o777)
        cluster.start_server()
        jdl = cluster.script_job(
            SIMULATE.format(meeting=meeting, short=SHORT_SECONDS),
            f"Splittable = true; NbEvents = {EVENTS}; EventsPerJob = {EVENTS_PER_JOB};"
            'Arguments = "%(FirstEvent)s %(NbEvents)s"; OutputSandbox = "hits.txt";',
        )
        campaign = cluster.submit(jdl)
        sites = {"sge": sge, "htcondor": htcondor, "slurm": slurm}
        for site, system in sites.items():
            ce = system.settings(type=site, slots=1, max_pilots=1, max_idle_seconds=2, poll_seconds=0.5)
            config = cluster.write(f"{site}.yaml", json.dumps({"site": site, "ces": [ce]}))
            cluster.spawn("agent", "--config", config, "--state", cluster.folder / site)

        cluster.await_state(campaign, "Outputready")

        expected = "".join(f"{hashlib.sha1(b'%d' % event).hexdigest()}  -\n" for event in range(EVENTS))
        assert cluster.output(campaign, "hits.txt") == expected
        subjobs = [job for job in cluster.client.jobs(parent=campaign) if not job.get("IsMerge")]
        assert [job["Attempts"] for job in subjobs] == [1] * 11
        assert {job["Site"] for job in subjobs} == {f"{site}/{site}" for site in sites}
        until(
            lambda: {pilot["State"] for pilot in cluster.client.pilots()} == {"ended"}, "the pilots to leave"
        )
