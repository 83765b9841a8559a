"""How a pilot has its agent's relay open a connection, and how each knows the other.

Neither sends the secret. Both sign a fresh nonce with the address that was dialled, so whoever else listens
at one of those addresses learns nothing that the relay would take, and is sent nothing more.
pilot/bootstrap.py, which imports nothing, spells the caller's half too.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

from dirac_wms.wire.errors import Unreachable, WireError

# The pilot loads this with its settings, before it forks the guardian, which is to stay small.
if TYPE_CHECKING:
    import socket

SCHEME = "Dirac-Wms"
PROOF_HEADER = "Proxy-Authentication-Info"
# Longer than the relay takes to give up on a destination, so that its reason arrives.
_ANSWER_SECONDS = 15.0
# For each of several addresses, most of which may drop a worker's packets.
_TRIAL_SECONDS = 3.0


class RelayAccess(TypedDict):
    hosts: list[str]  # numeric addresses of one machine
    port: int
    secret: str


def authority(host: str, port: int) -> str:
    return f"[{host.lower()}]:{port}" if ":" in host else f"{host.lower()}:{port}"


def signature(secret: str, role: str, nonce: str, dialled: str, target: str) -> str:
    """`role` is `pilot` or `relay`. `dialled` and `target` are authorities."""
    import hmac

    return hmac.digest(secret.encode(), f"{role} {nonce} {dialled} {target}".encode(), "sha256").hex()


class RelayClient:
    """Threads may share one."""

    def __init__(self, access: RelayAccess) -> None:
        self._access = access
        self._proved = ""

    def tunnel(
        self, host: str, port: int, connect: Callable[[str, int, float], socket.socket]
    ) -> socket.socket:
        """A socket that leads there. `connect` takes an address and a time-out, and may raise a WireError.

        Raises Unreachable, or a plain WireError if the relay will never carry this.
        """
        hosts, own_port, target = self._access["hosts"], self._access["port"], authority(host, port)
        causes = []
        for each in sorted(hosts, key=lambda each: each != self._proved):
            try:
                sock = connect(each, own_port, _TRIAL_SECONDS if hosts[1:] else _ANSWER_SECONDS)
                try:
                    self._ask(sock, each, target)
                except BaseException:
                    sock.close()
                    raise
                return sock
            except OSError as error:
                causes.append(f"{authority(each, own_port)}: {error.strerror or error}")
        raise Unreachable(f"can't reach the agent's relay at {'; '.join(causes)}")

    def _ask(self, sock: socket.socket, host: str, target: str) -> None:
        import hmac
        import http.client

        secret, nonce = self._access["secret"], os.urandom(16).hex()
        dialled = authority(host, self._access["port"])
        credentials = f"{SCHEME} {nonce}.{signature(secret, 'pilot', nonce, dialled, target)}"
        head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\nProxy-Authorization: {credentials}\r\n\r\n"
        sock.settimeout(_ANSWER_SECONDS)
        sock.sendall(head.encode())
        with http.client.HTTPResponse(sock, method="CONNECT") as reply:
            try:
                reply.begin()
            except http.client.HTTPException:
                raise OSError("no HTTP reply came") from None
        proof = signature(secret, "relay", nonce, dialled, target)
        if not hmac.compare_digest(reply.getheader(PROOF_HEADER, "").encode(), proof.encode()):
            raise OSError("what listens there doesn't know this pilot's secret")
        self._proved = host
        if reply.status != 200:
            failure = Unreachable if reply.status >= 500 else WireError
            raise failure(f"the agent's relay won't connect to {target}: {reply.reason}")
