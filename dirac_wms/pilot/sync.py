"""Sends the pilot's `sync` calls to the server one at a time, and retries with back-off when one fails."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.common.transport import Transport
from dirac_wms.pilot.staging.server_files import Terms
from dirac_wms.wire.errors import Refused, Untrusted, WireError
from dirac_wms.wire.messages import SyncReply, SyncRequest
from dirac_wms.wire.retry import pause_seconds

log = logging.getLogger(__name__)

# A proxy in front of the server may answer with the other statuses while that is away.
_FINAL_STATUSES = (400, 401, 403, 409, 413)


class PilotSync:
    """Tells `on_reply` of each answered call, and `on_rejected` of an answer that repeating can't change."""

    def __init__(
        self,
        loop: Loop,
        connection: Transport,
        terms: Terms,
        on_reply: Callable[[SyncRequest, SyncReply], object],
        on_rejected: Callable[[WireError], object],
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._terms = terms
        self._on_reply = on_reply
        self._on_rejected = on_rejected
        self._request: SyncRequest | None = None
        self._sent_at = 0.0
        self._renewed_at = -math.inf
        self._abandoned = False
        self._pause: Timer | None = None
        self.last_error = ""
        self.failures = 0
        self.failing_since = math.inf

    @property
    def in_touch(self) -> bool:
        """Whether the last call was answered, and the lease that it renewed can't have run out."""
        return not self.failures and time.monotonic() < self._renewed_at + self._terms.lease_seconds

    @property
    def can_send(self) -> bool:
        return self._request is None and self._pause is None

    @property
    def held(self) -> SyncRequest | None:
        """The call in flight, if the server may be holding it open."""
        request = self._request
        return request if request and request.get("wait_seconds") and not self._abandoned else None

    def send(self, request: SyncRequest) -> None:
        self._request = request
        self._sent_at = time.monotonic()
        timeout = request.get("wait_seconds", 0) + max(5.0, min(self._terms.lease_seconds / 3, 60.0))
        self._loop.in_background(
            lambda: _checked(self._connection.call("sync", request, timeout)),
            lambda reply: self._answered(request, reply),
            self._failed,
        )

    def interrupt(self) -> None:
        """Abandons a held call, and cuts a back-off short."""
        self._resume()
        if self.held:
            self._abandoned = True
            self._connection.abort()

    def _answered(self, request: SyncRequest, reply: SyncReply) -> None:
        self._end_call()
        if self.failures:
            log.info("The server answers again")
        self.failures = 0
        self.failing_since = math.inf
        self._renewed_at = self._sent_at
        self._terms.lease_seconds = reply["lease_seconds"]
        self._terms.max_sandbox_bytes = reply["max_sandbox_bytes"]
        self._on_reply(request, reply)

    def _failed(self, error: Exception) -> None:
        abandoned = self._end_call()
        self.last_error = " ".join(str(error).split())
        if isinstance(error, Untrusted) or (isinstance(error, Refused) and error.status in _FINAL_STATUSES):
            self._on_rejected(error)
        elif not abandoned:
            if not self.failures:
                log.warning("Cut off, and retrying: %s", error)
                self.failing_since = time.monotonic()
            self.failures += 1
            pause = pause_seconds(self.failures, self._terms.longest_pause_seconds, error)
            # Whatever a busy server or its proxy asks for, the lease must be renewed in time.
            pause = min(pause, max(self._terms.lease_seconds / 3, self._terms.longest_pause_seconds))
            self._pause = self._loop.after(pause, self._resume)

    def _resume(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause = None

    def _end_call(self) -> bool:
        abandoned, self._abandoned, self._request = self._abandoned, False, None
        if abandoned:
            self._connection.close()
        return abandoned


def _checked(reply: SyncReply) -> SyncReply:
    if not isinstance(reply, dict) or not reply.keys() >= SyncReply.__required_keys__:
        raise WireError("the reply is not one to a sync call")
    return reply
