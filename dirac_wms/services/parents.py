"""Reads and writes what is kept about a parent: its progress, and the causes of its failures."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.progress import Breaker, Intent, Phase, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import causes, jobs, progress
from dirac_wms.db.updates import update_each

_FIELDS = [field.name for field in fields(Progress) if field.name != "counts"]
_values = attrgetter(
    *(f"{name}._value_" if name in ("intent", "phase", "breaker") else name for name in _FIELDS)
)
_COLUMNS = progress.c.keys()
_UPDATE = progress.update().where(progress.c.job_id == sa.bindparam("parent"))
_STATES = tuple(State)
_SELECT = sa.select(progress).where(progress.c.job_id.in_(KEYS))
# A final job is in no queue, so this reads only the rows that it returns.
_FINAL_SUBJOBS = (
    sa.select(jobs.c.id, jobs.c.minor_status)
    .where(jobs.c.state == sa.bindparam("state"), jobs.c.queue_id == 0)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
_THIS_CAUSE = sa.and_(causes.c.job_id == sa.bindparam("parent"), causes.c.sha256 == sa.bindparam("hash"))
_COUNT_CAUSE = causes.update().where(_THIS_CAUSE).values(count=causes.c["count"] + sa.bindparam("more"))
_DROP_CAUSE = causes.delete().where(_THIS_CAUSE, causes.c["count"] <= 0)
_MAIN_CAUSES = (
    sa.select(causes.c.message, causes.c["count"], causes.c.example_id)
    .where(causes.c.job_id == sa.bindparam("parent"))
    .order_by(causes.c["count"].desc())
    .limit(5)
)


class Failure(TypedDict):
    Cause: str
    Count: int
    JobID: int  # one that failed so


def load_progress(tx: Transaction, parent_ids: Sequence[int]) -> dict[int, Progress]:
    return {row.job_id: progress_from_row(row) for row in tx.rows_in(_SELECT, parent_ids)}


def progress_from_row(row: Any) -> Progress:
    loaded = Progress(*row[: len(_FIELDS)])
    loaded.counts = dict(zip(_STATES, row[len(_FIELDS) :], strict=True))
    loaded.intent, loaded.phase = Intent(loaded.intent), Phase(loaded.phase)
    loaded.breaker = Breaker(loaded.breaker)
    return loaded


def progress_row(saved: Progress) -> tuple[Any, ...]:
    return *_values(saved), *[saved.counts.get(state, 0) for state in _STATES]


def save_progress(tx: Transaction, changed: Iterable[tuple[tuple[Any, ...], Progress]]) -> None:
    """Each comes with the row that it was read from, and only the columns that differ are written."""
    alike: dict[tuple[str, ...], dict[int, list[Any]]] = defaultdict(dict)
    for before, saved in changed:
        pairs = zip(_COLUMNS, before, progress_row(saved), strict=True)
        values = {name: new for name, old, new in pairs if new != old}
        if "changes" in values:  # it may be long
            tx.execute(_UPDATE, parent=saved.job_id, **values)
        elif values:
            alike[tuple(values)][saved.job_id] = list(values.values())
    for names, rows in alike.items():
        update_each(tx, progress, names, rows)


def final_subjobs(tx: Transaction, parent: Progress, state: State, limit: int) -> Sequence[Any]:
    """The id and MinorStatus of the first few subjobs that ended in this state."""
    return tx.rows(_FINAL_SUBJOBS, state=state.value, first=parent.first_id, last=parent.last_id, limit=limit)


def count_cause(tx: Transaction, parent_id: int, message: str, more: int, example_id: int) -> None:
    sha256 = hashlib.sha256(message.encode()).hexdigest()
    example = {"example_id": example_id} if more > 0 else {}
    if not tx.execute(_COUNT_CAUSE, parent=parent_id, hash=sha256, more=more, **example).rowcount:
        tx.insert(causes, [(parent_id, sha256, more, message, example_id)])
    if more <= 0:
        tx.execute(_DROP_CAUSE, parent=parent_id, hash=sha256)


def main_causes(tx: Transaction, parent_id: int) -> list[Failure]:
    rows = sorted(tx.rows(_MAIN_CAUSES, parent=parent_id), key=lambda row: (-row[1], row[2]))
    return [{"Cause": message, "Count": count, "JobID": example_id} for message, count, example_id in rows]
