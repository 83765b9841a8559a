"""Shares, limits and `why`, through the command line."""

import time
from collections import Counter

import pytest

from tests.support.cluster import until

pytestmark = pytest.mark.e2e
TRUE = 'Executable = "/bin/true";'


def table(result):
    heading, *rows = (line.split("\t") for line in result.stdout.splitlines())
    return [dict(zip(heading, row, strict=True)) for row in rows]


def test_two_groups_share_a_real_pilots_slots_by_their_weights(cluster):
    cluster.start_server()
    cluster.cli("shares", "set", "2", "--group", "atlas")
    job = cluster.script_job(f"until [ -e {cluster.work}/go ]; do sleep 0.2; done", "Parameters = 6;")
    parents = {}
    for group in ("atlas", "cms"):
        token = cluster.client.session.call("createToken", owner=f"{group}-user", group=group)
        parents[cluster.submit(job, env={"DIRAC_WMS_TOKEN": token})] = group
    until(lambda: sum(queue["Waiting"] for queue in cluster.client.queues()) == 12, "both campaigns")
    cluster.start_agent(slots=6)
    running = until(lambda: len(found := cluster.client.jobs(status="Running")) == 8 and found, "six slots")
    assert Counter(parents[job["ParentID"]] for job in running if "ParentID" in job) == {"atlas": 4, "cms": 2}
    groups = [row for row in table(cluster.cli("shares")) if row["Owner"] == "(all)"]
    assert [(row["Group"], row["Share"], row["RunningCores"], row["Waiting"]) for row in groups] == [
        ("atlas", "66.7%", "4", "2"),
        ("cms", "33.3%", "2", "4"),
    ]
    cluster.write("go", "")
    cluster.cli("wait", *parents)


def test_the_commands_that_why_gives_get_a_job_running(site):
    until(site.client.sites, "the agent")
    site.cli("limits", "set", "--type", "Rare", "--jobs", "0")
    file = site.write("big.jdl", TRUE + 'JobType = "Rare"; NumberOfProcessors = 64;')
    assert "With NumberOfProcessors = 2 it would fit here/local." in site.cli("why", file).stdout
    assert "no known site can run this job" in site.cli("submit", file).stderr
    job = site.client.jobs(limit=1)[0]["JobID"]
    site.await_state(job, "Waiting")
    for obstacle in ("needs 64 cores, and there are 2", "the limit for job type Rare"):
        *lines, command = site.cli("why", job).stdout.splitlines()
        assert f"  here/local: {obstacle}" in "\n".join(lines)
        site.cli(*command.split()[1:])
        until(lambda: site.job(job)["Status"] != "Ready", "the Optimizer")
    site.cli("wait", job)
    assert [(row["JobType"], row["MaxJobs"]) for row in table(site.cli("limits"))] == [("Rare", "1")]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("shares set nan --group a", "WEIGHT: expected a number or `default`, not 'nan'"),
        ("shares set -2 --group a", "the weight must be from"),
        ("limits set --owner a --cores 1.5", "--cores: expected a whole number"),
        ("limits set --site hear --jobs 1", "unknown site 'hear'"),
        ("why 987654", "there is no job 987654"),
        ("why gone.jdl", "gone.jdl"),
    ],
)
def test_what_is_impossible_is_refused_by_name(site, words, complaint):
    assert complaint in site.cli(*words.split(), code=2).stderr


def test_a_pilot_outstays_its_idle_time_for_a_job_that_waits_for_a_full_limit(cluster):
    cluster.start_server()
    cluster.cli("limits", "set", "--type", "Rare", "--jobs", "1")
    rare = 'JobType = "Rare";'
    wait = f"until [ -e {cluster.work}/go$DIRAC_WMS_INDEX ]; do sleep 0.2; done"
    stream = cluster.submit(cluster.script_job(wait, rare + 'Site = "north"; Parameters = 3;'))
    cluster.start_agent(site="north")
    cluster.start_agent("--set", "ces.0.max_idle_seconds=1", site="south")
    cluster.await_state(stream + 1, "Running")
    job = cluster.submit(TRUE + rare + 'Site = "south"; Priority = 9;')
    until(lambda: "at south waits with it" in cluster.cli("why", job).stdout, "a pilot to wait")
    time.sleep(3)
    cluster.write("go0", "")
    cluster.await_state(job, "Outputready")
    assert [pilot["Site"] for pilot in cluster.client.pilots()].count("south") == 1
