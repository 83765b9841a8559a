"""The key that delegated credentials are encrypted with. It stays out of the database."""

import hashlib
import os
import secrets
from pathlib import Path

from dirac_wms.core.errors import BadInput
from dirac_wms.server.state import write_private
from dirac_wms.services.common.settings import ServerSettings

_FEWEST_BYTES = 32
_MOST_BYTES = 4096
_HOW = "make one with `(umask 077; openssl rand -hex 32 > FILE)`"


def credential_key(shared: Path, settings: ServerSettings) -> bytes:
    """A file that the setting names is never made here: servers that share a database must share it too."""
    path = Path(settings.credential_key_file or shared / "credential.key")
    if not settings.credential_key_file and not path.exists():
        write_private(path, f"{secrets.token_hex(_FEWEST_BYTES)}\n".encode())
    try:
        with path.open("rb") as file:
            mode, content = os.fstat(file.fileno()).st_mode, file.read(_MOST_BYTES).strip()
    except OSError as error:
        raise BadInput(f"the credential key {path} can't be read: {error.strerror}; {_HOW}") from None
    if mode & 0o007:
        raise BadInput(f"the credential key {path} is open to every account: make its mode 0600")
    if len(content) < _FEWEST_BYTES:
        raise BadInput(f"the credential key {path} must have at least {_FEWEST_BYTES} bytes; {_HOW}")
    return hashlib.sha256(content).digest()
