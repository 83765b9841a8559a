"""How the blocks of a combined campaign stand: each value's or node's results, and what waits for them."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Transaction
from dirac_wms.db.tables import jobs

_WITHIN = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
_STANDING = (
    sa.select(jobs.c.id, jobs.c.minor_status, jobs.c.state)
    .where(jobs.c.id.in_(KEYS))
    .with_hint(jobs, FORCE_PRIMARY, "mysql")
)
_LAST_OPEN = (
    sa.select(jobs.c.id)
    .where(_WITHIN, jobs.c.state != State.OUTPUTREADY.value)
    .order_by(jobs.c.id.desc())
    .limit(1)
    .with_hint(jobs, FORCE_PRIMARY, "mysql")
)
_FAILED_ENDS = sa.select(sa.func.min(jobs.c.id), sa.func.max(jobs.c.id)).where(
    jobs.c.state == State.FAILED.value, jobs.c.queue_id == 0, _WITHIN
)
_PLAIN = ("Finished", "Merged")


def standing_merges(tx: Transaction, parent: Progress) -> dict[int, str]:
    """The final merges that have succeeded, each with what it says that it did."""
    rows = tx.rows_in(_STANDING, [parent.first_id + position for position in parent.layout.final_merges])
    return {row.id: merge_status(row) for row in sorted(rows) if row.state == State.OUTPUTREADY}


def merge_status(merge: Any) -> str:
    """A user's own program says no more than any job that has finished."""
    return "Merged" if merge.minor_status in _PLAIN else str(merge.minor_status)


def ending(tx: Transaction, parent: Progress) -> tuple[str | None, str]:
    """Once all have ended: its `merge_status`, or else None and a sentence on the merges that stand."""
    standing, layout = standing_merges(tx, parent), parent.layout
    unmerged = (parent.ids(block.leaves) for block in layout.blocks if not block.merges)
    is_whole = parent.counts[State.OUTPUTREADY] == parent.total
    if len(standing) < len(layout.final_merges) or not (is_whole or not holding_up(tx, unmerged)):
        return None, f". {len(standing)} of its {len(layout.final_merges)} merges succeeded" * bool(standing)
    if notes := [
        f"{status} (merge job {job_id})" for job_id, status in standing.items() if status != "Merged"
    ]:
        return notes[0] + f", and {len(notes) - 1} more merges have a note" * (len(notes) > 1), ""
    return "Merged" if standing else None, ""


def holding_up(tx: Transaction, spans: Iterable[range]) -> list[int]:
    """For each span of ids, the last job that hasn't succeeded or isn't made yet, if there is one."""
    found: list[int] = []
    for span in spans:
        if not tx.row(_STANDING, keys=[span[-1]]):
            found.append(span[-1])
        elif job_id := tx.scalar(_LAST_OPEN, first=span[0], last=span[-1]):
            found.append(job_id)
    return found


def may_spare_others(tx: Transaction, parent: Progress) -> bool:
    """Whether all the failures so far are in one block, while another has subjobs that could run."""
    ends = tx.row(_FAILED_ENDS, first=parent.first_id, last=parent.first_id + parent.leaves - 1)
    first, last = ((job_id or parent.first_id) - parent.first_id for job_id in ends)
    block = parent.layout.block(first)
    stopped = (State.READY, State.HELD, State.FAILED, State.KILLED)
    going = parent.total - sum(parent.counts[state] for state in stopped)
    return parent.layout.block(last) is block and going > len(block.leaves) - parent.finished
