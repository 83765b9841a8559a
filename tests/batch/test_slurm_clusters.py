"""Slurm as large sites run it: with limits in slurmdbd, several clusters, and other people's jobs."""

import os
import shutil
from dataclasses import replace

import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.core.pilot_sizes import Size, wall_within
from tests.batch.contract import GONE, Bench, start_agent
from tests.support.batch import REAL, real_system
from tests.support.cluster import Cluster, until

pytestmark = REAL

SLEEP = "exec sleep 600"


@pytest.fixture(scope="module")
def slurm():
    with real_system("slurm-clusters") as system:
        yield system


@pytest.fixture(autouse=True)
def empty_queues(slurm):
    yield
    for name in ("home", "other"):
        slurm.run("scancel", f"--clusters={name}", "--partition=main")
    until(lambda: not slurm.run("squeue", "-hM", "home,other"), "empty queues")


@pytest.fixture
def bench_for(slurm, tmp_path):
    benches = []
    yield lambda **ce: benches.append(Bench(slurm.settings(type="slurm", **ce), tmp_path)) or benches[-1]
    for bench in benches:
        bench.close()


def manage(slurm, command):
    slurm.run("sacctmgr", "-i", *command.split())


def add_qos(slurm, name, limits):
    manage(slurm, f"add qos {name} {limits}")
    manage(slurm, f"modify user {slurm.user},root set qos+={name}")


def strangers_job(slurm, *options):
    return slurm.run("sbatch", "--parsable", "--output=/dev/null", f"--wrap={SLEEP}", *options).strip()


def shown(slurm, column, *options):
    return slurm.run("squeue", "-h", f"--format={column}", *options).split()


def test_a_job_on_another_cluster_is_followed_there_and_its_namesake_here_is_left_alone(slurm, bench_for):
    bench = bench_for(directives=["-M other"])
    ours = bench.submit(bench.job(SLEEP))
    number, _, cluster = ours.batch_id.partition("@")
    while int(theirs := strangers_job(slurm, "--hold")) < int(number):
        pass
    assert (theirs, cluster) == (number, "other")
    assert (bench.system.load().total_cpus, bench.system.longest_seconds()) == (8, 5 * 3600)
    assert bench.system.largest_node()["memory_mb"] == 8000
    bench.await_state(ours, State.RUNNING)
    # It had lost the reply, or is of a release that kept only the number.
    for batch_id in ("", number):
        ref = replace(ours, batch_id=batch_id)
        assert bench.system.status([ref])[0].batch_id == ours.batch_id

    later = bench_for()
    assert later.system.status([ours])[0].state is State.RUNNING
    later.system.cancel([ours])
    later.await_state(ours, *GONE)
    assert shown(slurm, "%T", f"--jobs={theirs}") == ["PENDING"]


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_the_accounts_own_variables_neither_hide_a_job_nor_change_its_time(
    slurm, bench_for, tmp_path, monkeypatch, variable
):
    with monkeypatch.context() as profile:
        hiding = {"SQUEUE_PARTITION": "none", "SCANCEL_NAME": "none", "SBATCH_TIMELIMIT": "1"}
        for name, value in {variable: "other", **hiding}.items():
            profile.setenv(name, value)
        bench = bench_for(run_as="", work_folder="", directives=["--hold"])
        job = bench.submit(bench.job(seconds=600))
        assert job.batch_id.endswith("@other") and bench.system.load().total_cpus == 8
        assert bench.system.status([job])[0].stuck
        bench.system.cancel([job])
        bench.await_state(job, *GONE)
    assert shown(slurm, "%T,%l", "-Mother", "--states=all", f"--name={job.name}") == ["CANCELLED,10:00"]


def test_of_a_list_of_clusters_each_job_goes_to_one(bench_for):
    assert bench_for(directives=["--clusters=all"]).system.count_cpus() == 12
    bench = bench_for(directives=["--clusters=home,other"])
    job = bench.submit(bench.job(SLEEP, cores=6))
    assert job.batch_id.endswith("@other")
    assert bench.system.count_cpus() == 12
    bench.await_state(job, State.RUNNING)
    bench.system.cancel([job])
    bench.await_state(job, *GONE)


def test_only_the_strangers_who_wait_for_cpus_count(slurm, bench_for):
    add_qos(slurm, "brief", "MaxWall=10")
    strangers_job(slurm, "--array=1-1000000%1")
    strangers_job(slurm, "--qos=brief", "--time=60")
    strangers_job(slurm, "--time=2-0")
    reasons = {"None", "JobArrayTaskLimit", "QOSMaxWallDurationPerJobLimit", "PartitionTimeLimit"}
    until(lambda: set(shown(slurm, "%r")) == reasons, "Slurm's reasons")
    system = bench_for(run_as="").system
    assert system.load().queued == 0
    assert len(system.runner.ask(system.status_commands([])[0].words)) < 5000
    strangers_job(slurm, "--array=1-500", "--cpus-per-task=4")
    assert system.load().queued == 500


def test_slurm_starts_a_job_at_the_limits_that_are_read_and_none_beyond(slurm, bench_for):
    manage(slurm, "add qos small MaxWall=90 MaxTRESPerNode=mem=2G")
    add_qos(slurm, "long", "MaxWall=20:00:00 Flags=PartitionTimeLimit")
    manage(slurm, "add account theory MaxWall=30 MaxTRES=cpu=2")
    manage(slurm, f"add user {slurm.user} account=theory qos=normal,small")
    manage(slurm, "modify account physics where cluster=home set MaxTRESPerNode=mem=3000")
    cases = {
        "--qos=long": (1200, 4, 3000),
        "-A theory": (30, 2, 4000),
        "-A theory -q small": (90, 2, 2048),
    }
    for directive, (minutes, cores, memory_mb) in cases.items():
        bench = bench_for(directives=[directive])
        node, seconds = bench.system.largest_node(), bench.system.longest_seconds()
        assert (seconds / 60, node["cores"], node["memory_mb"]) == (minutes, cores, memory_mb), directive
        over = bench.submit(bench.job(seconds=seconds + 60))
        within = bench.submit(bench.job(seconds=seconds, cores=cores, memory_mb=memory_mb))
        assert bench.await_state(within, *GONE).exit_code == 0
        until(lambda: bench.system.status([over])[0].stuck, f"{directive} to be over")  # noqa: B023


def test_a_larger_job_starts_with_the_time_that_its_size_is_allowed_and_not_with_more(slurm, bench_for):
    add_qos(slurm, "ration", "MaxTRESMins=cpu=400,mem=200000")
    bench = bench_for(directives=["--qos=ration"])
    limits, longest = bench.system.resource_minutes(), bench.system.longest_seconds()
    # This cluster doesn't allot memory, so that limit doesn't hold.
    seconds = wall_within(limits, Size(4, 2500), longest)
    assert (longest / 60, seconds / 60) == (400, 100)
    over, within = (bench.submit(bench.job(seconds=seconds + n, cores=4, memory_mb=2500)) for n in (60, 0))
    assert bench.await_state(within, *GONE).exit_code == 0
    until(lambda: bench.system.status([over])[0].stuck, "the longer job to be over")


@pytest.mark.e2e
def test_pilots_ask_for_less_where_the_limit_can_be_read_and_are_explained_where_not(slurm, tmp_path):
    add_qos(slurm, "hour", "MaxWall=60")
    hidden = slurm.folder / "hidden"
    hidden.mkdir(0o755)
    shutil.copy("/bin/false", hidden / "sacctmgr")
    environment = {**slurm.environment, "PATH": f"{hidden}:{os.environ['PATH']}"}
    ce = slurm.settings(type="slurm", poll_seconds=0.3, max_idle_seconds=0.3, directives=["--qos=hour"])
    words = "QOSMaxWallDurationPerJobLimit"
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        start_agent(cluster, ce | {"lifetime_seconds": 7200}, site="open")
        until(cluster.client.sites, "the first agent to read the file that both use")
        start_agent(cluster, ce | {"environment": environment}, site="closed")
        runs, waits = (
            cluster.submit(f'Executable = "/bin/true"; Site = "{at}";') for at in ("open", "closed")
        )
        cluster.await_state(runs, "Outputready")
        first = cluster.client.pilots(site="open")[-1]
        assert "where 3600 s are allowed" in first["Reason"] and words in first["Reason"]
        until(lambda: cluster.client.pilots(site="closed"), "the second agent's pilot")
        until(lambda: words in cluster.client.pilots(site="closed")[0]["Reason"], "the pilot's reason")
        until(lambda: words in cluster.cli("sites").stdout, "the site's reason")
        assert (
            f"its pilots can't start: it is blocked (PENDING ({words}))" in cluster.cli("why", waits).stdout
        )


def test_a_job_that_a_sibling_takes_is_followed_to_its_end(slurm, bench_for):
    """Last, since the clusters stay in their federation."""
    manage(slurm, "add federation both clusters=home,other")
    for name in ("home", "other"):
        command = ("scontrol", f"--clusters={name}", "show", "federation")
        until(lambda: "PersistConnSend/Recv:Yes/Yes Synced:Yes" in slurm.run(*command), "siblings")  # noqa: B023
    strangers_job(slurm, "--clusters=home", "--cpus-per-task=4")
    until(lambda: shown(slurm, "%t") == ["R"], "home to be full")
    bench = bench_for()
    failing, sleeping = bench.submit(bench.job("exit 3")), bench.submit(bench.job(SLEEP))
    assert bench.await_state(failing, *GONE).exit_code == 3
    bench.await_state(sleeping, State.RUNNING)
    at_home = ("--all", "--states=all", f"--name={sleeping.name}")
    until(lambda: shown(slurm, "%T", *at_home) == ["REVOKED"], "home to hear of its start")
    bench_for().system.cancel([sleeping])
    assert bench.await_state(sleeping, *GONE).reason == "CANCELLED"
