"""Campaigns of a thousand events or files count each exactly once, whatever dies or comes late."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.cluster import Cluster, until

pytestmark = pytest.mark.e2e

SIMULATE = (
    """awk -v first=$1 -v n=$2 'BEGIN {for (e = first; e < first + n; e++) print e, (e * e) % 9973}' > hits"""
)


def receipt_lines(cluster, parent):
    return json.loads((cluster.work / f"{parent}/receipt.json").read_text())["Subjobs"]


def test_a_thousand_subjobs_over_two_sites_with_a_killed_pilot_equal_the_unsplit_job(tmp_path, database_url):
    with Cluster(tmp_path, database_url) as cluster:
        cluster.start_two_sites()
        whole = cluster.submit(cluster.script_job(SIMULATE, 'Arguments = "0 9995"; OutputSandbox = "hits";'))
        # Its first run needn't be attempt 1: a pilot hands back what it took ahead and couldn't start.
        script = f"""{SIMULATE}
            if [ $DIRAC_WMS_INDEX = 300 -a ! -e {cluster.work}/hung ]; then
                echo wrong >> hits; echo $PPID $DIRAC_WMS_ATTEMPT > {cluster.work}/hung; sleep 600
            fi"""
        attributes = """Splittable = true; NbEvents = 9995; CPUPerEvent = 360;
            Arguments = "%(FirstEvent)s %(NbEvents)s"; OutputSandbox = "hits";"""
        parent = cluster.submit(cluster.script_job(script, attributes))
        starter, lost_attempt = map(int, cluster.await_file("hung").split())
        pilot = os.getsid(starter)
        assert pilot in cluster.pilots()
        os.kill(pilot, signal.SIGKILL)

        assert cluster.json("wait", whole, parent)[1]["Subjobs"] == {"Outputready": 1001}
        cluster.cli("output", whole, parent)
        unsplit, merged = ((cluster.work / f"{job}/hits").read_bytes() for job in (whole, parent))
        assert merged == unsplit and merged.count(b"\n") == 9995
        lines = receipt_lines(cluster, parent)
        assert {line["Site"] for line in lines} == {"north/local", "south/local"}
        assert lines[300]["Attempt"] > lost_attempt


def test_a_server_killed_in_mid_split_leaves_each_range_in_one_subjob(cluster):
    cluster.start_server()
    attributes = """Splittable = true; NbEvents = 3000; EventsPerJob = 2; Executable = "/bin/echo";
        Arguments = "%(FirstEvent)s %(NbEvents)s";"""
    jdl = cluster.write("split.jdl", attributes)

    def kill_while_splitting():
        """The parent's id, if the kill came after the first of its subjobs was stored and before the last."""
        parent = cluster.client.submit(jdl)["JobID"]
        while not cluster.client.jobs(parent=parent, limit=1):
            pass
        cluster.stop_server(signal.SIGKILL)
        with closing(sqlite3.connect(cluster.state / "jobs.db")) as database:
            (made,) = database.execute("SELECT count(*) FROM jobs WHERE parent_id = ?", [parent]).fetchone()
        cluster.start_server()
        if made < 1500:
            return parent
        cluster.client.kill(parent)
        return None

    parent = until(kill_while_splitting, "a kill that lands in mid-split")
    cluster.start_agent(slots=4)
    assert cluster.json("wait", parent)[0]["Subjobs"] == {"Outputready": 1501}
    assert cluster.output(parent) == "".join(f"{first} 2\n" for first in range(0, 3000, 2))
    assert [line["FirstEvent"] for line in receipt_lines(cluster, parent)] == list(range(0, 3000, 2))


def test_a_campaign_finishes_unattended_when_its_last_replica_comes_late(cluster):
    cluster.start_two_sites()
    names = [f"/tail/{number:04}" for number in range(1003)]
    for name in names:
        cluster.write(name[1:], f"{name}\n")
    late = (cluster.work / "tail/0517").rename(cluster.work / "0517")
    cluster.cli("data", "put", "tail", "/", "--se", "north-disk")
    listed = ", ".join(f'"{name}"' for name in names)
    attributes = f"InputData = {{{listed}}}; FilesPerJob = 10; Merge = true;"
    parent = cluster.submit(cluster.script_job('xargs cat < "$DIRAC_WMS_INPUT_LIST"', attributes))

    def only_the_tail_is_left():
        counts = cluster.job(parent)["Subjobs"]
        return counts.keys() == {"Outputready", "Ready"} and counts["Ready"] == 2

    until(only_the_tail_is_left, "the other groups")
    assert "/tail/0517" in cluster.cli("jobs", "--parent", parent, "--status", "Ready").stdout
    cluster.cli("data", "put", late, "/tail/", "--se", "south-disk")
    cluster.cli("wait", parent)
    assert sorted(cluster.output(parent).splitlines()) == names
    groups = [line["InputData"] for line in receipt_lines(cluster, parent)]
    assert sorted(name for group in groups for name in group) == names
    assert max(map(len, groups)) == 10 and all(all(group.values()) for group in groups)
