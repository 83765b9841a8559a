"""Copies the files of a sandbox store, which are named by their hashes and never change."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from dirac_wms.core.limits import MB

_HEX = "[0-9a-f]"


def sandbox_files(store: Path) -> Iterator[Path]:
    return store.glob(f"{_HEX * 2}/{_HEX * 64}")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_sandboxes(source: Path, target: Path, earlier: Path | None = None) -> set[str]:
    """Adds those that `target` lacks, as links to `earlier` if possible. Returns the damaged ones."""
    damaged = set()
    for path in sandbox_files(source):
        place = path.relative_to(source)
        copy = target / place
        if copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if earlier:
            with contextlib.suppress(OSError):
                os.link(earlier / place, copy)
                continue
        if not _copy(path, copy):
            damaged.add(path.name)
    return damaged


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top):
        sync(Path(folder))


def _copy(source: Path, target: Path) -> bool:
    """False, with nothing kept, if the content isn't what its name says."""
    try:
        original = source.open("rb")
    except FileNotFoundError:
        return True  # the server has just collected it
    partial, digest = target.with_suffix(".partial"), hashlib.sha256()
    try:
        with original, open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as copy:
            while chunk := original.read(MB):
                digest.update(chunk)
                copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
        if digest.hexdigest() != source.name:
            return False
        partial.replace(target)
        return True
    finally:
        partial.unlink(missing_ok=True)
