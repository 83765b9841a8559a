"""How a server shows who it is, before it gets a token.

A caller names the certificate that it pins in its TLS greeting, so a server can go on showing a replaced one
to those who know no other. A caller with no pin has the server sign its certificate with the token's hash.
"""

from __future__ import annotations

PROOF_PATH = "/proof"
# In replies to a caller whose pin is out of date.
FINGERPRINT_HEADER = "Dirac-Wms-Fingerprint"
# An ALPN name, which proxies ignore. A fingerprint or OWN follows it.
PROTOCOL_PREFIX = "dirac-wms/"
OWN = "own"
# So much of a token's hash names it. The other 192 bits stay secret.
HINT_DIGITS = 16


def is_jwt(token: str) -> bool:
    """The server has no hash of such a token, so it can prove nothing with one."""
    return token.count(".") == 2


def signature(token_sha256: str, nonce: str, fingerprint: str) -> str:
    """Useless to a listener that passes the question on, since that has another certificate."""
    import hmac

    return hmac.digest(token_sha256.encode(), f"server {nonce} {fingerprint}".encode(), "sha256").hex()
