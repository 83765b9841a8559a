"""Checks that a JWT comes from one of the configured issuers."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jwt
import msgspec

from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.core.identity import Caller
from dirac_wms.services.auth.sign_on.keys import KEY_TYPES, KeyRing
from dirac_wms.services.auth.sign_on.profiles import admit
from dirac_wms.services.common.settings import IssuerSettings

_TOKEN_CHARACTERS = 16 * 1024


class Admission(NamedTuple):
    caller: Caller
    seconds_left: float
    is_listed: bool  # the settings give this owner's name


class _Unverified(NamedTuple):
    ring: KeyRing
    key_id: str | None
    algorithm: str
    claims: dict[str, Any]


class SignOn:
    def __init__(self, issuers: Sequence[IssuerSettings], clock: Callable[[], float] = time.time) -> None:
        for field in ("name", "url"):
            values = [getattr(issuer, field) for issuer in issuers]
            if repeated := [value for value in values if values.count(value) > 1]:
                raise BadInput(f"two issuers have the {field} {repeated[0]}")
        self._clock = clock
        self.rings = {issuer.url: KeyRing(issuer, clock) for issuer in issuers}

    def prepare(self, token: str) -> "Future[None] | None":
        """A fetch of keys that should end before `verify` is called, if there is one. Never blocks."""
        read = self._read(token)
        return read.ring.refresh(read.key_id)

    def verify(self, token: str) -> Admission:
        """Uses only the keys that are at hand."""
        ring, key_id, algorithm, claims = self._read(token)
        for key in ring.find(key_id, algorithm):
            with contextlib.suppress(jwt.PyJWTError):
                jwt.PyJWS().decode(token, key, algorithms=[algorithm])
                now = self._clock()
                caller, expires_at = admit(ring.issuer, claims, now)
                return Admission(caller, expires_at - now, caller.owner in ring.issuer.owners.values())
        raise NotAuthenticated(f"the token's signature is not that of the issuer {ring.issuer.name}")

    def _read(self, token: str) -> _Unverified:
        if len(token) > _TOKEN_CHARACTERS:
            raise NotAuthenticated(f"a token may have at most {_TOKEN_CHARACTERS} characters")
        try:
            parts = jwt.PyJWS().decode_complete(token, options={"verify_signature": False})
            claims = msgspec.json.decode(parts["payload"], type=dict[str, Any])
        except (jwt.PyJWTError, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise NotAuthenticated(f"the token is not a well-formed JWT: {str(error)[:200]}") from None
        url, algorithm, key_id = (
            str(claims.get("iss")),
            str(parts["header"].get("alg")),
            parts["header"].get("kid"),
        )
        if not (ring := self.rings.get(url)):
            near = [known for known in self.rings if known.rstrip("/") == url.rstrip("/")]
            hint = f": its settings say {near[0]!r}, and the last slash counts" if near else ""
            raise NotAuthenticated(f"this server doesn't accept the issuer {url[:200]!r}{hint}")
        if algorithm not in KEY_TYPES:
            raise NotAuthenticated(f"the token's algorithm {algorithm[:20]!r} is not one with a public key")
        if key_id is None and ring.issuer.profile == "wlcg":
            raise NotAuthenticated("the token's header lacks kid, which the wlcg profile needs")
        return _Unverified(ring, key_id, algorithm, claims)
