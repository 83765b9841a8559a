"""Transfers to and from presigned URLs. Such a URL is a secret, so no error shows it."""

from __future__ import annotations

import contextlib
import http.client
import socket
import threading
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from typing import Any, cast

from dirac_wms.wire.errors import Refused, Unreachable, WireError

_CHUNK_BYTES = 256 * 1024
_CONNECT_SECONDS = 20.0
_SILENCE_SECONDS = 60.0
_COME_BACK_LATER = (408, 429)


class Transfer:
    """For one thread, except for `abort`. It follows the proxy variables, and raises only WireErrors."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._aborted = False
        # Duplicates, because TLS takes a socket over, and its own shutdown isn't safe from another thread.
        self._sockets: list[socket.socket] = []

    def get(self) -> Iterator[bytes]:
        with _translated(), self._open("GET", None, {}) as reply:
            while chunk := reply.read(_CHUNK_BYTES):
                yield chunk
            if reply.length:
                raise Unreachable("the reply was cut short")

    def put(self, chunks: Iterable[bytes], size: int) -> None:
        with _translated():
            self._open("PUT", chunks, {"Content-Length": str(size)}).close()

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()

    def _open(
        self, method: str, body: Iterable[bytes] | None, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        # The usual opener would also read file: and ftp: URLs.
        opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.HTTPErrorProcessor(),
            _Handler(self),
        ):
            opener.add_handler(handler)
        request = urllib.request.Request(self._url, body, headers, method=method)
        return cast("http.client.HTTPResponse", opener.open(request))

    def dial(self, address: tuple[str, int], *_: object) -> socket.socket:
        failure = OSError("the host has no address")
        for family, kind, protocol, _name, target in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
            try:
                with contextlib.closing(socket.socket(family, kind, protocol)) as sock:
                    with self._lock:
                        if self._aborted:
                            raise Unreachable("the transfer was abandoned")
                        self._sockets.append(sock.dup())
                    sock.settimeout(_CONNECT_SECONDS)
                    sock.connect(target)
                    sock.settimeout(_SILENCE_SECONDS)
                    return sock.dup()
            except OSError as error:
                failure = error
        raise failure


class _Handler(urllib.request.AbstractHTTPHandler):
    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        request = self.do_request_(request)
        # Some signatures cover the type, which was empty when the URL was signed.
        request.remove_header("Content-type")
        return request

    https_request = http_request

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open_with(http.client.HTTPConnection, request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open_with(http.client.HTTPSConnection, request)

    def _open_with(
        self, kind: type[http.client.HTTPConnection], request: urllib.request.Request
    ) -> http.client.HTTPResponse:
        def connection(host: str, *_: Any, **__: Any) -> http.client.HTTPConnection:
            made = kind(host)
            vars(made)["_create_connection"] = self._transfer.dial
            return made

        return self.do_open(connection, request)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        message = f"it answered with status {error.code}"
        if error.code >= 500 or error.code in _COME_BACK_LATER:
            raise Unreachable(message) from None
        raise Refused(error.code, "http_error", message) from None
    except OSError as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if not isinstance(cause, OSError):
            raise WireError("its URL is not an HTTP one") from None
        silent = "it timed out" if isinstance(cause, socket.timeout) else "the connection failed"
        raise Unreachable(cause.strerror or silent) from None
    except (http.client.InvalidURL, ValueError):
        raise WireError("its URL or the proxy's is malformed") from None
    except http.client.HTTPException:
        raise Unreachable("the reply was cut short, or isn't HTTP") from None
