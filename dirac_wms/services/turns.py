"""Whose turn it is: the group that has had least for its weight, its owner likewise, priority, age."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dirac_wms.services.queues import Backlog, Queue
from dirac_wms.services.standing import Account, Standing

# So that no priority starves, every tenth of an owner's turns is for a job that has waited an hour.
OVERDUE_SECONDS = 3600
OVERDUE_TURN = 10

_Claim = tuple[float, int, str, Account]


class Turns:
    """The order of the queues, as jobs are counted off. It changes nothing outside itself."""

    def __init__(
        self,
        standing: Standing,
        now: float,
        pending: Mapping[tuple[Queue, str], int],
        streaks: Mapping[tuple[str, str], int],
    ) -> None:
        """`streaks` has, by group and owner, the jobs started since an overdue one last had its turn."""
        self._standing = standing
        self.now = now
        self._streaks_before = streaks
        self.streaks: dict[tuple[str, str], int] = {}  # those that have changed
        self.allowance = standing.allowance(pending)
        self._taken: dict[int, int] = defaultdict(int)
        self._extra: dict[Account, float] = defaultdict(float)
        self._counted = 0
        for (queue, _), jobs in pending.items():
            self._charge(queue, jobs)

    def waiting(self, backlog: Backlog) -> int:
        return backlog.waiting - self._taken.get(backlog.queue.id, 0)

    def count_off(self, queue: Queue, site: str) -> None:
        self._taken[queue.id] += 1
        self._counted += 1
        self._charge(queue, 1)
        self.allowance.take(queue, site)

    def end_turn(self, queue: Queue) -> None:
        """Call it when a job has been given a slot."""
        who = queue.group, queue.owner
        line = self._standing.owners[who].line
        if line[0].queue.needs.priority > line[-1].queue.needs.priority:
            was_overdue = queue.needs.priority < line[0].queue.needs.priority and self._is_overdue(
                self._standing.backlogs[queue.id]
            )
            self.streaks[who] = 0 if was_overdue else self._streak(who) + 1

    def __iter__(self) -> Iterator[Backlog]:
        """Gives the queue whose turn it is. One from which no job is then counted off isn't given again.

        Only the groups that are reached have their owners sorted, and only the queues reached are looked at.
        """
        groups = self._heap(self._standing.asking)
        heaps: dict[Account, list[_Claim]] = {}
        lines: dict[Account, _Line] = {}
        passed: set[int] = set()
        while groups:
            group = groups[0][-1]
            if group not in heaps:
                heaps[group] = self._heap(group.members)
            if not (owners := heaps[group]):
                heapq.heappop(groups)
                continue
            owner = owners[0][-1]
            if owner not in lines:
                lines[owner] = _Line(owner.line)
            backlog = self._next(lines[owner], (group.name, owner.name), passed)
            if not backlog:
                heapq.heappop(owners)
                continue
            counted = self._counted
            if self.waiting(backlog) > 0:
                yield backlog
            if self._counted == counted:
                passed.add(backlog.queue.id)
            else:
                if len(owners) > 1:
                    heapq.heapreplace(owners, self._claim(owner))
                if len(groups) > 1:
                    heapq.heapreplace(groups, self._claim(group))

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

    def _heap(self, accounts: Mapping[str, Account]) -> list[_Claim]:
        claims = [self._claim(account) for account in accounts.values()]
        heapq.heapify(claims)
        return claims

    def _claim(self, account: Account) -> _Claim:
        charged = self._standing.charged(account, self.now) + self._extra.get(account, 0.0)
        line = account.line or next(iter(account.members.values())).line
        # Counting half of the next job evens out wide and narrow ones. A newcomer's still counts for nothing.
        charged += min(charged, self._standing.advance(line[0].queue) / 2)
        return charged / account.weight, line[0].oldest_job_id, account.name, account

    def _charge(self, queue: Queue, jobs: int) -> None:
        standing = self._standing
        core_seconds = jobs * standing.advance(queue)
        self._extra[standing.account(queue.group, queue.owner)] += core_seconds
        self._extra[standing.groups[queue.group]] += core_seconds


class _Line:
    """How far one owner's queues have been gone through."""

    __slots__ = ("at", "overdue", "queues")

    def __init__(self, queues: list[Backlog]) -> None:
        self.queues = queues
        self.at = 0
        self.overdue: list[Backlog] | None = None  # the oldest last
