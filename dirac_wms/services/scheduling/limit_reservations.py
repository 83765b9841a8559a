"""Finds the jobs that the room under a full limit would pass by, although it is their turn.

An ending job frees a slot and its part of a limit together, and its pilot fills both at once with the first
job in turn that fits there. A job further ahead that doesn't fit there needs a pilot that waits for it.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.states import LEASED
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts, jobs, pilots
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.counts import Movement
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.resources import Resource, Room, resource
from dirac_wms.services.scheduling.fair_share import OVERDUE_TURN, FairShareOrder
from dirac_wms.services.scheduling.limits import Allowance, Limit
from dirac_wms.services.scheduling.reservations import load_reservations
from dirac_wms.services.scheduling.share_state import ShareState

# A sample is enough: if all of it fits a job, then that job gets the room when one of them ends.
_QUEUES_ASKED, _JOBS_ASKED = 5, 4
_MEMORY_SECONDS = 5

_HOSTS = (
    sa.select(pilots.c.site, pilots.c.shape, pilots.c.node, pilots.c.started_at)
    .select_from(jobs)
    .join(attempts, sa.and_(attempts.c.job_id == jobs.c.id, attempts.c.number == jobs.c.attempts))
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .where(jobs.c.state.in_([state.value for state in LEASED]), jobs.c.queue_id == sa.bindparam("queue"))
    .where(sa.or_(sa.bindparam("at") == "", pilots.c.site == sa.bindparam("at")))
    .limit(_JOBS_ASKED)
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)


class _Holder(NamedTuple):
    """A leased job that counts against a limit."""

    queue: Queue
    pilot: Resource
    seconds_left: float  # the pilot's


class _Forecast(NamedTuple):
    made_at: float
    known: frozenset[int]  # the queues that were waiting under the limit
    passed: dict[int, int]  # those that its room would pass by, each with its oldest job


class LimitReservations:
    """For the thread that has the ShareState."""

    def __init__(self, match: Filter, share_state: ShareState) -> None:
        self._match = match
        self._share_state = share_state
        self._forecasts: Cache[Limit, _Forecast] = Cache(2000)

    def threatens(self, tx: Transaction, allowance: Allowance, queue: Queue, site: str) -> bool:
        """Whether only full limits keep it from this site, and each would give its room to a later job."""
        blocking = allowance.in_the_way(queue, site)
        return (
            bool(blocking)
            and all(self._passes(tx, limit, queue) for limit in blocking)
            and allowance.is_worth_a_wait(queue, site)
        )

    def _passes(self, tx: Transaction, limit: Limit, queue: Queue) -> bool:
        waiting = self._share_state.waiting_under.get(limit, ())
        if len(waiting) < 2 or queue.id not in waiting:
            return False
        forecast, oldest = self._forecasts.get(limit), self._share_state.backlogs[queue.id].oldest_job_id
        if (
            not forecast
            or not 0 <= tx.now - forecast.made_at < _MEMORY_SECONDS
            or queue.id not in forecast.known
            or forecast.passed.get(queue.id, oldest) != oldest  # it has had that turn
        ):
            passed = {backlog.queue.id: backlog.oldest_job_id for backlog in self._passed(tx, limit)}
            forecast = self._forecasts.put(limit, _Forecast(tx.now, frozenset(waiting), passed))
        return queue.id in forecast.passed

    def _passed(self, tx: Transaction, limit: Limit) -> list[Backlog]:
        """The queues that come before one which would inherit some job's room."""
        holders = self._holders(tx, limit)
        if not holders:
            return []
        waiting, allowance = self._share_state.waiting_under[limit], self._share_state.allowance()
        line = [backlog for backlog in self._turns(tx) if backlog.queue.id in waiting]
        return line[: max(self._heir(line, allowance, holder) for holder in holders)]

    def _heir(self, line: list[Backlog], allowance: Allowance, holder: _Holder) -> int:
        """Its place in the line. If the pilot has no time for any job, another like it will follow."""
        pilot = holder.pilot
        rooms: list[Room] = [replace(pilot.total, seconds=holder.seconds_left), pilot.total]
        for room in rooms[: 1 if holder.seconds_left == math.inf else 2]:
            for place, backlog in enumerate(line):
                queue = backlog.queue
                if not self._match.refusal(queue, pilot, room) and allowance.could_follow(
                    holder.queue, queue, pilot.site
                ):
                    return place
        return 0

    def _turns(self, tx: Transaction) -> FairShareOrder:
        share_state = self._share_state
        reserved = [
            (share_state.backlogs[each.queue_id].queue, each.site)
            for each in load_reservations(tx)
            if each.queue_id in share_state.backlogs
        ]
        # Each server counts its own tenth turns. All can agree that one overdue job at a time goes first.
        streaks = {who: OVERDUE_TURN for who, owner in share_state.owners.items() if len(owner.line) > 1}
        for queue in [
            *(b.queue for b in share_state.backlogs.values() if b.active),
            *(q for q, _ in reserved),
        ]:
            who = queue.group, queue.owner
            if who in streaks and queue.needs.priority < share_state.owners[who].line[0].queue.needs.priority:
                del streaks[who]
        leased = Counter((queue.id, site) for queue, site in reserved)
        return FairShareOrder(share_state, tx.now, Movement(leased=leased), streaks)

    def _holders(self, tx: Transaction, limit: Limit) -> set[_Holder]:
        found = set()
        for queue, _ in self._share_state.leased_under(limit).most_common(_QUEUES_ASKED):
            for site, shape, node, started_at in tx.rows(_HOSTS, queue=queue.id, at=limit.site):
                pilot = resource(site, shape, node)
                found.add(_Holder(queue, pilot, _seconds_left(pilot, started_at or tx.now, tx.now)))
        return found


def _seconds_left(pilot: Resource, started_at: float, now: float) -> float:
    if pilot.shape.mode == "direct":
        return pilot.total.seconds
    # A start-up script may have shortened its life.
    own_word = pilot.attributes.get("GLIDEIN_ToDie")
    ends_at = own_word if isinstance(own_word, int | float) else math.inf
    return min(ends_at, started_at + pilot.total.seconds) - now
