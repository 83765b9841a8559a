"""A connection that starts TLS if its first bytes ask for it, with the certificate that they ask for."""

import asyncio
import re
from typing import Any, Protocol

from dirac_wms.api.http.connections import Channel, Connections
from dirac_wms.wire.proof import FINGERPRINT_HEADER, OWN, PROTOCOL_PREFIX

_HANDSHAKE = 0x16
_RECORD_HEAD_BYTES = 5
# OpenSSL may have chosen the certificate by the time that it reports the ALPN names.
_PIN = re.compile(f"{PROTOCOL_PREFIX}({OWN}|[0-9a-f]{{64}})".encode())


class Certificates(Protocol):
    @property
    def pin(self) -> str:
        """The fingerprint that callers should pin now."""

    def has(self, pin: str) -> bool: ...

    def look_for(self, pin: str) -> None:
        """Blocks. Another server may have brought this certificate in."""

    def choose(self, pin: str) -> Any:
        """A TLS context factory: that of `pin` if there is one, and else the one for everybody."""


class TlsChannel(Channel):
    def __init__(self, connections: Connections, certificates: Certificates, allows_plain: bool) -> None:
        super().__init__(connections)
        self._certificates = certificates
        self._allows_plain = allows_plain
        self._greeting: bytearray | None = bytearray()
        self._search: asyncio.Future[None] | None = None
        self._pin = ""

    @property
    def fingerprint(self) -> str:
        # A replaced certificate's key may be in other hands.
        return self._pin if self._pin == self._certificates.pin else ""

    def reply_headers(self) -> dict[str, str]:
        current = self._certificates.pin
        return {} if self._pin in ("", current) else {FINGERPRINT_HEADER: current}

    def dataReceived(self, data: bytes) -> None:
        greeting = self._greeting
        if greeting is None or (not greeting and self._allows_plain and data[0] != _HANDSHAKE):
            self._greeting = None
            super().dataReceived(data)
            return
        greeting += data
        size = _RECORD_HEAD_BYTES + int.from_bytes(greeting[3:_RECORD_HEAD_BYTES])
        if self._search or (greeting[0] == _HANDSHAKE and len(greeting) < size):
            return
        asked = _PIN.search(greeting, 0, size)
        pin = asked[1].decode().replace(OWN, self._certificates.pin) if asked else ""
        if not pin or self._certificates.has(pin):
            self._start_tls(pin)
            return
        transport: Any = self.transport
        transport.pauseProducing()
        self._search = asyncio.get_running_loop().run_in_executor(None, self._certificates.look_for, pin)
        self._search.add_done_callback(lambda _: self._start_tls(pin))

    def _start_tls(self, pin: str) -> None:
        transport: Any = self.transport
        if self not in self._connections.open:
            return
        greeting, self._greeting = bytes(self._greeting or b""), None
        self._pin = pin if self._certificates.has(pin) else ""
        if self._search:
            transport.resumeProducing()
        transport.startTLS(self._certificates.choose(pin))
        transport.protocol.dataReceived(greeting)
