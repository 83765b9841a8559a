"""A second machine: TLS with the server's own certificate, `login`, and a proxy."""

import pytest

from dirac_wms.wire.endpoint import Endpoint
from tests.e2e.relay import Relay
from tests.support.needs import free_port

pytestmark = pytest.mark.e2e

NO_VARIABLES = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))


@pytest.fixture
def cluster(cluster):
    cluster.start_server("tls=true")
    assert cluster.endpoint.url.startswith("https://")
    return cluster


def test_one_string_logs_in_and_only_to_that_certificate(cluster):
    saved = cluster.home / ".config/dirac-wms/login"
    login = cluster.cli("token", "create", "ana", "--login").stdout
    good = Endpoint.from_login_string(login)
    for wrong, cause in [
        (Endpoint(good.url, good.token, "0" * 64).login_string(), "fingerprint"),
        (Endpoint(good.url, "an.issuers.token").login_string(), "certificate"),
        (Endpoint(good.url, "wrong").login_string(), "doesn't know the token"),
        (Endpoint(good.url, "wrong", good.fingerprint).login_string(), "token"),
        (login[:-10], "cut short"),
    ]:
        assert cause in cluster.cli("login", wrong, env=NO_VARIABLES, code=2).stderr
        assert not saved.exists()
    assert "login" in cluster.cli("jobs", env=NO_VARIABLES, code=2).stderr

    assert cluster.json("login", stdin=login, env=NO_VARIABLES)["owner"] == "ana"
    assert saved.stat().st_mode & 0o777 == 0o600
    assert cluster.job(cluster.submit('Executable = "x";', env=NO_VARIABLES))["Owner"] == "ana"
    assert "overrule" in cluster.cli("login", login).stderr
    assert "fingerprint" in cluster.cli("jobs", env={"DIRAC_WMS_FINGERPRINT": "0" * 64}, code=2).stderr


def test_client_agent_and_pilot_all_go_through_https_proxy(cluster):
    with Relay(cluster, as_proxy=True) as proxy:
        # Nothing listens at this URL, so the proxy is the only way to the server.
        env = {"HTTPS_PROXY": proxy.url, "DIRAC_WMS_URL": f"https://127.0.0.1:{free_port()}"}
        cluster.start_agent(env=env)
        job = cluster.submit(cluster.script_job("head -c 200000 /dev/urandom"), env=env)
        cluster.cli("wait", job, env=env)
        cluster.cli("output", job, env=env)
    assert (cluster.work / f"{job}/std.out").stat().st_size == 200000
    assert {head.split()[0] for head in proxy.connects} == {"CONNECT"}
    assert not any(cluster.endpoint.token in head for head in proxy.connects)
