"""Reads the run times of a campaign's subjobs, or of a sample whose size doesn't depend on the campaign's."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.campaigns.run_lengths import Run
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Transaction
from dirac_wms.db.tables import attempts, history, jobs, pilots, results
from dirac_wms.wire.messages import Node

# Subjobs start in the order of their ids, so the first of those that run have run for longest.
FIRST_RUNNING = 300
SAMPLED = 200
_FEW = 2000
_MOST_MERGES_COUNTED = 10_000
# A subjob that can't store its output holds a campaign up just as well.
_RUNNING = (State.RUNNING, State.DONE)

_IDS = (
    sa.select(jobs.c.id)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)
# `+ 0` keeps SQLite on the state's index, where there is at most one entry for each slot.
_RUNNING_IDS = (
    sa.select(jobs.c.id)
    .where(jobs.c.state.in_([state.value for state in _RUNNING]))
    .where((jobs.c.id + 0).between(sa.bindparam("first"), sa.bindparam("last")))
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)
_FIRST_RUNNING = _RUNNING_IDS.order_by(jobs.c.id + 0).limit(sa.bindparam("limit"))
# `|| ''` keeps it off that index, for a campaign that has fewer jobs than the server may have running.
_RUNNING_OF_FEW = (
    sa.select(jobs.c.id)
    .where(jobs.c.state.concat("").in_([state.value for state in _RUNNING]))
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
_ALL_RUNNING = _RUNNING_IDS.with_only_columns(sa.func.count(), sa.func.max(jobs.c.id + 0))
# A final job is in no queue, so these read only the entries that they return or count.
_SUCCEEDED_IDS = _IDS.where(jobs.c.state == State.OUTPUTREADY.value, jobs.c.queue_id == 0)
_LAST_SUCCEEDED = _SUCCEEDED_IDS.order_by(jobs.c.id.desc()).limit(SAMPLED)
_COUNT_FINAL = _IDS.with_only_columns(sa.func.count()).where(
    jobs.c.state.in_(sorted(state.value for state in FINAL)), jobs.c.queue_id == 0
)
_LAST_ATTEMPT = sa.and_(attempts.c.job_id == jobs.c.id, attempts.c.number == jobs.c.attempts)
_RUNS = (
    sa.select(jobs.c.id, jobs.c.state, attempts.c.pilot_id, attempts.c.started_at, attempts.c.closed_at)
    .add_columns(results.c.wall_seconds, attempts.c.node, attempts.c.resumed_seconds)
    .join(attempts, _LAST_ATTEMPT)
    .outerjoin(results, sa.and_(results.c.job_id == jobs.c.id, results.c.number == jobs.c.attempts))
    .where(jobs.c.id.in_(KEYS))
    .with_hint(jobs, FORCE_PRIMARY, "mysql")
)
_STEPS = (
    sa.select(history.c.job_id, history.c.state, history.c.time)
    .where(history.c.job_id.in_(KEYS))
    .with_hint(history, "FORCE INDEX (history_by_job)", "mysql")
)
_ONCE_SUSPENDED = _STEPS.with_only_columns(history.c.job_id).where(history.c.state == State.SUSPENDED.value)
_PLACES = (
    sa.select(jobs.c.id, pilots.c.site, attempts.c.node, pilots.c.node.label("pilot_node"))
    .add_columns(pilots.c.lease_seconds)
    .join(attempts, _LAST_ATTEMPT)
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .where(jobs.c.id.in_(KEYS))
)
_SECONDS = (
    sa.select(attempts.c.job_id, pilots.c.site, attempts.c.started_at)
    .join(jobs, sa.and_(jobs.c.id == attempts.c.job_id, jobs.c.attempts < attempts.c.number))
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .where(attempts.c.job_id.in_(KEYS), attempts.c.closed_at.is_(None))
)


class Sample(NamedTuple):
    """It has no merge jobs."""

    succeeded: list[Run]
    running: list[Run]
    has_all_running: bool
    ended: int
    unstarted: int  # with the suspended


def read_sample(tx: Transaction, parent: Progress) -> Sample:
    span = {"first": parent.first_id, "last": parent.first_id + parent.leaves - 1}
    query = _RUNNING_OF_FEW if parent.leaves <= _FEW else _FIRST_RUNNING
    ids = [row.id for row in tx.rows(query, limit=FIRST_RUNNING + SAMPLED, **span)]
    count, others = len(ids), list[Run]()
    if count == FIRST_RUNNING + SAMPLED:
        count, last = tx.row(_ALL_RUNNING, **span)
        others = _runs(tx, _scattered(ids[FIRST_RUNNING], last), _RUNNING)
        others = others or _runs(tx, ids[FIRST_RUNNING:], _RUNNING)
        ids = ids[:FIRST_RUNNING]
    running = _runs(tx, ids, _RUNNING) + _standing_for(others, count - len(ids))
    merges = _ended_merges(tx, parent)
    ended = parent.finished - merges
    succeeded = _succeeded(tx, span, parent.counts[State.OUTPUTREADY] - merges)
    return Sample(succeeded, running, len(running) == count, ended, max(parent.leaves - ended - count, 0))


def read_latest(tx: Transaction, parent: Progress, most: int) -> tuple[list[Run], list[Run]]:
    """So many of the last subjobs that have succeeded, and of the first that run."""
    span = {"first": parent.first_id, "last": parent.first_id + parent.leaves - 1}
    running = tx.rows(_RUNNING_OF_FEW if parent.leaves <= _FEW else _FIRST_RUNNING, limit=most, **span)
    succeeded = tx.rows(_LAST_SUCCEEDED.limit(most), **span)
    return (
        _runs(tx, [row.id for row in succeeded], [State.OUTPUTREADY]),
        _runs(tx, [row.id for row in running], _RUNNING),
    )


def _succeeded(tx: Transaction, span: dict[str, int], count: int) -> list[Run]:
    ids, states = [row.id for row in tx.rows(_LAST_SUCCEEDED, **span)], [State.OUTPUTREADY]
    if len(ids) < SAMPLED:
        return _runs(tx, ids, states)
    # The last to have succeeded are the quickest of their round, so they serve only if others are rare.
    runs = _runs(tx, _scattered(span["first"], ids[0]), states)
    return _standing_for(runs if len(runs) >= SAMPLED // 10 else _runs(tx, ids, states), count)


def _ended_merges(tx: Transaction, parent: Progress) -> int:
    merges = parent.total - parent.leaves
    if merges > _MOST_MERGES_COUNTED:
        return parent.finished * merges // parent.total
    first = parent.first_id + parent.leaves
    return int(tx.scalar(_COUNT_FINAL, first=first, last=parent.last_id)) if merges else 0


def _scattered(first: int, last: int) -> list[int]:
    """Mostly the same ids as `last` grows, and out of step with any cycle in the parameters."""
    step = 1 << ((last - first) // SAMPLED).bit_length()
    ids = (start + zlib.crc32(b"%d" % (start - first)) % step for start in range(first, last + 1, step))
    return [job_id for job_id in ids if job_id <= last]


def _standing_for(runs: list[Run], count: int) -> list[Run]:
    return [run._replace(weight=max(count / len(runs), 1)) for run in runs]


def _runs(tx: Transaction, ids: Sequence[int], states: Sequence[State]) -> list[Run]:
    """Of those among these jobs that are in one of the states."""
    rows = [row for row in tx.rows_in(_RUNS, ids) if row.state in states and row.started_at is not None]
    steps = defaultdict(list)
    suspended = sorted({row.job_id for row in tx.rows_in(_ONCE_SUSPENDED, [row.id for row in rows])})
    for step in tx.rows_in(_STEPS.order_by(history.c.job_id, history.c.id), suspended):
        steps[step.job_id].append(step)
    runs = []
    for job_id, _, pilot_id, started_at, closed_at, wall_seconds, node, resumed in sorted(rows):
        seconds = (closed_at or tx.now) - started_at - _suspended_seconds(steps[job_id], started_at)
        # A start may be reported as late as the end. The pilot's own figure leaves out storing the output.
        seconds = max(seconds, wall_seconds or 0.0) + (resumed or 0.0)
        runs.append(Run(job_id, seconds, started_at, place=(pilot_id, host_of(node))))
    return runs


def _suspended_seconds(steps: list[Any], since: float) -> float:
    return sum(
        float(after.time - step.time)
        for step, after in pairwise(steps)
        if step.state == State.SUSPENDED and step.time >= since
    )


def read_places(tx: Transaction, ids: Sequence[int]) -> dict[int, tuple[str, str]]:
    """The site and host of each job's last attempt. The host is empty if it isn't known."""
    places = {}
    for row in tx.rows_in(_PLACES, ids):
        # In direct mode the pilot is the agent, whose node says nothing of the job's.
        text = row.node or (None if row.lease_seconds else row.pilot_node)
        places[row.id] = row.site, host_of(text)
    return places


def read_second_attempts(tx: Transaction, ids: Sequence[int]) -> dict[int, tuple[str, float]]:
    """For those of these jobs that have one open, its site and how long it has run."""
    return {row.job_id: (row.site, tx.now - (row.started_at or tx.now)) for row in tx.rows_in(_SECONDS, ids)}


def host_of(node: str | None) -> str:
    return msgspec.json.decode(node, type=Node)["host"] if node else ""
