"""What passes through the spool besides a job's files, end to end on a stand-in for PBS."""

import os
import subprocess
import sys

import pytest

from tests.batch.contract import start_agent
from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stager")
    with Cluster(folder / "cluster") as cluster, StandIn("pbs", folder / "pbs") as pbs:
        cluster.start_server()
        ce = {"type": "pbs", "mode": "direct", "environment": pbs.environment, "poll_seconds": 0.5}
        start_agent(cluster, {**ce, "total_cpus": 100, "preempt": "ImageSize > 150000"})
        yield cluster


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(") ")[2][0] == "T"


def test_a_job_is_followed_and_suspended_and_tells_its_status(cluster):
    # Not a loop of sleeps: a shell whose child is stopped between vfork and exec never shows as stopped.
    os.mkfifo(gate := cluster.work / "gate")
    script = f"""
        echo early; dirac-wms-job status begun; echo $$ >{cluster.work}/pid
        read word <{gate}
        echo late; dirac-wms-job status over
    """
    job = cluster.submit(cluster.script_job(script))
    pid = int(cluster.await_file("pid"))
    until(lambda: cluster.job(job)["ApplicationStatus"] == "begun", "its status")
    cluster.await_state(job, "Running")
    (ce,) = cluster.client.sites()[0]["CEs"]
    assert (ce["Pilots"], ce["QueuedPilots"], ce["BusyCores"]) == (1, 0, 1)
    follower = cluster.spawn("logs", job, "--follow", stdout=subprocess.PIPE, text=True)
    with follower.stdout as lines, gate.open("r+b", buffering=0) as opener:
        assert lines.readline() == "early\n"
        cluster.cli("suspend", job)
        until(lambda: is_stopped(pid), "it to stop")
        opener.write(b"go\n")
        cluster.cli("resume", job)
        assert lines.read() == "late\n"
    assert cluster.await_state(job, "Outputready")["ApplicationStatus"] == "over"


def test_subjobs_get_their_owners_credential_and_meet(cluster):
    cluster.cli("delegate", "-", stdin="a-secret-token")
    script = "cat $BEARER_TOKEN_FILE; echo; dirac-wms-job meet all --message from-$DIRAC_WMS_INDEX"
    parent = cluster.submit(cluster.script_job(script, "Parameters = 2; DelegatedCredential = true;"))
    cluster.await_state(parent, "Outputready")
    for job in cluster.subjobs(parent):
        assert cluster.output(job["JobID"]).split() == ["a-secret-token", "0", "from-0", "1", "from-1"]
    assert "a-secret-token" not in cluster.logs()


def test_a_job_that_grows_is_preempted(cluster):
    grow = f"exec {sys.executable} -c 'import time; held = b\"x\" * 200_000_000; time.sleep(600)'"
    job = cluster.submit(cluster.script_job(grow))
    until(lambda: "PREEMPT" in cluster.cli("history", job).stdout, "its eviction")
    until(lambda: not list((cluster.folder / "agent").glob("direct/*/spool/*")), "its batch job to end")
    assert cluster.job(job)["Attempts"] == 1


def test_start_up_files_can_turn_a_job_away_and_wrap_it(cluster):
    mended = cluster.work / "mended"
    cluster.write("set/check.sh", f"[ -e {mended} ] || {{ echo no CVMFS; exit 1; }}")
    cluster.write("set/greet.wrapper.sh", "export GREETING=wrapped")
    cluster.cli("pilots", "publish", cluster.work / "set", "--site", "here")
    job = cluster.submit(cluster.script_job("echo $GREETING", "ShallowRetryCount = 0;"))
    until(lambda: "no CVMFS" in cluster.cli("history", job).stdout, "the fault")
    mended.touch()
    cluster.await_state(job, "Outputready")
    assert cluster.output(job) == "wrapped\n"
