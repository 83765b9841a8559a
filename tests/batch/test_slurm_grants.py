"""What pilots on a real Slurm offer, and the faults of its site, in both modes."""

import json

import pytest

from tests.batch.contract import start_agent
from tests.batch.direct_trial import offline_ce
from tests.support.batch import REAL
from tests.support.cluster import until

pytestmark = [*REAL, pytest.mark.e2e]

NO_RETRY = 'Executable = "/bin/true"; RetryCount = 0; ShallowRetryCount = 0;'


def reason(cluster):
    return "".join(ce["Reason"] for site in cluster.client.sites() for ce in site["CEs"])


def test_a_pilot_offers_what_slurm_granted_and_not_what_it_was_told(slurm, cluster):
    less = ["--cpus-per-task=1", "--mem=700M"]
    ce = slurm.settings(type="slurm", poll_seconds=0.3, slots=2, memory_mb=3000, directives=less)
    config = cluster.write("doctor.yaml", json.dumps({"site": "north", "ces": [ce]}))
    found = cluster.json("doctor", "--config", config, code=1)[-1]
    assert "only 1 of the 2 cores and 700 of the 3000 MB of memory" in found["Message"]
    start_agent(cluster, ce)
    job = cluster.submit(NO_RETRY)
    cluster.await_state(job, "Outputready")
    assert {pilot["Cores"] for pilot in cluster.client.pilots(site="here") if pilot["Started"]} == {1}


def test_in_direct_mode_a_bad_scratch_folder_spends_no_retry(slurm, cluster):
    (closed := slurm.folder / "closed").touch()
    start_agent(cluster, offline_ce(slurm, type="slurm", spool=f"{slurm.folder}/direct", scratch=str(closed)))
    job = cluster.submit(NO_RETRY)
    until(lambda: "Not a directory" in reason(cluster), "the site to say so")
    closed.unlink()
    closed.mkdir(exist_ok=True)  # an attempt may just have made it
    assert cluster.await_state(job, "Outputready")["Attempts"] > 1
    assert "scratch" in cluster.cli("history", job).stdout
