"""What an operator does to a server, with real processes."""

import json
import re
import shutil
import signal
import threading
import xmlrpc.client
from contextlib import ExitStack

import pytest

from dirac_wms.client import Client
from dirac_wms.core.errors import NotPermitted, Unavailable
from dirac_wms.server.main import load_settings
from dirac_wms.services.common.settings import ServerSettings
from tests.support.cluster import Cluster, setting, until
from tests.support.issuer import METADATA, Issuer
from tests.support.needs import ROOT

pytestmark = pytest.mark.e2e
TRUE = 'Executable = "/bin/true";'


def test_a_backup_taken_under_load_is_restored_and_its_jobs_finish(database_url, tmp_path, request):
    is_mysql = database_url.startswith("mysql")

    def new_databases():
        names = ("database_url", "provenance_url") if is_mysql else ()
        return [f"{name}={request.getfixturevalue('mariadb').new_database()}" for name in names]

    def db(*words):
        return cluster.json("db", *words, "--state", cluster.state, *(f"--set={url}" for url in urls))

    with Cluster(tmp_path / "cluster") as cluster:
        urls, pace = new_databases(), ("archive_after_seconds=0", "poll_seconds=0.05")
        cluster.start_server(*urls, *pace)
        cluster.start_agent(slots=3)
        gate, acknowledged, enough = cluster.work / "gate", [], threading.Event()
        script = f"echo started > {cluster.work}/started; until [ -e {gate} ]; do sleep 0.1; done; cat big"
        text = cluster.write("big", "".join(map(str, range(30_000)))).read_text()
        slow = cluster.submit(cluster.script_job(script, 'InputSandbox = "big";'))
        cluster.await_file("started")

        def load():
            with Client.from_login(cluster.endpoint.login_string()) as client:
                while not enough.wait(0.03):
                    acknowledged.append(client.session.call("submitJob", jdl=TRUE))

        loader = threading.Thread(target=load)
        loader.start()
        try:
            until(lambda: len(acknowledged) > 20, "the load")
            first = set(acknowledged[:11])
            until(lambda: first.isdisjoint(job["JobID"] for job in cluster.client.jobs()), "archiving")
            before = list(acknowledged)
            db("backup", tmp_path / "backups")
        finally:
            enough.set()
            loader.join()
        lost = cluster.submit(TRUE)

        # The disk is lost, while the agent and its pilot carry on.
        cluster.stop_server(signal.SIGKILL)
        shutil.rmtree(cluster.state)
        urls = new_databases()
        report = db("restore", tmp_path / "backups")
        assert report["Requeued"] >= 1
        assert report["Rows"]["Provenance DB"] > 10
        gate.touch()
        cluster.start_server(*urls, *pace)
        assert cluster.submit(TRUE) == report["NextJobID"] > lost
        cluster.cli("db", "resume")
        jobs = cluster.json("wait", slow, f"{before[0]}-{lost}", report["NextJobID"])
        assert {job["JobID"] for job in jobs} >= {slow, *before}
        assert (cluster.job(slow)["Attempts"], cluster.output(slow)) == (2, text)
        history = cluster.json("history", f"{slow}-{lost}")
        finished = [row["JobID"] for row in history if row["Status"] == "Outputready"]
        assert len(finished) == len(set(finished)) == len(jobs) - 1


def test_single_sign_on_json_logs_and_the_audit_trail(tmp_path):
    with Cluster(tmp_path) as cluster, Issuer("wlcg") as issuer, Issuer() as hung, ExitStack() as stack:
        cluster.start_server(
            setting("issuers", [issuer.settings(), hung.settings(name="x")]), "log_format=json"
        )
        cluster.start_agent("--set", "log_format=json")
        url = cluster.endpoint.url

        def client(token):
            return stack.enter_context(Client(url, token, cluster.endpoint.fingerprint, patience_seconds=0))

        # More callers wait for one issuer than the server has threads for tokens.
        hung.answering.clear()
        hung.pages[METADATA], refusals = 500, []

        def wait_for_hung():
            with pytest.raises(Unavailable, match="keys of the issuer x") as refusal:
                client(hung.token()).whoami()
            refusals.append(refusal)

        waiters = [threading.Thread(target=wait_for_hung) for _ in range(20)]
        for waiter in waiters:
            waiter.start()
        until(lambda: hung.requests, "the fetch")
        assert client(issuer.token()).whoami()["owner"] == "ana@iam"
        hung.answering.set()
        for waiter in waiters:
            waiter.join()
        assert (len(refusals), hung.requests) == (20, [METADATA])

        token_file = cluster.write("token", issuer.token())
        ana = {"DIRAC_WMS_URL": None, "DIRAC_WMS_TOKEN": None, "BEARER_TOKEN_FILE": token_file}
        assert "as ana@iam (user)" in cluster.cli("login", url, env=ana).stdout
        job = cluster.submit(cluster.script_job("echo hello"), env=ana)
        (record,) = cluster.json("wait", job, env=ana)
        assert (record["Owner"], record["OwnerGroup"]) == ("ana@iam", "atlas")
        robot, name = client(issuer.token({"sub": "http://ci/7"})), "/atlas/user/http%3A%2F%2Fci%2F7@iam/x"
        robot.put_data(cluster.write("x", "data"), name)
        assert robot.session.call("getData", name=name) == "ZGF0YQ=="
        token_file.write_text(issuer.token({"exp": 1_000_000_000}))
        assert "the token expired" in cluster.cli("status", job, env=ana, code=2).stderr

        token = issuer.token({"scope": "compute.read"})
        with xmlrpc.client.ServerProxy(url.replace("//", f"//me:{token}@") + "/RPC2") as proxy:
            assert proxy.getJobStatus(job)["Status"] == "Outputready"
        reader, creator = client(token), client(issuer.token({"scope": "compute.create"}))
        for action, scope in [
            (lambda: reader.session.call("submitJob", jdl=TRUE), "create"),
            (lambda: reader.session.call("killJob", id=job), "cancel"),
            (lambda: reader.put_data(token_file, "/atlas/user/ana@iam/x"), "modify"),
            (lambda: creator.status(job), "read"),
        ]:
            with pytest.raises(NotPermitted, match=f"needs the scope compute.{scope}"):
                action()

        cluster.cli("sites", "ban", "here")
        cluster.put("/users/x", "data")
        actions = [entry["Action"] for entry in cluster.json("audit")]
        assert actions == ["finishUpload", "putData", "beginUpload", "setSiteState", "exchangeToken"]
        assert 'site="here" state="Banned"' in cluster.cli("audit", "--last", "1h").stdout

        def logged(name):
            text = next(tmp_path.glob(f"*-{name}.log")).read_text()
            return [json.loads(line) for line in text.split("\n")[:-1]]

        ended = until(
            lambda: [line for line in logged("serve") if line.get("state") == "Outputready"], "the log"
        )
        assert [(line["job_id"], line["attempt"]) for line in ended] == [(job, 1)]
        assert logged("agent")
        assert "eyJ" not in cluster.logs()


def test_the_example_settings_show_every_one_and_its_default(tmp_path):
    example = ROOT / "config/server.yaml"
    assert load_settings(example, ()) == ServerSettings()
    text = re.sub(r"^# (?=[a-z_]+:|  )", "", example.read_text(), flags=re.MULTILINE)
    assert set(re.findall(r"^(\w+):", text, re.MULTILINE)) == set(ServerSettings.__struct_fields__)
    (tmp_path / "all.yaml").write_text(text)
    assert load_settings(tmp_path / "all.yaml", ()).issuers[0].groups["/atlas"] == "atlas"
