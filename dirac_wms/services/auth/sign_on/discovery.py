"""Fetches an issuer's public keys, by way of its OpenID Connect metadata."""

import http.client
import ssl
import time
import urllib.error
import urllib.request
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.limits import MB
from dirac_wms.services.common.settings import IssuerSettings, is_loopback, is_safe_url

T = TypeVar("T")

FETCH_SECONDS = 10.0
_WELL_KNOWN = "/.well-known/openid-configuration"


class _Metadata(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class _Absent(Unavailable):
    """The issuer answered, but not with the document."""


class _Redirects(urllib.request.HTTPRedirectHandler):
    max_redirections = 3

    def __init__(self, plain_on_loopback: bool) -> None:
        self._plain_on_loopback = plain_on_loopback

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        is_safe = is_safe_url(arguments[-1], self._plain_on_loopback)
        return super().redirect_request(*arguments) if is_safe else None


class Discovery:
    def __init__(self, issuer: IssuerSettings) -> None:
        self._url = issuer.url
        parts = urlsplit(issuer.url)
        self._plain = parts.scheme == "http"
        try:
            tls = ssl.create_default_context(cafile=issuer.ca_file or None)
        except OSError as error:
            raise BadInput(
                f"the ca_file of the issuer {issuer.name}, {issuer.ca_file}, can't be read: {error.strerror}"
            ) from None
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if is_loopback(parts.hostname or "") else None),
            urllib.request.HTTPSHandler(context=tls),
            _Redirects(self._plain),
        )

    def fetch(self) -> list[dict[str, Any]]:
        """Blocks. Raises Unavailable, naming the cause."""
        deadline = time.monotonic() + FETCH_SECONDS
        parts = urlsplit(self._url.rstrip("/"))
        try:
            metadata = self._get(parts.geturl() + _WELL_KNOWN, _Metadata, deadline)
        except _Absent:
            if not parts.path:
                raise
            # The WLCG profile lets an issuer with a path put that last.
            other = parts._replace(path=_WELL_KNOWN + parts.path).geturl()
            metadata = self._get(other, _Metadata, deadline)
        if metadata.issuer != self._url:
            raise Unavailable(f"it calls itself {metadata.issuer[:200]!r}, and `url` must be exactly that")
        if not is_safe_url(metadata.jwks_uri, self._plain):
            raise Unavailable(f"its jwks_uri, {metadata.jwks_uri[:200]!r}, is not https")
        return self._get(metadata.jwks_uri, _KeySet, deadline).keys

    def _get(self, url: str, kind: type[T], deadline: float) -> T:
        body = bytearray()
        try:
            with self._opener.open(url, timeout=max(deadline - time.monotonic(), 0.1)) as response:
                while chunk := response.read1(MB):
                    body += chunk
                    if len(body) > MB:
                        raise Unavailable(f"{url} is larger than 1 MB")
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
            return msgspec.json.decode(body, type=kind)
        except urllib.error.HTTPError as error:
            error.close()
            raise _Absent(f"{url} answers with the status {error.code}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _Absent(f"{url} can't be read: {error}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unavailable(f"{url}: {getattr(error, 'reason', None) or error}") from None
