"""One session over two servers, behind the example reverse proxies."""

import http.client
import ssl

import pytest

from tests.support.farm import Farm, Server
from tests.support.needs import free_port
from tests.support.portal import Visitor
from tests.support.proxies import reverse_proxy

pytestmark = [pytest.mark.e2e, pytest.mark.server]


class OverTls(Visitor):
    def connect(self):
        # The tests' certificates are self-signed.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=90, context=context)


def test_a_session_needs_no_particular_server(tmp_path, mariadb):
    with Farm(tmp_path, mariadb, "tls=true", "public_url=https://localhost") as farm:
        # A server names only its public address, so each is told its port.
        ports = {"a": free_port(), "b": free_port()}
        for name, port in ports.items():
            process = farm.spawn(*farm.words(name), "--listen", f"127.0.0.1:{port}")
            farm.servers[name] = Server(process, tmp_path / name)
        for name, server in farm.servers.items():
            server.await_start(farm).endpoint.port = ports[name]
        token = server.endpoint.token
        for kind in ("haproxy", "nginx"):
            with reverse_proxy(kind, tmp_path, ports.values()) as (url, _):
                visitor = OverTls(int(url.rpartition(":")[2]))
                visitor.sign_in(token)
                assert [name.partition("-")[0] for name in visitor.cookies] == ["__Host", "__Secure"]
                form = visitor.get("/submit").forms[-1]["fields"]
                jdl = f'Executable = "run.sh"; JobName = "by {kind}";'
                page = visitor.upload(
                    "/submit", [*form, ("jdl", jdl), ("do", "submit")], [("files", "run.sh", b"x")]
                )
                assert visitor.press(page, "Hold").messages == ["Held 1 job."]
                for server in farm.servers.values():
                    visitor.port = server.endpoint.port
                    assert f"by {kind}" in visitor.get("/jobs").text
