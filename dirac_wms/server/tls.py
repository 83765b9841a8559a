"""The server's certificates: its own, which clients pin, those that it has replaced, and the operator's."""

import datetime
import ipaddress
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLContextFactory
from zope.interface import implementer

from dirac_wms.core.errors import BadInput
from dirac_wms.server import certificate_copies
from dirac_wms.server.state import turn_at, write_private
from dirac_wms.services.common.settings import ServerSettings

log = logging.getLogger(__name__)

_PEM = serialization.Encoding.PEM


@implementer(IOpenSSLContextFactory)
class Identity:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._context = SSL.Context(SSL.TLS_SERVER_METHOD)
        self._context.set_min_proto_version(SSL.TLS1_2_VERSION)
        # Most connections are pilots that wait.
        self._context.set_mode(SSL.MODE_RELEASE_BUFFERS)
        try:
            chain = x509.load_pem_x509_certificates(certificate.read_bytes())
            secret = serialization.load_pem_private_key(key.read_bytes(), None)
            self._context.use_certificate_chain_file(str(certificate))
            self._context.use_privatekey_file(str(key))
            self._context.check_privatekey()
        except (OSError, ValueError, TypeError, SSL.Error) as error:
            raise BadInput(
                f"the certificate {certificate} and the key {key} can't be used: {error}"
            ) from None
        self.pem = b"".join(each.public_bytes(_PEM) for each in chain) + _key_text(secret)
        self.fingerprint = chain[0].fingerprint(hashes.SHA256()).hex()
        self.is_self_signed = chain[0].issuer == chain[0].subject

    def getContext(self) -> Any:
        return self._context


class _Loaded(NamedTuple):
    usual: Identity  # for a caller that names no pin
    pinned: Identity  # never `tls_certificate` from a CA, which is renewed every few months
    by_pin: dict[str, Identity]


class Certificates:
    """Each one that was ever given out as a pin stays in the shared folder, until an operator removes it."""

    def __init__(self, shared: Path, hosts: Sequence[str], settings: ServerSettings) -> None:
        self._shared = shared
        self._hosts = hosts
        self._settings = settings
        self._lock = threading.Lock()
        self._loaded = self._load(settings)
        self.on_reload: Callable[[], object] = lambda: None

    @property
    def pin(self) -> str:
        return self._loaded.pinned.fingerprint

    @property
    def has_authority(self) -> bool:
        """Whether a caller with no pin is shown a CA's certificate."""
        return not self._loaded.usual.is_self_signed

    @property
    def files(self) -> dict[str, str]:
        """The settings that a reload can change."""
        return {"tls_certificate": self._settings.tls_certificate, "tls_key": self._settings.tls_key}

    def has(self, pin: str) -> bool:
        return pin in self._loaded.by_pin

    def choose(self, pin: str) -> Identity:
        loaded = self._loaded
        return loaded.by_pin.get(pin, loaded.usual)

    def look_for(self, pin: str) -> None:
        """A caller may have learned `pin` from a server that was reloaded before this one."""
        path = kept_path(self._shared, pin)
        if path.is_file() and not self.has(pin) and (found := _read_kept(path)):
            self._loaded.by_pin[found.fingerprint] = found
            self.reload(lambda: self._settings)

    def reload(self, read_settings: Callable[[], ServerSettings]) -> None:
        """Open connections go on. If anything is wrong, so do the present certificates."""
        with self._lock:
            try:
                settings = read_settings()
                self._loaded, self._settings = self._load(settings), settings
            except (BadInput, OSError) as error:
                log.error("the certificates stay as they were: %s", error)
                return
            log.info("reloaded the certificates; the fingerprint to pin is %s", self.pin)
            self.on_reload()

    def _load(self, settings: ServerSettings) -> _Loaded:
        given = None
        if settings.tls_certificate:
            given = Identity(
                Path(settings.tls_certificate), Path(settings.tls_key or settings.tls_certificate)
            )
        with turn_at(self._shared):
            own = own_identity(self._shared, self._hosts)
            pinned = given if given and given.is_self_signed else own
            for identity in (own, pinned):
                _keep(self._shared, identity)
            certificate_copies.save(self._shared)
        kept = map(_read_kept, kept_path(self._shared, "").parent.glob("*.pem"))
        return _Loaded(given or own, pinned, {each.fingerprint: each for each in (*kept, given, own) if each})


def own_identity(shared: Path, hosts: Iterable[str]) -> Identity:
    certificate, key = shared / "tls.crt", shared / "tls.key"
    if not certificate.exists():
        _make(certificate, key, hosts)
    return Identity(certificate, key)


def kept_path(shared: Path, fingerprint: str) -> Path:
    return shared / certificate_copies.KEPT / f"{fingerprint}.pem"


def _keep(shared: Path, identity: Identity) -> None:
    """A full disk must not keep a server from starting."""
    path = kept_path(shared, identity.fingerprint)
    try:
        if not path.exists():
            path.parent.mkdir(0o700, exist_ok=True)
            write_private(path, identity.pem)
    except OSError as error:
        log.warning(
            "%s can't be written: %s. Reload before you replace that certificate", path, error.strerror
        )


def _read_kept(path: Path) -> Identity | None:
    try:
        return Identity(path, path)
    except BadInput as error:
        log.warning("%s", error)
        return None


def _key_text(key: Any) -> bytes:
    return bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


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
    write_private(key_file, _key_text(key))
    write_private(certificate, made.public_bytes(_PEM))


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
