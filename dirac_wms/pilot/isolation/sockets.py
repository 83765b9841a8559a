"""The node's Unix sockets, whose servers may trust whatever connects under the pilot's account."""

from __future__ import annotations

import contextlib
import os

from dirac_wms.pilot.host import procfs

_LISTENING, _DATAGRAMS = "00010000", "0002"


def paths() -> set[str]:
    return {row[7] for row in _named() if row[7].startswith("/")}


def abstract_of_account() -> str:
    """One on which a program of this account listens, such as a session's bus, other than a payload."""
    listening = {
        f"socket:[{row[6]}]": row[7]
        for row in _named()
        if row[7].startswith("@") and (row[3] == _LISTENING or row[4] == _DATAGRAMS)
    }
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if listening else ():
        if procfs.account(pid) == os.getuid() and not procfs.marked_folder(pid):
            with contextlib.suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    if name := listening.get(procfs.open_path(pid, f"fd/{number}")):
                        return name
    return ""


def _named() -> list[list[str]]:
    """Field 3 has the flags, 4 the type, 6 the inode and 7 the name."""
    rows = (line.split(None, 7) for line in os.fsdecode(procfs.read("/proc/net/unix")).split("\n")[1:])
    return [row for row in rows if row[7:]]
