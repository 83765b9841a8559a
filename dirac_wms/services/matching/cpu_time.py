"""CPUTime steers a job to a pilot that has the time, but never keeps it from running."""

from collections.abc import Callable, Iterator, Sequence

import sqlalchemy as sa

from dirac_wms.core.spec import Needs
from dirac_wms.core.states import LEASED
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces, jobs
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.queues import Backlog, GridQueues, Queue
from dirac_wms.services.matching.node_forecast import expected, pilot_for
from dirac_wms.services.matching.refusals import Refusal, RefusalKind
from dirac_wms.services.matching.resources import Resource, Room

PATIENCE_SECONDS = 1800
_REVIEW_SECONDS = 60
# An agent registers again at least once a minute.
_SILENT_AGENT_SECONDS = 300
# A pilot spends some of its life on starting and leaving, so even a new one can't promise more than this.
_SHARE_OF_A_LIFE = 0.85

_LIVE_CES = sa.select(ces.c.site, ces.c.shape).where(ces.c.seen_at > sa.bindparam("since"))
_WAITING_SINCE = sa.select(jobs.c.updated_at).where(jobs.c.id == sa.bindparam("job"))
_RUNNING_AT = (
    sa.select(jobs.c.site)
    .where(jobs.c.state.in_([state.value for state in LEASED]), jobs.c.queue_id == sa.bindparam("queue"))
    .distinct()
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)


def hinted_seconds(needs: Needs) -> int:
    return 0 if needs.wall_seconds or needs.time_is_computed or needs.checkpoints else needs.expected_seconds


class TimeHints:
    """The filter's part for hints. `could_take` says whether a CE suits a queue in everything else."""

    def __init__(self, could_take: Callable[[Queue, Resource], bool]) -> None:
        self._could_take = could_take
        self._ces: Sequence[Resource] | None = None
        self._forecasts: dict[tuple[str, str], Resource] = {}
        self._longer: Cache[Queue, str] = Cache(20_000)
        self._waived: set[int] = set()
        self._review_at = 0.0

    def refusal(self, queue: Queue, offered: Resource, room: Room) -> Refusal | None:
        seconds = hinted_seconds(queue.needs)
        if seconds <= room.seconds or queue.id in self._waived:
            return None
        if seconds <= offered.life_seconds * _SHARE_OF_A_LIFE:
            return Refusal(RefusalKind.TIME, f"its CPUTime is {seconds} s, so it waits for a younger pilot")
        if seconds > offered.longest_job_seconds and (longer := self._longer_ce(queue)) not in (
            "",
            offered.ce_name,
        ):
            return Refusal(
                RefusalKind.TIME, f"its CPUTime is {seconds} s, so it waits for {longer}, which has the time"
            )
        return None

    def prepare(self, tx: Transaction) -> None:
        """For a question that comes before the first `review`."""
        if self._ces is None:
            self._ces = self._live_ces(tx)

    def review(self, tx: Transaction, queues: GridQueues) -> None:
        """Reads which CEs there are, and gives up the hints that have been waited on in vain."""
        if tx.now >= self._review_at:
            self._forecasts = {}
        self._ces, self._longer = self._live_ces(tx), Cache(20_000)
        if tx.now >= self._review_at:
            self._waived = {each.queue.id for each in queues.backlogs(tx) if self._is_stuck(tx, each)}
            self._review_at = tx.now + _REVIEW_SECONDS

    def _live_ces(self, tx: Transaction) -> list[Resource]:
        """As their pilots have found them, or a job would wait for a CE whose pilots never take it."""
        known, rows = self._forecasts, tx.rows(_LIVE_CES, since=tx.now - _SILENT_AGENT_SECONDS)
        self._forecasts = {
            (site, shape): known.get((site, shape)) or expected(tx, site, shape) for site, shape in rows
        }
        return list(self._forecasts.values())

    def _is_stuck(self, tx: Transaction, backlog: Backlog) -> bool:
        """Its first job has waited long, and none of its jobs is on a CE that has the time."""
        queue = backlog.queue
        if not (backlog.waiting and hinted_seconds(queue.needs)):
            return False
        if tx.now - (tx.scalar(_WAITING_SINCE, job=backlog.oldest_job_id) or tx.now) < PATIENCE_SECONDS:
            return False
        able = {ce.ce_name for ce in self._with_the_time(queue.needs)}
        return able.isdisjoint(row.site for row in tx.rows(_RUNNING_AT, queue=queue.id))

    def _with_the_time(self, needs: Needs) -> Iterator[Resource]:
        return (ce for ce in self._ces or () if pilot_for(needs, ce).total.seconds >= needs.expected_seconds)

    def _longer_ce(self, queue: Queue) -> str:
        if (name := self._longer.get(queue)) is None:
            able = self._with_the_time(queue.needs)
            name = self._longer.put(
                queue, next((ce.ce_name for ce in able if self._could_take(queue, ce)), "")
            )
        return name
