"""A copy in memory of the queues' counts, of who has used what, and of the weights and limits.

It is only a cache. Each refresh reads what was committed since the last, by this server or by another.
"""

import threading
import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sqlalchemy as sa

from dirac_wms.core.fair_share import Lengths, Use
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs, queues
from dirac_wms.db.tables.share_tables import core_use, job_lengths, limits, queue_changes, weights
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.counts import ALL_USE, LAST_VERSION, RULES, SITE_LOADS, Who
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import OLDEST_WAITING, Backlog, GridQueues, Queue
from dirac_wms.services.scheduling.aging import Aging
from dirac_wms.services.scheduling.limits import Allowance, Limit, Limits
from dirac_wms.services.scheduling.run_times import RunTimes
from dirac_wms.services.scheduling.short_term_share import Rival, ShortTermShare

T = TypeVar("T")

# Starting afresh lets go of the queues that have emptied.
_RELOAD_SECONDS = 60
_REVIEW_SECONDS = 1

_SINCE = OLDEST_WAITING.with_only_columns(jobs.c.updated_at).scalar_subquery()
_COUNTS = (
    *queues.c["id", "waiting", "active"],
    OLDEST_WAITING.scalar_subquery(),
    _SINCE,
    *job_lengths.c["jobs", "seconds", "squares"],
)
_ITS_LENGTHS = job_lengths.c.queue_id == queues.c.id
_OCCUPIED = (
    sa.select(*_COUNTS)
    .select_from(queues)
    .outerjoin(job_lengths, _ITS_LENGTHS)
    .where(queues.c.occupied == sa.true())
)
_CHANGED = (
    sa.select(*_COUNTS, *core_use.c[Use._fields], *queue_changes.c["queue_id", "version"])
    .select_from(queue_changes)
    .outerjoin(queues, queues.c.id == queue_changes.c.queue_id)
    .outerjoin(job_lengths, _ITS_LENGTHS)
    .outerjoin(
        core_use, sa.and_(core_use.c.owner_group == queues.c.owner_group, core_use.c.owner == queues.c.owner)
    )
    .where(queue_changes.c.version > sa.bindparam("seen"))
)
_LIMITS = sa.select(*limits.c["owner_group", "owner", "site", "job_type", "max_jobs", "max_cores"]).order_by(
    limits.c.id
)


def place(backlog: Backlog) -> tuple[int, int, int]:
    """Among one owner's queues: by priority, and then by age."""
    return -backlog.queue.needs.priority, backlog.oldest_job_id, backlog.queue.id


@dataclass(slots=True, eq=False)
class Account:
    """A group, or an owner in a group."""

    name: str
    weight: float
    group: "Account | None" = None
    use: Use = field(default_factory=Use)
    leased_cores: int = 0  # but for brief jobs, most of which wait at their pilots for a slot
    brief_work: float = 0.0  # the core-seconds that those will take
    job_seconds: float = 0.0  # of the queue with the longest jobs, among those that have some waiting
    line: list[Backlog] = field(default_factory=list)  # an owner's queues that have jobs waiting, by `place`
    members: dict[str, "Account"] = field(default_factory=dict)  # a group's owners who have such queues

    @property
    def who(self) -> Who:
        return (self.group.name, self.name) if self.group else (self.name, "")

    @property
    def cores(self) -> int:
        return max(self.use.cores, self.leased_cores)

    @property
    def next_queue(self) -> Backlog:
        """For a group, that of one of its owners. It must have jobs waiting."""
        return (self.line or next(iter(self.members.values())).line)[0]


class ShareState:
    """For one thread at a time."""

    def __init__(self, grid: GridQueues, settings: ServerSettings) -> None:
        self._grid = grid
        self.catch_up = ShortTermShare(settings)
        self._regrouped: set[str] = set()  # the groups whose members have changed since the last review
        self._reviewed_at = 0.0
        self._last_ends: dict[int, tuple[Lengths, float]] = {}  # by queue, since when its lengths are these
        self.half_life_seconds = settings.share_half_life_seconds
        self.run_times = RunTimes()
        self.aging = Aging()
        self._version = 0
        self._reload_at = 0.0
        self._clear({}, [])

    def _clear(self, given: dict[Who, float], in_force: list[Limit]) -> None:
        self.weights = given
        self.limits = Limits(in_force)
        self.backlogs: dict[int, Backlog] = {}  # of every queue that has a job, waiting or leased
        self.groups: dict[str, Account] = {}
        self.owners: dict[Who, Account] = {}
        self.asking: dict[str, Account] = {}  # the groups that have jobs waiting
        self.limited: set[int] = set()  # the queues with jobs waiting that some limit covers
        self.bulky: set[int] = set()  # likewise, those that need more than a free core
        self.waiting_under: dict[Limit, set[int]] = {}  # `limited`, by limit
        self._site_loads: dict[int, list[tuple[str, int]]] = {}

    def refresh(self, tx: Transaction) -> None:
        """It must see none of this transaction's own changes, which may yet be rolled back."""
        reload_at, self._reload_at = self._reload_at, 0.0  # should it be cut short, the next starts afresh
        if time.monotonic() >= reload_at or not self._read_changes(tx):
            self._reload(tx)
            reload_at = time.monotonic() + _RELOAD_SECONDS
        self._review(tx)
        self._reload_at = reload_at

    def account(self, group: str, owner: str) -> Account:
        if not (found := self.owners.get((group, owner))):
            if group not in self.groups:
                self.groups[group] = Account(group, self.weights.get((group, ""), 1.0))
            weight = self.weights.get((group, owner)) or self.weights.get(("", owner), 1.0)
            found = self.owners[group, owner] = Account(owner, weight, self.groups[group])
        return found

    def queue(self, tx: Transaction, queue_id: int) -> Queue:
        return self._grid.load(tx, [queue_id])[queue_id]

    def level(self, account: Account, now: float) -> float:
        """Its use for each unit of weight, as far as that still counts against it among its rivals."""
        use = account.use.by(now, self.half_life_seconds) + account.brief_work
        return self.catch_up.level(account.who, account.weight, use, now)

    def allowance(self, pending: Mapping[tuple[Queue, str], int] | None = None) -> Allowance:
        return Allowance(self.limits, pending or {})

    def has_rivals(self, queue: Queue) -> bool:
        """Whether it waits under some limit together with another queue."""
        covering = self.limits.by_site(queue).values()
        return any(len(self.waiting_under.get(limit, ())) > 1 for some in covering for limit in some)

    def leased_under(self, limit: Limit) -> Counter[Queue]:
        """The jobs that count against it."""
        counts = Counter[Queue]()
        for backlog in self.backlogs.values():
            queue = backlog.queue
            if backlog.active and limit in self.limits.by_site(queue).get(limit.site, ()):
                at_sites = dict(self._site_loads.get(queue.id, ()))
                counts[queue] = at_sites.get(limit.site, 0) if limit.site else backlog.active
        return +counts

    def _review(self, tx: Transaction) -> None:
        now = tx.now
        if not 0 <= now - self._reviewed_at < _REVIEW_SECONDS:
            self._reviewed_at = now
            self._regrouped.update(self.asking)
        if not self._regrouped:
            return
        rivals = {}
        for group in filter(None, map(self.groups.get, self._regrouped)):
            for owner in group.members.values():
                owner.job_seconds = max(self._job_seconds(backlog, now) for backlog in owner.line)
            group.job_seconds = max((owner.job_seconds for owner in group.members.values()), default=0.0)
            rivals[group.name] = self._rivals(group.members, now)
        self.catch_up.review(tx, {**rivals, "": self._rivals(self.asking, now)})
        self._regrouped.clear()

    def _job_seconds(self, backlog: Backlog, now: float) -> float:
        """Jobs that run on while none ends are at least that long, however short those before them were."""
        if not backlog.active:
            self._last_ends.pop(backlog.queue.id, None)
            return backlog.lengths.slot_seconds
        lengths, since = self._last_ends.get(backlog.queue.id, (None, now))
        if lengths != backlog.lengths:
            self._last_ends[backlog.queue.id], since = (backlog.lengths, now), now
        return max(backlog.lengths.slot_seconds, now - since)

    def _rivals(self, accounts: Mapping[str, Account], now: float) -> list[Rival]:
        return [
            Rival(
                each.who,
                each.weight,
                each.use.by(now, self.half_life_seconds),
                each.cores,
                each.job_seconds,
                each.next_queue.queue.needs.cores,
            )
            for each in accounts.values()
        ]

    def _read_changes(self, tx: Transaction) -> bool:
        rows = tx.rows(_CHANGED, seen=self._version)
        if any(row[-2] == RULES for row in rows):
            return False
        self._version = max((row[-1] for row in rows), default=self._version)
        rows = [row for row in rows if row[0]]
        for row, queue in zip(rows, self._count(tx, rows), strict=True):
            if row[8] is not None:
                self._set_use(self.account(queue.group, queue.owner), Use(*row[8:11]))
        return True

    def _reload(self, tx: Transaction) -> None:
        # First, so that what is committed during the reads below is read again.
        self._version = tx.scalar(LAST_VERSION)
        given = {(row.owner_group, row.owner): row.weight for row in tx.rows(sa.select(weights))}
        self._clear(given, [Limit(*row) for row in tx.rows(_LIMITS)])
        for group, owner, *use in tx.rows(ALL_USE):
            self._set_use(self.account(group, owner), Use(*use))
        self._count(tx, tx.rows(_OCCUPIED))
        self._regrouped.update(self.groups)
        self._last_ends = {key: end for key, end in self._last_ends.items() if key in self.backlogs}
        for queue_id in self.run_times.short - self.backlogs.keys():
            self.run_times.forget(queue_id)

    def _count(self, tx: Transaction, rows: Sequence[Any]) -> list[Queue]:
        ids = [row[0] for row in rows]
        loaded = self._grid.load(tx, [queue_id for queue_id in ids if queue_id not in self.backlogs])
        found = [loaded.get(queue_id) or self.backlogs[queue_id].queue for queue_id in ids]
        for queue, row in zip(found, rows, strict=True):
            lengths = Lengths(*row[5:8]) if row[5] else Lengths()
            self._set_backlog(Backlog(queue, row[1], row[2], row[3] or 0, row[4] or 0.0, lengths))
        if self.limits.names_sites:
            self._count_at_sites(tx, dict(zip(ids, found, strict=True)))
        return found

    def _count_at_sites(self, tx: Transaction, changed: dict[int, Queue]) -> None:
        for queue_id, queue in changed.items():
            for site, count in self._site_loads.pop(queue_id, ()):
                self.limits.count(queue, site, -count)
        for queue_id, site, count in tx.rows_in(SITE_LOADS, list(changed)):
            self._site_loads.setdefault(queue_id, []).append((site, count))
            self.limits.count(changed[queue_id], site, count)

    def _set_use(self, owner: Account, use: Use) -> None:
        old, group, half_life = owner.use, owner.group, self.half_life_seconds
        if group and use != old:
            now = max(use.at, group.use.at)
            more = use.by(now, half_life) - old.by(now, half_life)
            owner.use, group.use = use, group.use.plus(use.cores - old.cores, more, now, half_life)

    def _set_backlog(self, new: Backlog) -> None:
        queue, needs = new.queue, new.queue.needs
        owner, group = self.account(queue.group, queue.owner), self.groups[queue.group]
        old = self.backlogs.pop(queue.id, None)
        if old and old.waiting:
            del owner.line[bisect_left(owner.line, place(old), key=place)]
        if new.waiting:
            insort(owner.line, new, key=place)
            if needs.cores > 1 or needs.memory_mb or needs.disk_mb or needs.gpus:
                self.bulky.add(queue.id)
        else:
            self.bulky.discard(queue.id)
        if bool(new.waiting) != bool(old and old.waiting):
            self._list_under_limits(queue, bool(new.waiting))
        for account in (owner, group):
            if old:
                _lease(account, old, -old.active)
            _lease(account, new, new.active)
            if new.waiting:
                account.job_seconds = max(account.job_seconds, new.lengths.slot_seconds)
        self.limits.count(queue, "", new.active - (old.active if old else 0))
        if new.waiting or new.active:
            self.backlogs[queue.id] = new
        if not new.waiting:
            self.run_times.forget(queue.id)  # its next jobs may be of another kind
        if bool(owner.line) != (owner.name in group.members):
            self._regrouped.add(group.name)
        _keep_if(group.members, owner, bool(owner.line))
        _keep_if(self.asking, group, bool(group.members))

    def _list_under_limits(self, queue: Queue, is_waiting: bool) -> None:
        covering = [limit for some in self.limits.by_site(queue).values() for limit in some]
        lists = [self.waiting_under.setdefault(limit, set()) for limit in covering]
        for ids in [self.limited, *lists] if covering else ():
            if is_waiting:
                ids.add(queue.id)
            else:
                ids.discard(queue.id)


class ShareStateReader:
    """For those that only read. The Match Maker has its own ShareState, and so never waits for them."""

    def __init__(self, db: JobDb, grid: GridQueues, settings: ServerSettings) -> None:
        self._db = db
        self.share_state = ShareState(grid, settings)  # to be used only inside `look`
        self._one_at_a_time = threading.Lock()

    def look(self, work: Callable[[Transaction, ShareState], T]) -> T:
        def read(tx: Transaction) -> T:
            self.share_state.refresh(tx)
            return work(tx, self.share_state)

        with self._one_at_a_time:
            return self._db.read(read)


def _lease(account: Account, backlog: Backlog, count: int) -> None:
    cores = count * backlog.queue.needs.cores
    if backlog.lengths.are_brief:
        account.brief_work += cores * backlog.lengths.mean_seconds
    else:
        account.leased_cores += cores


def _keep_if(accounts: dict[str, Account], account: Account, wanted: bool) -> None:
    if wanted:
        accounts[account.name] = account
    else:
        accounts.pop(account.name, None)
