"""A sample is a split by events with the campaigns that extend it. These are its parts, in the order of ids.

The final merge of a part takes the subjobs of the earlier parts too. So the parts are archived together, and
brought back together, the newest first.
"""

from collections import defaultdict
from collections.abc import Iterable

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import extensions, jobs, progress

_SAMPLES = sa.select(extensions).where(extensions.c.job_id.in_(KEYS))
_PARTS = sa.select(extensions).where(extensions.c.sample_id.in_(KEYS)).order_by(extensions.c.job_id)
_STATES = sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(KEYS))
_LEAVES = sa.select(*progress.c["job_id", "first_id", "leaves"]).where(progress.c.job_id.in_(KEYS))


def samples_of(tx: Transaction, root_ids: Iterable[int]) -> dict[int, list[int]]:
    """For those that belong to a sample of several parts, all its parts."""
    firsts = {root_id: root_id for root_id in root_ids}
    firsts |= dict(tx.rows_in(_SAMPLES, list(firsts)))
    later = defaultdict(list)
    for job_id, sample_id in tx.rows_in(_PARTS, sorted(set(firsts.values()))):
        later[sample_id].append(job_id)
    return {root_id: [first, *later[first]] for root_id, first in firsts.items() if first in later}


def parts_of(tx: Transaction, root_id: int) -> list[int]:
    """With itself, which for most jobs is all."""
    return samples_of(tx, [root_id]).get(root_id, [root_id])


def earlier_parts(tx: Transaction, root_id: int) -> list[int]:
    return [part for part in parts_of(tx, root_id) if part < root_id]


def later_parts(tx: Transaction, root_ids: Iterable[int]) -> set[int]:
    return {part for root_id, parts in samples_of(tx, root_ids).items() for part in parts if part > root_id}


def earlier_subjobs(tx: Transaction, root_id: int) -> list[range]:
    """The ids of those in each earlier part that is in the Job DB, without its merges."""
    rows = sorted(tx.rows_in(_LEAVES, earlier_parts(tx, root_id)))
    return [range(row.first_id, row.first_id + row.leaves) for row in rows]


def live_states(tx: Transaction, parts: Iterable[int]) -> dict[int, str]:
    return dict(tx.rows_in(_STATES, list(parts)))
