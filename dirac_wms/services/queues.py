"""Grid queues: one for each set of jobs that matching can't tell apart."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.identity import Caller
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs, queues
from dirac_wms.services.cache import Cache
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.shares import Shares

_BY_HASH = sa.select(queues.c.sha256, queues.c.id).where(queues.c.sha256.in_(KEYS))
_BY_ID = sa.select(queues).where(queues.c.id.in_(KEYS))
OLDEST_WAITING = (
    sa.select(jobs.c.id)
    .where(jobs.c.state == State.WAITING.value, jobs.c.queue_id == queues.c.id)
    .order_by(jobs.c.id)
    .limit(1)
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
    .correlate(queues)
)
_OCCUPIED = sa.select(queues.c.id, queues.c.waiting, queues.c.active, OLDEST_WAITING.scalar_subquery()).where(
    queues.c.occupied == sa.true()
)


class QueueKey(NamedTuple):
    owner: str
    group: str
    needs: Needs


@dataclass(frozen=True, slots=True, eq=False)
class Queue:
    id: int
    owner: str
    group: str
    needs: Needs


@dataclass(slots=True)
class Backlog:
    """A queue's jobs at one moment."""

    queue: Queue
    waiting: int
    active: int
    oldest_job_id: int
    waiting_since: float = 0.0  # of that job


class QueueRecord(TypedDict):
    QueueID: int
    Owner: str
    Group: str
    Waiting: int
    Active: int
    Needs: dict[str, Any]


class GridQueues:
    def __init__(self, db: JobDb, shares: Shares) -> None:
        self._shares = shares
        self._db = db
        self._ids: Cache[QueueKey, int] = Cache(20_000)
        self._queues: Cache[int, Queue] = Cache(100_000)

    def ensure(self, keys: Iterable[QueueKey]) -> dict[QueueKey, int]:
        """Makes those that are new, in a transaction of its own, so that it holds no lock among jobs."""
        ids = {key: self._ids.get(key) or 0 for key in set(keys)}
        new = {hashlib.sha256(msgspec.json.encode(key)).hexdigest(): key for key in ids if not ids[key]}

        def insert(tx: Transaction) -> Sequence[Any]:
            known = {row.sha256 for row in tx.rows_in(_BY_HASH, list(new))}
            rows = [
                (None, sha256, key.owner, key.group, msgspec.json.encode(key.needs).decode(), 0, 0, False)
                for sha256, key in sorted(new.items())
                if sha256 not in known
            ]
            tx.insert(queues, rows)
            return tx.rows_in(_BY_HASH, list(new))

        for sha256, queue_id in self._db.write(insert) if new else ():
            ids[new[sha256]] = self._ids.put(new[sha256], queue_id)
        return ids

    def load(self, tx: Transaction, ids: Iterable[int]) -> dict[int, Queue]:
        cached = {queue_id: self._queues.get(queue_id) for queue_id in set(ids)}
        found = {queue_id: queue for queue_id, queue in cached.items() if queue}
        for row in tx.rows_in(_BY_ID, list(cached.keys() - found.keys())):
            queue = Queue(row.id, row.owner, row.owner_group, msgspec.json.decode(row.needs, type=Needs))
            found[row.id] = self._queues.put(row.id, queue)
        return found

    def backlogs(self, tx: Transaction) -> list[Backlog]:
        """Every queue that has a job, waiting or leased. The cost doesn't depend on the number of jobs."""
        rows = tx.rows(_OCCUPIED)
        loaded = self.load(tx, (row[0] for row in rows))
        return [
            Backlog(loaded[queue_id], waiting, active, oldest or 0)
            for queue_id, waiting, active, oldest in rows
        ]

    def records(self, caller: Caller) -> list[QueueRecord]:
        plain = msgspec.to_builtins(Needs())
        return [
            {
                "QueueID": backlog.queue.id,
                "Owner": backlog.queue.owner,
                "Group": backlog.queue.group,
                "Waiting": backlog.waiting,
                "Active": backlog.active,
                "Needs": {
                    name: value
                    for name, value in msgspec.to_builtins(backlog.queue.needs).items()
                    if value != plain[name] or name in ("cores", "priority")
                },
            }
            for backlog in self._db.read(self.backlogs)
            if caller.is_operator or backlog.queue.owner == caller.owner
        ]
