"""Grid queues: one for each set of jobs that matching can't tell apart."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from dirac_wms.core.fair_share import Lengths
from dirac_wms.core.spec import Needs
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, LostRace, Transaction
from dirac_wms.db.tables import jobs, queues
from dirac_wms.db.tables.share_tables import job_lengths, queue_changes, queue_lookups
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.counts import mark_rules_changed, replace_rows
from dirac_wms.services.jobdb.ledger import JobDb, Ledger

# An id that was looked up is trusted for much less time than an unused queue is kept.
_TRUST_SECONDS, _UNUSED_SECONDS = 600, 24 * 3600
_DROP_BATCH = 500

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
_OCCUPIED_IDS = _OCCUPIED.with_only_columns(queues.c.id)
_IS_OLD = queue_lookups.c.at < sa.bindparam("before")
_UNUSED = (
    sa.select(queues.c.id)
    .join(queue_lookups, queue_lookups.c.queue_id == queues.c.id)
    .where(_IS_OLD, queues.c.occupied == sa.false())
    .limit(_DROP_BATCH)
)
_STILL_OLD = sa.select(queue_lookups.c.queue_id).where(queue_lookups.c.queue_id.in_(KEYS), _IS_OLD)


class QueueKey(NamedTuple):
    owner: str
    group: str
    needs: Needs


def key_hash(key: QueueKey) -> str:
    return hashlib.sha256(msgspec.json.encode(key)).hexdigest()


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
    lengths: Lengths = field(default_factory=Lengths)


class GridQueues:
    def __init__(self, db: JobDb) -> None:
        self._db = db
        self._ids: Cache[QueueKey, tuple[int, float]] = Cache(20_000)
        self._queues: Cache[int, Queue] = Cache(100_000)

    def ensure(self, keys: Iterable[QueueKey]) -> dict[QueueKey, int]:
        """Makes those that are new, in a transaction of its own, so that it holds no lock among jobs."""
        now, cached = time.monotonic(), {key: self._ids.get(key) for key in set(keys)}
        ids = {key: entry[0] if entry and now < entry[1] else 0 for key, entry in cached.items()}
        new = {key_hash(key): key for key in ids if not ids[key]}

        def insert(tx: Transaction) -> Sequence[Any]:
            known = {row.sha256 for row in tx.rows_in(_BY_HASH, list(new))}
            rows = [
                {
                    "sha256": sha256,
                    "owner": key.owner,
                    "owner_group": key.group,
                    "needs": msgspec.json.encode(key.needs).decode(),
                    "waiting": 0,
                    "active": 0,
                    "occupied": False,
                }
                for sha256, key in sorted(new.items())
                if sha256 not in known
            ]
            tx.insert(queues, rows)
            found = sorted(tx.rows_in(_BY_HASH, list(new)), key=lambda row: row.id)
            replace_rows(tx, queue_lookups, [{"queue_id": row.id, "at": tx.now} for row in found])
            # One may have been dropped just before it was marked.
            if len(tx.rows_in(_BY_ID, [row.id for row in found])) != len(new):
                raise LostRace
            return found

        for sha256, queue_id in self._db.write(insert) if new else ():
            ids[new[sha256]] = self._ids.put(new[sha256], (queue_id, now + _TRUST_SECONDS))[0]
        return ids

    def drop_unused(self) -> bool:
        """A background duty: deletes the queues that are empty, and that no job has asked for in a day."""
        seen = [row.id for row in self._db.read(lambda tx: tx.rows(_UNUSED, before=tx.now - _UNUSED_SECONDS))]

        def drop(ledger: Ledger) -> None:
            tx = ledger.tx
            # A server may not have seen them empty yet, so each starts afresh.
            mark_rules_changed(tx, ledger.exclude_others())
            old = tx.rows_in(_STILL_OLD.with_for_update(), seen, before=tx.now - _UNUSED_SECONDS)
            ids = [row.queue_id for row in old]
            for key in (
                queues.c.id,
                queue_lookups.c.queue_id,
                queue_changes.c.queue_id,
                job_lengths.c.queue_id,
            ):
                tx.change_in(key.table.delete().where(key.in_(KEYS)), ids)

        if seen:
            self._db.change(drop)
            self._ids.clear()
        return len(seen) == _DROP_BATCH

    def load(self, tx: Transaction, ids: Iterable[int]) -> dict[int, Queue]:
        cached = {queue_id: self._queues.get(queue_id) for queue_id in set(ids)}
        found = {queue_id: queue for queue_id, queue in cached.items() if queue}
        for row in tx.rows_in(_BY_ID, list(cached.keys() - found.keys())):
            queue = Queue(row.id, row.owner, row.owner_group, msgspec.json.decode(row.needs, type=Needs))
            found[row.id] = self._queues.put(row.id, queue)
        return found

    def occupied(self, tx: Transaction) -> list[Queue]:
        """At a fraction of the cost of `backlogs`."""
        return list(self.load(tx, (row[0] for row in tx.rows(_OCCUPIED_IDS))).values())

    def backlogs(self, tx: Transaction) -> list[Backlog]:
        """Every queue that has a job, waiting or leased. The cost doesn't depend on the number of jobs."""
        rows = tx.rows(_OCCUPIED)
        loaded = self.load(tx, (row[0] for row in rows))
        return [
            Backlog(loaded[queue_id], waiting, active, oldest or 0)
            for queue_id, waiting, active, oldest in rows
        ]
