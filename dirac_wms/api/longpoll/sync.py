"""Passes pilots' `sync` calls to the Match Maker in batches, and holds a call while its reply is empty."""

import asyncio
import contextlib
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.pacing import Pacer
from dirac_wms.core.urgency import mark_urgent
from dirac_wms.services.common.lease_grace import HARMLESS
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.services.matchmaker.service import MatchMaker
from dirac_wms.wire.messages import SyncReply, SyncRequest

log = logging.getLogger(__name__)

_BATCH_CALLS = 512
_MAX_HOLD_SECONDS = 100
# A pilot that hangs up sooner has something to report, and calls again at once.
_GIVEN_UP_SECONDS = 1


@dataclass(eq=False)
class _Entry:
    call: Call
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    held: bool = False


class SyncHub:
    def __init__(self, match_maker: MatchMaker, settings: ServerSettings, pacer: Pacer | None = None) -> None:
        self._pacer = pacer or Pacer()
        self._match_maker = match_maker
        self._delays = match_maker.delays
        self._settings = settings
        # Its own thread, so that users' slow requests can't keep pilots waiting.
        self._thread = ThreadPoolExecutor(1, "sync", mark_urgent)
        self._pending: dict[asyncio.Future[SyncReply], Call] = {}
        self._entries: dict[int, _Entry] = {}
        self._times_queued = 0  # how often jobs have joined a queue
        self._look_for_work = False
        self._busy = asyncio.Event()

    def idle_pilots(self) -> int:
        requests = (entry.call.request for entry in self._entries.values())
        return sum("free" in request and request["free"]["cores"] > 0 for request in requests)

    def waiting(self) -> int:
        return len(self._pending)

    def hear(self, notification: Notification) -> None:
        for pilot_id in notification.pilots:
            if entry := self._entries.get(pilot_id):
                entry.wake.set()
        if notification.waiting:
            self._times_queued += 1
            self._look_for_work = True
            self._busy.set()

    async def answer(self, call: Call) -> SyncReply:
        loop = asyncio.get_running_loop()
        longest = min(self._settings.lease_seconds / 3, _MAX_HOLD_SECONDS)
        deadline = loop.time() + (0 if call.reports else min(call.request.get("wait_seconds", 0), longest))
        # It is registered before its transaction, so that no notification falls between the two.
        entry = self._entries[call.pilot_id] = _Entry(call)
        try:
            while True:
                entry.wake.clear()
                times_queued, future = self._times_queued, loop.create_future()
                self._pending[future] = call
                self._busy.set()
                self._delays.begin(future)
                try:
                    reply: SyncReply = await future
                finally:
                    waited = self._delays.end(future)
                    # While the database hangs, the calls that pilots have given up must not pile up.
                    self._pending.pop(future, None)
                    if future.cancelled() and waited > _GIVEN_UP_SECONDS:
                        self._delays.miss(call.pilot_id)
                if _is_worth_sending(call, reply) or loop.time() >= deadline:
                    return reply
                if times_queued != self._times_queued:
                    self.hear(Notification(waiting=True))
                if not await _hold(entry, deadline - loop.time()):
                    return reply
        finally:
            if self._entries.get(call.pilot_id) is entry:
                del self._entries[call.pilot_id]

    async def keep_time(self) -> None:
        """Counts the event loop's lag as a delay to pilots, whose calls wait unread in their sockets."""
        delays = self._delays
        while True:
            delays.begin(self)
            try:
                await asyncio.sleep(min(HARMLESS * self._settings.lease_seconds / 2, 1))
                if missed := delays.take_missed():
                    await asyncio.to_thread(self._match_maker.excuse, missed)
            except Exception:
                log.exception("could not renew the leases of pilots that weren't heard")
            finally:
                delays.end(self)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        next_poll = 0.0
        while True:
            if not self._pending and not self._look_for_work:
                self._busy.clear()
                # Before Python 3.12, `wait_for` loses a cancellation that comes together with the event.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._settings.poll_seconds):
                        await self._busy.wait()
            if self._look_for_work or loop.time() >= next_poll:
                self._look_for_work, next_poll = False, loop.time() + self._settings.poll_seconds
                await self._wake_those_with_work()
            first = list(itertools.islice(self._pending, _BATCH_CALLS))
            batch = [(self._pending.pop(future), future) for future in first]
            if batch := [(call, future) for call, future in batch if not future.done()]:
                await self._run_batch(batch)

    async def _wake_those_with_work(self) -> None:
        held = {entry.call: entry for entry in self._entries.values() if entry.held}
        if not held:
            return
        try:
            calls = await asyncio.wrap_future(
                self._thread.submit(self._match_maker.would_get_jobs, list(held))
            )
        except Exception as error:
            log.warning("could not look for work: %s", error, exc_info=not isinstance(error, Unavailable))
            return
        for call in calls:
            held[call].wake.set()

    async def _run_batch(self, batch: list[tuple[Call, asyncio.Future[SyncReply]]]) -> None:
        replies: list[SyncReply | Exception]
        try:
            calls = [call for call, _ in batch]
            replies = list(await asyncio.wrap_future(self._thread.submit(self._match_maker.sync, calls)))
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                # Whatever it was, it fails only the call that caused it.
                for one in batch:
                    await self._run_batch([one])
                return
            replies = [error] * len(batch)
        for (_, future), reply in zip(batch, replies, strict=True):
            if future.done():
                continue
            if isinstance(reply, Exception):
                future.set_exception(reply)
            else:
                future.set_result(reply)
                for owner in {job["owner"] for job in reply["jobs"]}:
                    self._pacer.serve(owner)


def _is_worth_sending(call: Call, reply: SyncReply) -> bool:
    new_stops = set(reply["stop"]).difference(call.request.get("stopping", ()))
    # A pilot that is already retiring offers no free slots, and needn't be told again.
    retire = "retire" in reply and "free" in call.request
    # The reply has live commands only where they differ from the status that the call reported.
    ordered = "live" in reply and "can_wait" not in reply["live"]
    asked = "wants_usage" in reply and _withholds_usage(call.request)
    return bool(reply["jobs"] or new_stops or reply["peek"] or call.leaving or retire or ordered or asked)


def _withholds_usage(request: SyncRequest) -> bool:
    """Whether it would send its payloads' usage once asked. An agent or an older pilot never does."""
    return "usage" not in request and "live" in request and "batch_slots" not in request


async def _hold(entry: _Entry, seconds: float) -> bool:
    """Whether it was woken before the time ran out."""
    entry.held = True
    try:
        async with asyncio.timeout(seconds):
            await entry.wake.wait()
    except TimeoutError:
        return False
    finally:
        entry.held = False
    return True
