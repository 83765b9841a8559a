"""Against real HTCondor daemons that are set up as a CE."""

import glob
import json
import os
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jwt
import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.htcondor_ce import client
from dirac_wms.pilot.isolation import landlock
from tests.batch.contract import Contract, start_agent
from tests.batch.remote import dead_port, private_file, with_options
from tests.support.batch import REAL, real_system
from tests.support.cluster import until
from tests.support.htcondor_ce import htcondor_ce_settings
from tests.support.issuer import Issuer
from tests.support.needs import missing

pytestmark = REAL

SCOPES = "compute.create compute.read compute.modify compute.cancel"


@pytest.fixture(scope="module")
def site():
    with real_system("htcondor-ce") as system:
        yield system


@pytest.fixture(scope="module")
def scitoken(site):
    """Signs WLCG tokens, with a key that the CE fetches from the issuer."""
    if "CE_TAKES_SCITOKENS" not in site.environment:
        missing("a token issuer", "it needs `unshare --mount`")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(site.folder / "pki/host.pem", site.folder / "pki/host.key")
    usual = {"sub": "pilot", "aud": site.environment["CE_HOST"], "scope": SCOPES}
    with Issuer("wlcg", tls=tls) as issuer:
        yield lambda **claims: issuer.token(usual | claims)


def ads(site, job):
    """The job as it was submitted, and then its routed copy."""
    listing = site.run("condor_q", "-allusers", "-json", "-constraint", f'JobBatchName == "{job.name}"')
    return sorted(json.loads(listing or "[]"), key=lambda ad: ad["ClusterId"])


def in_spool(site, pattern):
    """Unlike Path.glob, it bears the folders that the schedd is removing."""
    return [Path(path) for path in glob.glob(f"{site.folder}/spool/{pattern}", recursive=True)]


def await_no_trace(site, job):
    until(lambda: not ads(site, job), "the job to leave the queue")
    cluster = job.batch_id.partition(".")[0]
    until(lambda: not in_spool(site, f"**/cluster{cluster}.*"), "its spool to go")


def change_worker(monkeypatch, tmp_path, spool):
    """Puts that function in the place of the bindings' `spool`."""
    lines = [
        "import os, runpy",
        f"worker = runpy.run_path({client._WORKER!r})",
        "connect = worker['Schedd'].__init__",
        f"def changed(self, *args): connect(self, *args); self.schedd.spool = {spool}",
        "worker['Schedd'].__init__ = changed",
        "worker['main']()",
    ]
    (tmp_path / "worker.py").write_text("\n".join(lines))
    monkeypatch.setattr(client, "_WORKER", str(tmp_path / "worker.py"))


class TestHtcondorCe(Contract):
    previewed = ("+xcount = 3", "+maxMemory = 700", "request_gpus = 1", "+maxWallTime = 120\n", '"short"')
    placement = (("queue", "short"),)
    refusal = "this CE has no queue nowhere"

    @pytest.fixture
    def ce(self, site):
        return htcondor_ce_settings(site)

    @pytest.fixture
    def unreachable(self, ce):
        with dead_port() as port:
            yield with_options(ce, host=f"localhost:{port}")

    @pytest.fixture
    def hanging(self, ce):
        with dead_port(hanging=True) as port:
            yield with_options(ce, host=f"localhost:{port}")

    def test_a_scitoken_gets_the_resources_and_the_log_and_leaves_nothing(
        self, site, ce, scitoken, bench_for, monkeypatch, tmp_path
    ):
        monkeypatch.setenv("BEARER_TOKEN", token := scitoken())
        # As for a CE whose CA is one of the system's.
        monkeypatch.setenv("SSL_CERT_FILE", str(site.folder / "pki/ca.pem"))
        monkeypatch.setenv("X509_CERT_DIR", "/absent")
        bench = bench_for({**with_options(ce, token_file="", ca_folder=""), "queue": "short"})
        body = 'cat "$_CONDOR_MACHINE_AD" | grep -E "^(Cpus|Memory|GPUs) "; env; cat "$_CONDOR_JOB_AD"; ls'
        job = bench.submit(bench.job(body, cores=3, memory_mb=1024, gpus=1, seconds=7141))
        unread = bench.submit(bench.job())
        assert [bench.await_state(each, State.ENDED).exit_code for each in (job, unread)] == [0, 0]
        submitted = ads(site, job)[0]
        spooled = [path.read_text() for path in in_spool(site, f"*/*/cluster{submitted['ClusterId']}.*/*")]
        assert any(body in text for text in spooled)
        if landlock.features():
            # A CE that names another folder for the log gets nothing written there.
            site.run("condor_qedit", job.batch_id, "SUBMIT_Iwd", json.dumps(str(tmp_path)))
            with pytest.raises(BatchError, match="Permission denied"):
                bench.system.fetch_log(job)
            assert os.listdir(tmp_path) == []
            site.run("condor_qedit", job.batch_id, "SUBMIT_Iwd", json.dumps(submitted["SUBMIT_Iwd"]))
        log = bench.system.fetch_log(job)
        granted = {"Cpus = 3", "Memory = 1024", "GPUs = 1", "BatchRuntime = 7200", 'BatchQueue = "short"'}
        assert granted <= set(log.splitlines())
        # This test is root, so the file system's word would have given another owner.
        assert (submitted["Owner"], submitted["AuthTokenSubject"]) == (site.user, "pilot")
        assert not any(token.rpartition(".")[2] in text for text in (log, *spooled))
        bench.system.clean([job, unread])
        for each in (job, unread):
            await_no_trace(site, each)
        assert bench.system.fetch_log(job) == log

    def test_each_call_uses_its_own_ces_token_as_it_is_now(self, site, ce, scitoken, bench_for, tmp_path):
        path = private_file(tmp_path / "token", b"")
        renewed, steady = bench_for(with_options(ce, token_file=path)).system, bench_for(ce).system
        genuine = Path(ce["options"]["token_file"]).read_text().strip()
        claims = jwt.decode(genuine, options={"verify_signature": False})
        for token, words in [
            (scitoken(exp=86400), "expired at 1970-01-02 00:00 UTC"),
            (scitoken(aud="elsewhere:9619"), "SCITOKENS"),
            (scitoken(sub="stranger"), "SCITOKENS|DENIED"),
            (scitoken(scope="compute.read"), "DENIED"),
            (jwt.encode(claims, secrets.token_bytes(32), headers={"kid": "POOL"}), "IDTOKENS"),
        ]:
            Path(path).write_text(token)
            with pytest.raises(Rejected, match=words) as refusal:
                renewed.check_access()
            assert token.rpartition(".")[2] not in refusal.value.message
            assert "token" in renewed.advice(refusal.value.message)
        Path(path).write_text(scitoken())
        assert f"as {site.user}@" in renewed.check_access()
        renewed.close()
        assert f"as {site.user}@" in steady.check_access()

    def test_a_scitoken_goes_only_to_a_ce_that_the_cas_vouch_for(self, ce, scitoken, bench_for, tmp_path):
        path = private_file(tmp_path / "token", scitoken().encode())
        system = bench_for(with_options(ce, token_file=path, ca_folder=str(tmp_path))).system
        with pytest.raises(Rejected, match="certificate") as refusal:
            system.check_access()
        assert "ca_folder" in system.advice(refusal.value.message)

    def test_a_wrong_address_is_named(self, ce, unreachable, bench_for):
        for settings, words, advice in [
            (unreachable, "Connection refused", "options.host"),
            (with_options(ce, schedd="other"), "no schedd called other, but localhost", "options.schedd"),
        ]:
            system = bench_for(settings).system
            with pytest.raises(Rejected, match=words) as refusal:
                system.check_access()
            assert advice in system.advice(refusal.value.message)

    def test_close_interrupts_a_call(self, hanging, bench_for):
        system = bench_for({**hanging, "command_timeout_seconds": 3600}).system
        with ThreadPoolExecutor() as threads:
            call = threads.submit(system.check_access)
            until(lambda: system._client.runner._running, "the call to begin")
            system.close()
            with pytest.raises(Uncertain, match="signal 9"):
                call.result()

    def test_a_job_whose_files_were_never_sent_is_found_and_removed(
        self, site, ce, bench_for, monkeypatch, tmp_path
    ):
        bench = bench_for(ce)
        job = bench.job()
        change_worker(monkeypatch, tmp_path, "lambda _: os.kill(os.getpid(), 9)")
        with pytest.raises(Uncertain):
            bench.system.submit(job)
        (found,) = bench_for(ce).system.status([job.ref()])
        assert found.state is State.ENDED and "before its files were sent" in found.reason
        bench.system.clean([job.ref(found.batch_id)])
        await_no_trace(site, job.ref(found.batch_id))

    def test_a_job_whose_files_are_refused_is_taken_back(self, site, ce, bench_for):
        bench = bench_for({**ce, "directives": ["transfer_input_files = absent.txt"]})
        job = bench.job()
        with pytest.raises(Rejected, match=r"absent\.txt"):
            bench.system.submit(job)
        until(lambda: not ads(site, job), "the job to leave the queue")

    def test_a_waiting_job_counts_until_it_is_held_and_is_then_stuck(self, site, ce, bench_for):
        bench = bench_for({**ce, "queue": "unrouted"})
        job = bench.submit(bench.job())
        until(lambda: bench.system.status([job])[0].reason == "no route has taken it yet", "its release")
        assert bench.system.count_queued() == 1
        # Another community's pilot, which waits for a share of its own.
        other = f'executable = /bin/true\nbatch_name = {bench.job().name}\n+queue = "unrouted"\nqueue\n'
        words = [
            "setpriv",
            "--reuid=daemon",
            "--regid=daemon",
            "--clear-groups",
            "condor_submit",
            "-terse",
            "-",
        ]
        theirs = subprocess.check_output(
            words, input=other, text=True, cwd="/", env=os.environ | site.environment
        )
        assert bench.system.count_queued() == 1
        site.run("condor_rm", theirs.split()[0])
        site.run("condor_hold", "-reason", "for repairs", job.batch_id)
        (found,) = bench.system.status([job])
        assert (found.state, found.stuck) == (State.QUEUED, True) and "for repairs" in found.reason
        assert bench.system.count_queued() == 0

    def test_a_job_that_the_site_holds_for_a_failure_ends_with_the_reason(self, site, ce, bench_for):
        bench = bench_for({**ce, "shell": "/absent/sh"})
        job = bench.submit(bench.job())
        assert "/absent/sh" in bench.await_state(job, State.ENDED).reason
        bench.system.clean([job])
        await_no_trace(site, job)

    def test_a_running_job_counts_once_and_does_not_start_again_after_eviction(self, site, ce, bench_for):
        bench = bench_for(ce)
        until(lambda: bench.system.count_cpus() == 0, "earlier jobs to end")
        job = bench.submit(bench.job("sleep 600", cores=3))
        bench.await_state(job, State.RUNNING)
        assert bench.system.count_cpus() == 3
        until(lambda: ads(site, job)[1].get("NumJobStarts"), "its start")
        site.run("condor_vacate_job", "-fast", ads(site, job)[0]["RoutedToJobId"])
        bench.await_state(job, State.MISSING)

    @pytest.mark.e2e
    def test_jobs_run_through_a_pilot(self, ce, shared_cluster):
        """And the pilot's log comes back, to the next agent if this one stops first."""
        earlier = set(shared_cluster.folder.glob("agent-*"))
        super().test_jobs_run_through_a_pilot(ce, shared_cluster)
        (state,) = set(shared_cluster.folder.glob("agent-*")) - earlier
        agent = start_agent(
            shared_cluster, {**ce, "poll_seconds": 0.5}, site=state.name.removeprefix("agent-")
        )
        try:
            logs = until(lambda: list((state / "logs").iterdir()), "the pilot's log")
        finally:
            agent.terminate()
            agent.wait()
        assert "Leaving: The pilot had no work" in logs[0].read_text()

    @pytest.mark.e2e
    def test_doctor_says_what_to_try(self, ce, shared_cluster, tmp_path):
        ces = [ce, {**with_options(ce, token_file=str(tmp_path / "absent")), "name": "tokenless"}]
        config = shared_cluster.write("doctor.yaml", json.dumps({"site": "grid", "ces": ces}))
        *good, tokenless = shared_cluster.json("doctor", "--config", config, "--until", "script", code=1)
        assert all(each["OK"] for each in good) and "+xcount = 1" in good[-1]["Text"]
        assert tokenless["Step"] == "auth" and "options.token_file" in tokenless["Advice"]
