"""A redo's request, and the jobs that it has come to. Any server can go on from these rows."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.core.identity import Caller
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.redo_tables import redo_jobs, redos
from dirac_wms.services.data.redone.notes import scope_of
from dirac_wms.services.data.redone.outdated_jobs import EVERYBODY
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger

# For so long after each of its steps, the background duty leaves a redo to the call that asked for it.
PATIENCE_SECONDS = 10


class Step(StrEnum):
    LISTED = "listed"
    SENT_BACK = "sent back"  # what was made from it is yet to be listed
    FOLLOWED = "followed"


THIS_REDO = redos.c.id == sa.bindparam("redo")
_OF_REDO = redo_jobs.c.redo_id == sa.bindparam("redo")
_THESE = (_OF_REDO, redo_jobs.c.job_id.in_(KEYS))
_AT_STEP = (
    sa.select(redo_jobs.c.job_id)
    .where(_OF_REDO, redo_jobs.c.step == sa.bindparam("at"))
    .order_by(redo_jobs.c.job_id)
    .limit(sa.bindparam("most"))
)
_STATE = sa.select(
    *(column for column in redos.c if column.name != "names"), redos.c.names.is_not(None).label("has_names")
)


def scope_for(caller: Caller) -> str:
    return EVERYBODY if caller.is_operator else scope_of(caller.owner, caller.group)


def covers(scope: str, job: Job) -> bool:
    return scope in (EVERYBODY, scope_of(job.owner, job.owner_group))


def request(
    ledger: Ledger,
    caller: Caller,
    job_ids: Iterable[int],
    reason: str,
    names: Sequence[str] = (),
    is_awaited: bool = False,
) -> int:
    """Asks for these jobs to be redone, and those that are stale for these files. A parent's id is all of it.

    The caller must be known to own the jobs. Unless it `is_awaited`, the background duty takes it up at once.
    """
    tx = ledger.tx
    values = {
        "asked_by": caller.owner,
        "scope": scope_for(caller),
        "reason": reason,
        "names": msgspec.json.encode(names).decode() if names else None,
        "is_walked": False,
        "due_at": tx.now + PATIENCE_SECONDS * is_awaited,
    }
    redo_id = int(tx.execute(redos.insert(), **values).lastrowid)
    add(tx, redo_id, job_ids)
    ledger.notification.redo = not is_awaited
    return redo_id


def load(tx: Transaction, redo_id: int) -> Any:
    """Its row, or None once it has sent back all of its jobs and let them go."""
    return tx.row(_STATE.where(THIS_REDO), redo=redo_id)


def names_of(tx: Transaction, redo_id: int) -> list[str]:
    text = tx.scalar(sa.select(redos.c.names).where(THIS_REDO), redo=redo_id)
    return msgspec.json.decode(text, type=list[str]) if text else []


def add(tx: Transaction, redo_id: int, job_ids: Iterable[int]) -> None:
    """Each job is listed once."""
    wanted = set(job_ids)
    wanted -= {
        row.job_id for row in tx.rows_in(sa.select(redo_jobs).where(*_THESE), list(wanted), redo=redo_id)
    }
    tx.insert(redo_jobs, [{"job_id": n} for n in sorted(wanted)], redo_id=redo_id, step=Step.LISTED.value)


def at_step(tx: Transaction, redo_id: int, step: Step, most: int) -> list[int]:
    return [row.job_id for row in tx.rows(_AT_STEP, redo=redo_id, at=step.value, most=most)]


def advance(tx: Transaction, redo_id: int, job_ids: Sequence[int], step: Step) -> None:
    tx.change_in(redo_jobs.update().where(*_THESE), job_ids, redo=redo_id, step=step.value)


def drop(tx: Transaction, redo_id: int, job_ids: Sequence[int]) -> None:
    tx.change_in(redo_jobs.delete().where(*_THESE), job_ids, redo=redo_id)


def are_at(tx: Transaction, redo_id: int, job_ids: Sequence[int], step: Step) -> bool:
    rows = tx.rows_in(sa.select(redo_jobs.c.step).where(*_THESE), job_ids, redo=redo_id)
    return [row.step for row in rows] == [step.value] * len(job_ids)
