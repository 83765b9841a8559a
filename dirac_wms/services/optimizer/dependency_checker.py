"""The Dependency Checker: sends a job back to the Optimizer when something that it waits for has changed."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import JobKind, Phase, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import Pacer, give_way
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import jobs, progress, waits
from dirac_wms.services.jobdb.deadlines import NO_LIMIT, LastStart, last_start
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions
from dirac_wms.services.jobdb.families import confirm_unsealed, sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.merges import reset_merges_above
from dirac_wms.services.jobdb.parents import load_progress

_BATCH = 500
# A check costs time for each subject, so a job with thousands lets their changes gather.
_SECONDS_A_SUBJECT = 0.0002
_FEW_SUBJECTS = 100
# A job that the Optimizer is checking keeps its mark, since that check may have missed the change.
_DUE = (
    sa.select(waits.c.job_id, *jobs.c["kind", "state", "parent_id", "submitted_at", "owner"])
    .join(jobs, jobs.c.id == waits.c.job_id)
    .outerjoin(progress, progress.c.job_id == waits.c.job_id)
    .where(waits.c.due == sa.true(), jobs.c.due_at.is_(None))
    .where(sa.func.coalesce(progress.c.phase, "") != Phase.CHECK.value)
    # The File Intake reads the marks of these.
    .where((sa.func.coalesce(progress.c.phase, "") != Phase.OPEN.value) | progress.c.files_taken.is_(None))
)
_DUE_OF_OTHERS = _DUE.where(jobs.c.owner.not_in(KEYS)).limit(_BATCH)
_SUBJECTS = (
    sa.select(waits.c.job_id, sa.func.count()).where(waits.c.job_id.in_(KEYS)).group_by(waits.c.job_id)
)
_NOTED = waits.update().where(waits.c.job_id.in_(KEYS), waits.c.due == sa.true()).values(due=False)


class DependencyChecker:
    """A job that failed for want of another comes back when that is rescheduled, unless its time is up."""

    def __init__(self, db: JobDb, descriptions: Descriptions, pacer: Pacer) -> None:
        self._pacer = pacer
        self._db = db
        self._descriptions = descriptions

    def run_once(self) -> bool | float:
        """Takes up a batch for each owner who isn't behind. Says whether more may be due, or when."""
        seen: dict[str, float] = {}  # by owner, the seconds until their next batch
        while rows := self._db.read(lambda tx: tx.rows(_DUE_OF_OTHERS, keys=list(seen))):  # noqa: B023
            lines = defaultdict[str, dict[int, Any]](dict)
            for row in rows:
                lines[row.owner][row.job_id] = row
            seen |= {
                owner: self._pacer.delay(owner) or self._take_up(owner, due) for owner, due in lines.items()
            }
            if len(rows) < _BATCH:
                break
        return bool(seen) and (min(seen.values()) or True)

    def catch_up(self, caller: Caller, seconds: float) -> None:
        """Does what is due of the caller's own jobs, at their cost and for at most so long."""
        query = (_DUE if caller.is_operator else _DUE.where(jobs.c.owner == caller.owner)).limit(_BATCH)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (rows := self._db.read(lambda tx: tx.rows(query))):
            time.sleep(self._take_up(caller.owner, {row.job_id: row for row in rows}))
            give_way()

    def _take_up(self, owner: str, due: Mapping[int, Any]) -> float:
        with self._pacer.charging(owner):
            failed = [row for row in due.values() if row.state == State.FAILED]
            ready = [row for row in failed if self._descriptions.is_ready(row.parent_id or row.job_id)]
            if len(failed) - len(ready) == len(due):
                return PARSING_POLL_SECONDS
            limits = {row.job_id: self._last_start(row) for row in ready}
            kinds = {job_id: row.kind for job_id, row in due.items()}
            self._db.change(lambda ledger: _wake(ledger, kinds, limits))
        return 0

    def _last_start(self, row: Any) -> LastStart:
        try:
            description = self._descriptions.get(row.parent_id or row.job_id).description
        except (BadInput, LookupError):
            return NO_LIMIT  # it can't run in any case
        return last_start(description, row.submitted_at)


def _wake(ledger: Ledger, kinds: Mapping[int, str], limits: Mapping[int, LastStart]) -> None:
    """A job that has failed since `limits` was made keeps its mark for the next pass."""
    tx, revived, late = ledger.tx, [], []
    locked = ledger.lock(job_id for job_id, kind in kinds.items() if kind != JobKind.PARENT)
    unplanned = [
        job.id
        for job in locked.values()
        if job.due_at is None and (job.state is not State.FAILED or job.id in limits)
    ]
    leaving = sealed(tx, (job.root_id for job in locked.values() if job.state is State.FAILED))
    for job_id, subjects in tx.rows_in(_SUBJECTS, [n for n in unplanned if locked[n].root_id not in leaving]):
        job = locked[job_id]
        if job.state is State.FAILED and tx.now >= limits[job_id].time:
            ledger.note(job, _too_late(job.minor_status, limits[job_id]), Source.CHECKER)
            ledger.watch(job, ())
            late.append(job)
            continue
        if job.state is State.FAILED:
            ledger.move(job, State.RESCHEDULED, "A job that it depends on was rescheduled", Source.CHECKER)
            revived.append(job)
        ledger.make_due(job, tx.now + (subjects * _SECONDS_A_SUBJECT if subjects > _FEW_SUBJECTS else 0))
    reset_merges_above(ledger, revived, Source.CHECKER)
    confirm_unsealed(ledger, [job.root_id for job in (*revived, *late)])
    tx.change_in(_NOTED, [*unplanned, *_wake_parents(ledger, list(kinds.keys() - locked.keys()), limits)])


def _wake_parents(ledger: Ledger, parent_ids: list[int], limits: Mapping[int, LastStart]) -> list[int]:
    """Returns those that it has dealt with."""
    ledger.exclude_others()
    tx = ledger.tx
    resting = {
        parent.job_id: parent
        for parent in load_progress(tx, parent_ids).values()
        if parent.phase is not Phase.CHECK and (parent.phase is not Phase.OPEN or parent.files_taken is None)
    }
    rows = tx.rows_in(SELECT_JOBS, list(resting.keys() - sealed(tx, resting)))
    for parent in map(Job.from_row, rows):
        if parent.state is State.FAILED and parent.id not in limits:
            del resting[parent.id]
        elif parent.state is State.FAILED and tx.now >= limits[parent.id].time:
            ledger.watch(parent, ())
            ledger.edit_parent(parent.id, partial(_stay_refused, limits[parent.id]))
        else:
            ledger.edit_parent(parent.id, check_again)
    return list(resting)


def _too_late(cause: str, limit: LastStart) -> str:
    return f"{cause}. That job was rescheduled, but this one's {limit.attribute} had passed"


def _stay_refused(limit: LastStart, parent: Progress) -> None:
    parent.blocker = _too_late(parent.blocker, limit)


def check_again(parent: Progress) -> None:
    if parent.phase in (Phase.BLOCKED, Phase.REFUSED):
        parent.blocker = parent.blocker if parent.phase is Phase.BLOCKED else ""
        parent.phase = Phase.CHECK
