"""Tells a token from an X.509 proxy, and when it expires. No message quotes any of it."""

import base64
import json
import math
import re
from typing import NamedTuple

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.wire.live import CredentialKind

MAX_BYTES = 64 * 1024
_TOKEN = re.compile(r"[!-~]+")
_LATEST_SECONDS = 253_402_300_799  # the end of the year 9999


class Form(NamedTuple):
    kind: CredentialKind
    text: str
    expires_at: float | None


def read_credential(secret: str) -> Form:
    if len(secret) > MAX_BYTES:
        raise TooLarge(f"a credential may have at most {MAX_BYTES // 1024} kB")
    text = secret.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if "-----BEGIN " in text:
        return Form("proxy", f"{text}\n", _proxy_expiry(text.encode()))
    if not text:
        raise BadInput("the credential is empty")
    if not _TOKEN.fullmatch(text):
        raise BadInput(
            "the credential is neither an X.509 proxy in PEM nor a token, which is one word of ASCII"
        )
    return Form("token", text, _token_expiry(text))


def _token_expiry(token: str) -> float | None:
    """A JWT's own claim. Whoever is shown the token checks its signature."""
    try:
        _, claims, _ = token.split(".")
        seconds = float(json.loads(base64.urlsafe_b64decode(f"{claims}=="))["exp"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return None if math.isnan(seconds) else min(max(seconds, 0), _LATEST_SECONDS)


def _proxy_expiry(pem: bytes) -> float:
    # Most servers never need these, and they are slow to load.
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        chain = x509.load_pem_x509_certificates(pem)
        key = load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
        matches = key.public_key() == chain[0].public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise BadInput("an X.509 proxy file must hold certificates and a key with no password") from None
    if not matches:
        raise BadInput("the proxy's key doesn't belong to its first certificate")
    # Every kind of proxy is named as its issuer is, with one part more (RFC 3820, 3.4).
    if chain[0].subject.rdns[:-1] != chain[0].issuer.rdns:
        raise BadInput("this is a long-lived certificate with its key: delegate a proxy that is made from it")
    return min(certificate.not_valid_after_utc.timestamp() for certificate in chain)
