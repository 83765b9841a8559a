"""Counts a parent's Failed subjobs by cause, which is a MinorStatus together with an error line.

The line is in its job's row alone, for those who may read the job's log. It is never in a MinorStatus, which
goes to the server's log, to accounting, to sites and to Jabber. A cause shows that of its example.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.error_lines import ID_CHARACTERS, NO_LINE
from dirac_wms.core.records import Failure, FailureCause
from dirac_wms.core.states import State
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Transaction
from dirac_wms.db.tables import causes, jobs
from dirac_wms.db.types import ID
from dirac_wms.db.updates import update_each
from dirac_wms.services.jobdb.jobs import Job, decode_learned

_SHOWN = 5
_READ = 50
_SEARCHED = 200
# A cause's key is its MinorStatus's hash, with the end replaced by its line's id. So those with one
# MinorStatus lie together.
_SHARED = 64 - ID_CHARACTERS
_AFTER_HEX = "g"

# How the line begins in `learned`. No text there can imitate it, since JSON escapes quotes.
_MARK = '"error":{"id":"'
_MARK_AT = sa.func.instr(jobs.c.learned, _MARK, type_=sa.Integer)
ERROR_ID = sa.case(
    (_MARK_AT > 0, sa.func.substr(jobs.c.learned, _MARK_AT + len(_MARK), ID_CHARACTERS)), else_=NO_LINE
)

_OF_PARENT = causes.c.job_id == sa.bindparam("parent")
_THIS = sa.and_(_OF_PARENT, causes.c.sha256 == sa.bindparam("hash"))
_NEWEST = sa.bindparam("newest", type_=ID)
_COUNT = (
    causes.update()
    .where(_THIS)
    .values(
        count=causes.c["count"] + sa.bindparam("more"),
        # The highest id, so that it is the last to go when a whole campaign is rescheduled.
        example_id=sa.case((causes.c.example_id < _NEWEST, _NEWEST), else_=causes.c.example_id),
    )
)
_DROP = causes.delete().where(_THIS, causes.c["count"] <= 0)
_EXAMPLE = sa.select(causes.c.example_id).where(_THIS)
_SET_EXAMPLE = causes.update().where(_THIS)
_LARGEST = (
    sa.select(causes.c.sha256, causes.c.message, causes.c["count"].label("number"), causes.c.example_id)
    .where(_OF_PARENT)
    .order_by(causes.c["count"].desc())
    .limit(_READ)
)
_TOTAL = sa.select(sa.func.sum(causes.c["count"])).where(
    _OF_PARENT, causes.c.sha256 >= sa.bindparam("first"), causes.c.sha256 < sa.bindparam("end")
)
_JOBS = sa.select(jobs).where(jobs.c.id.in_(KEYS)).with_hint(jobs, FORCE_PRIMARY, "mysql")
_WITH_LINES = _JOBS.where(_MARK_AT > 0)
_FAILED_SO = (
    sa.select(jobs.c.id, jobs.c.minor_status, ERROR_ID)
    .where(jobs.c.state == State.FAILED.value, jobs.c.queue_id == 0)
    .where(jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last")))
    .where(jobs.c.minor_status.in_(sa.bindparam("messages", expanding=True)))
    .where(ERROR_ID.in_(sa.bindparam("errors", expanding=True)))
    .order_by(jobs.c.id.desc())
    .limit(_SEARCHED)
)


class Cause(NamedTuple):
    minor_status: str
    error_id: str

    @classmethod
    def of(cls, minor_status: str, learned: str | None) -> "Cause":
        error = decode_learned(learned).error
        return cls(minor_status, error.id if error else NO_LINE)

    @property
    def key(self) -> str:
        sha256 = hashlib.sha256(self.minor_status.encode()).hexdigest()
        return sha256 if self.error_id == NO_LINE else sha256[:_SHARED] + self.error_id


def count_causes(tx: Transaction, parent: Progress, changes: Iterable[tuple[Cause, int, int]]) -> None:
    """Each change has a subjob's id, and 1 if it now has that cause or -1 if it had. Its row is written."""
    signs: dict[Cause, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for cause, job_id, sign in changes:
        signs[cause][job_id] += sign
    without_example = set()
    for cause, by_job in signs.items():
        if not any(by_job.values()):
            continue
        this, more = {"parent": parent.job_id, "hash": cause.key}, sum(by_job.values())
        newest = max((job_id for job_id, sign in by_job.items() if sign > 0), default=0)
        if not tx.execute(_COUNT, more=more, newest=newest, **this).rowcount:
            row = {"sha256": cause.key, "count": more, "message": cause.minor_status, "example_id": newest}
            tx.insert_row(causes, job_id=parent.job_id, **row)
        if min(by_job.values()) < 0 and not tx.execute(_DROP, **this).rowcount:  # noqa: SIM102
            if by_job.get(tx.scalar(_EXAMPLE, **this), 0) < 0:
                without_example.add(cause)
    _find_examples(tx, parent, without_example)


def _find_examples(tx: Transaction, parent: Progress, wanted: set[Cause]) -> None:
    """In at most one pass over the Failed subjobs."""
    last = parent.last_id
    while wanted:
        messages, errors = (sorted(set(part)) for part in zip(*wanted, strict=True))
        rows = tx.rows(_FAILED_SO, first=parent.first_id, last=last, messages=messages, errors=errors)
        for job_id, *parts in rows:
            if (cause := Cause(*parts)) in wanted:
                wanted.remove(cause)
                tx.execute(_SET_EXAMPLE, parent=parent.job_id, hash=cause.key, example_id=job_id)
        if len(rows) < _SEARCHED:
            return
        last = rows[-1].id - 1


def main_failures(tx: Transaction, parent: Progress) -> list[Failure]:
    """By MinorStatus alone, the most common first."""

    def total(first: str, end: str) -> int:
        return int(tx.scalar(_TOTAL, parent=parent.job_id, first=first, end=end) or 0)

    rows = tx.rows(_LARGEST, parent=parent.job_id)
    found: dict[str, Failure] = {}
    for row in rows:
        start = row.sha256[:_SHARED]
        failure = found.setdefault(start, {"Cause": row.message, "Count": 0, "JobID": row.example_id})
        failure["Count"] += row.number
    leading = sorted(found, key=lambda start: (-found[start]["Count"], found[start]["JobID"]))[:_SHOWN]
    if len(rows) == _READ:
        # There are more rows. If each subjob has a line of its own, it is quicker to add up all the others.
        widest, lines = Counter(row.sha256[:_SHARED] for row in rows).most_common(1)[0]
        for start in leading:
            if start == widest and lines > _READ // 2:
                others = total("", start) + total(start + _AFTER_HEX, _AFTER_HEX)
                found[start]["Count"] = parent.counts[State.FAILED] - others
            else:
                found[start]["Count"] = total(start, start + _AFTER_HEX)
    return sorted((found[start] for start in leading), key=lambda failure: -failure["Count"])


def main_causes(tx: Transaction, parent_id: int) -> list[FailureCause]:
    """The most common first."""
    rows = sorted(tx.rows(_LARGEST, parent=parent_id), key=lambda row: (-row.number, row.example_id))[:_SHOWN]
    examples = tx.rows_in(_WITH_LINES, [row.example_id for row in rows])
    errors = {row.id: decode_learned(row.learned).error for row in examples}
    found: list[FailureCause] = []
    for row in rows:
        has_line = row.sha256 != Cause(row.message, NO_LINE).key
        error = errors.get(row.example_id) if has_line else None
        found.append(
            {
                "Cause": row.message,
                "ErrorLine": error.text if error else "",
                "ErrorID": row.sha256[_SHARED:] if has_line else NO_LINE,
                "Count": row.number,
                "JobID": row.example_id,
            }
        )
    return found


def erase_error_lines(archive: Transaction, ids: Sequence[int]) -> None:
    """For jobs whose logs are deleted. Their causes stay apart."""
    erased = {}
    for job in map(Job.from_row, archive.rows_in(_WITH_LINES, ids)):
        if (error := job.learning.error) and error.text:
            job.learning = replace(job.learning, error=replace(error, text=""))
            erased[job.id] = [job.learned]
    update_each(archive, jobs, ["learned"], erased)
