"""The agent's cycle: see how the pilots are, tell the server, ask what is wanted, and submit."""

import contextlib
import logging
import math
import threading
import time
from pathlib import Path

from dirac_wms.agents.batch.base import new_name
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.direct.ce import DirectCe
from dirac_wms.agents.direct.state import warn_of_abandoned
from dirac_wms.agents.login import Login
from dirac_wms.agents.pilot_files import StartFiles
from dirac_wms.agents.pilots.batch_ce import BatchPilots
from dirac_wms.agents.pilots.local_ce import LocalCe, LocalPilots
from dirac_wms.agents.pilots.outbox import Outbox, PilotNews
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.agents.state import AgentState, PilotEntry
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Busy, Refused, Unreachable, Untrusted, WireError
from dirac_wms.wire.retry import pause_seconds
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

_HOLD_SECONDS = 30
_CALL_SECONDS = 15.0
_FAREWELL_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 10.0
# If the server answers at once with nothing to do, the agent still doesn't spin.
_SHORTEST_IDLE_CYCLE_SECONDS = 0.5
# The server answers at once for as long as there is a surplus of pilots.
_SURPLUS_CYCLE_SECONDS = 2.0
_FINAL_STATUSES = (400, 401, 403, 413)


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
        self._offered = [self._fleet(ce) for ce in settings.ces if ce.type == "local"]
        self._fleets = list(self._offered)
        self._batch = [
            BatchPilots(open_system(ce), zipapp, self._wake, time.monotonic)
            for ce in settings.ces
            if ce.type != "local" and ce.mode == "pilot"
        ]
        self._direct = [
            DirectCe(open_system(ce), endpoint, self._site, ledger.folder, zipapp, self._wake)
            for ce in settings.ces
            if ce.mode == "direct"
        ]
        warn_of_abandoned(ledger.folder, settings.ces)
        # The server gives work to the earlier CEs first.
        names = [ce.name for ce in settings.ces]
        everyone: list[LocalPilots | BatchPilots] = [*self._offered, *self._batch]
        self._advertised = sorted(everyone, key=lambda fleet: names.index(fleet.name))
        self._outbox = Outbox(endpoint, ledger)

    def run(self) -> None:
        """Until `stop`, or until the server gives an answer that waiting can't change."""
        try:
            self._adopt()
            for fleet in self._batch:
                fleet.start()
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

    def _fleet(self, settings: CeSettings) -> LocalPilots:
        return LocalPilots(LocalCe(settings, self._zipapp, self._wake), time.monotonic)

    def _adopt(self) -> None:
        """Takes over an earlier agent's pilots, and cancels those that belong to other settings."""
        fleets = {(fleet.name, fleet.ce.settings.type): fleet for fleet in self._fleets}
        for pilot in self._ledger.entries():
            record = pilot.record
            if record.name and not record.ended:
                self._adopt_batch_job(pilot)
            elif not record.ended:
                if (record.ce, record.type) not in fleets:
                    fleets[record.ce, record.type] = self._fleet(CeSettings(name=record.ce, type=record.type))
                    self._fleets.append(fleets[record.ce, record.type])
                fleet = fleets[record.ce, record.type]
                fleet.adopt(pilot)
                if fleet not in self._offered or not self._endpoint.shares_a_server_with(record.url):
                    fleet.ce.cancel([pilot])
            self._outbox.add(PilotNews.on_record(pilot))

    def _adopt_batch_job(self, pilot: PilotEntry) -> None:
        record = pilot.record
        for fleet in self._batch:
            if (fleet.name, fleet.settings.type, fleet.settings.ssh) == (record.ce, record.type, record.host):
                fleet.adopt(pilot, unwanted=not self._endpoint.shares_a_server_with(record.url))
                return
        # Nothing here can reach it now. If it is still queued, the server will turn it away when it starts.
        record.ended, record.sure = "The pilot's CE has left the agent's settings", False
        log.warning("Leaving the %s job %s to end by itself", record.type, record.batch_id or record.name)

    def _cycle(self, may_hold: bool) -> None:
        self._refresh()
        if not self._login.has_begun:
            self._login.begin()
            self._settings.trust_person(self._login.person)
            for ce in self._settings.ces:
                ce.isolation.hide_servers(self._login.private_paths)
        self._outbox.send(self._calls)
        # Pilots of a CE that is no longer in the settings may be on the same cores, so they go first.
        if any(fleet.alive for fleet in self._fleets if fleet not in self._offered):
            self._woken.wait(_HOLD_SECONDS)
            return
        self._files.publish(self._calls)
        began = time.monotonic()
        demand = self._poll(may_hold)
        submitted = False
        for fleet in self._advertised:
            wanted = demand.get(fleet.name, 0)
            if isinstance(fleet, BatchPilots):
                fleet.note_surplus(max(0, -wanted))
            for _ in range(min(wanted, fleet.room())):
                self._submit(fleet)
                submitted = True
        if not submitted:
            has_surplus = any(count < 0 for count in demand.values())
            seconds = _SURPLUS_CYCLE_SECONDS if has_surplus else _SHORTEST_IDLE_CYCLE_SECONDS
            self._woken.wait(began + seconds - time.monotonic())

    def _poll(self, may_hold: bool) -> dict[str, int]:
        pauses = [pause for fleet in self._advertised if (pause := fleet.pause_seconds)]
        hold = math.ceil(min([_HOLD_SECONDS, *pauses])) if self._answered and may_hold else 0
        since = {"agent_started_at": self._started_at}
        ces = [{**each.advertisement(), **since} for each in (*self._advertised, *self._direct)]
        params = {"site": self._site, "ces": ces, "waitSeconds": hold}
        demand = self._polls.call("pollDemand", params, hold + _CALL_SECONDS)
        self._urged = False
        self._login.note_warning(self._polls.warning)
        if not isinstance(demand, dict):
            raise WireError(f"{self._endpoint.url} doesn't answer as a dirac-wms server does")
        if not self._answered:
            self._answered = True
            for direct in self._direct:
                direct.start()
            names = ", ".join(str(ce["name"]) for ce in ces)
            log.info("Site %s offers %s to %s", self._site, names, self._endpoint.url)
            # That call wasn't held, so the next can follow at once.
            self._woken.set()
        return demand

    def _submit(self, fleet: LocalPilots | BatchPilots) -> None:
        made = self._calls.call("createPilot", {"site": self._site, "ce": fleet.name})
        endpoint = Endpoint(self._endpoint.url, made["token"], self._endpoint.fingerprint)
        ce = fleet.settings if isinstance(fleet, BatchPilots) else fleet.ce.settings
        start = self._files.start(self._calls, ce, made["sets"])
        if isinstance(fleet, BatchPilots):
            pilot = self._ledger.add(made["id"], ce.name, ce.type, self._endpoint, new_name(), ce.ssh)
            fleet.submit(pilot, self._site, endpoint, start)
        else:
            pilot = self._ledger.add(made["id"], ce.name, ce.type, self._endpoint)
            fleet.submit(pilot, self._site, endpoint, start)
            self._outbox.add(PilotNews.on_record(pilot))
            pilot.save()

    def _refresh(self) -> None:
        ended = [pilot for fleet in self._fleets for pilot in fleet.refresh()]
        for news in [
            *map(PilotNews.on_record, ended),
            *(n for fleet in self._batch for n in fleet.take_news()),
        ]:
            self._outbox.add(news)
        for pilot in ended:
            pilot.settings_file.unlink(missing_ok=True)
            pilot.save()

    def _shut_down(self) -> None:
        self._polls.close()
        self._calls.close()
        closers = [
            threading.Thread(target=fleet.ce.close, args=(list(fleet.alive),)) for fleet in self._fleets
        ]
        closers += [threading.Thread(target=fleet.close) for fleet in self._batch]
        closers += [threading.Thread(target=direct.close) for direct in self._direct]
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
