"""Finds jobs in whichever database has them.

A job is whole in the Provenance DB before it leaves the Job DB, and it leaves in one transaction. So a
snapshot of the Job DB, and then a read of the Provenance DB for what that lacked, misses nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import give_way
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.archive_tables import archived_groups, departures
from dirac_wms.services.jobdb.families import group_bucket, sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.selection import Selection, require_job

T = TypeVar("T")

_SNAPSHOT = sa.text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
_PRESENT = sa.select(jobs.c.id).where(jobs.c.id.in_(KEYS))
_COUNT = sa.select(sa.func.count()).where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
_CLEARED = sa.select(departures.c.cleared).where(departures.c.job_id == sa.bindparam("job"))
_BUCKET = sa.select(archived_groups).where(archived_groups.c.bucket == sa.bindparam("bucket"))


def snapshot(tx: Transaction) -> None:
    """As a read's first step, makes all of it see one moment. SQLite does that by itself."""
    if tx.is_mysql:
        tx.execute(_SNAPSHOT)


def in_archive(tx: Transaction) -> bool:
    """For the functions that a JobReader is given: whether this call is on the Provenance DB."""
    return isinstance(tx, _ArchiveTransaction)


class _ArchiveTransaction(Transaction):
    def __init__(self, plain: Transaction) -> None:
        vars(self).update(vars(plain))


class Found(NamedTuple, Generic[T]):
    job: Job
    archived: bool  # or sealed, and on its way there
    details: T | None


class JobReader:
    """The Provenance DB is asked only if it may have something, so its outages spare most live jobs."""

    def __init__(self, db: JobDb, archive: Database) -> None:
        self._db = db
        self._archive = archive

    def live(self, read: Callable[[Transaction], T]) -> T:
        def steady(tx: Transaction) -> T:
            snapshot(tx)
            return read(tx)

        return self._db.read(steady)

    def archived(self, read: Callable[[Transaction], T]) -> T:
        def steady(tx: Transaction) -> T:
            snapshot(tx)
            return read(_ArchiveTransaction(tx))

        return self._archive.read(steady)

    def job(self, caller: Caller, job_id: int, read: Callable[[Transaction, Job], T]) -> T:
        """What `read` finds in the database that has the job or, for a parent, all of its family."""

        def here(tx: Transaction) -> tuple[T] | None:
            try:
                job = require_job(tx, caller, job_id)
            except NotFound:
                if job_id > counter(tx, "archived_id"):
                    raise
                return None
            return None if job.is_parent and tx.scalar(_CLEARED, job=job_id) else (read(tx, job),)

        found = self.live(here)
        return found[0] if found else self.archived(lambda tx: read(tx, require_job(tx, caller, job_id)))

    def check(self, selection: Selection) -> None:
        """Refuses an id that is unknown or someone else's, and a range or group with nothing in it."""

        def here(tx: Transaction) -> Selection:
            unmatched = selection.unmatched(tx)
            if unmatched and not _elsewhere(tx, unmatched):
                unmatched.refuse()
            return unmatched

        if unmatched := self.live(here):
            self.archived(unmatched.check)

    def parents(self, selection: Selection) -> list[Progress]:
        found, rest = self.live(lambda tx: (selection.parents(tx), _elsewhere(tx, selection)))
        by_id = {parent.job_id: parent for parent in [*(self.archived(rest.parents) if rest else ()), *found]}
        return [by_id[job_id] for job_id in sorted(by_id)]

    def with_subjobs(self, selection: Selection, parents: Iterable[Progress]) -> Selection:
        """Only those made so far, since the Provenance DB would be asked about the others."""
        return selection.with_subjobs([replace(p, total=min(p.total, p.created)) for p in parents])

    def page(
        self,
        selection: Selection,
        after: int,
        size: int,
        details: Callable[[Transaction, list[Job]], Mapping[int, T]] = lambda tx, page: {},
    ) -> list[Found[T]]:
        """The next jobs by id, each with what `details` gave for it. Fewer than `size` are the last."""

        def here(tx: Transaction) -> tuple[dict[int, Found[T]], Selection]:
            page = selection.page(tx, after, size)
            leaving, more = sealed(tx, (job.root_id for job in page)), details(tx, page)
            rest = _elsewhere(tx, selection, after, page[-1].id if len(page) == size else 0)
            return {job.id: Found(job, job.root_id in leaving, more.get(job.id)) for job in page}, rest

        def there(tx: Transaction) -> dict[int, Found[T]]:
            page = [job for job in rest.page(tx, after, size) if job.id not in found]
            more = details(tx, page)
            return {job.id: Found(job, True, more.get(job.id)) for job in page}

        found, rest = self.live(here)
        if rest:
            found |= self.archived(there)
        return [found[job_id] for job_id in sorted(found)[:size]]

    def pages(self, selection: Selection, size: int) -> Iterator[list[Found[None]]]:
        page: list[Found[None]] = self.page(selection, 0, size)
        while page:
            yield page
            give_way()
            page = self.page(selection, page[-1].job.id, size) if len(page) == size else []


def next_page(page: list[Found[T]], size: int) -> int:
    return page[-1].job.id if len(page) == size else 0


def _elsewhere(tx: Transaction, selection: Selection, after: int = 0, until: int = 0) -> Selection:
    """The part of a selection, between these ids, that may name an archived job."""
    highest = counter(tx, "archived_id")
    last_id = min(until or highest, highest)
    if last_id <= after:
        return replace(selection, ids=(), ranges=(), group="")
    ids = [job_id for job_id in selection.ids if after < job_id <= last_id]
    ranges = [
        (max(first, after + 1), min(last, last_id))
        for first, last in selection.ranges
        if first <= last_id and last > after
    ]
    is_listed = selection.group and tx.row(_BUCKET, bucket=group_bucket(selection.group))
    return replace(
        selection,
        ids=tuple(sorted(set(ids) - {row.id for row in tx.rows_in(_PRESENT, ids)})),
        ranges=tuple((a, b) for a, b in ranges if tx.scalar(_COUNT, first=a, last=b) <= b - a),
        group=selection.group if is_listed else "",
    )
