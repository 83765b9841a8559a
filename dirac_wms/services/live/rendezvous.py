"""Barriers at which the subjobs of one parent meet."""

from collections.abc import Sequence

import sqlalchemy as sa

from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, jobs, progress
from dirac_wms.db.tables.live_tables import check_ins
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.wire.live import MAX_BARRIERS, MAX_MEMBERS, Answer, CheckIn

_STANDING = LEASED | {State.OUTPUTREADY}
_SWEPT_AT_ONCE = 100

_AT_THE_BARRIER = sa.and_(
    check_ins.c.parent_id == sa.bindparam("parent"), check_ins.c.barrier == sa.bindparam("name")
)
_OWN = sa.and_(_AT_THE_BARRIER, check_ins.c.job_id == sa.bindparam("job"))
_SELECT_OWN = sa.select(check_ins.c.number, check_ins.c.message).where(_OWN)
_UPDATE_OWN = check_ins.update().where(_OWN)
_COUNT_OWN = sa.select(sa.func.count()).where(check_ins.c.job_id == sa.bindparam("job"))
_COUNT = sa.select(sa.func.count()).where(_AT_THE_BARRIER)
_LEAVES = sa.select(progress.c.leaves).where(progress.c.job_id == sa.bindparam("parent"))
_PRESENT = (
    sa.select(check_ins.c.message, attempts.c.holder_id)
    .join(jobs, sa.and_(jobs.c.id == check_ins.c.job_id, jobs.c.attempts == check_ins.c.number))
    .join(attempts, sa.and_(attempts.c.job_id == jobs.c.id, attempts.c.number == check_ins.c.number))
    .where(_AT_THE_BARRIER, jobs.c.state.concat("").in_(sorted(state.value for state in _STANDING)))
    .order_by(check_ins.c.job_id)
)
_PARENTS = sa.select(check_ins.c.parent_id).distinct().subquery()
_PAST = (
    sa.select(_PARENTS.c.parent_id)
    .where(~sa.exists().where(jobs.c.id == _PARENTS.c.parent_id))
    .limit(_SWEPT_AT_ONCE)
)
_BARRIERS = sa.select(check_ins.c.barrier).distinct().where(check_ins.c.parent_id.in_(KEYS))
_DROP = check_ins.delete().where(check_ins.c.parent_id.in_(KEYS), check_ins.c.barrier == sa.bindparam("name"))


class Barriers:
    """For one call. Its pilot's lock keeps a subjob's own check-ins in order, so no job is locked."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._members: dict[int, int] = {}
        self._messages: dict[tuple[int, str], list[str]] = {}

    def check_in(self, job: Job, number: int, asked: Sequence[CheckIn]) -> list[Answer]:
        """Returns the refusals."""
        return [
            {"ticket": each["ticket"], "messages": [], "refusal": refusal}
            for each in asked
            if (refusal := self._obstacle(job, number) or self._record(job, each))
        ]

    def answers(self, job: Job, asked: Sequence[CheckIn]) -> list[Answer]:
        """For the barriers that everyone has reached. Ask once all of the call's check-ins are made."""
        return [
            {"ticket": each["ticket"], "messages": messages, "refusal": ""}
            for each in asked
            if (messages := self._gather(job.parent_id, each["barrier"]))
        ]

    def _obstacle(self, job: Job, number: int) -> str:
        if job.attempts != number or job.state not in _STANDING:
            return f"attempt {number} of job {job.id} has ended"
        if not job.parent_id or job.is_merge:
            return f"job {job.id} has no sibling subjobs to meet; for the tasks of one job, give --tasks"
        if job.parent_id not in self._members:
            self._members[job.parent_id] = self._ledger.tx.scalar(_LEAVES, parent=job.parent_id)
        if (members := self._members[job.parent_id]) > MAX_MEMBERS:
            return f"at most {MAX_MEMBERS} subjobs can meet, and job {job.parent_id} has {members}"
        return ""

    def _record(self, job: Job, asked: CheckIn) -> str:
        tx, name, message = self._ledger.tx, asked["barrier"], asked["message"]
        own = {"parent": job.parent_id, "name": name, "job": job.id}
        if (row := tx.row(_SELECT_OWN, **own)) is None:
            if tx.scalar(_COUNT_OWN, job=job.id) >= MAX_BARRIERS:
                return f"a subjob may use at most {MAX_BARRIERS} barriers"
            tx.insert_row(
                check_ins,
                parent_id=job.parent_id,
                barrier=name,
                job_id=job.id,
                number=job.attempts,
                message=message,
            )
        elif tuple(row) != (job.attempts, message):
            tx.execute(_UPDATE_OWN, **own, number=job.attempts, message=message)
        return ""

    def _gather(self, parent_id: int, name: str) -> list[str]:
        if (parent_id, name) not in self._messages:
            tx, members = self._ledger.tx, self._members[parent_id]
            all_came = tx.scalar(_COUNT, parent=parent_id, name=name) == members
            present = tx.rows(_PRESENT, parent=parent_id, name=name) if all_came else []
            present = present if len(present) == members else []
            self._messages[parent_id, name] = [row.message for row in present]
            self._ledger.notification.pilots.update(row.holder_id for row in present if row.holder_id)
        return self._messages[parent_id, name]


def forget_archived(db: JobDb) -> bool:
    """A background duty. Until then a subjob may be run again, and need its siblings' messages."""

    def find(tx: Transaction) -> tuple[list[int], list[str]]:
        ids = [row.parent_id for row in tx.rows(_PAST)]
        return ids, [row.barrier for row in tx.rows_in(_BARRIERS, ids)]

    ids, names = db.read(find)
    for name in names:
        db.write(lambda tx: tx.change_in(_DROP, ids, name=name))  # noqa: B023
    return len(ids) == _SWEPT_AT_ONCE
