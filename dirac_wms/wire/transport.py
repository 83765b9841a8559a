"""Requests to a server, over one kept-alive HTTP connection."""

from __future__ import annotations

import _thread
import contextlib
import http.client
import json
import select
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from dirac_wms.wire.dialer import Dialer
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, Unreachable, WireError

# Told how many bytes have been moved so far.
Progress = Callable[[int], object]

_CHUNK_BYTES = 256 * 1024
_REFUSAL_BYTES = 4 * 1024 * 1024
_CONNECT_SECONDS = 20.0
_COME_BACK_LATER = (429, 502, 503, 504)
_CLOSED_BY_PEER = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class _Dropped(Unreachable):
    """The other end closed the connection without beginning a reply."""


class Connection:
    """For one thread at a time, except for `abort`. It connects when it is first used.

    `timeout` bounds each silence of the server, not a whole transfer. Faults of the network and the
    server are WireErrors, while an OSError always comes from the caller's own file.
    """

    def __init__(self, endpoint: Endpoint, timeout: float = 60.0) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._dialer = Dialer(endpoint, self._watch)
        self._socket: socket.socket | None = None
        self._aborted = False
        self._lock = _thread.allocate_lock()

    def call(self, operation: str, params: Mapping[str, object], timeout: float | None = None) -> Any:
        """The operation's result."""
        return self.post(f"/api/v1/{operation}", params, {}, timeout)

    def post(
        self,
        path: str,
        params: Mapping[str, object],
        headers: Mapping[str, str],
        timeout: float | None = None,
    ) -> Any:
        body = json.dumps(params, separators=(",", ":")).encode()
        fields = {"Content-Type": "application/json", "Content-Length": str(len(body)), **headers}
        request = self._head("POST", path, fields) + body
        with self._exchange(lambda: iter((request,)), timeout) as reply:
            return self._result(reply)

    def upload(
        self,
        path: str,
        file: IO[bytes],
        size: int,
        headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Any:
        """PUTs the first `size` bytes of a seekable file, wherever it stands, and returns the result."""
        fields = {"Content-Type": "application/octet-stream", "Content-Length": str(size), **(headers or {})}

        def pieces() -> Iterator[bytes]:
            file.seek(0)
            head = self._head("PUT", path, fields)
            sent = 0
            while head or sent < size:
                chunk = file.read(min(_CHUNK_BYTES, size - sent))
                if not chunk and sent < size:
                    raise OSError(f"the file to upload ended after {sent} of {size} bytes")
                yield head + chunk
                head = b""
                sent += len(chunk)
                if progress:
                    progress(sent)

        with self._exchange(pieces, None) as reply:
            return self._result(reply)

    def download(
        self,
        path: str,
        sink: IO[bytes],
        headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Writes the body to `sink` and returns its size. After a failure `sink` may hold a part of it."""
        request = self._head("GET", path, headers or {})
        size = 0
        with self._exchange(lambda: iter((request,)), None) as reply:
            while chunk := self._read(reply, _CHUNK_BYTES):
                sink.write(chunk)
                size += len(chunk)
                if progress:
                    progress(size)
        return size

    def abort(self) -> None:
        """From any thread: the request in flight, and every later one until `close`, is Unreachable."""
        with self._lock:
            self._aborted = True
            if self._socket is not None:
                # An SSLSocket's own shutdown would leave the other thread writing in the clear.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the socket and forgets an abort. The next request connects again."""
        self._drop()
        self._aborted = False

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _head(self, method: str, path: str, headers: Mapping[str, str]) -> bytes:
        lines = [f"{method} {self.endpoint.path}{path} HTTP/1.1", f"Host: {self._dialer.authority}"]
        if self.endpoint.token:
            lines.append(f"Authorization: Bearer {self.endpoint.token}")
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if " " in path or not all(line.isascii() and line.isprintable() for line in lines):
            raise ValueError("a request's path and headers must be printable ASCII")
        return "\r\n".join([*lines, "", ""]).encode()

    @contextlib.contextmanager
    def _exchange(
        self, pieces: Callable[[], Iterator[bytes]], timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields a successful reply. The socket is kept only if the exchange ran to its end."""
        seconds = self._timeout if timeout is None else timeout
        keep = False
        try:
            if self._socket is not None and _has_input(self._socket):
                self._drop()
            reused = self._socket is not None
            try:
                reply, whole = self._request(pieces(), seconds)
            except _Dropped:
                if not reused:
                    raise
                # The server, or a firewall, may have let go of the idle connection just now.
                self._drop()
                reply, whole = self._request(pieces(), seconds)
            with reply:
                if reply.status // 100 != 2:
                    raise self._refusal(reply)
                yield reply
                keep = whole and not reply.will_close
        finally:
            if not keep:
                self._drop()

    def _request(self, pieces: Iterator[bytes], seconds: float) -> tuple[http.client.HTTPResponse, bool]:
        """The reply with its headers read, and whether all of the request was sent."""
        try:
            sock = self._socket or self._dialer.open(min(seconds, _CONNECT_SECONDS))
            sock.settimeout(seconds)
        except OSError as error:
            raise self._unreachable(error) from None
        whole = True
        for piece in pieces:
            try:
                sock.sendall(piece)
            except socket.timeout as error:
                raise self._unreachable(error) from None
            except OSError:
                # A server that refuses a body stops reading it, and its reason may be waiting for us.
                whole = False
                break
        reply = http.client.HTTPResponse(sock)
        try:
            reply.begin()
        except (OSError, http.client.HTTPException) as error:
            reply.close()
            kind = _Dropped if isinstance(error, _CLOSED_BY_PEER) else Unreachable
            raise self._unreachable(error, kind) from None
        return reply, whole

    def _read(self, reply: http.client.HTTPResponse, size: int | None) -> bytes:
        try:
            data = reply.read(size)
        except (OSError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        if not data and reply.length:
            raise self._unreachable(http.client.IncompleteRead(b""))
        return data

    def _result(self, reply: http.client.HTTPResponse) -> Any:
        body = self._read(reply, None)
        try:
            return json.loads(body) if body else None
        except (ValueError, RecursionError):
            raise WireError(
                f"{self.endpoint.url} doesn't answer in JSON: is it a dirac-wms server?"
            ) from None

    def _refusal(self, reply: http.client.HTTPResponse) -> WireError:
        try:
            error = json.loads(self._read(reply, _REFUSAL_BYTES))["error"]
            code, message = str(error["code"]), str(error["message"])
            details = dict(error.get("details") or {})
        except (Unreachable, ValueError, LookupError, TypeError, RecursionError):
            code, details = "http_error", {}
            message = f"{self.endpoint.url} answered {reply.status} {reply.reason}".strip()
        if reply.status in _COME_BACK_LATER:
            return Unreachable(message)
        return Refused(reply.status, code, message, details)

    def _unreachable(self, error: Exception, kind: type[Unreachable] = Unreachable) -> Unreachable:
        if self._aborted:
            return Unreachable(f"the request to {self.endpoint.url} was abandoned")
        if isinstance(error, http.client.IncompleteRead):
            cause = "the reply was cut short"
        elif isinstance(error, OSError):
            cause = error.strerror or str(error)
        else:
            cause = "the reply isn't HTTP"
        return kind(f"can't reach {self.endpoint.url}: {cause}")

    def _watch(self, sock: socket.socket) -> None:
        with self._lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = sock
            if self._aborted:
                raise self._unreachable(ConnectionAbortedError())

    def _drop(self) -> None:
        with self._lock:
            if self._socket is not None:
                self._socket.close()
                self._socket = None


def _has_input(sock: socket.socket) -> bool:
    """Between requests, anything to read means that the connection is finished."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))
