"""Whether the final merge of an extension, or of a split that was sized by measurement, has enough to go on.

Such a sample's subjobs differ widely in size, so MinSuccessFraction counts their events.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Mending, Phase
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.jdl.subjobs.expansion import Events
from dirac_wms.services.jobdb import merges, samples
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.parents import load_progress

GAPS = sa.select(jobs.c.position).where(
    jobs.c.state.in_([State.FAILED.value, State.KILLED.value]),
    jobs.c.queue_id == 0,
    jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")),
)


class Lack(NamedTuple):
    state: State  # Ready if the merge is to wait, or else Failed
    reason: str
    awaited: int = 0  # the job whose end, or return, calls for another look; 0 if none would


def lack_in_earlier_parts(
    tx: Transaction, root_id: int, earlier: Sequence[int], fraction: float
) -> Lack | None:
    if samples.earlier_parts(tx, root_id) != list(earlier):
        return Lack(
            State.FAILED, "It has left its sample, which was extended anew while this part was killed"
        )
    states, parents = samples.live_states(tx, earlier), load_progress(tx, earlier)
    for part in sorted(set(earlier) - (states.keys() - sealed(tx, earlier))):
        return Lack(
            State.FAILED, f"Can't merge, since job {part}, an earlier part of its sample, is archived"
        )
    for part in (part for part in reversed(earlier) if states[part] not in FINAL):
        return Lack(State.READY, f"Waiting for job {part}, an earlier part of its sample", part)
    for part in (part for part in earlier if parents[part].mending == Mending.STOPPING):
        return Lack(State.READY, f"Waiting for job {part}, an earlier part of its sample, to be mended")
    for part, parent in sorted(parents.items()):
        if parent.phase is not Phase.SPLIT:
            return Lack(State.FAILED, f"Can't merge without job {part}, an earlier part of its sample", part)
        if reason := merges.lacked_inputs(tx, parent, parent.total - 1, fraction):
            return Lack(State.FAILED, f"{reason}, of job {part}")
    return None


def too_few_events(tx: Transaction, parts: Sequence[tuple[int, Events]], fraction: float) -> str:
    """Why the merge can't run, or nothing. Each part comes with the id of its parent."""
    parents, total = load_progress(tx, [part for part, _ in parts]), parts[-1][1].sample.events
    succeeded = total
    for part, events in parts:
        ids = parents[part].ids(range(parents[part].leaves))
        succeeded -= sum(events.range_of(gap).events for (gap,) in tx.rows(GAPS, first=ids[0], last=ids[-1]))
    if succeeded and succeeded >= Fraction(str(fraction)) * total:
        return ""
    return f"Can't merge: {succeeded:,} of {total:,} events succeeded, and MinSuccessFraction is {fraction:g}"
