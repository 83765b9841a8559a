"""The agent's cycle: see how the pilots are, tell the server, ask what is wanted, and submit."""

import contextlib
import logging
import math
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.computing_element import ComputingElement
from dirac_wms.agents.direct.ce import DirectCe
from dirac_wms.agents.direct.state import warn_of_abandoned
from dirac_wms.agents.login import Login
from dirac_wms.agents.outbox import Outbox, PilotNews
from dirac_wms.agents.pilot_files import StartFiles
from dirac_wms.agents.pilots.batch_ce import BatchCe
from dirac_wms.agents.pilots.local_ce import LocalCe, PilotProcesses
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.agents.state import AgentState, PilotEntry
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Busy, Refused, Unreachable, Untrusted, WireError
from dirac_wms.wire.retry import pause_seconds
from dirac_wms.wire.transport import Connection

if TYPE_CHECKING:
    from dirac_wms.agents.relay import Relay

log = logging.getLogger(__name__)

_HOLD_SECONDS = 30
_CALL_SECONDS = 15.0
_FAREWELL_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 10.0
# If the server answers at once with nothing to do, the agent still doesn't spin.
_SHORTEST_IDLE_CYCLE_SECONDS = 0.5
# The server answers at once for as long as there is a surplus of pilots.
_SURPLUS_CYCLE_SECONDS = 2.0
_STORAGE_SECONDS = 30.0
_FINAL_STATUSES = (400, 401, 403, 413)


class _SizeDemand(msgspec.Struct):
    size: Size | None
    pilots: int


# Pilots to add or, below 0, to cancel. The size is None where a CE's pilots have only one.
_Counts = dict[Size | None, int]


class Agent:
    """`run` blocks in one thread, and `stop` may be called from any other."""

    def __init__(self, login: Login, settings: AgentSettings, ledger: AgentState, zipapp: Path) -> None:
        self._login = login
        self._endpoint = endpoint = login.endpoint
        self._settings = settings
        self._started_at = time.time()
        self._site = settings.site
        self._ledger = ledger
        self._zipapp = zipapp
        self._files = StartFiles(settings, zipapp)
        # News of a pilot interrupts the held call, but not the others, which cost something to repeat.
        self._polls = Connection(endpoint)
        self._calls = Connection(endpoint, _CALL_SECONDS)
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._stopping = False
        self._answered = False
        self._urged = False
        self._relay: Relay | None = None
        self._storage_due = 0.0
        self._sent_at: dict[tuple[str, Size | None], float] = {}
        # The server gives work to the earlier CEs first.
        self._ces = [self._open(ce) for ce in sorted(settings.ces, key=lambda ce: ce.mode == "direct")]
        # Those that have left the settings, but whose pilots an earlier agent left on this machine.
        self._former: list[LocalCe] = []
        warn_of_abandoned(ledger.folder, settings.ces)
        self._outbox = Outbox(endpoint, ledger)

    def run(self) -> None:
        """Until `stop`, or until the server gives an answer that waiting can't change."""
        try:
            pilots = self._ledger.entries()
            if relayed := [ce for ce in self._settings.ces if ce.relay]:
                # It loads asyncio, which `run` would otherwise wait for.
                from dirac_wms.agents.relay import Relay

                self._relay = Relay(relayed, self._endpoint, self._ledger.folder, bool(pilots))
            for pilot in pilots:
                if not pilot.record.ended:
                    self._adopt(pilot)
                self._outbox.add(PilotNews.on_record(pilot))
            for ce in self._ces:
                ce.start()
            failures, was_cut_off = 0, False
            while self._begin_cycle():
                token = self._endpoint.token
                try:
                    # Only an answer shows that an outage is over, or brings a new certificate's pin.
                    self._cycle(may_hold=not was_cut_off)
                except (WireError, OSError) as error:
                    if isinstance(error, Refused) and self._login.has_replaced(token, error):
                        continue
                    if self._is_final(error):
                        raise
                    if not self._woken.is_set():
                        # A pause that a busy server has asked for is not cut short.
                        failures, self._urged = failures + 1, isinstance(error, Busy)
                        was_cut_off = not isinstance(error, Busy)
                        log.log(logging.WARNING if failures == 1 else logging.DEBUG, "Retrying: %s", error)
                        self._woken.wait(pause_seconds(failures, _LONGEST_PAUSE_SECONDS, error))
                else:
                    if failures:
                        log.info("Working again")
                    failures, was_cut_off = 0, False
        finally:
            self._shut_down()

    def stop(self) -> None:
        self._stopping = True
        self._wake()
        self._calls.abort()
        self._login.abort()

    def ask_again(self) -> None:
        """From any thread. Only once for each answer or failure, or a slow server might never get to one."""
        if not self._urged:
            self._urged = True
            self._wake()

    def _wake(self) -> None:
        with self._lock:
            self._woken.set()
            self._polls.abort()

    def _begin_cycle(self) -> bool:
        with self._lock:
            if self._woken.is_set():
                self._woken.clear()
                self._polls.close()
        return not self._stopping

    def _is_final(self, error: Exception) -> bool:
        if isinstance(error, (Unreachable, OSError)):
            return False
        if isinstance(error, Untrusted) or (isinstance(error, Refused) and error.status in _FINAL_STATUSES):
            return True
        # Anything else means a wrong URL or proxy at first, but later it is some outage's page.
        return not self._answered and not (isinstance(error, Refused) and error.status >= 500)

    def _open(self, ce: CeSettings) -> ComputingElement:
        if ce.mode == "direct":
            state = self._ledger.folder
            return DirectCe(open_system(ce), self._endpoint, self._site, state, self._zipapp, self._wake)
        if ce.type == "local":
            return self._open_local(ce)
        return BatchCe(open_system(ce), self._zipapp, self._wake, time.monotonic)

    def _open_local(self, ce: CeSettings) -> LocalCe:
        return LocalCe(PilotProcesses(ce, self._zipapp, self._wake), time.monotonic)

    def _adopt(self, pilot: PilotEntry) -> None:
        """Takes over an earlier agent's pilot, and cancels it if it belongs to other settings."""
        record = pilot.record
        for ce in (*self._ces, *self._former):
            its = ce.settings
            if (its.mode, its.name, its.type, its.ssh) == ("pilot", record.ce, record.type, record.host):
                ce.adopt(pilot, ce in self._former or not self._endpoint.shares_a_server_with(record.url))
                return
        if record.name:
            # Nothing here can reach it now. If it is still queued, the server turns it away when it starts.
            record.ended, record.sure = "The pilot's CE has left the agent's settings", False
            log.warning("Leaving the %s job %s to end by itself", record.type, record.batch_id or record.name)
        else:
            self._former.append(self._open_local(CeSettings(name=record.ce, type=record.type)))
            self._former[-1].adopt(pilot, unwanted=True)

    def _cycle(self, may_hold: bool) -> None:
        self._refresh()
        if not self._login.has_begun:
            self._login.begin()
            self._settings.trust_person(self._login.person)
            for settings in self._settings.ces:
                settings.isolation.hide_servers(self._login.private_paths)
        # A server that has been away may be back with other storage.
        if self._relay and (not may_hold or time.monotonic() >= self._storage_due):
            self._relay.allow_storage(self._calls.call("getPilotManifests", {"site": self._site})["storage"])
            self._storage_due = time.monotonic() + _STORAGE_SECONDS
        self._outbox.send(self._calls)
        # Pilots of a CE that is no longer in the settings may be on the same cores, so they go first.
        if any(ce.alive for ce in self._former):
            self._woken.wait(_HOLD_SECONDS)
            return
        self._files.publish(self._calls)
        began = time.monotonic()
        demand = self._poll(may_hold)
        submitted = False
        for ce in self._ces:
            counts = demand.get(ce.name, {})
            ce.note_surplus({size: -count for size, count in counts.items() if count < 0})
            submitted |= self._submit_wanted(ce, dict(counts))
        if not submitted:
            has_surplus = any(count < 0 for counts in demand.values() for count in counts.values())
            seconds = _SURPLUS_CYCLE_SECONDS if has_surplus else _SHORTEST_IDLE_CYCLE_SECONDS
            self._woken.wait(began + seconds - time.monotonic())

    def _poll(self, may_hold: bool) -> dict[str, _Counts]:
        pauses = [pause for ce in self._ces if (pause := ce.pause_seconds)]
        hold = math.ceil(min([_HOLD_SECONDS, *pauses])) if self._answered and may_hold else 0
        since = {"agent_started_at": self._started_at}
        ces = [{**each.advertisement(), **since} for each in self._ces]
        params = {"site": self._site, "ces": ces, "waitSeconds": hold}
        answer = self._polls.call("pollDemand", params, hold + _CALL_SECONDS)
        self._urged = False
        self._login.note_warning(self._polls.warning)
        try:
            demand = msgspec.convert(answer, dict[str, int | list[_SizeDemand]])
        except msgspec.ValidationError:
            raise WireError(f"{self._endpoint.url} doesn't answer as a dirac-wms server does") from None
        if not self._answered:
            self._answered = True
            for each in self._ces:
                each.note_registered()
            names = ", ".join(str(ce["name"]) for ce in ces)
            log.info("Site %s offers %s to %s", self._site, names, self._endpoint.url)
            # That call wasn't held, so the next can follow at once.
            self._woken.set()
        return {
            name: {None: each} if isinstance(each, int) else {part.size: part.pilots for part in each}
            for name, each in demand.items()
        }

    def _submit_wanted(self, ce: ComputingElement, counts: _Counts) -> bool:
        """Whether it sent any. Sizes take turns, so that none keeps the CE's room from the others."""
        room = most = ce.room()
        while room and (sizes := [size for size, count in counts.items() if count > 0 and ce.room(size)]):
            size = min(sizes, key=lambda size: self._sent_at.get((ce.name, size), -math.inf))
            self._sent_at[ce.name, size] = time.monotonic()
            self._submit(ce, size)
            counts[size] -= 1
            room -= 1
        return room < most

    def _submit(self, ce: ComputingElement, size: Size | None) -> None:
        asked = {"size": msgspec.to_builtins(size)} if size else {}
        made = self._calls.call("createPilot", {"site": self._site, "ce": ce.name, **asked})
        endpoint = Endpoint(self._endpoint.url, made["token"], self._endpoint.fingerprint)
        its = ce.settings
        start = self._files.start(self._calls, its, made["sets"])
        if self._relay and its.relay:
            start = start._replace(relay=self._relay.access(its))
        pilot = self._ledger.add(
            made["id"], its.name, its.type, self._endpoint, ce.new_job_name(), its.ssh, size
        )
        ce.submit(pilot, self._site, endpoint, start)

    def _refresh(self) -> None:
        for ce in (*self._ces, *self._former):
            for news in ce.take_news():
                self._outbox.add(news)

    def _shut_down(self) -> None:
        self._polls.close()
        self._calls.close()
        if self._relay:
            self._relay.close()
        closers = [threading.Thread(target=ce.close) for ce in (*self._ces, *self._former)]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()
        # What can't be told now stays in the ledger for the next start.
        with (
            contextlib.suppress(WireError, OSError),
            Connection(self._endpoint, _FAREWELL_SECONDS) as connection,
        ):
            self._refresh()
            if self._login.has_begun:
                self._outbox.send(connection)
