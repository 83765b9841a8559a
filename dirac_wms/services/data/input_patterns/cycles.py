"""Tells whether a job that would add to another's input is itself waiting for that other."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.progress import JobKind, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.services.common.steps import QUERY_COST, Steps, read_chunks
from dirac_wms.services.data.input_patterns.pending_inputs import Supplier, Suppliers, scan_suppliers
from dirac_wms.services.data.output_names.producers import Member
from dirac_wms.services.data.pattern_sets import PatternSet, clean_all
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.parents import load_progress

# One that has ended may have done so for want of this job.
_UNQUEUED = (State.READY, State.HELD, State.RESCHEDULED, State.FAILED, State.KILLED)
# Of a large campaign, only so many subjobs are followed. They usually wait for the same things.
_FOLLOWED = 100
_UNQUEUED_SUBJOBS = (
    sa.select(jobs.c.id)
    .where(jobs.c.state.in_([state.value for state in _UNQUEUED]), jobs.c.queue_id == 0)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .limit(_FOLLOWED)
)


class _Waits(Enum):
    """Which waits are followed. One for a pattern's supplier gives way in a cycle."""

    UNAVOIDABLE = auto()  # for named files, DependsOn and predecessors
    FOR_EARLIER = auto()  # also those of patterns, for earlier submissions
    ALL = auto()


class Cycles:
    """For one check of one job. Of two whose patterns match each other's output, the earlier goes first."""

    def __init__(self, db: JobDb, descriptions: Descriptions, job: Job) -> None:
        self._db = db
        self._descriptions = descriptions
        self._job = job
        self._cleared: dict[_Waits, set[Member]] = defaultdict(set)
        self.missing_names: list[str] = []  # those that the jobs on the way wait for

    def blocked_input(self, names: Sequence[str]) -> Steps[Supplier | None]:
        """The writer of one of these files, if it is missing and that job can't start before this one."""
        job = self._job
        for supplier in (yield from self._writers_of_missing(job, names)):
            # Each cycle has a job that waits for a later one. That fails first, and wakes the others.
            is_suspect = supplier.root_id >= job.root_id or supplier.state is State.FAILED
            if is_suspect and (yield from self._leads_here(supplier, _Waits.UNAVOIDABLE)):
                return supplier
        return None

    def waits_for_this_job(self, supplier: Supplier) -> Steps[bool]:
        is_later = (supplier.root_id, supplier.job_id) > (self._job.root_id, self._job.id)
        return self._leads_here(supplier, _Waits.ALL if is_later else _Waits.FOR_EARLIER)

    def _leads_here(self, supplier: Supplier, waits: _Waits) -> Steps[bool]:
        job = self._job
        seen, waiting, cleared = set(), [Member(*supplier[:2])], self._cleared[waits]
        while waiting:
            member = waiting.pop()
            if member.job_id in (job.id, job.root_id) or (job.is_parent and member.root_id == job.id):
                return True
            if member not in seen and member not in cleared:
                seen.add(member)
                try:
                    waiting += yield from self._awaited_by(member, waits)
                except BadInput:
                    continue  # it will fail, and say why
        cleared |= seen
        return False

    def _awaited_by(self, member: Member, waits: _Waits) -> Steps[list[Member]]:
        yield 4 * QUERY_COST
        job, parent = self._db.read(lambda tx: _find(tx, member))
        if not job:
            return []
        submission = self._descriptions.of(job)
        description = submission.description
        needed = self._db.read(lambda tx: tx.rows_in(SELECT_JOBS, description.depends_on))
        found = [Member(row.id, row.parent_id or row.id) for row in needed]
        if job.is_merge and parent and parent.blocks:
            leaves = parent.layout.leaves(job.position)
            return [*found, *self._db.read(lambda tx: list(_subjobs(tx, parent, leaves)))]
        if job.is_merge:
            return [*found, Member(job.root_id, job.root_id)]
        if job.is_parent and parent:
            found += self._db.read(lambda tx: list(_subjobs(tx, parent, range(parent.leaves))))
            written: Sequence[str] = () if parent.is_closed else description.split_inputs
        else:
            before = [node for span in submission.awaited(job.position) for node in span[:_FOLLOWED]]
            found += (Member(job.id - job.position + node, job.root_id) for node in before)
            payload = self._descriptions.payload(job)
            in_sandbox = filter(logical_names.is_logical, payload.remote_inputs)
            written = [*(self._descriptions.input_data(job, payload) or payload.input_data), *in_sandbox]
        cleaned = yield from clean_all(written)
        inputs = yield from PatternSet.of(cleaned)
        writers = yield from self._writers_of_missing(job, inputs.names)
        if waits is _Waits.UNAVOIDABLE:
            self.missing_names += (each.name for each in writers)
            return found + [Member(*each[:2]) for each in writers]
        writers += yield from read_chunks(
            self._db.read, lambda tx, some: Suppliers(tx, job).replacing(some), inputs.names
        )
        followed: Counter[str] = Counter()
        patterns = sum(len(each.tests) for each in inputs.ranges)

        def follow(each: Supplier, bearing: list[str]) -> bool:
            is_awaited = each.root_id < job.root_id or (waits is _Waits.ALL and each.root_id != job.root_id)
            if is_awaited and (wanting := [pattern for pattern in bearing if followed[pattern] < _FOLLOWED]):
                writers.append(each)
                followed.update(wanting)
            return len(followed) == patterns and followed.total() == patterns * _FOLLOWED

        yield from scan_suppliers(self._db.read, job, PatternSet((), inputs.ranges), follow)
        return found + [Member(*each[:2]) for each in writers if not each.has_ended]

    def _writers_of_missing(self, job: Job, names: Sequence[str]) -> Steps[list[Supplier]]:
        """With those that have failed, as the first in a cycle does before the others."""

        def read(tx: Transaction, some: Sequence[str]) -> list[Supplier]:
            writers = [each for each in Suppliers(tx, job).of_names(some) if each.state is not State.KILLED]
            there = files_named(tx, (each.name for each in writers))
            return [each for each in writers if each.name not in there]

        return read_chunks(self._db.read, read, names)


def _find(tx: Transaction, member: Member) -> tuple[Job | None, Progress | None]:
    """The job, made or not, if it can be waiting for something."""
    rows = {row.id: Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, list(member))}
    parent, job = load_progress(tx, [member.root_id]).get(member.root_id), rows.get(member.job_id)
    if job:
        return (job if job.state in _UNQUEUED or job.is_parent else None), parent
    if not parent or member.job_id not in range(parent.first_id, parent.last_id + 1):
        return rows.get(member.root_id), parent
    job = rows[member.root_id]
    job.id, job.parent_id, job.position = member.job_id, member.root_id, member.job_id - parent.first_id
    job.kind = (JobKind.JOB if job.position < parent.leaves else JobKind.MERGE).value
    return job, parent


def _subjobs(tx: Transaction, parent: Progress, positions: range) -> Iterator[Member]:
    ids = parent.ids(positions)
    made = tx.rows(_UNQUEUED_SUBJOBS, first=ids.start, last=ids.stop - 1)
    unmade = range(max(ids.start, parent.first_id + parent.created), ids.stop)
    return (Member(job_id, parent.job_id) for job_id in [*(row.id for row in made), *unmade[:_FOLLOWED]])
