"""The server's certificate: the operator's, or one that it makes and that clients pin."""

import datetime
import ipaddress
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLContextFactory
from zope.interface import implementer

from dirac_wms.core.errors import BadInput
from dirac_wms.server.state import write_private

_PEM = serialization.Encoding.PEM


@implementer(IOpenSSLContextFactory)
class Identity:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._context = SSL.Context(SSL.TLS_SERVER_METHOD)
        self._context.set_min_proto_version(SSL.TLS1_2_VERSION)
        try:
            own = x509.load_pem_x509_certificates(certificate.read_bytes())[0]
            self._context.use_certificate_chain_file(str(certificate))
            self._context.use_privatekey_file(str(key))
            self._context.check_privatekey()
        except (OSError, ValueError, SSL.Error) as error:
            raise BadInput(
                f"the certificate {certificate} and the key {key} can't be used: {error}"
            ) from None
        # A CA's certificate is renewed, and a pin would then lock every client out.
        self.fingerprint = own.fingerprint(hashes.SHA256()).hex() if own.issuer == own.subject else ""

    def getContext(self) -> Any:
        return self._context


def own_identity(state: Path, hosts: Iterable[str]) -> Identity:
    certificate, key = state / "tls.crt", state / "tls.key"
    if not certificate.exists():
        _make(certificate, key, hosts)
    return Identity(certificate, key)


def _make(certificate: Path, key_file: Path, hosts: Iterable[str]) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dirac-wms")])
    now = datetime.datetime.now(datetime.UTC)
    made = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=20 * 365))
        .add_extension(
            x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(hosts))), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    write_private(
        key_file, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_private(certificate, made.public_bytes(_PEM))


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
