"""Proxy certificates and CA folders, found where grid tools look for them."""

import os
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from dirac_wms.agents.batch.errors import Rejected

_RENEW = "make a new one with voms-proxy-init, arcproxy or grid-proxy-init"
_PROXY_EXTENSION = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")


def proxy_path(given: str) -> str:
    return _absolute(given or os.environ.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.getuid()}")


def ca_path(given: str) -> str:
    return _absolute(given or os.environ.get("X509_CERT_DIR") or "/etc/grid-security/certificates")


def check_proxy(path: str) -> str:
    """Whose it is and how long it lasts. Raises Rejected if it can't be used."""
    try:
        chain = x509.load_pem_x509_certificates(Path(path).read_bytes())
    except OSError as error:
        raise Rejected(f"can't read the proxy {path}: {error.strerror}; {_RENEW}") from None
    except ValueError:
        raise Rejected(f"{path} is not a proxy certificate; {_RENEW}") from None
    ends = min(certificate.not_valid_after_utc for certificate in chain)
    if ends <= datetime.now(UTC):
        raise Rejected(f"the proxy {path} expired at {ends:%Y-%m-%d %H:%M} UTC; {_RENEW}")
    owner = next((each for each in chain if not _is_proxy(each)), chain[-1])
    name = "".join(f"/{part.rfc4514_string()}" for part in owner.subject.rdns)
    return f"{name} (the proxy lasts until {ends:%Y-%m-%d %H:%M} UTC)"


def tls_context(ca_folder: str, proxy: str, *, serving: bool = False) -> ssl.SSLContext:
    """It verifies the other side against the folder alone, and shows the proxy if there is one."""
    if not os.path.isdir(ca_folder):
        raise Rejected(f"there is no CA folder {ca_folder}: set options.ca_folder")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    if serving:
        context.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
    context.load_verify_locations(capath=ca_folder)
    if proxy:
        check_proxy(proxy)
        try:
            # With no password given, an encrypted key would have OpenSSL ask the terminal for one.
            context.load_cert_chain(proxy, password="")
        except OSError:
            raise Rejected(f"the proxy {proxy} has no usable key; {_RENEW}") from None
    return context


def _is_proxy(certificate: x509.Certificate) -> bool:
    return any(extension.oid == _PROXY_EXTENSION for extension in certificate.extensions)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
