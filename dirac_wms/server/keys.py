"""The key that delegated credentials are encrypted with. It stays out of the database."""

from pathlib import Path

from dirac_wms.services.settings import ServerSettings


def credential_key(state: Path, settings: ServerSettings) -> bytes:
    return b""
