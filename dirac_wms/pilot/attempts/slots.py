"""The attempts that a pilot holds, and how its cores, memory, disk and GPUs are shared among them."""

from __future__ import annotations

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from dirac_wms.pilot.attempts.attempt import Attempt
from dirac_wms.wire.messages import Assignment, AttemptId, Resources

# Work taken ahead that has waited this long would do better elsewhere.
HAND_BACK_SECONDS = 3.0


class Slots:
    """An attempt is promised its share when it arrives, and takes it when it gets a slot."""

    def __init__(self, total: Resources, gpu_names: list[str]) -> None:
        self._unpromised = total.copy()
        self._untaken = total.copy()
        self._gpu_names = gpu_names

    @property
    def idle_cores(self) -> int:
        return self._untaken["cores"]

    def free(self) -> Resources:
        """What is left after every attempt held, never below 0."""
        left = self._unpromised
        return {
            "cores": max(0, left["cores"]),
            "memory_mb": max(0, left["memory_mb"]),
            "disk_mb": max(0, left["disk_mb"]),
            "gpus": max(0, left["gpus"]),
        }

    def promise(self, job: Assignment) -> None:
        _add(self._unpromised, job, -1)

    def fits(self, job: Assignment) -> bool:
        left = self._untaken
        return (
            job["cores"] <= left["cores"]
            and job.get("memory_mb", 0) <= left["memory_mb"]
            and job.get("disk_mb", 0) <= left["disk_mb"]
            and job.get("gpus", 0) <= left["gpus"]
        )

    def take(self, job: Assignment) -> list[str]:
        """Returns the GPUs that are now this job's alone."""
        _add(self._untaken, job, -1)
        return [self._gpu_names.pop(0) for _ in range(job.get("gpus", 0))]

    def release(self, job: Assignment, gpus: list[str] | None) -> None:
        """`gpus` is what `take` returned, or None if the job never took its share."""
        _add(self._unpromised, job, 1)
        if gpus is not None:
            _add(self._untaken, job, 1)
            self._gpu_names += gpus


def _add(amounts: Resources, job: Assignment, sign: int) -> None:
    amounts["cores"] += sign * job["cores"]
    amounts["memory_mb"] += sign * job.get("memory_mb", 0)
    amounts["disk_mb"] += sign * job.get("disk_mb", 0)
    amounts["gpus"] += sign * job.get("gpus", 0)


class HeldAttempts:
    """An attempt is held from its assignment until its last report is acknowledged."""

    def __init__(self, slots: Slots, objection: Callable[[Assignment], str]) -> None:
        """`objection` says why a job may not start now, or nothing."""
        self._objection = objection
        self.held: dict[AttemptId, Attempt] = {}
        self.stopping: set[AttemptId] = set()
        self.unstarted: OrderedDict[AttemptId, Attempt] = OrderedDict()
        self.open = 0  # those that haven't ended
        self._slots = slots
        self._staged: dict[AttemptId, Attempt] = {}
        self._stalled = False
        self._open_by_owner: Counter[str] = Counter()
        # Unstarted attempts whose owners had no other here. They start before other owners' backlog.
        self._newcomers: dict[AttemptId, Attempt] = {}
        # Attempts that ended as their owners' last here. Their reports are sent without waiting for more.
        self.awaited: set[AttemptId] = set()

    def add(self, attempt: Attempt) -> None:
        self.held[attempt.id] = self.unstarted[attempt.id] = attempt
        self.open += 1
        owner = attempt.job.get("owner", "")
        if not self._open_by_owner[owner]:
            self._newcomers[attempt.id] = attempt
        self._open_by_owner[owner] += 1
        self._slots.promise(attempt.job)

    def staged(self, attempt: Attempt) -> None:
        self._staged[attempt.id] = attempt

    def ended(self, attempt: Attempt) -> None:
        self.open -= 1
        owner = attempt.job.get("owner", "")
        self._open_by_owner[owner] -= 1
        if not self._open_by_owner[owner]:
            self.awaited.add(attempt.id)
        self._newcomers.pop(attempt.id, None)
        self.unstarted.pop(attempt.id, None)
        self._staged.pop(attempt.id, None)
        self._slots.release(attempt.job, attempt.gpus)
        if attempt.gpus is not None:
            self._stalled = False

    def forget(self, attempt: AttemptId) -> None:
        self.awaited.discard(attempt)
        del self.held[attempt]
        self.stopping.discard(attempt)

    def offer(self) -> Resources | None:
        """What to ask work for. None after a hand-back, while more work would only be handed back too."""
        return None if self._stalled and not self._slots.idle_cores else self._slots.free()

    def hand_back_overdue(self) -> float | None:
        """Returns when this should be called again, if ever."""
        now = time.monotonic()
        while self.unstarted:
            oldest = next(iter(self.unstarted.values()))
            if now < oldest.received_at + HAND_BACK_SECONDS:
                return oldest.received_at + HAND_BACK_SECONDS
            oldest.evict("No slot came free in time")
            self._stalled = True
        return None

    def fill_slots(self) -> None:
        """Starts what fits: newcomers, and then the oldest first."""
        while True:
            if self._staged:
                staged = self._staged.pop(next(iter(self._staged)))
                # Its inputs may have taken long, so this is asked at the last moment.
                if reason := self._objection(staged.job):
                    staged.evict(reason)
                else:
                    staged.start()
                continue
            if self._slots.idle_cores <= 0:
                return
            line = itertools.chain(self._newcomers.values(), self.unstarted.values())
            attempt = next((each for each in line if self._slots.fits(each.job)), None)
            if attempt is None:
                return
            del self.unstarted[attempt.id]
            self._newcomers.pop(attempt.id, None)
            attempt.stage(self._slots.take(attempt.job))
