"""What the conformance suite can't ask of another system: JDL, transfer, reconnecting and faults."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

import dirac_wms.drmaa as drmaa
from dirac_wms import jdl
from dirac_wms.client.session import Session
from dirac_wms.drmaa.submission import Submission
from tests.support.cluster import until
from tests.support.needs import ROOT

pytestmark = pytest.mark.e2e
S, ALL, ANY = drmaa.Session, drmaa.Session.JOB_IDS_SESSION_ALL, drmaa.Session.JOB_IDS_SESSION_ANY
FAR = 'Site = "far"; Far = true;'
HELD = {"jobSubmissionState": "drmaa_hold"}


@pytest.fixture(autouse=True)
def session(site):
    with S():
        yield
        S.control(ALL, "terminate")


def template(script="true", **attributes):
    usual = {"remoteCommand": "/bin/sh", "args": ["-c", script], "workingDirectory": os.getcwd()}
    return drmaa.JobTemplate(**usual | attributes)


def run(script="true", **attributes):
    return S.runJob(template(script, **attributes))


def attributes(site, job):
    return jdl.parse(site.client.jdl(int(job))).attributes(0)


def in_another_process(program):
    code = f"import dirac_wms.drmaa as drmaa\nwith drmaa.Session({S.contact!r}) as s:\n    {program}"
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_manuals_example_runs_and_loads_no_server(site):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/users/drmaa.md").read_text(), re.DOTALL)[1]
    check = "import sys; assert not {'twisted', 'sqlalchemy'} & sys.modules.keys()"
    assert subprocess.check_output([sys.executable, "-c", example + check], text=True) == "0\n0\n0\n"
    assert (site.home / "task.3").read_text() == "task 3\n"


def test_attributes_overrule_the_native_specification_and_that_the_category(site, caplog):
    native = 'JobName = "native"; Environment = "B=2"; priority = 4; Notify = "a@b.org"'
    given = {"jobCategory": "tagged", "nativeSpecification": native, "jobName": "own", "blockEmail": True}
    token, function = site.endpoint.token, "BASH_FUNC_f%%"
    variables = {"C": 3, "DIRAC_WMS_TOKEN": "x", "LOGIN": f"url {token}", function: "() { :; }"}
    variables["ENCODED"] = site.endpoint.login_string()
    job = run("echo $A$B$C", outputPath=":out", jobEnvironment=variables, **given)
    S.wait(job)
    found = attributes(site, job)
    assert (found["JobName"], found["Priority"], found.get("Notify")) == ("own", 4, None)
    assert Path("out").read_text() == "123\n"
    assert token not in site.client.jdl(int(job)) + S.contact + caplog.text
    assert all(name in caplog.text for name in ("DIRAC_WMS_TOKEN", "LOGIN", "ENCODED", function))


@pytest.mark.parametrize(
    ("given", "kind", "cause"),
    [
        ({"jobCategory": "taged"}, "DeniedByDrm", "tagged"),
        ({"nativeSpecification": "-l h_vmem=2G"}, "DeniedByDrm", "It is JDL here"),
        ({"nativeSpecification": 'Memory = "lots"'}, "DeniedByDrm", "nativeSpecification:1:10: Memory"),
        ({"nativeSpecification": "Parameters = 3"}, "DeniedByDrm", "can't set Parameters"),
        ({"nativeSpecification": 'jobgroup = "g"'}, "DeniedByDrm", "can't set jobgroup"),
        ({"nativeSpecification": 'InputSandbox = "gone"'}, "DeniedByDrm", "gone"),
        ({"deadlineTime": "2001/01/01 00:00"}, "DeniedByDrm", "has passed"),
        (
            {"startTime": "2100/01/02 00:00", "deadlineTime": "2100/01/01 00:00"},
            "Conflicting",
            "after startTime",
        ),
        ({"softRunDurationLimit": 9, "hardRunDurationLimit": 8}, "Conflicting", "is above"),
        ({"outputPath": ":o.$drmaa_incr_ph$"}, "Conflicting", "only runBulkJobs"),
        ({"outputPath": "elsewhere:o", "transferFiles": "o"}, "Conflicting", "only this machine"),
        ({"outputPath": "a/b"}, "InvalidAttributeFormat", "outputPath"),
        ({"workingDirectory": "$drmaa_wd_ph$"}, "InvalidAttributeFormat", "workingDirectory"),
        ({"hardWallclockTimeLimit": "soon"}, "InvalidAttributeFormat", "hardWallclockTimeLimit"),
        ({"hardWallclockTimeLimit": -1}, "InvalidAttributeValue", "-1"),
        ({"startTime": "02/30 10:00"}, "InvalidAttributeValue", "no such time"),
        ({"args": "one string"}, "InvalidAttributeValue", "must be a list"),
        ({"args": ["a\0"]}, "InvalidAttributeValue", "NUL"),
        ({"jobName": "a\nb"}, "InvalidAttributeValue", "line break"),
        ({"remoteCommand": None}, "InvalidAttributeValue", "must be text"),
        ({"transferFiles": "x"}, "InvalidAttributeValue", "only i, o and e"),
    ],
)
def test_a_bad_template_names_its_cause(given, kind, cause):
    with pytest.raises(drmaa.DrmaaException, match=cause) as caught:
        run(**given)
    assert type(caught.value).__name__.startswith(kind)
    with pytest.raises(drmaa.InvalidJobException, match=r"^code 18: the session has no job"):
        S.wait(ANY, 0)


def test_synchronize_waits_for_a_lone_id_and_for_another_sessions_job(site):
    own, other = run(**HELD), site.submit('Executable = "/bin/true";', "--hold")
    for job in (own, other, [other]):
        with pytest.raises(drmaa.ExitTimeoutException):
            S.synchronize(job, 0)
    site.cli("release", own, other)
    S.synchronize(own, -1, True)
    S.synchronize([other], -1, True)
    assert [site.job(int(job))["Status"] for job in (own, other)] == ["Outputready"] * 2


def test_a_job_for_a_site_that_shares_nothing_travels(site, caplog):
    site.write("bin/tool", "#!/bin/sh\ncat - data; head -c 100000 /dev/zero >&2\n")
    site.write("data", "listed\n"), site.write("in", "fed\n")
    paths = {"inputPath": ":in", "outputPath": ":100%j", "errorPath": ":err"}
    far = run(remoteCommand="bin/tool", nativeSpecification=FAR + 'InputSandbox = "data"', **paths)
    assert until(lambda: S.jobStatus(far) == "done", "the job") and site.job(far)["Site"] == "far/local"
    assert (Path("100%j").read_text(), Path("err").stat().st_size) == ("fed\nlisted\n", 100000)
    assert "runs in a scratch folder" in caplog.text
    near = run("pwd", outputPath=":o", errorPath=":e", transferFiles="o", **HELD)
    assert {"WorkingDirectory", "StdErrorPath"} == attributes(site, near).keys() & {
        *("WorkingDirectory", "StdOutputPath", "StdErrorPath")
    }


def test_a_failed_job_never_looks_like_a_success(caplog):
    incomplete = run(nativeSpecification='OutputSandbox = "forgotten"')
    stopped = run("trap 'exit 0' TERM; touch began; sleep 600 & wait")
    until(Path("began").exists, "the job to start")
    S.control(stopped, "terminate")
    for info in map(S.wait, (incomplete, stopped)):
        assert (info.hasExited, info.wasAborted, info.resourceUsage["exit_status"]) == (False, True, "0.0000")
    assert "forgotten" in caplog.text
    lost = {"JobID": 1, "SubmissionDate": "2030-01-01", "SubmissionTime": "00:00:00"}
    assert drmaa.results.info_of(lost, {"StartTime": "2030-01-01T00:00:01Z"}).wasAborted


def test_wait_outlasts_a_killed_payload_whose_start_was_never_reported(monkeypatch):
    job = run("touch unreported; exec sleep 600")
    until(Path("unreported").exists, "the job to start")
    S.control(job, "terminate")
    outcomes = drmaa.outcomes.Outcomes

    def first_look(_, ids):
        monkeypatch.setattr(outcomes, "_parameters", later_looks)
        return {job_id: {"Outcome": "stopped"} for job_id in ids}

    later_looks = outcomes._parameters
    monkeypatch.setattr(outcomes, "_parameters", first_look)
    assert S.wait(job).terminatedSignal == "SIGTERM"


def test_a_transferred_stream_overwrites_no_input(site):
    site.write("earlier/std.out", "fed\n")
    S.wait(run("cat", inputPath=":earlier/std.out", outputPath=":out", transferFiles="io"))
    assert Path("out").read_text() == "fed\n"


def test_a_deadline_takes_what_it_leaves_out_from_the_start_time(site):
    found = attributes(site, run(startTime="2100/01/02 22:00 +00:00", deadlineTime="01:00 +00:00"))
    assert found["Deadline"] - found["NotBefore"] == 3 * 3600


def test_a_bulk_that_waits_for_its_start_time_is_on_hold_while_it_is_split(site, monkeypatch):
    (job,) = S.runBulkJobs(template(startTime="2100/01/01 00:00"), 1, 1, 1)
    until(lambda: site.job(int(job) - 1)["Status"] != "Ready", "the split")
    monkeypatch.setattr(drmaa.engine.Engine, "_records", lambda *_, **__: [])
    assert S.jobStatus(job) == "system_on_hold"


def test_the_first_job_after_a_late_agent_works_in_place(site, monkeypatch, caplog):
    call = Session.call

    def before_any_agent(self, name, **params):
        return [] if name in ("listSites", "listFileSystems") else call(self, name, **params)

    with monkeypatch.context() as patch:
        patch.setattr(drmaa.session._active()._submitter, "_patience_seconds", 0)
        patch.setattr(Session, "call", before_any_agent)
        early = run(workingDirectory="", **HELD)
    assert "no agent has registered yet" in caplog.text
    assert ["SharedFileSystem" in attributes(site, job) for job in (early, run(**HELD))] == [False, True]


def test_a_replay_says_that_it_leaves_the_jobs_paths_alone(site):
    S.wait(job := run("echo once", outputPath=":out"))
    assert "without its WorkingDirectory" in site.cli("replay", job).stderr
    assert Path("out").read_text() == "once\n"


def test_another_process_reaps_archived_jobs_and_nothing_is_done_twice(site):
    first, second, third = S.runBulkJobs(
        template("echo $SGE_TASK_ID", outputPath=":all", transferFiles="o"), 1, 3, 1
    )
    lone = run("kill -HUP $$")
    S.wait(first)
    S.synchronize([second])
    site.client.wait(roots := [int(first) - 1, int(lone)])
    site.client.delete(roots)
    until(lambda: not {job["JobID"] for job in site.client.jobs()} & set(roots), "archiving")
    said = in_another_process("print(sorted(s.wait(s.JOB_IDS_SESSION_ANY, 0)[:4] for _ in range(3)))")
    assert (
        said
        == f"{sorted([(second, True, False, ''), (third, True, False, ''), (lone, False, True, 'SIGHUP')])}\n"
    )
    with pytest.raises(drmaa.InvalidJobException):
        S.wait(ANY)
    # Tasks write in the order in which they end.
    assert sorted(Path("all").read_text().splitlines(keepends=True)) == ["1\n", "2\n", "3\n"]


def test_reconnecting_leaves_alone_what_was_delivered():
    S.synchronize([job := run("echo once", outputPath=":out", transferFiles="o")])
    os.rename("out", "moved")
    assert in_another_process(f"print(s.wait({job!r}).hasExited)") == "True\n"
    assert os.listdir() == ["moved"]


def test_forked_children_share_the_jobs_out():
    jobs = S.runBulkJobs(template(), 1, 12, 1)
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()

    def reap():
        with pytest.raises(drmaa.InvalidJobException):
            while True:
                queue.put(S.wait(ANY).jobId)

    children = [context.Process(target=reap) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert sorted(queue.get() for _ in jobs) == sorted(jobs) and queue.empty()


def test_only_the_sessions_own_word_says_where_output_goes():
    note = Submission((1, 1, 2), 0, "n", "/a/100%j", "")
    text = 'Executable = "x"; DrmaaSubmission = "{}";'.format(re.sub(r'(["\\])', r"\\\1", note.signed("key")))
    assert Submission.read(text, "key") == note
    assert Submission.read(text.replace("/a/", "/b/"), "key") is Submission.read(text, "other") is None


def test_a_contact_never_sends_the_token_to_another_server(site, monkeypatch):
    contact = S.contact
    S.exit()
    with pytest.raises(drmaa.InvalidContactStringException, match="another server"):
        S.initialize(f"session=a;server={site.endpoint.url}/other")
    for name, kind in (("TOKEN", drmaa.AuthorizationException), ("URL", drmaa.DefaultContactStringException)):
        with monkeypatch.context() as patch, pytest.raises(kind):
            patch.setenv(f"DIRAC_WMS_{name}", "wrong" if name == "TOKEN" else "")
            S.initialize()
    S.initialize(contact.encode())
    assert S.contact == contact


def test_the_end_of_the_session_wakes_those_who_wait():
    job, contact, caught = run(**HELD), S.contact, []

    def wait():
        with pytest.raises(drmaa.NoActiveSessionException) as error:
            S.wait(job)
        caught.append(error)

    threads = [threading.Thread(target=wait) for _ in range(2)]
    for thread in threads:
        thread.start()
    with pytest.raises(drmaa.ExitTimeoutException):
        S.wait(job, 0.5)
    S.exit()
    for thread in threads:
        thread.join(20)
    assert len(caught) == 2
    S.initialize(contact)


def test_a_bulk_that_is_never_split_is_aborted():
    needed = run(**HELD)
    jobs = S.runBulkJobs(template(nativeSpecification=f"DependsOn = {needed}"), 1, 2, 1)
    until(lambda: S.jobStatus(jobs[0]) == "system_on_hold", "the dependency to be seen")
    S.control(needed, "terminate")
    assert [S.wait(job).wasAborted for job in jobs] == [True, True]


def test_a_job_that_is_rescheduled_before_it_is_reaped_is_awaited_again(site):
    failing, other = run("test -e ok"), run()
    site.client.wait([failing, other])
    S.synchronize([other])
    Path("ok").touch()
    site.client.reschedule(failing)
    assert S.wait(failing).exitStatus == 0


def test_waiting_makes_few_calls_for_each_job(monkeypatch):
    calls, send = Counter(), Session._send
    monkeypatch.setattr(
        Session, "_send", lambda self, name, *rest: calls.update([name]) or send(self, name, *rest)
    )
    jobs = S.runBulkJobs(template(**HELD), 1, 1000, 1)
    S.control(ALL, "terminate")
    S.synchronize(jobs[-1:])
    assert {S.wait(ANY).jobId for _ in jobs[:100]} < set(jobs)
    S.synchronize([ALL], dispose=True)
    assert calls.pop("markJobs") <= 105 and calls.total() < 30


def test_waiting_outlasts_a_restart_of_the_server(site):
    job, ended = run(**HELD), []
    waiter = threading.Thread(target=lambda: ended.append(S.wait(job)))
    waiter.start()
    site.stop_server()
    site.start_server()
    site.client.release(job)
    waiter.join()
    assert ended[0].hasExited


def test_polling_in_an_outage_times_out_until_the_patience_is_over(site, monkeypatch):
    job = run(**HELD)
    site.stop_server()
    try:
        for seconds in (0, 0.3):
            with pytest.raises(drmaa.ExitTimeoutException):
                S.wait(job, seconds)
        monkeypatch.setattr(drmaa.book, "PATIENCE_SECONDS", 0.3)
        with pytest.raises(drmaa.DrmCommunicationException):
            S.synchronize([job], 0)
    finally:
        site.start_server()
