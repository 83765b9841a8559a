"""Pilots that make room for a job which narrower ones would otherwise overtake for ever."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.spec import Needs
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.share_tables import reservations
from dirac_wms.db.tables import attempts, pilots
from dirac_wms.services.bookkeeping import replace_rows
from dirac_wms.services.matching import take
from dirac_wms.services.queues import GridQueues
from dirac_wms.services.refusals import shortages
from dirac_wms.services.resources import PilotState, Room

DROP_RESERVATIONS = reservations.delete().where(reservations.c.pilot_id.in_(KEYS))
# With a condition on the pilots, SQLite would begin by reading all of them.
_ALL = (
    sa.select(reservations.c.pilot_id, reservations.c.queue_id, pilots.c.site, reservations.c.since)
    .add_columns(pilots.c.state)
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


def load_reservations(tx: Transaction) -> list[Reservation]:
    """Oldest first."""
    return [Reservation(*row[:-1]) for row in tx.rows(_ALL) if row.state == PilotState.RUNNING]


def save_reservations(tx: Transaction, dropped: set[int], made: dict[int, int]) -> None:
    """Both are by pilot, and `made` has the queues."""
    tx.change_in(DROP_RESERVATIONS, sorted(dropped - made.keys()))
    replace_rows(tx, reservations, [(pilot_id, made[pilot_id], tx.now) for pilot_id in sorted(made)])


def declared_seconds(needs: Needs) -> int:
    return needs.wall_seconds or needs.expected_seconds


def fits(needs: Needs, room: Room) -> bool:
    return not any(shortages(needs, room))


def spare(free: Room, awaited: Needs) -> Room:
    """What other jobs can take without delaying the awaited one."""
    # If it lacks only memory, say, then the job that frees the memory frees a core too.
    cores = awaited.cores - (awaited.cores <= free.cores)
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
