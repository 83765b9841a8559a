"""A family is a parent with its subjobs, or a lone job. It is archived as one."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, LostRace, Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.db.tables.archive_tables import departures
from dirac_wms.services.jobdb.ledger import Ledger

_GROUP_BUCKETS = 65536
IS_LEAVING = departures.c.is_returning.is_(None)
_SEALED = sa.select(departures.c.job_id).where(departures.c.job_id.in_(KEYS))
_SUBJOBS = sa.select(progress.c.job_id, progress.c.first_id, progress.c.created).where(
    progress.c.job_id.in_(KEYS)
)


class Family(NamedTuple):
    job_id: int
    first_id: int
    size: int  # with the job itself

    @property
    def subjobs(self) -> range:
        return range(self.first_id, self.first_id + self.size - 1)

    def members(self, start: int, count: int) -> list[int]:
        """The parent comes last, so that a database which has any of the subjobs can describe them."""
        own = [self.job_id] if start < self.size <= start + count else []
        return [*self.subjobs[start : start + count], *own]

    def covers(self, job_id: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
        """The jobs that can run."""
        if self.size == 1:
            return job_id == self.job_id
        return job_id.between(self.subjobs[0], self.subjobs[-1])


def load_families(tx: Transaction, root_ids: Sequence[int]) -> list[Family]:
    parents = {row.job_id: Family(row[0], row[1], row[2] + 1) for row in tx.rows_in(_SUBJOBS, root_ids)}
    return [parents.get(job_id) or Family(job_id, 0, 1) for job_id in root_ids]


def next_members(started: Iterable[tuple[Family, int]], limit: int) -> list[tuple[int, int]]:
    """Up to `limit` pairs of a family's id and a member's. Each family comes with how many are done."""
    members: list[tuple[int, int]] = []
    for family, done in started:
        members += ((family.job_id, job_id) for job_id in family.members(done, limit - len(members)))
    return members


def sealed(tx: Transaction, root_ids: Iterable[int]) -> set[int]:
    return {row.job_id for row in tx.rows_in(_SEALED, list(set(root_ids)))}


def brought_back(tx: Transaction, job_ids: Sequence[int]) -> set[int]:
    """Those of these archived jobs that are in the Job DB again, or on their way there."""
    found = {row.id for row in tx.rows_in(sa.select(jobs.c.id).where(jobs.c.id.in_(KEYS)), job_ids)}
    for row in tx.rows(sa.select(*departures.c[Family._fields]).where(~IS_LEAVING)):
        found.update(filter(Family(*row).subjobs.__contains__, job_ids))
    return found


def confirm_unsealed(ledger: Ledger, root_ids: Sequence[int]) -> None:
    """The last step of any transaction that changes a final job. It was unsealed at the first."""
    if root_ids:
        ledger.exclude_others()
        if sealed(ledger.tx, root_ids):
            raise LostRace


def group_bucket(group: str) -> int:
    return zlib.crc32(group.encode()) % _GROUP_BUCKETS
