"""A submission's deadlines. Jobs fail if they haven't started by its MaxWaitTime or ExpiryTime, and whatever
is left at its Deadline is killed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import Phase, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, jobs
from dirac_wms.db.tables.deadline_and_mark_tables import cutoffs, deadlines
from dirac_wms.services.jobdb.families import Family
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.records import iso_time

_CHUNK = 250
_UNSTARTED = frozenset({State.READY, State.WAITING, State.QUEUED, State.RESCHEDULED, State.HELD})
_DUE = sa.select(deadlines).where(deadlines.c.due_at <= sa.bindparam("now")).limit(_CHUNK)
_THESE = deadlines.c.job_id.in_(KEYS)
_DROP = deadlines.delete().where(_THESE)
_STARTED = sa.select(attempts.c.job_id).where(attempts.c.job_id.in_(KEYS), attempts.c.started_at.is_not(None))
_OVERDUE = (
    sa.select(cutoffs.c.job_id, jobs.c.state)
    .outerjoin(jobs, jobs.c.id == cutoffs.c.job_id)
    .where(cutoffs.c.due_at <= sa.bindparam("now"))
    .limit(_CHUNK)
)
_DROP_CUTOFFS = cutoffs.delete().where(cutoffs.c.job_id.in_(KEYS))


def set_deadlines(tx: Transaction, job_id: int, description: jdl.Description, is_copy: bool) -> None:
    """One that has passed is refused, except for the copy of an archived job, which is meant to run."""
    for attribute, time in (("ExpiryTime", description.expiry_time), ("Deadline", description.deadline)):
        if time and time <= tx.now and not is_copy:
            raise BadInput(f"{attribute} is {iso_time(time)}, which has passed")
    limits = [(tx.now + description.max_wait_seconds, "MaxWaitTime")] if description.max_wait_seconds else []
    if description.expiry_time > tx.now:
        limits.append((description.expiry_time, "ExpiryTime"))
    if limits:
        due_at, attribute = min(limits)
        tx.insert_row(deadlines, job_id=job_id, due_at=due_at, attribute=attribute, position=0)
    if description.deadline > tx.now:
        tx.insert_row(cutoffs, job_id=job_id, due_at=description.deadline)


class LastStart(NamedTuple):
    """The moment after which a submission's jobs start only if their owner reschedules them."""

    time: float
    attribute: str


NO_LIMIT = LastStart(math.inf, "")


def last_start(description: jdl.Description, submitted_at: float) -> LastStart:
    """A limit that had passed at submission, as for the copy of an archived job, doesn't count."""
    limits = (
        LastStart(description.deadline, "Deadline"),
        LastStart(description.expiry_time, "ExpiryTime"),
        LastStart(submitted_at + description.max_wait_seconds, "MaxWaitTime"),
    )
    return min((limit for limit in limits if limit.time > submitted_at), default=NO_LIMIT)


def kill_overdue(db: JobDb, kill: Callable[[tuple[int, ...]], object]) -> bool:
    """Has a batch of submissions killed whose Deadline has come, and says whether there may be more."""
    rows = db.read(lambda tx: tx.rows(_OVERDUE, now=tx.now))
    if unfinished := sorted(row.job_id for row in rows if row.state and row.state not in FINAL):
        kill(tuple(unfinished))
    if rows:
        db.write(lambda tx: tx.change_in(_DROP_CUTOFFS, [row.job_id for row in rows]))
    return bool(rows)


class Expiry:
    """Fails the jobs that haven't started by their MaxWaitTime or ExpiryTime."""

    def __init__(self, db: JobDb) -> None:
        self._db = db

    def run_once(self) -> bool:
        def read(tx: Transaction) -> tuple[dict[int, Any], dict[int, Progress]]:
            due = {row.job_id: row for row in tx.rows(_DUE, now=tx.now)}
            return due, load_progress(tx, list(due))

        due, parents = self._db.read(read)
        unsplit = [p.job_id for p in parents.values() if not _may_have_subjobs_waiting(p)]
        for parent_id in unsplit:
            self._db.change(lambda ledger: _expire_unsplit(ledger, due[parent_id]))  # noqa: B023
        # A parent that is being split is followed as its subjobs appear.
        sizes = dict.fromkeys(due.keys() - parents.keys(), 1) | {
            parent.job_id: parent.total + 1 for parent in parents.values() if parent.job_id not in unsplit
        }
        reached, ids = {}, list[int]()
        for job_id in sorted(sizes, key=lambda job_id: sizes[job_id] - due[job_id].position):
            parent, done = parents.get(job_id), due[job_id].position
            family = Family(job_id, parent.first_id if parent else 0, sizes[job_id])
            made = parent.created if parent and parent.phase is not Phase.SPLIT else family.size
            if members := family.members(done, min(_CHUNK - len(ids), made - done)):
                reached[job_id] = done + len(members)
                ids += members

        def expire(ledger: Ledger) -> None:
            _expire_jobs(ledger, [job_id for job_id in ids if job_id not in parents], due)
            ledger.exclude_others()
            over = {job_id for job_id, count in reached.items() if count == sizes[job_id]}
            ledger.tx.change_in(_DROP, list(over))
            for job_id in reached.keys() - over:
                ledger.tx.change_in(deadlines.update().where(_THESE), [job_id], position=reached[job_id])

        if ids:
            self._db.change(expire)
        return bool(ids or unsplit)


def _may_have_subjobs_waiting(parent: Progress) -> bool:
    is_under_way = parent.is_splitting or parent.phase in (Phase.OPEN, Phase.SPLIT)
    return is_under_way or parent.finished < parent.created


def _reason(deadline: Any) -> str:
    return f"Expired: it had not started when its {deadline.attribute} ran out"


def _expire_jobs(ledger: Ledger, ids: list[int], due: dict[int, Any]) -> None:
    unstarted = [job for job in ledger.lock(ids).values() if job.state in _UNSTARTED]
    started = {row.job_id for row in ledger.tx.rows_in(_STARTED, [job.id for job in unstarted])}
    for job in unstarted:
        # A merge can't start sooner, and should not throw away the work that was done in time.
        if job.id not in started and (job.state is State.HELD or not job.is_merge):
            reason = _reason(due[job.root_id])
            if job.state in LEASED:
                ledger.close_attempt(job, Outcome.STOPPED, reason)
            ledger.move(job, State.FAILED, reason, Source.JOB_MONITOR)


def _expire_unsplit(ledger: Ledger, deadline: Any) -> None:
    def refuse(progress: Progress) -> None:
        progress.phase, progress.blocker = Phase.REFUSED, _reason(deadline)

    ledger.exclude_others()
    tx = ledger.tx
    progress = load_progress(tx, [deadline.job_id]).get(deadline.job_id)
    if progress and _may_have_subjobs_waiting(progress):
        return
    tx.change_in(_DROP, [deadline.job_id])
    if progress and (parent := Job.from_row(tx.row(SELECT_JOBS, keys=[deadline.job_id]))).state not in FINAL:
        ledger.watch(parent, ())
        ledger.edit_parent(parent.id, refuse)
