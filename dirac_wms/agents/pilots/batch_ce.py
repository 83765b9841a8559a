"""One batch CE in pilot mode. Its own thread deals with the batch system, so a hang stalls no other CE."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dirac_wms.agents import pilot_job
from dirac_wms.agents.batch.base import BatchSystem, JobRef, Load, State, Status, new_name
from dirac_wms.agents.batch.errors import BatchError, CutOff, LoginNeeded, Rejected
from dirac_wms.agents.batch.largest_node import LargestNode
from dirac_wms.agents.batch.stuck import obstacle
from dirac_wms.agents.batch.throttle import queue_room
from dirac_wms.agents.batch.tracker import CYCLES_TO_CANCEL_AGAIN, Tracker
from dirac_wms.agents.batch.wall_limit import WallLimit
from dirac_wms.agents.computing_element import ComputingElement
from dirac_wms.agents.outbox import PilotNews
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.pilots.pool import PilotPool, PooledPilot
from dirac_wms.agents.state import PilotEntry
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import DEFAULT_WALL_SECONDS, Size, Sizing, lifetime_seconds
from dirac_wms.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 2.0
_CYCLES_ON_AN_EMPTY_QUEUE = 10
# Each may cost a command.
_LOGS_IN_A_PASS = 20
_STOP_SECONDS = 5.0
# One in each cycle. Some files can never be removed.
_TRIES_TO_CLEAN = 100


class _Standing(NamedTuple):
    refusal: str  # why it takes no more pilots
    warning: str  # why some that it has can't start
    wall: int
    sizing: Sizing
    refused_sizes: dict[Size, str]
    full_sizes: list[Size]
    spares: dict[Size | None, int]
    full_at: int


class BatchCe(ComputingElement):
    """Its public methods never wait for the batch system, except `work`, which is the thread's one pass."""

    def __init__(
        self,
        system: BatchSystem[Any],
        zipapp: Path,
        on_news: Callable[[], object],
        clock: Callable[[], float],
        calendar: Callable[[], float] = time.time,
    ) -> None:
        """The `calendar` is for what must outlast the agent."""
        if system.settings.mode != "pilot":
            raise BadInput(f"CE {system.settings.name}: pilots can't be sent to a CE in direct mode")
        super().__init__(system.settings)
        self._system = system
        self._zipapp = zipapp
        self._on_news = on_news
        self._clock = clock
        self._calendar = calendar
        self._largest_node = LargestNode(system, clock)
        self._tracker = Tracker(system, clock)
        self._limit = WallLimit(system, clock)
        self._looked_at = self._measured_at = -math.inf
        self._look_seconds = self.settings.poll_seconds
        self._load_fault = ""
        # Ended pilots whose files have yet to be removed, and how often that has failed.
        self._unclean: list[JobRef] = []
        self._failures_to_clean = 0
        self._advertised = _Standing("", "", 0, Sizing(), {}, [], {}, 0)
        # Guards the roster and the news, and is never held during a command.
        self._lock = threading.Lock()
        self._roster = PilotPool(self.settings, clock, calendar)
        self._news: dict[PilotEntry, PooledPilot] = {}
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=f"ce-{self.name}", daemon=True)

    def adopt(self, pilot: PilotEntry, unwanted: bool) -> None:
        self._roster.adopt(pilot, unwanted or pilot.record.cancelled)
        self._tracker.add(_ref(pilot), State.UNKNOWN)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Its pilots go on, for the next agent to adopt."""
        self._stopping = True
        self._woken.set()
        self._system.close()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)

    @property
    def pause_seconds(self) -> float:
        with self._lock:
            return self._roster.pause_seconds

    def room(self, size: Size | None = None) -> int:
        with self._lock:
            return self._roster.room_for(size)

    def advertisement(self) -> dict[str, object]:
        with self._lock:
            self._advertised = self._standing()
            refusal, warning, wall, sizing, refused_sizes, full_sizes, spares, full_at = self._advertised
        seconds = pilot_job.longest_job_seconds(wall or self.settings.lifetime_seconds)
        shape = pilot_job.batch_shape(self.settings, self._largest_node.most)
        reason = ". ".join(filter(None, dict.fromkeys((warning, refusal))))
        return {
            **pilot_job.advertisement(self.settings, shape, seconds, refusal),
            "reason": reason[:500],
            "sizing": msgspec.to_builtins(sizing),
            "refused_sizes": [
                {"size": msgspec.to_builtins(size), "reason": words} for size, words in refused_sizes.items()
            ],
            "full_sizes": msgspec.to_builtins(full_sizes),
            "spares": [
                {"size": msgspec.to_builtins(size), "pilots": count} for size, count in spares.items()
            ],
            "full_at": full_at,
        }

    def new_job_name(self) -> str:
        return new_name()

    def submit(self, pilot: PilotEntry, site: str, endpoint: Endpoint, start: Start = PLAIN) -> None:
        """Has it submitted soon."""
        wall = self._roster.wall_for(pilot.record.size)
        lifetime = lifetime_seconds(wall)
        shape = pilot_job.batch_shape(self.settings, pilot.record.size)
        config = pilot_job.pilot_config(self.settings, shape, lifetime, pilot, site, endpoint, start)
        try:
            config.save(str(pilot.settings_file))
        except OSError as error:
            pilot.record.ended = f"The pilot could not be submitted: {error}"
        with self._lock:
            self._roster.add(pilot, start, wall)
        self._woken.set()

    def note_surplus(self, counts: Mapping[Size | None, int]) -> None:
        with self._lock:
            if self._roster.note_surplus(counts):
                self._woken.set()

    def take_news(self) -> list[PilotNews]:
        with self._lock:
            members, self._news = self._news, {}
            return [self._news_of(member) for member in members.values()]

    def work(self) -> None:
        self._send()
        self._cancel()
        self._release()
        if self._clock() >= self._looked_at + self._look_seconds and not self._stopping:
            try:
                self._look()
            finally:
                self._looked_at = self._clock()
                self._look_seconds = min(2 * self._look_seconds, self.settings.poll_seconds)
        with self._lock:
            changed = self._news or self._standing() != self._advertised
        if changed:
            self._on_news()

    def _run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            try:
                self.work()
            except Exception as error:
                # Such as a full disk, or a fault in a third party's adapter. The pilots must stay tracked.
                log.exception("%s: its cycle failed", self.name)
                with self._lock:
                    self._roster.fault = f"The agent's cycle failed: {error}"
                self._looked_at = self._clock()
            if not self._stopping:
                self._woken.wait(self._looked_at + self._look_seconds - self._clock())
        self._send()

    def _news_of(self, member: PooledPilot) -> PilotNews:
        record, final = member.pilot.record, member.state is State.ENDED
        on_fault = None if member.called else partial(self._invalid, member)
        news = PilotNews(
            member.pilot, final=final, on_answer=partial(self._heard, member, final), on_fault=on_fault
        )
        news = news._replace(unneeded=member.unwanted and not member.replaced)
        if final:
            return news._replace(ended=record.ended, sure=record.sure)
        if member.state is State.MISSING:
            return news._replace(ended=member.absence, sure=False, on_running=partial(self._running, member))
        # So that it leaves the demand now, and not when the batch system next lists it.
        news = news._replace(ended=_cancelled(member) if record.cancelled else "", sure=False)
        waits = member.stuck_as or member.overdue_as or member.waits
        return news._replace(waits=waits, stuck=bool(member.stuck_as), overdue=bool(member.overdue_as))

    def _invalid(self, member: PooledPilot, host: str, reason: str) -> None:
        member.invalid_on, member.invalid_reason = host, reason

    def _heard(self, member: PooledPilot, final: bool, called: bool) -> None:
        with self._lock:
            was_wanted = not member.unwanted
            self._roster.heard(member, final, called)
        if was_wanted and member.unwanted:
            self._woken.set()

    def _running(self, member: PooledPilot, running: bool) -> None:
        if running:
            member.outlived = True
        else:
            member.released = True
            self._woken.set()

    def _standing(self) -> _Standing:
        roster = self._roster
        sizing = msgspec.structs.replace(self._largest_node.sizing, resource_minutes=roster.resource_minutes)
        room = roster.room()
        refusal = "" if room.jobs else room.reason
        of_sizes = roster.refused_sizes(), roster.full_sizes(), roster.spares()
        return _Standing(refusal, roster.warning(), roster.wall, sizing, *of_sizes, roster.full_at())

    def _send(self) -> None:
        with self._lock:
            unsent = self._roster.unsent()
        if not unsent:
            return
        # The room was reckoned from this reading, and others may have filled the queue since.
        if self._clock() > self._measured_at + self.settings.poll_seconds and not self._stopping:
            load = self._read_load()
            with self._lock:
                room = self._roster.ratio_room(load).jobs if load else 0
            for member in unsent[room:]:
                _withdraw(member)
        failure = threading.Event()
        with ThreadPoolExecutor(self.settings.max_commands) as threads:
            sent = list(threads.map(lambda member: self._send_one(member, failure), unsent))
        refused = [member for member, maybe in zip(unsent, sent, strict=True) if not maybe]
        for member in unsent:
            if member.is_sent:
                self._tracker.add(_ref(member.pilot))
        for member in refused:
            self._limit.note_objection(member.pilot.record.ended)
        self._retire(refused)
        # Pilots often start at once, and that makes room for more.
        self._look_seconds = min(_FIRST_LOOK_SECONDS, self.settings.poll_seconds)

    def _send_one(self, member: PooledPilot, failure: threading.Event) -> bool:
        """Whether it may now be in the batch system."""
        record = member.pilot.record
        with self._lock:
            is_refused = record.size in self._roster.refused_sizes()
        if failure.is_set() or is_refused or self._stopping:
            _withdraw(member)
        if record.ended:
            return False
        try:
            job = pilot_job.batch_job(self._system, member.pilot, self._zipapp, member.wall, member.start)
            record.batch_id = self._system.submit(job)
        except LoginNeeded as error:
            failure.set()
            _withdraw(member)
            self._note_fault(error)
            return False
        except Rejected as error:
            with self._lock:
                if not self._roster.blame_size(member, str(error)):
                    failure.set()
            record.ended = f"The pilot could not be submitted: {error}"
            return False
        except Exception as error:
            failure.set()
            log.warning("%s: will look for pilot %d as %s: %s", self.name, record.id, record.name, error)
            if isinstance(error, CutOff):
                member.cut_off = True
                self._note_fault(error)
        else:
            log.info("%s: submitted pilot %d as %s", self.name, record.id, record.batch_id)
        member.state, record.queued_at = State.QUEUED, self._calendar()
        self._publish([member])
        self._on_news()
        return True

    def _cancel(self) -> None:
        with self._lock:
            members = self._roster.members.values()
            unwanted = [m for m in members if m.unwanted and m.is_sent and m.pilot.record.batch_id]
        if not (unwanted := [m for m in unwanted if not m.is_gone and m.cancel_at <= self._clock()]):
            return
        try:
            self._system.cancel([_ref(each.pilot) for each in unwanted])
        except Exception as error:
            log.warning("%s: will try again to cancel %d pilots: %s", self.name, len(unwanted), error)
            return
        log.info("%s: cancelled %d pilots", self.name, len(unwanted))
        for each in unwanted:
            each.pilot.record.cancelled = True
            each.cancel_at = self._clock() + CYCLES_TO_CANCEL_AGAIN * self.settings.poll_seconds
        self._publish(unwanted)

    def _look(self) -> None:
        with self._lock:
            self._tracker.note_started(name for name, each in self._roster.members.items() if each.called)
        changes = {job.name: (job, status) for job, status in self._tracker.refresh()}
        found, gone = [], []
        for job, status in changes.values():
            member = self._roster.members[job.name]
            if job.batch_id != member.pilot.record.batch_id:
                member.pilot.record.batch_id = job.batch_id
                found.append(member)
            if status.state in (State.ENDED, State.MISSING):
                gone.append((member, status))
            else:
                member.state = status.state
        self._publish(found)
        for place, (member, status) in enumerate(sorted(gone, key=lambda pair: pair[0].called)):
            # One that has called has sent its own log, and any other has only this way home.
            wanted = place < _LOGS_IN_A_PASS or not (member.called or member.pilot.record.cancelled)
            ending = _ending(status, member, self._last_words(member) if wanted else "")
            if self._stopping:
                # That may have cut the log short, so the next agent is left to fetch it and to clean up.
                return
            if status.state is State.ENDED:
                member.pilot.record.ended = ending
            else:
                # Its heartbeat outranks the listing, so it keeps its place and its files for now.
                member.absence, member.state = ending, State.MISSING
                # With no sign that it ever got there, it hasn't failed.
                member.unwanted |= member.cut_off and not member.pilot.record.batch_id
        self._retire([member for member, status in gone if status.state is State.ENDED])
        seen = {} if self._tracker.fault else self._tracker.last_seen()
        for name, status in seen.items():
            if (words := obstacle(status)) != self._roster.members[name].stuck_as:
                self._limit.note_objection(words)
        self._measure()
        if self._unclean and not self._load_fault:
            self._clean([])
        changed = []
        with self._lock:
            self._roster.fault = self._tracker.fault or self._load_fault
            for name, member in self._roster.members.items():
                if name in seen and self._roster.listed(member, seen[name]):
                    changed.append(member)
                # The server knows which have started and which still run, at no cost to the head node.
                if member.state is State.MISSING or (not member.called and member.is_sent):
                    self._news[member.pilot] = member
        self._publish(changed)

    def _release(self) -> None:
        """Retires the missing pilots that the server doesn't have running either."""
        with self._lock:
            members = [m for m in self._roster.members.values() if m.released and m.state is State.MISSING]
        for member in [each for each in members if each.outlived][:_LOGS_IN_A_PASS]:
            member.absence = _ending(Status(State.MISSING), member, self._last_words(member))
        for member in members:
            member.pilot.record.ended, member.pilot.record.sure = member.absence, False
        self._retire(members)

    def _measure(self) -> None:
        load = self._roster.load
        # A reading matters only when it may be what keeps pilots back.
        is_full = not queue_room(load, self.settings.max_queued_ratio).jobs
        # A person should soon hear that their connection has dropped.
        cycles = 1 if load.queued or self.settings.ssh_socket else _CYCLES_ON_AN_EMPTY_QUEUE
        is_stale = self._clock() >= self._measured_at + cycles * self.settings.poll_seconds
        if is_full or is_stale or self._load_fault or self._limit.is_due:
            self._read_load()

    def _read_load(self) -> Load | None:
        try:
            self._limit.refresh()
            load = self._system.load()
            self._largest_node.refresh()
        except Exception as error:
            self._note_fault(error)
            return None
        self._load_fault, self._measured_at = "", self._clock()
        with self._lock:
            self._roster.measured(load)
            usual = self.settings.lifetime_seconds or DEFAULT_WALL_SECONDS
            self._roster.wall = min(usual, self._limit.seconds or usual)
            self._roster.resource_minutes = self._limit.resource_minutes
        return load

    def _note_fault(self, error: Exception) -> None:
        """The CE takes no pilots until its load can be read again."""
        fault = error.message if isinstance(error, BatchError) else repr(error)
        if fault != self._load_fault and not self._stopping:
            log.warning("%s: not available: %s", self.name, fault)
        with self._lock:
            self._roster.fault = self._load_fault = fault

    def _last_words(self, member: PooledPilot) -> str:
        try:
            if text := self._system.fetch_log(_ref(member.pilot)):
                member.pilot.log_file.write_text(text, errors="replace")
        except Exception as error:
            log.warning("%s: no log of pilot %d: %s", self.name, member.pilot.record.id, error)
        return member.pilot.last_words()

    def _retire(self, members: Sequence[PooledPilot]) -> None:
        if members:
            self._clean([_ref(each.pilot) for each in members])
            self._publish(members, leaving=True)

    def _clean(self, jobs: list[JobRef]) -> None:
        jobs, self._unclean = self._unclean + jobs, []
        try:
            self._system.clean(jobs)
        except (LoginNeeded, CutOff):
            self._unclean = jobs
        except Exception as error:
            # The tracker has dropped them, so they must leave the roster all the same.
            if not self._failures_to_clean:
                log.warning("%s: can't remove the files of %d pilots: %s", self.name, len(jobs), error)
            self._failures_to_clean = (self._failures_to_clean + 1) % _TRIES_TO_CLEAN
            self._unclean = jobs if self._failures_to_clean else []
        else:
            self._failures_to_clean = 0

    def _publish(self, members: Sequence[PooledPilot], leaving: bool = False) -> None:
        for member in members:
            try:
                member.pilot.save()
            except OSError as error:
                # Its name is on record, and that is enough to find it again.
                log.warning(
                    "%s: can't update pilot %d's record: %s", self.name, member.pilot.record.id, error
                )
        with self._lock:
            for member in members:
                self._news[member.pilot] = member
                if leaving:
                    member.state = State.ENDED


def _ref(pilot: PilotEntry) -> JobRef:
    return JobRef(name=pilot.record.name, folder=pilot.folder, batch_id=pilot.record.batch_id)


def _withdraw(member: PooledPilot) -> None:
    member.pilot.record.ended, member.unwanted = "The pilot was withdrawn before its submission", True


def _cancelled(member: PooledPilot) -> str:
    return f"The agent cancelled the pilot, {member.cancel_reason}"


def _ending(status: Status, member: PooledPilot, last_words: str) -> str:
    if member.pilot.record.cancelled:
        return _cancelled(member)
    if status.state is State.MISSING:
        seen = "The batch system doesn't list the pilot"
    else:
        code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
        seen = f"The batch job ended{code}" + (f" ({status.reason[:200]})" if status.reason else "")
    return f"{seen}: {last_words}" if last_words else seen
