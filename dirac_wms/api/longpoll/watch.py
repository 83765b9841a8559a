"""Holds a call open until the database gives the answer that it waits for."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from dirac_wms.services.common.notifications import Notification

T = TypeVar("T")

# A watcher spends at most about this share of its time in queries, however often it is woken.
_QUERY_SHARE = 0.1


class Watch:
    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._watchers: dict[asyncio.Event, Callable[[Notification], bool]] = {}

    def hear(self, notification: Notification) -> None:
        for event, wakes_on in self._watchers.items():
            if wakes_on(notification):
                event.set()

    async def until(
        self,
        ask: Callable[[], T],
        enough: Callable[[T], bool],
        wakes_on: Callable[[Notification], bool],
        seconds: float,
    ) -> T:
        """The first answer that is enough, or the last one. It polls too, in case a notification is lost."""
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        deadline = loop.time() + seconds
        self._watchers[event] = wakes_on
        try:
            while True:
                event.clear()
                asked = loop.time()
                answer = await asyncio.to_thread(ask)
                now = loop.time()
                if enough(answer) or now >= deadline:
                    return answer
                await asyncio.sleep(min((now - asked) / _QUERY_SHARE, deadline - now))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(self._poll_seconds, deadline - loop.time())):
                        await event.wait()
        finally:
            del self._watchers[event]
