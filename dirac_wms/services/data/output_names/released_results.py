"""Enters the output of the jobs that were submitted before claims and covers were recorded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import JobKind, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.tables import jobs, lineage
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.coverage import as_cover, overlapping, results_of
from dirac_wms.services.data.output_names.naming import Batch, Namer, Producer
from dirac_wms.services.data.output_names.producers import (
    DROP_CLAIMS,
    Member,
    has_results,
    save_producer,
    states_of,
)
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.remake_record import RemakeRecord

T = TypeVar("T")

_PAGE = 1000
_ROOTS = (
    sa.select(jobs)
    .where(jobs.c.parent_id == 0, jobs.c.id <= sa.bindparam("last"))
    .order_by(jobs.c.id.desc())
    .limit(_PAGE)
)
# What a plain job has written is known by its name alone.
_HAS_COVERS = (jobs.c.kind == JobKind.PARENT.value) | jobs.c.name.startswith("Remake of job ")
_LIVE = _ROOTS.where(_HAS_COVERS | (jobs.c.state != State.OUTPUTREADY.value))
_ARCHIVED = _ROOTS.where(_HAS_COVERS)
_SUCCEEDED = sa.select(jobs.c.id).where(jobs.c.id.in_(KEYS), jobs.c.state == State.OUTPUTREADY.value)
_ANY_MADE = (
    sa.select(lineage.c.job_id)
    .where(
        lineage.c.job_id.between(sa.bindparam("first"), sa.bindparam("last")), lineage.c.direction == "made"
    )
    .limit(1)
)


class ReleasedJobs:
    """From the latest to the earliest. Every step can be repeated, by any server."""

    def __init__(self, db: JobDb, archive: Database, descriptions: Descriptions) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self._lock = threading.Lock()
        self._is_done = False

    def catch_up(self) -> bool:
        """Call it before relying on claims or covers. It is also a duty, so that few wait for it."""
        with self._lock:
            while not self._is_done:
                if last_id := self._db.read(lambda tx: counter(tx, "unclaimed")):
                    self._enter_page(last_id)
                else:
                    self._is_done = True
        return False

    def _enter_page(self, last_id: int) -> None:
        live = self._db.read(lambda tx: tx.rows(_LIVE, last=last_id))
        archived = self._archive.read(lambda tx: tx.rows(_ARCHIVED, last=last_id))
        left = max((page[-1].id - 1 for page in (live, archived) if len(page) == _PAGE), default=0)
        roots = {row.id: Job.from_row(row) for row in (*archived, *live) if row.id > left}
        for root_id in sorted(roots, reverse=True):
            self._enter(roots[root_id])
        self._db.write(
            lambda tx: set_counter(tx, "unclaimed", min(left, counter(tx, "unclaimed", lock=True)))
        )

    def _find(self, read: Callable[[Transaction], T]) -> T:
        """A job is in the archive before it leaves the Job DB."""
        return self._db.read(read) or self._archive.read(read)

    def _job(self, job_id: int) -> Job | None:
        row = self._find(lambda tx: tx.row(SELECT_JOBS, keys=[job_id]))
        return Job.from_row(row) if row else None

    def _record(self, write: Callable[[Ledger], None]) -> None:
        def unless_done(ledger: Ledger) -> None:
            ledger.exclude_others()
            # Once another server has finished, these rows are in use.
            if counter(ledger.tx, "unclaimed"):
                write(ledger)

        self._db.change(unless_done)

    def _enter(self, root: Job) -> None:
        # One that this release can't read won't run, and its JDL can't be sent again.
        with suppress(BadInput, LookupError):
            submission = self._descriptions.get(root.id)
            stored = submission.stored
            namer = Namer(root.owner, root.owner_group, root.id, submission.description, stored.edition)
            if stored.remake:
                self._enter_remake(root, stored.remake)
            elif namer.writes:
                self._enter_outputs(root, namer)

    def _enter_remake(self, job: Job, remake: RemakeRecord) -> None:
        repeated = self._job(remake.job_id)
        if repeated and repeated.parent_id and (campaign := self._job(repeated.parent_id)):
            self._enter(campaign)

        def write(ledger: Ledger) -> None:
            tx = ledger.tx
            claims.note_remake(ledger, job, remake)
            if job.state is State.OUTPUTREADY or tx.rows_in(_SUCCEEDED, [job.id]):
                tx.change_in(DROP_CLAIMS, [job.id])

        self._record(write)

    def _enter_outputs(self, root: Job, namer: Namer) -> None:
        progress = self._find(lambda tx: load_progress(tx, [root.id])).get(root.id)
        producer = namer.producer(*((progress.first_id, progress.total) if progress else (root.id, 1)))
        wrote = self._find(lambda tx: tx.row(_ANY_MADE, first=producer.first_id, last=producer.last_id))
        is_live = self._db.read(lambda tx: tx.row(SELECT_JOBS, keys=[root.id]))
        if wrote or is_live:
            for batch in self._batches(namer, producer, progress):
                self._enter_batch(producer._replace(wrote=bool(wrote)), batch, bool(is_live))

    def _enter_batch(self, producer: Producer, batch: Batch, is_live: bool) -> None:
        job_ids = list({job_id for job_id, _ in batch.names})
        succeeded = {
            row.id
            for db in (self._db, self._archive)
            for row in db.read(lambda tx: tx.rows_in(_SUCCEEDED, job_ids))
        }

        def write(ledger: Ledger) -> None:
            tx = ledger.tx
            states = states_of(tx, [Member(job_id, producer.job_id) for job_id in job_ids])
            ended = {job_id for job_id in job_ids if states[job_id] in FINAL} - succeeded
            done = succeeded | _done_by_others(tx, producer, batch, ended)
            done |= {job_id for job_id in ended if states[job_id] is State.OUTPUTREADY}
            has_files = has_results(tx, producer)
            # An archived campaign whose results have all been removed leaves no gap.
            names = [pair for pair in batch.names if pair[0] not in done] if is_live or has_files else []
            save_producer(tx, producer._replace(wrote=producer.wrote or has_files))
            claims.record(tx, producer, Batch(names, batch.covers, batch.outlines))

        self._record(write)

    def _batches(self, namer: Namer, producer: Producer, progress: Progress | None) -> Iterator[Batch]:
        if not progress or namer.description.kind != "files":
            return namer.batches(producer, strict=False)
        if not progress.total:
            return iter([namer.in_outline(Batch())])
        groups = [self._descriptions.group(namer.root_id, n) for n in range(progress.leaves)]
        return namer.batches(producer, groups, strict=False)


def _done_by_others(tx: Transaction, producer: Producer, batch: Batch, ended: set[int]) -> set[int]:
    """Those of the ended jobs for whose very files, events or parameter a later submission has results."""
    own = [cover for cover in batch.covers if cover.job_id in ended]
    rows = overlapping(tx, producer.job_id, own)
    results = results_of(tx, rows)
    share_state = {as_cover(row)._replace(job_id=0) for row in rows if row.job_id in results}
    return {cover.job_id for cover in own} - {
        cover.job_id for cover in own if cover._replace(job_id=0) not in share_state
    }
