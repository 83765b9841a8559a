"""The figures that an operator watches, read so that no scrape is costly and none hangs."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import WmsError
from dirac_wms.db.counters import all_counters
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.installation import Fact, facts
from dirac_wms.db.tables import jobs, pilots, progress
from dirac_wms.db.tables.archive_tables import departures
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.services.sandboxes.sandboxes import USED_BYTES
from dirac_wms.services.wms import Wms

T = TypeVar("T")

# A reading is used for this many times as long as it took, which bounds the database's share of the work.
_REUSE = 50
_LONGEST_REUSE_SECONDS = 120

# It reads only an index.
_JOBS = sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)
_PARENTS = sa.select(jobs.c.state).where(jobs.c.id.in_(sa.select(progress.c.job_id)))
_PILOTS = (
    sa.select(pilots.c.state, pilots.c.site, sa.func.count())
    .where(pilots.c.state.in_([state.value for state in PilotState if state is not PilotState.ENDED]))
    .group_by(pilots.c.state, pilots.c.site)
)
_WAITING_SINCE = sa.select(jobs.c.updated_at).where(jobs.c.id.in_(KEYS))
_DEPARTING = sa.select(sa.func.sum(departures.c.size - departures.c.cleared))
_SANDBOX_BYTES = sa.select(sa.func.sum(USED_BYTES))


@dataclass(frozen=True, slots=True)
class Pulse:
    """Its cost doesn't depend on the number of jobs."""

    counters: dict[str, int]
    queues: int
    waiting: int
    leased: int
    longest_wait_seconds: float
    pilots: dict[tuple[str, str], int]  # by state and site
    departing: int
    sandbox_bytes: int
    is_paused: bool  # since a restore


class Probe(Generic[T]):
    """Reads in a thread of its own, one reading at a time however many ask."""

    def __init__(self, read: Callable[[], T], reuse: float = 0) -> None:
        self._read = read
        self._reuse = reuse
        self._lock = threading.Lock()
        self._reading: Future[T | None] = Future()
        self._stale_at = self.began_at = -math.inf

    def start(self) -> "Future[T | None]":
        """The result is None if the database refused."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._reading, self._stale_at, self.began_at = Future(), math.inf, time.monotonic()
                threading.Thread(
                    target=self._run, args=[self._reading], name="health probe", daemon=True
                ).start()
            return self._reading

    def _run(self, reading: "Future[T | None]") -> None:
        result, reuse = None, 0.0
        try:
            result = self._read()
            reuse = min((time.monotonic() - self.began_at) * self._reuse, _LONGEST_REUSE_SECONDS)
        except WmsError:
            pass
        finally:
            self._stale_at = time.monotonic() + reuse
            reading.set_result(result)


class Health:
    def __init__(self, wms: Wms) -> None:
        self._wms = wms
        self.pulse = Probe(lambda: wms.db.read(self._pulse))
        self.states = Probe(lambda: wms.db.read(_states), _REUSE)
        self.archive = Probe(lambda: wms.archive.read(all_counters))

    def _pulse(self, tx: Transaction) -> Pulse:
        backlogs = self._wms.queues.backlogs(tx)
        heads = tx.rows_in(_WAITING_SINCE, [backlog.oldest_job_id for backlog in backlogs if backlog.waiting])
        return Pulse(
            counters=all_counters(tx),
            queues=len(backlogs),
            waiting=sum(backlog.waiting for backlog in backlogs),
            leased=sum(backlog.active for backlog in backlogs),
            longest_wait_seconds=max((tx.now - row.updated_at for row in heads), default=0),
            pilots={(state, site): count for state, site, count in tx.rows(_PILOTS)},
            departing=int(tx.scalar(_DEPARTING) or 0),
            sandbox_bytes=int(tx.scalar(_SANDBOX_BYTES) or 0),
            is_paused=Fact.PAUSED in facts(tx),
        )


def _states(tx: Transaction) -> Counter[str]:
    """Without parents, which never run."""
    return Counter(dict(tx.rows(_JOBS))) - Counter(row.state for row in tx.rows(_PARENTS))
