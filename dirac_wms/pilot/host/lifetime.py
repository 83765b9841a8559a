"""How long a pilot lives, when it stops starting jobs, and how long it waits for one."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping

from dirac_wms.pilot.common.config import LEAVE_WITHIN_SECONDS, PilotConfig
from dirac_wms.wire.checkpoints import saving_seconds
from dirac_wms.wire.messages import Assignment, Attribute
from dirac_wms.wire.startup import JOB_MAX_TIME, LIFETIMES, MAX_IDLE, MAX_WALLTIME

log = logging.getLogger(__name__)

RETIRED = "The pilot has retired"
# What a pilot with no limit advertises, so that a policy's arithmetic stays defined.
_NEVER = 2**31 - 1
# Batch systems round their limits, and some send a warning signal a little before.
_BATCH_MARGIN_SECONDS = 30
# Two readings of one deadline may differ by this much.
_SAME_DEADLINE_SECONDS = 5


class Lifetime:
    """Its moments are on the monotonic clock, and may be infinite. Make it as the pilot starts."""

    def __init__(self, config: PilotConfig) -> None:
        self._began, self._began_epoch = time.monotonic(), int(time.time())
        self._own_seconds = config.lifetime_seconds or math.inf
        self._batch_seconds = self._batch_end = math.inf
        self._job_seconds = config.job_max_seconds
        self.idle_seconds = config.max_idle_seconds

    @property
    def _wall_seconds(self) -> float:
        return min(self._own_seconds, self._batch_seconds)

    @property
    def leave_at(self) -> float:
        """Early enough to be gone by GLIDEIN_ToDie."""
        return self._began + self._wall_seconds - min(LEAVE_WITHIN_SECONDS, self._wall_seconds / 10)

    @property
    def save_at(self) -> float:
        """When payloads that make checkpoints are to save their last one."""
        return self.leave_at - saving_seconds(self._wall_seconds)

    @property
    def retire_at(self) -> float:
        return min(self.leave_at, self._began + self._wall_seconds - self._job_seconds)

    def heed_batch_system(self, seconds_left: float, source: str) -> bool:
        """In place of its last deadline, which may have been earlier or later. Returns whether it differs."""
        end = time.monotonic() + seconds_left
        if end == self._batch_end or abs(end - self._batch_end) < _SAME_DEADLINE_SECONDS:
            return False
        log.info("%s", f"{seconds_left:.0f} s are left, by {source}" if source else "The deadline has gone")
        margin = min(_BATCH_MARGIN_SECONDS, max(0.0, seconds_left) / 10)
        self._batch_end, self._batch_seconds = end, max(0.0, end - margin - self._began)
        return True

    def heed(self, attributes: Mapping[str, Attribute]) -> None:
        """They can shorten its life, but not lengthen it. Raises ValueError for what can't work."""
        known = {name.lower(): value for name, value in attributes.items()}
        given: dict[str, float] = {}
        for name in LIFETIMES:
            if (value := known.get(name.lower())) is not None:
                if isinstance(value, (bool, str, list)) or not 0 <= value <= _NEVER:
                    raise ValueError(f"{name} must be a number of seconds, not {str(value)[:100]!r}")
                given[name] = value
        self._own_seconds = min(self._own_seconds, given.get(MAX_WALLTIME) or math.inf)
        self.idle_seconds = given.get(MAX_IDLE, self.idle_seconds)
        job_seconds = given.get(JOB_MAX_TIME, self._job_seconds)
        self._job_seconds = job_seconds if job_seconds < self._wall_seconds else 0
        if job_seconds >= self._wall_seconds:
            raise ValueError(
                f"{JOB_MAX_TIME} is {job_seconds:.0f} s and the pilot has only {self._wall_seconds:.0f},"
                " so it would retire at once"
            )

    def attributes(self) -> dict[str, Attribute]:
        wall, job = int(min(self._wall_seconds, _NEVER - self._began_epoch)), int(self._job_seconds)
        return {
            MAX_WALLTIME: wall,
            JOB_MAX_TIME: job,
            MAX_IDLE: int(min(self.idle_seconds, _NEVER)),
            "GLIDEIN_ToDie": self._began_epoch + wall,
            "GLIDEIN_ToRetire": self._began_epoch + wall - job,
        }

    def objection(self, job: Assignment) -> str:
        """Why this job may not start now. The server's reckoning is as old as the call that it answers."""
        if self._wall_seconds == math.inf:
            return ""
        now = time.monotonic()
        if now >= self.retire_at:
            return RETIRED
        if "checkpoint" in job:
            return "The pilot has no time left for a checkpoint" if now >= self.save_at else ""
        if now + (job.get("wall_seconds") or job.get("expected_seconds", 0)) > self.leave_at:
            return "The pilot has less time left than the job needs"
        return ""
