"""ARC's REST interface, against a real CE with the fork back end."""

import base64
import contextlib
import json
import ssl
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from dirac_wms.agents.batch.arc import system
from dirac_wms.agents.batch.arc.rest import Rest
from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import BatchError, Rejected
from tests.batch.contract import GONE, Contract
from tests.batch.remote import credential, dead_port, private_file, with_options
from tests.support.batch import PYTHON, REAL, real_system
from tests.support.cluster import until
from tests.support.needs import missing

pytestmark = REAL


@pytest.fixture(scope="module")
def arc():
    with real_system("arc") as started:
        yield started


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@contextlib.contextmanager
def token_issuer(arc):
    """Publishes a key where the CE looks for it, and yields a function that signs tokens with it."""
    url = arc.environment.get("ARC_TOKEN_ISSUER") or missing("a token issuer", "it needs `unshare --mount`")
    key = rsa.generate_private_key(65537, 2048)
    modulus = encoded(key.public_key().public_numbers().n.to_bytes(256))
    keys = [{"kty": "RSA", "kid": "one", "use": "sig", "alg": "RS256", "n": modulus, "e": "AQAB"}]
    document = json.dumps({"issuer": url, "jwks_uri": f"{url}/keys", "keys": keys}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(document)))
            self.end_headers()
            self.wfile.write(document)

    def sign(subject, seconds=3600):
        claims = {"iss": url, "sub": subject, "aud": "arc", "exp": int(time.time()) + seconds}
        text = ".".join(
            encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "one"}, claims)
        )
        return f"{text}.{encoded(key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256()))}\n".encode()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(arc.folder / "pki/host.pem", arc.folder / "pki/host.key")
    with ThreadingHTTPServer(("127.0.0.1", urlsplit(url).port), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield sign
        finally:
            server.shutdown()


class TestArc(Contract):
    previewed = ("(count = 3)", "(memory = 234)", "(walltime = 7200)", '"short"', '"ENV/GPU"')
    placement = (("queue", "short"), ("directives", ['(runtimeenvironment = "ENV/GPU")']))

    @pytest.fixture
    def ce(self, arc):
        given = arc.environment
        options = {
            "url": given["ARC_REST_URL"].removesuffix("/rest/1.0"),
            "proxy": given["X509_USER_PROXY"],
            "ca_folder": given["X509_CERT_DIR"],
        }
        return {"type": "arc", "python": PYTHON, "options": options}

    @pytest.fixture
    def unreachable(self, ce):
        with dead_port() as port:
            yield with_options(ce, url=f"https://localhost:{port}")

    @pytest.fixture
    def hanging(self, ce):
        with dead_port(hanging=True) as port:
            yield with_options(ce, url=f"https://localhost:{port}")

    def test_a_job_whose_state_file_is_being_moved_has_not_gone(self, arc, ce, bench_for, monkeypatch):
        bench = bench_for(ce)
        ref = bench.submit(bench.job("exit 7"))
        assert bench.await_state(ref, *GONE).exit_code == 7
        file = arc.folder / f"control/finished/job.{ref.batch_id}.status"
        aside = file.rename(arc.folder / "aside")
        (arc.folder / f"control/job.{ref.batch_id}.xml").unlink(missing_ok=True)
        monkeypatch.setattr(system, "time", SimpleNamespace(sleep=lambda _: aside.rename(file)))
        (status,) = bench.system.status([ref])
        if aside.exists():
            aside.rename(file)
        # A survey that was under way may have put back the earlier state that the second file had.
        assert status.exit_code == 7 or status.state not in GONE

    def test_a_token_runs_a_job_with_its_resources(self, arc, ce, bench_for, tmp_path):
        path = tmp_path / "token"
        bench = bench_for({**with_options(ce, proxy="", token_file=str(path)), "queue": "fork"})
        with token_issuer(arc) as sign:
            for token, message in [(sign("tester", -1), "has expired"), (sign("other"), "doesn't authorise")]:
                private_file(path, token)
                with pytest.raises(Rejected, match=message):
                    bench.submit(bench.job())
            private_file(path, sign("tester"))
            job = bench.job("cat ./a*", cores=2, memory_mb=700, disk_mb=50)
            (odd := job.folder / """a")(dryrun="yes")('$(HOME)""").write_text("arrived")
            ref = bench.submit(replace(job, files=(odd,)))
            assert bench.await_state(ref, *GONE).exit_code == 0
            assert bench.system.fetch_log(ref) == "arrived"
            passed = set((arc.folder / f"control/job.{ref.batch_id}.grami").read_text().splitlines())
            wanted = ("count=2", "numnodes=1", "memory=350", "disk=50", "walltime=600", "queue='fork'")
            assert {f"joboption_{each}" for each in wanted} <= passed
            bench.system.clean([ref])
            bench.await_state(ref, State.MISSING)
        assert not (arc.folder / "session" / ref.batch_id).exists()

    def test_an_odd_queue_stays_a_value(self, ce, bench_for):
        bench = bench_for({**ce, "queue": 'fork")(priority="1'})
        with pytest.raises(Rejected, match=r'queue fork"\)\(priority="1 '):
            bench.submit(bench.job())

    def test_a_poll_is_two_requests_for_many_jobs(self, ce, bench_for, monkeypatch):
        bench, requests, send = bench_for(ce), [], Rest.send
        monkeypatch.setattr(Rest, "send", lambda *given: requests.append(given) or send(*given))
        refs = [bench.job().ref(f"{number:054}") for number in range(500)]
        for ref in refs:
            (ref.folder / "remote.id").write_text(f"{ref.name} {ref.batch_id}")
        found = bench.system.status(refs)
        assert ({each.state for each in found}, len(requests)) == ({State.MISSING}, 2)

    def test_credentials_that_fail_are_named(self, arc, ce, bench_for, tmp_path):
        (tmp_path / "empty").mkdir()
        for options, message in [
            ({"proxy": credential(arc, tmp_path / "old", "TestUser", days=-1)}, "expired at"),
            (
                {"proxy": credential(arc, tmp_path / "new", "Stranger")},
                "doesn't authorise /O=Test/CN=Stranger",
            ),
            ({"ca_folder": str(tmp_path / "empty")}, "has a certificate that fails against"),
        ]:
            bench = bench_for(with_options(ce, **options))
            with pytest.raises(Rejected, match=message):
                bench.submit(bench.job())
            with pytest.raises(BatchError, match=message):
                bench.system.status([bench.job().ref("abc")])

    def test_it_counts_the_cpus(self, ce, bench_for):
        assert until(bench_for(ce).system.count_cpus, "the first survey") >= 1
