"""What the Slurm adapter makes of output that a healthy cluster doesn't give."""

import pytest

from dirac_wms.agents.batch.base import BatchJob, State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from tests.batch.canned import Canned


@pytest.fixture
def saying(tmp_path):
    def make(stdout="", stderr="", code=0):
        (tmp_path / "out").write_text(stdout)
        (tmp_path / "err").write_text(stderr)
        for name in ("sbatch", "squeue", "scancel"):
            (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}; cat out; cat err >&2; exit {code}\n")
            (tmp_path / name).chmod(0o755)
        return open_system(CeSettings(type="slurm", environment={"PATH": f"{tmp_path}:/usr/bin:/bin"}))

    return make


@pytest.fixture
def slurm(tmp_path):
    return Canned(tmp_path, "slurm")


@pytest.fixture
def job(tmp_path):
    return BatchJob(name="ours", folder=tmp_path, body="true")


def test_the_id_is_found_among_banners(saying, job):
    assert saying("42 hours left\nSubmitted batch job 77 on cluster c1\nCall 555\n").submit(job) == "77@c1"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (
            ("", "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation", 1),
            Uncertain,
        ),
        (("Welcome to node 12", "", 0), Uncertain),
        (("", "sbatch: error: Batch job submission failed: Invalid qos specification", 1), Rejected),
    ],
)
def test_only_a_plain_refusal_is_certain(saying, job, reply, kind):
    with pytest.raises(kind, match=reply[0] or reply[1]):
        saying(*reply).submit(job)


@pytest.mark.parametrize(
    ("rows", "state", "exit_code"),
    [
        ("Maintenance on 7 May\n7|RUNNING|0|ours|None|main|", State.RUNNING, None),
        ("7|HIBERNATING|0|ours|None|main|", State.UNKNOWN, None),
        ("7|FAILED|3:0|ours|NonZeroExitCode|main|", State.ENDED, 3),
        ("7|FAILED|9|ours|JobLaunchFailure|main|", State.ENDED, None),
        ("7+0|RUNNING|0|ours|None|main|\n7+1|COMPLETED|0|ours|None|main|", State.RUNNING, None),
        ("7|RUNNING|0|theirs|None|main|", State.MISSING, None),
        ("7|REVOKED|0|ours|None|main|", State.UNKNOWN, None),
        ("7|COMPLETED|0|ours|None|main|\n7|REVOKED|0|ours|None|main|", State.ENDED, 0),
        ("77|RUNNING|0|a|b|None|main|", State.MISSING, None),
    ],
)
def test_a_listing(saying, job, rows, state, exit_code):
    (status,) = saying(rows).status([job.ref("7")])
    assert (status.state, status.exit_code) == (state, exit_code)


@pytest.mark.parametrize(
    "reply", [("", "Unable to contact slurm controller", 1), ("", "squeue: error: Invalid user: a"), ("7|R",)]
)
def test_a_bad_listing_is_not_an_empty_one(saying, job, reply):
    with pytest.raises(BatchError):
        saying(*reply).status([job.ref("7")])


def test_a_cancel_fails_only_for_a_job_that_may_be_there(slurm):
    slurm.answer("squeue", "7|RUNNING|0|dw0|None|main|")
    slurm.answer("scancel", "", "scancel: error: Kill job error on job id 7: Invalid job id specified", 1)
    slurm.system().cancel(slurm.refs("7"))
    slurm.answer("scancel", "", "scancel: error: Access/permission denied", 1)
    with pytest.raises(BatchError, match="denied"):
        slurm.system().cancel(slurm.refs("7"))


def test_nothing_is_cancelled_unless_its_name_has_been_seen(slurm):
    slurm.answer("scancel")
    slurm.answer("squeue", "7|RUNNING|0|thesis|None|main|")
    slurm.system().cancel(slurm.refs("7"))
    slurm.answer("squeue", "", "Unable to contact slurm controller", 1)
    with pytest.raises(BatchError, match="Unable to contact"):
        slurm.system().cancel(slurm.refs("7"))
    assert slurm.calls() == ["squeue", "squeue"]


def test_a_jobs_own_words_never_become_a_directive(saying, tmp_path):
    group = {"type": "x\n#SBATCH --uid=0", "nodes": 1, "processes": 1}
    with pytest.raises(Rejected, match="no node type"):
        saying().preview(BatchJob(name="ours", folder=tmp_path, body="true", node_groups=(group,)))
    with pytest.raises(Rejected, match="one line"):
        saying().preview(BatchJob(name="ours", folder=tmp_path / "a\nb", body="true"))


def test_one_listing_gives_the_status_and_the_queues_length(slurm):
    waits = ("Priority|long", "Resources|short,long", "Priority|longer", "JobHeldUser|long")
    slurm.answer("squeue", "".join(f"{n}|PENDING|0|dw{n}|{rest}|\n" for n, rest in enumerate(waits)))
    slurm.answer("sbatch", "Submitted batch job 9")
    system = slurm.system(queue="long", total_cpus=10)
    assert system.status(slurm.refs("0"))[0].state is State.QUEUED
    assert (system.load().queued, slurm.calls()) == (2, ["squeue"])
    # A count is used once, and not after a submission.
    system.load()
    system.status(slurm.refs("0"))
    system.submit(slurm.job())
    system.load()
    assert slurm.calls() == ["squeue"] * 3 + ["sbatch", "squeue"]


FOR_CPUS = (
    *("Resources", "Priority", "None"),
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
)
PASSING = (
    *("JobArrayTaskLimit", "QOSMaxJobsPerUserLimit", "QOSMaxCpuPerUserLimit", "MaxCpuPerAccount", "Licenses"),
    *("AssocGrpCpuLimit", "AssocGrpCPURunMinutesLimit", "AssocMaxJobsLimit", "QOSGrpGRES", "Dependency"),
    *("BeginTime", "Reservation", "PartitionDown", "QOSUsageThreshold", "AReasonOfNextYear"),
    "ReqNodeNotAvail, Reserved for maintenance",
)
LASTING = (
    *("QOSMaxWallDurationPerJobLimit", "AssocMaxWallDurationPerJobLimit", "PartitionTimeLimit", "QOSMinGRES"),
    *("QOSMaxMemoryPerNode", "AssocMaxCpuMinutesPerJobLimit", "AssocGrpBillingMinutes", "MaxMemPerLimit"),
    *("PartitionConfig", "PartitionInactive", "BadConstraints", "InvalidQOS", "AccountNotAllowed"),
    *("JobHeldUser", "JobHoldMaxRequeue", "DependencyNeverSatisfied", "launch failed requeued held"),
    "Job's QOS not permitted to use this partition (main allows a not b)",
)


def test_each_reason_is_for_cpus_or_passes_or_lasts(slurm):
    system, found = slurm.system(queue="main", total_cpus=2000), {}
    for reason in (*FOR_CPUS, *PASSING, *LASTING):
        rows = [f"{n}|PENDING|0|{'theirs' if n else 'dw0'}|{reason}|main|" for n in range(991)]
        slurm.answer("squeue", "\n".join(rows))
        found[reason] = system.status(slurm.refs("0"))[0].stuck, system.load().queued
    expected = {FOR_CPUS: (False, 991), PASSING: (False, 1), LASTING: (True, 0)}
    assert found == {reason: right for reasons, right in expected.items() for reason in reasons}


@pytest.mark.parametrize(
    ("tasks", "count"),
    [("4", 1), ("[1-1000000]", 10**6), ("[1-1000000%10]", 10), ("[0-8:2,20,30-31]", 8), ("[1,3,500-5", 3)],
)
def test_an_array_counts_for_the_tasks_that_could_start(slurm, tasks, count):
    slurm.answer("squeue", f"5_{tasks}|PENDING|0|theirs|Resources|main|")
    assert slurm.system(queue="main").count_queued() == count


@pytest.mark.parametrize(
    "given",
    [
        {"directives": ["--partition=long", "--account=a", "--time=1-2", "--mem=2G", "--gres=gpu:2", "-c4"]},
        {"directives": ["-p long -Aa -t 26:00:00 # a day and more", "--mem 2048 -G 2 --cpus-per-t=4"]},
        {
            "slots": 4,
            "directives": ["-p short", "--gpus-per-node=a100:2"],
            "environment": {
                "SBATCH_PARTITION": "long",
                "SBATCH_ACCOUNT": "a",
                "SBATCH_TIMELIMIT": "1560",
                "SBATCH_MEM_PER_NODE": "2g",
            },
        },
    ],
)
def test_directives_and_variables_count_as_settings(slurm, given):
    it = slurm.system(queue="other", lifetime_seconds=60, **given).settings
    assert (it.queue, it.account, it.lifetime_seconds) == ("long", "a", 26 * 3600)
    assert (it.slots, it.memory_mb, it.gpus) == (4, 2048, 2)


@pytest.mark.parametrize(
    ("directives", "needs", "asked"),
    [
        (["-t 600 --nice=5"], {"seconds": 60}, ["--time=1", "--nice=5"]),
        (["--mem-per-cpu=1G"], {"memory_mb": 6000}, ["--mem-per-cpu=3000M"]),
        (["--mem-per-cpu=1G"], {"memory_mb": 100}, ["--mem-per-cpu=1024M"]),
        (["--mem=0", "--parsable"], {"memory_mb": 100}, ["--mem=0"]),
        (["--gres=ssd:9,gpu:a100:1"], {"gpus": 2}, ["--gres=gpu:a100:2,ssd:9"]),
        (["--gpus=1", "--mem=1G"], {}, ["--mem=1G", "--gpus=1"]),
    ],
)
def test_a_jobs_sizes_take_the_form_of_the_sites_directives(slurm, directives, needs, asked):
    lines = slurm.system(directives=directives).directives(slurm.job(cores=2, **needs))
    assert sorted(lines[:-5]) == sorted(["--nodes=1", "--ntasks=1", "--cpus-per-task=2", *asked])


@pytest.mark.parametrize(
    "directive", ["--array=1-9", "-W", "--time=soon", "--mem=1G --mem-per-cpu=1G", "-p", "-c 0", "-p 'a"]
)
def test_a_directive_that_cannot_work_is_refused(slurm, directive):
    with pytest.raises(BadInput, match="CE slurm: "):
        slurm.system(directives=[directive])


def test_the_largest_node_is_what_a_job_can_have_of_it(slurm):
    shown = {
        "config": "MaxMemPerCPU = 2000",
        "partition": "PartitionName=gpu Default=NO MaxCPUsPerNode=UNLIMITED MaxMemPerNode=UNLIMITED\n"
        "PartitionName=half Default=NO MaxCPUsPerNode=10 MaxMemPerNode=900000\n"
        "PartitionName=bare Default=YES",
        "node": "NodeName=a CPUEfctv=60 CPUTot=64 AvailableFeatures=x,y RealMemory=500000 MemSpecLimit=4000 "
        "Gres=gpu:a100:2(S:0,1),gpu:t4:4,mps:9 Partitions=gpu,half Reason=CPUEfctv=999\n"
        "NodeName=b CPUTot=8 AvailableFeatures=y Gres=(null) RealMemory=1 Partitions=bare,gpu",
    }
    slurm.answer("scontrol")
    for what, text in shown.items():
        (slurm.folder / what).write_text(text)
    (slurm.folder / "bin/scontrol").write_text(f'#!/bin/sh\nfor last; do :; done; cat "{slurm.folder}/$last"')

    def largest(*directives):
        found = slurm.system(directives=list(directives)).largest_node()
        return found and (found["cores"], found["memory_mb"], found["gpus"])

    assert largest() == (8, 0, 0)
    assert largest("-p gpu") == (60, 120000, 6)
    assert largest("-p half --gres=gpu:a100") == (10, 496000, 2)
    assert largest("-C x&y") is None
