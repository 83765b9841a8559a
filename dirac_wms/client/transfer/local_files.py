"""Hashing local files, and making way for new ones without losing any."""

import itertools
import os
from pathlib import Path
from typing import IO

from dirac_wms.client.records import Listener
from dirac_wms.wire.checksums import Hasher

_CHUNK_BYTES = 1024 * 1024


def checksum(file: IO[bytes], name: str, listener: Listener, like: str = "") -> tuple[str, int]:
    """The SHA-256, or a checksum of the kind of `like`, and the size of the whole of a seekable file."""
    hasher, total = Hasher.like(like), file.seek(0, os.SEEK_END)
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        hasher.update(chunk)
        if total > _CHUNK_BYTES:
            listener.progressed(f"Reading {name}", hasher.size, total)
    return hasher.text, hasher.size


def set_aside(path: Path, listener: Listener) -> None:
    """Renames `path` as `cp --backup=numbered` would, since it may hold what can't be fetched again."""
    backups = (path.with_name(f"{path.name}.~{n}~") for n in itertools.count(1))
    backup = next(candidate for candidate in backups if not os.path.lexists(candidate))
    path.rename(backup)
    listener.warned(f"{path} was already there, and is now {backup}")
