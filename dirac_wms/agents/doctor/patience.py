"""Waiting that is light on the batch system, and that the user can cut short."""

import math
import time
from collections.abc import Callable, Iterator

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0


class Interrupted(Exception):
    """Raised only between commands, so that a submission is never cut off with its outcome unknown."""


def looks(seconds: float, interrupted: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Yields at once, then ever more rarely, and for the last time when `seconds` have passed."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    yield
    while (left := deadline - time.monotonic()) > 0:
        for _ in range(math.ceil(min(pause, left) / _FIRST_PAUSE_SECONDS)):
            if interrupted():
                raise Interrupted
            time.sleep(_FIRST_PAUSE_SECONDS)
        pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)
        yield
