"""Keeps folders and files from other accounts, without touching the umask, which payloads inherit."""

from __future__ import annotations

import contextlib
import os
import stat

_ACLS = {"system.posix_acl_access", "system.posix_acl_default"}


def make_private_folder(path: str | os.PathLike[str], keeps_way_through: bool = False) -> None:
    """Makes it, or closes it if it was there. Raises OSError only if it can't be made.

    A home folder or one like /tmp is left as it is, so whatever holds a secret needs its own mode too.
    """
    os.makedirs(path, 0o700, exist_ok=True)
    if not os.stat(path).st_mode & stat.S_ISVTX and os.path.realpath(path) != os.path.realpath(
        os.path.expanduser("~")
    ):
        close_to_others(path, 0o066 if keeps_way_through else 0o077)


def close_to_others(path: str | os.PathLike[str] | int, rights: int = 0o077) -> None:
    """If it is there and this account's own. Some file systems have no modes."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if status.st_uid == os.geteuid() and status.st_mode & rights:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~rights)


def modes_below(root: str | os.PathLike[str]) -> tuple[int, int]:
    """For new folders and files on a storage element, before the umask.

    They are private unless the root shows that other accounts write there, and so must read there too.
    """
    status = os.stat(root)
    is_shared = status.st_uid != os.geteuid() or bool(status.st_mode & 0o022)
    with contextlib.suppress(OSError, AttributeError):
        is_shared = is_shared or not _ACLS.isdisjoint(os.listxattr(root))
    return (0o777, 0o666) if is_shared else (0o700, 0o600)
