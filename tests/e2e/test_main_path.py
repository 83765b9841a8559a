"""From a JDL file to its output, through separate processes, on each database."""

import re
import signal

import pytest

from tests.e2e.relay import Relay
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e

RECORD_FIELDS = {
    *("JobID", "Owner", "Site", "Type", "JobName", "SubmissionDate", "SubmissionTime"),
    *("Status", "MinorStatus", "ApplicationStatus", "ExitCode", "Attempts"),
}


@pytest.fixture
def cluster(tmp_path, database_url):
    with Cluster(tmp_path, database_url) as cluster:
        cluster.start_server()
        yield cluster


def test_a_users_jobs_run_on_an_agent_with_its_own_token(cluster):
    assert (cluster.state / "operator.token").stat().st_mode & 0o777 == 0o600
    ana = {"DIRAC_WMS_TOKEN": cluster.cli("token", "create", "ana").stdout.strip()}
    token = cluster.cli("token", "create", "gate", "--role", "agent", "--site", "north").stdout.strip()
    agent = cluster.start_agent(site="north", env={"DIRAC_WMS_TOKEN": token}, trust=None)
    cluster.write("numbers.txt", "3\n1\n2\n")
    plain = cluster.script_job(
        'sort numbers.txt > sorted.txt; echo "$DIRAC_WMS_JOB_ID at $DIRAC_WMS_SITE"; echo careful >&2',
        'JobName = "tri é"; JobType = "Test"; InputSandbox = "numbers.txt"; OutputSandbox = "sorted.txt";',
    )
    scan = cluster.write("scan.jdl", 'Executable = "/bin/echo"; Arguments = "%s"; Parameters = {"a", "b"};')

    printed = cluster.cli("submit", plain, scan, "-f", "ids", env=ana).stdout
    job, parent = map(int, (cluster.work / "ids").read_text().splitlines())
    assert printed == f"JobID = {job}\nJobID = {parent}\n"

    first, second = cluster.json("wait", "-f", "ids", env=ana)
    assert first.keys() >= RECORD_FIELDS and "Subjobs" not in first
    expected = {"Owner": "ana", "Type": "Test", "JobName": "tri é", "ExitCode": 0, "Attempts": 1}
    assert first.items() >= expected.items()
    assert second["Subjobs"] == {"Outputready": 2}
    lines = cluster.cli("status", f"{job},{parent}", env=ana).stdout.splitlines()
    assert re.fullmatch(rf"JobID={job} Status=Outputready; MinorStatus=[^;]+; Site=north[^;]*;", lines[0])
    assert lines[1].endswith("; 100% Outputready")

    cluster.cli("output", "-f", "ids", "-D", "out", env=ana)
    out = cluster.work / "out"
    assert {path.name: path.read_text() for path in (out / str(job)).iterdir()} == {
        "sorted.txt": "1\n2\n3\n",
        "std.out": f"{job} at north\n",
        "std.err": "careful\n",
    }
    assert [path.read_text() for path in sorted(out.glob(f"{parent}/*/std.out"))] == ["a\n", "b\n"]
    states = [change["Status"] for change in cluster.json("history", job, env=ana)]
    assert list(dict.fromkeys(states)) == ["Ready", "Waiting", "Queued", "Running", "Done", "Outputready"]

    agent.terminate()
    assert agent.wait() == 0
    assert cluster.stop_server() == 0
    until(lambda: not cluster.processes(), "the pilot to leave")


@pytest.fixture
def relay(cluster):
    with Relay(cluster) as relay:
        yield relay


def test_a_server_that_is_killed_costs_no_running_job(cluster, relay):
    work = cluster.work
    cluster.start_agent(slots=2)
    script = (
        f"echo $1 >> {work}/starts; until [ -e {work}/go ]; do sleep 0.05; done; "
        f"echo result $1; echo > {work}/ended-$1"
    )
    parent = cluster.submit(cluster.script_job(script, 'Arguments = "%s"; Parameters = {"a", "b", "c"};'))
    until(lambda: cluster.job(parent)["Subjobs"].get("Running") == 2, "two subjobs to run")
    waiter = cluster.spawn("wait", parent, env={"DIRAC_WMS_URL": relay.url})
    until(lambda: len(relay.requests) > 1, "`wait` to have had an answer")

    cluster.stop_server(signal.SIGKILL)
    (work / "go").touch()
    until(lambda: len(list(work.glob("ended-*"))) >= 2, "the payloads to end")
    cluster.start_server()

    assert waiter.wait() == 0
    assert sorted((work / "starts").read_text().split()) == ["a", "b", "c"]
    assert [job["Attempts"] for job in cluster.json("jobs", "--parent", parent)] == [1, 1, 1]
    cluster.cli("output", parent)
    results = [path.read_text() for path in sorted(work.glob(f"{parent}/*/std.out"))]
    assert results == ["result a\n", "result b\n", "result c\n"]
