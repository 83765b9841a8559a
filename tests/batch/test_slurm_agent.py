"""A real agent and server in front of a real Slurm, with things going wrong."""

import os
import shutil

import pytest

from tests.batch.contract import start_agent
from tests.support.batch import REAL
from tests.support.cluster import until

pytestmark = [*REAL, pytest.mark.e2e]

TRUE = 'Executable = "/bin/true";'


def ce(slurm, **changes):
    return slurm.settings(type="slurm", poll_seconds=0.3, **changes)


def queued(slurm):
    return sorted(slurm.run("squeue", "-h", "--format=%i").split())


def reasons(cluster):
    return {each["Name"]: each["Reason"] for site in cluster.client.sites() for each in site["CEs"]}


def shadowed(slurm, cluster, command, script):
    """Settings with a script in place of one command. They submit as root, so only to `closed`."""
    folder = cluster.write(f"{command}/{command}", f"#!/bin/sh\n{script}\n").parent
    environment = {**slurm.environment, "PATH": f"{folder}:{os.environ['PATH']}"}
    return {"run_as": "", "work_folder": "", "queue": "closed", "environment": environment}


def test_pilots_follow_the_demand_and_outlive_their_agent(slurm, cluster):
    wide = ce(slurm, queue="closed", slots=36)
    # The queue's limit is three hours.
    too_long = cluster.submit(f"{TRUE} WallTime = 20000;")
    campaign = cluster.submit(f"{TRUE} Parameters = 110;")
    agent = start_agent(cluster, wide)
    four = until(lambda: len(ids := queued(slurm)) >= 4 and ids, "four pilots")
    until(lambda: all(each["BatchID"] for each in cluster.client.pilots()), "their ids")
    agent.terminate()
    assert (agent.wait(), queued(slurm)) == (0, four)

    start_agent(cluster, wide)
    cluster.client.kill(campaign)
    until(lambda: not queued(slurm), "the pilots to be cancelled")
    until(lambda: not any((cluster.folder / "agent/pilots").iterdir()), "their records to go")
    assert ["no longer needed" in each["Reason"] for each in cluster.client.pilots()] == [True] * 4
    assert cluster.job(too_long)["Status"] == "Waiting"


def test_a_default_ce_sizes_its_pilots_for_the_jobs_and_says_which_no_node_holds(slurm, cluster):
    def asked():
        return set(slurm.run("squeue", "-h", "--format=%C:%m").split())

    start_agent(cluster, ce(slurm))
    until(lambda: reasons(cluster).get("slurm") == "", "the CE to be available")
    cluster.write("huge.jdl", f"{TRUE} Memory = 20000;")
    submitted = cluster.cli("submit", "huge.jdl")
    assert "needs 20000 MB of memory, and there are 16000" in submitted.stderr
    wide = cluster.submit(cluster.script_job("true", "NumberOfProcessors = 2; Memory = 2500;"))
    assert cluster.await_state(wide, "Outputready")["Attempts"] == 1
    assert asked() == {"2:3G"}
    huge = int(submitted.stdout.split()[-1])
    assert "needs 20000 MB of memory, and there are 16000" in cluster.cli("why", huge).stdout
    assert (cluster.job(huge)["Attempts"], len(cluster.client.pilots())) == (0, 1)


def test_a_size_that_slurm_will_not_start_is_explained_and_holds_up_no_other(slurm, cluster):
    # One type of node has the cores, and the other has the GPUs.
    odd = cluster.submit(f"{TRUE} NumberOfProcessors = 32; GPUs = 1;")
    start_agent(cluster, ce(slurm, queue="nodes"))
    words = "won't start a pilot of 32 cores, 1 GPU"
    why = until(lambda: words in (said := cluster.cli("why", odd).stdout) and said, "the reason")
    assert "configuration is not available" in why
    cluster.await_state(cluster.submit(f"{TRUE} GPUs = 1;"), "Outputready")
    cluster.await_state(cluster.submit(TRUE), "Outputready")


def test_sizes_take_turns_in_a_short_queue_and_direct_mode_knows_the_largest_node(slurm, cluster):
    def waiting():
        return cluster.client.jobs(status="Waiting")

    for cores in (1, 4):
        cluster.submit(f'{TRUE} Parameters = 9; NumberOfProcessors = {cores}; CEName = "here/slurm";')
    # An agent that saw only the first campaign would rightly fill the queue for it.
    until(lambda: sum(bool(job.get("ParentID")) for job in waiting()) == 18, "both to be split")
    direct = ce(slurm, name="direct", mode="direct", run_as="", work_folder="", queue="closed")
    start_agent(cluster, ce(slurm, queue="closed", max_queued_pilots=2), direct)
    until(lambda: len(queued(slurm)) >= 2 and reasons(cluster)["direct"] == "", "pilots")
    pilots = [each for each in cluster.client.pilots() if each["CE"] == "slurm"]
    assert sorted(each["Cores"] for each in pilots[-2:]) == [1, 4]
    (site,) = cluster.client.sites()
    assert [(each["Cores"], each["MemoryMB"], each["GPUs"]) for each in site["CEs"]] == [(36, 16000, 2)] * 2


def test_an_agent_killed_before_it_records_a_submission_does_not_repeat_it(slurm, cluster):
    cluster.submit(TRUE)
    script = f'{shutil.which("sbatch")} "$@"; kill -KILL $PPID'
    start_agent(cluster, ce(slurm, **shadowed(slurm, cluster, "sbatch", script))).wait()
    (batch_id,) = queued(slurm)
    assert [each["BatchID"] for each in cluster.client.pilots()] == [""]
    start_agent(cluster, ce(slurm, run_as="", work_folder="", queue="closed"))
    until(lambda: cluster.client.pilots()[-1]["BatchID"] == batch_id, "it to be found")
    until(lambda: reasons(cluster)["slurm"] == "", "the CE to be available")
    assert (len(cluster.client.pilots()), queued(slurm)) == (1, [batch_id])


def test_broken_ces_say_why_and_the_one_that_heals_runs_the_job(slurm, cluster):
    healed = slurm.folder / "healed"
    start_agent(
        cluster,
        ce(
            slurm,
            name="hanging",
            command_timeout_seconds=600,
            **shadowed(slurm, cluster, "squeue", "sleep 600"),
        ),
        ce(slurm, name="missing", environment={"PATH": "/nowhere"}),
        ce(slurm, name="refused", queue="nowhere"),
        ce(slurm, name="dying", setup=f"[ -e {healed} ] || {{ echo no such module; exit 1; }}"),
    )
    job = cluster.submit(TRUE)
    expected = {
        "hanging": "hasn't answered",
        "missing": "can't run scontrol",
        "refused": "invalid partition specified: nowhere",
        "dying": "no such module",
    }
    for name, words in expected.items():
        until(lambda: words in reasons(cluster).get(name, ""), f"{name} to say {words!r}")  # noqa: B023
    healed.touch()
    assert cluster.await_state(job, "Outputready")["Attempts"] == 1


def test_payloads_get_what_the_setup_script_changes_and_no_more(slurm, cluster):
    start_agent(cluster, ce(slurm, setup="export LD_LIBRARY_PATH='/opt/my lib'"))
    job = cluster.submit('Executable = "/usr/bin/env";')
    cluster.cli("wait", job)
    variables = cluster.output(job).splitlines()
    assert "LD_LIBRARY_PATH=/opt/my lib" in variables
    assert [line for line in variables if line.startswith(("SLURM", "DIRAC_WMS_BEFORE"))] == []
