"""Holds calls open until the history has something for them. One reader serves all subscribers."""

import asyncio
import contextlib
import contextvars
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.limits import MB
from dirac_wms.core.records import EventRecord, Tally
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.monitoring.events import Event, Key, Stretch, Topic
from dirac_wms.services.monitoring.service import Survey
from dirac_wms.services.wms import Wms

log = logging.getLogger(__name__)

KEPT_BYTES = 8 * MB
# It goes on this long after the last call, since a subscriber is away between two of its calls.
LINGER_SECONDS = 5.0
_STRETCH_BYTES, _EVENT_BYTES, _KEY_BYTES = 1000, 500, 100
# On a busy server a rest after each query makes the next one cover many commits.
_QUERY_SHARE = 0.05
_LONGEST_REST_SECONDS = 0.03


# Someone who waits for single subjobs spends at most about this share of the time in counting them.
_COUNTING_SHARE = 0.1


@dataclass(eq=False)
class _Waiter:
    keys: set[Key]
    after: int  # nothing up to here is for it
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Feed:
    """For the reactor's thread. It polls too, so a lost notification only delays it."""

    def __init__(self, read: Callable[[int], Stretch], poll_seconds: float) -> None:
        self._read = read
        self._poll_seconds = poll_seconds
        self._kept: deque[tuple[Stretch, int]] = deque()  # with their sizes
        self._kept_bytes = 0
        self._floor = self._head = 0  # what is kept lies between these
        self._waiters: set[_Waiter] = set()
        self._wanted_at = 0.0
        self._notified = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def hear(self, notification: Notification) -> None:
        if notification.history:
            self._notified.set()

    def covers(self, after: int) -> bool:
        return self._task is not None and self._floor <= after <= self._head

    async def wait(self, keys: set[Key], after: int, seconds: float) -> tuple[list[Stretch], int] | None:
        """The stretches beyond `after` that have any of the keys, and how far it has looked.

        None says that it no longer has them all, so the database must be asked. `after` must be committed.
        """
        loop = asyncio.get_running_loop()
        if not self._task:
            self._forget(after)
            # Its queries must not queue in the name of whoever came first.
            self._task = loop.create_task(self._run(), context=contextvars.Context())
        waiter = _Waiter(keys, after)
        self._waiters.add(waiter)
        try:
            if after >= self._floor and not self._since(waiter):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await waiter.woken.wait()
        finally:
            self._waiters.remove(waiter)
            self._wanted_at = loop.time()
        return (self._since(waiter), max(after, self._head)) if waiter.after >= self._floor else None

    def _since(self, waiter: _Waiter) -> list[Stretch]:
        found = []
        for stretch, _ in reversed(self._kept):
            if stretch.last <= waiter.after:
                break
            if not stretch.keys.isdisjoint(waiter.keys):
                found.append(stretch)
        return found[::-1]

    async def _run(self) -> None:
        loop, complaint = asyncio.get_running_loop(), ""
        try:
            while self._waiters or loop.time() < self._wanted_at + LINGER_SECONDS:
                self._notified.clear()
                asked = loop.time()
                try:
                    stretch, complaint = await asyncio.to_thread(self._read, self._head), ""
                except Exception as error:
                    if str(error) != complaint:
                        log.warning("subscriptions: %s", error, exc_info=not isinstance(error, Unavailable))
                    complaint = str(error)
                else:
                    self._keep(stretch)
                    if stretch.more:
                        continue
                await asyncio.sleep(min((loop.time() - asked) / _QUERY_SHARE, _LONGEST_REST_SECONDS))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_seconds):
                        await self._notified.wait()
        finally:
            self._task = None
            self._forget(0)

    def _keep(self, stretch: Stretch) -> None:
        if stretch.last == self._head:
            return
        for waiter in self._waiters:
            if not (stretch.whole and stretch.keys.isdisjoint(waiter.keys)):
                if waiter.after < stretch.last:
                    waiter.woken.set()
            elif not waiter.woken.is_set() and waiter.after >= self._floor:
                waiter.after = max(waiter.after, stretch.last)
        if not stretch.whole:
            self._forget(stretch.last)
            return
        size = _STRETCH_BYTES + _KEY_BYTES * len(stretch.keys)
        size += sum(_EVENT_BYTES + len(event.minor_status) for event in stretch.events)
        self._kept.append((stretch, size))
        self._head, self._kept_bytes = stretch.last, self._kept_bytes + size
        while self._kept_bytes > KEPT_BYTES:
            oldest, size = self._kept.popleft()
            self._floor, self._kept_bytes = oldest.last, self._kept_bytes - size

    def _forget(self, head: int) -> None:
        self._kept.clear()
        self._floor, self._head, self._kept_bytes = head, head, 0


class EventPage(TypedDict):
    events: list[EventRecord]
    cursor: str
    more: bool  # the history goes on beyond the cursor


class Subscriptions:
    def __init__(self, wms: Wms) -> None:
        self._events = wms.events
        self._monitoring = wms.monitoring
        self._steps = Feed(wms.events.tail, wms.settings.poll_seconds)
        self._outline = Feed(wms.events.outline, wms.settings.poll_seconds)

    def hear(self, notification: Notification) -> None:
        self._steps.hear(notification)
        self._outline.hear(notification)

    async def events(self, topic: Topic, cursor: str, seconds: float, limit: int) -> EventPage:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        after = await asyncio.to_thread(self._events.admit, topic, cursor)
        if not cursor:
            # Were this call held and its answer lost, the subscriber would have nowhere to go on from.
            return self._page((), after, False)
        # A call that isn't held must see all that is committed, and the feed may be a moment behind.
        from_feed = seconds > 0 and self._steps.covers(after)
        while True:
            events: Sequence[Event] = ()
            more = False
            if not from_feed:
                stretch = await asyncio.to_thread(self._events.catch_up, topic, after, limit)
                events, after, more = stretch.events, stretch.last, stretch.more
                from_feed = not more
            elif found := await self._steps.wait(topic.keys, after, deadline - loop.time()):
                events, last = _pick(topic, [stretch.events for stretch in found[0]], after, limit), found[1]
                more = len(events) == limit and events[-1].id < last
                after = events[-1].id if more else last
            else:
                from_feed = False
                continue
            if events or loop.time() >= deadline:
                return self._page(events, after, more)

    def _page(self, events: Sequence[Event], after: int, more: bool) -> EventPage:
        records = list(map(self._events.record, events))
        return {"events": records, "cursor": self._events.cursor(after), "more": more}

    async def tally(self, selection: Selection, seconds: float, progress_seconds: float) -> Tally:
        """The jobs are counted at the start and at the end, and in between only if all may have ended."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        deadline, rest_share = began + seconds, 0.0

        def look() -> tuple[int, Survey]:
            return self._events.head(), self._monitoring.survey(selection)

        while True:
            asked = loop.time()
            after, survey = await asyncio.to_thread(look)
            now = loop.time()
            if survey.tally["final"] or now >= deadline:
                return survey.tally
            await asyncio.sleep(min((now - asked) * rest_share, deadline - now))
            rest_share = 1 / _COUNTING_SHARE
            keys: set[Key] = {*survey.to_end, *survey.to_change}
            while (survey.to_end or survey.to_change) and loop.time() < deadline:
                if not (found := await self._outline.wait(keys, after, deadline - loop.time())):
                    break
                stretches, after = found
                for stretch in stretches:
                    survey.to_end.difference_update(stretch.ended)
                    survey.to_change.difference_update(stretch.keys)
                if stretches and progress_seconds:
                    deadline = min(deadline, began + progress_seconds)


def _pick(topic: Topic, stretches: Sequence[Sequence[Event]], after: int, limit: int) -> list[Event]:
    found: list[Event] = []
    for events in stretches:
        found += topic.pick(event for event in events if event.id > after)
        if len(found) >= limit:
            break
    return found[:limit]
