"""Turns ids, ranges and a group into the jobs that a caller may reach, a page at a time."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import BadInput, NotFound, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.pacing import give_way, paced
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.parents import progress_from_row

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_OWNERS = sa.select(jobs.c.id, jobs.c.owner).where(jobs.c.id.in_(KEYS))


def require_job(tx: Transaction, caller: Caller, job_id: int) -> Job:
    row = tx.row(SELECT_JOBS, keys=[job_id])
    if not row:
        raise NotFound(f"there is no job {job_id}")
    caller.require_owner(row.owner, job_id)
    return Job.from_row(row)


@dataclass(frozen=True)
class Selection:
    """No method returns a job of another owner, unless the caller is an operator."""

    caller: Caller
    ids: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...]
    group: str

    @classmethod
    def parse(cls, caller: Caller, items: Sequence[int | str], group: str = "") -> "Selection":
        ids, ranges = set(), set()
        for item in paced(items):
            match = _RANGE.fullmatch(str(item))
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise BadInput(f"{str(item)[:100]!r} is neither a job id nor a range such as 10-20")
            if match[2]:
                ranges.add((int(match[1]), int(match[2])))
            else:
                ids.add(int(match[1]))
        if not ids and not ranges and not group:
            raise BadInput("no job is named: give ids or a group")
        if len(ranges) > PAGE_ROWS:
            raise TooLarge(f"one request may name at most {PAGE_ROWS} ranges")
        return cls(caller, tuple(sorted(ids)), tuple(sorted(ranges)), group)

    def __bool__(self) -> bool:
        return bool(self.ids or self.ranges or self.group)

    def check(self, tx: Transaction) -> None:
        """Refuses an id that is unknown or someone else's, and a range or group with nothing in it."""
        self.unmatched(tx).refuse()

    def unmatched(self, tx: Transaction) -> "Selection":
        """The ids, ranges and group that name no job in this database. Someone else's id is refused."""

        def is_empty(condition: sa.ColumnElement[bool]) -> bool:
            return not tx.row(self._reachable(condition).limit(1))

        owners = {row.id: row.owner for row in tx.rows_in(_OWNERS, self.ids)}
        for job_id in sorted(owners):
            self.caller.require_owner(owners[job_id], job_id)
        return replace(
            self,
            ids=tuple(job_id for job_id in self.ids if job_id not in owners),
            ranges=tuple(ends for ends in self.ranges if is_empty(jobs.c.id.between(*ends))),
            group=self.group if self.group and is_empty(jobs.c.listed_group == self.group) else "",
        )

    def refuse(self) -> None:
        """For what `unmatched` gave."""
        whose = "" if self.caller.is_operator else " of yours"
        for job_id in self.ids:
            raise NotFound(f"there is no job {job_id}")
        for first, last in self.ranges:
            raise NotFound(f"there is no job{whose} in the range {first}-{last}")
        if self.group:
            raise NotFound(f"there is no job{whose} in the group {self.group!r}")

    def page(self, tx: Transaction, after: int, limit: int) -> list[Job]:
        """The next jobs by id. Fewer than `limit` means that there are no more."""
        rows = {}
        for source in self._sources(after):
            wanted = limit
            for condition in source:
                found = tx.rows(self._reachable(condition).order_by(jobs.c.id).limit(wanted))
                rows.update({row.id: row for row in found})
                wanted -= len(found)
                if not wanted:
                    break
        return [Job.from_row(rows[job_id]) for job_id in sorted(rows)[:limit]]

    def pages(self, db: JobDb, size: int) -> Iterator[list[Job]]:
        """Every job, each page read in a transaction of its own."""
        page = db.read(lambda tx: self.page(tx, 0, size))
        while page:
            yield page
            give_way()
            page = db.read(lambda tx: self.page(tx, page[-1].id, size)) if len(page) == size else []  # noqa: B023

    def parents(self, tx: Transaction) -> list[Progress]:
        query = self._reachable(jobs.c.parent_id == 0).join(progress, progress.c.job_id == jobs.c.id)
        query = query.with_only_columns(*progress.c)
        conditions = [condition for source in self._sources(0) for condition in source]
        rows = {row.job_id: row for condition in conditions for row in tx.rows(query.where(condition))}
        return [progress_from_row(rows[job_id]) for job_id in sorted(rows)]

    def with_subjobs(self, parents: Sequence[Progress]) -> "Selection":
        ranges = {*self.ranges, *((parent.first_id, parent.last_id) for parent in parents if parent.total)}
        return replace(self, ranges=tuple(sorted(ranges)))

    def _reachable(self, condition: sa.ColumnElement[bool]) -> sa.Select:  # type: ignore[type-arg]
        query = sa.select(jobs).where(condition)
        return query if self.caller.is_operator else query.where(jobs.c.owner == self.caller.owner)

    def _sources(self, after: int) -> list[Iterator[sa.ColumnElement[bool]]]:
        """Each source gives conditions that pick disjoint sets of jobs, in rising order."""
        starts = range(bisect_right(self.ids, after), len(self.ids), CHUNK_ROWS)
        in_group = [sa.and_(jobs.c.listed_group == self.group, jobs.c.id > after)] if self.group else []
        return [
            (jobs.c.id.in_(self.ids[start : start + CHUNK_ROWS]) for start in starts),
            self._disjoint_ranges(after),
            iter(in_group),
        ]

    def _disjoint_ranges(self, after: int) -> Iterator[sa.ColumnElement[bool]]:
        for first, last in self.ranges:
            if last > after:
                yield jobs.c.id.between(max(first, after + 1), last)
                after = last
