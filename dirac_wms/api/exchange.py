"""One HTTP request, handled by a coroutine that starts as soon as the headers are in.

Twisted would read a whole body before anything could refuse it. Here the handler sees the token and the
size first, and then says where the body goes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, BinaryIO
from urllib.parse import parse_qsl

from twisted.web import http

from dirac_wms.api.threads import on_storage
from dirac_wms.core.errors import TooLarge
from dirac_wms.core.limits import MB

log = logging.getLogger(__name__)

_CHUNK_BYTES = 256 * 1024
# Closing at once would reset the connection, and the client would see that instead of the refusal.
_DISCARD_SECONDS = 2.0
_IDLE_SECONDS = 120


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
    def __init__(self, channel: Any, handler: Handler) -> None:
        super().__init__(channel)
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
        self._writable = asyncio.Event()
        self.verb = self.route = ""
        self.query: dict[str, str] = {}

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
            await self._arrived.wait()
        if self._failure:
            raise self._failure

    async def body(self, limit: int) -> bytes:
        parts: list[bytes] = []
        await self.receive(parts.append, limit, "a request")
        return b"".join(parts)

    def gotLength(self, length: int | None) -> None:
        # Twisted offers the request line only after the body.
        channel: Any = self.channel
        self.verb = channel._command.decode("latin-1")
        self.route, _, query = channel._path.decode("latin-1").partition("?")
        self.query = dict(parse_qsl(query)) if query else {}
        self._declared = length
        self._task = asyncio.get_running_loop().create_task(self._serve())

    def handleContentChunk(self, data: bytes) -> None:
        self._received += len(data)
        if self._failure:
            return
        if self._sink is None:
            self._early.append(data)
            if self._received > MB and not self._paused:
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
        self._arrived.set()

    def connectionLost(self, reason: Any) -> None:
        http.Request.connectionLost(self, reason)
        if self._task:
            self._task.cancel()

    def pauseProducing(self) -> None:
        self._writable.clear()

    def resumeProducing(self) -> None:
        self._writable.set()

    def stopProducing(self) -> None:
        self._writable.clear()

    def _socket(self) -> Any:
        return self.transport

    def _too_large(self) -> TooLarge:
        return TooLarge(f"{self._limit_name} may have at most {self._limit / MB:g} MB")

    def _resume_input(self) -> None:
        if self._paused:
            self._paused = False
            self._socket().resumeProducing()

    async def _serve(self) -> None:
        response = await self._handler(self)
        self._failure, self._early = self._failure or EOFError(), []
        self._resume_input()
        if not self._complete and self._declared is not None and self._declared <= MB:
            self._arrived.clear()
            await self._arrived.wait()
        if self._complete:
            await self._send(response)
        else:
            await self._refuse_early(response)

    async def _send(self, response: Response) -> None:
        self.setResponseCode(response.status)
        for name, value in _headers(response).items():
            self.setHeader(name, value)
        if response.stream is None:
            self.write(response.body)
        elif not await self._pump(response.stream):
            return
        self.finish()

    async def _pump(self, stream: Generator[bytes, None, None]) -> bool:
        self._writable.set()
        self.registerProducer(self, True)
        try:
            while (chunk := await on_storage(next, stream, None)) is not None:
                self.write(chunk)
                await asyncio.wait_for(self._writable.wait(), _IDLE_SECONDS)
        except Exception as error:
            # The status is sent, so only a broken connection can tell the client that the body is short.
            log.error("%s was cut short: %r", self.route, error)
            self._socket().abortConnection()
            return False
        self.unregisterProducer()
        return True

    async def _refuse_early(self, response: Response) -> None:
        headers = {**_headers(response), "Connection": "close"}
        lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._socket().write("\r\n".join([*lines, "", ""]).encode() + response.body)
        await asyncio.sleep(_DISCARD_SECONDS)
        self._socket().loseConnection()


def _headers(response: Response) -> dict[str, str]:
    headers = {"Content-Type": response.content_type, "X-Content-Type-Options": "nosniff", **response.headers}
    size = len(response.body) if response.stream is None else response.size
    return headers if size is None else {**headers, "Content-Length": str(size)}


class HttpFactory(http.HTTPFactory):
    noisy = False

    def __init__(self, handler: Handler) -> None:
        super().__init__(timeout=_IDLE_SECONDS)
        self._handler = handler

    def buildProtocol(self, addr: Any) -> Any:
        protocol: Any = super().buildProtocol(addr)
        protocol.requestFactory = lambda channel, queued: Exchange(channel, self._handler)
        return protocol
