"""HTTP requests to storage, by a presigned URL or with a bearer token. No error shows either secret."""

from __future__ import annotations

import contextlib
import functools
import html
import http.client
import io
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.proxies import proxy_for
from dirac_wms.wire.relay import RelayClient

# Gives the content from its start. It is called again after a redirect.
Body = Callable[[], Iterable[bytes]]

_CHUNK_BYTES = 256 * 1024
_CONNECT_SECONDS = 20.0
_SILENCE_SECONDS = 60.0
# dCache answers `Expect` only once it has found a disk server, and older proxies never do.
_CONTINUE_SECONDS = 10.0
_COME_BACK_LATER = (408, 429)
_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS = 10
_HEAD_BYTES = 64 * 1024
_SHOWN_CHARACTERS = 300


class ServerFault(Unreachable):
    """It did answer, with a status that says to come back later."""


@functools.lru_cache(maxsize=8)
def trusting(authorities: str) -> ssl.SSLContext:
    """Trusts only these certificates, given as PEM text. Callers share the result, and mustn't change it."""
    # The default context of Python 3.13 is too strict for many grid CAs.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_verify_locations(cadata=authorities)
    return context


class Silent(Unreachable):
    """Nothing came for a transfer's `silence_seconds`."""


class Transfer:
    """For one thread, except for `abort`. It follows redirects, by the relay or the proxy variables.

    It raises only WireErrors. The token goes only to https addresses, and with no `tls` the system's CAs
    must vouch for those.
    """

    def __init__(
        self,
        url: str,
        token: str = "",
        tls: ssl.SSLContext | None = None,
        silence_seconds: float = _SILENCE_SECONDS,
        relay: RelayClient | None = None,
    ) -> None:
        self._relay = relay
        self._url = url
        self._token = token
        self._tls = tls
        self._silence_seconds = silence_seconds
        self._lock = threading.Lock()
        self._aborted = False
        # Duplicates, because TLS takes a socket over, and its own shutdown isn't safe from another thread.
        self._sockets: list[socket.socket] = []
        self._in_use = contextlib.ExitStack()

    def get(self) -> Iterator[bytes]:
        reply = self.request("GET")
        while chunk := self.read(reply, _CHUNK_BYTES):
            yield chunk

    def put(self, body: Body, size: int) -> None:
        # A WebDAV door can then refuse, or name a disk server, before the content is sent.
        self.request("PUT", {"Expect": "100-continue"} if self._token and size else {}, body, size)

    def request(
        self, method: str, headers: Mapping[str, str] | None = None, body: Body = tuple, size: int = 0
    ) -> http.client.HTTPResponse:
        """A successful reply, which lasts until the next request or `close`."""
        url, fields = self._url, dict(headers or {})
        if method not in ("GET", "HEAD"):
            fields["Content-Length"] = str(size)
        with _translated():
            for _ in range(_MOST_REDIRECTS):
                self.close()
                reply = self._exchange(method, url, fields, body)
                if reply.status // 100 == 2:
                    return reply
                # 303 asks for a GET instead.
                is_redirect = reply.status in _REDIRECTS or (reply.status == 303 and method == "GET")
                if not (is_redirect and (location := reply.getheader("Location"))):
                    raise self._refusal(reply)
                # XRootD doesn't escape all that it should.
                url = urljoin(url, quote(location.encode("latin-1"), safe="%/:?#[]@!$&'()*+,;="))
        raise WireError("it redirects in a circle")

    def read(self, reply: http.client.HTTPResponse, size: int) -> bytes:
        with _translated():
            data = reply.read(size)
        if not data and reply.length:
            raise Unreachable("the reply was cut short")
        return data

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._in_use.close()
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()

    def dial(self, host: str, port: int, seconds: float = _CONNECT_SECONDS) -> socket.socket:
        failure = OSError("the host has no address")
        for family, kind, protocol, _name, target in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                sock = self._in_use.enter_context(socket.socket(family, kind, protocol))
                with self._lock:
                    if self._aborted:
                        raise Unreachable("the transfer was abandoned")
                    self._sockets.append(sock.dup())
                sock.settimeout(min(seconds, self._silence_seconds))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.connect(target)
                sock.settimeout(self._silence_seconds)
                return sock
            except OSError as error:
                failure = error
        raise failure

    def _exchange(
        self, method: str, url: str, fields: Mapping[str, str], body: Body
    ) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise WireError("its URL is not an HTTP one")
        lines = [f"{name}: {value}" for name, value in fields.items()]
        if self._token and parts.scheme == "https":
            lines.append(f"Authorization: Bearer {self._token}")
        elif self._token and self._token in unquote(unquote(url)):
            # XRootD copies the header into the addresses that it redirects to.
            raise WireError("it redirects to a plain-HTTP address that would show the token")
        if not all(text.isascii() and text.isprintable() for text in (url, *lines)) or " " in url:
            raise ValueError
        sock, head = self._connect(method, parts)
        sock.sendall((head + "".join(f"{line}\r\n" for line in lines) + "\r\n").encode())
        incoming = _Incoming(sock)
        if "Expect" not in fields or incoming.says_continue(min(_CONTINUE_SECONDS, self._silence_seconds)):
            for chunk in body():
                try:
                    sock.sendall(chunk)
                except (ConnectionError, ssl.SSLError):
                    # A server that refuses a body stops reading it, and its reason may be waiting for us.
                    break
        reply = http.client.HTTPResponse(cast("socket.socket", incoming), method=method)
        self._in_use.enter_context(reply).begin()
        return reply

    def _connect(self, method: str, url: SplitResult) -> tuple[socket.socket, str]:
        """The socket, and the first lines of the request."""
        host, is_secure = url.hostname or "", url.scheme == "https"
        port, named = url.port or (443 if is_secure else 80), url.netloc.rpartition("@")[2]
        target, credentials = (url.path or "/") + (f"?{url.query}" if url.query else ""), ""
        if self._relay:
            sock = self._relay.tunnel(host, port, self.dial)
            sock.settimeout(self._silence_seconds)
        elif not (proxy := proxy_for(url.geturl())):
            sock = self.dial(host, port)
        elif is_secure:
            sock = proxy.tunnel(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", self.dial)
        else:
            sock = self.dial(proxy.host, proxy.port)
            target, credentials = f"http://{named}{target}", proxy.credentials
        if is_secure:
            self._tls = self._tls or ssl.create_default_context()
            sock = self._in_use.enter_context(self._tls.wrap_socket(sock, server_hostname=host))
        return sock, f"{method} {target} HTTP/1.1\r\nHost: {named}\r\nUser-Agent: dirac-wms\r\n{credentials}"

    def _refusal(self, reply: http.client.HTTPResponse) -> WireError:
        message = f"it answered with status {reply.status}"
        # S3's own words quote the signature and the key.
        if self._token:
            message += f" {self._words(reply)}"
        if reply.status >= 500 or reply.status in _COME_BACK_LATER:
            return ServerFault(message)
        return Refused(reply.status, "http_error", message)

    def _words(self, reply: http.client.HTTPResponse) -> str:
        page = b""
        if reply.length or reply.chunked or reply.will_close:
            with contextlib.suppress(OSError, http.client.HTTPException):
                page = reply.read(_HEAD_BYTES)
        text = re.sub(r"(?is)<(head|script|style)\b.*?</\1>|<[^<>]*>", " ", page.decode(errors="replace"))
        said = (reply.reason, reply.getheader("WWW-Authenticate", ""), html.unescape(text))
        text = ": ".join(filter(None, (" ".join(part.split()) for part in said)))
        # Also a token that is escaped, or cut short.
        text = re.sub(r"authz=\S+|[\w.~+=%-]{100,}", "***", text.replace(self._token, "***"))
        return "".join(filter(str.isprintable, text))[:_SHOWN_CHARACTERS]


class _Incoming(io.RawIOBase):
    """A socket's input for HTTPResponse, whose own reader can't look ahead or outlive a time-out."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._ahead = b""

    def says_continue(self, seconds: float) -> bool:
        """False if the final reply has come instead. Silence is a yes."""
        usual = self._socket.gettimeout()
        self._socket.settimeout(seconds)
        try:
            while b"\n" not in self._ahead and len(self._ahead) < _HEAD_BYTES:
                if not (data := self._socket.recv(4096)):
                    break
                self._ahead += data
        except socket.timeout:
            return True
        finally:
            self._socket.settimeout(usual)
        return self._ahead.split()[1:2] == [b"100"]

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._ahead:
            return self._socket.recv_into(buffer)
        data, self._ahead = self._ahead[: len(buffer)], self._ahead[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise WireError(f"its certificate can't be verified: {error.verify_message}") from None
    except OSError as error:
        if isinstance(error, socket.timeout):
            raise Silent(error.strerror or "it timed out") from None
        raise Unreachable(error.strerror or "the connection failed") from None
    except ValueError:
        raise WireError("its URL is malformed") from None
    except http.client.HTTPException:
        raise Unreachable("the reply was cut short, or isn't HTTP") from None
