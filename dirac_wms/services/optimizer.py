"""The Optimizer: puts each job that has all it needs into its grid queue, and says what the others lack."""

import logging
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, Unavailable
from dirac_wms.core.progress import Intent
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import State
from dirac_wms.db.tables import jobs
from dirac_wms.services.data import pins
from dirac_wms.services.data.listing import OutputLister, claim_again
from dirac_wms.services.data.naming import Batch
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.parents import load_progress
from dirac_wms.services.queues import GridQueues, QueueKey
from dirac_wms.services.readiness import Finding, Readiness, Wants, examine, refusal
from dirac_wms.services.sorting import Sorter

log = logging.getLogger(__name__)

WAITING_FOR_A_PILOT = "Waiting for a pilot that fits"
# A batch ends at this much work, where an independent job is 1 and each look or file is more.
_BATCH = 500
_LOOK = 5
_DUE = sa.select(jobs).where(jobs.c.due_at <= sa.bindparam("now")).order_by(jobs.c.due_at).limit(_BATCH)
_GO = Finding(State.WAITING)


@dataclass(slots=True)
class _Case:
    """A job as it was read, and what was found about it before any lock was taken."""

    job: Job
    wants: Wants
    needs: Needs
    finding: Finding | None
    outputs: Batch | None = None  # to be claimed again

    def queue_key(self, finding: Finding) -> QueueKey:
        needs = replace(self.needs, storage=finding.storage) if finding.storage else self.needs
        return QueueKey(self.job.owner, self.job.owner_group, needs)


class Optimizer:
    def __init__(
        self, db: JobDb, queues: GridQueues, readiness: Readiness, sorter: Sorter, lister: OutputLister
    ) -> None:
        self._lister = lister
        self._sorter = sorter
        self._db = db
        self._queues = queues
        self._readiness = readiness

    def run_once(self) -> bool:
        """Takes up one batch of jobs, and says whether more may be due."""
        cases, work = [], 0.0
        for row in self._db.read(lambda tx: tx.rows(_DUE, now=tx.now)):
            cases.append(case := self._study(Job.from_row(row)))
            work += _LOOK + case.wants.size / 10 if case.wants else 1
            if work >= _BATCH:
                break
        if not cases:
            return False
        going = (
            (case, case.finding) for case in cases if case.finding and case.finding.state is State.WAITING
        )
        queue_ids = self._queues.ensure(case.queue_key(finding) for case, finding in going)
        return self._db.change(lambda ledger: _decide(ledger, cases, queue_ids)) or work >= _BATCH

    def _study(self, job: Job) -> _Case:
        try:
            is_retry = job.state is State.RESCHEDULED and job.attempts > 0
            needs = self._sorter.needs_for_retry(job) if is_retry else self._sorter.needs(job)
            wants = self._readiness.wants(job)
            outputs = self._lister.of_job(job) if job.state is State.RESCHEDULED else None
        except (BadInput, NotPermitted) as error:
            return _Case(job, Wants(), Needs(), refusal(error))
        except Unavailable:
            raise
        except Exception:
            # It would stay at the front, and keep every other job out of the queues.
            log.exception("job %d can't be examined", job.id)
            return _Case(
                job, Wants(), Needs(), Finding(State.FAILED, "The server failed on this job: see its log")
            )
        finding = self._db.read(lambda tx: examine(tx, job, wants)) if wants else _GO
        return _Case(job, wants, needs, finding, outputs)


def _decide(ledger: Ledger, cases: list[_Case], queue_ids: dict[QueueKey, int]) -> bool:
    """Says whether a job was left due, because things had changed since it was studied."""
    locked, again = ledger.lock(case.job.id for case in cases), False
    # A release must either come after this transaction, or be seen by it.
    if any(case.wants or (case.job.parent_id and case.job.state is State.RESCHEDULED) for case in cases):
        ledger.exclude_others()
    parents = load_progress(ledger.tx, list({job.parent_id for job in locked.values() if job.parent_id}))
    pinned = set()
    for case in cases:
        job, parent = locked[case.job.id], parents.get(case.job.parent_id)
        if job != case.job:
            continue
        if job.state is State.RESCHEDULED and parent and parent.intent is Intent.HOLD:
            ledger.move(job, State.HELD, parent.reason, Source.OPTIMIZER)
            continue
        finding = examine(ledger.tx, job, case.wants) if case.wants else case.finding
        finding = _claim_outputs(ledger, job, case.outputs) or finding
        queue_id = queue_ids.get(case.queue_key(finding), 0) if finding else 0
        if finding and (queue_id or finding.state is not State.WAITING):
            _apply(ledger, job, finding, queue_id)
            if finding.state is State.WAITING and case.wants.must_be_pinned(job):
                pinned.add(job.root_id)
        else:
            again = True
    if pinned:
        pins.pin(ledger.tx, pinned, pins.present_version(ledger.tx))
    return again


def _claim_outputs(ledger: Ledger, job: Job, outputs: Batch | None) -> Finding | None:
    try:
        if outputs:
            claim_again(ledger, job, outputs)
    except Conflict as error:
        return refusal(error)
    return None


def _apply(ledger: Ledger, job: Job, finding: Finding, queue_id: int) -> None:
    source = Source.OPTIMIZER if finding.state is State.WAITING else Source.CHECKER
    if job.state is State.RESCHEDULED:
        ledger.move(job, State.READY, "Ready for another attempt", Source.OPTIMIZER)
    if job.state is State.WAITING and (finding.state, queue_id) != (job.state, job.queue_id):
        ledger.move(job, State.READY, "The replicas of its input have changed", source)
    if finding.state is not job.state:
        job.queue_id = queue_id
        ledger.move(job, finding.state, finding.reason or WAITING_FOR_A_PILOT, source)
    elif finding.reason and finding.reason != job.minor_status:
        ledger.note(job, finding.reason, source)
    job.due_at = finding.until
    ledger.save(job)
    if finding.subjects or finding.wakes or job.watching:
        finding.watch(ledger, job)
