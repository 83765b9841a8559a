"""The contract, against the stand-ins, and for Torque against Slurm's imitation of it too."""

import pytest

from dirac_wms.agents.batch.base import State
from tests.batch.contract import Contract
from tests.batch.documented.bench import example, stand_in
from tests.support.batch import REAL, real_system


class StandInContract(Contract):
    @pytest.fixture
    def ce(self, tmp_path):
        options = example(self.kind)[0].options if self.kind == "custom" else {}
        with stand_in(self.kind, tmp_path / "site") as site:
            if self.keeps_exit_code:
                site.switch_on("history")
            site.switch_on("banner")
            yield {"type": self.kind, "environment": site.environment, "options": options}


class TestPbs(StandInContract):
    kind = "pbs"
    commands = ("qsub", "qstat")
    previewed = ("select=1:ncpus=3:mem=700mb:ngpus=1", "walltime=02:00:00", "-q short", "-A physics")
    refusal = "Unknown queue"


class TestTorque(TestPbs):
    kind = "torque"
    previewed = ("nodes=1:ppn=3:gpus=1", "mem=700mb", "walltime=02:00:00", "-q short", "-A physics")


class TestLsf(StandInContract):
    kind = "lsf"
    commands = ("bsub", "bjobs")
    previewed = ("-n 3", "-M 700MB", '-gpu "num=1"', "-W 2:00", "-q short", "-P physics")


class TestCustom(TestLsf):
    kind = "custom"
    previewed = ("-n 3", "-M 700MB", "-gpu num=1", "-W 120", "-q short", "-P physics")


class TestLoadLeveler(StandInContract):
    kind = "loadleveler"
    commands = ("llsubmit", "llq")
    previewed = ("Cpus(3)", "Memory(700 mb)", "GPUs(1)", "02:00:00", "class = short", "account_no = physics")
    keeps_exit_code = False


class TestBqs(StandInContract):
    kind = "bqs"
    commands = ("qsub", "qjob")
    placement = (("queue", "short"),)
    previewed = ("-l M=700MB", "-l T=252000", "-l proc=3,machine=1", "-q short")
    keeps_exit_code = False


@pytest.fixture(scope="module")
def slurm():
    with real_system("torque") as system:
        yield system


class TestTorqueOnSlurm(Contract):
    pytestmark = REAL
    commands = TestTorque.commands
    previewed = TestTorque.previewed
    keeps_exit_code = False

    @pytest.fixture
    def ce(self, slurm):
        return slurm.settings(type="torque")

    def test_slurm_understands_the_resources(self, ce, slurm, bench_for):
        bench = bench_for(ce | {"queue": "closed", "account": "physics"})
        job = bench.submit(bench.job(cores=3, memory_mb=700, seconds=7200))
        shown = set(slurm.run("scontrol", "show", "job", job.batch_id).split())
        assert {"NumCPUs=3", "MinMemoryNode=700M", "TimeLimit=02:00:00", "Requeue=0"} <= shown
        assert {"Partition=closed", "Account=physics", f"JobName={job.name}"} <= shown
        assert bench.system.status([job])[0].state is State.QUEUED
        cpus = sum(
            map(
                int,
                slurm.run("sinfo", "--Node", "--partition=main,nodes", "--noheader", "--format=%c").split(),
            )
        )
        assert (bench.system.load().queued, bench.system.load().total_cpus) == (1, cpus)
