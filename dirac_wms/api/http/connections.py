"""The server's connections: how many there may be, and how long each may keep the server waiting."""

import asyncio
import fcntl
import itertools
import math
import struct
import termios
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from twisted.internet.protocol import ServerFactory
from twisted.web import http

from dirac_wms.services.common.settings import Limits

_CANDIDATES = 16


class Connections:
    """At the limit, a new connection takes the place of the one that has had no request for longest."""

    def __init__(self, limits: Limits, descriptors: int) -> None:
        self.limits = limits
        # Databases, sandboxes and logs need descriptors too.
        self.most = min(limits.connections, descriptors - descriptors // 8)
        self.open: set[Channel] = set()
        self.idle: OrderedDict[Channel, None] = OrderedDict()
        self.dropped = Counter(dict.fromkeys(("headers", "body", "reply", "idle", "displaced"), 0))
        # In seconds, but it stands still while the server does, which is no fault of its clients.
        self.now = 0.0
        self.tick = min(1, min(limits.header_seconds, limits.idle_seconds, limits.stall_seconds) / 8)

    def add(self, channel: "Channel") -> None:
        if len(self.open) >= self.most and self.idle:
            oldest = list(itertools.islice(self.idle, _CANDIDATES))
            next((one for one in oldest if not one.unsent_bytes()), oldest[0]).drop("displaced")
        self.open.add(channel)
        self.idle[channel] = None

    def remove(self, channel: "Channel") -> None:
        self.open.discard(channel)
        self.idle.pop(channel, None)

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """One sweep a tick costs less than a timer that every request moves."""
        loop.call_later(self.tick, self.watch, loop)
        self.now += self.tick
        for channel in [channel for channel in self.open if channel.deadline < self.now]:
            channel.expire()


class Channel(http.HTTPChannel):
    """One connection. Twisted's own time-out starts anew with every byte, and doesn't cover replies."""

    def __init__(self, connections: Connections) -> None:
        super().__init__()
        self._connections = connections
        self._limits = connections.limits
        self._awaited = ""
        self._unsent = 0
        self._owes_continue = False
        self.deadline = math.inf
        self.writable = asyncio.Event()
        self.writable.set()

    def connectionMade(self) -> None:
        super().connectionMade()
        # With TLS this is before the handshake, which therefore has the headers' time.
        self._expect("headers", self._limits.header_seconds)
        self._connections.add(self)

    def connectionLost(self, reason: Any = None) -> None:
        self._connections.remove(self)
        super().connectionLost(reason)

    def dataReceived(self, data: bytes) -> None:
        if self._awaited == "idle":
            self._expect("headers", self._limits.header_seconds)
        elif self._awaited == "body":
            earned = self.deadline + len(data) / self._limits.slowest_bytes_per_second
            self.deadline = min(earned, self._connections.now + self._limits.stall_seconds)
        super().dataReceived(data)

    def requestDone(self, request: Any) -> None:
        self._owes_continue = False
        self._expect("idle", self._limits.idle_seconds)
        self.let_go()
        super().requestDone(request)

    def pauseProducing(self) -> None:
        self.writable.clear()
        super().pauseProducing()

    def resumeProducing(self) -> None:
        self.writable.set()
        super().resumeProducing()

    def _send100Continue(self) -> None:
        self._owes_continue = True

    @property
    def withholds_body(self) -> bool:
        return self._owes_continue

    @property
    def fingerprint(self) -> str:
        """Of the certificate that the caller was shown, if that is the one to pin."""
        return ""

    def reply_headers(self) -> dict[str, str]:
        return {}

    def keep(self) -> None:
        """Its request has been let in, so no newcomer takes its place."""
        self._connections.idle.pop(self, None)

    def let_go(self) -> None:
        if self in self._connections.open:
            self._connections.idle[self] = None
            self._connections.idle.move_to_end(self)

    def expect_nothing(self) -> None:
        """The server is the one that is waited for."""
        self._awaited, self.deadline = "", math.inf

    def expect_body(self) -> None:
        if self._owes_continue:
            self._owes_continue = False
            super()._send100Continue()
        self._expect("body", self._limits.stall_seconds)

    def expect_reading(self) -> None:
        self._expect("reply", self._limits.stall_seconds)

    async def drain(self) -> None:
        """Returns once the client has taken most of what was written."""
        if not self.writable.is_set():
            self.expect_reading()
            await self.writable.wait()
            self.expect_nothing()

    def unsent_bytes(self) -> int:
        """What the kernel holds for the client: up to megabytes, which a slow reader takes long over."""
        transport: Any = self.transport
        try:
            return int(struct.unpack("i", fcntl.ioctl(transport.fileno(), termios.TIOCOUTQ, bytes(4)))[0])
        except (OSError, ValueError):
            return 0

    def expire(self) -> None:
        if self._awaited in ("reply", "idle") and (unsent := self.unsent_bytes()) != self._unsent:
            self.expect_reading()
            self._unsent = unsent
        else:
            self.drop(self._awaited)

    def drop(self, cause: str) -> None:
        self._connections.dropped[cause] += 1
        self._connections.remove(self)
        transport: Any = self.transport
        # The loss is reported only later, and a request that isn't let in by now must never be.
        for request in self.requests:
            request.abandon()
        transport.abortConnection()

    def _expect(self, what: str, seconds: float) -> None:
        self._awaited, self._unsent = what, 0
        self.deadline = self._connections.now + self._connections.tick + seconds


class HttpFactory(ServerFactory):
    noisy = False

    def __init__(
        self,
        connections: Connections,
        new_request: Callable[[Channel], http.Request],
        new_channel: Callable[[Connections], Channel] = Channel,
    ) -> None:
        self._connections = connections
        self._new_channel = new_channel
        self._new_request = new_request

    def buildProtocol(self, addr: Any) -> Any:
        channel: Any = self._new_channel(self._connections)
        channel.requestFactory = lambda channel, queued: self._new_request(channel)
        return channel
