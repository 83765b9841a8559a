"""Enters a submission in the Job Monitor's tables: what it needs, and when its time is up."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.db.archive_tables import deadlines, dependencies, endings
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import files, jobs, sandboxes
from dirac_wms.services.archive.families import counter, set_counter
from dirac_wms.services.archive.holds import Hold, add_holds, release_holds
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.ledger import JobDb, Ledger
from dirac_wms.services.records import iso_time

_BATCH = 250
_UPLOADED = sa.select(sandboxes.c.sha256, sandboxes.c.size).where(
    sandboxes.c.owner == sa.bindparam("owner"), sandboxes.c.sha256.in_(KEYS)
)
_OLDER = sa.select(jobs).where(jobs.c.id <= sa.bindparam("last")).order_by(jobs.c.id.desc()).limit(_BATCH)
_IN_THE_STORE = sa.select(files.c.job_id, files.c.sha256, files.c.size).where(
    files.c.job_id.in_(KEYS), files.c.data.is_(None), files.c.element.is_(None)
)


def uploaded(tx: Transaction, owner: str, hashes: Iterable[str]) -> dict[str, int]:
    """The sizes of those input archives that this owner may use."""
    return {row.sha256: row.size for row in tx.rows_in(_UPLOADED, sorted(set(hashes)), owner=owner)}


def hold_inputs(ledger: Ledger, owner: str, job_id: int, sizes: Mapping[str, int]) -> None:
    add_holds(ledger, (Hold(sha256, owner, job_id, True, size) for sha256, size in sizes.items()))
    release_holds(ledger, (Hold(sha256, owner, 0, True, size) for sha256, size in sizes.items()))


def list_dependencies(
    tx: Transaction, job_id: int, needed: Iterable[int], archived: Mapping[int, str]
) -> None:
    """`archived` has the states of those that have left the Job DB."""
    tx.insert(dependencies, [(job_id, other, archived.get(other)) for other in sorted(set(needed))])


def set_times(tx: Transaction, job_id: int, description: jdl.Description, is_copy: bool) -> None:
    """A copy of an archived job is meant to run, although its ExpiryTime has passed."""
    if description.lifetime_seconds is not None:
        tx.insert(endings, [(job_id, description.lifetime_seconds, None, None, False)])
    limits = []
    if description.max_wait_seconds:
        limits.append((tx.now + description.max_wait_seconds, "MaxWaitTime"))
    if description.expiry_time > tx.now:
        limits.append((description.expiry_time, "ExpiryTime"))
    elif description.expiry_time and not is_copy:
        raise BadInput(f"ExpiryTime is {iso_time(description.expiry_time)}, which has passed")
    if limits:
        tx.insert(deadlines, [(job_id, *min(limits), 0)])


def enrol_older_jobs(db: JobDb, descriptions: Descriptions, upload_seconds: float) -> bool:
    """One step with the jobs of a release that had no Job Monitor. False if none is left."""
    if not (last_id := db.read(lambda tx: counter(tx, "unlisted"))):
        return False
    older = {row.id: row for row in db.read(lambda tx: tx.rows(_OLDER, last=last_id))}
    roots = {}
    for row in older.values():
        if not row.parent_id:
            stored = descriptions.stored(row.id)
            try:
                roots[row.id] = stored, descriptions.get(row.id).description.depends_on
            except BadInput:  # this release reads it no longer, so it can't run
                roots[row.id] = stored, ()

    def enrol(ledger: Ledger) -> None:
        ledger.exclude_others()
        tx = ledger.tx
        if counter(tx, "unlisted") != last_id:
            return
        for job_id, (stored, needed) in roots.items():
            owner = older[job_id].owner
            hold_inputs(ledger, owner, job_id, uploaded(tx, owner, stored.inputs.values()))
            list_dependencies(tx, job_id, needed, {})
        outputs = tx.rows_in(_IN_THE_STORE, list(older))
        add_holds(ledger, (Hold(sha256, older[job].owner, job, False, size) for job, sha256, size in outputs))
        if not older:
            due_at, uploads = tx.now + upload_seconds, tx.rows(sa.select(sandboxes))
            add_holds(ledger, (Hold(row.sha256, row.owner, 0, True, row.size, due_at) for row in uploads))
        # No job has the id 0, but that is the counter's end, and the uploads need a step of their own.
        set_counter(tx, "unlisted", (min(older) - 1 or -1) if older else 0)

    db.change(enrol)
    return True
