"""Finds the files that a caller means by names and patterns, also those that are gone."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.pacing import pace
from dirac_wms.db.database import CHUNK_ROWS, KEYS, chunks
from dirac_wms.db.tables import catalogue, jobs, lineage, waits
from dirac_wms.services.common.steps import CHUNK, Read
from dirac_wms.services.data import groups
from dirac_wms.services.data.pattern_sets import LAST
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.redo.readers import Readers

_WAITERS = sa.select(waits.c.subject, *jobs.c["owner", "owner_group"]).join(jobs, jobs.c.id == waits.c.job_id)
_WAITERS = _WAITERS.where(waits.c.subject.in_(KEYS)).distinct()


def may_read(caller: Caller, file: DataFile) -> bool:
    return caller.is_operator or file.readable_by(caller.owner, caller.group)


def may_see(caller: Caller, job: Job) -> bool:
    """Whoever can read a job's files can learn its id and its owner from their provenance."""
    return caller.is_operator or job.owner == caller.owner or job.owner_group == caller.group


def find_names(caller: Caller, readers: Readers, written: Sequence[str]) -> list[str]:
    """A file that is gone counts if a job that the caller may see has read it, or waits for it."""
    if not written:
        raise BadInput("no file is named")
    entries = list(dict.fromkeys(logical_names.clean(each, patterns=True) for each in written))
    names = _known(caller, readers, [each for each in entries if not logical_names.is_pattern(each)])
    for entry in [each for each in entries if each not in names]:
        pattern = entry if logical_names.is_pattern(entry) else f"{entry}/"
        if not (found := _matches(caller, readers, pattern)):
            readers.reader.live(lambda tx: groups.require_not_foreign(tx, caller, [entry]))  # noqa: B023
            if readers.files([entry]):
                raise NotPermitted(f"{entry} belongs to another group")
            raise NotFound(f"the catalogue has no file that matches {entry}, and no job has read one")
        names |= found
        _require_few(names)
    return sorted(names)


def _require_few(names: set[str]) -> None:
    if len(names) > JOB_FILES:
        raise TooLarge(f"that names more than {JOB_FILES:,} files: narrow it")


def _matches(caller: Caller, readers: Readers, pattern: str) -> set[str]:
    live, found = readers.reader.live, set[str]()
    places = [(live, catalogue.c.name), (live, waits.c.subject), (live, lineage.c.name)]
    places += [(readers.reader.archived, lineage.c.name)] * readers.has_archive()
    for read, column in places:
        for page in _pages(read, column, logical_names.fixed_start(pattern)):
            new = [name for name in page if name not in found and logical_names.matches(pattern, name)]
            found |= _known(caller, readers, [name for name in new if not logical_names.is_pattern(name)])
            _require_few(found)
    return found


def _pages(read: Read, column: sa.Column[str], start: str) -> Iterator[list[str]]:
    query = sa.select(column).where(column <= start + LAST).distinct().order_by(column).limit(CHUNK_ROWS)
    page = query.where(column >= start)
    while names := [row[0] for row in read(lambda tx: tx.rows(page))]:  # noqa: B023
        pace(len(names))
        yield names
        page = query.where(column > names[-1])


def _known(caller: Caller, readers: Readers, names: Sequence[str]) -> set[str]:
    files, live = readers.files(names), readers.reader.live
    known = {name for name, file in files.items() if may_read(caller, file)}
    for some in chunks([name for name in names if name not in files], CHUNK):
        foreign = live(lambda tx: groups.foreign_names(tx, caller.group, some))  # noqa: B023
        users = [(name, each.job) for found in readers.of_files(some) for each in found for name in each.read]
        known.update(
            name
            for name, job in users
            if may_see(caller, job)
            and (caller.is_operator or job.owner == caller.owner or name not in foreign)
        )
        waiters = live(lambda tx: tx.rows_in(_WAITERS, some))  # noqa: B023
        known.update(row.subject for row in waiters if caller.is_operator or row.owner == caller.owner)
    return known
