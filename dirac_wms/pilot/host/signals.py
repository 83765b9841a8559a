"""Signals processes that may end, or fork, meanwhile."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable

_MAX_PASSES = 100


def send_signal(pids: list[int], number: int) -> bool:
    """Whether any of them could be sent it."""
    sent = False
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            sent = True
    return sent


def signal_all(members: Callable[[], list[int]], number: int) -> None:
    """STOP and KILL also reach those that are forked meanwhile. One that tidies up after TERM is let be."""
    sent: set[int] = set()
    for _ in range(_MAX_PASSES if number in (signal.SIGSTOP, signal.SIGKILL) else 1):
        # One scan misses a process whose parent ends during it.
        looks = ([pid for pid in members() if pid not in sent] for _ in range(2))
        if not (fresh := next(filter(None, looks), None)):
            return
        send_signal(fresh, number)
        sent.update(fresh)
