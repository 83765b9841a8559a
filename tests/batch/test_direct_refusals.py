"""Direct mode end to end, on a stand-in for PBS that refuses some jobs."""

import pytest

from tests.batch.contract import start_agent
from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e


def test_jobs_that_are_always_refused_do_not_hold_up_later_ones(tmp_path):
    with Cluster(tmp_path / "cluster") as cluster, StandIn("pbs", tmp_path / "pbs") as pbs:
        refuse = 'if grep -q mem=90 batch.sh; then echo "qsub: Job violates limits" >&2; exit 188; fi'
        pbs.replace("qsub", refuse + "\n" + (pbs.folder / "bin/qsub").read_text())
        cluster.start_server()
        true = 'Executable = "/bin/true";'
        # At a second for each, the good job would be half an hour away.
        campaign = cluster.submit(f"{true} Memory = 900000; Parameters = 2000;")
        other, good = cluster.submit(f"{true} Memory = 900001;"), cluster.submit(true)
        ce = {"type": "pbs", "mode": "direct", "environment": pbs.environment, "poll_seconds": 0.5}
        # More memory than its nodes have, or the server would keep those jobs back by itself.
        start_agent(cluster, {**ce, "total_cpus": 100, "memory_mb": 1_000_000})
        cluster.await_state(good, "Outputready")
        until(lambda: "Job violates limits" in cluster.cli("history", other).stdout, "the refusal")
        until(
            lambda: "Job violates limits" in cluster.client.sites()[0]["CEs"][0]["Reason"], "the site's words"
        )
        assert "Failed" not in cluster.job(campaign)["Subjobs"]
