"""Requests that a test sends a piece at a time, and the server's own counts of them."""

import http.client
import json
import socket
import ssl

from prometheus_client.parser import text_string_to_metric_families

from dirac_wms.wire.transport import Connection
from tests.support.cluster import PATIENCE_SECONDS, until


class Sockets:
    """To a cluster's server. Leaving the block closes them all."""

    def __init__(self, cluster):
        self.endpoint = cluster.endpoint
        self._opened = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self._opened:
            sock.close()

    def open(self, shake_hands=True):
        sock = socket.socket()
        # So that a reader that doesn't read is soon felt.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * 1024)
        sock.settimeout(PATIENCE_SECONDS)
        sock.connect(("127.0.0.1", self.endpoint.port))
        if self.endpoint.secure and shake_hands:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            sock = context.wrap_socket(sock)
        self._opened.append(sock)
        return sock

    def begin(self, token, request, *headers, body=b""):
        sock = self.open()
        lines = [f"{request} HTTP/1.1", f"Authorization: Bearer {token}", *headers, "", ""]
        sock.sendall("\r\n".join(lines).encode() + body)
        return sock

    def post(self, token, operation, /, **arguments):
        body = json.dumps(arguments).encode()
        return self.begin(token, f"POST /api/v1/{operation}", f"Content-Length: {len(body)}", body=body)

    def metric(self, name, **labels):
        sink = _Text()
        with Connection(self.endpoint) as connection:
            connection.download("/metrics", sink)
        samples = (one for family in text_string_to_metric_families("".join(sink)) for one in family.samples)
        (value,) = (one.value for one in samples if (one.name, one.labels) == (f"dirac_wms_{name}", labels))
        return value

    def await_metric(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value, f"{name} {labels} to be {value}")


class _Text(list):
    def write(self, data):
        self.append(data.decode())


def reply_to(sock):
    """With its headers read."""
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply
