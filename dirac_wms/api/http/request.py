"""One HTTP request, handled by a coroutine that starts as soon as the headers are in.

Twisted would read a whole body before anything could refuse it. Here the handler sees the token and the
size first, and then says where the body goes.
"""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, BinaryIO
from urllib.parse import parse_qsl

from twisted.web import http

from dirac_wms.api.http.admission import Ticket
from dirac_wms.api.http.connections import Channel
from dirac_wms.api.http.threads import on_storage
from dirac_wms.core.errors import TooLarge
from dirac_wms.core.limits import MB

log = logging.getLogger(__name__)

_CHUNK_BYTES = 256 * 1024
# Closing at once would reset the connection, and the client would see that instead of the refusal.
_DISCARD_SECONDS = 2.0
# How much of a body is taken before anything asks for it. One more read from the socket may follow.
_EARLY_BYTES = 64 * 1024
# A smaller reply fits the connection's own buffer.
_COUNTED_REPLY_BYTES = 64 * 1024


@dataclass(slots=True)
class Response:
    body: bytes = b""
    status: int = 200
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)
    # A body that is read in threads, as fast as the client takes it.
    stream: Generator[bytes, None, None] | None = None
    size: int | None = None

    @classmethod
    def of_file(cls, file: BinaryIO, size: int | None) -> "Response":
        def chunks() -> Generator[bytes, None, None]:
            with file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk

        return cls(content_type="application/octet-stream", stream=chunks(), size=size)


Handler = Callable[["Exchange"], Awaitable[Response]]


class Exchange(http.Request):
    def __init__(self, channel: Channel, handler: Handler) -> None:
        super().__init__(channel)
        self._connection = channel
        self._ticket: Ticket | None = None
        self._handler = handler
        self._task: asyncio.Task[None] | None = None
        self._early: list[bytes] = []
        self._sink: Callable[[bytes], object] | None = None
        self._limit = self._received = 0
        self._limit_name = ""
        self._declared: int | None = None
        self._paused = self._complete = False
        self._failure: Exception | None = None
        self._arrived = asyncio.Event()
        self.verb = self.route = self.query_text = ""
        self.query: dict[str, str] = {}
        self.only_reads = False
        # Raises if the caller has lost its access while the body was on its way.
        self.check_access: Callable[[], Awaitable[object]] | None = None

    @property
    def address(self) -> str:
        return str(self._connection.getPeer().host)

    @property
    def fingerprint(self) -> str:
        return self._connection.fingerprint

    @property
    def early_bytes(self) -> int:
        """The most of the body that may be in memory before it is asked for."""
        return 2 * _EARLY_BYTES if self._declared is None else min(self._declared, 2 * _EARLY_BYTES)

    def let_in(self, ticket: Ticket) -> None:
        """The ticket is given back when the reply has left, or the client has."""
        self._ticket = ticket
        self._connection.keep()

    def count_reply(self, response: Response) -> None:
        """Raises Overloaded if memory is short, but only if repeating the request would do no harm."""
        size = len(response.body) if response.stream is None else min(response.size or MB, _CHUNK_BYTES)
        if size > _COUNTED_REPLY_BYTES and self._ticket:
            self._ticket.take("replies", size, force=not self.only_reads)

    def count_body(self, size: int) -> None:
        """For what is kept in memory. Raises Overloaded if the caller has had its share."""
        assert self._ticket, "only a request that was let in may have its body read"
        self._ticket.take("bodies", size)

    def abandon(self) -> None:
        if self._task:
            self._task.cancel()

    def header(self, name: str) -> str:
        values = self.requestHeaders.getRawHeaders(name.encode())
        return values[-1].decode("latin-1") if values else ""

    async def receive(self, sink: Callable[[bytes], object], limit: int, limit_name: str) -> None:
        """Streams the body into `sink`. Raises TooLarge before reading it, if it declares its size."""
        self._sink, self._limit, self._limit_name = sink, limit, limit_name
        if (self._declared or 0) > limit:
            raise self._too_large()
        early, self._early, self._received = self._early, [], 0
        for data in early:
            self.handleContentChunk(data)
        self._resume_input()
        if not self._complete and not self._failure:
            self._connection.expect_body()
            await self._arrived.wait()
            if self.check_access and not self._failure:
                await self.check_access()
        if self._failure:
            raise self._failure

    async def body(self, limit: int) -> bytes:
        """The whole body, which counts against the caller's share of memory."""
        parts: list[bytes] = []

        def count_and_keep(data: bytes) -> None:
            self.count_body(len(data))
            parts.append(data)

        if self._declared and self._declared <= limit:
            self.count_body(self._declared)
        try:
            await self.receive(parts.append if self._declared else count_and_keep, limit, "a request")
            return b"".join(parts)
        finally:
            parts.clear()

    def gotLength(self, length: int | None) -> None:
        # Twisted offers the request line only after the body.
        channel: Any = self.channel
        self.verb = channel._command.decode("latin-1")
        self.route, _, self.query_text = channel._path.decode("latin-1").partition("?")
        self.query = dict(parse_qsl(self.query_text)) if self.query_text else {}
        self._declared = length
        self.only_reads = self.verb in ("GET", "HEAD")
        self._connection.expect_nothing()
        # The present context may be that of the connection's last request, which had another caller.
        self._task = asyncio.get_running_loop().create_task(self._serve(), context=contextvars.Context())

    def handleContentChunk(self, data: bytes) -> None:
        self._received += len(data)
        if self._failure:
            return
        if self._sink is None:
            self._early.append(data)
            if self._received > _EARLY_BYTES and not self._paused:
                self._paused = True
                self._socket().pauseProducing()
            return
        try:
            if self._received > self._limit:
                raise self._too_large()
            self._sink(data)
        except Exception as error:
            self._failure = error
            self._arrived.set()

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        self.method, self.uri, self.clientproto = command, path, version
        self._complete = True
        self._connection.expect_nothing()
        self._arrived.set()

    def connectionLost(self, reason: Any) -> None:
        http.Request.connectionLost(self, reason)
        self.abandon()

    def _socket(self) -> Any:
        return self.transport

    def _too_large(self) -> TooLarge:
        return TooLarge(f"{self._limit_name} may have at most {self._limit / MB:g} MB")

    def _resume_input(self) -> None:
        if self._paused:
            self._paused = False
            self._socket().resumeProducing()

    async def _serve(self) -> None:
        try:
            response = await self._handler(self)
            self._failure, self._early, self._sink = self._failure or EOFError(), [], None
            self._resume_input()
            if not self._complete and self._is_worth_finishing(response):
                self._arrived.clear()
                self._connection.expect_body()
                await self._arrived.wait()
            if self._complete:
                await self._send(response)
            else:
                await self._refuse_early(response)
        finally:
            # A cancelled task keeps its frames, and so the body, until the garbage collector finds the cycle.
            self._task, self._failure = None, EOFError()
            if self._ticket:
                self._ticket.give_back()

    def _is_worth_finishing(self, response: Response) -> bool:
        """Whether to read and discard the rest of a refused body, which keeps the connection usable."""
        small = self._declared is not None and self._declared <= MB
        return small and "Retry-After" not in response.headers and not self._connection.withholds_body

    async def _send(self, response: Response) -> None:
        self.setResponseCode(response.status)
        for name, value in (_headers(response) | self._connection.reply_headers()).items():
            self.setHeader(name, value)
        # It ends only once the client has read it, or requests sent ahead would pile their replies up.
        if response.stream is None:
            for start in range(0, len(response.body), _CHUNK_BYTES):
                self.write(response.body[start : start + _CHUNK_BYTES])
                await self._connection.drain()
        elif self.verb != "HEAD" and not await self._pump(response.stream):
            return
        self.finish()

    async def _pump(self, stream: Generator[bytes, None, None]) -> bool:
        try:
            # A client hangs up on the last byte, and the stream must still learn that it has ended.
            while (chunk := await asyncio.shield(on_storage(next, stream, None))) is not None:
                self.write(chunk)
                await self._connection.drain()
        except Exception as error:
            # The status is sent, so only a broken connection can tell the client that the body is short.
            log.error("%s was cut short: %r", self.route, error)
            self._socket().abortConnection()
            return False
        return True

    async def _refuse_early(self, response: Response) -> None:
        headers = {**_headers(response), "Connection": "close"}
        lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._socket().write("\r\n".join([*lines, "", ""]).encode() + response.body)
        if self._ticket:
            self._ticket.give_back()
        self._connection.let_go()
        await asyncio.sleep(_DISCARD_SECONDS)
        self._connection.expect_reading()
        self._socket().loseConnection()


def _headers(response: Response) -> dict[str, str]:
    headers = {"Content-Type": response.content_type, "X-Content-Type-Options": "nosniff", **response.headers}
    size = len(response.body) if response.stream is None else response.size
    return headers if size is None else {**headers, "Content-Length": str(size)}
