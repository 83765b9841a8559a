"""When a merge job may run, and how it is undone when one of its inputs is.

A merge's result stands only while all of its inputs' do. So it takes whichever of them are Outputready, and
any input that leaves a final state resets every merge above it in the same transaction.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import Conflict
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import FORCE_PRIMARY, LostRace, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress

_WITHIN = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
_LAST_UNFINISHED = (
    sa.select(jobs.c.id)
    .where(_WITHIN, jobs.c.state.not_in([state.value for state in FINAL]))
    .order_by(jobs.c.id.desc())
    .limit(1)
    .with_hint(jobs, FORCE_PRIMARY, "mysql")
)
_GAPS = sa.select(sa.func.count().label("number"), sa.func.min(jobs.c.id).label("first_id")).where(
    jobs.c.state.in_([State.FAILED.value, State.KILLED.value]), jobs.c.queue_id == 0, _WITHIN
)


def input_ids(parent: Progress, merge: Job) -> range:
    return parent.ids(parent.layout.inputs(merge.position))


def unfinished_input(tx: Transaction, parent: Progress, merge: Job) -> int:
    """The last one, or 0. It tends to finish last, so waiting for it alone takes few checks."""
    inputs = input_ids(parent, merge)
    return tx.scalar(_LAST_UNFINISHED, first=inputs[0], last=inputs[-1]) or 0


def too_many_gaps(tx: Transaction, parent: Progress, merge: Job, min_success_fraction: float) -> str:
    """Why the merge can't run although its inputs are final, or nothing."""
    if reason := lacked_inputs(tx, parent, merge.position, min_success_fraction):
        return reason
    if parent.layout.is_final_merge(merge.position):
        leaves = parent.ids(parent.layout.leaves(merge.position))
        succeeded = len(leaves) - _gaps(tx, leaves[0], leaves[-1]).number
        if not succeeded or succeeded < Fraction(str(min_success_fraction)) * len(leaves):
            return (
                f"Can't merge: {succeeded} of {len(leaves)} subjobs succeeded, "
                f"and MinSuccessFraction is {min_success_fraction:g}"
            )
    return ""


def lacked_inputs(tx: Transaction, parent: Progress, position: int, min_success_fraction: float) -> str:
    """Only subjobs can be gaps, and only the final merge knows how many there are."""
    inputs = parent.ids(parent.layout.inputs(position))
    needs_all = min_success_fraction == 1 or inputs[0] >= parent.first_id + parent.leaves
    if needs_all and (gaps := _gaps(tx, inputs[0], inputs[-1])).number:
        more = f" and {gaps.number - 1} more" if gaps.number > 1 else ""
        return f"Can't merge without subjob {gaps.first_id}{more}"
    return ""


def _gaps(tx: Transaction, first_id: int, last_id: int) -> Any:
    return tx.row(_GAPS, first=first_id, last=last_id)


def reset_merges_above(ledger: Ledger, redone: Iterable[Job], source: Source) -> list[Job]:
    """Call it once the transaction's other jobs have moved. Returns all the merges above them."""
    subjobs = [job for job in redone if job.parent_id]
    parents = load_progress(ledger.tx, list({job.parent_id for job in subjobs}))
    trees = {parent_id: tree for parent_id, parent in parents.items() if (tree := parent.merges)}
    ids = {
        parents[job.parent_id].first_id + position
        for job in subjobs
        if job.parent_id in trees
        for position in trees[job.parent_id].merges_above(job.position)
    }
    later = _merges_of_extensions(ledger, subjobs, parents)
    reason = "One of its inputs is being redone"
    above = list(ledger.lock(ids | later).values())
    for merge in above:
        if merge.state is State.KILLED and (source is Source.PILOT or merge.id not in ids):
            continue  # only its owner can bring it back
        if merge.state in LEASED:
            ledger.close_attempt(merge, Outcome.STOPPED, reason)
        if merge.state in LEASED or merge.state in FINAL:
            merge.failures, merge.losses, merge.exit_code = 0, 0, None
            ledger.move(merge, State.RESCHEDULED, reason, source)
        elif merge.state is State.WAITING:
            ledger.move(merge, State.READY, reason, source)
        else:
            continue
        ledger.make_due(merge, ledger.tx.now)
    return above


def _merges_of_extensions(
    ledger: Ledger, subjobs: Sequence[Job], parents: Mapping[int, Progress]
) -> set[int]:
    """The final merges of the later parts of their samples, which take these jobs' results too."""
    tx = ledger.tx
    roots = {
        job.parent_id for job in subjobs if not (job.is_merge and job.id == parents[job.parent_id].last_id)
    }

    def find() -> set[int]:
        later = samples.later_parts(tx, roots)
        found = load_progress(tx, list(later - sealed(tx, later)))
        for part in sorted(later - found.keys()):
            raise Conflict(f"job {part} extends this sample and is archived: use `redo` or `mend`")
        return {part.last_id for part in found.values() if part.leaves < part.total == part.created}

    def confirm(_: Progress) -> None:
        if find() != ids:
            raise LostRace  # one has been made meanwhile, and may have found these jobs final

    ids = find() if roots else set()
    if roots:
        ledger.edit_parent(min(roots), confirm)
    return ids
