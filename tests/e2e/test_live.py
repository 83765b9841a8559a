"""The live view, through real commands, a real server and real pilots."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dirac_wms.client import live
from tests.support.cluster import Cluster, until
from tests.support.credentials import proxy

pytestmark = pytest.mark.e2e


def gate(cluster, name):
    """A shell command that waits until the test makes this file."""
    return f"until [ -e {cluster.work}/{name} ]; do sleep 0.05; done"


def follow(cluster, job, *options):
    return cluster.spawn("logs", job, "--follow", *options, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def test_follow_waits_for_the_start_and_outlasts_a_restart_and_a_retry(cluster):
    cluster.start_server()
    script = f"""
    [ $DIRAC_WMS_ATTEMPT = 1 ] || exec echo again
    echo one; {gate(cluster, "a")}; echo two; seq 200000; {gate(cluster, "b")}; echo three; exit 1"""
    job = cluster.submit(cluster.script_job(script, "RetryCount = 1;"))
    with follow(cluster, job) as follower:
        assert b"waiting for it to start" in follower.stderr.readline()
        cluster.start_agent()
        assert follower.stdout.readline() == b"one\n"
        cluster.stop_server(signal.SIGKILL)
        cluster.write("a", "")
        cluster.start_server()
        expected = b"two\n" + b"".join(b"%d\n" % n for n in range(1, 200001))
        assert follower.stdout.read(len(expected)) == expected
        cluster.write("b", "")
        assert follower.stdout.read() == b"three\nagain\n"
        assert f"Attempt 2 of job {job} begins".encode() in follower.stderr.read()
    assert follower.returncode == 0


def test_following_standard_error_ends_with_a_killed_jobs_last_words(site):
    # The shell's own remark on its killed child is dropped.
    script = f"exec 3>&2 2>&-; trap 'echo bye >&3; exit' TERM; echo out; echo é >&3; {gate(site, 'never')}"
    job = site.submit(site.script_job(script))
    with follow(site, job, "--stderr", "--json") as follower:
        assert json.loads(follower.stdout.readline()) == {"JobID": job, "Attempt": 1, "Text": "é\n"}
        site.client.kill(job)
        assert "".join(json.loads(line)["Text"] for line in follower.stdout) == "bye\n"
        assert f"Job {job} is Killed".encode() in follower.stderr.read()


def test_a_job_that_has_ended_is_followed_whole_from_the_archive_too(site):
    job = site.submit(site.script_job("seq 900000"))
    site.client.wait(job)
    expected = "".join(f"{n}\n" for n in range(1, 900001))
    assert site.cli("logs", job, "-f").stdout == expected
    site.cli("delete", job)
    assert site.cli("logs", job, "-f").stdout == expected


def test_suspend_stops_every_process_until_resume_or_kill(site):
    job = site.submit(site.script_job(f"sleep 600 & echo $$ $! > {site.work}/pids; wait"))
    pids = site.await_file("pids").split()
    site.await_state(job, "Running")
    for command, state, letter in (("suspend", "Suspended", "T"), ("resume", "Running", "S")):
        assert site.json(command, job) == {"changed": 1, "refused": []}
        assert site.job(job)["Status"] == state
        until(lambda: {process_state(pid) for pid in pids} == {letter}, command)  # noqa: B023
    live.suspend(site.client, job)
    until(lambda: process_state(pids[0]) == "T", "the second suspension")
    site.client.kill(job)
    until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the kill")
    assert "it is Killed, so it can't be suspended" in site.cli("suspend", job, code=2).stderr


def test_a_payload_sets_its_status_and_parameters_up_to_its_last_moment(site):
    script = f"""dirac-wms-job status 'half; $way'; {gate(site, "go")}
    dirac-wms-job set Events=12 'Note=a=b c' WorkerNode=forged; exec dirac-wms-job status done"""
    job = site.submit(site.script_job(script))
    until(lambda: site.job(job)["ApplicationStatus"] == "half; $way", "the status")
    site.write("go", "")
    assert site.client.wait(job)[0]["ApplicationStatus"] == "done"
    parameters = site.client.parameters(job)[0]["Parameters"]
    assert parameters.items() >= {"Events": "12", "Note": "a=b c"}.items()
    assert parameters["WorkerNode"] != "forged"


def test_subjobs_meet_through_the_server(site):
    script = 'for round in a b; do dirac-wms-job meet $round --message "$round of $DIRAC_WMS_INDEX"; done'
    parent = site.submit(site.script_job(script, "Parameters = 2;"))
    site.client.wait(parent)
    logs = [site.client.log(job["JobID"]) for job in site.subjobs(parent)]
    assert logs == [b"0\ta of 0\n1\ta of 1\n0\tb of 0\n1\tb of 1\n"] * 2
    alone = site.submit(site.script_job("dirac-wms-job meet a"))
    assert site.client.wait(alone)[0]["ExitCode"] == 2
    assert b"no sibling subjobs" in site.client.log(alone, "stderr")


@pytest.fixture
def own_site(tmp_path):
    """Its agent trusts only the operator, whose credential no other owner's job can then read."""
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        cluster.start_agent(trust=None)
        yield cluster


def test_a_credential_reaches_a_job_that_asks_and_is_renewed_there(own_site):
    site = own_site
    asks = "DelegatedCredential = true;"
    record = site.client.wait(site.submit(site.script_job("true", asks)))[0]
    assert record["Status"] == "Failed"
    assert "has delegated no credential: run `dirac-wms delegate`" in record["MinorStatus"]
    pem = proxy(time.time() + 3600)
    assert "Delegated a proxy" in site.cli("delegate", env={"X509_USER_PROXY": site.write("p", pem)}).stdout
    site.cli("delegate", "-", stdin="first-secret\n")
    assert [each["Kind"] for each in site.json("delegate", "--list")] == ["proxy", "token"]
    script = f'echo "$BEARER_TOKEN_FILE" "$X509_USER_PROXY" > {site.work}/%s; {gate(site, "go")}'
    jobs = [site.submit(site.script_job(script % n, more)) for n, more in (("with", asks), ("without", ""))]
    assert site.await_file("without").split() == []
    token_file, proxy_file = map(Path, site.await_file("with").split())
    assert (token_file.read_text(), proxy_file.read_text()) == ("first-secret", pem)
    site.cli("delegate", "-", stdin="second-secret")
    until(lambda: token_file.read_text() == "second-secret", "the renewal")
    assert token_file.stat().st_mode & 0o777 == proxy_file.stat().st_mode & 0o777 == 0o600
    assert site.json("delegate", "--revoke", "proxy") == {"revoked": 1}
    until(lambda: not proxy_file.read_text(), "the revocation")
    site.write("go", "")
    assert {job["Status"] for job in site.client.wait(jobs)} == {"Outputready"}
    until(lambda: not token_file.exists(), "the file to go")
    kept = [*site.state.glob("*.db*"), *site.folder.glob("*.log")]
    assert [path for path in kept if b"-secret" in path.read_bytes()] == []
