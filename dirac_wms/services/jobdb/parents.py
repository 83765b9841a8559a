"""A parent's progress, and how its subjobs' changes are carried up to it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import TRIPPED_REASON, Breaker, Intent, Phase, Progress, parent_state
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.core.text import plural
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.db.updates import update_each
from dirac_wms.services.jobdb import blocks, samples
from dirac_wms.services.jobdb.causes import Cause, count_causes, main_failures
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.open_files import count_files

_FIELDS = [field.name for field in fields(Progress) if field.name != "counts"]
_values = attrgetter(
    *(f"{name}._value_" if name in ("intent", "phase", "breaker") else name for name in _FIELDS)
)
_COLUMNS = progress.c.keys()
_UPDATE = progress.update().where(progress.c.job_id == sa.bindparam("parent"))
_STATES = tuple(State)
_SELECT = sa.select(progress).where(progress.c.job_id.in_(KEYS))
# A final job is in no queue, so this reads only the rows that it returns.
_FINAL_SUBJOBS = (
    sa.select(jobs.c.id, jobs.c.minor_status)
    .where(jobs.c.state == sa.bindparam("state"), jobs.c.queue_id == 0)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
_GAPS = sa.select(sa.func.count()).where(
    jobs.c.state.in_([State.FAILED.value, State.KILLED.value]),
    jobs.c.queue_id == 0,
    jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")),
)
_NAMED_FAILURES = 5


def load_progress(tx: Transaction, parent_ids: Sequence[int]) -> dict[int, Progress]:
    return {row.job_id: progress_from_row(row) for row in tx.rows_in(_SELECT, parent_ids)}


def progress_from_row(row: Any) -> Progress:
    loaded = Progress(*row[: len(_FIELDS)])
    loaded.counts = dict(zip(_STATES, row[len(_FIELDS) :], strict=True))
    loaded.intent, loaded.phase = Intent(loaded.intent), Phase(loaded.phase)
    loaded.breaker = Breaker(loaded.breaker)
    return loaded


def progress_row(saved: Progress) -> tuple[Any, ...]:
    return *_values(saved), *[saved.counts.get(state, 0) for state in _STATES]


def save_progress(tx: Transaction, changed: Iterable[tuple[tuple[Any, ...], Progress]]) -> None:
    """Each comes with the row that it was read from, and only the columns that differ are written."""
    alike: dict[tuple[str, ...], dict[int, list[Any]]] = defaultdict(dict)
    for before, saved in changed:
        pairs = zip(_COLUMNS, before, progress_row(saved), strict=True)
        values = {name: new for name, old, new in pairs if new != old}
        if "changes" in values:  # it may be long
            tx.execute(_UPDATE, parent=saved.job_id, **values)
        elif values:
            alike[tuple(values)][saved.job_id] = list(values.values())
    for names, rows in alike.items():
        update_each(tx, progress, names, rows)


def final_subjobs(tx: Transaction, parent: Progress, state: State, limit: int) -> Sequence[Any]:
    """The id and MinorStatus of the first few subjobs that ended in this state."""
    return tx.rows(_FINAL_SUBJOBS, state=state.value, first=parent.first_id, last=parent.last_id, limit=limit)


class Step(NamedTuple):
    """A job that has left (`sign` -1) or entered (+1) this state and queue."""

    job: Job
    state: State
    queue_id: int
    minor_status: str
    learned: str | None
    sign: int
    came_from: State


def roll_up(
    tx: Transaction, parent: Job, progress: Progress, steps: Sequence[Step], started: bool, failure_limit: int
) -> tuple[State, str]:
    """Updates `progress`, and returns the state and MinorStatus that the parent should have."""
    finished_before = progress.finished
    _count(tx, progress, steps)
    if progress.files_taken:
        count_files(tx, progress, [(step.job.id, step.state, step.sign) for step in steps])
    if started and progress.pace_since is None:
        progress.pace_since, progress.pace_from = tx.now, finished_before
    elif progress.pace_since is not None and (parent.state in FINAL or parent.state is State.HELD):
        progress.pace_since, progress.pace_from = tx.now, progress.finished
    elif progress.finished < finished_before:
        progress.pace_from -= finished_before - progress.finished
    if progress.phase is Phase.REFUSED and progress.finished < finished_before:
        # What failed a campaign that grows may be mended by the subjob that runs again.
        progress.phase, progress.blocker = Phase.CHECK, ""
    may_trip = progress.counts[State.FAILED] and progress.should_trip(failure_limit)
    if may_trip and not (progress.blocks and blocks.may_spare_others(tx, progress)):
        cause = main_failures(tx, progress)[0]["Cause"]
        progress.breaker, progress.intent = Breaker.TRIPPED, Intent.HOLD
        progress.reason = f"{TRIPPED_REASON} {progress.misfires} jobs all failed: {cause}"
    standing = ""
    if progress.blocks:
        has_ended = progress.finished == progress.total
        progress.merge_status, standing = blocks.ending(tx, progress) if has_ended else (None, "")
    state, minor_status = parent_state(progress)
    minor_status += standing
    if state is State.FAILED and (failed := final_subjobs(tx, progress, state, _NAMED_FAILURES)):
        more = " and more" if progress.counts[state] > len(failed) else ""
        ids = ", ".join(str(row.id) for row in failed)
        minor_status += f". Failed: {ids}{more}. The first: {failed[0].minor_status}"
    return state, minor_status


def _with_earlier_gaps(tx: Transaction, parent: Progress, merge_status: str) -> str:
    earlier = load_progress(tx, samples.earlier_parts(tx, parent.job_id)).values()
    if not (gaps := sum(tx.scalar(_GAPS, first=p.first_id, last=p.first_id + p.leaves - 1) for p in earlier)):
        return merge_status
    status = "Merged" if merge_status in ("Finished", "Merged") else f"{merge_status};"
    return f"{status} without {plural(gaps, 'subjob')} of earlier parts"


def _count(tx: Transaction, progress: Progress, steps: Sequence[Step]) -> None:
    failed = []
    final_merge_id = progress.last_id if progress.total > progress.leaves and not progress.blocks else 0
    for job, state, _, minor_status, learned, sign, came_from in steps:
        progress.counts[state] += sign
        if state is State.FAILED:
            failed.append((Cause.of(minor_status, learned), job.id, sign))
            # Rescheduling starts the count afresh.
            progress.misfires = progress.misfires + (came_from in LEASED) if sign > 0 else 0
        if job.id == final_merge_id and sign > 0:
            progress.merged = state is State.OUTPUTREADY
            progress.merge_status = (
                _with_earlier_gaps(tx, progress, minor_status) if progress.merged else None
            )
    if progress.versions:
        results = progress.results_by_version
        for step in (step for step in steps if step.state is State.OUTPUTREADY):
            results[step.job.version - 1] += step.sign
        progress.results_by_version = results
    if failed:
        count_causes(tx, progress, failed)
