"""Which proxy a URL uses, by HTTPS_PROXY, HTTP_PROXY and NO_PROXY, and how to get through it."""

from __future__ import annotations

import binascii
import http.client
import os
import socket
from collections.abc import Callable
from urllib.parse import SplitResult, unquote, urlsplit

from dirac_wms.wire.errors import Unreachable, WireError


class Proxy:
    """An HTTP proxy. `credentials` is the header line that it wants, or nothing."""

    def __init__(self, url: SplitResult) -> None:
        self.host, self.port = url.hostname or "", url.port or 80
        self.credentials = ""
        if url.username is not None:
            secret = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            encoded = binascii.b2a_base64(secret, newline=False).decode()
            self.credentials = f"Proxy-Authorization: Basic {encoded}\r\n"

    def connect_request(self, authority: str) -> bytes:
        return f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{self.credentials}\r\n".encode()

    def tunnel(self, authority: str, connect: Callable[[str, int], socket.socket]) -> socket.socket:
        """A socket that leads to `authority`, which is HOST:PORT. The caller closes what `connect` makes."""
        name = f"the proxy {self.host}:{self.port}"
        try:
            sock = connect(self.host, self.port)
            sock.sendall(self.connect_request(authority))
            with http.client.HTTPResponse(sock, method="CONNECT") as reply:
                reply.begin()
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"can't reach {name}: {error}") from None
        if reply.status != 200:
            failure = Unreachable if reply.status >= 500 or reply.status == 429 else WireError
            raise failure(f"{name} won't connect to {authority}: {reply.status} {reply.reason}")
        return sock


def proxy_for(url: str) -> Proxy | None:
    """For an http or https URL. A variable's name in small letters wins over the one in capitals."""
    parts = urlsplit(url)
    variable = f"{parts.scheme.upper()}_PROXY"
    text, port = _setting(variable), parts.port or (443 if parts.scheme == "https" else 80)
    rules = _setting("NO_PROXY").replace(",", " ").split()
    if not text or any(_covers(rule, parts.hostname or "", port) for rule in rules):
        return None
    try:
        proxy = urlsplit(text if "://" in text else f"http://{text}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return Proxy(proxy)
    except ValueError:
        pass
    # The value may hold a password, so it isn't shown.
    raise WireError(f"{variable} must look like http://[USER:PASSWORD@]HOST:PORT")


def _setting(name: str) -> str:
    return (os.environ.get(name.lower()) or os.environ.get(name) or "").strip()


def _covers(rule: str, host: str, port: int) -> bool:
    """Whether one NO_PROXY entry (`*`, a domain, `host:port` or a network) covers this host."""
    if "/" in rule:
        import ipaddress

        try:
            return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
        except ValueError:
            return False
    host, domain = host.rstrip("."), rule.lower()
    # The end of a bare IPv6 address is no port.
    if domain.count(":") == 1 or "]" in domain:
        domain = domain.removesuffix(f":{port}")
    domain = domain.lstrip("*").strip(".[]")
    return rule == "*" or host == domain or host.endswith(f".{domain}")
