"""Against a real Grid Engine, through its commands over a real sshd, and through DRMAA."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from dirac_wms.agents.batch.base import Load, State
from tests.batch.contract import GONE, Contract, start_agent
from tests.batch.direct_trial import offline_ce, run_one_and_kill_one
from tests.support.batch import PYTHON, REAL, over_ssh, real_system
from tests.support.cluster import Cluster, until

pytestmark = REAL

KILLED_AGENT = """
import os, signal, sys
from pathlib import Path
from dirac_wms.agents.batch import drmaa
from dirac_wms.agents.batch.drmaa import session
from dirac_wms.agents.batch.base import BatchJob
from dirac_wms.agents.settings import CeSettings

system = drmaa.System(CeSettings(type="drmaa", directives=["-h"]))
system.check_access()
# The request has gone, and its answer is about to be awaited.
session.select.poll = lambda: os.kill(os.getpid(), signal.SIGKILL)
system.submit(BatchJob(name=sys.argv[1], folder=Path(sys.argv[2]), body="true"))
"""


@pytest.fixture(scope="module")
def sge():
    with real_system("gridengine") as system:
        yield system


def details(sge, job):
    return dict(re.findall(r"^(\w[\w ]*): +(.*)$", sge.run("qstat", "-j", job.batch_id), re.MULTILINE))


@contextlib.contextmanager
def queue_with(sge, attribute, value, usual):
    sge.run("qconf", "-rattr", "queue", attribute, value, "main")
    try:
        yield
    finally:
        sge.run("qconf", "-rattr", "queue", attribute, usual, "main")


def await_end(system, job):
    return until(lambda: [it for it in system.events() if it.batch_id == job.batch_id], "its record")[0]


class OnGridEngine(Contract):
    previewed = ("-pe smp 3", "-l h_vmem=234M", "-l gpu=1", "-l h_rt=7200", "-q short", "-A physics")

    def test_the_qmaster_has_the_resources(self, sge, ce, bench_for):
        bench = bench_for({**ce, "queue": "main", "account": "physics", "directives": ["-h", "-p -7"]})
        job = bench.submit(bench.job(cores=3, memory_mb=700, gpus=1, seconds=7200))
        found = details(sge, job)
        assert set(found["hard resource_list"].split(",")) == {"h_vmem=234M", "gpu=1", "h_rt=7200"}
        assert found["parallel environment"] == "smp range: 3"
        assert [found[it] for it in ("hard_queue_list", "account", "priority")] == ["main", "physics", "-7"]
        (held,) = bench.system.status([job])
        assert (held.state, held.stuck) == (State.QUEUED, True)

    def test_a_body_holds_no_directives_and_cannot_requeue_itself(self, ce, bench_for):
        bench = bench_for(ce)
        job = bench.submit(bench.job("cat <<'END'\n#$ -q nowhere\n  #$ -h\nEND\nexit 99"))
        bench.await_state(job, *GONE)
        assert bench.system.fetch_log(job) == "#$ -q nowhere\n  #$ -h\n"

    def test_a_job_in_the_error_state_ends_and_is_deleted(self, sge, ce, bench_for):
        bench = bench_for({**ce, "directives": ["-i /absent/input"]})
        job = bench.submit(bench.job())
        ended = bench.await_state(job, *GONE)
        assert (ended.state, ended.exit_code) == (State.ENDED, None)
        assert self.error_reason in ended.reason
        until(lambda: job.name not in sge.run("qstat", "-xml", "-u", "*"), "its deletion")


class TestSge(OnGridEngine):
    commands = ("qsub", "qstat")
    keeps_exit_code = False
    error_reason = "/absent/input"

    @pytest.fixture
    def ce(self, sge, sshd):
        return over_ssh(sge.settings(type="sge"), sshd)

    def test_the_load_counts_waiting_jobs_and_slots(self, ce, bench_for):
        bench = bench_for({**ce, "queue": "main"})
        bench.submit(bench.job(cores=17))
        load = bench.system.load()
        assert (load.queued, load.total_cpus) == (1, 16)

    def test_it_knows_the_queues_time_limit(self, sge, ce, bench_for):
        system = bench_for(ce).system
        for limit, seconds in [("0:30:05", 1805), ("50:00:00", 180_000), ("INFINITY", 0)]:
            sge.run("qconf", "-mattr", "queue", "h_rt", limit, "main")
            assert system.longest_seconds() == seconds
        with queue_with(sge, "s_rt", "1:00:00", "INFINITY"):
            assert system.longest_seconds() == 3600

    def test_it_knows_the_largest_job_even_while_its_gpus_are_taken(self, sge, ce, bench_for):
        bench = bench_for(ce)
        bench.await_state(bench.submit(bench.job("sleep 600", gpus=2)), State.RUNNING)
        node, installed_mb = (
            bench.system.largest_node(),
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 20,
        )
        assert node == {"cores": 16, "memory_mb": pytest.approx(installed_mb, 0.01), "disk_mb": 0, "gpus": 2}
        plain = bench_for({**ce, "options": {"parallel_environment": "absent", "gpu_resource": "absent"}})
        with queue_with(sge, "h_vmem", "100M", "INFINITY"):
            assert bench.system.largest_node()["memory_mb"] == 1600
            assert plain.system.largest_node() == {"cores": 1, "memory_mb": 100, "disk_mb": 0, "gpus": 0}

    def test_a_job_that_no_queue_can_run_is_stuck_and_one_that_waits_is_not(self, ce, bench_for):
        bench = bench_for({**ce, "options": {"memory_resource": "mem_free"}})
        bench.await_state(bench.submit(bench.job("sleep 600", cores=16)), State.RUNNING)
        jobs = [bench.submit(bench.job(**needs)) for needs in ({"cores": 17}, {"cores": 2, "memory_mb": 10})]
        bench.system.status(jobs)
        wide, usual = bench.system.status(jobs)
        assert [(it.state, it.stuck) for it in (wide, usual)] == [(State.QUEUED, True), (State.QUEUED, False)]
        assert 'cannot run in PE "smp"' in wide.reason

    def test_strangers_jobs_count_only_if_they_wait_for_slots(self, sge, ce, bench_for):
        bench, jobs = bench_for(ce), []
        try:
            for _ in range(6):
                late = ("-a", "209901010000")
                jobs += sge.run("qsub", "-terse", "-b", "y", "-o", "/dev/null", *late, "true").split()
            until(lambda: bench.system.load() == Load(0, 16), "the slots to be idle")
            bench.await_state(bench.submit(bench.job("sleep 600", cores=16)), State.RUNNING)
            assert bench.system.load() == Load(6, 16)
        finally:
            sge.run("qdel", *jobs)

    def test_a_resource_is_divided_if_it_is_counted_for_each_slot(self, sge, ce, bench_for, tmp_path):
        added = "gpu_each ge INT <= YES YES 0 0\nmem_once mo MEMORY <= YES JOB 0 0\n"
        (tmp_path / "complexes").write_text(sge.run("qconf", "-sc") + added)
        sge.run("qconf", "-Mc", tmp_path / "complexes")
        bench = bench_for({**ce, "options": {"gpu_resource": "gpu_each", "memory_resource": "mem_once"}})
        script = bench.system.preview(bench.job(cores=2, gpus=2, memory_mb=800))
        assert {"#$ -l gpu_each=1", "#$ -l mem_once=800M"} < set(script.splitlines())

    def test_a_group_of_nodes_reaches_the_qmaster(self, sge, ce, bench_for):
        options = {"node_environment": "mpi-{processes}", "gpus_per_slot": True}
        types = {"Intel": {"nodes": 4, "cores": 2, "selector": "arch=lx-amd64"}}
        bench = bench_for({**ce, "options": options, "node_types": types})
        group = {"type": "intel", "nodes": 3, "processes": 2}
        found = details(sge, bench.submit(bench.job(cores=6, memory_mb=800, gpus=1, node_groups=(group,))))
        assert found["parallel environment"] == "mpi-2 range: 6"
        assert {"arch=lx-amd64", "h_vmem=400M", "gpu=0.5"} < set(found["hard resource_list"].split(","))

    def test_accounting_is_followed_through_rotation(self, sge, ce, bench_for):
        bench, accounting = bench_for(ce), sge.folder / "default/common/accounting"
        bench.system.events()
        assert await_end(bench.system, bench.submit(bench.job("exit 2"))).exit_code == 2
        unread = bench.submit(bench.job("exit 3"))
        until(lambda: unread.name in accounting.read_text(), "its record")
        accounting.rename(f"{accounting}.0")
        later = bench.submit(bench.job("exit 4"))
        until(lambda: accounting.exists() and later.name in accounting.read_text(), "a new file")
        found = {it.batch_id: it.exit_code for it in bench.system.events()}
        assert (found[unread.batch_id], found[later.batch_id]) == (3, 4)

    def test_a_deleted_job_gets_term_and_is_no_success(self, ce, bench_for):
        bench = bench_for(ce)
        bench.system.events()
        job = bench.submit(bench.job("trap 'echo TERM; exit 0' TERM; echo ready; sleep 600 & wait"))
        until(lambda: bench.system.fetch_log(job), "its start")
        bench.system.cancel([job])
        assert await_end(bench.system, job).exit_code is None
        assert bench.system.fetch_log(job) == "ready\nTERM\n"


class TestDrmaa(OnGridEngine):
    error_reason = "aborted"

    @pytest.fixture
    def ce(self, sge):
        return {"type": "drmaa", "environment": sge.environment, "python": PYTHON}

    @pytest.fixture
    def unreachable(self, ce, tmp_path):
        return {**ce, "environment": {**ce["environment"], "SGE_ROOT": str(tmp_path)}}

    @pytest.fixture
    def hanging(self, sge, ce):
        qmaster = int((sge.folder / "pids/qmaster").read_text().split()[0])
        os.kill(qmaster, signal.SIGSTOP)
        yield ce
        os.kill(qmaster, signal.SIGCONT)

    def test_a_job_is_adopted_from_an_agent_killed_while_submitting(self, sge, ce, bench_for):
        bench = bench_for(ce)
        job = bench.job()
        agent = [sys.executable, "-c", KILLED_AGENT, job.name, job.folder]
        assert subprocess.run(agent, env=os.environ | sge.environment).returncode == -signal.SIGKILL
        found = bench.await_state(job.ref(), State.QUEUED, *GONE)
        assert details(sge, found)["job_name"] == job.name
        sge.run("qrls", found.batch_id)
        assert bench.await_state(job.ref(found.batch_id), *GONE).exit_code == 0


@pytest.mark.e2e
@pytest.mark.parametrize("kind", ["sge", "drmaa"])
def test_direct_mode(sge, tmp_path, kind):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        spool, user = sge.folder / f"spool-{kind}", sge.user if kind == "sge" else "root"
        mapped = {"account_map": str(cluster.write("map", f"ana {user}\n"))} if kind == "sge" else {}
        start_agent(cluster, offline_ce(sge, type=kind, spool=str(spool), **mapped))
        run_one_and_kill_one(cluster, spool, user, {"DIRAC_WMS_TOKEN": cluster.client.create_token("ana")})
