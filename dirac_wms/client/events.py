"""Subscriptions to state changes."""

from collections.abc import Iterator
from typing import Any, TypedDict

from dirac_wms.client.client import Client
from dirac_wms.client.records import Ids
from dirac_wms.core.errors import BadInput
from dirac_wms.core.states import FINAL

BEGINNING = "0"
_HOLD_SECONDS = 30


class Event(TypedDict):
    JobID: int
    ParentID: int | None
    Owner: str
    Attempt: int
    Status: str
    MinorStatus: str
    Source: str
    Time: str
    Cursor: str


class Subscription:
    """Iterating gives each state change once, in order, and waits out outages as the client's calls do.

    It follows `ids` and `group`, or else all jobs of `owner`, or else all that the caller may see. It starts
    after `cursor`, which may be BEGINNING, or with none at the moment that it is made. `self.cursor` is
    where another subscription would go on. With `until_final` it ends once the named jobs have.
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
        listed = [ids] if isinstance(ids, int | str) else list(ids)
        if until_final and not (listed or group):
            raise BadInput("only named jobs can be followed to their end: give ids or a group")
        self._session = client.session
        self._named = {"ids": listed, "group": group}
        self._topic = {**self._named, "owner": owner, "subjobs": subjobs}
        self._ids = set(listed)
        self._until_final = until_final
        self.cursor = cursor
        if not cursor:
            self.cursor = self._ask(0)["cursor"]

    def __iter__(self) -> Iterator[Event]:
        # The first call isn't held, so that an outage is known to be one.
        hold_seconds, may_be_over, is_over = 0, self._until_final, False
        while True:
            page = self._ask(hold_seconds)
            for event in page["events"]:
                self.cursor = event["Cursor"]
                # A parent that is named ends after its subjobs.
                may_be_over |= event["Status"] in FINAL and event["ParentID"] not in self._ids
                yield event
            self.cursor = page["cursor"]
            if not page["more"]:
                if is_over:
                    return
                if self._until_final and may_be_over:
                    is_over = self._session.call("waitJobs", **self._named, timeoutSeconds=0)["final"]
                may_be_over = False
            hold_seconds = 0 if is_over or (page["more"] and may_be_over) else _HOLD_SECONDS

    def _ask(self, seconds: int) -> Any:
        return self._session.call("getJobEvents", **self._topic, cursor=self.cursor, timeoutSeconds=seconds)
