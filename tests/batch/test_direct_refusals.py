"""Direct mode end to end, on a stand-in for PBS that refuses one job."""

import json

import pytest

from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e


def test_a_job_that_is_always_refused_does_not_block_later_ones(tmp_path):
    with StandIn("pbs", tmp_path / "pbs") as pbs, Cluster(tmp_path / "cluster") as cluster:
        refuse = 'if grep -q mem=900000mb batch.sh; then echo "qsub: Job violates limits" >&2; exit 188; fi'
        pbs.replace("qsub", refuse + "\n" + (pbs.folder / "bin/qsub").read_text())
        cluster.start_server()
        refused = cluster.submit('Executable = "/bin/true"; Memory = 900000;')
        ce = {"type": "pbs", "mode": "direct", "environment": pbs.environment, "poll_seconds": 0.5}
        config = cluster.write("agent.yaml", json.dumps({"site": "here", "ces": [{**ce, "total_cpus": 100}]}))
        cluster.spawn("agent", "--config", config, "--state", cluster.folder / "agent")
        until(lambda: "Job violates limits" in cluster.cli("history", refused).stdout, "the refusal")
        cluster.await_state(cluster.submit('Executable = "/bin/true";'), "Outputready")
        assert cluster.job(refused)["Status"] != "Failed"
