"""Certificates are added, renewed, replaced and retired under a running server."""

import datetime
import hashlib
import ipaddress
import os
import pty
import shutil
import signal
import ssl
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dirac_wms.client import Client
from dirac_wms.core.errors import WmsError
from dirac_wms.wire.endpoint import Endpoint
from tests.support.cluster import COMMAND, PATIENCE_SECONDS, until
from tests.support.farm import Farm
from tests.upgrade.releases import RELEASES, check_out, use_code

pytestmark = pytest.mark.e2e

NO_VARIABLES = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))
PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, path):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.path = path
        path.write_bytes(self._sign("ca", self._key, x509.BasicConstraints(True, None)).public_bytes(PEM))

    def issue(self, path):
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        made = self._sign("server", key, names)
        secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(made.public_bytes(PEM) + secret)
        return made.fingerprint(hashes.SHA256()).hex()

    def _sign(self, subject, key, extension):
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", subject))
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())


def shown_to_browsers(port):
    return hashlib.sha256(
        ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", port)))
    ).hexdigest()


def reload(cluster, process, said="reloaded the certificates"):
    before = cluster.logs(whole=True).count(said)
    process.send_signal(signal.SIGHUP)
    until(lambda: cluster.logs(whole=True).count(said) > before, said)


def gated_job(cluster):
    job = cluster.submit(cluster.script_job(f"until [ -e {cluster.work}/go ]; do sleep 0.05; done; echo out"))
    until(lambda: cluster.job(job)["Status"] == "Running", "the job to run")
    return job


def finish(cluster, job):
    (cluster.work / "go").touch()
    cluster.cli("wait", job, cluster.submit('Executable = "/bin/true";'))
    assert cluster.job(job)["Attempts"] == 1


def pin_in(path):
    return Endpoint.from_login_string(path.read_text()).fingerprint


def test_nobody_is_locked_out_by_a_new_certificate(cluster):
    config, given = cluster.folder / "server.yaml", cluster.folder / "given.pem"
    config.write_text("tls: true\n")
    spawn = cluster.spawn
    cluster.spawn = lambda *words, **options: spawn(
        *words, *["--config", config] * (words[0] == "serve"), **options
    )
    server = cluster.start_server()
    url, token, first, port = (
        getattr(cluster.endpoint, name) for name in ("url", "token", "fingerprint", "port")
    )
    cluster.cli("login", stdin=cluster.endpoint.login_string(), env=NO_VARIABLES)
    saved = cluster.home / ".config/dirac-wms/login"
    site = NO_VARIABLES | {"XDG_CONFIG_HOME": str(cluster.folder / "site")}
    cluster.cli("login", stdin=cluster.endpoint.login_string(), env=site)
    agent = cluster.start_agent(slots=1, env=site)
    job = gated_job(cluster)

    for name in ("tls.crt", "tls.key"):
        (cluster.state / name).unlink()
    reload(cluster, server)
    second = shown_to_browsers(port)
    assert second != first
    until(lambda: pin_in(cluster.state / "operator.login") == second, "the operator's login")
    cluster.cli("jobs", env=NO_VARIABLES)
    assert pin_in(saved) == second

    ca = Authority(cluster.folder / "ca.pem")
    config.write_text(f"tls: true\ntls_certificate: {given}\n")
    for _ in ("added", "renewed"):
        issued = ca.issue(given)
        reload(cluster, server)
        assert shown_to_browsers(port) == issued
        cluster.cli("jobs", env=NO_VARIABLES)
    assert pin_in(saved) == second
    by_authority = {
        "DIRAC_WMS_FINGERPRINT": None,
        "XDG_CONFIG_HOME": "/absent",
        "SSL_CERT_FILE": str(ca.path),
    }
    assert (
        "know the token"
        in cluster.cli("jobs", env=by_authority | {"DIRAC_WMS_TOKEN": "a.j.wt"}, code=2).stderr
    )

    whole = given.read_bytes()
    given.write_bytes(whole[:300])
    reload(cluster, server, f"stay as they were: the certificate {given}")
    assert shown_to_browsers(port) == issued
    given.write_bytes(whole)

    # Every connection is made anew, with whichever pin its process has.
    cluster.stop_server()
    server = cluster.start_server()
    finish(cluster, job)
    until(lambda: pin_in(cluster.folder / "site/dirac-wms/login") == second, "the agent to save the pin")

    (cluster.state / f"certificates/{first}.pem").unlink()
    reload(cluster, server)
    with Client(url, token, first) as stale, pytest.raises(WmsError, match=f"not {first}"):
        stale.whoami()
    cluster.env["DIRAC_WMS_FINGERPRINT"] = second
    cluster.stop_server()
    cluster.start_server()
    cluster.cli("wait", cluster.submit('Executable = "/bin/true";'))
    assert agent.poll() is None


@pytest.mark.parametrize("is_lost", [True, False], ids=["new machine", "in place"])
def test_a_restore_keeps_a_later_certificate_and_revives_no_retired_one(cluster, is_lost):
    server, backups = cluster.start_server(), cluster.folder / "backups"
    first = cluster.endpoint.fingerprint
    cluster.cli("db", "backup", backups, "--state", cluster.state)
    for name in ("tls.crt", "tls.key", f"certificates/{first}.pem"):
        (cluster.state / name).unlink()
    reload(cluster, server)
    second = shown_to_browsers(cluster.endpoint.port)
    cluster.stop_server(signal.SIGKILL)
    for path in cluster.state.glob("*.db*"):
        path.unlink()
    if is_lost:
        shutil.rmtree(cluster.state)
    cluster.cli("db", "restore", backups, "--state", cluster.state)
    cluster.start_server()
    assert shown_to_browsers(cluster.endpoint.port) == second != first
    assert [path.stem for path in (cluster.state / "certificates").iterdir()] == [second]


def test_servers_that_share_a_folder_follow_the_one_that_was_reloaded(tmp_path, mariadb):
    with Farm(tmp_path, mariadb) as farm:
        a, b = farm.start_together("a", "b")
        for name in ("tls.crt", "tls.key"):
            (tmp_path / "shared" / name).unlink()
        reload(farm, a.process)
        new = shown_to_browsers(a.endpoint.port)
        assert shown_to_browsers(b.endpoint.port) == b.endpoint.fingerprint != new
        late = farm.start("c")
        for server in (a, b, late):
            for pin in (new, a.endpoint.fingerprint):
                with Client(server.url, a.endpoint.token, pin) as client:
                    client.whoami()
                    assert client.session.connection.endpoint.fingerprint == new


def test_closing_its_terminal_still_stops_the_server(cluster):
    near, far = pty.openpty()
    words = ["setsid", "--ctty", *COMMAND, "serve", "--state", cluster.state, "--listen", "127.0.0.1:0"]
    server = subprocess.Popen(words, stdin=far, stdout=far, stderr=far, env=cluster.env)
    try:
        os.close(far)
        until((cluster.state / "url").exists, "the server to listen")
        server.send_signal(signal.SIGHUP)
        heard = b""
        while b"reloaded the certificates" not in heard:
            heard += os.read(near, 4096)
        os.close(near)
        server.wait(PATIENCE_SECONDS)
        assert not (cluster.state / "url").exists()
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("settings", [(), ("tls=true",)])
def test_the_last_releases_clients_agents_and_pilots_still_work(cluster, tmp_path, settings):
    cluster.start_server(*settings)
    use_code(cluster, check_out(list(RELEASES.values())[-1], tmp_path / "release"))
    cluster.spawn("agent", "--site", "old", "--slots", "1", "--state", tmp_path / "old-agent")
    job = cluster.submit(cluster.script_job("echo out"))
    cluster.cli("wait", job)
    cluster.cli("output", job)
    assert (cluster.work / f"{job}/std.out").read_text() == "out\n"


def test_a_new_client_says_at_once_that_an_old_server_cannot_prove_itself(cluster, tmp_path):
    use_code(cluster, check_out(RELEASES["first"], tmp_path / "release"))
    cluster.start_server()
    with pytest.raises(WmsError, match="An older server must be upgraded first"):
        cluster.client.whoami()
