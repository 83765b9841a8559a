"""`run`: a private server and agent, which leave nothing behind."""

import json
import re
import signal

import pytest

from dirac_wms.client import Client
from tests.support.cluster import until

pytestmark = pytest.mark.e2e


def assert_nothing_is_left(cluster):
    assert cluster.processes() == {}
    assert list(cluster.tmp.iterdir()) == []


def test_it_runs_a_job_whatever_its_placement_and_the_users_settings(cluster):
    cluster.write("queue.py", "raise SystemExit('not the standard module')")
    placement = 'Site = "far"; Tags = {"fast"}; Requirements = other.GlueCEUniqueID == "x";'
    jdl = cluster.script_job("echo $DIRAC_WMS_CORES > cores", f'OutputSandbox = "cores"; {placement}')
    env = {"DIRAC_WMS_URL": "nonsense", "PYTHONSAFEPATH": "1"}
    result = cluster.cli("run", jdl, env=env)
    assert result.stdout.startswith("JobID=1 Status=Outputready;")
    assert "ignores placement" in result.stderr
    assert (cluster.work / "1/cores").read_text() == "1\n"
    assert_nothing_is_left(cluster)


def test_failed_jobs_give_exit_code_1_their_cause_and_their_logs(cluster):
    cluster.write("out/1/from-an-earlier-run", "keep me")
    scan = cluster.script_job("echo code $1; exit $1", 'Arguments = "%s"; Parameters = {0, 3};')
    result = cluster.cli("run", scan, cluster.script_job("true"), "-D", "out", "--slots", 1, code=1)
    assert [line.split(";")[0].split()[1] for line in result.stdout.splitlines()] == [
        "Status=Failed",
        "Status=Outputready",
    ]
    assert "Subjob 3 failed" in result.stderr and "placement" not in result.stderr
    assert [log.read_text() for log in sorted(cluster.work.glob("out/1/*/std.out"))] == [
        "code 0\n",
        "code 3\n",
    ]
    assert (cluster.work / "out/1.~1~/from-an-earlier-run").read_text() == "keep me"


@pytest.mark.parametrize(
    ("attributes", "options", "cause"),
    [
        ('NumberOfProcessors = "%s"; Parameters = {1, 3, 1};', [], "needs 3 cores"),
        ("Memory = 2000000000;", [], "memory"),
        ("GPUs = 500;", [], "GPUs"),
        ("Splittable = true; NbEvents = 9; EventsPerJob = 3; NumberOfProcessors = 3;", [], "needs 3 cores"),
        ('InputData = "/a/*"; FilesPerJob = 1; NumberOfProcessors = 3;', [], "needs 3 cores"),
        ('Type = "Collection"; Nodes = {[GPUs = 0]}; Merge = true; GPUs = 500;', [], "GPUs"),
        ('InputSandbox = "absent";', [], "absent"),
        ("", ["-D", "/dev/null/out"], "/dev/null"),
    ],
    ids=["cores", "memory", "GPUs", "events", "files", "merge", "input", "folder"],
)
def test_what_cant_run_is_refused(cluster, attributes, options, cause):
    jdl = cluster.script_job(f"echo > {cluster.work}/ran", attributes)
    assert cause in cluster.cli("run", jdl, "--slots", 2, *options, code=2).stderr
    assert not (cluster.work / "ran").exists()
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_run_leaves_nothing(cluster, how):
    run = cluster.spawn("run", cluster.script_job(f"echo > {cluster.work}/started; sleep 600"))
    cluster.await_file("started")
    run.send_signal(how)
    if how == signal.SIGKILL:
        until(lambda: not cluster.processes(), "the private server to stop")
    else:
        assert run.wait() == 128 + how
    assert_nothing_is_left(cluster)
    assert "Traceback" not in cluster.logs()


@pytest.mark.parametrize("everything", [False, True], ids=["run is killed", "all its processes are"])
def test_with_state_the_same_command_resumes(cluster, everything):
    work = cluster.work
    script = f"echo $1 >> {work}/starts; [ $1 = a ] || [ -e {work}/go ] || sleep 600"
    jdl = cluster.script_job(script, 'Arguments = "%s"; Parameters = {"a", "b"};')
    command = ["run", jdl, "--slots", 1, "--state", "kept"]
    run = cluster.spawn(*command)
    until(lambda: cluster.await_file("starts") == "a\nb\n", "the second subjob")
    with Client.from_login((work / "kept/operator.login").read_text()) as private:
        private.wait(2)
    assert "another" in cluster.cli(*command, code=2).stderr
    if everything:
        cluster.kill_all()
    run.kill()
    run.wait()

    (work / "go").touch()
    (parent,) = cluster.json(*command)
    assert (parent["JobID"], parent["Subjobs"]) == (1, {"Outputready": 2})
    assert (work / "starts").read_text() == "a\nb\nb\n"
    assert sorted(path.name for path in (work / "1").iterdir()) == ["2", "3"]
    assert_nothing_is_left(cluster)

    jdl.write_text(jdl.read_text() + "Priority = 2;")
    assert "has changed" in cluster.cli(*command, code=2).stderr


def test_a_campaign_that_fails_everywhere_is_killed_and_its_logs_are_fetched(cluster):
    jdl = cluster.script_job(
        "echo no licence >&2; exit 7", "Splittable = true; NbEvents = 500; EventsPerJob = 1;"
    )
    result = cluster.cli("run", jdl, "--slots", 1, code=1)
    assert result.stdout.startswith("JobID=1 Status=Killed;")
    assert re.search(r"The rest of job 1 was killed.*all failed.*\b7\b", result.stderr)
    assert "release" not in result.stderr
    assert (cluster.work / "1/2/std.err").read_text() == "no licence\n"
    assert len(list(cluster.work.glob("1/*"))) < 500
    assert_nothing_is_left(cluster)


def test_input_that_nothing_can_make_ends_the_run_after_the_other_jobs(cluster):
    files = [
        cluster.script_job("true", 'InputData = "/raw/absent";'),
        cluster.script_job("true", "DependsOn = 1;"),
        cluster.script_job("true", 'InputData = "/raw/a.root"; FilesPerJob = 1;'),
        cluster.script_job("true", 'InputData = "/raw/%s"; Parameters = {"made", "unmade"}; Merge = true;'),
        cluster.script_job("echo 1 > made", 'OutputData = "made"; OutputPath = "/raw";'),
    ]
    result = cluster.cli("run", *files, "--json", code=1)
    assert re.findall(r"needs (\S+),", result.stderr) == ["/raw/absent", "/raw/a.root", "/raw/unmade"]
    assert "`dirac-wms serve`" in result.stderr and "`dirac-wms data put`" in result.stderr
    *_, partly, maker = json.loads(result.stdout)
    assert (partly["Subjobs"], maker["Status"]) == ({"Ready": 2, "Outputready": 1}, "Outputready")
    assert_nothing_is_left(cluster)


def test_one_jobs_data_feeds_another_and_outlives_the_run(cluster):
    cluster.write("out/catalogue/made/merged", "from an earlier run")
    use = cluster.script_job(
        "sort -r merged > sorted",
        'InputData = "/made/merged"; OutputData = "sorted"; OutputPath = "/made"; OutputSE = "CERN-USER";',
    )
    make = cluster.script_job(
        "echo $1 > merged",
        'Arguments = "%s"; Parameters = {"a", "b"}; OutputSandbox = "merged";'
        'Merge = true; MergeOutputData = "merged"; OutputPath = "/made";',
    )
    said = cluster.cli("run", use, make, "-D", "out").stderr
    assert "2 files, is in out/catalogue/" in said and "ignores placement" in said
    assert {path.name: path.read_text() for path in cluster.work.glob("out/catalogue/made/*")} == {
        "merged": "a\nb\n",
        "merged.~1~": "from an earlier run",
        "sorted": "b\na\n",
    }
