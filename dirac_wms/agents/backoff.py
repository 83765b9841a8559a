"""The pause after pilots die at their start."""

import random
from collections.abc import Callable


class Backoff:
    """Each failure doubles the pause, until a `reset`."""

    def __init__(
        self, clock: Callable[[], float], first_seconds: float = 1.0, longest_seconds: float = 300.0
    ) -> None:
        self._first_seconds = first_seconds
        self._longest_seconds = longest_seconds
        self.failures = 0
        self._clock = clock
        self._resume_at = 0.0

    @property
    def pause_seconds(self) -> float:
        return max(0.0, self._resume_at - self._clock())

    def fail(self) -> float:
        """Returns the pause that now begins."""
        ceiling = min(self._longest_seconds, self._first_seconds * 2.0 ** min(self.failures, 20))
        pause = ceiling * random.uniform(0.75, 1)
        self.failures += 1
        self._resume_at = self._clock() + pause
        return pause

    def reset(self) -> None:
        self.failures = 0
