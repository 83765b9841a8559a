"""Pilots' files, validation and logs, with a real server, agent and Squid."""

import http.client
import os
import signal
from urllib.parse import urlsplit

import pytest

from dirac_wms.pilot.bootstrap import Store
from dirac_wms.pilot.common.config import PilotConfig
from tests.support.cluster import Cluster, is_alive, until
from tests.support.needs import ROOT
from tests.support.squid import Squid

pytestmark = pytest.mark.e2e


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        response.read()
    connection.close()
    return response


@pytest.mark.server
def test_squid_caches_the_files_of_a_tls_server_and_is_not_needed(cluster, tmp_path, monkeypatch):
    cluster.start_server("tls=true", "files_listen=127.0.0.1:0")
    cluster.json("pilots", "publish", ROOT / "agents/pilot-files")
    sets = cluster.client.session.call("getPilotManifests", site="here")
    (manifest,), said = sets["manifests"], []
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)

    def fetch(node, url=sets["url"]):
        config = PilotConfig(
            cluster.endpoint.url, "", "", f"{tmp_path}/{node}/x", files_url=url, proxies=[squid.url]
        )
        assert Store(config._asdict(), "", said.append).manifest(manifest)["role"] == "collaboration"
        return said[-1]

    with Squid() as squid:
        assert all(fetch(node).endswith(f"through the proxy {squid.url}") for node in "ab")
        until(lambda: len(squid.results(manifest)) == 2, "Squid's log")
        assert squid.results(manifest) == ["TCP_MISS/200", "TCP_MEM_HIT/200"]
        squid.stop()
        assert fetch("c").endswith(f"from {sets['url']}")
        assert fetch("d", url="").endswith(f"from {cluster.endpoint.url}")
    assert "immutable" in get(sets["url"], f"/pilot-files/{manifest}").getheader("Cache-Control")
    for path in ("/healthz", "/api/v1/data?name=/x", f"/pilot-files/{'0' * 64}"):
        response = get(sets["url"], path, Authorization=f"Bearer {cluster.endpoint.token}")
        assert (response.status, response.getheader("Cache-Control")) == (404, None)


def test_a_bad_node_says_why_and_the_job_runs_once_the_set_is_mended(cluster):
    cluster.start_server()
    cluster.write("site/check.sh", "echo no CVMFS; exit 1")
    cluster.start_agent("--set", "pilot_files=site")
    job = cluster.submit(
        cluster.script_job("basename $XDG_CACHE_HOME", 'Requirements = other.OpSysName != "";')
    )
    (pilot,) = until(lambda: [each for each in cluster.client.pilots() if each["Reason"]], "the reason")
    assert pilot["Reason"] == "Validation failed: the site's check.sh exited with code 1: no CVMFS"
    assert (pilot["State"], cluster.client.sites()[0]["CEs"][0]["IdleCores"]) == ("running", 0)
    assert cluster.client.sites()[0]["CEs"][0]["Reason"].endswith(pilot["Reason"])
    assert cluster.job(job)["Attempts"] == 0

    own, other = (
        {
            "DIRAC_WMS_TOKEN": cluster.cli(
                "token", "create", "x", "--role", "agent", "--site", site
            ).stdout.strip()
        }
        for site in ("here", "there")
    )
    assert "not for the site here" in cluster.cli("pilots", "log", 1, env=other, code=2).stderr
    cluster.await_pilot_log(1, "no CVMFS")
    assert "no CVMFS" in cluster.cli("pilots", "log", 1, env=own).stdout
    cluster.cli("pilots", "publish", ROOT / "agents/pilot-files", "--site", "here", env=own)
    assert "caches.sh" in cluster.cli("pilots", "files", env=own).stdout
    os.kill(int(until(lambda: cluster.client.pilots()[-1]["BatchID"], "its process id")), signal.SIGTERM)
    cluster.cli("wait", job)
    assert cluster.output(job) == "cache\n"


def test_a_busy_pilot_is_preempted_by_each_signal_at_no_cost_to_its_job(cluster):
    cluster.start_server()
    cluster.start_agent(slots=1)
    script = f"""[ $DIRAC_WMS_ATTEMPT = 4 ] && exit
        setsid sleep 600 & echo $$ $! "$PWD" >{cluster.work}/attempt$DIRAC_WMS_ATTEMPT; wait"""
    job = cluster.submit(cluster.script_job(script, "RetryCount = 0; ShallowRetryCount = 1;"))
    for attempt, number in enumerate((signal.SIGTERM, signal.SIGINT, signal.SIGKILL), 1):
        *pids, folder = cluster.await_file(f"attempt{attempt}").split()
        pilot = until(lambda: (found := cluster.client.pilots()[0])["BatchID"] and found, "its process id")
        os.kill(int(pilot["BatchID"]), number)
        until(lambda: not any(map(is_alive, pids)) and not os.path.exists(folder), "the sweep")  # noqa: B023
    assert cluster.await_state(job, "Outputready")["Attempts"] == 4
    assert len(list(cluster.tmp.glob("dirac-wms-pilot-*"))) == 1
    logs = [cluster.client.session.call("getPilotLog", id=number)["Text"] for number in (1, 2, 3)]
    assert "SIGTERM" in logs[0] and "SIGINT" in logs[1] and "Started on" in logs[2]
