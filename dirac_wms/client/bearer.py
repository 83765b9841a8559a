"""Calls the server with an issuer's token, which is renewed behind our back."""

import contextlib

from dirac_wms.core.bearer_token import discover_token, places_searched
from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.wire.dialer import is_loopback
from dirac_wms.wire.endpoint import Endpoint


class _Renewed(Endpoint):
    """Looks again for every request, since such a token lasts minutes and `wait` can last days."""

    __slots__ = ("_last",)
    _last: str

    @property
    def token(self) -> str:
        # The file may be half written just now.
        with contextlib.suppress(BadInput):
            self._last = discover_token() or self._last
        return self._last

    @token.setter
    def token(self, value: str) -> None:
        self._last = value


def with_bearer_token(server: Endpoint) -> Endpoint:
    token = discover_token()
    if not token:
        raise NotAuthenticated(
            f"there is no token for {server.url}: DIRAC_WMS_TOKEN isn't set, "
            f"and no issuer's token is in {places_searched()}"
        )
    if not server.secure and not is_loopback(server.host):
        raise BadInput(
            f"an issuer's token opens other services too, so it isn't sent unencrypted to {server.url}"
        )
    return _Renewed(server.url, token, server.fingerprint)
