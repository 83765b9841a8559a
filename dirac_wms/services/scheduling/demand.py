"""How many pilots of each size a site's CEs should add or cancel."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from dirac_wms.core.pilot_sizes import Size
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.matching.filter import Filter, jobs_that_fit
from dirac_wms.services.matching.node_forecast import expected, of_size, pilot_for
from dirac_wms.services.matching.resources import CeShape, PilotState, Resource, shape_json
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


class Order(NamedTuple):
    """What a count of pilots is for."""

    ce_name: str
    size: Size | None  # None where the CE's pilots have one size


class _Line(NamedTuple):
    """A kind of pilot that hasn't called yet, and the jobs that would be sent such a one."""

    ce: Resource
    pilot: Resource
    backlogs: Sequence[Backlog]

    @property
    def order(self) -> Order:
        return Order(self.ce.ce_name, self.pilot.shape.size)


def pilots_wanted(
    tx: Transaction,
    match: Filter,
    share_state: ShareState,
    limit_reservations: LimitReservations,
    site: str,
    offered: Sequence[Resource],
    refused: Container[Order],
    full: Container[Order],
    spares: Mapping[Order, int],
) -> Counter[Order]:
    """Below 0, that many queued pilots have no job. Each job is counted once.

    No job counts on a queued pilot whose size is `refused`, since that is stuck. One of them stays for as
    long as its jobs wait, in case a person releases it or a cloud adds a node. Where a size is `full`,
    its queued pilots count, and no more are wanted. While jobs count on a size, its `spares` are wanted too.
    """
    tally = _Tally(tx, match, share_state, limit_reservations)
    forecast, lines = cache(partial(expected, tx)), cache(tally.lines)
    # This site's come first, so that no two sites both cancel theirs.
    rows = sorted(tx.rows(_QUEUED, at=site, since=tx.now - PATIENCE_SECONDS), key=lambda row: row[0] != site)
    queued, hopes = [], set()
    for at, shape, count, recent in rows:
        ce_shape, size = _parts(shape)
        ce = forecast(at, ce_shape)
        line = lines(ce).get(size) or _Line(ce, of_size(ce, size) if size else ce, ())
        if line.order in refused and line.backlogs:
            hopes.add(line.order)
            line = line._replace(backlogs=())
        queued.append((line, count, recent))
    busy = [tally.fill(line, count - recent, is_late=True) for line, count, recent in queued]
    busy = [late + tally.fill(line, recent) for (line, _, recent), late in zip(queued, busy, strict=True)]
    open_lines = [line for ce in offered for line in lines(ce).values() if line.order not in full]
    wanted: Counter[Order] = Counter()
    if tally.any_limited:
        # Or the oldest jobs would have all of a limit's room, and no pilot would come that the others fit.
        sent = {line.order for line, _, _ in queued}
        for line in open_lines:
            if line.order.size and line.order not in sent:
                wanted[line.order] = tally.fill(line, 1)
    for line in open_lines:
        wanted[line.order] += tally.fill(line, math.inf)
    surplus: Counter[Order] = Counter()
    counted_on = set()
    for (line, count, _), used in zip(queued, busy, strict=True):
        is_awaited = tally.takes_a_turn(line)
        if needed := used or is_awaited or tally.needs_a_scout(line):
            counted_on.add(line.order)
        surplus[line.order] += count - needed
    surplus.subtract(hopes)
    for order in counted_on.intersection(spares):
        is_open = any(line.order == order for line in open_lines)
        surplus[order] -= spares[order] if is_open else min(spares[order], surplus[order])
    for line in open_lines:
        if line.order not in surplus:
            is_awaited = tally.takes_a_turn(line)
            wanted[line.order] = wanted[line.order] or int(is_awaited or tally.needs_a_scout(line))
    wanted.subtract({order: count for order, count in surplus.items() if not wanted[order]})
    return wanted


@lru_cache(maxsize=2000)
def _parts(pilot_shape: str) -> tuple[str, Size | None]:
    """Its CE as that was when the pilot was made, and its size."""
    shape = msgspec.json.decode(pilot_shape, type=CeShape)
    return shape_json(msgspec.structs.replace(shape, size=None)), shape.size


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
        self.any_limited = any(backlog.queue.id in share_state.limited for backlog in self._left)
        self._allowance = allowance = share_state.allowance()
        self._waiters = Waiters(share_state.limits)
        self._provided_for: set[int] = set()
        self._late: dict[str, list[tuple[Queue, int]]] = defaultdict(list)
        for each in load_reservations(tx) if self.any_limited else ():
            backlog = share_state.backlogs.get(each.queue_id)
            if backlog and backlog.waiting and allowance.must_wait(backlog.queue, each.site):
                allowance.take(backlog.queue, each.site)
                self._waiters.add(backlog.queue, each.ce_name)

    def lines(self, ce: Resource) -> dict[Size | None, _Line]:
        """A large pilot may wait long, so a small job counts on none, although it may run in one."""
        if not ce.sizing:
            return {None: _Line(ce, ce, self._left)}
        by_pilot: dict[Resource, list[Backlog]] = defaultdict(list)
        for backlog in self._left:
            by_pilot[pilot_for(backlog.queue.needs, ce)].append(backlog)
        return {pilot.shape.size: _Line(ce, pilot, backlogs) for pilot, backlogs in by_pilot.items()}

    def fill(self, line: _Line, most: float, is_late: bool = False) -> int:
        """Counts jobs off into at most so many such pilots, and returns how many they take."""
        if not most:
            return 0
        pilot, used, allowance = line.pilot, 0.0, self._allowance
        with self._at(pilot) as late:
            for backlog in line.backlogs:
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

    def takes_a_turn(self, line: _Line) -> bool:
        """Whether one such pilot should wait for room under a limit. Its jobs then call for no other."""
        if not self.any_limited:
            return False
        pilot, neglected = line.pilot, self._neglected(line.ce)
        found = {
            queue.id
            for queue in (backlog.queue for backlog in line.backlogs if backlog.waiting)
            if queue.id in self._share_state.limited
            and queue.id not in self._provided_for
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

    def needs_a_scout(self, line: _Line) -> bool:
        """Whether some job may fit there after all, which one pilot would find out."""
        pilot = line.pilot
        return pilot.unseen and any(
            backlog.waiting
            and self._match.is_worth_a_scout(backlog.queue, pilot)
            and self._allowance.jobs_left(backlog.queue, pilot.site)
            for backlog in line.backlogs
        )
