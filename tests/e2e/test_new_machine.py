"""A backup alone brings back an installation, with real processes."""

import random
import shutil
import signal

import pytest

from tests.support.cluster import Cluster

pytestmark = pytest.mark.e2e
NO_LOGIN = dict.fromkeys(("DIRAC_WMS_URL", "DIRAC_WMS_TOKEN", "DIRAC_WMS_FINGERPRINT"))
RAW = random.Random(0).randbytes(300_000)


def test_everything_comes_back_and_nothing_runs_unasked(database_url, tmp_path, request):
    is_mysql = database_url.startswith("mysql")
    backups = tmp_path / "backups"
    with Cluster(tmp_path / "cluster", database_url if is_mysql else None) as cluster:

        def sign_in(name, *options):
            """The environment of somebody who has saved a login string."""
            (home := cluster.folder / name).mkdir()
            login = cluster.json("token", "create", name, *options, "--login")["Login"]
            cluster.cli("login", stdin=login, env=NO_LOGIN | {"HOME": home})
            return NO_LOGIN | {"HOME": home}

        def db(*words):
            options = ["--db", cluster.database_url] if is_mysql else []
            return cluster.cli("db", *words, "--state", cluster.state, *options).stdout

        cluster.start_server("tls=true", "sandbox_quota_mb=77", "poll_seconds=0.1")
        ana, bob, eve = (sign_in(name) for name in ("ana", "bob", "eve"))
        site = sign_in("site", "--role", "agent", "--site", "here")
        agent = cluster.start_agent(env=site, trust=None)
        (cluster.work / "raw").write_bytes(RAW)
        cluster.cli("data", "put", "raw", "/users/user/ana/raw", env=ana)
        attributes = 'InputData = "/users/user/ana/raw"; OutputData = "twice"; OutputSandbox = "copy";'
        made = cluster.submit(cluster.script_job("cat raw raw >twice; cp raw copy", attributes), env=ana)
        cluster.cli("wait", made, env=ana)
        cluster.cli("delete", made, env=ana)
        cluster.cli("sites", "ban", "here")
        cluster.cli("delegate", "-", stdin="a-secret", env=ana)
        asks = 'DelegatedCredential = true; Site = "here";'
        killed = cluster.submit(cluster.script_job("echo ran", asks), env=ana)
        waiting = cluster.submit(cluster.script_job("cat raw", 'InputSandbox = "raw";'), env=bob)
        catalogue = cluster.json("data", "ls", env=ana)
        db("backup", backups)
        cluster.cli("kill", killed, env=ana)
        cluster.cli(
            "token", "revoke", *(t["TokenID"] for t in cluster.json("token", "list") if t["Owner"] == "eve")
        )

        cluster.stop_server(signal.SIGKILL)
        shutil.rmtree(cluster.state)
        cluster.state = cluster.folder / "new"
        if is_mysql:
            cluster.database_url = request.getfixturevalue("mariadb").new_database()
        said = db("restore", backups)
        assert "held until `dirac-wms db resume`: 1 of ana, 1 of bob" in said
        assert "Replicas: 2 good" in said and cluster.endpoint.url in said
        cluster.start_server("retry_backoff_seconds=0")

        assert (cluster.state / "operator.token").read_text().strip() == cluster.endpoint.token
        assert "revoked" in cluster.cli("jobs", env=eve, code=2).stderr
        assert cluster.json("quota", env=bob)[0]["QuotaBytes"] == 77 * 2**20
        assert cluster.json("data", "ls", env=ana) == catalogue
        cluster.cli("data", "get", *(file["Name"] for file in catalogue), "-D", "got", env=ana)
        assert {path.name: path.read_bytes() for path in (cluster.work / "got").iterdir()} == {
            "raw": RAW,
            "twice": RAW * 2,
        }
        cluster.cli("output", made, env=ana)
        assert (cluster.work / str(made) / "copy").read_bytes() == RAW

        cluster.cli("sites", "allow", "here")
        cluster.cli("wait", cluster.submit('Executable = "/bin/true";', env=bob), env=bob)
        for command in ("status", "why"):
            assert "dirac-wms db resume" in cluster.cli(command, killed, env=ana).stdout
        cluster.cli("db", "resume", env=ana, code=2)
        assert cluster.json("db", "resume", "--owner", "bob", "--state", cluster.state, env=NO_LOGIN)[
            "Held"
        ] == {"ana": 1}
        cluster.cli("wait", waiting, env=bob)
        cluster.cli("output", waiting, env=bob)
        assert (cluster.work / str(waiting) / "std.out").read_bytes() == RAW
        assert (cluster.job(killed)["Status"], cluster.job(killed)["Attempts"]) == ("Held", 0)
        assert "held until their owners delegate: 1 of ana" in cluster.cli("db", "resume").stdout
        assert agent.poll() is None
