"""Runs a payload under its owner's mapped account. All that it asks of sudo is `/bin/sh` as that account."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import pwd
import select
import shlex
import shutil
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable

from dirac_wms.pilot.host import run_helper, safe_fs
from dirac_wms.pilot.host.process_access import ProcessAccess
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.host.usage import Sample

_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")  # kind, rights, account
_OWNER, _NAMED_USER, _GROUP, _MASK, _OTHERS, _NOBODY = 0x01, 0x02, 0x04, 0x10, 0x20, 0xFFFFFFFF
_HELPER = (
    "from sys import *; path[:0] = argv[1:2]; import dirac_wms.pilot.host.sudo_helper as k; k.main(*argv[2:])"
)
_WIPE = """
for found in $(grep -lzxF -e "$2" /proc/[0-9]*/environ); do
    found=${found#/proc/}
    kill -KILL "${found%/*}"
done
chmod -R u+rwX "$1"
rm -rf "$1"
"""
_ANSWER_SECONDS = 0.3
_SILENCE_SECONDS = 10.0


def as_account(uid: int, script: str, *arguments: str) -> list[str]:
    sudo = shutil.which("sudo") or "/usr/bin/sudo"
    return [sudo, "-n", "-u", pwd.getpwuid(uid).pw_name, "--", "/bin/sh", "-c", script, "sh", *arguments]


def helper_command(uid: int, zipapp: str, *arguments: str) -> list[str]:
    """The arguments are those of `sudo_helper.main`."""
    # A Python from an environment module may not start without its libraries.
    libraries = os.environ.get("LD_LIBRARY_PATH")
    setup = f"export LD_LIBRARY_PATH={shlex.quote(libraries)}; " if libraries else ""
    python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _HELPER]
    return as_account(uid, f'{setup}exec "$@"', *python, zipapp, *arguments)


def admit(folder: str, uid: int) -> None:
    """Lets that account, and no other, into a folder of the pilot's. That takes an ACL, but not root."""
    try:
        os.setxattr(folder, _ACL, _acl(uid))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise OSError(error.errno, "the scratch folder's file system has no POSIX ACLs") from None


def _acl(uid: int) -> bytes:
    entries = [(_OWNER, 7, _NOBODY), (_NAMED_USER, 5, uid), (_GROUP, 0, _NOBODY), (_MASK, 5, _NOBODY)]
    return struct.pack("<I", 2) + b"".join(
        _ACL_ENTRY.pack(*each) for each in [*entries, (_OTHERS, 0, _NOBODY)]
    )


def open_up(top: str, rights: int) -> None:
    """Gives all accounts those of the owner's rights that are in `rights`, such as 5 to read and enter."""
    for path, status in [(top, os.stat(top)), *safe_fs.walk(top)]:
        wanted = stat.S_IMODE(status.st_mode) | (status.st_mode >> 6 & rights) * 0o011
        if wanted != stat.S_IMODE(status.st_mode) and not stat.S_ISLNK(status.st_mode):
            os.chmod(path, wanted)


def wipe(root: str) -> None:
    """If an account was let into this attempt's folder, ends and removes what it left. It blocks."""
    with contextlib.suppress(OSError):
        acl = os.getxattr(root, _ACL, follow_symlinks=False)
        for _, _, uid in _ACL_ENTRY.iter_unpack(acl[4:]):
            # One that the folder only inherited is the site's own.
            if acl == _acl(uid):
                _run_as(uid, _WIPE, root, f"{MARKER}={root}/own/job")


def _run_as(uid: int, script: str, *arguments: str) -> None:
    with contextlib.suppress(OSError, KeyError):
        run_helper.run(as_account(uid, script, *arguments))


class SudoAccess(ProcessAccess):
    """Reaches a payload through its sudo helper. The payload can kill that, so nothing depends on it."""

    uid: int

    def __init__(self, uid: int) -> None:
        super().__init__(helpers=2)  # sudo and the helper
        self.uid = uid
        self._socket, far_end = socket.socketpair()
        self.far_end = far_end.detach()
        self._socket.setblocking(False)
        self._lock = threading.Lock()
        self._asked_at = 0.0  # of a question that has had no answer yet
        self._latest = Sample()

    def send(self, members: Callable[[], list[int]], number: int) -> None:
        with contextlib.suppress(OSError):
            self._order("signal", int(number))

    def force(self, pids: list[int]) -> None:
        _run_as(self.uid, 'kill -KILL "$@"', *map(str, pids))

    def write(self, folder: str, name: str, data: bytes | None) -> None:
        self._order("write", folder, name, None if data is None else data.hex())

    def sample(self, members: list[int], folders: list[str]) -> Sample:
        with contextlib.suppress(OSError, ValueError, TypeError):
            patience = 0.0 if self._asked_at else _ANSWER_SECONDS
            if not self._asked_at:
                self._asked_at = time.monotonic()
                self._order("sample", bool(folders))
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            poller.poll(1000 * patience)
            self._latest = Sample(*json.loads(self._socket.recv(4096)))
            self._asked_at = 0.0
        if self._asked_at and time.monotonic() - self._asked_at > _SILENCE_SECONDS:
            # From outside, shared pages count in full and private folders not at all.
            return super().sample(members, folders)
        return self._latest

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _order(self, *words: object) -> None:
        # The first line end cuts off a command that didn't fit.
        line = b"\n%b\n" % json.dumps(words).encode()
        with self._lock:
            # Waiting for room would let a stopped helper hold the pilot up.
            if len(line) > 16 * 1024:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * len(line))
            self._socket.sendall(line)
