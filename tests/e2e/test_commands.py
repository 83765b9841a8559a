"""Each command's result, JSON and exit codes."""

import os
import signal
import subprocess

import pytest

from tests.e2e.relay import Relay
from tests.support.cluster import until

pytestmark = pytest.mark.e2e

TRUE = 'Executable = "/bin/true";'
NOWHERE = TRUE + 'Site = "nowhere";'


def test_a_failed_job_gives_exit_code_1_and_its_logs(site):
    job = site.submit(site.script_job("echo before; echo why >&2; exit 7", 'StdError = "logs/err.txt";'))
    (record,) = site.json("wait", job, code=1)
    assert (record["Status"], record["ExitCode"], record["Attempts"]) == ("Failed", 7, 1)
    (fetched,) = site.json("get-output", job)
    expected = {"JobID": job, "ParentID": None, "Status": "Failed", "Attempt": 1}
    assert fetched == {**expected, "Folder": str(job), "Receipt": None}
    assert (site.work / f"{job}/std.out").read_text() == "before\n"
    assert (site.work / f"{job}/logs/err.txt").read_text() == "why\n"
    assert site.cli("logs", job, "--stderr").stdout == "why\n"
    assert site.json("peek", job) == {"JobID": job, "Text": "before\n"}


def test_a_running_job_can_be_peeked_at_and_killed_but_not_held_or_fetched(site):
    job = site.submit(site.script_job(f"echo so far; echo > {site.work}/started; exec sleep 600"))
    site.await_file("started")
    site.await_state(job, "Running")
    assert site.cli("logs", job).stdout == "so far\n"
    assert "Running" in site.cli("hold", job, code=2).stderr
    assert "Running" in site.cli("modify", job, "Priority=3", code=2).stderr
    assert "no output yet" in site.cli("output", job, code=2).stderr
    assert not (site.work / str(job)).exists()
    assert site.json("wait", job, "--timeout", "0.2", code=3)[0]["Status"] == "Running"

    assert site.cli("kill", job).stdout == "Killed 1 job\n"
    assert site.json("kill", job) == {"changed": 0, "refused": []}
    assert "Status=Killed;" in site.cli("wait", job, code=1).stdout


def test_hold_release_and_modify_steer_a_job(site):
    job = site.submit(NOWHERE, "--hold")
    assert site.job(job)["Status"] == "Held"
    assert site.json("release", job) == {"changed": 1, "refused": []}
    site.await_state(job, "Waiting")
    assert any(queue["Waiting"] and "nowhere" in str(queue["Needs"]) for queue in site.json("queues"))
    assert "nowhere" in site.cli("queues").stdout
    site.cli("hold", job, "--reason", "new geometry")
    assert "new geometry" in site.job(job)["MinorStatus"]
    assert "Executable" in site.cli("modify", job, "Executable=/bin/false", code=2).stderr
    assert site.cli("modify", job, 'Site="here"', "Priority=5").stdout == "Modified 1 job\n"
    site.cli("release", job)
    site.cli("wait", job)


def test_reschedule_redoes_only_the_failed_subjobs(site):
    script = f"echo attempt $DIRAC_WMS_ATTEMPT; [ $1 != bad ] || [ -e {site.work}/mended ]"
    parent = site.submit(site.script_job(script, 'Arguments = "%s"; Parameters = {"a", "bad", "c", "d"};'))
    assert site.cli("wait", parent, code=1).stdout.endswith("; 75% Outputready, 25% Failed\n")
    (failed,) = site.json("jobs", "--parent", parent, "--status", "failed")
    site.cli("output", parent)

    (site.work / "mended").touch()
    assert site.json("reschedule", parent)["changed"] == 1
    site.cli("wait", parent)
    site.cli("output", parent, "--subjobs")

    logs = {path.parent.name: path.read_text() for path in site.work.glob(f"{parent}/*/std.out")}
    assert logs.pop(str(failed["JobID"])) == "attempt 2\n"
    assert len(logs) == 4 and set(logs.values()) == {"attempt 1\n"}
    assert f"{failed['JobID']}.~1~" in logs


def test_history_parameters_and_jdl(site):
    text = '// as typed\nExecutable = "/bin/true";\n'
    job = site.submit(text)
    site.cli("wait", job)
    history = site.json("logging-info", job)
    assert all(set(row) == {"JobID", "Attempt", "Status", "MinorStatus", "Source", "Time"} for row in history)
    assert [row["Time"] for row in history] == sorted(row["Time"] for row in history)
    table = [line.split("\t") for line in site.cli("history", job).stdout.splitlines()]
    assert [row[table[0].index("Status")] for row in table[1:]] == [row["Status"] for row in history]
    (found,) = site.json("parameters", job)
    names = {"LocalBatchId", "WorkerNode", "Memory", "Model", "CPU", "CPUConsumed", "ExecutionTime"}
    assert found["Parameters"].keys() >= names
    assert f"{job}\tWorkerNode\t" in site.cli("parameters", job).stdout
    assert site.cli("jdl", job).stdout == text
    assert site.json("jdl", job) == {"JobID": job, "JDL": text}


def test_jobs_are_named_by_ranges_files_and_groups(site):
    jobs = [site.submit(NOWHERE + 'JobGroup = "picked";') for _ in range(3)]
    a, b, c = jobs
    (site.work / "ids").write_bytes(f"\ufeff# mine\r\n{a}\r\n\r\n{b}, {c} # late\r\n".encode())
    for words in ([f"{a}-999999999"], [f"{a},{b}", c], ["-f", "ids"], ["-g", "picked"], [a, "-f", "-"]):
        assert [job["JobID"] for job in site.json("status", *words, stdin=f"{b}-{c}")] == jobs
    assert [job["JobID"] for job in site.json("jobs", "-g", "picked", "--limit", 2)] == [c, b]
    assert site.json("jobs", "--owner", "nobody") == []
    assert site.cli("kill", "-g", "picked").stdout == "Killed 3 jobs\n"
    assert "has no output" in site.cli("output", a).stderr


def test_a_request_id_gives_the_same_jobs_and_refuses_other_content(site):
    one, two = site.write("one.jdl", TRUE), site.write("two.jdl", TRUE)
    printed = site.cli("submit", one, two, "--request-id", "r1").stdout
    assert len(set(printed.splitlines())) == 2
    assert site.cli("submit", one, two, "--request-id", "r1").stdout == printed
    site.write("one.jdl", NOWHERE)
    assert "r1" in site.cli("submit", one, "--request-id", "r1", code=2).stderr


def test_arg_fills_aliens_placeholders(site):
    jdl = site.write("alien.jdl", 'Executable = "/bin/echo"; Arguments = "run $1 pass $2"; TTL = "600";')
    assert "--arg" in site.cli("submit", jdl, code=2).stderr
    job = site.submit(jdl, "--arg", "244918", "--arg", "2")
    site.cli("wait", job)
    assert site.output(job) == "run 244918 pass 2\n"


def test_a_submission_is_one_round_trip_and_an_input_is_uploaded_once(site):
    jdl = site.script_job(f"echo {site.work}")
    with Relay(site) as relay:
        for _ in range(2):
            site.submit(jdl, env={"DIRAC_WMS_URL": relay.url})
    assert [request.split()[0] for request in relay.requests] == [b"POST", b"PUT", b"POST", b"POST"]


def test_tokens_are_made_listed_and_revoked(site):
    token = site.cli("token", "create", "bo", "--group", "lhcb", "--expires", "30d").stdout
    assert token.split() == [token[:-1]]
    bo = {"DIRAC_WMS_TOKEN": token}
    theirs = site.submit(TRUE)
    assert site.json("submit", site.write("b.jdl", TRUE), env=bo)[0]["OwnerGroup"] == "lhcb"
    for words in (["status", theirs], ["output", theirs], ["kill", theirs], ["token", "list"]):
        site.cli(*words, env=bo, code=2)

    (row,) = [row for row in site.json("token", "list") if row["Owner"] == "bo"]
    assert row["Expires"] > row["Created"]
    listing = site.cli("token", "list").stdout
    assert "\tbo\tlhcb\tuser\t" in listing and token.strip() not in listing
    assert site.json("token", "revoke", row["TokenID"]) == {"TokenID": row["TokenID"], "Revoked": True}
    assert "token" in site.cli("jobs", env=bo, code=2).stderr


def test_a_closed_pipe_and_ctrl_c_end_a_command_quietly(site):
    job = site.submit(NOWHERE)
    reader, writer = os.pipe()
    os.close(reader)
    status = site.spawn("status", job, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (status.communicate()[1], status.returncode) == (b"", 141)

    with Relay(site) as relay:
        waiter = site.spawn("wait", job, env={"DIRAC_WMS_URL": relay.url}, stderr=subprocess.PIPE)
        until(lambda: relay.requests, "`wait` to start")
        waiter.send_signal(signal.SIGINT)
        assert (waiter.communicate()[1], waiter.returncode) == (b"dirac-wms: interrupted\n", 130)


def test_status_loads_nothing_heavy(site):
    job = site.submit(NOWHERE)
    report = site.cli("status", job, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "dirac_wms.client.client" in loaded
    heavy = {"rich", "twisted", "sqlalchemy", "msgspec", "yaml", "dirac_wms.jdl", "tarfile", "dataclasses"}
    assert not loaded & heavy
