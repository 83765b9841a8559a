"""Pilots that keep room for a job which others would overtake for ever.

The job has had its turn, and counts against its limits. It waits for the pilot's jobs to end, for room under
a limit, or for both.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.spec import Needs
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, pilots
from dirac_wms.db.tables.share_tables import reservations
from dirac_wms.services.jobdb.counts import replace_rows, site_of
from dirac_wms.services.jobdb.queues import GridQueues, Queue
from dirac_wms.services.matching.filter import take
from dirac_wms.services.matching.refusals import shortages
from dirac_wms.services.matching.resources import PilotState, Room
from dirac_wms.services.scheduling.limits import Allowance, Limit, Limits
from dirac_wms.services.scheduling.share_state import ShareState

# A direct CE's lease is far too long to keep room for, and its agent calls several times in this.
_DIRECT_SILENCE_SECONDS = 300

DROP_RESERVATIONS = reservations.delete().where(reservations.c.pilot_id.in_(KEYS))
# With a condition on the pilots, SQLite would begin by reading all of them.
_ALL = (
    sa.select(reservations.c.pilot_id, reservations.c.queue_id, pilots.c.site, reservations.c.since)
    .add_columns(*pilots.c["ce", "state", "lease_seconds", "lease_expires_at"])
    .select_from(reservations)
    .outerjoin(pilots, pilots.c.id == reservations.c.pilot_id)
    .order_by(reservations.c.since, reservations.c.pilot_id)
)
_HELD = sa.select(attempts.c.job_id, attempts.c.queue_id, attempts.c.matched_at).where(
    attempts.c.holder_id == sa.bindparam("pilot")
)


class Reservation(NamedTuple):
    pilot_id: int
    queue_id: int
    site: str
    since: float
    ce: str

    @property
    def ce_name(self) -> str:
        return f"{self.site}/{self.ce}"


class Waiters:
    """Bounds the pilots that wait for room under limits: one for a queue, and one on a CE for a limit."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._queues: set[int] = set()
        self._places: set[tuple[Limit, str]] = set()

    def add(self, queue: Queue, ce_name: str) -> None:
        self._queues.add(queue.id)
        self._places.update((limit, ce_name) for limit in self._limits.covering(queue, site_of(ce_name)))

    def admits(self, queue: Queue, ce_name: str, allowance: Allowance) -> bool:
        blocking = allowance.in_the_way(queue, site_of(ce_name))
        return queue.id not in self._queues and not any(
            (limit, ce_name) in self._places for limit in blocking
        )


def load_reservations(tx: Transaction) -> list[Reservation]:
    """Oldest first."""
    return [
        Reservation(*row[:5])
        for row in tx.rows(_ALL)
        if row.state == PilotState.RUNNING
        and not (
            row.lease_seconds and tx.now > row.lease_expires_at - row.lease_seconds + _DIRECT_SILENCE_SECONDS
        )
    ]


def allowance_for(queue: Queue, share_state: ShareState, reserved: Iterable[Reservation]) -> Allowance:
    """What the limits leave for this queue's next job, once the jobs that have had their turn are counted."""
    allowance, counted = share_state.allowance(), Counter[int]()
    for each in takewhile(lambda each: each.queue_id != queue.id, reserved):
        backlog = share_state.backlogs.get(each.queue_id)
        counted[each.queue_id] += 1
        if (
            backlog
            and counted[each.queue_id] <= backlog.waiting
            and allowance.is_worth_a_wait(backlog.queue, each.site)
        ):
            allowance.take(backlog.queue, each.site)
    return allowance


def save_reservations(tx: Transaction, dropped: set[int], made: dict[int, int]) -> None:
    """Both are by pilot, and `made` has the queues."""
    tx.change_in(DROP_RESERVATIONS, sorted(dropped - made.keys()))
    rows = [{"pilot_id": pilot_id, "queue_id": made[pilot_id], "since": tx.now} for pilot_id in sorted(made)]
    replace_rows(tx, reservations, rows)


def declared_seconds(needs: Needs) -> int:
    return needs.wall_seconds or needs.expected_seconds


def fits(needs: Needs, room: Room) -> bool:
    return not any(shortages(needs, room))


def spare(free: Room, awaited: Needs) -> Room:
    """What other jobs can take without delaying the awaited one."""
    # If it lacks only memory, say, then the job that frees the memory frees a core too.
    cores = awaited.cores - (awaited.cores <= free.cores and not fits(awaited, free))
    return Room(
        max(free.cores - cores, 0),
        max(free.memory_mb - awaited.memory_mb, 0),
        max(free.disk_mb - awaited.disk_mb, 0),
        max(free.gpus - awaited.gpus, 0),
        free.seconds,
    )


def running_jobs(
    tx: Transaction, grid: GridQueues, pilot_id: int, ended: set[int]
) -> list[tuple[float, Needs]]:
    """Each with the seconds that it has left, by its own word. One that gave none may end at once."""
    rows = [row for row in tx.rows(_HELD, pilot=pilot_id) if row.job_id not in ended]
    queues = grid.load(tx, (row.queue_id for row in rows))
    held = ((row.matched_at, queues[row.queue_id].needs) for row in rows)
    return [(max(matched_at + declared_seconds(needs) - tx.now, 0.0), needs) for matched_at, needs in held]


def seconds_until_room(free: Room, awaited: Needs, running: Sequence[tuple[float, Needs]]) -> float:
    room = replace(free, seconds=math.inf)
    for seconds, needs in sorted(running, key=lambda job: job[0]):
        take(needs, room, -1)
        if fits(awaited, room):
            return seconds
    return 0.0
