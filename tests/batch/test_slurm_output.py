"""What the Slurm adapter makes of output that a healthy cluster doesn't give."""

import pytest

from dirac_wms.agents.batch.base import BatchJob, State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings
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
def job(tmp_path):
    return BatchJob(name="ours", folder=tmp_path, body="true")


def test_the_id_is_found_among_banners(saying, job):
    assert saying("42 hours left\nSubmitted batch job 77 on cluster c1\nCall 555\n").submit(job) == "77"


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


def test_a_cancel_fails_only_for_a_job_that_may_be_there(saying, job):
    saying("", "scancel: error: Kill job error on job id 7: Invalid job id specified", 1).cancel(
        [job.ref("7")]
    )
    with pytest.raises(BatchError, match="denied"):
        saying("", "scancel: error: Access/permission denied", 1).cancel([job.ref("7")])


def test_a_jobs_own_words_never_become_a_directive(saying, tmp_path):
    group = {"type": "x\n#SBATCH --uid=0", "nodes": 1, "processes": 1}
    with pytest.raises(Rejected, match="no node type"):
        saying().preview(BatchJob(name="ours", folder=tmp_path, body="true", node_groups=(group,)))
    with pytest.raises(Rejected, match="one line"):
        saying().preview(BatchJob(name="ours", folder=tmp_path / "a\nb", body="true"))


def test_one_listing_gives_the_status_and_the_queues_length(tmp_path):
    slurm = Canned(tmp_path, "slurm")
    waits = ("Priority|long", "Resources|short,long", "Priority|longer", "JobHeldUser|long")
    slurm.answer("squeue", "".join(f"{n}|PENDING|0|x|{rest}|\n" for n, rest in enumerate(waits)))
    slurm.answer("sbatch", "Submitted batch job 9")
    system = slurm.system(queue="long", total_cpus=10)
    assert system.status(slurm.refs("1"))[0].state is State.QUEUED
    assert (system.load().queued, slurm.calls()) == (2, ["squeue"])
    # A count is used once, and not after a submission.
    system.load()
    system.status(slurm.refs("1"))
    system.submit(slurm.job())
    system.load()
    assert slurm.calls() == ["squeue"] * 3 + ["sbatch", "squeue"]
