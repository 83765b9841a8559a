"""Against a real HTCondor, over a real sshd. test_three_systems.py reaches it without SSH."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from dirac_wms.agents.batch.base import State
from tests.batch.contract import Contract
from tests.batch.direct_trial import offline_ce, run_one_and_kill_one
from tests.batch.ordinary import Login
from tests.support.batch import REAL, over_ssh, real_system
from tests.support.cluster import Cluster, until

pytestmark = REAL


@pytest.fixture(scope="module")
def condor():
    with real_system("htcondor") as system:
        yield system


def ad(condor, job):
    return json.loads(condor.run("condor_q", "-allusers", "-json", job.batch_id))[0]


def await_event(system, job, state=State.ENDED):
    def events():
        return [it for it in system.events() if it.batch_id == job.batch_id and it.state is state]

    return until(events, f"{state} in the event log")[0]


class TestHtcondor(Contract):
    previewed = ("request_cpus = 3", "request_memory = 700M", "request_gpus = 1", "7200", "short", "physics")
    refused = (("directives", ["request_memory = )("]),)
    refusal = "Parse error"
    commands = ("condor_submit", "condor_q")
    keeps_exit_code = False

    @pytest.fixture
    def ce(self, condor, sshd):
        return over_ssh(condor.settings(type="htcondor"), sshd)

    def test_the_schedd_has_the_resources_and_the_sites_requirements(self, condor, ce, bench_for):
        directives = ['requirements = Machine == "nowhere"', "+Project = 7"]
        bench = bench_for({**ce, "queue": "short", "account": "physics", "directives": directives})
        job = bench.submit(bench.job(cores=3, memory_mb=700, disk_mb=2, gpus=1, seconds=7200))
        found = ad(condor, job)
        expected = {
            "RequestCpus": 3,
            "RequestMemory": 700,
            "RequestDisk": 2048,
            "RequestGPUs": 1,
            "AllowedJobDuration": 7200,
            "BatchQueue": "short",
            "AcctGroup": "physics",
            "Project": 7,
            "Environment": "",
        }
        assert {name: found[name] for name in expected} == expected
        assert "nowhere" in found["Requirements"] and "NumJobStarts" in found["Requirements"]
        assert bench.system.load().queued == 1
        until(lambda: bench.system.count_cpus() == 16, "every slot to be advertised")

    @pytest.mark.parametrize("mode", ["pilot", "direct"])
    def test_only_direct_mode_runs_in_the_shared_folder(self, ce, bench_for, mode):
        bench = bench_for({**ce, "mode": mode})
        bench.system.events()
        job = bench.submit(bench.job("pwd"))
        assert await_event(bench.system, job).exit_code == 0
        assert (bench.system.fetch_log(job) == f"{bench.system.workdir(job)}\n") == (mode == "direct")

    def test_the_log_is_followed_through_its_rotation(self, condor, ce, bench_for):
        log = condor.work / "rotated.log"
        bench = bench_for({**ce, "event_log": str(log), "options": {"max_log_kb": 2}})
        bench.system.events()
        lasting = bench.submit(bench.job("sleep 600"))
        await_event(bench.system, lasting, State.RUNNING)
        unread = bench.submit(bench.job("exit 3"))
        bench.await_state(unread, State.MISSING)
        bench.submit(bench.job())
        assert "return value 3" in Path(f"{log}.old").read_text() and "value 3" not in log.read_text()
        assert await_event(bench.system, unread).exit_code == 3
        bench.system.cancel([lasting])
        removed = await_event(bench.system, lasting)
        assert removed.exit_code is None and "condor_rm" in removed.reason

    def test_a_job_held_for_a_failure_ends_with_the_reason_and_is_removed(self, ce, bench_for):
        bench = bench_for({**ce, "directives": ["transfer_input_files = absent.txt"]})
        bench.system.events()
        job = bench.submit(bench.job())
        assert "absent.txt" in await_event(bench.system, job).reason
        bench.await_state(job, State.MISSING)

    def test_a_job_held_on_purpose_waits(self, condor, ce, bench_for):
        bench = bench_for({**ce, "directives": ["hold = true"]})
        job = bench.submit(bench.job())
        (found,) = bench.system.status([replace(job, batch_id="")])
        assert (found.state, found.batch_id, found.stuck) == (State.QUEUED, job.batch_id, True)
        assert condor.run("condor_q", job.batch_id, "-af", "PeriodicRemove") == "false\n"

    def test_only_jobs_that_no_slot_could_ever_hold_are_stuck(self, condor, ce, bench_for):
        bench = bench_for(ce)
        hog = bench.submit(bench.job("sleep 600", gpus=2))
        bench.await_state(hog, State.RUNNING)
        waiting, *wide = (bench.submit(bench.job(**it)) for it in ({"gpus": 2}, {"cores": 17}, {"cores": 17}))
        for job in (waiting, wide[0]):
            until(lambda job=job: "LastRejMatchReason" in ad(condor, job), "the negotiator's verdict")
        found = bench.system.status([waiting, *wide])
        assert [(it.state, it.stuck) for it in found] == [(State.QUEUED, it) for it in (False, True, True)]
        assert found[2].reason.startswith("no match found") and "RequestCpus 17" in found[2].reason
        largest = bench.system.largest_node()
        assert (largest["cores"], largest["memory_mb"], largest["gpus"]) == (16, 65536, 2)
        assert 0 < largest["disk_mb"] <= 131072

    def test_strangers_jobs_count_only_while_no_slot_is_free(self, condor, ce, bench_for):
        bench = bench_for(ce)
        until(lambda: bench.system.count_queued() == 0, "an empty queue")
        kinds = ("concurrency_limits = licence:1e9", "hold = true", "deferral_time = time() + 9999")
        for kind in kinds:
            text = f"executable = /bin/true\nbatch_name = stranger\n{kind}\nqueue 20\n"
            bench.system.runner.ask(["condor_submit", "-"], stdin=text.encode())
        try:
            until(lambda: bench.system.count_queued() == 0, "a free slot")
            assert bench_for({**ce, "slots": 17}).system.count_queued() == 20
        finally:
            condor.run("condor_rm", "-constraint", 'JobBatchName == "stranger"')

    def test_an_evicted_job_does_not_start_again(self, ce, bench_for):
        bench = bench_for(ce)
        bench.system.events()
        job = bench.submit(bench.job("sleep 600"))
        await_event(bench.system, job, State.RUNNING)
        bench.system.runner.ask(["condor_vacate_job", job.batch_id])
        assert "PeriodicRemove" in await_event(bench.system, job).reason

    def test_the_wall_time_is_enforced(self, ce, bench_for):
        bench = bench_for(ce)
        bench.system.events()
        job = bench.submit(bench.job("sleep 600", seconds=1))
        assert "exceeded allowed job duration" in await_event(bench.system, job).reason


@pytest.mark.e2e
def test_direct_mode_for_an_ordinary_account(condor, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        login = Login(cluster, condor, condor.user)
        with login.running(
            "agent", *login.config(offline_ce(condor, type="htcondor", spool=str(login.spool)))
        ):
            run_one_and_kill_one(cluster, login.spool, condor.user)
