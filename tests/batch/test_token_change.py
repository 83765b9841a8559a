"""An agent gets a wholly new token, in front of a real Slurm."""

import json

import pytest

from tests.batch.direct_trial import offline_ce
from tests.support.batch import REAL
from tests.support.cluster import until

pytestmark = [*REAL, pytest.mark.e2e]


def test_a_restart_with_a_new_token_keeps_queued_pilots_and_the_jobs_of_direct_mode(slurm, cluster):
    folders = {"spool": str(slurm.folder / "spool"), "scratch": str(slurm.folder / "scratch")}
    (slurm.folder / "scratch").mkdir()
    ces = [
        offline_ce(slurm, name="direct", type="slurm", slots=2, **folders),
        slurm.settings(name="queued", type="slurm", queue="closed", slots=1, poll_seconds=0.3),
    ]
    config = cluster.write("agent.yaml", json.dumps({"site": "here", "ces": ces}))

    def start():
        env = {"DIRAC_WMS_TOKEN": cluster.client.create_token("north", role="agent", sites=["here"])}
        return cluster.spawn(
            "agent", "--config", config, "--state", cluster.folder / "a", "--trust", "*", env=env
        )

    def pilots():
        return [token["Pilots"] for token in cluster.client.tokens()[1:]]

    agent, wait = start(), f"until [ -e {cluster.work}/go ]; do sleep 0.05; done"
    running = cluster.submit(cluster.script_job(wait, 'CEName = "here/direct";'))
    cluster.submit('Executable = "/bin/true"; CEName = "here/queued";')
    cluster.await_state(running, "Running")
    until(lambda: any(pilot["BatchID"] for pilot in cluster.client.pilots()), "a queued pilot")
    agent.terminate()
    agent.wait()
    start()
    until(lambda: pilots() == [0, 2], "both pilots to change hands")
    cluster.client.revoke_token(2)
    cluster.write("go", "")
    assert cluster.await_state(running, "Outputready")["Attempts"] == 1
    assert (pilots(), len(cluster.client.pilots())) == ([0, 2], 2)
