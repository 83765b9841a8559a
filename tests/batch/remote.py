"""What the tests of GRAM, ARC and the `grid` CE share."""

import contextlib
import socket
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa


@contextlib.contextmanager
def dead_port(*, hanging=False):
    """A port of our own that refuses connections, or takes them and says nothing."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if hanging:
            holder.listen()
        yield holder.getsockname()[1]


def with_options(ce, **options):
    return {**ce, "options": ce["options"] | options}


def private_file(path, data):
    path.touch(0o600)
    path.write_bytes(data)
    return str(path)


def credential(system, path, name, *, days=1):
    """A certificate from the system's CA with its key, which ends that many days from now."""
    ca = x509.load_pem_x509_certificate((system.folder / "pki/ca.pem").read_bytes())
    ca_key = serialization.load_pem_private_key((system.folder / "pki/ca.key").read_bytes(), None)
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name},O=Test")
    period = (now - timedelta(days=2), now + timedelta(days=days))
    builder = x509.CertificateBuilder(
        ca.subject, subject, key.public_key(), x509.random_serial_number(), *period
    )
    pem = serialization.Encoding.PEM
    key_text = key.private_bytes(
        pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    return private_file(path, builder.sign(ca_key, hashes.SHA256()).public_bytes(pem) + key_text)
