"""Works in folders that a payload has had, where any name may be a link, and may become one at any moment."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

_HANDLE_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
# Each level holds a descriptor.
_REMOVAL_DEPTH = 16


@contextlib.contextmanager
def pinned(top: str, below: str = "") -> Iterator[str]:
    """A short path that goes on leading to this folder. Neither `top` nor a step below it may be a link."""
    handle = os.open(top, _HANDLE_FLAGS)
    try:
        for step in filter(None, below.split("/")):
            inner = os.open(step, _HANDLE_FLAGS, dir_fd=handle)
            os.close(handle)
            handle = inner
        yield f"/proc/self/fd/{handle}/."
    finally:
        os.close(handle)


def open_file(top: str, below: str) -> int:
    """A descriptor to read a regular file that no link leads to."""
    folder, _, name = below.rpartition("/")
    with pinned(top, folder) as here:
        descriptor = os.open(f"{here}/{name}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file")
    return descriptor


def replace_file(folder: str, name: str, data: bytes, mode: int) -> None:
    """In one step, and never writing into what was there."""
    with pinned(folder) as here:
        part = f"{here}/.{os.urandom(8).hex()}"
        try:
            with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
                os.fchmod(file.fileno(), mode)
            os.rename(part, f"{here}/{name}")
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(part)
            raise


def remove_tree(path: str) -> None:
    """Removes all that it can, read-only and very deep folders too, and follows no link."""
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        with pinned(path) as top:
            lifted: list[str] = []
            _empty(top, top, lifted, _REMOVAL_DEPTH)
            while lifted:
                with contextlib.suppress(OSError):
                    _remove_folder(lifted.pop(), top, lifted, _REMOVAL_DEPTH)
        os.rmdir(path)


def _empty(here: str, top: str, lifted: list[str], depth: int) -> None:
    unlock(here)
    for name in os.listdir(here):
        with contextlib.suppress(OSError):
            try:
                os.unlink(f"{here}/{name}")
            except IsADirectoryError:
                _remove_folder(f"{here}/{name}", top, lifted, depth - 1)


def _remove_folder(path: str, top: str, lifted: list[str], depth: int) -> None:
    with pinned(path) as here:
        if depth:
            _empty(here, top, lifted, depth)
            os.rmdir(path)
        else:
            unlock(here)
            os.rename(path, higher := f"{top}/.deep.{os.urandom(8).hex()}")
            lifted.append(higher)


def unlock(folder: str) -> None:
    """Gives a folder's owner every right to it, if that is this account."""
    # The last step of a pinned path needs a right that the folder may lack.
    folder = folder.removesuffix("/.")
    with contextlib.suppress(PermissionError):
        if (mode := stat.S_IMODE(os.stat(folder).st_mode)) & 0o700 != 0o700:
            os.chmod(folder, mode | 0o700)


def walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """All that is below `top`. A folder comes before it is read, so that the caller may open it up."""
    folders = [top]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in list(listing):
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                yield entry.path, status
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)


def disk_bytes(folders: list[str]) -> int:
    """The blocks in use, so holes and a file's further names count for nothing."""
    total = 0
    linked: set[int] = set()
    for folder in folders:
        for _, status in walk(folder):
            if status.st_ino not in linked:
                total += 512 * status.st_blocks
            if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                linked.add(status.st_ino)
    return total
