"""Tokens and X.509 proxies to delegate."""

import base64
import json
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def jwt(expires_at):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires_at}).encode()).decode().rstrip("=")
    return f"eyJhbGciOiJub25lIn0.{claims}.c2lnbmF0dXJl"


def _issue(subject, issuer, signer, expires_at):
    def name(parts):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, part) for part in parts])

    key = ec.generate_private_key(ec.SECP256R1())
    times = [datetime.fromtimestamp(seconds, UTC) for seconds in (0, expires_at)]
    builder = x509.CertificateBuilder(name(issuer), name(subject), key.public_key(), 1, *times)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key, builder.sign(signer or key, hashes.SHA256()).public_bytes(pem).decode(), private.decode()


def proxy_parts(expires_at):
    """In PEM: a proxy's certificate and key, and those of the user who signed it."""
    key, user_certificate, user_key = _issue(["ana"], ["a CA"], None, expires_at + 10**7)
    return *_issue(["ana", "1234"], ["ana"], key, expires_at)[1:], user_certificate, user_key


def proxy(expires_at):
    return "".join(proxy_parts(expires_at)[:3])
