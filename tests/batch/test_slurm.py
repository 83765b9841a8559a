"""The Slurm adapter against a real Slurm, here and over a real sshd."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

import dirac_wms
from dirac_wms.agents.batch.base import State
from tests.batch.contract import GONE, Bench, Contract
from tests.support.batch import PYTHON, REAL, over_ssh, real_system
from tests.support.cluster import Cluster, until

pytestmark = REAL


@pytest.fixture(scope="module")
def slurm():
    with real_system("slurm") as system:
        yield system


@pytest.fixture(scope="module")
def sshd(slurm):
    with real_system("sshd") as system:
        yield system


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


def test_node_groups_are_one_heterogeneous_job(slurm, bench_for):
    types = {"quick": {"nodes": 2, "cores": 8, "selector": "fast"}, "large": {"nodes": 4, "cores": 8}}
    bench = bench_for(queue="closed", node_types=types)
    groups = ({"type": "quick", "nodes": 2, "processes": 4}, {"type": "large", "nodes": 4, "processes": 8})
    job = bench.job(cores=40, node_groups=groups)
    ref = bench.submit(job)
    parts = slurm.run("squeue", "-h", f"--name={job.name}", "--sort=i", "--format=%i %D %C %f").splitlines()
    assert parts == [f"{ref.batch_id}+0 2 8 fast", f"{ref.batch_id}+1 4 32 large"]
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
def test_the_flags_are_enough_for_an_ordinary_account(slurm, tmp_path):
    # That account may be unable to read this Python and its packages, so it gets copies.
    tag = subprocess.check_output(
        [PYTHON, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True
    )
    if tag.strip() != sys.implementation.cache_tag:
        pytest.skip(f"{PYTHON} is another version than the one that runs the tests")
    home = slurm.work / "home"
    for package in (dirac_wms, msgspec, yaml):
        shutil.copytree(Path(package.__file__).parent, home / package.__name__)
    slurm.run("chown", "-R", slurm.user, home)
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        token = cluster.cli("token", "create", "north", "--role", "agent", "--site", "north").stdout.strip()
        login = {name: value for name, value in cluster.env.items() if name.startswith("DIRAC_WMS_")}
        variables = {**slurm.environment, **login, "DIRAC_WMS_TOKEN": token, "HOME": home, "PATH": os.defpath}
        words = [PYTHON, "-m", "dirac_wms", "agent", "--site", "north", "--ce", "slurm"]
        with subprocess.Popen(words, env=variables, cwd=home, user=slurm.user) as agent:
            try:
                job = cluster.submit('Executable = "/usr/bin/id"; Arguments = "-un";')
                cluster.await_state(job, "Outputready")
            finally:
                agent.terminate()
        assert (agent.returncode, cluster.output(job)) == (0, f"{slurm.user}\n")
        (pilot,) = cluster.json("pilots")
        assert pilot["BatchID"] in cluster.cli("pilots", "--site", "north").stdout
        shown = slurm.run("scontrol", "show", "job", pilot["BatchID"])
        assert "JobState=RUNNING" in shown and "TimeLimit=1-00:00:00" in shown
        (settings,) = home.glob(".local/state/dirac-wms/*/pilots/*/pilot.json")
        script = slurm.run("scontrol", "write", "batch_script", pilot["BatchID"], "-")
        assert json.loads(settings.read_text())["token"] not in script + shown
        slurm.run("scancel", pilot["BatchID"])
