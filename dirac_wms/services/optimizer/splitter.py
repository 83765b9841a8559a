"""The Splitter: makes a parent's subjobs, in chunks that each commit with the count of those made."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import Intent, JobKind, Phase, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.pacing import Meter, Pacer
from dirac_wms.core.states import State
from dirac_wms.db.database import LostRace, Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import GridQueues, QueueKey
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.optimizer.optimizer import WAITING_FOR_A_PILOT
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.optimizer.queue_quota import QueueQuota
from dirac_wms.services.optimizer.readiness import is_independent
from dirac_wms.services.optimizer.split_planning import ParentCheck

# Small enough that another user's submission hardly waits behind one. On MySQL it waits only for the
# chunk's history rows, so a chunk can be larger.
CHUNK = 250
_MYSQL_FACTOR = 3
# A chunk of subjobs that are costly to make ends at this many steps of `pace`.
_CHUNK_STEPS = 20_000
_PARENTS_A_PASS = 16
_UNSPLIT = (
    sa.select(
        progress.c.job_id, sa.select(jobs.c.owner).where(jobs.c.id == progress.c.job_id).scalar_subquery()
    )
    .where(
        progress.c.phase.in_([p.value for p in (Phase.CHECK, Phase.OPEN, Phase.SPLITTING, Phase.CUT_SHORT)])
    )
    .where((progress.c.phase != Phase.OPEN.value) | (progress.c.created < progress.c.total))
    .where((progress.c.phase != Phase.CUT_SHORT.value) | (progress.c.intent != Intent.KILL.value))
    .order_by(progress.c.job_id)
)

# A subjob with its queue, with what is wrong with it, or with None if the Optimizer must look at it.
_Draft = tuple[Job, QueueKey | BadInput | None]


class Splitter:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        queues: GridQueues,
        queue_assigner: QueueAssigner,
        patterns: Patterns,
        pacer: Pacer,
    ) -> None:
        self._pacer = pacer
        self._quota = QueueQuota(db)
        self._last: dict[str, int] = {}  # by owner, the parent that had the last step
        self._patterns = patterns
        self._checks: dict[int, Iterator[None]] = {}  # that are under way, by parent
        self._queue_assigner = queue_assigner
        self._db = db
        self._descriptions = descriptions
        self._queues = queues

    def run_once(self) -> bool | float:
        """Makes a chunk each for a few of every owner's parents. Says whether there is more, or when."""
        rows, lines = self._db.read(lambda tx: tx.rows(_UNSPLIT)), defaultdict(list)
        for parent_id, owner in rows:
            lines[owner].append(parent_id)
        self._checks = {key: check for key, _ in rows if (check := self._checks.get(key))}
        self._last = {owner: self._last.get(owner, 0) for owner in lines}
        advanced, failure, waits = False, None, []
        for owner, line in lines.items():
            # A small campaign never waits for a large one to end.
            line.sort(key=self._last[owner].__ge__)
            for parent_id in line[:_PARENTS_A_PASS]:
                if delay := self._pacer.delay(owner):
                    waits.append(delay)
                    break
                self._last[owner] = parent_id
                try:
                    with self._pacer.charging(owner) as meter:
                        if not self._descriptions.is_ready(parent_id):
                            waits.append(PARSING_POLL_SECONDS)
                            continue
                        self._advance(parent_id, meter)
                    advanced = True
                except NotParsed:
                    waits.append(PARSING_POLL_SECONDS)  # that of a job whose files it reads
                except Exception as error:
                    failure = error  # the other parents are still split
        if failure and not advanced and not waits:
            raise failure
        return advanced or min(waits, default=False)

    def _advance(self, parent_id: int, meter: Meter) -> None:
        def read(tx: Transaction) -> tuple[Job, Progress]:
            return Job.from_row(tx.row(SELECT_JOBS, keys=[parent_id])), load_progress(tx, [parent_id])[
                parent_id
            ]

        parent, seen = self._db.read(read)
        submission = self._descriptions.get(parent_id, seen.version)
        check = self._checks.pop(parent_id, None)
        if seen.phase is Phase.CHECK:
            if not check or seen.intent is Intent.KILL:
                check = ParentCheck(
                    self._db, self._descriptions, self._patterns, parent, seen, submission
                ).steps()
            if next(check, True) is None:
                self._checks[parent_id] = check
        elif seen.is_splitting:
            size = CHUNK * (_MYSQL_FACTOR if self._db.is_mysql else 1)
            drafts, last_step = [], meter.steps + _CHUNK_STEPS
            for position in range(seen.created, min(seen.created + size, seen.total)):
                drafts.append(_draft(parent, seen, submission, position, self._queue_assigner))
                if meter.steps > last_step:
                    break
            self._create(seen, drafts)

    def _create(self, seen: Progress, drafts: list[_Draft]) -> None:
        if refused := self._quota.refused((job, key) for job, key in drafts if isinstance(key, QueueKey)):
            drafts = [(job, None if key in refused else key) for job, key in drafts]
        queue_ids = self._queues.ensure(key for _, key in drafts if isinstance(key, QueueKey))

        def advance(current: Progress) -> None:
            if _basis(current) != _basis(seen):
                raise LostRace
            current.created += len(drafts)
            if current.created == current.total and current.phase is not Phase.OPEN:
                current.phase = Phase.SPLIT

        def create(ledger: Ledger) -> None:
            if _basis(load_progress(ledger.tx, [seen.job_id])[seen.job_id]) != _basis(seen):
                return
            for job, key in drafts:
                job.state = State.READY  # the transaction may be running for a second time
                ledger.add(job, "Split from its parent", Source.SPLITTER)
                if seen.phase is Phase.CUT_SHORT:
                    ledger.move(
                        job, State.KILLED, "Killed before it was split from its parent", Source.SPLITTER
                    )
                elif seen.intent is not Intent.RUN:
                    state = State.HELD if seen.intent is Intent.HOLD else State.KILLED
                    ledger.move(job, state, seen.reason, Source.SPLITTER)
                elif key is None:
                    ledger.make_due(job, ledger.tx.now)
                elif isinstance(key, BadInput):
                    ledger.move(job, State.FAILED, key.message, Source.SPLITTER)
                else:
                    job.queue_id = queue_ids[key]
                    ledger.move(job, State.WAITING, WAITING_FOR_A_PILOT, Source.OPTIMIZER)
            ledger.edit_parent(seen.job_id, advance)
            ledger.notification.growing |= seen.phase is Phase.OPEN

        self._db.change(create)


def _basis(parent: Progress) -> object:
    """What a chunk was drafted from."""
    return parent.created, parent.phase, parent.intent, parent.changes, parent.version, parent.mending


def _place_merge(merge: Job, description: jdl.Combined) -> None:
    """It takes after its own value's or node's first subjob. The JobType chooses its recipe."""
    first = description.layout.leaves(merge.position).start
    merge.name = f"{description.name_at(first)[: NAME_CHARACTERS - 8]} (merge)"
    with suppress(BadInput):  # that subjob fails, and says why
        merge.job_type = description.label(first, merge.id).job_type
        retries = description.retries(first)
        merge.max_failures, merge.max_losses = retries.payload, retries.shallow


def _draft(
    parent: Job, seen: Progress, submission: Submission, position: int, queue_assigner: QueueAssigner
) -> _Draft:
    job = Job(
        seen.first_id + position,
        JobKind.JOB.value,
        parent.id,
        position,
        parent.owner,
        parent.owner_group,
        parent.name,
        parent.job_type,
        parent.job_group,
        None,
        parent.submitted_at,
        parent.max_failures,
        parent.max_losses,
        changes=seen.changes,
        version=seen.version,
    )
    if position >= seen.leaves:
        job.kind, job.name = JobKind.MERGE.value, f"{parent.name[: NAME_CHARACTERS - 8]} (merge)".lstrip()
        if isinstance(submission.description, jdl.Combined):
            _place_merge(job, submission.description)
        return job, None
    try:
        job.name, job.job_group, job.job_type = submission.description.label(position, job.id)
        if job.job_group and job.job_group != parent.job_group:
            job.listed_group = job.job_group
        retries = submission.description.retries(position)
        job.max_failures, job.max_losses = retries.payload, retries.shallow
        if (
            seen.intent is Intent.RUN
            and seen.phase is not Phase.CUT_SHORT
            and not seen.mending
            and is_independent(submission, job)
        ):
            return job, QueueKey(job.owner, job.owner_group, queue_assigner.needs(job))
    except BadInput as error:
        return job, error
    return job, None
