"""Notes revoked tokens outside the database, so that restoring a backup doesn't bring them back."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import tokens

log = logging.getLogger(__name__)

FOLDER = "revoked"
_REVOKED = sa.select(tokens.c.sha256, tokens.c.revoked_at).where(tokens.c.revoked_at.is_not(None))
_VALID = sa.select(tokens.c.id, tokens.c.sha256).where(tokens.c.revoked_at.is_(None))


def note(shared: Path, sha256: str) -> None:
    """An empty file for each needs no lock between servers, and next to no room on a disk that is full."""
    folder = shared / FOLDER
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / sha256).touch(mode=0o600)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        log.warning("a token is revoked, but restoring an earlier backup would undo that: %s", error)


def noted(shared: Path) -> dict[str, float]:
    """By hash, when each was revoked."""
    return {path.name: path.stat().st_mtime for path in (shared / FOLDER).glob("*")}


def revoked_in(tx: Transaction) -> dict[str, float]:
    return {row.sha256: row.revoked_at for row in tx.rows(_REVOKED)}


def revoke_again(tx: Transaction, times: Mapping[str, float]) -> int:
    """Returns how many of these were valid."""
    rows = [row for row in tx.rows(_VALID) if row.sha256 in times]
    for row in rows:
        tx.execute(tokens.update().where(tokens.c.id == row.id), revoked_at=times[row.sha256])
    return len(rows)
