"""Works out which grid queue a job belongs in, and moves waiting jobs when that changes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.core.retry import Outcome
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, jobs, pilots
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import UPDATE_OPEN_ATTEMPTS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.queues import GridQueues, Queue, QueueKey
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.resources import PilotState, resource
from dirac_wms.services.matching.rules import announce, list_names

CHUNK = 500
# A retry keeps off the node that failed it for one to two such periods.
_AVOID_SECONDS = 20
# That is long enough for a sibling's progress elsewhere to get a suspect node quarantined.
_AVOID_SUSPECT_SECONDS = 120
_LAST_NODE = (
    sa.select(pilots.c.site, pilots.c.shape, pilots.c.node)
    .join(attempts, attempts.c.pilot_id == pilots.c.id)
    .where(attempts.c.job_id == sa.bindparam("job"), attempts.c.number == sa.bindparam("attempt"))
    .where(attempts.c.outcome.in_(KEYS))
)
_NODE_MAY_BE_BAD = [Outcome.FAILED.value, Outcome.LOST.value, Outcome.UNFIT.value]
_LIVE_NODES = (
    sa.select(pilots.c.site, pilots.c.shape, pilots.c.node)
    .where(pilots.c.state == PilotState.RUNNING.value)
    .limit(200)
)
_IN_QUEUE = (
    sa.select(jobs)
    .where(jobs.c.state.in_([state.value for state in (State.WAITING, *LEASED)]))
    .where(jobs.c.queue_id == sa.bindparam("queue"))
    .limit(CHUNK)
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)


class QueueAssigner:
    """Parsing can take seconds, so call it outside any transaction."""

    def __init__(self, db: JobDb, descriptions: Descriptions, queues: GridQueues, match: Filter) -> None:
        self._db = db
        self._descriptions = descriptions
        self._queues = queues
        self._match = match
        self._trials: Cache[QueueKey, Queue] = Cache(2000)
        self._last: tuple[object, Needs] | None = None

    def needs_of_file(self, description: jdl.Description, index: int = 0) -> Needs:
        """For a job that hasn't been submitted."""
        names = self._match.rules.names
        return replace(description.needs(index, also=names), policy_names=len(names))

    def needs(self, job: Job) -> Needs:
        """All but where its input data is. Raises BadInput if its own parameter makes its JDL wrong."""
        submission, names = self._descriptions.of(job), self._match.rules.names
        description, needs = submission.description, submission.needs(job, names)
        limit = description.max_running if job.parent_id else 0
        speculates = description.speculates
        if names or limit or speculates or description.limit_growth:
            basis, last = (needs, len(names), job.parent_id, description), self._last
            if not last or last[0] != basis:
                extra = {
                    "parent_id": job.parent_id if limit or speculates else 0,
                    "max_running": limit,
                    "speculates": speculates,
                }
                made = replace(needs, policy_names=len(names), limit_growth=description.limit_growth, **extra)  # type: ignore[arg-type]
                last = self._last = (basis, made)
            needs = last[1]
        return (
            _measured(job.learning.applied(needs), job.learning.attributes(), names) if job.learned else needs
        )

    def needs_for_retry(self, job: Job) -> Needs:
        """For a while a job avoids the node that has just failed it, if another live node could run it."""
        needs = self.needs(job)
        queue = self.trial_queue(QueueKey(job.owner, job.owner_group, needs))
        # One node may lack the way to a URL that its CE's others have.
        outcomes = _NODE_MAY_BE_BAD + [Outcome.UNAVAILABLE.value] * bool(job.learning.unreachable_rounds)

        def avoid(tx: Transaction) -> Needs:
            row = tx.row(_LAST_NODE, job=job.id, attempt=job.attempts, keys=outcomes)
            if not row or not (failed := resource(*row).node):
                return needs
            if not any(other_nodes(tx, self._match, queue, failed)):
                return needs
            period = _AVOID_SUSPECT_SECONDS if job.learning.spared_attempt == job.attempts else _AVOID_SECONDS
            return replace(needs, avoid=failed, avoid_until=math.ceil(tx.now / period + 1) * period)

        return self._db.read(avoid)

    def trial_queue(self, key: QueueKey) -> Queue:
        """A queue that is not stored, to ask the filter about."""
        return self._trials.get(key) or self._trials.put(key, Queue(0, *key))

    def resort(
        self, seen: Sequence[Job], change: Callable[[Job], Job] = lambda job: job, note: str = ""
    ) -> bool:
        """Applies `change` to what was learned about each job, and moves queued jobs to the right queue.

        False if some had changed since they were read, and were left alone.
        """
        old = self._db.read(lambda tx: self._queues.load(tx, (job.queue_id for job in seen if job.queue_id)))
        changed, keys = {job.id: change(job) for job in seen}, {}
        for job in (job for job in changed.values() if job.queue_id):
            before = old[job.queue_id].needs
            try:
                needs = self.needs(job)
            except BadInput:
                needs = replace(before, policy_names=len(self._match.rules.names))
            needs = replace(needs, storage=before.storage, avoid=before.avoid, avoid_until=before.avoid_until)
            needs = replace(needs, pilot_level=max(needs.pilot_level, before.pilot_level))  # for its input
            keys[job.id] = QueueKey(job.owner, job.owner_group, needs)
        queue_ids = self._queues.ensure(keys.values())

        def move(ledger: Ledger) -> bool:
            locked = ledger.lock(changed)
            same = [locked[job.id] for job in seen if locked.get(job.id) == job]
            for job in same:
                job.learned = changed[job.id].learned
                job.queue_id = queue_ids[keys[job.id]] if job.queue_id else 0
                if job.state in LEASED:
                    ledger.tx.change_in(UPDATE_OPEN_ATTEMPTS, [job.id], queue_id=job.queue_id)
                ledger.remark(job, note, Source.OPTIMIZER) if note else ledger.save(job)
            return len(same) == len(seen)

        return self._db.change(move)

    def follow_rules(self) -> bool:
        """A duty of each server: lists the attributes that its filter missed, and reads the rules and CEs."""
        if unlisted := set(self._match.unlisted_names):
            self._db.write(lambda tx: (announce(tx), list_names(tx, unlisted)))  # type: ignore[func-returns-value]
            self._match.unlisted_names -= unlisted
        self._db.read(self._match.refresh)
        self._db.read(lambda tx: self._match.hints.review(tx, self._queues))
        return False

    def catch_up(self) -> bool:
        """A background duty: splits the queues that were made before a policy read more attributes."""

        def stale(tx: Transaction) -> list[Job]:
            count, found = len(self._match.rules.names), list[Job]()
            for backlog in self._queues.backlogs(tx) if count else ():
                if backlog.queue.needs.policy_names < count and len(found) < CHUNK:
                    found += map(Job.from_row, tx.rows(_IN_QUEUE, queue=backlog.queue.id))
            return found

        if seen := self._db.read(stale):
            self.resort(seen)
        return bool(seen)


def other_nodes(tx: Transaction, match: Filter, queue: Queue, node: str) -> Iterator[str]:
    """Those with a live pilot that could run this queue's jobs."""
    for pilot in (resource(*row) for row in tx.rows(_LIVE_NODES)):
        if pilot.node not in ("", node) and not match.refusal(queue, pilot, pilot.total):
            yield pilot.node


def _measured(needs: Needs, values: Mapping[str, int], names: Sequence[str]) -> Needs:
    """With those of the measured attributes that some expression reads, in place of the job's own."""
    own = " ".join((needs.requirements, needs.rank, *(text for _, text in needs.attributes))).lower()
    read = {
        name.lower(): (name, str(value))
        for name, value in values.items()
        if name.lower() in (*names,) or name.lower() in own
    }
    attributes = {name.lower(): (name, text) for name, text in needs.attributes} | read
    return replace(needs, attributes=tuple(pair for _, pair in sorted(attributes.items()))) if read else needs
