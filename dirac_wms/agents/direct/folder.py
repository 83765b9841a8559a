"""The agent's side of one attempt's folder in the spool. Whatever is in OUT may be the payload's work."""

import contextlib
import errno
import os
import pwd
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from dirac_wms.pilot.common import spool
from dirac_wms.pilot.host.safe_fs import remove_tree

_NOBODY = 0xFFFFFFFF


class Tampered(Exception):
    """The spool holds something that no pilot writes."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.out = path / spool.OUT

    def create(self, account: str) -> None:
        """Afresh, and open to the agent and that account alone. The account can write only in OUT."""
        self.remove()
        for path, rights in ((self.path, 0o5), (self.out, 0o7)):
            path.mkdir(0o700)
            if account:
                _admit(path, account, rights)

    def put(self, name: str, data: bytes) -> None:
        spool.publish(str(self.path / name), data)

    def read(self, name: str, limit: int, tail: bool = False) -> bytes | None:
        """A file in OUT, or None. One above the limit is refused, unless only its `tail` is wanted."""
        try:
            with self._out() as out:
                descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=out)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO, errno.EACCES):
                raise Tampered(f"{name} is not a plain, readable file") from None
            raise
        try:
            status = os.fstat(descriptor)
            _check(name, status, status.st_size if tail else limit)
            return os.pread(descriptor, min(limit, status.st_size), max(0, status.st_size - limit))
        finally:
            os.close(descriptor)

    def take(self, name: str, limit: int) -> Path:
        """Moves a file out of OUT, so that it can't be swapped once it is checked. It can be repeated."""
        taken = self.path / f"taken.{name}"
        try:
            if not os.path.lexists(taken):
                with self._out() as out:
                    os.rename(name, taken, src_dir_fd=out)
            _check(name, taken.lstat(), limit)
        except FileNotFoundError:
            raise Tampered(f"{name} is missing") from None
        return taken

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError, Tampered), self._out() as out:
            os.unlink(name, dir_fd=out)

    def remove(self) -> None:
        remove_tree(str(self.path))

    @contextlib.contextmanager
    def _out(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.out, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except NotADirectoryError:
            raise Tampered(f"{spool.OUT} is not a folder") from None
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _check(name: str, status: os.stat_result, limit: int) -> None:
    # A file that the pilot has just replaced has no name left, and is harmless.
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise Tampered(f"{name} is not a plain, readable file")
    if status.st_size > limit:
        raise Tampered(f"{name} is too large")


def _admit(path: Path, account: str, rights: int) -> None:
    """Sets a POSIX ACL, in the kernel's own format, since `setfacl` is often not installed."""
    try:
        uid = pwd.getpwnam(account).pw_uid
    except KeyError:
        raise OSError(errno.ENOENT, f"there is no Unix account {account}") from None
    # The owner, the account, the group, the mask and everyone else.
    entries = ((1, 0o7, _NOBODY), (2, rights, uid), (4, 0, _NOBODY), (16, rights, _NOBODY), (32, 0, _NOBODY))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError as error:
        raise OSError(error.errno, f"an account map needs POSIX ACLs there ({error.strerror})") from None
