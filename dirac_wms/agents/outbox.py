"""What the server has yet to hear about pilots."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dirac_wms.agents.state import AgentState, PilotEntry
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.startup import FAULT_PREFIX
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

_IN_A_CALL = 500


class PilotNews(NamedTuple):
    pilot: PilotEntry
    ended: str = ""
    sure: bool = True
    final: bool = False  # nothing more will be said, so its files can go
    on_answer: Callable[[bool], object] | None = None  # takes whether it has ever called
    on_running: Callable[[bool], object] | None = None  # then takes whether the server has it running
    on_fault: Callable[[str, str], object] | None = (
        None  # first takes its node and why, if it failed validation
    )
    unneeded: bool = False  # it was cancelled because no job was left for it
    waits: str = ""  # why it is still queued, in the batch system's words
    stuck: bool = False  # and waiting won't help
    overdue: bool = False  # or it may not

    @classmethod
    def on_record(cls, pilot: PilotEntry) -> "PilotNews":
        return cls(pilot, pilot.record.ended, pilot.record.sure, bool(pilot.record.ended))


class Outbox:
    """Keeps the latest news of each pilot through any outage."""

    def __init__(self, endpoint: Endpoint, ledger: AgentState) -> None:
        self._endpoint = endpoint
        self._ledger = ledger
        self._untold: dict[PilotEntry, PilotNews] = {}
        self._logged: set[PilotEntry] = set()

    def add(self, news: PilotNews) -> None:
        self._untold[news.pilot] = news

    def send(self, connection: Connection) -> None:
        ours = []
        for news in list(self._untold.values()):
            # To another server, the same id would mean some other pilot.
            if news.pilot.is_known_to(self._endpoint):
                ours.append(news)
            else:
                self._settle(news, True)
        # Before the news of its end, so that whoever sees that finds the log.
        for news in ours:
            if news.final and news.pilot not in self._logged:
                self._send_log(connection, news.pilot)
        for start in range(0, len(ours), _IN_A_CALL):
            self._tell(connection, ours[start : start + _IN_A_CALL])

    def _send_log(self, connection: Connection, pilot: PilotEntry) -> None:
        try:
            if text := pilot.log_text():
                connection.call("putPilotLog", {"id": pilot.record.id, "text": text})
        except Refused as refusal:
            log.warning("The server takes no log of pilot %d: %s", pilot.record.id, refusal)
        self._logged.add(pilot)

    def _tell(self, connection: Connection, some: Sequence[PilotNews]) -> None:
        updates = [
            {
                "id": n.pilot.record.id,
                "batchId": n.pilot.record.batch_id,
                "ended": n.ended,
                "sure": n.sure,
                "unneeded": n.unneeded,
                "waits": n.waits,
                "stuck": n.stuck,
                "overdue": n.overdue,
            }
            for n in some
        ]
        try:
            called = connection.call("updatePilots", {"updates": updates})
        except Refused as refusal:
            if refusal.code not in ("not_found", "not_permitted", "conflict"):
                raise
            if len(some) == 1:
                log.warning("The server takes no news of pilot %d: %s", some[0].pilot.record.id, refusal)
                self._settle(some[0], True)
            else:
                # One such pilot has the whole call refused.
                self._tell(connection, some[: len(some) // 2])
                self._tell(connection, some[len(some) // 2 :])
            return
        if not isinstance(called, list) or len(called) != len(some):
            raise WireError(f"{self._endpoint.url} doesn't answer as a dirac-wms server does")
        in_doubt = [
            news.pilot.record.id
            for news, answer in zip(some, called, strict=True)
            if answer and (news.on_running or news.on_fault)
        ]
        seen = self._look_up(connection, in_doubt) if in_doubt else {}
        for news, answer in zip(some, called, strict=True):
            state, host, reason = seen.get(news.pilot.record.id, ("", "", ""))
            if news.on_fault and reason.startswith(FAULT_PREFIX):
                news.on_fault(host, reason)
            self._settle(news, bool(answer), state == "running")

    def _look_up(self, connection: Connection, ids: Sequence[int]) -> dict[int, tuple[str, str, str]]:
        records = connection.call("listPilots", {"ids": ids, "limit": len(ids)})
        try:
            return {r["PilotID"]: (r["State"], r["WorkerNode"], r["Reason"]) for r in records}
        except (TypeError, KeyError):
            raise WireError(f"{self._endpoint.url} doesn't answer as a dirac-wms server does") from None

    def _settle(self, news: PilotNews, called: bool, running: bool = False) -> None:
        del self._untold[news.pilot]
        if news.on_answer:
            news.on_answer(called)
        if news.on_running:
            news.on_running(running)
        if news.final:
            self._logged.discard(news.pilot)
            self._ledger.remove(news.pilot)
