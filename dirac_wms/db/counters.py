"""Named numbers that change in the same transaction as what they count."""

from typing import Literal

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import counters

CounterName = Literal[
    "job",  # the last job id that was given out
    "history",  # the last history id. Every change of a job holds its lock.
    "alive",  # when a server last checked the leases, in milliseconds
    "policy",  # rises with each change to the policies and quarantines
    "servers",  # only locked, by a server that joins or takes a duty
    "claims",  # the number of the last claim on output names
    "file_changes",  # the last change of a file that was logged for open-ended campaigns
    "unclaimed",  # the highest job from the first release whose output names aren't claimed yet
    "marked",  # the last history id that is in the search index
    "noted",  # the last history id that the Job Monitor has read
    "archived",  # the last batch that it has cleared from the Job DB
    "archived_id",  # the highest job id in any such batch
    "recorded",  # in the Provenance DB: the last batch that it holds
    "folded",  # in the Provenance DB: the last batch that is in the accounting sums
]

_NAMED = counters.c.name == sa.bindparam("counter")
_READ = sa.select(counters.c.value).where(_NAMED)
_LOCK = _READ.with_for_update()
_SET = counters.update().where(_NAMED)


def counter(tx: Transaction, name: CounterName, lock: bool = False) -> int:
    return int(tx.scalar(_LOCK if lock else _READ, counter=name))


def set_counter(tx: Transaction, name: CounterName, value: int) -> None:
    tx.execute(_SET, counter=name, value=value)


def all_counters(tx: Transaction) -> dict[str, int]:
    return {row.name: row.value for row in tx.rows(sa.select(counters))}


def counter_subquery(name: CounterName) -> sa.ScalarSelect[int]:
    return sa.select(counters.c.value).where(counters.c.name == name).scalar_subquery()
