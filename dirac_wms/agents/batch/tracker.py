"""Keeps up with a CE's batch jobs while asking the scheduler as little as possible."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dirac_wms.agents.batch.base import BatchSystem, JobRef, State, Status
from dirac_wms.agents.batch.errors import BatchError

log = logging.getLogger(__name__)

_MISSES = 2
# An event log can lose records, so there is still a listing after this many cycles.
_CYCLES_ON_EVENTS = 10


@dataclass(slots=True)
class _Tracked:
    job: JobRef
    state: State
    misses: int = 0
    reason: str = ""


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

    def refresh(self) -> list[tuple[JobRef, Status]]:
        """The jobs whose state or id has changed. One that is ENDED, or MISSING twice running, is dropped."""
        changes: list[tuple[JobRef, Status]] = []
        events = self._events()
        if events:
            key = self._system.id_key
            by_id = {key(each.job.batch_id): each for each in self._jobs.values() if each.job.batch_id}
            for event in events:
                tracked = by_id.get(key(event.batch_id))
                if tracked and tracked.job.name in self._jobs and event.name in ("", tracked.job.name):
                    self._note(tracked, event, changes)
        if not self._jobs:
            self.fault = ""
        elif self._is_poll_due(events is not None):
            self._poll(changes)
        return changes

    def last_seen(self) -> dict[str, Status]:
        """By name, the state and the reason with which each job was last listed."""
        return {name: Status(each.state, reason=each.reason) for name, each in self._jobs.items()}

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
        cycles = _CYCLES_ON_EVENTS if has_events and not in_doubt else 1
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
                self._note(tracked, status, changes)
        self._adopted = False
        self._polled_at = self._clock()

    def _note(self, tracked: _Tracked, status: Status, changes: list[tuple[JobRef, Status]]) -> None:
        tracked.misses = tracked.misses + 1 if status.state is State.MISSING else 0
        if 0 < tracked.misses < _MISSES:
            return
        tracked.reason = status.reason
        found = bool(status.batch_id and not tracked.job.batch_id)
        if found:
            tracked.job = replace(tracked.job, batch_id=status.batch_id)
        if found or status.state is not tracked.state:
            tracked.state = status.state
            changes.append((tracked.job, status))
        if status.state in (State.ENDED, State.MISSING):
            del self._jobs[tracked.job.name]
