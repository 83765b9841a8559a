"""Which archived jobs still have their output, and how much that is for each family and owner."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.provenance.tables import expiries, families, kept_output, kept_usage
from dirac_wms.db.tables import files, jobs
from dirac_wms.db.tables.archive_tables import sandbox_usage
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import in_archive
from dirac_wms.services.jobdb.rows import OfJobs


class Stage(StrEnum):
    """What is left of an archived family's sandboxes. In the first two, output goes job by job."""

    KEPT = "kept"
    OUTPUT = "output"  # the retention time is over, and the inputs are gone unless a file needs them
    CLEARING = "clearing"
    INPUTS = "inputs"  # only those are left, to make catalogue files again
    GONE = "gone"


WITH_OUTPUT = (Stage.KEPT.value, Stage.OUTPUT.value)

_PURGED = sa.select(families.c.job_id).where(
    families.c.job_id.in_(KEYS), families.c.sandboxes.not_in(WITH_OUTPUT)
)
_EXPIRED = sa.select(expiries.c.job_id).where(expiries.c.job_id.in_(KEYS))
_IS_OUTSIDE_THE_STORE = files.c.data.is_not(None) | files.c.element.is_not(None)
_FILES = OfJobs(
    sa.select(files.c.job_id, jobs.c.parent_id, jobs.c.owner, files.c.size, _IS_OUTSIDE_THE_STORE)
    .join(jobs, jobs.c.id == files.c.job_id)
    .where(files.c.size > 0, ~sa.exists().where(expiries.c.job_id == files.c.job_id)),
    files.c.job_id,
)
_THESE_FAMILIES = kept_output.c.job_id.in_(KEYS)
_THESE_OWNERS = kept_usage.c.owner.in_(KEYS)
_COPIED_USAGE = sa.select(*sandbox_usage.c["owner", "archived_files", "archived_size"]).where(
    sandbox_usage.c.archived_files > 0
)
_COPY_USAGE = sandbox_usage.update().where(sandbox_usage.c.owner == sa.bindparam("whose"))


def purged(archive: Transaction, root_ids: Iterable[int]) -> set[int]:
    """The families that have no output left at all."""
    return {row.job_id for row in archive.rows_in(_PURGED, sorted(set(root_ids)))}


def expired(archive: Transaction, some: Sequence[Job]) -> set[int]:
    """The jobs whose output is gone: for a parent, the merged one. Sizes and checksums stay in `files`."""
    emptied = purged(archive, (job.root_id for job in some))
    singly = {row.job_id for row in archive.rows_in(_EXPIRED, [job.id for job in some])}
    return singly | {job.id for job in some if job.root_id in emptied}


def without_output(tx: Transaction, some: Sequence[Job]) -> set[int]:
    """As `expired`, for the functions that a JobReader is given."""
    return expired(tx, some) if in_archive(tx) else {job.id for job in some if job.has_lost_output}


def renew_expiries(archive: Transaction, job_ids: Sequence[int]) -> None:
    """For jobs that have been copied again, and may have run since. Their output must not be counted yet."""
    copied = [Job.from_row(row) for row in archive.rows_in(SELECT_JOBS, job_ids)]
    gone = [job.id for job in copied if job.has_lost_output]
    for parent in load_progress(archive, [job.id for job in copied if job.is_parent]).values():
        # Its subjobs were copied first, or with it.
        last = archive.row(SELECT_JOBS, keys=[parent.last_id]) if parent.merged else None
        gone += [parent.job_id] if last and Job.from_row(last).has_lost_output else []
    archive.change_in(expiries.delete().where(expiries.c.job_id.in_(KEYS)), job_ids)
    archive.insert(expiries, [{"job_id": job_id} for job_id in gone])


def mark_expired(archive: Transaction, job_ids: Sequence[int]) -> None:
    """Under the lock of the counter `recorded`, like `count_output`."""
    count_output(archive, job_ids, -1)
    new = set(job_ids) - {row.job_id for row in archive.rows_in(_EXPIRED, job_ids)}
    archive.insert(expiries, [{"job_id": job_id} for job_id in sorted(new)])


def count_output(archive: Transaction, job_ids: Sequence[int], sign: int) -> None:
    """For rows of `files` that have just come (1), or are about to go (-1)."""
    by_family, numbers, sizes = Counter[tuple[int, str]](), Counter[str](), Counter[str]()
    for job_id, parent_id, owner, size, is_outside in _FILES.rows(archive, job_ids):
        by_family[parent_id or job_id, owner] += sign * size
        if is_outside:
            numbers[owner] += sign
            sizes[owner] += sign * size
    root_ids, owners = [root_id for root_id, _ in by_family], list(numbers)
    for row in archive.rows_in(sa.select(kept_output).where(_THESE_FAMILIES), root_ids):
        by_family[row.job_id, row.owner] += row.size
    for row in archive.rows_in(sa.select(kept_usage).where(_THESE_OWNERS), owners):
        numbers[row.owner] += row.files
        sizes[row.owner] += row.size
    archive.change_in(kept_output.delete().where(_THESE_FAMILIES), root_ids)
    archive.change_in(kept_usage.delete().where(_THESE_OWNERS), owners)
    rows = [
        {"job_id": job_id, "owner": owner, "size": size}
        for (job_id, owner), size in by_family.items()
        if size
    ]
    archive.insert(kept_output, rows)
    rows = [
        {"owner": owner, "files": numbers[owner], "size": sizes[owner]} for owner in owners if numbers[owner]
    ]
    archive.insert(kept_usage, rows)


def copy_usage(db: JobDb, archive: Database) -> None:
    """To the Job DB, so that checking a quota doesn't need the Provenance DB."""
    kept = archive.read(lambda tx: tx.rows(sa.select(kept_usage)))
    true = {row.owner: (row.files, row.size) for row in kept}
    known = {row.owner: tuple(row[1:]) for row in db.read(lambda tx: tx.rows(_COPIED_USAGE))}
    changed = sorted(owner for owner in true.keys() | known.keys() if true.get(owner) != known.get(owner))

    def write(ledger: Ledger) -> None:
        ledger.exclude_others()
        for owner in changed:
            number, size = true.get(owner, (0, 0))
            if not ledger.tx.execute(
                _COPY_USAGE, whose=owner, archived_files=number, archived_size=size
            ).rowcount:
                ledger.tx.insert_row(
                    sandbox_usage, owner=owner, files=0, size=0, archived_files=number, archived_size=size
                )

    if changed:
        db.change(write)
