"""Locks the oldest jobs of many queues in one statement, skipping those that another server has."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.db.tables import jobs

_QUEUES_A_STATEMENT = 64
_QUEUE = jobs.c.keys().index("queue_id")


def claim(tx: Transaction, wanted: Mapping[int, int]) -> dict[int, list[Any]]:
    """By queue, up to so many rows, oldest first."""
    found: dict[int, list[Any]] = defaultdict(list)
    for some in chunks(list(wanted.items()), _QUEUES_A_STATEMENT):
        values = {f"queue{n}": queue_id for n, (queue_id, _) in enumerate(some)}
        values |= {f"limit{n}": count for n, (_, count) in enumerate(some)}
        for row in sorted(tx.rows(_statement(len(some), tx.is_mysql), **values), key=lambda row: row[0]):
            found[row[_QUEUE]].append(row)
    return found


@cache
def _statement(queues: int, is_mysql: bool) -> sa.TextualSelect:
    """As text, because SQLAlchemy would walk a union of this size on every execution."""
    columns = ", ".join(f"jobs.{name}" for name in jobs.c.keys())  # noqa: SIM118
    oldest = f"WHERE state = '{State.WAITING}' AND queue_id = :queue{{0}} ORDER BY id LIMIT :limit{{0}}"
    if is_mysql:
        part = f"(SELECT {columns} FROM jobs FORCE INDEX (jobs_by_state) {oldest} FOR UPDATE SKIP LOCKED)"
    else:
        part = f"SELECT * FROM (SELECT {columns} FROM jobs {oldest})"
    return sa.text(" UNION ALL ".join(map(part.format, range(queues)))).columns(*jobs.c)
