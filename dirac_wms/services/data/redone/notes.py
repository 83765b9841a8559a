"""Notes on the names that a redo has changed, by which a job that has yet to run learns what to read.

Such a job may read a noted file although its input was settled earlier, and goes without one that is gone.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.counters import counter
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Transaction
from dirac_wms.db.tables import catalogue, jobs
from dirac_wms.db.tables.redo_tables import redone_files
from dirac_wms.services.data.redone.outdated_jobs import EVERYBODY
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger

_NAMED = sa.select(redone_files).where(redone_files.c.name.in_(KEYS))
_IN_SCOPE = _NAMED.where(redone_files.c.scope == sa.bindparam("whose"))
_FOR_A_JOB = (redone_files.c.scope == sa.bindparam("whose")) | (redone_files.c.scope == EVERYBODY)
_OF_READER = _NAMED.where(_FOR_A_JOB)
_NEW = sa.select(redone_files.c.name).where(
    redone_files.c.maker_id.in_(KEYS), redone_files.c.is_new, redone_files.c.version > sa.bindparam("pin")
)
_THESE = redone_files.c.id.in_(KEYS)
_OF_REDO = sa.select(redone_files).where(redone_files.c.redo_id == sa.bindparam("redo")).limit(CHUNK_ROWS)
# A new name is remembered for as long as its file lasts, since a stage that lacks it may be brought back.
_UNNEEDED = (
    sa.select(redone_files.c.id)
    .where(redone_files.c.redo_id == 0, redone_files.c.noted_at < sa.bindparam("before"))
    .where(redone_files.c.last_job_id < sa.bindparam("oldest"))
    .where(~(redone_files.c.is_new & sa.exists().where(catalogue.c.name == redone_files.c.name)))
    .limit(CHUNK_ROWS)
)
_KEEP_SECONDS = 24 * 3600


def scope_of(owner: str, group: str) -> str:
    return f"{group}/{owner}"


def subjects(job: Job, name: str) -> list[str]:
    """What is signalled when a redo of this name covers the job."""
    return [_subject(scope, name) for scope in (scope_of(job.owner, job.owner_group), EVERYBODY)]


def _subject(scope: str, name: str) -> str:
    return f"redo:{hashlib.sha256(f'{scope} {name}'.encode()).hexdigest()}"


def of_inputs(tx: Transaction, job: Job, names: Sequence[str]) -> list[Any]:
    return tx.rows_in(_OF_READER, names, whose=scope_of(job.owner, job.owner_group))


def new_names(tx: Transaction, maker_ids: Sequence[int], pin: int) -> list[str]:
    """Those that input which was settled at this pin may lack."""
    return sorted({row.name for row in tx.rows_in(_NEW, maker_ids, pin=pin)})


def write(
    ledger: Ledger,
    scope: str,
    file_ids: Mapping[str, int],
    *,
    redo_id: int = 0,
    is_accepted: bool = False,
    maker_id: int = 0,
    new: Iterable[str] = (),
    version: int = 0,
) -> None:
    """`file_ids` has 0 for a name with no file. What an earlier note says of the same file stays true."""
    ledger.exclude_others()
    tx, fresh = ledger.tx, set(new)
    earlier = {row.name: row for row in tx.rows_in(_IN_SCOPE, list(file_ids), whose=scope)}
    rows = []
    for name, file_id in file_ids.items():
        old = earlier.get(name)
        same = old if old and old.file_id == file_id else None
        rows.append(
            {
                "name": name,
                "file_id": file_id,
                "redo_id": redo_id or (same.redo_id if same else 0),
                "is_accepted": is_accepted or bool(same and same.is_accepted),
                "maker_id": maker_id or (same.maker_id if same else 0),
                "is_new": name in fresh or bool(old and old.is_new),
                "version": old.version if old and name not in fresh else version,
            }
        )
    tx.change_in(redone_files.delete().where(_THESE), [row.id for row in earlier.values()])
    tx.insert(redone_files, rows, scope=scope, last_job_id=counter(tx, "job"), noted_at=tx.now)
    if is_accepted:
        _announce(ledger, scope, file_ids)


def accept(ledger: Ledger, redo_id: int, scope: str) -> bool:
    """Some of a redo's notes, once it has sent back all that read these files. False if none was left."""
    ledger.exclude_others()
    rows = ledger.tx.rows(_OF_REDO, redo=redo_id)
    ledger.tx.change_in(
        redone_files.update().where(_THESE), [r.id for r in rows], redo_id=0, is_accepted=True
    )
    _announce(ledger, scope, [row.name for row in rows])
    return bool(rows)


def _announce(ledger: Ledger, scope: str, names: Iterable[str]) -> None:
    ledger.signal(subject for name in names for subject in (name, _subject(scope, name)))


def forget_old(db: JobDb) -> bool:
    """A background duty. A note is for the jobs that there were."""

    def unneeded(tx: Transaction) -> list[int]:
        oldest = tx.scalar(sa.select(sa.func.min(jobs.c.id))) or counter(tx, "job") + 1
        return [row.id for row in tx.rows(_UNNEEDED, before=tx.now - _KEEP_SECONDS, oldest=oldest)]

    if ids := db.read(unneeded):
        db.write(lambda tx: tx.change_in(redone_files.delete().where(_THESE), ids))
    return bool(ids)
