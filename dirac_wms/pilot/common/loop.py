"""The pilot's event loop. All of its state changes in one thread; others only wait on the network or disk."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import os
import queue
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")
Action = Callable[[], object]

_LONGEST_WAIT_SECONDS = 60.0
_FEWEST_TIMERS_TO_PRUNE = 1000


class Timer:
    def __init__(self, action: Action) -> None:
        self.action: Action | None = action

    def cancel(self) -> None:
        self.action = None


class Loop:
    """Sleeps until a signal arrives, a timer is due or a background task ends. Make it in the main thread."""

    def __init__(self) -> None:
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self._poller = select.poll()
        self._poller.register(self._woken, select.POLLIN)
        self._handlers: dict[int, Action] = {}
        self._readers: dict[int, Action] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._prune_at = _FEWEST_TIMERS_TO_PRUNE
        self._alarm = math.inf
        self._order = itertools.count()
        self._results: deque[Action] = deque()
        self._requests: deque[Action] = deque()
        self._tasks: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._idle_threads = 0

    def on_signal(self, number: int, action: Action) -> None:
        """Signals that arrive together are handled in the order in which they were registered."""
        self._handlers[number] = action
        signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def watch(self, descriptor: int, action: Action) -> None:
        """Runs `action` whenever there may be something to read."""
        self._readers[descriptor] = action
        self._poller.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._poller.unregister(descriptor)

    def after(self, seconds: float, action: Action) -> Timer:
        if len(self._timers) > self._prune_at:
            # Short jobs with long limits would otherwise leave a dead timer each, for hours.
            self._timers = sorted(entry for entry in self._timers if entry[2].action)
            self._prune_at = max(_FEWEST_TIMERS_TO_PRUNE, 2 * len(self._timers))
        timer = Timer(action)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def wake_at(self, moment: float) -> None:
        """Makes the loop's next wait end by this monotonic time. It doesn't apply to later waits."""
        self._alarm = min(self._alarm, moment)

    def in_background(
        self, task: Callable[[], T], done: Callable[[T], object], failed: Callable[[Exception], object]
    ) -> None:
        """Runs `task` at once in another thread, and then one of the other two in the loop's."""

        def run() -> None:
            try:
                outcome = partial(done, task())
            except Exception as error:
                outcome = partial(failed, error)
            self._results.append(outcome)
            self._wake()

        if self._idle_threads:
            self._idle_threads -= 1
        else:
            threading.Thread(target=self._work, daemon=True).start()
        self._tasks.put(run)

    def soon(self, action: Action) -> None:
        """From any thread: runs `action` in the loop's, after those that were asked for earlier."""
        self._requests.append(action)
        self._wake()

    def turn(self) -> None:
        """Waits for something to happen, and handles all that has."""
        while self._timers and self._timers[0][2].action is None:
            heapq.heappop(self._timers)
        wait = min(self._alarm, self._timers[0][0] if self._timers else math.inf) - time.monotonic()
        self._alarm = math.inf
        ready = dict(self._poller.poll(math.ceil(1000 * max(0.0, min(wait, _LONGEST_WAIT_SECONDS)))))
        if self._woken in ready:
            arrived = os.read(self._woken, 65536)
            for number, handler in self._handlers.items():
                if number in arrived:
                    handler()
        for descriptor in ready:
            if reader := self._readers.get(descriptor):
                reader()
        for _ in range(len(self._results)):
            self._idle_threads += 1
            self._results.popleft()()
        for _ in range(len(self._requests)):
            self._requests.popleft()()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            action = heapq.heappop(self._timers)[2].action
            if action:
                action()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _work(self) -> None:
        while True:
            self._tasks.get()()
