"""SQLite's one writer thread. It queues the writes, since SQLite's own waiting is neither fair nor prompt."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from dirac_wms.core.pacing import Meter, present_meter
from dirac_wms.core.urgency import is_urgent

T = TypeVar("T")
_Write = tuple[Future[Any], Callable[[], Any], Meter | None]

# Without a bound, busy pilots would keep out the submissions and duties that feed them.
_URGENT_IN_A_ROW = 8


class Writer:
    """Urgent threads go first, and the rest in the order in which they came."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._urgent: deque[_Write] = deque()
        self._ordinary: deque[_Write] = deque()
        self._overtaken = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        (self._urgent if is_urgent() else self._ordinary).append((future, work, present_meter()))
        self._thread.submit(self._run_next)
        return future

    def shutdown(self) -> None:
        self._thread.shutdown()

    def _run_next(self) -> None:
        urgent = self._urgent and not (self._ordinary and self._overtaken >= _URGENT_IN_A_ROW)
        self._overtaken = self._overtaken + 1 if urgent and self._ordinary else 0
        future, work, meter = (self._urgent if urgent else self._ordinary).popleft()
        started = time.thread_time()
        try:
            result = work()
            if meter:
                meter.lent_seconds += time.thread_time() - started
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)
