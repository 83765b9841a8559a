"""Whose turn it is: the group that has least for its weight, its owner likewise, priority, age."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from dirac_wms.services.jobdb.counts import Movement
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.scheduling.run_times import SHORT_SECONDS
from dirac_wms.services.scheduling.share_state import Account, ShareState

# So that no priority starves, every tenth of an owner's turns is for a job that has waited an hour.
OVERDUE_SECONDS = 3600
OVERDUE_TURN = 10

# Jobs whose lengths lie between the same two powers of this count as equally long.
_LENGTH_STEP = 4


@dataclass(slots=True)
class _Load:
    """An account as it stands in a plan."""

    level: float
    running_cores: int
    leased_cores: int
    picked_cores: int = 0
    changes: int = 0


# What it is ordered by, and then the account and its load's `changes` at that time.
_Claim = tuple[float, int, str, Account, int]


class FairShareOrder:
    """The order of the queues, as jobs are counted off. It changes nothing outside itself."""

    def __init__(
        self, share_state: ShareState, now: float, pending: Movement, streaks: Mapping[tuple[str, str], int]
    ) -> None:
        """`pending` is what `standing` doesn't show yet.

        `streaks` has, by group and owner, the jobs started since an overdue one last had its turn.
        """
        self._share_state = share_state
        self.now = now
        self._streaks_before = streaks
        self.streaks: dict[tuple[str, str], int] = {}  # those that have changed
        self._taken: dict[int, int] = defaultdict(int)
        self._loads: dict[Account, _Load] = {}
        self._counted = 0
        leased = Counter[tuple[Queue, str]]()
        for (queue_id, site), more in pending.leased.items():
            if more and (backlog := share_state.backlogs.get(queue_id)):
                leased[backlog.queue, site] = more
                if not backlog.lengths.are_brief:
                    for account in self._payers(backlog.queue):
                        self._load(account).leased_cores += more * backlog.queue.needs.cores
        for queue_id, more in pending.running.items():
            if more and (backlog := share_state.backlogs.get(queue_id)):
                for account in self._payers(backlog.queue):
                    self._load(account).running_cores += more * backlog.queue.needs.cores
        self.allowance = share_state.allowance(leased)

    def waiting(self, backlog: Backlog) -> int:
        return backlog.waiting - self._taken.get(backlog.queue.id, 0)

    def is_newcomer(self, queue: Queue) -> bool:
        """Whether no pilot has a job of this queue's owner, or is about to get one."""
        owner = self._share_state.owners[queue.group, queue.owner]
        load = self._load(owner)
        if load.changes or load.running_cores or load.leased_cores:
            return False
        return not any(backlog.active for backlog in owner.line)  # brief jobs aren't in `leased_cores`

    def count_off(self, queue: Queue, site: str, is_ahead: bool = False) -> None:
        """A job that a pilot takes ahead gets no slot yet, so only its seconds count."""
        self._taken[queue.id] += 1
        self._counted += 1
        self._charge(queue, is_ahead)
        self.allowance.take(queue, site)

    def end_turn(self, queue: Queue) -> None:
        """Call it when a job has been given a slot."""
        who = queue.group, queue.owner
        line = self._share_state.owners[who].line
        if line[0].queue.needs.priority > line[-1].queue.needs.priority:
            was_overdue = queue.needs.priority < line[0].queue.needs.priority and self._is_overdue(
                self._share_state.backlogs[queue.id]
            )
            self.streaks[who] = 0 if was_overdue else self._streak(who) + 1

    def __iter__(self) -> Iterator[Backlog]:
        """Gives the queue whose turn it is. One from which no job is then counted off isn't given again.

        Only the groups that are reached have their owners sorted, and only the queues reached are looked at.
        """
        groups = self._contest(self._share_state.asking)
        contests: dict[Account, _Contest] = {}
        lines: dict[Account, _Line] = {}
        passed: set[int] = set()
        while group := groups.leader():
            if group not in contests:
                contests[group] = self._contest(group.members)
            if not (owner := contests[group].leader()):
                groups.drop(group)
                continue
            if owner not in lines:
                lines[owner] = _Line(owner.line)
            counted = self._counted
            while self._counted == counted:
                if not (backlog := self._next(lines[owner], (group.name, owner.name), passed)):
                    contests[group].drop(owner)
                    break
                if self.waiting(backlog) > 0:
                    yield backlog
                if self._counted == counted:
                    passed.add(backlog.queue.id)

    def _next(self, line: "_Line", who: tuple[str, str], passed: set[int]) -> Backlog | None:
        queues = line.queues
        if self._streak(who) >= OVERDUE_TURN - 1:
            if line.overdue is None:
                top = queues[0].queue.needs.priority
                lower = (b for b in queues if b.queue.needs.priority < top and self._is_overdue(b))
                line.overdue = sorted(lower, key=lambda backlog: -backlog.oldest_job_id)
            while line.overdue and line.overdue[-1].queue.id in passed:
                line.overdue.pop()
            if line.overdue:
                return line.overdue[-1]
        while line.at < len(queues) and queues[line.at].queue.id in passed:
            line.at += 1
        return queues[line.at] if line.at < len(queues) else None

    def _is_overdue(self, backlog: Backlog) -> bool:
        return self.now - backlog.waiting_since >= OVERDUE_SECONDS

    def _streak(self, who: tuple[str, str]) -> int:
        return self.streaks[who] if who in self.streaks else self._streaks_before.get(who, 0)

    def _contest(self, accounts: Mapping[str, Account]) -> "_Contest":
        return _Contest(accounts.values(), self._claim, self._loads)

    def _claim(self, account: Account, seconds: float) -> _Claim:
        """Its level after `seconds` more with the cores that it holds."""
        load, backlog = self._load(account), account.next_queue
        cores = max(load.running_cores, load.leased_cores) + load.picked_cores
        if cores or account.use.core_seconds or account.brief_work:
            # Counting half of the next job evens out wide and narrow ones.
            level = load.level + seconds * (cores + backlog.queue.needs.cores / 2) / account.weight
        else:
            level = -math.inf
        return level, backlog.oldest_job_id, account.name, account, load.changes

    def _load(self, account: Account) -> _Load:
        if not (load := self._loads.get(account)):
            level = self._share_state.level(account, self.now)
            load = self._loads[account] = _Load(level, account.use.cores, account.leased_cores)
        return load

    def _payers(self, queue: Queue) -> tuple[Account, Account]:
        return self._share_state.owners[queue.group, queue.owner], self._share_state.groups[queue.group]

    def _charge(self, queue: Queue, is_ahead: bool) -> None:
        for account in self._payers(queue):
            load = self._load(account)
            load.changes += 1
            if is_ahead:
                seconds = self._share_state.backlogs[queue.id].lengths.mean_seconds
                load.level += queue.needs.cores * min(seconds, SHORT_SECONDS) / account.weight
            else:
                load.picked_cores += queue.needs.cores


class _Contest:
    """Finds who goes next among rivals.

    A slot is gone for as long as its job runs, so all are compared as they will stand after the longest of
    their jobs. Were each charged its own job's length, short jobs would win every slot. If one with shorter
    jobs leads, the longest are left out and the rest compared again, so those can take turns in a slot.
    """

    def __init__(
        self,
        rivals: Collection[Account],
        claim: Callable[[Account, float], _Claim],
        loads: Mapping[Account, _Load],
    ) -> None:
        self._claim, self._loads = claim, loads
        self._tiers = {rival: int(math.log(rival.job_seconds, _LENGTH_STEP)) for rival in rivals}
        self._longest_first = sorted(set(self._tiers.values()), reverse=True)
        # By tier: its longest jobs' seconds, and the claims of those in it and below it.
        self._heaps: dict[int, tuple[float, list[_Claim]]] = {}

    def drop(self, rival: Account) -> None:
        del self._tiers[rival]

    def leader(self) -> Account | None:
        if len(self._tiers) < 2:
            return next(iter(self._tiers), None)
        for tier in self._longest_first:
            leader = self._least(tier)
            if self._tiers[leader] == tier:
                break
        return leader

    def _least(self, tier: int) -> Account:
        if tier not in self._heaps:
            rivals = [rival for rival, its_tier in self._tiers.items() if its_tier <= tier]
            seconds = max(rival.job_seconds for rival in rivals)
            self._heaps[tier] = seconds, sorted(self._claim(rival, seconds) for rival in rivals)
        seconds, heap = self._heaps[tier]
        while True:
            rival, changes = heap[0][3:]
            if rival not in self._tiers:
                heapq.heappop(heap)
            elif changes != self._loads[rival].changes:
                heapq.heapreplace(heap, self._claim(rival, seconds))
            else:
                return rival


class _Line:
    """How far one owner's queues have been gone through."""

    __slots__ = ("at", "overdue", "queues")

    def __init__(self, queues: list[Backlog]) -> None:
        self.queues = queues
        self.at = 0
        self.overdue: list[Backlog] | None = None  # the oldest last
