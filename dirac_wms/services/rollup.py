"""Carries one transaction's changes of subjobs up to their parent."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dirac_wms.core.progress import TRIPPED_REASON, Breaker, Intent, Progress, parent_state
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.services.jobs import Job
from dirac_wms.services.parents import count_cause, final_subjobs, main_causes

_NAMED_FAILURES = 5


class Step(NamedTuple):
    """A job that has left (`sign` -1) or entered (+1) this state and queue."""

    job: Job
    state: State
    queue_id: int
    minor_status: str
    sign: int
    came_from: State


def roll_up(
    tx: Transaction, parent: Job, progress: Progress, steps: Sequence[Step], started: bool, failure_limit: int
) -> tuple[State, str]:
    """Updates `progress`, and returns the state and MinorStatus that the parent should have."""
    finished_before = progress.finished
    _count(tx, progress, steps)
    if started and progress.pace_since is None:
        progress.pace_since, progress.pace_from = tx.now, finished_before
    elif progress.pace_since is not None and (parent.state in FINAL or parent.state is State.HELD):
        progress.pace_since, progress.pace_from = tx.now, progress.finished
    elif progress.finished < finished_before:
        progress.pace_from -= finished_before - progress.finished
    if progress.counts[State.FAILED] and progress.should_trip(failure_limit):
        cause = main_causes(tx, parent.id)[0]["Cause"]
        progress.breaker, progress.intent = Breaker.TRIPPED, Intent.HOLD
        progress.reason = f"{TRIPPED_REASON} {progress.misfires} jobs all failed: {cause}"
    state, minor_status = parent_state(progress)
    if state is State.FAILED and (failed := final_subjobs(tx, progress, state, _NAMED_FAILURES)):
        more = " and more" if progress.counts[state] > len(failed) else ""
        ids = ", ".join(str(row.id) for row in failed)
        minor_status += f". Failed: {ids}{more}. The first: {failed[0].minor_status}"
    return state, minor_status


def _count(tx: Transaction, progress: Progress, steps: Sequence[Step]) -> None:
    causes: Counter[str] = Counter()
    examples = {}
    final_merge_id = progress.last_id if progress.total > progress.leaves else 0
    for job, state, _, minor_status, sign, came_from in steps:
        progress.counts[state] += sign
        if state is State.FAILED:
            causes[minor_status] += sign
            examples[minor_status] = job.id
            # Rescheduling starts the count afresh.
            progress.misfires = progress.misfires + (came_from in LEASED) if sign > 0 else 0
        if job.id == final_merge_id and sign > 0:
            progress.merged = state is State.OUTPUTREADY
            progress.merge_status = minor_status if progress.merged else None
    for message, more in causes.items():
        if more:
            count_cause(tx, progress.job_id, message, more, examples[message])
