"""The attempts that a pilot holds, and which of them gets a slot."""

from __future__ import annotations

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from dirac_wms.pilot.attempt import Attempt
from dirac_wms.pilot.slots import Slots
from dirac_wms.wire.messages import Assignment, AttemptId, Resources

# Work taken ahead that has waited this long would do better elsewhere.
HAND_BACK_SECONDS = 3.0


class Roster:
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
        # The unstarted ones whose owners had no other here. They needn't wait for what others have ahead.
        self._newcomers: dict[AttemptId, Attempt] = {}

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
        self._open_by_owner[attempt.job.get("owner", "")] -= 1
        self._newcomers.pop(attempt.id, None)
        self.unstarted.pop(attempt.id, None)
        self._staged.pop(attempt.id, None)
        self._slots.release(attempt.job, attempt.gpus)
        if attempt.gpus is not None:
            self._stalled = False

    def forget(self, attempt: AttemptId) -> None:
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
