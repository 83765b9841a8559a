"""What docs/operators/scaling.md asks of any proxy, on real ones with the examples in services/."""

import contextlib
import re
import ssl
import threading
from types import SimpleNamespace

import pytest

from dirac_wms.client.session import _BULK_SILENCE_SECONDS
from dirac_wms.server.tls import own_identity
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.transport import Connection
from tests.support.needs import ROOT
from tests.support.proxies import reverse_proxy
from tests.wire.servers import Server

pytestmark = [pytest.mark.server, pytest.mark.parametrize("kind", ["haproxy", "nginx"])]
# Each example's file, its time-out for a reply, and the others that are running meanwhile.
EXAMPLES = {
    "haproxy": ("haproxy.cfg", "timeout server", ["timeout client"]),
    "nginx": ("nginx.conf", "proxy_read_timeout", ["keepalive_timeout"]),
}


def line_of(kind, name):
    """The setting's text, and its seconds."""
    found = re.search(rf"{name} (\d+)([sm])", (ROOT / "services" / EXAMPLES[kind][0]).read_text())
    return found[0], int(found[1]) * {"s": 1, "m": 60}[found[2]]


@contextlib.contextmanager
def behind(kind, folder, changes=None):
    """A connection through the proxy, and the operations that have reached either server."""

    def behave(request):
        name = request.path.rpartition("/")[2]
        request.body()
        if request.command == "POST":
            reached.append(name)
        if name == "crash":
            return request.hang_up()
        over.wait({"slow": 2.5, "endless": None}.get(name, 0))
        return request.answer(True)

    shared, reached, over = folder / "shared", [], threading.Event()
    shared.mkdir()
    own_identity(shared, ["localhost"])
    both = SimpleNamespace(context=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    both.context.load_cert_chain(shared / "tls.crt", shared / "tls.key")
    with (
        Server(behave, both) as first,
        Server(behave, both) as second,
        reverse_proxy(kind, folder, [first.port, second.port], changes) as (url, fingerprint),
        Connection(Endpoint(url, "token", fingerprint)) as connection,
    ):
        try:
            yield connection, reached
        finally:
            over.set()


def test_a_post_that_a_server_has_received_goes_to_no_other(kind, tmp_path):
    # The first finds no connection open, and the last one that has been used before.
    names = ["crash", "fine", "fine", "fine", "crash"]
    changes = {"fail_timeout=5s": "max_fails=0"} if kind == "nginx" else {}  # or both would be shunned
    with behind(kind, tmp_path, changes) as (connection, reached):
        for name in names:
            connection.close()  # as a client does before what isn't safe to repeat
            with pytest.raises(WireError) if name == "crash" else contextlib.nullcontext():
                connection.call(name, {})
        assert reached == names


def test_a_reply_is_waited_for_longer_than_any_client_does(kind, tmp_path):
    """Nobody can wait 15 minutes, so this shows that the long time-out is the one that counts."""
    _, name, others = EXAMPLES[kind]
    line, seconds = line_of(kind, name)
    assert seconds > _BULK_SILENCE_SECONDS
    for folder in ("others", "own"):
        (tmp_path / folder).mkdir()
    short = {line_of(kind, other)[0]: f"{other} 2s" for other in others}
    with behind(kind, tmp_path / "others", short) as (connection, _):
        assert connection.call("slow", {}) is True
    with behind(kind, tmp_path / "own", {line: f"{name} 1s"}) as (connection, reached):
        with pytest.raises(WireError, match="504"):
            connection.call("endless", {})
        assert reached.count("endless") <= 1
