"""Sweeps what a pilot left when it was killed together with its guardian, or with its node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat

from dirac_wms.pilot.host.guardian import sweep

_MARK = ".alive"
_PREFIXES = ("dirac-wms-pilot-", "dirac-wms-job-")


def claim(scratch: str) -> None:
    """Locks a mark in the folder for as long as this process, or a fork of it, lives."""
    mark = os.open(f"{scratch}/{_MARK}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    # Where there are no locks the mark stays empty, and so nobody ever sweeps the folder.
    with contextlib.suppress(OSError):
        fcntl.flock(mark, fcntl.LOCK_EX)
        os.write(mark, _host())


def sweep_beside(scratch: str) -> list[str]:
    """Only this account's folders from this node: on a shared disk another node's lock may not show."""
    parent, swept = os.path.dirname(scratch), []
    try:
        folders = [f"{parent}/{name}" for name in os.listdir(parent) if name.startswith(_PREFIXES)]
    except OSError:
        return []
    for folder in folders:
        with contextlib.suppress(OSError):
            found = os.lstat(folder)
            if folder == scratch or not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                continue
            with open(os.open(f"{folder}/{_MARK}", os.O_RDWR | os.O_NOFOLLOW), "rb") as mark:
                if mark.read(256) == _host():
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    sweep(folder)
                    swept.append(folder)
    return swept


def _host() -> bytes:
    return os.fsencode(os.uname().nodename)
