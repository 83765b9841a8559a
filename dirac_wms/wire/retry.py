"""Repeats what failed only because the server was out of reach."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from dirac_wms.wire.errors import Unreachable

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.1


def pause_seconds(failures: int, longest_seconds: float) -> float:
    """The wait after that many failures in a row: it doubles, with jitter so that clients spread out."""
    ceiling = min(longest_seconds, _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 30))
    return ceiling * (0.5 + os.urandom(1)[0] / 510)


def retrying(
    action: Callable[[], T],
    seconds: float,
    *,
    longest_pause_seconds: float = 5.0,
    sleep: Callable[[float], object] = time.sleep,
    clock: Callable[[], float] = time.monotonic,
) -> T:
    """Calls `action` until it stops raising Unreachable, or raises that `seconds` after the first failure."""
    failures = 0
    deadline = 0.0
    while True:
        try:
            return action()
        except Unreachable:
            now = clock()
            if not failures:
                deadline = now + seconds
            if now >= deadline:
                raise
        failures += 1
        sleep(min(pause_seconds(failures, longest_pause_seconds), deadline - now))
