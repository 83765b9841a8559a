"""Reads and writes the progress table."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.progress import Intent, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs, progress

_FIELDS = [field.name for field in fields(Progress) if field.name != "counts"]
_SELECT = sa.select(progress).where(progress.c.job_id.in_(KEYS))
_UPDATE = progress.update().where(progress.c.job_id == sa.bindparam("parent"))
_INSERT = progress.insert()
# A final job is in no queue, so this reads only the rows that it returns.
_FINAL_SUBJOBS = (
    sa.select(jobs.c.id, jobs.c.minor_status)
    .where(jobs.c.state == sa.bindparam("state"), jobs.c.queue_id == 0)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)


def load_progress(tx: Transaction, parent_ids: Sequence[int]) -> dict[int, Progress]:
    return {row.job_id: progress_from_row(row) for row in tx.rows_in(_SELECT, parent_ids)}


def progress_from_row(row: Any) -> Progress:
    loaded = Progress(*row[: len(_FIELDS)])
    loaded.counts = dict(zip(State, row[len(_FIELDS) :], strict=True))
    loaded.intent = Intent(loaded.intent)
    return loaded


def save_progress(tx: Transaction, saved: Progress, new: bool = False) -> None:
    values = {name: getattr(saved, name) for name in _FIELDS} | {"intent": saved.intent.value}
    values |= {state.lower(): saved.counts.get(state, 0) for state in State}
    if new:
        tx.execute(_INSERT, **values)
    else:
        tx.execute(_UPDATE, parent=values.pop("job_id"), **values)


def final_subjobs(tx: Transaction, parent: Progress, state: State, limit: int) -> Sequence[Any]:
    """The id and MinorStatus of the first few subjobs that ended in this state."""
    return tx.rows(_FINAL_SUBJOBS, state=state.value, first=parent.first_id, last=parent.last_id, limit=limit)
