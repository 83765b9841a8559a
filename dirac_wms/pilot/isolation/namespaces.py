"""Makes a sandbox from user, mount, process and IPC namespaces, with no help from root or another program."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.host import kernel
from dirac_wms.pilot.isolation.rules import DEVICES, TEMPORARY, folders_above, is_within, mount_table

# What a mount is. The names are those of bubblewrap's options.
TMPFS, READ_ONLY, WRITABLE, DEVICE, LINK, PROC, DEV = (
    *("tmpfs", "ro-bind-try", "bind", "dev-bind-try"),
    *("symlink", "proc", "dev"),
)
Mount = tuple[str, str, str]  # what, source, place

_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x08000000
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_PROGRAMS, _REMOUNT, _BIND = 1, 2, 4, 8, 32, 4096
_RECURSIVE, _PRIVATE, _FOLLOWER = 1 << 14, 1 << 18, 1 << 19
_DETACH = 2
# A remount must repeat these. With no flag for access times, it keeps those.
_LOCKED = {"nodev": _NO_DEVICES, "noexec": _NO_PROGRAMS, "nosymfollow": 256}
_OLD, _NEW = "/old", "/new"


def enter(mounts: Sequence[Mount]) -> None:
    """Returns in a child that is process 1 of the sandbox. This process waits for it, and ends as it does."""
    uid, gid = os.geteuid(), os.getegid()
    kernel.call("unshare", _NAMESPACES)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    if child := os.fork():
        os._exit(1 if os.waitpid(child, 0)[1] else 0)
    kernel.die_with_parent()
    _move_root_aside()
    made = {"/": TMPFS}
    for what, source, place in mounts:
        below = next(each for each in folders_above(place) if each in made)
        # No mount point is ever made in one of the node's own folders.
        if made[below] in (TMPFS, DEV) or below in TEMPORARY or os.path.lexists(_NEW + place):
            _add(what, source, _NEW + place)
            made[place] = what
    _make_read_only(made)
    os.chdir(_NEW)
    kernel.call("pivot_root", ".", ".")
    kernel.call("umount2", ".", _DETACH)
    os.chdir("/")
    kernel.drop_privileges()


def _move_root_aside() -> None:
    _mount(None, "/", _RECURSIVE | _FOLLOWER)
    # Any folder would do, since the mount leaves it again.
    _tmpfs("/dev")
    os.chdir("/dev")
    for name in (_OLD, _NEW):
        os.mkdir(f".{name}")
    os.symlink(f"{_OLD}/proc", "proc")
    kernel.call("pivot_root", ".", f".{_OLD}")
    os.chdir("/")
    _tmpfs(_NEW)


def _add(what: str, source: str, place: str) -> None:
    if what == LINK:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.symlink(source, place)
    elif source:
        _bind(what, source, place)
    else:
        os.makedirs(place, exist_ok=True)
        if what == PROC:
            _mount("proc", place, _NO_SETUID | _NO_DEVICES | _NO_PROGRAMS, "proc")
        else:
            _tmpfs(place)
        if what == DEV:
            _add_devices(place)


def _bind(what: str, source: str, place: str) -> None:
    handle = kernel.open_exactly(_OLD + source)
    if handle is None:
        if what == WRITABLE:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
        return
    if stat.S_ISDIR(os.fstat(handle).st_mode):
        os.makedirs(place, exist_ok=True)
    elif not os.path.lexists(place):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.mknod(place)
    _mount(f"/proc/self/fd/{handle}", place, _BIND | _RECURSIVE)
    os.close(handle)
    # What the node mounts later would arrive writable. CVMFS is mounted on demand, and can't be written.
    if not is_within(source, "/cvmfs"):
        _mount(None, place, _RECURSIVE | _PRIVATE)


def _add_devices(dev: str) -> None:
    for device in DEVICES:
        _bind(DEVICE, device, _NEW + device)
    for name in ("pts", "shm"):
        os.mkdir(f"{dev}/{name}")
    _mount("devpts", f"{dev}/pts", _NO_SETUID | _NO_PROGRAMS, "devpts", "newinstance,ptmxmode=0666,mode=620")
    streams = {name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))}
    for name, target in {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", **streams}.items():
        os.symlink(target, f"{dev}/{name}")


def _make_read_only(made: Mapping[str, str]) -> None:
    """Each mount by itself, since a folder that is shown brings those below it along."""
    for point, (_, options) in mount_table().items():
        if not is_within(point, _NEW):
            continue
        place = point[len(_NEW) :] or "/"
        what = next(made[each] for each in (place, *folders_above(place)) if each in made)
        if what == WRITABLE or place in ("/proc", "/dev/shm", "/dev/pts"):
            continue
        flags = sum(_LOCKED.get(option, 0) for option in options) | _NO_DEVICES * (what not in (DEV, DEVICE))
        # A payload can't reach one that lies under a cover, or beyond the account's rights.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            try:
                _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | _NO_SETUID | flags)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EACCES):
                    raise


def _tmpfs(place: str) -> None:
    _mount("tmpfs", place, _NO_SETUID | _NO_DEVICES, "tmpfs", "mode=755")


def _mount(
    source: str | None, place: str, flags: int, kind: str | None = None, data: str | None = None
) -> None:
    kernel.call("mount", source, place, kind, flags, data, doing=f"mount {place.removeprefix(_NEW) or '/'}")
