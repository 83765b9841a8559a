"""How many pilots a site's CEs should add or cancel."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.filter import Filter, jobs_that_fit
from dirac_wms.services.matching.node_forecast import expected
from dirac_wms.services.matching.resources import PilotState, Resource
from dirac_wms.services.scheduling.limit_reservations import LimitReservations
from dirac_wms.services.scheduling.reservations import Waiters, load_reservations
from dirac_wms.services.scheduling.share_state import ShareState, place

# A pilot that has been queued for longer may never start, so other sites stop counting on it.
PATIENCE_SECONDS = 600

_IS_RECENT = pilots.c.created_at > sa.bindparam("since")
_QUEUED = (
    sa.select(pilots.c.site, pilots.c.shape, sa.func.count(), sa.func.count(sa.case((_IS_RECENT, 1))))
    .where(pilots.c.state == PilotState.SUBMITTED.value, pilots.c.lease_seconds == 0)
    .where((pilots.c.site == sa.bindparam("at")) | _IS_RECENT)
    .group_by(pilots.c.site, pilots.c.ce, pilots.c.shape)
)


class _Queued(NamedTuple):
    """Pilots of one CE that haven't called yet."""

    pilot: Resource
    pilots: int
    recent: int


def pilots_wanted(
    tx: Transaction,
    match: Filter,
    share_state: ShareState,
    limit_reservations: LimitReservations,
    site: str,
    offered: Sequence[Resource],
) -> Counter[str]:
    """By the CE's full name. Below 0, that many queued pilots have no job. Each job is counted once."""
    tally = _Tally(tx, match, share_state, limit_reservations)
    # This site's come first, so that no two sites both cancel theirs.
    rows = sorted(tx.rows(_QUEUED, at=site, since=tx.now - PATIENCE_SECONDS), key=lambda row: row[0] != site)
    queued = [_Queued(expected(tx, at, shape), count, recent) for at, shape, count, recent in rows]
    busy = [tally.fill(pilot, count - recent, is_late=True) for pilot, count, recent in queued]
    busy = [late + tally.fill(each.pilot, each.recent) for each, late in zip(queued, busy, strict=True)]
    wanted = Counter({pilot.ce_name: tally.fill(pilot, math.inf) for pilot in offered})
    surplus: Counter[str] = Counter()
    for (pilot, count, _), used in zip(queued, busy, strict=True):
        is_awaited = tally.takes_a_turn(pilot)
        surplus[pilot.ce_name] += count - (used or is_awaited or tally.needs_a_scout(pilot))
    for pilot in offered:
        if pilot.ce_name not in surplus:
            is_awaited = tally.takes_a_turn(pilot)
            wanted[pilot.ce_name] = wanted[pilot.ce_name] or int(is_awaited or tally.needs_a_scout(pilot))
    wanted.subtract({name: count for name, count in surplus.items() if not wanted[name]})
    return wanted


class _Tally:
    """The waiting jobs and what the limits leave, as they are counted off into pilots."""

    def __init__(
        self, tx: Transaction, match: Filter, share_state: ShareState, limit_reservations: LimitReservations
    ) -> None:
        self._tx = tx
        self._match = match
        self._share_state = share_state
        self._limit_reservations = limit_reservations
        self._left = [replace(b) for b in sorted(share_state.backlogs.values(), key=place) if b.waiting]
        self._limited = [backlog for backlog in self._left if backlog.queue.id in share_state.limited]
        self._allowance = allowance = share_state.allowance()
        self._waiters = Waiters(share_state.limits)
        self._provided_for: set[int] = set()
        self._late: dict[str, list[tuple[Queue, int]]] = defaultdict(list)
        for each in load_reservations(tx) if self._limited else ():
            backlog = share_state.backlogs.get(each.queue_id)
            if backlog and backlog.waiting and allowance.must_wait(backlog.queue, each.site):
                allowance.take(backlog.queue, each.site)
                self._waiters.add(backlog.queue, each.ce_name)

    def fill(self, pilot: Resource, most: float, is_late: bool = False) -> int:
        """Counts jobs off into at most so many such pilots, and returns how many they take."""
        if not most:
            return 0
        used, allowance = 0.0, self._allowance
        with self._at(pilot) as late:
            for backlog in self._left:
                if backlog.waiting and not self._match.refusal(backlog.queue, pilot, pilot.total):
                    each = jobs_that_fit(backlog.queue.needs, pilot.total)
                    permitted = allowance.jobs_left(backlog.queue, pilot.site)
                    jobs = int(min(backlog.waiting, permitted, (most - used) * each + 1e-9))
                    allowance.take(backlog.queue, pilot.site, jobs)
                    if is_late and jobs:
                        late.append((backlog.queue, jobs))
                    backlog.waiting -= jobs
                    used += jobs / each
        return math.ceil(round(used, 9))

    @contextlib.contextmanager
    def _at(self, pilot: Resource) -> Iterator[list[tuple[Queue, int]]]:
        """Pilots that may never start use up a limit only for their own CE, or it would lie unused."""
        late = self._late[pilot.ce_name]
        for queue, jobs in late:
            self._allowance.take(queue, pilot.site, jobs)
        yield late
        for queue, jobs in late:
            self._allowance.take(queue, pilot.site, -jobs)

    def takes_a_turn(self, pilot: Resource) -> bool:
        """Whether one such pilot should wait for room under a limit. Its jobs then call for no other."""
        neglected = self._neglected(pilot) if self._limited else None
        found = {
            queue.id
            for queue in (backlog.queue for backlog in self._limited if backlog.waiting)
            if queue.id not in self._provided_for
            and (
                queue.id == neglected
                or self._limit_reservations.threatens(self._tx, self._allowance, queue, pilot.site)
            )
            and self._waiters.admits(queue, pilot.ce_name, self._allowance)
            and (
                not self._match.refusal(queue, pilot, pilot.total)
                or self._match.is_worth_a_scout(queue, pilot)
            )
        }
        self._provided_for |= found
        return bool(found)

    def _neglected(self, pilot: Resource) -> int | None:
        """The queue that has a turn out of order on this CE, if it waits with others for a limit's room."""
        share_state, allowance = self._share_state, self._allowance

        def could_start(queue: Queue) -> bool:
            is_permitted = allowance.is_worth_a_wait(queue, pilot.site)
            return is_permitted and not self._match.refusal(queue, pilot, pilot.total)

        due = share_state.aging.due(pilot.ce_name, self._tx.now, share_state.backlogs, could_start)
        is_blocked = due and allowance.must_wait(due.queue, pilot.site) and share_state.has_rivals(due.queue)
        return due.queue.id if due and is_blocked else None

    def needs_a_scout(self, pilot: Resource) -> bool:
        """Whether some job may fit there after all, which one pilot would find out."""
        return pilot.unseen and any(
            backlog.waiting
            and self._match.is_worth_a_scout(backlog.queue, pilot)
            and self._allowance.jobs_left(backlog.queue, pilot.site)
            for backlog in self._left
        )
