"""GRAM5, against a real gatekeeper with the fork job manager."""

import os
import signal
import ssl
import urllib.error
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest

from dirac_wms.agents.batch import delivery
from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.gram.files import FileServer
from dirac_wms.agents.batch.grid_security import tls_context
from tests.batch.contract import GONE, Contract
from tests.batch.remote import credential, dead_port, private_file, with_options
from tests.support.batch import PYTHON, REAL, real_system
from tests.support.cluster import file_sizes, is_alive, until

pytestmark = REAL


@pytest.fixture(scope="module")
def gram():
    with real_system("gram") as system:
        yield system


class TestGram(Contract):
    previewed = ("(count = 3)", "(max_memory = 700)", "(max_wall_time = 120)", '"short"', '"physics"')
    refused = (("directives", ["(nowhere = 1)"]),)
    refusal = "RSL parameters is not supported"
    keeps_exit_code = False

    @pytest.fixture
    def ce(self, gram, tmp_path):
        given = gram.environment
        options = {
            "contact": given["GRAM_CONTACT"],
            # Globus reads only a proxy that is the caller's own.
            "proxy": private_file(tmp_path / "proxy", Path(given["X509_USER_PROXY"]).read_bytes()),
            "ca_folder": given["X509_CERT_DIR"],
            "stage_host": "localhost",
        }
        return {"type": "gram", "python": PYTHON, "options": options}

    @pytest.fixture
    def unreachable(self, ce):
        with dead_port() as port:
            yield with_options(ce, contact=f"localhost:{port}")

    @pytest.fixture
    def hanging(self, ce):
        with dead_port(hanging=True) as port:
            yield with_options(ce, contact=f"localhost:{port}")

    def test_a_job_outlives_its_manager(self, gram, ce, unreachable, bench_for):
        bench = bench_for(ce)
        ref, second = (bench.submit(bench.job("sleep 600")) for _ in range(2))
        bench.await_state(second, State.RUNNING)
        (pid_file,) = gram.folder.glob("jm/jobs/*/*/*.pid")
        os.kill(manager := int(pid_file.read_text()), signal.SIGKILL)
        until(lambda: not is_alive(manager), "the job manager to end")
        with pytest.raises(BatchError, match="the gatekeeper may be down"):
            bench_for(unreachable).system.status([ref])
        assert [each.state for each in bench.system.status([ref, second])] == [State.RUNNING] * 2
        # One that knows only the first contact.
        later = bench_for(ce)
        assert later.await_state(ref, State.RUNNING).batch_id == ref.batch_id
        later.system.cancel([ref])
        assert "cancelled" in later.await_state(ref, State.ENDED).reason
        later.system.clean([ref])
        later.await_state(ref, State.MISSING)
        assert f"{ref.name}.log" not in {path.name for path in file_sizes(gram.folder)}

    def test_a_job_is_not_committed_until_its_contact_is_noted(self, ce, bench_for, monkeypatch):
        keep_receipt = delivery.keep_receipt

        def note_and_die(*arguments):
            keep_receipt(*arguments)
            raise KeyboardInterrupt

        monkeypatch.setattr(delivery, "keep_receipt", note_and_die)
        bench = bench_for(ce)
        with pytest.raises(KeyboardInterrupt):
            bench.submit(job := bench.job())
        later = bench_for(ce)
        (found,) = later.system.status([job.ref()])
        assert (found.state, later.system.count_queued()) == (State.QUEUED, 1)
        later.system.cancel([job.ref(found.batch_id)])
        later.await_state(job.ref(), *GONE)

    def test_odd_words_stay_values(self, gram, ce, bench_for):
        odd = """a")(dry_run="yes")(x='$(HOME)"""
        bench = bench_for({**ce, "queue": odd, "account": odd, "work_folder": str(gram.work)})
        job = bench.job("cat ./a*", cores=2, memory_mb=700)
        (job.folder / odd).write_text("arrived")
        ref = bench.submit(replace(job, files=(job.folder / odd,)))
        bench.await_state(ref, State.ENDED)
        assert bench.system.fetch_log(ref) == "arrived"
        assert list(gram.work.glob(f"*/{job.name}.log"))

    def test_credentials_that_fail_are_named(self, gram, ce, bench_for, tmp_path):
        for proxy, message in [
            (credential(gram, tmp_path / "old", "TestUser", days=-1), "expired at"),
            (credential(gram, tmp_path / "stranger", "Stranger"), "admits the proxy's owner"),
            (str(tmp_path / "none"), "can't read the proxy"),
        ]:
            bench = bench_for(with_options(ce, proxy=proxy))
            with pytest.raises(Rejected, match=message):
                bench.submit(bench.job())

    def test_only_the_jobs_files_are_served(self, ce):
        ca_folder, proxy = ce["options"]["ca_folder"], ce["options"]["proxy"]

        def fetch(url, shown):
            context = tls_context(ca_folder, shown)
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
            handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
            with urllib.request.build_opener(*handlers).open(url) as reply:
                return reply.read()

        serving = tls_context(ca_folder, proxy, serving=True)
        with FileServer.on_any("localhost", [0], serving, {"a": b"content"}, 60) as server:
            url = server.url("localhost")
            assert fetch(f"{url}/a", proxy) == b"content"
            for wrong in (f"{url}0/a", f"{url}/{proxy}"):
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    fetch(wrong, proxy)
            with pytest.raises(OSError):
                fetch(f"{url}/a", "")
