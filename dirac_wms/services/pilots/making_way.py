"""Idle pilots that hold the cores, or the place, that a larger pilot needs.

An agent's poll marks them, and the Match Maker retires a marked pilot in the transaction that finds it
still idle. So no job is on its way to one that leaves.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.pilot_sizes import RESOURCE_NAMES, Size
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, pilots
from dirac_wms.db.tables.share_tables import reservations
from dirac_wms.services.jobdb.ledger import Ledger
from dirac_wms.services.matching.resources import CeShape, PilotState, resource
from dirac_wms.services.scheduling.demand import Order
from dirac_wms.wire.startup import FAULT_ATTRIBUTE

# The mark is a running pilot's reason.
MAKES_WAY_PREFIX = "The pilot was idle, and makes way for one of "
# A batch system that has room starts a pilot within this.
QUEUED_SECONDS = 60

_IS_RUNNING = pilots.c.state == PilotState.RUNNING.value
_IDLE = (
    sa.select(*pilots.c["id", "ce", "shape", "node", "reason"])
    .where(_IS_RUNNING, pilots.c.site == sa.bindparam("at"))
    .where(~sa.exists().where(attempts.c.holder_id == pilots.c.id))
    .where(~sa.exists().where(reservations.c.pilot_id == pilots.c.id))
    .order_by(pilots.c.id)
)
_ALIVE = sa.select(*pilots.c["state", "shape", "created_at"]).where(
    pilots.c.state.in_([each.value for each in PilotState if each is not PilotState.ENDED]),
    pilots.c.site == sa.bindparam("at"),
    pilots.c.ce == sa.bindparam("name"),
)
_MARK = pilots.update().where(pilots.c.id.in_(KEYS), _IS_RUNNING)


class IdlePilot(NamedTuple):
    id: int
    ce: str
    size: Size
    is_marked: bool


def idle_pilots(tx: Transaction, site: str) -> list[IdlePilot]:
    """One that holds a bad node's slot is of use there, so it is left out."""
    return [
        IdlePilot(row.id, row.ce, pilot.shape.size, row.reason.startswith(MAKES_WAY_PREFIX))
        for row in tx.rows(_IDLE, at=site)
        if (pilot := resource(site, row.shape, row.node)).shape.size
        and not pilot.attributes.get(FAULT_ATTRIBUTE)
    ]


def in_the_way(
    tx: Transaction, site: str, ce: CeShape, idle: Sequence[IdlePilot], wanted: Counter[Order]
) -> dict[int, Size]:
    """By id, the pilots to mark and the size that each makes way for. `wanted` is as if the CE had room."""
    alive = tx.rows(_ALIVE, at=site, name=ce.name)
    counts = {order.size: count for order, count in wanted.items() if order.ce_name == f"{site}/{ce.name}"}
    refused = {each.size for each in ce.refused_sizes}
    idle = [each for each in idle if each.ce == ce.name]
    found: dict[int, Size] = {}
    # Nothing says which nodes the batch system would clear for a queued pilot, so all smaller ones go.
    for size, (count, oldest) in _queued(site, alive).items():
        if size not in refused and count + counts.get(size, 0) > 0 and tx.now - oldest >= QUEUED_SECONDS:
            found |= {each.id: size for each in idle if _is_smaller(each.size, size)}
    # The agent sees a pilot's end later than the server does, and no second one need leave meanwhile.
    places = max(0, ce.full_at - len(alive))
    for larger, count in counts.items() if ce.full_at else ():
        if larger and count > 0:
            smaller = [each for each in idle if each.id not in found and _is_smaller(each.size, larger)]
            smaller.sort(key=lambda each: not each.is_marked)
            found |= {each.id: larger for each in smaller[: max(0, count - places)]}
            places = max(0, places - count)
    return {each.id: found[each.id] for each in idle if each.id in found and not each.is_marked}


def mark(ledger: Ledger, sizes: dict[int, Size]) -> None:
    for pilot_id, size in sorted(sizes.items()):
        ledger.tx.change_in(_MARK, [pilot_id], reason=f"{MAKES_WAY_PREFIX}{size}")
    ledger.notification.pilots.update(sizes)


def _queued(site: str, alive: Sequence[Any]) -> dict[Size, tuple[int, float]]:
    """By size, how many there are and when the oldest was made."""
    found: dict[Size, tuple[int, float]] = {}
    for row in alive:
        if row.state == PilotState.SUBMITTED and (size := resource(site, row.shape).shape.size):
            count, oldest = found.get(size, (0, row.created_at))
            found[size] = count + 1, min(oldest, row.created_at)
    return found


def _is_smaller(size: Size, other: Size) -> bool:
    """A job that an idle pilot of its own size doesn't take would have each new one replaced in turn."""
    return any(getattr(size, name) < getattr(other, name) for name in RESOURCE_NAMES)
