"""How long this server keeps pilots waiting. That time is not their silence, so it costs no lease."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable

# A pilot calls three times a lease, and so has room for a wait of this part of one.
HARMLESS = 0.1
_SHORTEST_SECONDS = 0.05


class LeaseGrace:
    """Threads can share it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._lock = threading.Lock()
        self._open: OrderedDict[object, float] = OrderedDict()  # when each wait began
        # When each wait ended and its length, except those shorter than a later one.
        self._ended: deque[tuple[float, float]] = deque()
        self._unheard: set[int] = set()

    def begin(self, wait: object) -> None:
        with self._lock:
            self._open[wait] = self.clock()

    def end(self, wait: object) -> float:
        """Returns how long it took."""
        with self._lock:
            now = self.clock()
            seconds = now - self._open.pop(wait)
            if seconds >= _SHORTEST_SECONDS:
                while self._ended and self._ended[-1][1] <= seconds:
                    self._ended.pop()
                self._ended.append((now, seconds))
        return seconds

    def seconds(self, lease_seconds: float) -> float:
        """By how much a lease must be overdue before its pilot is to blame.

        A slow reply uses up the lease that its call renewed, and the next call may be waiting by now.
        """
        with self._lock:
            now = self.clock()
            oldest = next(iter(self._open.values()), now)
            while self._ended and self._ended[0][0] + lease_seconds < oldest:
                self._ended.popleft()
            waits = (now - oldest, self._ended[0][1] if self._ended else 0)
        return sum(wait for wait in waits if wait > HARMLESS * lease_seconds)

    def miss(self, pilot_id: int) -> None:
        """Notes a pilot whose call was refused, or abandoned before the server got to it."""
        with self._lock:
            self._unheard.add(pilot_id)

    def take_missed(self) -> set[int]:
        with self._lock:
            missed, self._unheard = self._unheard, set()
        return missed
