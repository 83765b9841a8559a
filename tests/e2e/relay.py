"""A loopback relay in front of one server, which can cut a connection at a chosen moment."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress

from tests.wire.servers import with_tls_if_asked


class Relay(socketserver.ThreadingTCPServer):
    """It cuts the first connection for which `cut_when(request, reply)` holds, given the bytes so far.

    It reads along, since it has the key of the cluster's server. With `as_proxy` it doesn't, and each
    connection starts with a CONNECT, which is recorded. Whatever that names, it only connects to that server.
    """

    daemon_threads = True

    def __init__(self, cluster, cut_when=lambda request, reply: False, as_proxy=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port = cluster.endpoint.port
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(cluster.state / "tls.crt", cluster.state / "tls.key")
        self.cut_when = cut_when
        self.as_proxy = as_proxy
        self.has_cut = threading.Event()
        self.connects = []
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            if self.server.as_proxy:
                self._accept_connect()
                self._pump(upstream)
                return
            with with_tls_if_asked(self.request, self.server.context) as self.request:
                self._pump(upstream)

    def _accept_connect(self):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := self.request.recv(1)):
            head += byte
        self.server.connects.append(head.decode())
        self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")

    def _pump(self, upstream):
        relay, request, reply = self.server, b"", b""
        while True:
            source = select.select([self.request, upstream], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            if source is upstream:
                reply += data
            elif reply or not request:
                request, reply = data, b""
                relay.requests.append(data.partition(b" HTTP/")[0])
            else:
                request += data
            if not relay.has_cut.is_set() and relay.cut_when(request, reply):
                relay.has_cut.set()
                return
            (self.request if source is upstream else upstream).sendall(data)
