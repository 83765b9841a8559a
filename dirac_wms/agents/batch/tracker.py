"""Keeps up with a CE's batch jobs while asking the scheduler as little as possible."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from dirac_wms.agents.batch.base import BatchSystem, JobRef, State, Status
from dirac_wms.agents.batch.errors import BatchError

log = logging.getLogger(__name__)

_MISSES = 2
# A job is cancelled only if it is listed at that moment, so that is repeated after this many cycles.
CYCLES_TO_CANCEL_AGAIN = 10
# An event log can lose records, so there is still a listing after this many cycles.
_CYCLES_ON_EVENTS = 10
# Nor does it say why a job waits, so a new or stuck one is asked about sooner.
_CYCLES_FOR_A_REASON = 3


@dataclass(slots=True)
class _Tracked:
    job: JobRef
    state: State
    misses: int = 0
    seen: Status | None = None
    has_started: bool = False

    @property
    def needs_a_reason(self) -> bool:
        return self.seen.stuck if self.seen else not self.has_started


class Tracker:
    """Asks for the status at most once in `poll_seconds`, however many jobs it has. For one thread.

    Call `refresh` once before submitting, so that the event log is followed from before the first job.
    """

    def __init__(self, system: BatchSystem[Any], clock: Callable[[], float]) -> None:
        self._system = system
        self._clock = clock
        self._jobs: dict[str, _Tracked] = {}
        self._polled_at = clock()
        self._adopted = False
        self._log_failed = False
        # Why the last poll failed, or empty.
        self.fault = ""

    def add(self, job: JobRef, state: State = State.QUEUED) -> None:
        """One with no batch id is sought by name. One in the state UNKNOWN is asked about at once."""
        self._jobs[job.name] = _Tracked(job, state)
        self._adopted |= state is State.UNKNOWN

    def note_started(self, names: Iterable[str]) -> None:
        """Of jobs that have shown it in some other way."""
        for name in self._jobs.keys() & names:
            self._jobs[name].has_started = True

    def refresh(self) -> list[tuple[JobRef, Status]]:
        """The jobs whose state or id has changed. One that is ENDED, or MISSING twice running, is dropped."""
        changes: list[tuple[JobRef, Status]] = []
        events = self._events()
        if events:
            self._follow(events, changes)
        if not self._jobs:
            self.fault = ""
        elif self._is_poll_due(events is not None):
            self._poll(changes)
        return changes

    def last_seen(self) -> dict[str, Status]:
        """By name, what the system last said of each job. One that it has yet to list is left out."""
        return {name: each.seen for name, each in self._jobs.items() if each.seen}

    def _follow(self, events: list[Status], changes: list[tuple[JobRef, Status]]) -> None:
        by_id = defaultdict(list)
        for each in self._jobs.values():
            if each.job.batch_id:
                by_id[self._system.id_key(each.job.batch_id)].append(each)
        for event in events:
            # Two clusters may give two of our jobs one id, and an event with no name is then nobody's.
            holders = by_id.get(self._system.id_key(event.batch_id), [])
            meant = [each for each in holders if event.name in ("", each.job.name)]
            if len(meant) == 1 and meant[0].job.name in self._jobs:
                self._note(meant[0], event, changes)

    def _events(self) -> list[Status] | None:
        try:
            events = self._system.events()
        except BatchError as error:
            if not self._log_failed:
                log.warning("%s: no event log, so it will poll: %s", self._system.settings.name, error)
            self._log_failed = True
            return None
        self._log_failed = False
        return events

    def _is_poll_due(self, has_events: bool) -> bool:
        in_doubt = self.fault or any(each.misses or not each.job.batch_id for each in self._jobs.values())
        if in_doubt or not has_events:
            cycles = 1
        elif any(each.needs_a_reason for each in self._jobs.values()):
            cycles = _CYCLES_FOR_A_REASON
        else:
            cycles = _CYCLES_ON_EVENTS
        return self._adopted or self._clock() >= self._polled_at + cycles * self._system.settings.poll_seconds

    def _poll(self, changes: list[tuple[JobRef, Status]]) -> None:
        asked = list(self._jobs.values())
        try:
            statuses = self._system.status([each.job for each in asked])
        except Exception as error:
            # Whatever it is, the changes that the event log gave must still be returned.
            if not self.fault:
                log.warning(
                    "%s: no status, so its jobs count as alive: %s", self._system.settings.name, error
                )
            self.fault = error.message if isinstance(error, BatchError) else repr(error)
        else:
            self.fault = ""
            for tracked, status in zip(asked, statuses, strict=True):
                is_ours = status.name in ("", tracked.job.name)
                self._note(tracked, status if is_ours else Status(State.MISSING), changes)
        self._adopted = False
        self._polled_at = self._clock()

    def _note(self, tracked: _Tracked, status: Status, changes: list[tuple[JobRef, Status]]) -> None:
        tracked.misses = tracked.misses + 1 if status.state is State.MISSING else 0
        if 0 < tracked.misses < _MISSES:
            return
        tracked.seen = status
        found = bool(status.batch_id and not tracked.job.batch_id)
        if found:
            tracked.job = replace(tracked.job, batch_id=status.batch_id)
        if found or status.state is not tracked.state:
            tracked.state = status.state
            changes.append((tracked.job, status))
        if status.state in (State.ENDED, State.MISSING):
            del self._jobs[tracked.job.name]
