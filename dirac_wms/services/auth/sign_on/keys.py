"""An issuer's public keys, kept so that a caller hardly ever waits for the issuer."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jwt

from dirac_wms.core.errors import NotAuthenticated, Unavailable
from dirac_wms.services.auth.sign_on.discovery import FETCH_SECONDS, Discovery
from dirac_wms.services.common.settings import IssuerSettings

log = logging.getLogger(__name__)

# By algorithm, the type of its key. HMAC is absent, or a public key could serve as the shared secret.
KEY_TYPES = {
    **{f"{family}{bits}": "RSA" for family in ("RS", "PS") for bits in (256, 384, 512)},
    **{f"ES{bits}": "EC" for bits in (256, 384, 512)},
    "EdDSA": "OKP",
}
# The shortest, the usual and the longest time for which the WLCG profile has keys cached.
_FRESH_SECONDS = 3600
_TRUSTED_SECONDS = 6 * 3600
_USABLE_SECONDS = 4 * 24 * 3600
# Anybody can send a made-up key id, which must not flood the issuer.
_PAUSE_SECONDS = 10
_RSA_BITS = 2048
_MOST_KEYS = 100


class KeyRing:
    def __init__(self, issuer: IssuerSettings, clock: Callable[[], float]) -> None:
        self.issuer = issuer
        self.fault = ""  # why the last fetch failed
        self._clock = clock
        self._discovery = Discovery(issuer)
        self._lock = threading.Lock()
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetch: Future[None] | None = None

    def refresh(self, key_id: str | None) -> "Future[None] | None":
        """Starts a fetch if one is due, and returns it if this key is worth waiting for. Never blocks."""
        with self._lock:
            now, is_known = self._clock(), bool(self._named(key_id))
            # A fetch that outlasts its own time-outs, as in a name lookup, is left behind.
            pause = 6 * FETCH_SECONDS if self._fetch else _PAUSE_SECONDS
            age = now - self._fetched_at
            if (not is_known or age > _FRESH_SECONDS) and now - self._tried_at >= pause:
                self._tried_at, self._fetch = now, Future()
                # It runs from the start, so that a caller who gives up can't cancel it for the others.
                self._fetch.set_running_or_notify_cancel()
                threading.Thread(target=self._load, args=[self._fetch], name="issuer", daemon=True).start()
            # On a quiet server the keys may be days old, and one of them withdrawn long ago.
            is_good_enough = is_known and (age < _TRUSTED_SECONDS or self.fault)
            return None if is_good_enough else self._fetch

    def find(self, key_id: str | None, algorithm: str) -> list[Any]:
        """The keys that may have signed. There is at least one."""
        name, named = self.issuer.name, self._named(key_id)
        if not named and (self._fetch or self.fault):
            raise Unavailable(
                f"the keys of the issuer {name} can't be fetched: {self.fault or 'it has not answered'}"
            )
        if not named:
            raise NotAuthenticated(f"the issuer {name} publishes no signing key {str(key_id)[:100]!r}")
        usable = []
        for data in named:
            if data.get("kty") == KEY_TYPES[algorithm] and data.get("alg", algorithm) == algorithm:
                with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                    key = jwt.PyJWK(data, algorithm).key
                    if data["kty"] != "RSA" or key.key_size >= _RSA_BITS:
                        usable.append(key)
        if not usable:
            raise NotAuthenticated(f"the key of the issuer {name} is too weak, or is not one for {algorithm}")
        return usable

    def _named(self, key_id: str | None) -> list[dict[str, Any]]:
        if self._clock() - self._fetched_at > _USABLE_SECONDS:
            return []
        return [key for key in self._keys if key_id in (None, key.get("kid"))]

    def _load(self, fetch: "Future[None]") -> None:
        try:
            # `d` is a private part: with that published, anybody can sign.
            keys = [
                key for key in self._discovery.fetch() if key.get("use", "sig") == "sig" and "d" not in key
            ]
            self._keys, self._fetched_at, self.fault = keys[:_MOST_KEYS], self._clock(), ""
        except Unavailable as error:
            if error.message != self.fault:
                log.warning("the keys of the issuer %s can't be fetched: %s", self.issuer.name, error)
            self.fault = error.message
        finally:
            with self._lock:
                if self._fetch is fetch:
                    self._fetch = None
            fetch.set_result(None)
