"""The calls to Linux that Python has no function for."""

from __future__ import annotations

import ctypes
import os
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38
_CAPABILITY_VERSION = 0x20080522
_SIGKILL = 9


def call(function: str, *arguments: object, doing: str = "") -> int:
    """Calls the C library. Raises an OSError whose `filename` is `doing`, or else the function's name."""
    plain = (
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if isinstance(each, str) else each
        for each in arguments
    )
    result: int = getattr(_LIBC, function)(*plain)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), doing or function)
    return result


def open_exactly(path: str) -> int | None:
    """A handle on a path that had no links in it. None if it has gone, or now leads elsewhere."""
    try:
        handle = os.open(path, os.O_PATH)
    except OSError:
        return None
    if os.readlink(f"/proc/self/fd/{handle}") == path:
        return handle
    os.close(handle)
    return None


def drop_privileges() -> None:
    """No program that this process runs can regain them, whether it is setuid or the account is root."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), bytes(24))


def forbid_tracing() -> None:
    """That also closes this process's memory, environment and descriptors in /proc."""
    _prctl(_PR_SET_DUMPABLE, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, _SIGKILL)


def _prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)
