"""The short-lived HTTPS server from which a GRAM job manager fetches one job's files.

Globus's own GASS server would give every file of the agent's account to anyone with the delegated proxy,
and payloads can read that proxy.
"""

import contextlib
import secrets
import socket
import socketserver
import ssl
import threading
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Self

from dirac_wms.agents.batch.base import LOG_BYTES
from dirac_wms.agents.batch.errors import Rejected


class FileServer(socketserver.ThreadingTCPServer):
    """Serves only `files`, under a path that can't be guessed, to a client that `context` verifies."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self, address: tuple[str, int], context: ssl.SSLContext, files: Mapping[str, bytes], seconds: float
    ) -> None:
        super().__init__(address, _Handler)
        self.context, self.files, self.seconds = context, files, seconds
        self.secret = secrets.token_hex(16)
        self.upload = b""
        self.uploaded = threading.Event()

    @classmethod
    def on_any(
        cls,
        host: str,
        ports: Sequence[int],
        context: ssl.SSLContext,
        files: Mapping[str, bytes],
        seconds: float,
    ) -> Self:
        """On the first of the ports that is free."""
        cause: object = "no port is given"
        for port in ports:
            try:
                return cls((host, port), context, files, seconds)
            except OSError as error:
                cause = error.strerror
        raise Rejected(f"can't listen on {host} for the gatekeeper: {cause}; see options.stage_host")

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def url(self, host: str) -> str:
        return f"https://{host}:{self.server_address[1]}/{self.secret}"

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(self.seconds)
        # A transfer that breaks off is reported by the job manager, as the job's failure.
        with contextlib.suppress(OSError, ValueError), self.context.wrap_socket(request, True) as secure:
            _Handler(secure, ("", 0), self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: FileServer

    def do_GET(self) -> None:
        content = self.server.files.get(self._name())
        self._answer(HTTPStatus.NOT_FOUND if content is None else HTTPStatus.OK, content or b"")

    def do_PUT(self) -> None:
        if not self._name():
            self._answer(HTTPStatus.NOT_FOUND, b"")
            return
        self.server.upload = self._body()
        self._answer(HTTPStatus.OK, b"")
        self.server.uploaded.set()

    do_POST = do_PUT

    def log_message(self, format: str, *args: object) -> None:
        """Its lines would show the secret path."""

    def _name(self) -> str:
        secret, _, name = self.path.lstrip("/").partition("/")
        return name if secrets.compare_digest(secret.encode(), self.server.secret.encode()) else ""

    def _body(self) -> bytes:
        if "Content-Length" in self.headers:
            return self.rfile.read(min(abs(int(self.headers["Content-Length"])), LOG_BYTES))
        body = b""
        while size := abs(int(self.rfile.readline(100).partition(b";")[0], 16)):
            body += self.rfile.read(min(size, LOG_BYTES - len(body)))
            if len(body) == LOG_BYTES:
                break
            self.rfile.readline(2)
        return body

    def _answer(self, status: HTTPStatus, content: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)
