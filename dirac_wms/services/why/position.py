"""A job's position among the waiting jobs: which would start first if all the slots came free at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.scheduling.share_state import Account, ShareState

_OLDER = (
    sa.select(jobs.c.queue_id, sa.func.count())
    .where(jobs.c.state == State.WAITING.value, jobs.c.queue_id.in_(KEYS), jobs.c.id < sa.bindparam("job"))
    .group_by(jobs.c.queue_id)
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)


class Ahead(NamedTuple):
    own: int
    others: int
    # Why the others are due more: set if they would go first even with none of the owner's own jobs ahead.
    imbalance: str
    top_priority: int  # among the owner's own


class _Work(NamedTuple):
    jobs: int = 0
    cores: int = 0


def jobs_ahead(
    tx: Transaction, share_state: ShareState, queue: Queue, job_id: int, competes: Callable[[Queue], bool]
) -> Ahead:
    """`job_id` is 0 for one that has yet to join the line. The count of other owners' jobs is an estimate."""
    owner, group = share_state.account(queue.group, queue.owner), share_state.groups[queue.group]
    line = [b for b in owner.line if b.queue.needs.priority >= queue.needs.priority and competes(b.queue)]
    counts = {backlog.queue.id: backlog.waiting for backlog in line}
    if job_id:
        equals = [b for b in line if b.queue.needs.priority == queue.needs.priority]
        counts |= {b.queue.id: 0 for b in equals}
        older = [b.queue.id for b in equals if b.oldest_job_id < job_id]
        counts |= {row[0]: row[1] for row in tx.rows_in(_OLDER, older, job=job_id)}
    own = _total([_Work(counts[b.queue.id], counts[b.queue.id] * b.queue.needs.cores) for b in line])

    def asked_by(account: Account) -> _Work:
        backlogs: list[Backlog] = account.line or [b for each in account.members.values() for b in each.line]
        return _total(
            [_Work(b.waiting, b.waiting * b.queue.needs.cores) for b in backlogs if competes(b.queue)]
        )

    colleagues = {each: asked_by(each) for each in group.members.values() if each is not owner}
    groups = {each: asked_by(each) for each in share_state.asking.values() if each is not group}
    inside = _limit_reservations(share_state, tx.now, owner, own.cores, colleagues)
    outside = _limit_reservations(share_state, tx.now, group, own.cores + inside.cores, groups)
    imbalance = _imbalance(share_state, tx.now, group, groups) or _imbalance(
        share_state, tx.now, owner, colleagues
    )
    top = max((b.queue.needs.priority for b in line if counts[b.queue.id]), default=0)
    return Ahead(own.jobs, inside.jobs + outside.jobs, imbalance, top)


def _total(parts: list[_Work]) -> _Work:
    return _Work(sum(part.jobs for part in parts), sum(part.cores for part in parts))


def _limit_reservations(
    share_state: ShareState, now: float, account: Account, more: int, rivals: dict[Account, _Work]
) -> _Work:
    """What the rivals get before they have as much, for their weights, as `account` with `more` cores."""
    parts = []
    for rival, asked in rivals.items():
        if asked.jobs:
            seconds = max(account.job_seconds, rival.job_seconds)
            # One with nothing waiting will join the others at about their level.
            is_asking = account.line or account.members
            lead = (
                (share_state.level(account, now) - share_state.level(rival, now)) / seconds
                if is_asking
                else 0
            )
            behind = (lead + (account.cores + more) / account.weight) * rival.weight - rival.cores
            count = min(asked.jobs, max(math.ceil(behind * asked.jobs / asked.cores), 0))
            parts.append(_Work(count, count * asked.cores // asked.jobs))
    return _total(parts)


def _imbalance(share_state: ShareState, now: float, account: Account, rivals: dict[Account, _Work]) -> str:
    if not _limit_reservations(share_state, now, account, 0, rivals).jobs:
        return ""
    everybody = [account, *(rival for rival, asked in rivals.items() if asked.jobs)]
    seconds = max(each.job_seconds for each in everybody)
    used = [each.use.by(now, share_state.half_life_seconds) + each.cores * seconds for each in everybody]
    had = used[0] / (sum(used) or 1)
    due = account.weight / sum(each.weight for each in everybody)
    who, among = (
        (account.name, "the group's owners") if account.group else (f"the group {account.name}", "the groups")
    )
    return f"{who} has had {had:.0%} of the recent use by {among} that wait there, and is due {due:.0%}"
