"""Requests to a server, over one kept-alive HTTP connection."""

from __future__ import annotations

import _thread
import contextlib
import http.client
import json
import select
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

from dirac_wms.wire import choice
from dirac_wms.wire.dialer import Dialer
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Busy, Refused, StorageDown, Unreachable, WireError
from dirac_wms.wire.proof import FINGERPRINT_HEADER

if TYPE_CHECKING:
    from dirac_wms.wire.relay import RelayClient

# Told how many bytes have been moved so far.
Progress = Callable[[int], object]

WARNING_HEADER = "Dirac-Wms-Warning"
_CHUNK_BYTES = 256 * 1024
_REFUSAL_BYTES = 4 * 1024 * 1024
_CONNECT_SECONDS = 20.0
_GREETING_SECONDS = 5.0
_SLOWEST_BYTES_A_SECOND = 10e6
# After this long a connection chooses again, so a server that has come back gets its share.
_LOYAL_SECONDS = 300.0
_MISDIRECTED = 421
_OUT_OF_ORDER = (502, 503, 504)
_CLOSED_BY_PEER = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class _Dropped(Unreachable):
    """The other end closed the connection without beginning a reply."""


class _Misdirected(Refused):
    """This server doesn't run the service that was asked for, and has done nothing."""


class Connection:
    """For one thread at a time, except for `abort`. It connects when it is first used.

    `timeout` bounds each silence of the server, not a whole transfer. Faults of the network and the
    server are WireErrors, while an OSError always comes from the caller's own file.

    Of several servers it keeps to one. If that fails in mid-request, the next request goes to another.
    """

    def __init__(self, endpoint: Endpoint, timeout: float = 60.0, relay: RelayClient | None = None) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._dialers = {
            server.url: Dialer(endpoint, server, self._watch, relay) for server in endpoint.servers
        }
        self._server = endpoint.servers[0]
        self.warning = ""  # what the last reply said about the token, such as that it expires soon
        self._chosen_at = 0.0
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
        with self._exchange(lambda: iter((self._head("POST", path, fields) + body,)), timeout) as reply:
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

        # The server is silent while it stores the file and verifies it.
        with self._exchange(pieces, self._timeout + size / _SLOWEST_BYTES_A_SECOND) as reply:
            return self._result(reply)

    def download(
        self,
        path: str,
        sink: IO[bytes],
        headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Writes the body to `sink` and returns its size. After a failure `sink` may hold a part of it."""
        size = 0
        with self._exchange(lambda: iter((self._head("GET", path, headers or {}),)), None) as reply:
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
        server = self._server
        lines = [f"{method} {server.path}{path} HTTP/1.1", f"Host: {self._dialers[server.url].authority}"]
        if server.token:
            lines.append(f"Authorization: Bearer {server.token}")
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if " " in path or not all(line.isascii() and line.isprintable() for line in lines):
            raise ValueError("a request's path and headers must be printable ASCII")
        return "\r\n".join([*lines, "", ""]).encode()

    @contextlib.contextmanager
    def _exchange(
        self, pieces: Callable[[], Iterator[bytes]], timeout: float | None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields a successful reply. The socket is kept only if the exchange ran to its end."""
        keep = False
        try:
            reply, whole = self._ask_any(pieces, self._timeout if timeout is None else timeout)
            with reply:
                if reply.status // 100 != 2:
                    raise self._refusal(reply)
                self.warning = reply.getheader(WARNING_HEADER, "")
                yield reply
                keep = whole and not reply.will_close
        finally:
            if not keep:
                self._drop()

    def _ask_any(
        self, pieces: Callable[[], Iterator[bytes]], seconds: float
    ) -> tuple[http.client.HTTPResponse, bool]:
        """Goes on to another server only if none can have acted, or a kept connection was closed."""
        servers = self.endpoint.servers
        if servers[1:] and time.monotonic() > self._chosen_at + _LOYAL_SECONDS:
            self._drop()
        if self._socket is not None and not _has_input(self._socket):
            # The server, or a firewall, may have let go of the idle connection just now.
            with contextlib.suppress(_Dropped, _Misdirected):
                return self._request(pieces(), seconds)
        failures: list[WireError] = []
        for server in choice.in_order(servers):
            self._drop()
            self._server, self._chosen_at = server, time.monotonic()
            try:
                self._connect(seconds, is_last=len(failures) == len(servers) - 1)
            except WireError as error:
                if self._aborted:
                    raise
                choice.failed(server)
                failures.append(error)
                continue
            try:
                return self._request(pieces(), seconds)
            except _Misdirected as error:
                failures.append(error)
        if len(failures) > 1 and any(isinstance(failure, Unreachable) for failure in failures):
            busy = (failure for failure in failures if isinstance(failure, Busy))
            raise next(busy, Unreachable("; ".join(sorted(map(str, failures)))))
        raise failures[-1]

    def _connect(self, seconds: float, is_last: bool) -> None:
        """While there is another to turn to, a server must show that it works before it gets a request."""
        seconds = min(seconds, _CONNECT_SECONDS if is_last else _GREETING_SECONDS)
        try:
            self._dialers[self._server.url].open(seconds)
        except OSError as error:
            raise self._unreachable(error) from None
        if is_last or choice.has_answered_lately(self._server):
            return
        # A frozen server accepts connections, and so does one that has lost its database.
        reply, _ = self._request(iter((self._head("GET", "/healthz", {}),)), seconds)
        with reply:
            if reply.status >= 500:
                raise self._refusal(reply)
            self._read(reply, _REFUSAL_BYTES)
            is_reusable = reply.isclosed() and not reply.will_close
        if not is_reusable:
            self._connect(seconds, is_last=True)

    def _request(self, pieces: Iterator[bytes], seconds: float) -> tuple[http.client.HTTPResponse, bool]:
        """The reply with its headers read, and whether all of the request was sent."""
        sock = self._socket
        assert sock is not None
        sock.settimeout(seconds)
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
        (choice.failed if reply.status in _OUT_OF_ORDER else choice.answered)(self._server)
        if (fingerprint := reply.getheader(FINGERPRINT_HEADER)) and self.endpoint.fingerprint:
            self.endpoint.learn(fingerprint)
        if reply.status == _MISDIRECTED:
            with reply:
                raise self._refusal(reply)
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
            raise WireError(f"{self._server.url} doesn't answer in JSON: is it a dirac-wms server?") from None

    def _refusal(self, reply: http.client.HTTPResponse) -> WireError:
        try:
            error = json.loads(self._read(reply, _REFUSAL_BYTES))["error"]
            code, message = str(error["code"]), str(error["message"])
            details = dict(error.get("details") or {})
        except (Unreachable, ValueError, LookupError, TypeError, RecursionError):
            code, details = "http_error", {}
            message = f"{self._server.url} answered {reply.status} {reply.reason}".strip()
        if code in ("overloaded", "too_many_requests") or reply.status == 429:
            asked = reply.getheader("Retry-After", "")
            return Busy(message, min(int(asked), 300) if asked.isdecimal() and len(asked) < 9 else 1)
        if reply.status in _OUT_OF_ORDER:
            return (StorageDown if "element" in details else Unreachable)(message)
        return (_Misdirected if reply.status == _MISDIRECTED else Refused)(
            reply.status, code, message, details
        )

    def _unreachable(self, error: Exception, kind: type[Unreachable] = Unreachable) -> Unreachable:
        if self._aborted:
            return Unreachable(f"the request to {self._server.url} was abandoned")
        choice.failed(self._server)
        if isinstance(error, http.client.IncompleteRead):
            cause = "the reply was cut short"
        elif isinstance(error, OSError):
            cause = error.strerror or str(error)
        else:
            cause = "the reply isn't HTTP"
        return kind(f"can't reach {self._server.url}: {cause}")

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
