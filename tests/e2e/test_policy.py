"""Policies, growing limits and black holes, with real pilots and payloads."""

import sys

import pytest

from tests.support.cluster import until

pytestmark = pytest.mark.e2e
SIZE = "ImageSize <= (GLIDEIN_MaxMemMBs*1024)"


def hog(megabytes, then):
    return f"{sys.executable} -c 'import time; kept = b\"x\" * ({megabytes} << 20); time.sleep({then})'"


def test_preempt_moves_a_job_that_swells_to_a_site_with_room(cluster):
    cluster.start_server("poll_seconds=0.1")
    cluster.cli("policy", "set", f"GLIDECLIENT_Start={SIZE}", f"PREEMPT=!({SIZE})")
    assert "is not an expression" in cluster.cli("policy", "set", "Start=a +", code=2).stderr
    assert SIZE in cluster.cli("policy").stdout
    cluster.start_agent("--set", "ces.0.memory_mb=100", site="small")
    job = cluster.submit(cluster.script_job(f"[ $DIRAC_WMS_SITE = large ] || {hog(150, 600)}"))
    until(lambda: "PREEMPT" in cluster.cli("history", job).stdout, "the eviction")
    cluster.start_agent("--set", "ces.0.memory_mb=1000", site="large")
    (record,) = cluster.json("wait", job)
    assert (record["Site"], record["Attempts"]) == ("large/local", 2)


def test_a_job_stopped_for_memory_gets_enough(cluster):
    cluster.start_server()
    cluster.start_agent()
    script = f"[ $DIRAC_WMS_ATTEMPT != 1 ] || {hog(150, 600)}"
    job = cluster.submit(cluster.script_job(script, "Memory = 100;"))
    cluster.cli("wait", job)
    assert "memory limit of 100 MB; the next attempt gets 2" in cluster.cli("history", job).stdout


def test_a_black_hole_is_quarantined_and_the_owner_of_its_jobs_is_told(cluster):
    cluster.start_server("poll_seconds=0.1", "campaign_failure_limit=0")
    cluster.start_agent(site="bad", slots=1)
    script = "[ $DIRAC_WMS_SITE = good ] || { [ $DIRAC_WMS_INDEX = 6 ] && exec sleep 600; exit 1; }"
    parent = cluster.submit(cluster.script_job(script, "Parameters = 8;"))
    cluster.await_state(parent + 7, "Running")
    cluster.start_agent(site="good")
    until(lambda: [node["State"] for node in cluster.json("nodes")] == ["quarantined"], "the quarantine")
    until(lambda: "has since been quarantined" in cluster.cli("status", parent).stdout, "the news")
    assert cluster.job(parent)["Subjobs"]["Failed"] == 6
    assert f"dirac-wms reschedule {parent + 1}" in cluster.cli("why", parent + 1).stdout
    cluster.cli("reschedule", parent)
    cluster.cli("kill", parent + 7)
    cluster.cli("wait", f"{parent + 1}-{parent + 6}")
    cluster.cli("nodes", "release", cluster.json("nodes")[0]["Node"])
    assert cluster.json("nodes") == []


def test_an_agent_with_a_policy_that_doesnt_parse_says_so_and_stops(cluster):
    cluster.start_server()
    assert "Start" in cluster.cli("agent", "--set", "ces.0.start=Memory >", code=2).stderr
