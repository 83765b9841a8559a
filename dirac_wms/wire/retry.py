"""Repeats what failed only because the server was out of reach."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

from dirac_wms.wire.errors import Busy, Unreachable

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.1


def pause_seconds(failures: int, longest_seconds: float, error: Exception | None = None) -> float:
    """The wait after that many failures in a row: it doubles, with jitter so that clients spread out.

    If the last `error` was a busy server's, it is at least what that asked for.
    """
    ceiling = min(longest_seconds, _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 30))
    if isinstance(error, Busy):
        ceiling = max(ceiling, 2 * error.seconds)
    return ceiling * (0.5 + os.urandom(1)[0] / 510)


def retrying(
    action: Callable[[], T],
    seconds: float,
    *,
    longest_pause_seconds: float = 5.0,
    only: type[Unreachable] = Unreachable,
    sleep: Callable[[float], object] = time.sleep,
    clock: Callable[[], float] = time.monotonic,
) -> T:
    """Calls `action` until it stops raising `only`, or raises that `seconds` after the first failure."""
    failures = 0
    deadline = 0.0
    while True:
        try:
            return action()
        except only as error:
            now = clock()
            if not failures:
                deadline = now + seconds
            if now >= deadline or (isinstance(error, Busy) and now + error.seconds > deadline):
                raise
            failures += 1
            pause = pause_seconds(failures, longest_pause_seconds, error)
        sleep(min(pause, deadline - now))
