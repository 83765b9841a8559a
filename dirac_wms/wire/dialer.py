"""Opens a socket to a server: through any relay or proxy, and only to a peer that can be trusted."""

from __future__ import annotations

import http.client
import os
import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING

from dirac_wms.wire import proof
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, Unreachable, Untrusted, WireError
from dirac_wms.wire.proxies import proxy_for

if TYPE_CHECKING:
    from dirac_wms.wire.relay import RelayClient

_HOW_TO_PIN = "log in with a login string, which holds the fingerprint, or set DIRAC_WMS_FINGERPRINT"
_PROOF_BYTES = 4096
# What OpenSSL makes of a reply in plain text.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG", "UNKNOWN_PROTOCOL")


class Dialer:
    """Speaks TLS to `server`, one of the endpoint's, whatever its URL's scheme.

    Tells `watch` of each socket before it blocks on it, so that another thread can interrupt.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        server: Endpoint,
        watch: Callable[[socket.socket], None],
        relay: RelayClient | None = None,
    ) -> None:
        self._relay = relay
        self._endpoint = endpoint
        self._server = server
        self._watch = watch
        self._contexts: dict[str, ssl.SSLContext] = {}
        host = f"[{server.host}]" if ":" in server.host else server.host
        self.authority = f"{host}:{server.port}"

    def open(self, timeout: float) -> None:
        """If this returns, it is safe to send the token on the socket that `watch` was last told of."""
        server = self._server
        if not server.secure and not is_loopback(server.host):
            raise Untrusted(f"{server.url}: only a server on loopback has an http address; use https")
        try:
            self._prove(timeout)
        except Untrusted as error:
            if self._endpoint.was_proved:
                # The settings were right a while ago, so a stranger has the port, and the server may return.
                raise Unreachable(str(error)) from None
            raise
        self._endpoint.was_proved = True

    def _prove(self, timeout: float) -> None:
        server, pin = self._server, self._server.fingerprint
        if pin:
            if (found := _fingerprint(self._shake_hands(pin, timeout))) != pin:
                raise Untrusted(f"{server.url}: its certificate has the fingerprint {found}, not {pin}")
            return
        doubt = "nothing vouches for its certificate"
        if server.secure:
            try:
                self._shake_hands("", timeout)
                return
            except ssl.SSLCertVerificationError as error:
                doubt = f"its certificate can't be verified ({error.verify_message})"
        if not server.token or proof.is_jwt(server.token):
            raise Untrusted(
                f"{server.url}: {doubt}, and only a token that the server made could prove it; {_HOW_TO_PIN}"
            )
        self._challenge(doubt, timeout)

    def _challenge(self, doubt: str, timeout: float) -> None:
        import hashlib
        import hmac

        server, sock = self._server, self._shake_hands(proof.OWN, timeout)
        found, key = _fingerprint(sock), hashlib.sha256(server.token.encode()).hexdigest()
        nonce = os.urandom(16).hex()
        path = f"{server.path}{proof.PROOF_PATH}?hint={key[: proof.HINT_DIGITS]}&nonce={nonce}"
        sock.sendall(f"GET {path} HTTP/1.1\r\nHost: {self.authority}\r\n\r\n".encode())
        with http.client.HTTPResponse(sock) as reply:
            try:
                reply.begin()
                answer = reply.read(_PROOF_BYTES)
            except http.client.HTTPException:
                raise Unreachable(f"can't reach {server.url}: the reply isn't HTTP") from None
            is_reusable = reply.isclosed() and not reply.will_close
        if reply.status >= 500 or reply.status == 429:
            raise Unreachable(f"{server.url} can't prove itself just now: it answered {reply.status}")
        if reply.status == 401 and not self._endpoint.was_proved:
            raise Refused(401, "not_authenticated", f"the server at {server.url} doesn't know the token")
        if not hmac.compare_digest(answer, proof.signature(key, nonce, found).encode()):
            raise Untrusted(
                f"{server.url}: {doubt}, and it can't show that it knows the token, so it wasn't sent it; "
                f"{_HOW_TO_PIN}. A proxy's certificate belongs in the server's `public_fingerprint`"
            )
        self._endpoint.learn(found)
        if not is_reusable:
            self._prove(timeout)

    def _connect(self, host: str, port: int, timeout: float) -> socket.socket:
        failure = OSError(f"{host} has no address")
        # A name given as text would load the IDNA codec, which slows every command's start.
        for family, kind, protocol, _, address in socket.getaddrinfo(
            host.encode(), port, type=socket.SOCK_STREAM
        ):
            try:
                sock = socket.socket(family, kind, protocol)
                self._watch(sock)
                sock.settimeout(timeout)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.connect(address)
                return sock
            except OSError as error:
                failure = error
        raise failure

    def _shake_hands(self, pin: str, timeout: float) -> ssl.SSLSocket:
        """With no `pin` the system's CAs must vouch for the certificate. Otherwise the caller checks it."""
        server = self._server
        if pin not in self._contexts:
            self._contexts[pin] = (
                _pinning_context(pin, server.secure) if pin else ssl.create_default_context()
            )
        if self._relay:
            plain = self._relay.tunnel(server.host, server.port, self._connect)
            plain.settimeout(timeout)
        elif server.secure and (proxy := proxy_for(f"https://{self.authority}")):
            plain = proxy.tunnel(self.authority, lambda host, port: self._connect(host, port, timeout))
        else:
            plain = self._connect(server.host, server.port, timeout)
        try:
            sock = self._contexts[pin].wrap_socket(
                plain, server_hostname=server.host.encode(), do_handshake_on_connect=False
            )
        except ValueError as error:
            raise WireError(f"{server.url}: {error}") from None
        self._watch(sock)
        try:
            sock.do_handshake()
        except ssl.SSLError as error:
            if error.reason not in _NOT_TLS:
                raise
            raise Untrusted(
                f"{server.url} doesn't speak TLS, so it can't prove that it is the server and got no token. "
                "An older server must be upgraded first. A proxy must pass TCP on, or have a certificate "
                "that a CA or the server's `public_fingerprint` vouches for"
            ) from None
        return sock


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "localhost", "::1"):
        return True
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _fingerprint(sock: ssl.SSLSocket) -> str:
    import hashlib

    return hashlib.sha256(sock.getpeercert(binary_form=True) or b"").hexdigest()


def _pinning_context(pin: str, expects_tls: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    # A server of plain HTTP would wait for the end of a line, and the caller for its time-out.
    line_end = [] if expects_tls else ["\r\n"]
    context.set_alpn_protocols([proof.PROTOCOL_PREFIX + pin, "http/1.1", *line_end])
    return context
