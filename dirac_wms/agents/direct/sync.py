"""Makes the `sync` calls of a CE in direct mode, as its one pilot."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from dirac_wms.agents.batch.base import new_name
from dirac_wms.agents.direct import live
from dirac_wms.agents.direct.accounts import Accounts
from dirac_wms.agents.direct.attempts import DirectAttempts, Entry
from dirac_wms.agents.direct.reports import refusal
from dirac_wms.agents.direct.stager import Stager
from dirac_wms.agents.direct.state import JobRecord, Login, Records
from dirac_wms.agents.settings import CeSettings
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.messages import CALL_BYTES, PROTOCOL, Report, SyncReply, SyncRequest
from dirac_wms.wire.retry import pause_seconds
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

_HOLD_SECONDS = 30.0
_CALL_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 10.0
# The server answers at once for as long as a peek is open or the site drains.
_SHORTEST_IDLE_CALL_SECONDS = 0.5
_MAX_REPORTS = 2000
# A held call goes by the advertisement of its start, and nothing says when the agent's next one has arrived.
_UNSETTLED_SECONDS = 5.0
_UNSETTLED_HOLD_SECONDS = 0.5


class DirectSync:
    """`work` is for one thread. It retries for ever: the agent's own calls end it if its token is refused."""

    def __init__(
        self,
        *,
        agent: Endpoint,
        site: str,
        settings: CeSettings,
        spool: Path,
        accounts: Accounts,
        records: Records,
        board: DirectAttempts,
        stager: Stager,
        room: Callable[[], int],
        on_failure: Callable[[str], float],
    ) -> None:
        self._agent = agent
        self._site = site
        self._settings = settings
        self._spool = spool
        self._accounts = accounts
        self._records = records
        self._board = board
        self._stager = stager
        self._room = room
        self._on_failure = on_failure
        self._login = records.login()
        self._connection = Connection(agent, _CALL_SECONDS)
        self._is_connected = False
        self._sequence = 0
        self._failures = 0
        self._settled_at = 0.0
        self._lock = threading.Lock()
        self._held_slots: int | None = None  # what the call in flight offers, if the server may hold it

    def work(self) -> float:
        """One call. Returns the time until the next is due."""
        try:
            if not self._is_connected:
                self._connect()
            pause = self._sync()
        except (WireError, OSError, msgspec.ValidationError) as error:
            self._connection.close()
            if self._is_connected and isinstance(error, Refused) and error.status == 401:
                self._login, self._is_connected = None, False
            if not self._failures and not self._board.closing:
                log.warning("%s: retrying: %s", self._settings.name, error)
            self._failures += 1
            return pause_seconds(self._failures, _LONGEST_PAUSE_SECONDS, error)
        self._failures = 0
        return pause

    def review(self, slots: int) -> None:
        """From any thread: abandons a held call if there is news, or if its offer is out of date."""
        with self._lock:
            has_news = self._board.has_tidings or self._board.unsent()
            if self._held_slots is not None and (self._held_slots != slots or has_news):
                self._held_slots = None
                self._connection.abort()

    def expect_advertisement(self) -> None:
        """From any thread, when the server is about to hear of a change in which jobs match."""
        self._settled_at = time.monotonic() + _UNSETTLED_SECONDS
        self._board.has_tidings = True

    def abort(self) -> None:
        """From any thread, when the agent stops."""
        self._connection.abort()

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> None:
        login = self._login
        if login is None or not login.is_known_to(self._agent):
            # Whatever an earlier pilot held has been given to others, or belongs to another server.
            self._board.disown()
            for entry in self._board.entries():
                self._stager.stop(entry)
            self._connection.close()
            self._connection = Connection(self._agent, _CALL_SECONDS)
            lease = self._settings.lease_seconds
            params = {"site": self._site, "ce": self._settings.name, "leaseSeconds": lease}
            login = self._login = Login.new(
                self._connection.call("createPilot", params)["token"], self._agent
            )
        login.starts += 1
        self._records.save_login(login)
        self._sequence = login.starts << 32
        pilot = Endpoint(self._agent.url, login.token, self._agent.fingerprint)
        self._connection.close()
        self._connection = Connection(pilot, _CALL_SECONDS)
        self._stager.connect(pilot)
        self._is_connected = True
        for entry in self._board.entries():
            if not (entry.record.sent or entry.ended):
                # The server sends it again if it is still wanted, and the settings of today then apply.
                self._board.remove(entry)

    def _sync(self) -> float:
        self._board.has_tidings = False
        held = {each.id: each for each in self._board.entries() if not each.record.told}
        batch, slots = self._batch(), self._room()
        hold = _HOLD_SECONDS if time.monotonic() >= self._settled_at else _UNSETTLED_HOLD_SECONDS
        self._sequence += 1
        request: SyncRequest = {
            "protocol": PROTOCOL,
            "sequence": self._sequence,
            "holding": list(held),
            "reports": [report for _, report in batch],
            "stopping": [key for key, each in held.items() if each.record.stopping],
            "batch_slots": slots,
            "wait_seconds": 0 if batch else hold,
            "live": {"words": live.words(held.values(), {entry for entry, _ in batch})},
        }
        if self._board.wants_usage:
            request["usage"] = [each.usage for each in held.values() if each.usage and not each.ended]
        if (reply := self._call(request)) is None:
            return 0.0
        for entry, report in batch:
            self._board.acknowledge(entry, report)
        self._obey(reply, held)
        is_busy = batch or reply["jobs"] or reply["stop"] or reply.get("live", {}).get("orders")
        return 0.0 if is_busy else _SHORTEST_IDLE_CALL_SECONDS

    def _call(self, request: SyncRequest) -> SyncReply | None:
        """None if `review` abandoned it. The server sends again any jobs that were in its reply."""
        may_be_held = not request["reports"]
        with self._lock:
            self._held_slots = request["batch_slots"] if may_be_held else None
        try:
            reply = self._connection.call("sync", request, request["wait_seconds"] + _CALL_SECONDS)
            return msgspec.convert(reply, SyncReply)
        except WireError:
            if may_be_held and self._held_slots is None:
                return None
            raise
        finally:
            with self._lock:
                if may_be_held and self._held_slots is None:
                    self._connection.close()
                self._held_slots = None

    def _batch(self) -> list[tuple[Entry, Report]]:
        unsent, size = self._board.unsent()[:_MAX_REPORTS], 0
        for count, (entry, report) in enumerate(unsent):
            size += len(msgspec.json.encode((report, live.word_of(entry))))
            if count and size > CALL_BYTES:
                return unsent[:count]
        return unsent

    def _obey(self, reply: SyncReply, held: dict[tuple[int, int], Entry]) -> None:
        for job in reply["jobs"]:
            if (job["job"], job["attempt"]) in held:
                continue
            name, account = new_name(), self._accounts.account_of(job.get("owner", ""))
            limit = reply["max_sandbox_bytes"]
            entry = self._board.add(JobRecord(name, job, str(self._spool / name), account or "", limit))
            if account is None:
                cause = f"The site has no Unix account for {job.get('owner')}"
                self._board.post(entry, refusal(job, cause, self._on_failure(cause)))
            else:
                self._stager.stage(entry)
        for key in reply["stop"]:
            if key in held:
                self._stager.stop(held[key])
        for key in reply["peek"]:
            if key in held:
                self._stager.peek(held[key])
        self._board.wants_usage = reply.get("wants_usage", False)
        for orders in reply.get("live", {}).get("orders", ()):
            if about := held.get((orders["job"], orders["attempt"])):
                about.orders = {**about.orders, **orders} if about.orders else orders
