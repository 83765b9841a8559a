"""Opens a socket to a server: through a proxy if there is one, and only to a peer that can be trusted."""

from __future__ import annotations

import binascii
import http.client
import os
import socket
import ssl
from collections.abc import Callable
from urllib.parse import SplitResult, unquote, urlsplit

from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Unreachable, Untrusted, WireError


class Dialer:
    """Tells `watch` of each socket before it blocks on it, so that another thread can interrupt."""

    def __init__(self, endpoint: Endpoint, watch: Callable[[socket.socket], None]) -> None:
        self._endpoint = endpoint
        self._watch = watch
        self._context: ssl.SSLContext | None = None
        host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
        self.authority = f"{host}:{endpoint.port}"

    def open(self, timeout: float) -> socket.socket:
        """Returns only a socket on which it is safe to send the token."""
        endpoint = self._endpoint
        if not endpoint.secure:
            if not is_loopback(endpoint.host):
                raise Untrusted(
                    f"{endpoint.url}: plain http would expose the token on the network; use https"
                )
            return self._connect(endpoint.host, endpoint.port, timeout)
        proxy = _proxy_for(endpoint.host, endpoint.port)
        if proxy is None:
            return self._secure(self._connect(endpoint.host, endpoint.port, timeout))
        return self._secure(self._tunnel(proxy, timeout))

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

    def _tunnel(self, proxy: SplitResult, timeout: float) -> socket.socket:
        name = f"the proxy {proxy.hostname}:{proxy.port or 80}"
        head = f"CONNECT {self.authority} HTTP/1.1\r\nHost: {self.authority}\r\n"
        if proxy.username is not None:
            secret = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
            head += f"Proxy-Authorization: Basic {binascii.b2a_base64(secret, newline=False).decode()}\r\n"
        try:
            sock = self._connect(proxy.hostname or "", proxy.port or 80, timeout)
            sock.sendall(f"{head}\r\n".encode())
            with http.client.HTTPResponse(sock, method="CONNECT") as reply:
                reply.begin()
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"can't reach {name}: {error}") from None
        if reply.status != 200:
            failure = Unreachable if reply.status >= 500 or reply.status == 429 else WireError
            raise failure(f"{name} won't connect to {self.authority}: {reply.status} {reply.reason}")
        return sock

    def _secure(self, plain: socket.socket) -> socket.socket:
        endpoint = self._endpoint
        if self._context is None:
            self._context = _pinning_context() if endpoint.fingerprint else ssl.create_default_context()
        try:
            sock = self._context.wrap_socket(
                plain, server_hostname=endpoint.host, do_handshake_on_connect=False
            )
        except ValueError as error:
            raise WireError(f"{endpoint.url}: {error}") from None
        self._watch(sock)
        try:
            sock.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise Untrusted(
                f"{endpoint.url}: its certificate can't be verified ({error.verify_message}); "
                "if the server made its own, log in with a login string, which holds the fingerprint"
            ) from None
        if endpoint.fingerprint:
            import hashlib

            found = hashlib.sha256(sock.getpeercert(binary_form=True) or b"").hexdigest()
            if found != endpoint.fingerprint:
                raise Untrusted(
                    f"{endpoint.url}: its certificate has the fingerprint {found}, not {endpoint.fingerprint}"
                )
        return sock


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "localhost", "::1"):
        return True
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _pinning_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _setting(name: str) -> str:
    return (os.environ.get(name.lower()) or os.environ.get(name) or "").strip()


def _proxy_for(host: str, port: int) -> SplitResult | None:
    text = _setting("HTTPS_PROXY")
    if not text or any(_covers(rule, host, port) for rule in _setting("NO_PROXY").replace(",", " ").split()):
        return None
    try:
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    # The value may hold a password, so it isn't shown.
    raise WireError("HTTPS_PROXY must look like http://[USER:PASSWORD@]HOST:PORT")


def _covers(rule: str, host: str, port: int) -> bool:
    """Whether one NO_PROXY entry (`*`, a domain, `host:port` or a network) covers this server."""
    if "/" in rule:
        import ipaddress

        try:
            return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
        except ValueError:
            return False
    domain = rule.lower().removesuffix(f":{port}").lstrip("*.").strip("[]")
    return rule == "*" or host == domain or host.endswith(f".{domain}")
