"""Mounts on which no file is root's, so that the kernel itself keeps root's payloads from its private files.

There a payload has the rights of any other account, and can't use a socket or a FIFO. Its own uid stays 0, so
the folders that it writes in need no new owner. Only root can make them, and not of every file system.
"""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import struct
from collections.abc import Mapping

from dirac_wms.pilot.host import kernel

_NEW_USERS, _NEW_MOUNTS = 0x10000000, 0x00020000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CLONE, _FROM_EMPTY_PATH, _EMPTY_PATH, _AT_FDCWD = 1, 4, 0x1000, -100
_ID_MAPPED = 0x100000
_RECURSIVE, _PRIVATE, _FOLLOWER = 1 << 14, 1 << 18, 1 << 19
# No owner is mapped but one that nobody has. Every group is, except root's.
_MAPS = {"uid_map": b"4294967294 4294967294 1", "gid_map": b"1 1 4294967294"}


def open_mapping() -> int:
    """A descriptor of the user namespace that describes the mapping. It forks, and may raise an OSError."""
    child = os.fork()
    if not child:
        with contextlib.suppress(OSError):
            kernel.die_with_parent()
            kernel.call("unshare", _NEW_USERS)
            os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    if not os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
        raise OSError("no user namespace can be made")
    try:
        for name, text in _MAPS.items():
            with open(f"/proc/{child}/{name}", "wb", buffering=0) as file:
                file.write(text)
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def can_map(path: str, mapping: int) -> bool:
    try:
        if (tree := _clone(path, mapping)) is None:
            return False
    except OSError:
        return False
    os.close(tree)
    return True


def mount_copies(folder: str, copies: Mapping[str, str]) -> None:
    """Mounts each path, less the mounts below it, at its place in `folder`, for this process alone."""
    mapping = open_mapping()
    kernel.call("unshare", _NEW_MOUNTS)
    kernel.call("mount", None, "/", None, _RECURSIVE | _FOLLOWER, None)
    os.makedirs(folder, 0o700, exist_ok=True)
    kernel.call("mount", "tmpfs", folder, "tmpfs", 0, "mode=700")
    for path, place in copies.items():
        if (tree := _clone(path, mapping)) is not None:
            (os.mkdir if stat.S_ISDIR(os.fstat(tree).st_mode) else os.mknod)(place)
            kernel.call("syscall", _MOVE_MOUNT, tree, "", _AT_FDCWD, place, _FROM_EMPTY_PATH, doing=path)
            os.close(tree)
    os.close(mapping)


def _clone(path: str, mapping: int) -> int | None:
    """A mount that isn't attached yet. None if the path has gone."""
    if (handle := kernel.open_exactly(path)) is None:
        return None
    try:
        tree = kernel.call("syscall", _OPEN_TREE, handle, "", _CLONE | _EMPTY_PATH, doing=path)
    finally:
        os.close(handle)
    change = struct.pack("QQQQ", _ID_MAPPED, 0, _PRIVATE, mapping)
    try:
        kernel.call("syscall", _MOUNT_SETATTR, tree, "", _EMPTY_PATH, change, len(change), doing=path)
    except OSError:
        os.close(tree)
        raise
    return tree
