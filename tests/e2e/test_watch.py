"""`watch` and `wait` against a real server."""

import json
import signal
import subprocess

import pytest

from dirac_wms.client.events import Subscription
from tests.support.cluster import Cluster
from tests.support.services import TRUE

pytestmark = pytest.mark.e2e


def test_a_watcher_misses_nothing_across_a_crash_of_the_server(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        everything = Subscription(cluster.client)
        parent = cluster.submit(TRUE + "Parameters = 3;")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        watcher = cluster.spawn("watch", parent, "--json", **pipes)
        endless = cluster.spawn("watch", "--cursor", 0, "--no-subjobs", **pipes)
        first = watcher.stdout.readline()
        assert f"JobID={parent} Status=Ready; MinorStatus=Being split;" in endless.stdout.readline()
        cluster.stop_server(signal.SIGKILL)
        cluster.start_server()
        cluster.start_agent()
        seen = [json.loads(line) for line in (first, *watcher.stdout)]
        assert watcher.wait() == 0

        history = cluster.client.history(parent)
        by_job = sorted(seen, key=lambda event: event["JobID"])
        assert [{name: event[name] for name in history[0]} for event in by_job] == history
        assert (seen[-1]["JobID"], seen[-1]["Status"]) == (parent, "Outputready")
        assert [event for _, event in zip(seen, everything, strict=False)] == seen

        assert any("Status=Outputready" in line for line in endless.stdout)
        endless.terminate()
        cursor = endless.communicate()[1].rpartition("--cursor ")[2].strip()
        rest = cluster.cli("watch", parent, "--cursor", cursor, "--json").stdout.splitlines()
        assert [json.loads(line) for line in rest] == [e for e in seen if int(e["Cursor"]) > int(cursor)]
        assert "not a cursor" in cluster.cli("watch", "--cursor", "x", code=2).stderr
