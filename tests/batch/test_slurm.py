"""The Slurm adapter against a real Slurm, here and over a real sshd."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dirac_wms.agents.batch.base import State
from tests.batch.contract import GONE, Bench, Contract
from tests.batch.direct_trial import offline_ce, run_one_and_kill_one
from tests.batch.ordinary import AGENT_USER, Login, sudo_rule
from tests.support.batch import REAL, over_ssh
from tests.support.cluster import is_alive, until

pytestmark = REAL

KILLED = """
import json, os, re, signal, subprocess, sys
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.settings import CeSettings

runner = Runner(CeSettings(**json.loads(sys.argv[1])))
runner.ask(["true"])
socket = runner._ssh._master.socket
said = subprocess.run(["ssh", "-S", socket, "-O", "check", "x"], capture_output=True, text=True)
print(socket, re.search("pid=([0-9]+)", said.stderr)[1], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def bench_for(slurm, tmp_path):
    benches = []
    yield lambda **ce: benches.append(Bench(slurm.settings(type="slurm", **ce), tmp_path)) or benches[-1]
    for bench in benches:
        bench.close()


class TestHere(Contract):
    commands = ("sbatch", "squeue")
    previewed = (
        *("--cpus-per-task=3", "--mem=700M", "--gres=gpu:1", "--time=120"),
        *("--partition=short", "--account=physics"),
    )
    refusal = "invalid partition specified: nowhere"

    @pytest.fixture
    def ce(self, slurm):
        return slurm.settings(type="slurm")


class TestOverSsh(TestHere):
    @pytest.fixture
    def ce(self, slurm, sshd):
        return over_ssh(slurm.settings(type="slurm"), sshd)

    @pytest.fixture
    def unreachable(self, ce):
        return {**ce, "ssh": "no-such-account@127.0.0.1"}

    @pytest.fixture
    def hanging(self, ce, slurm):
        folder = slurm.folder / "slow"
        folder.mkdir(0o755, exist_ok=True)
        for name in self.commands:
            (folder / name).write_text("#!/bin/sh\nexec sleep 600\n")
            (folder / name).chmod(0o755)
        return {**ce, "environment": {"PATH": f"{folder}:/usr/bin:/bin"}}

    def test_commands_share_one_connection(self, ce, sshd, bench_for):
        def logins():
            return (sshd.folder / "sshd.out").read_text().count("Accepted publickey")

        before, runner = logins(), bench_for(ce).system.runner
        words = ["a b", "$(id)", "'\"", "", "x\ny", ";*"]
        assert runner.ask(["printf", "%s|", *words]) == "|".join([*words, ""])
        assert runner.run(["sh", "-c", "exit 255"]).code == 255
        assert logins() == before + 1

    def test_a_killed_agent_leaves_no_connection_or_folder(self, ce):
        killed = subprocess.run(
            [sys.executable, "-c", KILLED, json.dumps(ce)], stdout=subprocess.PIPE, text=True
        )
        socket, master = killed.stdout.split()
        assert killed.returncode == -signal.SIGKILL
        until(lambda: not (Path(socket).parent.exists() or is_alive(int(master))), "both to go")


def test_slurm_understands_what_is_asked(slurm, bench_for):
    folder = slurm.work / 'a "b" #c\\d'
    bench = bench_for(queue="closed", account="physics", directives=["--nice=5"], work_folder=str(folder))
    job = bench.submit(bench.job(cores=3, memory_mb=700, seconds=7141))
    shown = slurm.run("scontrol", "show", "job", job.batch_id)
    for text in ("CPUs/Task=3", "MinMemoryNode=700M", "TimeLimit=02:00:00", "Account=physics", "Nice=5"):
        assert text in shown
    assert "Requeue=0" in shown and f"WorkDir={folder}/{job.name}\n" in shown
    assert bench.system.status([job])[0].state is State.QUEUED
    assert (bench.system.load().queued, bench_for().system.load().queued) == (1, 0)
    assert (bench.system.longest_seconds(), bench_for().system.longest_seconds()) == (3 * 3600, 0)
    assert bench_for().system.load().total_cpus == 16


def test_the_largest_node_is_the_partitions(bench_for):
    assert bench_for().system.largest_node() == {"cores": 16, "memory_mb": 16000, "disk_mb": 0, "gpus": 0}
    assert bench_for(queue="nodes").system.largest_node()["cores"] == 36
    fast = bench_for(directives=["-p nodes -C fast"]).system.largest_node()
    assert (fast["cores"], fast["gpus"]) == (8, 2)


def test_node_groups_are_found_and_cancelled_as_one_job(slurm, bench_for):
    bench = bench_for(queue="closed")
    job = bench.job(cores=40, node_groups=({"type": "", "nodes": 2, "processes": 4},) * 2)
    ref = bench.submit(job)
    assert slurm.run("squeue", "-h", f"--name={job.name}", "--format=%i").count(f"{ref.batch_id}+") == 2
    assert {each.batch_id for each in bench.system.status([ref, job.ref()])} == {ref.batch_id}
    bench.system.cancel([ref])
    bench.await_state(ref, *GONE)


def test_the_completion_log_is_found_and_followed(bench_for):
    bench, events = bench_for(), {}
    assert bench.system.events() == []
    failed, cancelled = bench.submit(bench.job("exit 3")), bench.submit(bench.job("sleep 600"))
    bench.system.cancel([cancelled])

    def both():
        events.update({each.batch_id: (each.name, each.exit_code) for each in bench.system.events()})
        return {failed.batch_id, cancelled.batch_id} <= set(events)

    until(both, "both records")
    assert (events[failed.batch_id], events[cancelled.batch_id]) == ((failed.name, 3), (cancelled.name, None))


@pytest.mark.e2e
def test_the_flags_are_enough_for_an_ordinary_account(slurm, cluster):
    login = Login(cluster, slurm, slurm.user)
    with login.running("agent", "--site", "north", "--ce", "slurm") as agent:
        job = cluster.submit('Executable = "/usr/bin/id"; Arguments = "-un";')
        cluster.await_state(job, "Outputready")
    assert (agent.returncode, cluster.output(job)) == (0, f"{slurm.user}\n")
    (pilot,) = cluster.json("pilots")
    assert pilot["BatchID"] in cluster.cli("pilots", "--site", "north").stdout
    shown = slurm.run("scontrol", "show", "job", pilot["BatchID"])
    assert "JobState=RUNNING" in shown and "TimeLimit=1-00:00:00" in shown
    (settings,) = login.home.glob(".local/state/dirac-wms/*/pilots/*/pilot.json")
    script = slurm.run("scontrol", "write", "batch_script", pilot["BatchID"], "-")
    assert json.loads(settings.read_text())["token"] not in script + shown


@pytest.mark.e2e
def test_an_ordinary_agent_follows_the_hidden_jobs_of_the_accounts_that_sudo_allows(slurm, cluster):
    with sudo_rule(slurm):
        login = Login(cluster, slurm, AGENT_USER)
        (login.home / "map").write_text(f"ana {slurm.user}\nbob nobody\n")
        ana, bob = ({"DIRAC_WMS_TOKEN": cluster.client.create_token(name)} for name in ("ana", "bob"))
        # With no event log, only listings tell the agent of its jobs.
        mapped = {"type": "slurm", "account_map": "map", "spool": str(login.spool), "event_log": "absent"}
        held = offline_ce(slurm, **mapped, poll_seconds=0.05, directives=["--hold"])
        with login.running("agent", *login.config(held)):
            refused = cluster.submit('Executable = "/bin/true";', env=bob)
            until(
                lambda: "a password is required" in cluster.cli("history", refused).stdout, "sudo's refusal"
            )
            cluster.client.kill(refused)
            job = cluster.submit('Executable = "/bin/true";', env=ana)
            cluster.await_reason(job, "JobHeldUser")
            assert "it is held (PENDING (JobHeldUser))" in cluster.cli("why", job).stdout
            assert slurm.run("sudo", "-Eu", AGENT_USER, "squeue", "-h") == ""
            (ce,) = cluster.client.sites()[0]["CEs"]
            assert (ce["Pilots"], ce["QueuedPilots"]) == (0, 1)
            cluster.client.kill(job)
            until(lambda: not slurm.run("squeue", "-h"), "its batch job to be cancelled")
        with login.running("agent", *login.config(offline_ce(slurm, **mapped, poll_seconds=0.1))):
            run_one_and_kill_one(cluster, login.spool, slurm.user, ana)
