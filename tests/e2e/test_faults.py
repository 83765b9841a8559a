"""Lost pilots, lost replies and payloads that resist: each job still ends, and counts once."""

import os
import signal

import pytest

from tests.e2e.relay import Relay
from tests.support.cluster import is_alive, until

pytestmark = pytest.mark.e2e


def first_attempt_hangs(cluster, attributes=""):
    """Attempt 1 leaves its process id and folder in `first`, and ends only when `go` exists."""
    script = f"""
        echo $DIRAC_WMS_ATTEMPT > result
        if [ $DIRAC_WMS_ATTEMPT = 1 ]; then
            echo $$ $PWD > {cluster.work}/first
            until [ -e {cluster.work}/go ]; do sleep 0.05; done
        fi"""
    job = cluster.submit(cluster.script_job(script, f'OutputSandbox = "result"; {attributes}'))
    pid, folder = cluster.await_file("first").split()
    cluster.await_state(job, "Running")
    return job, int(pid), folder


def states(cluster, job):
    return [(row["Attempt"], row["Status"]) for row in cluster.json("history", job)]


@pytest.mark.parametrize("ends_meanwhile", [False, True], ids=["still running", "ended while frozen"])
def test_a_pilot_that_thaws_after_its_lease_changes_nothing(cluster, ends_meanwhile):
    cluster.start_server("lease_seconds=3")
    cluster.start_agent(site="first", slots=1)
    job, payload, folder = first_attempt_hangs(cluster)
    (pilot,) = cluster.pilots()
    os.kill(pilot, signal.SIGSTOP)
    if ends_meanwhile:
        (cluster.work / "go").touch()
    cluster.start_agent(site="second", slots=1)
    (record,) = cluster.json("wait", job)
    history = states(cluster, job)

    os.kill(pilot, signal.SIGCONT)
    until(lambda: not is_alive(payload) and not os.path.exists(folder), "the stale attempt to be cleared")
    # The thawed pilot's stale report goes out no later than its report of this job.
    cluster.cli("wait", cluster.submit('Executable = "/bin/true"; Site = "first";'))

    assert cluster.job(job) == record and record["Attempts"] == 2
    assert states(cluster, job) == history
    assert cluster.output(job, "result") == "2\n"


@pytest.mark.parametrize(
    "cut_when",
    [
        lambda request, reply: b'"outcome"' in request and reply,
        lambda request, reply: b'"executable"' in reply,
    ],
    ids=["result", "match"],
)
def test_a_pilots_lost_reply_costs_no_second_attempt(cluster, cut_when):
    cluster.start_server()
    with Relay(cluster, cut_when) as relay:
        cluster.start_agent(slots=1, env={"DIRAC_WMS_URL": relay.url})
        job = cluster.submit(cluster.script_job(f"echo ran >> {cluster.work}/runs"))
        assert relay.has_cut.wait(90)
        # With one slot, this job is reported only after the call that was cut has been repeated.
        cluster.cli("wait", job, cluster.submit('Executable = "/bin/true";'))
    assert (cluster.work / "runs").read_text() == "ran\n"
    assert cluster.job(job)["Attempts"] == 1
    assert states(cluster, job).count((1, "Outputready")) == 1


def test_a_kill_meant_for_attempt_1_spares_attempt_2(cluster):
    cluster.start_server()
    cluster.start_agent(slots=1)
    job, _, _ = first_attempt_hangs(cluster)
    (pilot,) = cluster.pilots()
    os.kill(pilot, signal.SIGSTOP)
    cluster.cli("kill", job)
    os.kill(pilot, signal.SIGKILL)
    cluster.cli("reschedule", job)
    assert cluster.json("wait", job)[0]["Attempts"] == 2
    assert cluster.output(job, "result") == "2\n"


def test_a_job_whose_input_was_lost_fails_and_names_it(cluster):
    cluster.start_server()
    cluster.write("geometry.dat", "1 2 3\n")
    job = cluster.submit('Executable = "/bin/true"; InputSandbox = "geometry.dat"; ShallowRetryCount = 1;')
    (archive,) = [path for path in (cluster.state / "sandboxes").rglob("*") if path.is_file()]
    archive.unlink()
    cluster.start_agent()
    (record,) = cluster.json("wait", job, code=1)
    assert record["Status"] == "Failed" and "geometry.dat" in record["MinorStatus"]
    assert record["Attempts"] <= 2


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_a_preempted_pilots_job_runs_again_and_nothing_is_left(cluster, how):
    cluster.start_server()
    cluster.start_agent(slots=1)
    job, payload, folder = first_attempt_hangs(cluster, "RetryCount = 0;")
    (pilot,) = cluster.pilots()
    os.kill(pilot, how)
    assert cluster.json("wait", job)[0]["Attempts"] == 2
    assert cluster.output(job, "result") == "2\n"
    until(lambda: not is_alive(pilot) and not is_alive(payload), "the pilot and its payload to end")
    until(lambda: not os.path.exists(folder), "the scratch folder to be removed")


@pytest.mark.parametrize(
    "script",
    [
        "trap '' TERM; (setsid sleep 600 & echo $! > child) ; echo $$ $(cat child) > WORK/pids; sleep 600",
        "trap 'exit 0' TERM; sleep 600 & echo $$ $! > WORK/pids; wait",
    ],
    ids=["ignores TERM and detaches a child", "exits with 0 on TERM"],
)
def test_kill_ends_every_process_and_frees_the_slot(cluster, script):
    cluster.start_server()
    cluster.start_agent("--set", "ces.0.kill_grace_seconds=1", slots=1)
    job = cluster.submit(cluster.script_job(script.replace("WORK", str(cluster.work))))
    pids = cluster.await_file("pids").split()
    assert len(pids) == 2 and all(map(is_alive, pids))
    following = cluster.submit('Executable = "/bin/true";')
    cluster.cli("kill", job)
    cluster.cli("wait", following)
    until(lambda: not any(map(is_alive, pids)), "the payload's processes to end")
    assert cluster.job(job)["Status"] == "Killed"


def test_a_campaign_whose_acknowledgement_was_lost_exists_once(cluster):
    cluster.start_server()
    with Relay(cluster, lambda request, reply: reply) as relay:
        jdl = 'Executable = "/bin/true"; Arguments = "%n"; Parameters = 100000;'
        parent = cluster.submit(jdl, env={"DIRAC_WMS_URL": relay.url})
    assert relay.has_cut.is_set() and len(relay.requests) == 2
    until(lambda: cluster.job(parent)["Subjobs"] == {"Waiting": 100_000}, "every subjob to wait")
    assert [job["JobID"] for job in cluster.json("jobs")] == [parent]
    assert [queue["Waiting"] for queue in cluster.json("queues")] == [100_000]
