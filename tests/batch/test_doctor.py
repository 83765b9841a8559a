"""`doctor` from the command line, on this machine and on stand-ins for PBS."""

import getpass
import json
import signal
import subprocess

import pytest

from tests.batch.standins.site_folder import StandIn
from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e

STEPS = ["auth", "account", "staging", "script", "submit", "pilot"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("doctor")) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture
def pbs(tmp_path):
    with StandIn("pbs", tmp_path / "pbs") as system:
        yield system


@pytest.fixture(autouse=True)
def _nothing_is_left(cluster):
    yield
    assert [*cluster.home.iterdir(), *cluster.tmp.iterdir()] == []
    assert {pilot["State"] for pilot in cluster.client.pilots(site="north")} <= {"ended"}


def options(cluster, *ces):
    return "--config", cluster.write("agent.yaml", json.dumps({"site": "north", "ces": ces}))


def on(pbs, **changes):
    return {"type": "pbs", "environment": pbs.environment, **changes}


def phases(pbs):
    return [job["phase"] for job in pbs.server.jobs().values()]


def fault(findings, step):
    expected = [(each, each != step) for each in STEPS[: STEPS.index(step) + 1]]
    assert [(each["Step"], each["OK"]) for each in findings] == expected
    return findings[-1]


def test_a_local_pilot_takes_no_job_and_a_running_agent_notices_nothing(cluster, tmp_path):
    # It would fit the doctor's pilot, but not the agent's.
    job = cluster.submit('Executable = "/bin/true"; Site = "here"; NumberOfProcessors = 2;')
    agent, state = cluster.start_agent(slots=1), cluster.folder / "agent-here"
    until(lambda: [each for each in cluster.client.sites() if each["Site"] == "here"], "the agent")
    before = sorted(state.rglob("*"))
    findings = cluster.json("doctor", "--site", "here", "--slots", 2, "--state", state)
    assert [(each["Step"], each["OK"]) for each in findings] == [(step, True) for step in STEPS]
    assert findings[1]["Message"] == f"jobs run as {getpass.getuser()}"
    (pilot,) = cluster.client.pilots(site="here")
    assert (pilot["State"], pilot["Cores"], bool(pilot["Started"])) == ("ended", 2, True)
    assert (cluster.job(job)["Status"], cluster.job(job)["Attempts"]) == ("Waiting", 0)
    (ces,) = (each["CEs"] for each in cluster.client.sites() if each["Site"] == "here")
    offers = [(ce["Name"], ce["Cores"], ce["Available"]) for ce in ces]
    assert offers == [("local", 1, True)]
    assert (sorted(state.rglob("*")), agent.poll()) == (before, None)
    agent.terminate()
    agent.wait()


def test_it_stops_at_a_milestone_and_shows_the_script(cluster, pbs):
    shown = cluster.cli("doctor", *options(cluster, on(pbs, queue="long")), "--until", "script").stdout
    assert [line.split()[1] for line in shown.splitlines() if line.startswith("pbs:")] == STEPS[:4]
    assert "#PBS -q long" in shown and cluster.endpoint.token not in shown
    assert phases(pbs) == []


def test_a_wrong_token(cluster):
    south = cluster.cli("token", "create", "s", "--role", "agent", "--site", "south").stdout.strip()
    for token, words in ((south, "not for the site north"), (south[:-4], "token")):
        findings = cluster.json("doctor", "--site", "north", code=1, env={"DIRAC_WMS_TOKEN": token})
        assert words in fault(findings, "auth")["Message"]
        assert "--role agent --site north" in findings[0]["Advice"]


def test_a_missing_command_does_not_keep_the_next_ce_from_its_check(cluster):
    ces = {"type": "slurm", "environment": {"PATH": "/nowhere"}}, {"type": "local"}
    failed, advice, passed = cluster.cli(
        "doctor", *options(cluster, *ces), "--until", "auth", code=1
    ).stdout.splitlines()
    assert failed.startswith("slurm: auth    FAILED can't run s") and "environment.PATH" in advice
    assert passed.startswith("local: auth    ok")


def test_a_work_folder_that_cannot_be_made(cluster, pbs):
    ce = on(pbs, work_folder=f"{cluster.write('plain', '')}/jobs")
    found = fault(cluster.json("doctor", *options(cluster, ce), code=1), "staging")
    assert "Not a directory" in found["Message"] and "work_folder" in found["Advice"]


def test_a_rejected_submission(cluster, pbs):
    pbs.replace("qsub", "echo 'qsub: Unauthorized Request' >&2; exit 159")
    found = fault(cluster.json("doctor", *options(cluster, on(pbs)), code=1), "submit")
    assert found["Message"] == "qsub: Unauthorized Request" and "`account`" in found["Advice"]


def test_a_submission_with_no_clear_answer_is_found_and_cancelled(cluster, pbs):
    (pbs.folder / "bin/qsub").rename(pbs.folder / "bin/real")
    pbs.replace("qsub", 'real "$@" >/dev/null')
    fault(cluster.json("doctor", *options(cluster, on(pbs)), code=1), "submit")
    assert phases(pbs) == ["ended"]


def test_a_pilot_that_dies_at_start(cluster, pbs, tmp_path):
    ce = on(pbs, setup="echo no such module; exit 7", work_folder=str(tmp_path / "jobs"))
    found = fault(cluster.json("doctor", *options(cluster, ce), code=1), "pilot")
    assert "without calling" in found["Message"] and "no such module" in found["Text"]
    assert list((tmp_path / "jobs").iterdir()) == []


def test_a_set_up_that_fails_on_its_first_line(cluster, pbs):
    ce = on(pbs, setup="module load root/6\nexport A=1\ntrue")
    found = fault(cluster.json("doctor", *options(cluster, ce), code=1), "pilot")
    assert "setup failed with code 127" in found["Message"] and "module: not found" in found["Message"]
    assert "Mend `setup`" in found["Advice"]


@pytest.mark.parametrize("mode", ["direct", "local"])
def test_a_node_on_which_only_a_real_job_would_fail(cluster, pbs, mode, tmp_path):
    cluster.write("broken/site.wrapper.sh", "echo no licence server >&2; exit 1")
    cluster.cli("pilots", "publish", cluster.work / "broken", "--site", "west")
    ce = {"type": "local"} if mode == "local" else on(pbs, mode=mode)
    ce["files_cache"] = str(tmp_path)
    found = fault(cluster.json("doctor", *options(cluster, ce), "--site", "west", code=1), "pilot")
    assert "trial script failed" in found["Message"] and "no licence server" in found["Message"]


def test_a_pilot_that_never_starts(cluster, pbs):
    pbs.switch_on("full")
    findings = cluster.json("doctor", *options(cluster, on(pbs)), "--timeout", 0, code=1)
    assert "still queued" in fault(findings, "pilot")["Message"]
    assert phases(pbs) == ["ended", "ended"]


def test_ctrl_c_withdraws_the_pilot(cluster, pbs):
    pbs.switch_on("full")
    # A test run that a shell has put in the background ignores SIGINT, and its children would too.
    streams = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with cluster.spawn("doctor", *options(cluster, on(pbs)), text=True, **streams) as doctor:
        assert "waiting up to" in doctor.stderr.readline()
        doctor.send_signal(signal.SIGINT)
        assert doctor.wait() == 130
    assert phases(pbs) == ["ended", "ended"]


def test_direct_mode_answers_through_the_spool(cluster, pbs, tmp_path):
    ce = on(pbs, mode="direct", spool=str(tmp_path / "spool"))
    assert "answered through a file" in cluster.json("doctor", *options(cluster, ce))[-1]["Message"]
    assert not (tmp_path / "spool").exists()
    findings = cluster.json("doctor", *options(cluster, {**ce, "work_folder": str(tmp_path)}), code=1)
    assert "in the spool" in fault(findings, "staging")["Message"]


def test_a_mapped_account_that_sudo_refuses(cluster, pbs, tmp_path):
    pbs.replace("sudo", "echo 'sudo: a password is required' >&2; exit 1")
    ce = on(pbs, mode="direct", spool=str(tmp_path), account_map=str(cluster.write("map", "ana nobody\n")))
    findings = cluster.json("doctor", *options(cluster, ce), code=1, env=pbs.environment)
    assert "a password is required" in fault(findings, "account")["Message"]
    assert "as nobody" in findings[-1]["Advice"]


def test_a_worker_that_fails_validation(cluster, pbs):
    cluster.write("set/check.sh", "echo no CVMFS; exit 1")
    cluster.cli("pilots", "publish", cluster.work / "set", "--site", "south")
    findings = cluster.json("doctor", *options(cluster, on(pbs)), "--site", "south", code=1)
    assert "check.sh exited with code 1: no CVMFS" in fault(findings, "pilot")["Message"]


def test_it_says_whose_jobs_a_worker_takes(cluster):
    token = cluster.cli("token", "create", "n", "--role", "agent", "--site", "north").stdout.strip()
    words, env = ("doctor", "--site", "north"), {"DIRAC_WMS_TOKEN": token}
    unable = (*words, "--set", "ces.0.isolation.method=none")
    assert cluster.json(*words)[-1]["Message"].endswith(f", except for those of {getpass.getuser()}")
    assert "takes only the jobs of ana" in cluster.json(*unable, "--trust", "ana", env=env)[-1]["Message"]
    found = fault(cluster.json(*unable, env=env, code=1), "pilot")
    assert "isolation.method is none" in found["Message"] and "isolation.trusted_owners" in found["Advice"]
