import signal

import pytest

from tests.support.cluster import file_sizes, until

pytestmark = pytest.mark.e2e


def test_an_archived_job_is_still_there_for_its_user(cluster):
    cluster.start_server("sandbox_quota_mb=5", "poll_seconds=0.1")
    cluster.start_agent()
    job = cluster.submit(cluster.script_job("seq 20000; exit 3", "Lifetime = 0;"))
    until(lambda: cluster.job(job).get("Archived"), "the job to be archived")
    cluster.stop_server(signal.SIGKILL)
    cluster.start_server()
    until(lambda: not cluster.client.jobs(), "the job to leave the list")
    assert cluster.json("wait", job, code=1)[0]["ExitCode"] == 3
    assert "fetched" not in cluster.cli("status", job).stdout
    assert cluster.output(job).split()[-1] == "20000"
    assert "Its output has been fetched, and is kept until 20" in cluster.cli("status", job).stdout
    assert [held["JobID"] for held in cluster.json("quota", "--jobs")] == [job]
    assert cluster.json("quota")[0]["Files"] == 2
    assert f"JobID = {job + 1} (a copy of the archived job {job})" in cluster.cli("reschedule", job).stdout
    assert cluster.client.wait(job + 1)[0]["ExitCode"] == 3
    assert cluster.cli("delete", "--sandboxes", job, job + 1).stdout == "Deleted 2 jobs\n"
    until(lambda: not file_sizes(cluster.state / "sandboxes"), "the sandboxes to be collected")
    assert cluster.cli("quota").stdout.split()[-5:] == ["0", "0.0", "MB", "5.0", "MB"]
    assert "no longer kept" in cluster.cli("logs", job, code=2).stderr
