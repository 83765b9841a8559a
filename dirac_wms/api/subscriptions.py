"""Holds calls open until the history has something for them."""

import asyncio
from collections.abc import Sequence
from typing import TypedDict

from dirac_wms.api.feed import Feed
from dirac_wms.services.events import EventRecord
from dirac_wms.services.monitoring import Survey, Tally
from dirac_wms.services.notifications import News
from dirac_wms.services.selection import Selection
from dirac_wms.services.topics import Event, Key, Topic
from dirac_wms.services.wms import Wms

# Someone who waits for single subjobs spends at most about this share of the time in counting them.
_COUNTING_SHARE = 0.1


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

    def hear(self, news: News) -> None:
        self._steps.hear(news)
        self._outline.hear(news)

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
