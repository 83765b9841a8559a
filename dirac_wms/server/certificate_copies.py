"""Keeps the certificates in force beside the backups.

Callers learn a new certificate at once, so a restore that brought back only the old one would lock them out,
and would revive a key that had been retired.
"""

import logging
from pathlib import Path

from dirac_wms.server.state import write_private
from dirac_wms.services.auth import revocations

log = logging.getLogger(__name__)

_COPY = f"{revocations.FOLDER}/certificates-in-force"
_OWN = ("tls.key", "tls.crt")
KEPT = "certificates"


def save(shared: Path) -> None:
    for folder in revocations.backup_folders(shared):
        try:
            _mirror(shared, folder / _COPY)
        except OSError as error:
            log.warning("restoring a backup in %s could bring back older certificates: %s", folder, error)


def restore(backups: Path, shared: Path) -> None:
    _mirror(backups / _COPY, shared)


def _mirror(source: Path, target: Path) -> None:
    if not all((source / name).exists() for name in _OWN):
        return
    kept = [f"{KEPT}/{path.name}" for path in (source / KEPT).glob("*.pem")]
    for folder in (target, target / KEPT):
        folder.mkdir(0o700, exist_ok=True)
    for name in (*kept, *_OWN):
        write_private(target / name, (source / name).read_bytes())
    for path in (target / KEPT).glob("*.pem"):
        if f"{KEPT}/{path.name}" not in kept:
            path.unlink()
