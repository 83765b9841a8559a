"""The two reads of a batch of calls: the jobs to claim, and the attempts that its pilots hold.

The oldest jobs of many queues are locked in one statement, skipping those that another server has. A job
that simply goes on running costs no row.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import attempts, jobs
from dirac_wms.services.jobdb.attempts import OPEN_ATTEMPTS
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.wire.messages import AttemptId

_QUEUES_A_STATEMENT = 64
_QUEUE = jobs.c.keys().index("queue_id")


# Fewer rows cost less than a second statement.
_MANY = 24
# Their list fits the `group_concat_max_len` that db/engine.py sets.
_MOST_LISTED = 20_000
_HAS_WORD = sa.or_(attempts.c.peek, attempts.c.orders.is_not(None))
_LISTS = (
    sa.select(
        attempts.c.holder_id,
        sa.func.group_concat(sa.literal_column("job_id", sa.String) + "," + sa.literal_column("number")),
        sa.func.group_concat(sa.case((_HAS_WORD, attempts.c.job_id))),
    )
    .where(attempts.c.holder_id.in_(KEYS))
    .group_by(attempts.c.holder_id)
    .having(sa.func.count() <= sa.bindparam("most"))
)
_OF_JOBS = sa.select(*OPEN_ATTEMPTS.selected_columns).where(
    attempts.c.job_id.in_(KEYS), attempts.c.closed_at.is_(None)
)


def claim(tx: Transaction, wanted: Mapping[int, int]) -> dict[int, list[Any]]:
    """By queue, up to so many rows, oldest first."""
    found: dict[int, list[Any]] = defaultdict(list)
    for some in chunks(list(wanted.items()), _QUEUES_A_STATEMENT):
        values = {f"queue{n}": queue_id for n, (queue_id, _) in enumerate(some)}
        values |= {f"limit{n}": count for n, (_, count) in enumerate(some)}
        for row in sorted(tx.rows(_statement(len(some), tx.is_mysql), **values), key=lambda row: row[0]):
            found[row[_QUEUE]].append(row)
    return found


@cache
def _statement(queues: int, is_mysql: bool) -> sa.TextualSelect:
    """As text, because SQLAlchemy would walk a union of this size on every execution."""
    columns = ", ".join(f"jobs.{name}" for name in jobs.c.keys())  # noqa: SIM118
    oldest = f"WHERE state = '{State.WAITING}' AND queue_id = :queue{{0}} ORDER BY id LIMIT :limit{{0}}"
    if is_mysql:
        part = f"(SELECT {columns} FROM jobs FORCE INDEX (jobs_by_state) {oldest} FOR UPDATE SKIP LOCKED)"
    else:
        part = f"SELECT * FROM (SELECT {columns} FROM jobs {oldest})"
    return sa.text(" UNION ALL ".join(map(part.format, range(queues)))).columns(*jobs.c)


@dataclass(slots=True)
class Holding:
    """One pilot's open attempts. Each is in one of the two."""

    rows: list[Any] = field(default_factory=list)  # of OPEN_ATTEMPTS
    # The pilot holds these, and there is no report, status or command for them.
    quiet: set[AttemptId] = field(default_factory=set)


def read_holdings(tx: Transaction, calls: Sequence[Call]) -> dict[int, Holding]:
    """By pilot. The pilots must be locked, so that attempts can close meanwhile but none can open."""
    found: dict[int, Holding] = defaultdict(Holding)
    large = {call.pilot_id: call for call in calls if len(call.holding) >= _MANY}
    if large:
        for call in calls:
            if large.get(call.pilot_id) is not call or not _is_mostly_quiet(call):
                large.pop(call.pilot_id, None)
    wanted: list[int] = []
    for pilot_id, listed, with_word in tx.rows_in(_LISTS, list(large), most=_MOST_LISTED):
        call, numbers = large[pilot_id], map(int, listed.split(","))
        named = {*map(int, with_word.split(",") if with_word else ()), *_jobs_named(call)}
        opened = set(zip(numbers, numbers, strict=True))
        quiet = found[pilot_id].quiet = {key for key in opened & call.holding if key[0] not in named}
        wanted += (job_id for job_id, _ in opened - quiet)
    rows = [row for row in tx.rows_in(_OF_JOBS, sorted(set(wanted))) if row[0] in found]
    rows += tx.rows_in(OPEN_ATTEMPTS, list({call.pilot_id for call in calls} - found.keys()))
    for row in rows:
        found[row[0]].rows.append(row)
    return found


def _is_mostly_quiet(call: Call) -> bool:
    return not call.leaving and len(call.holding) - 2 * len(_jobs_named(call)) >= _MANY


def _jobs_named(call: Call) -> set[int]:
    named = {report.id[0] for report in call.reports} | {job_id for job_id, _ in call.words}
    return named.union(usage["job"] for usage in call.request.get("usage", ()))
