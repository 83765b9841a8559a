"""Raises the memory or time limit that stopped a job, for it and for its siblings that haven't started.

A job with no WallTime that a pilot's end stopped gets a pilot with more time.
"""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Phase
from dirac_wms.core.errors import BadInput
from dirac_wms.core.learning import GROWING, OUTLASTS_EVERY_PILOT, PILOT_TIME, grown
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.pilot_sizes import step_up
from dirac_wms.core.states import FINAL, LEASED
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.policy_tables import lessons
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import GridQueues, Queue
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import pilot_for, recent_ces
from dirac_wms.services.matching.resources import Resource, Room
from dirac_wms.services.optimizer.queue_assignment import CHUNK, QueueAssigner

# A job that asked for all of a pilot's time would find no pilot young enough.
_SHARE_OF_A_LIFE = 0.9
# Pilots of one CE differ a little in their time.
_WORTH_ANOTHER_ATTEMPT = 1.05
_THIS = sa.and_(
    lessons.c.job_id == sa.bindparam("parent"),
    lessons.c.resource == sa.bindparam("limit"),
    lessons.c.asked == sa.bindparam("before"),
)
_PENDING = sa.select(lessons).where(lessons.c.pending == sa.true()).limit(20)
_SUBJOBS = sa.select(jobs).where(jobs.c.id >= sa.bindparam("first"), jobs.c.id < sa.bindparam("end"))


class Growth:
    """For one transaction."""

    def __init__(self, tx: Transaction, queues: GridQueues, match: Filter, default_factor: int) -> None:
        self._tx = tx
        self._queues = queues
        self._match = match
        self._default_factor = default_factor
        self._offered = cache(partial(recent_ces, tx))

    def grow(self, job: Job, limit: str, peak_mb: float, sender: Resource | None) -> str:
        """Raises the limit that stopped the job, and says to what. Empty if it can have no more."""
        queue = self._queues.load(self._tx, [job.queue_id])[job.queue_id]
        name, unit = GROWING[limit]
        current = getattr(queue.needs, name)
        asked = job.learning.asked(limit, current)
        most = float(asked * (queue.needs.limit_growth or self._default_factor))
        if limit == "memory" or (limit == "wall" and not queue.needs.checkpoints):
            rooms = self._rooms(queue, sender)
            sizes = (r.memory_mb if limit == "memory" else r.seconds * _SHARE_OF_A_LIFE for r in rooms)
            most = min(most, max(sizes, default=0))
        if not (current and (raised := grown(current, peak_mb if limit == "memory" else current, most))):
            return ""
        job.learning = job.learning.raising(limit, asked, raised)
        if job.parent_id and not job.is_merge:
            self._tell_siblings(job.parent_id, limit, asked, raised)
        return f"{raised} {unit}"

    def outlast(self, job: Job, seconds: float, sender: Resource) -> tuple[int, str]:
        """The pilot's time ran out after the job had run for so long.

        Returns the time that its next pilot must have left, or why to hold it. With a WallTime or
        checkpoints, neither.
        """
        queue = self._queues.load(self._tx, [job.queue_id])[job.queue_id]
        needs = queue.needs
        if needs.wall_seconds or needs.checkpoints:
            return 0, ""
        had = needs.expected_seconds if needs.time_is_computed else 0
        longest = max(room.seconds for room in self._rooms(queue, sender))
        most = min(longest * _SHARE_OF_A_LIFE, QUANTITY)
        if most <= max(seconds, had * _WORTH_ANOTHER_ATTEMPT):
            # So that it starts afresh when it is released.
            job.learning = job.learning.forgetting(PILOT_TIME)
            return 0, f"{OUTLASTS_EVERY_PILOT}: no CE that takes it gives a job more than {longest:.0f} s"
        # Rounded, so that the jobs of a campaign share a few grid queues.
        wanted = max(step_up(math.ceil(2 * max(seconds, had, 1))), needs.expected_seconds)
        asked = job.learning.asked(PILOT_TIME, needs.expected_seconds)
        job.learning = job.learning.raising(PILOT_TIME, asked, raised := math.ceil(min(wanted, most)))
        return raised, ""

    def _rooms(self, queue: Queue, sender: Resource | None) -> list[Room]:
        fitting = [
            replace(ce.total, seconds=pilot_for(queue.needs, ce).total.seconds)
            for ce in self._offered()
            if not self._match.refusal(queue, ce, ce.total)
        ]
        if sender:
            fitting.append(replace(sender.total, seconds=sender.longest_job_seconds))
        return fitting

    def _tell_siblings(self, parent_id: int, limit: str, asked: int, raised: int) -> None:
        which = {"parent": parent_id, "limit": limit, "before": asked}
        row = self._tx.row(sa.select(lessons).where(_THIS), **which)
        if not row:
            self._tx.insert_row(
                lessons, job_id=parent_id, resource=limit, asked=asked, raised=raised, taught=0, pending=True
            )
        elif raised > row.raised:
            self._tx.execute(lessons.update().where(_THIS), raised=raised, taught=0, pending=True, **which)


class SiblingLimits:
    """A background duty. It goes through a parent's subjobs in the order in which they would start."""

    def __init__(self, db: JobDb, queue_assigner: QueueAssigner) -> None:
        self._db = db
        self._queue_assigner = queue_assigner

    def run_once(self) -> bool:
        return any([self._raise_limits(increase) for increase in self._db.read(lambda tx: tx.rows(_PENDING))])  # noqa: C419

    def _raise_limits(self, increase: Any) -> bool:
        def read(tx: Transaction) -> tuple[list[Job], int, bool]:
            parent = load_progress(tx, [increase.job_id]).get(increase.job_id)
            if not parent:
                return [], increase.taught, False
            end = min(increase.taught + CHUNK, parent.created, parent.leaves)
            rows = tx.rows(_SUBJOBS, first=parent.first_id + increase.taught, end=parent.first_id + end)
            more = end < min(parent.created, parent.leaves) or parent.phase is Phase.SPLITTING
            return list(map(Job.from_row, rows)), end, more

        def with_raised_limit(job: Job) -> Job:
            raised = replace(job)
            raised.learning = job.learning.raising(increase.resource, increase.asked, increase.raised)
            return raised

        seen, end, more = self._db.read(read)
        note = f"It will get {increase.raised} {GROWING[increase.resource][1]}, because a sibling needed more"
        too_low = [job for job in seen if self._asks_for_less(job, increase)]
        if too_low and not self._queue_assigner.resort(too_low, with_raised_limit, note):
            return True
        unchanged = lessons.update().where(_THIS, lessons.c.raised == increase.raised)
        which = {"parent": increase.job_id, "limit": increase.resource, "before": increase.asked}
        self._db.write(lambda tx: tx.execute(unchanged, taught=end, pending=more, **which))
        return more and bool(seen)

    def _asks_for_less(self, job: Job, increase: Any) -> bool:
        if job.state in FINAL or job.state in LEASED:
            return False
        try:
            current = getattr(self._queue_assigner.needs(job), GROWING[increase.resource][0])
        except BadInput:
            return False
        return bool(
            job.learning.asked(increase.resource, current) == increase.asked and current < increase.raised
        )
