"""The Optimizer: puts each job that has all it needs into its grid queue, and says what the others lack."""

import logging
import time
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Mending
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, Unavailable
from dirac_wms.core.pacing import Pacer
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import jobs
from dirac_wms.services.common.steps import Steps, in_slices
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.output_names.naming import Batch
from dirac_wms.services.data.output_names.output_listing import OutputLister, claim_again
from dirac_wms.services.data.redone import withdrawal
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import GridQueues, QueueKey
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.optimizer.queue_quota import CROWDED, QueueQuota
from dirac_wms.services.optimizer.readiness import Finding, Readiness, Wants, examine, refusal

log = logging.getLogger(__name__)

WAITING_FOR_A_PILOT = "Waiting for a pilot that fits"
# A batch ends at this much work, where an independent job is 1 and each check or file is more.
_BATCH = 500
_CHECK_COST = 5
_DUE = sa.select(jobs).where(jobs.c.due_at <= sa.bindparam("now")).order_by(jobs.c.due_at).limit(_BATCH)
_DUE_OF_OTHERS = _DUE.where(jobs.c.owner.not_in(KEYS))
# That reads past every due job of the owners in front, so it gets only this part of the time.
_SEARCH_SHARE = 0.2
# Of `pace`, for one unit of work.
_STEPS = 20
_GO = Finding(State.WAITING)
_PARKED = Finding(State.READY, "Waiting for all results of the old version to be taken back")


@dataclass(slots=True)
class _Case:
    """A job as it was read, and what was found about it before any lock was taken."""

    job: Job
    wants: Wants
    needs: Needs
    finding: Finding | None
    outputs: Batch | None = None  # to be claimed again
    retry_at: float = 0  # if there is no room for its queue

    def queue_key(self, finding: Finding) -> QueueKey:
        needs = replace(self.needs, storage=finding.storage) if finding.storage else self.needs
        if finding.pilot_level > needs.pilot_level:
            needs = replace(needs, pilot_level=finding.pilot_level)
        return QueueKey(self.job.owner, self.job.owner_group, needs)


class Optimizer:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        queues: GridQueues,
        readiness: Readiness,
        queue_assigner: QueueAssigner,
        lister: OutputLister,
        pacer: Pacer,
    ) -> None:
        self._descriptions = descriptions
        self._pacer = pacer
        self._search_at = 0.0
        self._quota = QueueQuota(db)
        self._lister = lister
        self._queue_assigner = queue_assigner
        self._db = db
        self._queues = queues
        self._readiness = readiness
        self._begun: dict[int, tuple[Job, Generator[None, None, _Case]]] = {}  # unfinished checks, by job

    def run_once(self) -> bool | float:
        """Takes up one batch, in equal parts for each owner. Says whether more may be due, or when."""
        lines, is_all = self._due()
        if is_all and self._begun:
            due = {row.id for line in lines.values() for row in line}
            self._begun = {job_id: begun for job_id, begun in self._begun.items() if job_id in due}
        cases: list[_Case] = []
        waits, shares, more = [] if is_all else [PARSING_POLL_SECONDS], {}, False
        for owner, line in lines.items():
            if delay := self._pacer.delay(owner):
                waits.append(delay)
                continue
            work, busy = 0.0, set[int]()
            with self._pacer.charging(owner) as meter:
                for job in map(Job.from_row, line):
                    if work + meter.steps / _STEPS >= _BATCH / len(lines):
                        more = True
                        break
                    if not self._descriptions.is_ready(job.root_id, job.version):
                        waits.append(PARSING_POLL_SECONDS)
                        continue
                    try:
                        # Its siblings may well be able to use the list of files that it is making.
                        case = None if job.root_id in busy else self._continue_check(job)
                    except NotParsed:
                        waits.append(PARSING_POLL_SECONDS)  # that of a job whose files it reads
                        continue
                    if not case:
                        busy.add(job.root_id)
                        more = True
                        continue
                    cases.append(case)
                    work += _CHECK_COST + case.wants.size / 10 if case.wants else 1
            shares[owner] = work
        if cases:
            with self._pacer.charging(max(shares, key=shares.__getitem__)):
                more |= self._queue(cases) or not is_all
        return more or min(waits, default=False)

    def _due(self) -> tuple[dict[str, list[Any]], bool]:
        """The first rows of each owner, and whether they are all that is due."""
        lines, started = defaultdict(list), time.monotonic()
        rows = self._db.read(lambda tx: tx.rows(_DUE, now=tx.now))
        is_all, may_search = len(rows) < _BATCH, started >= self._search_at
        while True:
            for row in rows:
                lines[row.owner].append(row)
            if len(rows) < _BATCH or not may_search:
                return lines, is_all
            rows = self._db.read(lambda tx: tx.rows(_DUE_OF_OTHERS, now=tx.now, keys=list(lines)))
            self._search_at = started + (time.monotonic() - started) / _SEARCH_SHARE

    def _queue(self, cases: list[_Case]) -> bool:
        going = [
            (case, case.queue_key(case.finding))
            for case in cases
            if case.finding and case.finding.state is State.WAITING
        ]
        if refused := self._quota.refused((case.job, key) for case, key in going):
            now = self._db.read(lambda tx: tx.now)
            for case in (case for case, key in going if key in refused):
                case.retry_at = self._quota.retry_time(case.job.owner, now)
        queue_ids = self._queues.ensure(key for case, key in going if not case.retry_at)
        return self._db.change(lambda ledger: _decide(ledger, cases, queue_ids))

    def _continue_check(self, job: Job) -> _Case | None:
        """None if checking the job takes more passes. If the job has changed meanwhile, it starts afresh."""
        begun = self._begun.pop(job.id, None)
        check = begun[1] if begun and begun[0] == job else in_slices(self._check(job))
        try:
            next(check)
        except StopIteration as end:
            case: _Case = end.value
            return case
        self._begun[job.id] = job, check
        return None

    def _check(self, job: Job) -> Steps[_Case]:
        try:
            is_retry = job.state is State.RESCHEDULED and job.attempts > 0
            needs = self._queue_assigner.needs_for_retry(job) if is_retry else self._queue_assigner.needs(job)
            wants = yield from self._readiness.wants(job)
            # What it writes and covers may depend on which files it goes without.
            is_new = job.state is State.RESCHEDULED or (wants.review and job.learning.withdrawn)
            outputs = (yield from self._lister.of_job(job)) if is_new else None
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
    """Says whether a job was left due, because things had changed since it was checked."""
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
        if parent and job.version != parent.version:
            take_version(ledger, job, parent.version)
            again = True
            continue
        finding = examine(ledger.tx, job, case.wants) if case.wants else case.finding
        if parent and parent.mending == Mending.STOPPING:
            finding = _PARKED
        finding = _claim_outputs(ledger, job, case.outputs) or finding
        review = case.wants.review
        if review and not review.obstacle and review.withdrawn != job.learning.withdrawn:
            withdrawal.note(ledger, job, review.withdrawn)
            again = True
            continue
        if review and review.withdrawn and not review.data and finding and finding.state is State.WAITING:
            withdrawal.end_without_result(ledger, job)
            continue
        queue_id = queue_ids.get(case.queue_key(finding), 0) if finding else 0
        if case.retry_at and finding and finding.state is State.WAITING and not queue_id:
            finding = Finding(State.READY, CROWDED, until=case.retry_at)
        if finding and (queue_id or finding.state is not State.WAITING):
            _apply(ledger, job, finding, queue_id)
            if finding.state is State.WAITING and case.wants.must_be_pinned(job):
                pinned.add(job.root_id)
        else:
            again = True
    if pinned:
        input_versions.pin(ledger.tx, pinned, input_versions.present_version(ledger.tx))
    return again


def take_version(ledger: Ledger, job: Job, version: int) -> None:
    """For a job that is to run, and has no open attempt. The old program's failures don't count for it."""
    if job.state is State.WAITING:
        ledger.move(job, State.READY, f"Mended to version {version}", Source.OPTIMIZER)
    job.version, job.failures, job.losses, job.interruptions = version, 0, 0, 0
    if job.learning.is_superseded:
        job.learning = replace(job.learning, is_superseded=False)
    ledger.make_due(job, ledger.tx.now)


def _claim_outputs(ledger: Ledger, job: Job, outputs: Batch | None) -> Finding | None:
    try:
        if outputs:
            claim_again(ledger, job, outputs)
    except (Conflict, NotPermitted) as error:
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
