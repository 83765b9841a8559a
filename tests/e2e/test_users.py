"""Users and tokens, with a real server, agent and pilots."""

import hashlib
import json
import signal
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dirac_wms.client import Client
from dirac_wms.core.errors import NotAuthenticated
from dirac_wms.wire.endpoint import Endpoint
from tests.api.conftest import Server
from tests.support.cluster import Cluster, file_sizes, is_alive, until

pytestmark = pytest.mark.e2e


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        yield cluster


def log_in(cluster, login, name):
    """The environment of an account that has saved this login."""
    env = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))
    env["XDG_CONFIG_HOME"] = cluster.folder / name
    cluster.cli("login", env=env, stdin=login)
    return env


def gated(cluster, env=None):
    """A running job that waits for the file `go`, and its process."""
    script = f"echo $$ >{cluster.work}/pid; until [ -e {cluster.work}/go ]; do sleep 0.05; done; echo result"
    job = cluster.submit(cluster.script_job(script), env=env)
    cluster.await_state(job, "Running")
    return job, int(cluster.await_file("pid"))


def agents_tokens(cluster):
    return [token for token in cluster.client.tokens() if token["Role"] == "agent" and not token["Revoked"]]


def test_an_operators_agent_keeps_only_an_agents_token_through_a_restart(cluster):
    added = cluster.client.add_user("olga", role="operator")
    secret, env = added["Token"], {"DIRAC_WMS_TOKEN": added["Token"]}
    agent = cluster.start_agent(env=env, trust=None)
    job, payload = gated(cluster, env)
    (token,) = agents_tokens(cluster)
    assert (token["Owner"], token["Sites"], token["From"], token["Pilots"]) == ("olga", ["here"], 2, 1)
    of_processes = [f"/proc/{pid}/{part}" for pid in cluster.processes() for part in ("environ", "cmdline")]
    assert {f"/proc/{pid}/environ" for pid in (agent.pid, payload)} <= set(of_processes)
    for path in map(Path, [*of_processes, *file_sizes(cluster.folder)]):
        assert secret.encode() not in readable(path), path

    agent.kill()
    agent.wait()
    agent = cluster.start_agent(env=env, trust=None)
    until(
        lambda: "".join(p.read_text() for p in cluster.folder.glob("*-agent.log")).count("offers") == 2, "it"
    )
    assert agents_tokens(cluster) == [token] and is_alive(payload)

    cluster.cli("users", "remove", "olga")
    assert agent.wait(60) == 2
    until(lambda: not is_alive(payload), "the payload to end")
    assert (agents_tokens(cluster), cluster.job(job)["Status"]) == ([], "Killed")


def readable(path):
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def test_an_agents_token_is_rotated_and_replaced_under_a_running_pilot(cluster):
    def create():
        return cluster.cli("token", "create", "north", "--role", "agent", "--site", "here", "--login").stdout

    env = log_in(cluster, create(), "site")
    agent = cluster.start_agent(env=env)
    job, _ = gated(cluster)
    assert "saved in" in cluster.cli("token", "rotate", "--overlap", "0s", env=env).stdout
    until(lambda: "go on with it" in cluster.logs(), "the agent to follow")
    log_in(cluster, create(), "site")
    until(
        lambda: [token["Pilots"] for token in agents_tokens(cluster)] == [0, 1], "the pilot to change hands"
    )
    cluster.cli("token", "revoke", agents_tokens(cluster)[0]["TokenID"])
    log_in(cluster, cluster.client.add_user("ana")["Login"], "site")
    cluster.write("go", "")
    assert cluster.await_state(job, "Outputready")["Attempts"] == 1
    assert (len(cluster.client.pilots()), agent.poll()) == (1, None)

    (cluster.work / "go").unlink()
    (cluster.work / "pid").unlink()
    _, payload = gated(cluster)
    agent.send_signal(signal.SIGKILL)
    cluster.client.revoke_token(agents_tokens(cluster)[0]["TokenID"])
    until(lambda: not is_alive(payload) and not cluster.pilots(), "the pilot that nobody took over to end")


def test_a_user_comes_and_goes(cluster):
    cluster.start_agent()
    login = cluster.cli("users", "add", "ana", "--group", "atlas", "--expires", "90d").stdout
    env, bob = log_in(cluster, login, "ana"), Client.from_login(cluster.client.add_user("bob")["Login"])
    job, payload = gated(cluster, env)
    with ThreadPoolExecutor(1) as thread, Client.from_login(login) as ana:
        held = thread.submit(ana.wait, job)
        cluster.cli("users", "suspend", "ana", "--reason", "laptop stolen")
        with pytest.raises(NotAuthenticated, match="laptop stolen"):
            held.result(30)
    until(lambda: not is_alive(payload), "the payload to stop")
    assert "ana was suspended" in cluster.cli("why", job).stdout
    cluster.write("go", "")
    cluster.cli("users", "resume", "ana")
    cluster.await_state(job, "Outputready")

    cluster.cli("token", "rotate", "--overlap", "1h", env=env)
    old = {"DIRAC_WMS_TOKEN": Endpoint.from_login_string(login).token}
    assert "has been rotated" in cluster.cli("status", job, env=old).stderr
    assert cluster.cli("status", job, env=env).stderr == ""
    (own,) = (token["TokenID"] for token in cluster.client.tokens() if token["Owner"] == "ana")
    assert "operator" in cluster.cli("token", "renew", own, "--expires", "never", env=env, code=2).stderr
    assert cluster.json("token", "renew", own, "--expires", "never") == {"TokenID": own, "Expires": None}

    proxy = Server(cluster).proxy(cluster.endpoint.token)
    assert proxy.setUserGroup("ana", "lhcb") and proxy.removeUser("ana", "has left")
    with pytest.raises(xmlrpc.client.Fault, match="--returning"):
        proxy.addUser("ana")
    assert cluster.json("users", "hand-over", "ana", "bob") == {"files": 0, "jobs": 1, "left": []}
    with bob:
        assert bob.status(job)[0]["Owner"] == "bob"
    assert cluster.output(job) == "result\n"
    assert [user["State"] for user in proxy.listUsers() if user["Name"] == "ana"] == ["removed"]
    assert "has left" in cluster.cli("users", "list").stdout
    trail = cluster.cli("audit", "--json").stdout
    wanted = {"addUser", "suspendUser", "resumeUser", "setUserGroup", "removeUser", "handOverFiles"}
    assert wanted <= {entry["Action"] for entry in json.loads(trail)}
    assert "wms1." not in trail and "wms_" not in trail


def test_a_request_whose_body_comes_after_the_revocation_does_nothing(cluster):
    server, jdl, sha256 = Server(cluster), 'Executable = "/bin/true";', hashlib.sha256(b"content").hexdigest()
    for verb, path, body in (
        ("POST", "/api/v1/submitJob", json.dumps({"jdl": jdl})),
        ("POST", "/RPC2", xmlrpc.client.dumps((jdl,), "submitJob")),
        ("PUT", f"/api/v1/sandboxes/{sha256}", "content"),
        ("PUT", f"/api/v1/data/{sha256}?name=/users/user/ana/file", "content"),
    ):
        token, connection = server.token("ana"), server.connect()
        token_id = server.call(token, "whoAmI")["tokenId"]
        connection.putrequest(verb, path)
        connection.putheader("Authorization", f"Bearer {token}")
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:5].encode())
        cluster.client.revoke_token(token_id)
        connection.send(body[5:].encode())
        with connection.getresponse() as response:
            assert response.status == 401, path
        connection.close()
    assert cluster.client.jobs() == server.call(server.operator, "listData", pattern="/**")["items"] == []


def test_a_client_that_outlasts_the_overlap_goes_on_with_its_own_saved_login(cluster, monkeypatch):
    ana, bob = (cluster.client.add_user(name)["Login"] for name in ("ana", "bob"))
    for name in ("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(cluster.folder / "ana"))
    with Client.from_login(ana) as own, Client.from_login(bob) as other:
        cluster.cli("token", "rotate", "--overlap", "0s", env=log_in(cluster, ana, "ana"))
        assert own.whoami()["owner"] == "ana"
        cluster.client.rotate_token(other.whoami()["tokenId"], overlap_seconds=0)
        with pytest.raises(NotAuthenticated, match="rotated"):
            other.whoami()


def test_rotating_the_servers_own_token_rewrites_its_files(cluster):
    new = cluster.client.rotate_token(overlap_seconds=0)
    assert (cluster.state / "operator.token").read_text().strip() == new
    assert Endpoint.from_login_string((cluster.state / "operator.login").read_text()).token == new
    cluster.stop_server()
    cluster.start_server()
    assert len(cluster.client.tokens()) == 1
