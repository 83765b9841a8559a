"""Runs a duty, which is a background task of the server, in a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable

from dirac_wms.core.errors import Unavailable
from dirac_wms.services.common.notifications import Notification

log = logging.getLogger(__name__)

_STOP_SECONDS = 2


class Duty:
    """Calls `run_once` while it reports more work, then at each interval, and early on a notification.

    It may also report the seconds after which it will have more.

    Of several servers, only the one that holds its lease runs it. One that acts on a server's own memory or
    connections must run `everywhere`.
    """

    def __init__(
        self,
        name: str,
        run_once: Callable[[], bool | float],
        interval_seconds: float,
        wakes_on: Callable[[Notification], bool] = lambda n: False,
        everywhere: bool = False,
        gather_seconds: float = 0,
    ) -> None:
        self.name = name
        self.everywhere = everywhere
        self.run_once = run_once
        self.failures = 0  # passes that raised
        self.failing = False  # the last one did
        self._interval_seconds = interval_seconds
        self._wakes_on = wakes_on
        self._gather_seconds = gather_seconds
        self._permitted_until = math.inf
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_permitted(self) -> bool:
        return time.monotonic() < self._permitted_until

    def permit(self, until: float) -> None:
        """No pass starts after this monotonic time."""
        was_permitted, self._permitted_until = self.is_permitted, until
        if self.is_permitted and not was_permitted:
            self._wake.set()

    def hear(self, notification: Notification) -> None:
        if self._wakes_on(notification) and self.is_permitted:
            self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            # One that is in a long transfer is left behind, which is as safe as a crash.
            self._thread.join(_STOP_SECONDS)

    def _loop(self) -> None:
        last_complaint = ""
        while True:
            self._wake.clear()
            if self._stopping:
                return
            try:
                more, last_complaint = self.is_permitted and self.run_once(), ""
                self.failing = False
            except Exception as error:
                # Its transaction was rolled back, so the next pass finds the same work.
                if str(error) != last_complaint:
                    log.error("%s: %s", self.name, error, exc_info=not isinstance(error, Unavailable))
                more, last_complaint = False, str(error)
                self.failures, self.failing = self.failures + 1, True
            if isinstance(more, float):
                self._wake.wait(more)
            elif not more:
                if self._gather_seconds and self._wake.is_set():
                    # A notification came during the pass. More are likely, and one pass for all costs less.
                    time.sleep(self._gather_seconds)
                self._wake.wait(self._interval_seconds)
