"""Finds the second attempts that keep a waiting job from a slot, from room under a limit, or from a pilot."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.states import LEASED
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, ces, jobs, pilots
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.matching.filter import Filter, take
from dirac_wms.services.matching.refusal_cache import RefusalCache
from dirac_wms.services.matching.resources import Resource, Room, resource
from dirac_wms.services.scheduling.limits import Allowance
from dirac_wms.services.scheduling.share_state import ShareState

# An idle slot would have taken the job by now.
PATIENCE_SECONDS = 5
# Pilots that only speculate may be all that keeps a CE from starting the one that the job needs.
CE_PATIENCE_SECONDS = 60
# A payload that is told to stop may take this long to leave its slot.
_STOPPING_SECONDS = 60

_WITH_SECONDS = (
    sa.select(jobs)
    .where(jobs.c.state.in_(sorted(state.value for state in LEASED)), jobs.c.queue_id.in_(KEYS))
    .where(jobs.c.second_attempt.is_not(None))
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)
_OPEN = sa.select(*attempts.c["job_id", "number", "holder_id", "queue_id", "matched_at"])
_OF_JOBS = _OPEN.where(attempts.c.job_id.in_(KEYS), attempts.c.closed_at.is_(None))
_OF_PILOTS = _OPEN.where(attempts.c.holder_id.in_(KEYS))
_PILOTS = sa.select(*pilots.c["id", "site", "shape", "node", "started_at"]).where(pilots.c.id.in_(KEYS))
_CES = sa.select(ces.c.site, ces.c.shape)


class _Second(NamedTuple):
    id: tuple[int, int]
    queue: Queue


class _Host(NamedTuple):
    """A pilot that has second attempts."""

    pilot: Resource
    free: Room
    seconds: list[_Second]  # the youngest last


class GivingWay:
    """For one thread at a time."""

    def __init__(self, match: Filter) -> None:
        self._match = match
        self._refusals = RefusalCache(match)
        # By queue: its oldest job when attempts last gave way to it, when that was, and for how many jobs.
        self._served: dict[int, tuple[int, float, int]] = {}

    def wanted_ces(self, tx: Transaction, shares: ShareState) -> frozenset[str]:
        """Those whose next pilot could take a job that has waited long."""
        waiting = _waiting(shares, tx.now - CE_PATIENCE_SECONDS)
        self._refusals.begin()
        allowance = shares.allowance()
        return frozenset(
            ce.ce_name
            for ce in (resource(*row) for row in (tx.rows(_CES) if waiting else ()))
            if any(
                allowance.jobs_left(each.queue, ce.site) and self._fits(each.queue, ce, ce.total)
                for each in waiting
            )
        )

    def in_the_way(
        self, tx: Transaction, shares: ShareState, queue_ids: Sequence[int], wanted_ces: frozenset[str]
    ) -> list[tuple[int, int]]:
        """Among the second attempts of these queues. The caller is to stop them."""
        now = tx.now
        self._served = {key: was for key, was in self._served.items() if now - was[1] < _STOPPING_SECONDS}
        if not (waiting := _waiting(shares, now - PATIENCE_SECONDS)):
            return []
        hosts, allowance = _hosts(tx, shares, queue_ids), shares.allowance()
        found = [each.id for host in hosts if host.pilot.ce_name in wanted_ces for each in host.seconds]
        hosts = [host for host in hosts if host.pilot.ce_name not in wanted_ces]
        self._refusals.begin()
        for backlog in waiting:
            oldest, _, served = self._served.get(backlog.queue.id, (0, 0.0, 0))
            before = served = served if oldest == backlog.oldest_job_id else 0
            for host in hosts:
                while served < backlog.waiting and (gone := self._clear(backlog.queue, host, allowance)):
                    found += (each.id for each in gone)
                    served += 1
            if served > before:
                self._served[backlog.queue.id] = backlog.oldest_job_id, now, served
        return found

    def _clear(self, queue: Queue, host: _Host, allowance: Allowance) -> list[_Second]:
        """Takes from the host the fewest of its youngest that let one job of the queue start."""
        site, room, gone = host.pilot.site, replace(host.free), []
        if not allowance.jobs_left(queue, site):
            gone = [each for each in host.seconds if _frees_a_limit(each.queue, queue, site, allowance)][-1:]
            for each in gone:
                host.seconds.remove(each)
            return gone
        if not host.seconds or self._fits(queue, host.pilot, room):
            return []
        for each in reversed(host.seconds):
            take(each.queue.needs, room, -1)
            gone.append(each)
            if self._fits(queue, host.pilot, room):
                del host.seconds[-len(gone) :]
                for second in gone:
                    take(second.queue.needs, host.free, -1)
                take(queue.needs, host.free)
                return gone
        return []

    def _fits(self, queue: Queue, where: Resource, room: Room) -> bool:
        if self._refusals.bit(queue) & self._refusals.refused_by(where):
            return False
        if not self._match.refusal(queue, where, room):
            return True
        if not where.sizing:  # which judges another pilot for each queue
            self._refusals.learn(queue, [where])
        return False


def _frees_a_limit(leased: Queue, queue: Queue, site: str, allowance: Allowance) -> bool:
    """Whether a job of `leased` counts against all that is in the way, with the other limits not too low."""
    blocking = allowance.in_the_way(queue, site)
    return allowance.is_worth_a_wait(queue, site) and set(blocking) <= set(allowance.covering(leased, site))


def _waiting(shares: ShareState, since: float) -> list[Backlog]:
    found = (each for each in shares.backlogs.values() if each.waiting and each.waiting_since <= since)
    return sorted(found, key=lambda each: each.waiting_since)


def _hosts(tx: Transaction, shares: ShareState, queue_ids: Sequence[int]) -> list[_Host]:
    """The one with the youngest second attempt first."""
    seconds = set(_second_ids(tx, queue_ids))
    rows = tx.rows_in(_OF_JOBS, sorted(job_id for job_id, _ in seconds))
    rows = sorted((row for row in rows if row[:2] in seconds), key=lambda row: -row.matched_at)
    pilot_ids = list(dict.fromkeys(row.holder_id for row in rows))
    held = defaultdict(list)
    for row in sorted(tx.rows_in(_OF_PILOTS, pilot_ids), key=lambda row: row.matched_at):
        held[row.holder_id].append(_Second(row[:2], shares.queue(tx, row.queue_id)))
    hosts = {}
    for row in tx.rows_in(_PILOTS, pilot_ids):
        pilot = resource(row.site, row.shape, row.node)
        free = replace(pilot.total, seconds=pilot.life_seconds - (tx.now - row.started_at))
        for each in held[row.id]:
            take(each.queue.needs, free)
        hosts[row.id] = _Host(pilot, free, [each for each in held[row.id] if each.id in seconds])
    return [hosts[pilot_id] for pilot_id in pilot_ids]


def _second_ids(tx: Transaction, queue_ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    for job in map(Job.from_row, tx.rows_in(_WITH_SECONDS, queue_ids)):
        if second := job.second:
            yield job.id, second.number
