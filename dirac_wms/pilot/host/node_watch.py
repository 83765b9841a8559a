"""Reads again, while the pilot runs, what can change: its deadline, and whether its scratch folder works."""

from __future__ import annotations

import logging
from collections.abc import Callable

from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.host import scratch_faults
from dirac_wms.pilot.host.deadlines import Deadlines
from dirac_wms.pilot.host.lifetime import Lifetime
from dirac_wms.wire.messages import Assignment

log = logging.getLogger(__name__)

_USUAL_SECONDS = 10.0
_FAULTY_SECONDS = 1.0


class NodeWatch:
    """`on_spawn` is told of each program that it runs, from any thread."""

    def __init__(
        self,
        loop: Loop,
        scratch: str,
        lifetime: Lifetime,
        deadlines: Deadlines | None,
        on_spawn: Callable[[int], object],
        on_change: Callable[[], object],
    ) -> None:
        self.scratch_fault = ""
        self._loop = loop
        self._scratch = scratch
        self._lifetime = lifetime
        self._deadlines = deadlines
        self._on_spawn = on_spawn
        self._on_change = on_change
        self._timer: Timer | None = loop.after(_USUAL_SECONDS, self._look)  # None during a look

    def objection(self, job: Assignment) -> str:
        """Why this job may not start now."""
        if self._deadlines and self._deadlines.has_features and job.get("wall_seconds"):
            self._heed_deadline()
        return self.scratch_fault or self._lifetime.objection(job)

    def note_scratch(self, fault: str) -> None:
        if fault != self.scratch_fault:
            log.warning("%s", fault or "The scratch folder works again")
            self.scratch_fault = fault
            self._on_change()
            if self._timer:
                self._plan_a_look()

    def _look(self) -> None:
        self._timer, known = None, self.scratch_fault

        def read() -> str:
            if self._deadlines:
                self._deadlines.refresh(self._on_spawn)
            return (scratch_faults.by_trying if known else scratch_faults.of_mount)(self._scratch)

        def note(fault: str) -> None:
            # A job may have met a fault since.
            if self.scratch_fault == known:
                self.note_scratch(fault)
            self._heed_deadline()
            self._plan_a_look()

        self._loop.in_background(read, note, lambda _: self._plan_a_look())

    def _plan_a_look(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.after(_FAULTY_SECONDS if self.scratch_fault else _USUAL_SECONDS, self._look)

    def _heed_deadline(self) -> None:
        if self._deadlines and self._lifetime.heed_batch_system(*self._deadlines.earliest()):
            self._on_change()
