"""Subscriptions to state changes."""

import math
import time
from collections.abc import Iterator
from typing import Any

from dirac_wms.client.client import Client
from dirac_wms.client.records import Ids, listed_ids
from dirac_wms.core.errors import BadInput, TimedOut
from dirac_wms.core.records import EventRecord
from dirac_wms.core.states import FINAL

BEGINNING = "0"
_HOLD_SECONDS = 30

Event = EventRecord


class Subscription:
    """Iterating gives each state change once, in order, and waits out outages as the client's calls do.

    It follows `ids` and `group`, or else all jobs of `owner`, or else all that the caller may see. It starts
    after `cursor`, which may be BEGINNING, or with none at the moment that it is made. `self.cursor` is
    where another subscription would go on. With `until_final` it ends once the named jobs have.
    It is for one thread at a time.
    """

    def __init__(
        self,
        client: Client,
        ids: Ids = (),
        *,
        group: str = "",
        owner: str = "",
        cursor: str = "",
        subjobs: bool = True,
        until_final: bool = False,
    ) -> None:
        listed = listed_ids(ids)
        if until_final and not (listed or group):
            raise BadInput("only named jobs can be followed to their end: give ids or a group")
        self._session = client.session
        self._named = {"ids": listed, "group": group}
        self._topic = {**self._named, "owner": owner, "subjobs": subjobs}
        self._ids = set(listed)
        self._until_final = until_final
        self.cursor = cursor
        if not cursor:
            self.cursor = self._ask(0, math.inf)["cursor"]

    def __iter__(self) -> Iterator[Event]:
        for events, _ in self._pages():
            for event in events:
                self.cursor = event["Cursor"]
                yield event

    def _pages(self, deadline: float = math.inf) -> Iterator[tuple[list[Event], bool]]:
        """The events of each answer, and whether they reach the present.

        It raises TimedOut if the monotonic `deadline` passes first, but gives what had happened by then.
        """
        # The first call isn't held, so that an outage is known to be one.
        hold_seconds, may_be_over, is_over = 0, self._until_final, False
        while True:
            is_late = time.monotonic() >= deadline
            page = self._ask(hold_seconds, deadline)
            # A parent that is named ends after its subjobs.
            may_be_over |= any(
                e["Status"] in FINAL and e["ParentID"] not in self._ids for e in page["events"]
            )
            yield page["events"], not page["more"]
            self.cursor = page["cursor"]
            if not page["more"]:
                # Whoever was given the last events may have rescheduled a job for them.
                if is_over and not page["events"]:
                    return
                if self._until_final and (may_be_over or is_over):
                    is_over = self._session.call("waitJobs", **self._named, timeoutSeconds=0)["final"]
                may_be_over = False
                if is_late and not is_over:
                    raise TimedOut("timed out before the jobs had ended")
            hold_seconds = 0 if is_over or (page["more"] and may_be_over) else _HOLD_SECONDS

    def _ask(self, hold_seconds: int, deadline: float) -> Any:
        def ask() -> Any:
            seconds = max(0, min(hold_seconds, deadline - time.monotonic()))
            params = {**self._topic, "cursor": self.cursor, "timeoutSeconds": seconds}
            return self._session.connection.call("getJobEvents", params)

        return self._session.repeat(ask, deadline)
