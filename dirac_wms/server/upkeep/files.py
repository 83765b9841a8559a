"""Folders of files that are named by their hashes, as the sandbox store and a backup have."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from dirac_wms.core.errors import NotFound
from dirac_wms.core.limits import MB
from dirac_wms.services.data.elements import has_checksum
from dirac_wms.wire.checksums import Hasher, is_adler32

_HEX = "[0-9a-f]"


def hashes_in(folder: Path) -> Iterator[str]:
    return (path.name for path in folder.glob(f"{_HEX * 2}/{_HEX * 64}"))


def name_for(checksum: str, path: str) -> str:
    """What stands for a replica's hash here. Two files may well share an Adler-32."""
    return (
        f"{checksum}_{hashlib.sha256(path.encode()).hexdigest()[:32]}" if is_adler32(checksum) else checksum
    )


def count_in(folder: Path) -> int:
    return sum(1 for _ in (*hashes_in(folder), *folder.glob(f"ad/adler32-*_{_HEX * 32}")))


def path_of(folder: Path, sha256: str) -> Path:
    return folder / sha256[:2] / sha256


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_sound(folder: Path, sha256: str) -> bool:
    try:
        return has_checksum(path_of(folder, sha256).open("rb"), sha256.partition("_")[0])
    except OSError:
        return False


def add(folder: Path, sha256: str, source: Callable[[], BinaryIO], earlier: Path | None = None) -> bool:
    """As a link to `earlier`, if that has it undamaged. False, with nothing kept, if the source hasn't."""
    target = path_of(folder, sha256)
    for parent in (folder, target.parent):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if earlier and is_sound(earlier, sha256):
        with contextlib.suppress(OSError):
            os.link(path_of(earlier, sha256), target)
            return True
    try:
        original = source()
    except (FileNotFoundError, NotFound):
        return False
    partial, hasher = target.with_suffix(".partial"), Hasher.like(sha256)
    try:
        with original, open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as copy:
            while chunk := original.read(MB):
                hasher.update(chunk)
                copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
        if hasher.text != sha256.partition("_")[0]:
            return False
        partial.replace(target)
        return True
    except NotFound:  # a remote element may say so only at the first read
        return False
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync(Path(folder))
