"""Why no job can work in a scratch folder: it is full or read-only, or programs can't be run from it."""

from __future__ import annotations

import contextlib
import errno
import os

from dirac_wms.pilot.host import safe_fs

FULL = "The worker's scratch disk is full"
READ_ONLY = "The worker's scratch disk is read-only"
NO_PROGRAMS = "The worker's scratch disk is mounted noexec, so no job's own program can run there"

_MB = 1024 * 1024
# A job may be the cause of a full disk if it holds this share of it, or this much.
HOG_SHARE = 0.1
_HOG_BYTES, _HOG_FILES = 1024 * _MB, 10_000
_WORDS = {errno.ENOSPC: FULL, errno.EDQUOT: FULL, errno.EROFS: READ_ONLY}


def of_mount(folder: str) -> str:
    """What one system call can tell, or nothing."""
    try:
        disk = os.statvfs(folder)
    except OSError as error:
        return of_error(error)
    if disk.f_flag & os.ST_RDONLY:
        return READ_ONLY
    if disk.f_flag & os.ST_NOEXEC:
        return NO_PROGRAMS
    # Some file systems give no sizes.
    is_full = (disk.f_blocks and disk.f_bavail * disk.f_frsize < _MB) or (disk.f_files and not disk.f_favail)
    return FULL if is_full else ""


def by_trying(folder: str) -> str:
    """A quota shows only when something is written."""
    if fault := of_mount(folder):
        return fault
    path = f"{folder}/.probe-{os.urandom(4).hex()}"
    try:
        with open(path, "xb") as file:
            file.write(bytes(4096))
    except OSError as error:
        return of_error(error)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    return ""


def of_error(error: OSError) -> str:
    return _WORDS.get(error.errno or 0, f"The worker's scratch folder can't be used: {error.strerror}")


def may_have_filled(scratch: str, folders: list[str], allowed_mb: int) -> bool:
    """Whether the job that has these folders may be why the disk is full. It may use its Disk."""
    try:
        disk = os.statvfs(scratch)
    except OSError:
        return False
    most_bytes = allowed_mb * _MB or min(_HOG_BYTES, HOG_SHARE * disk.f_blocks * disk.f_frsize or _HOG_BYTES)
    most_files = min(_HOG_FILES, HOG_SHARE * disk.f_files or _HOG_FILES)
    used = 0
    for count, (_, status) in enumerate(entry for folder in folders for entry in safe_fs.walk(folder)):
        used += 512 * status.st_blocks
        if used > most_bytes or count > most_files:
            return True
    return False
