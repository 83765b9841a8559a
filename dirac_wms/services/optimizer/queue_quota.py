"""Bounds the grid queues that one owner's jobs wait in, as their number sets the cost of every match."""

from collections import defaultdict
from collections.abc import Iterable

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import queues
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import QueueKey, key_hash

# All but the first few subjobs of a campaign stop at the first number, which leaves room for other jobs.
MOST_FOR_CAMPAIGNS, MOST_QUEUES = 1000, 1250
_FEW = 10
# A queue whose needs are long, such as a list of many sites, counts once more for each so many characters.
_CHARACTERS = 4000
CROWDED = "Waiting for a grid queue: its owner's jobs already have too many different requirements"
# Those that found no room try again after this long, in their order, and at most so many in a second.
_RETRY_SECONDS, _RETRIES_A_SECOND = 5, 200

_OCCUPIED = sa.select(queues.c.sha256).where(queues.c.sha256.in_(KEYS), queues.c.waiting > 0)
_TAKEN = sa.select(sa.func.sum(1 + sa.func.length(queues.c.needs, type_=sa.Integer) // _CHARACTERS)).where(
    queues.c.occupied == sa.true(), queues.c.waiting > 0, queues.c.owner == sa.bindparam("whose")
)


class QueueQuota:
    def __init__(self, db: JobDb) -> None:
        self._db = db
        self._let_in: Cache[QueueKey, bool] = Cache(200)  # lately, so that most jobs cost no query
        self._retry_at: dict[str, float] = {}

    def refused(self, applicants: Iterable[tuple[Job, QueueKey]]) -> set[QueueKey]:
        """The queues for which there is no room, once the ones before them have had theirs."""
        limits: dict[QueueKey, int] = {}
        for job, key in applicants:
            limits.setdefault(key, MOST_QUEUES if job.position < _FEW or job.is_merge else MOST_FOR_CAMPAIGNS)
        unknown = {key_hash(key): key for key in limits if not self._let_in.get(key)}

        def look(tx: Transaction) -> set[QueueKey]:
            occupied, wanted = {row.sha256 for row in tx.rows_in(_OCCUPIED, list(unknown))}, defaultdict(list)
            for sha256, key in unknown.items():
                if sha256 not in occupied:
                    wanted[key.owner].append(key)
            refused = set[QueueKey]()
            for owner, new in wanted.items():
                taken = tx.scalar(_TAKEN, whose=owner) or 0
                for key in new:
                    if taken < limits[key]:
                        taken += 1
                    else:
                        refused.add(key)
            return refused

        refused = self._db.read(look) if unknown else set()
        for key in unknown.values():
            if key not in refused:
                self._let_in.put(key, True)
        return refused

    def retry_time(self, owner: str, now: float) -> float:
        last = self._retry_at.get(owner, 0)
        self._retry_at[owner] = max(now + _RETRY_SECONDS, last + 1 / _RETRIES_A_SECOND)
        return self._retry_at[owner]
