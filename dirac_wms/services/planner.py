"""Decides which queue's jobs go to which pilot. It touches no database."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from dirac_wms.services.cache import Cache
from dirac_wms.services.matching import Filter, jobs_that_fit, take
from dirac_wms.services.queues import Backlog, Queue
from dirac_wms.services.resources import Resource, Room

SHORT_SECONDS = 0.25
AHEAD_SECONDS = 1.0
MAX_JOBS_A_CALL = 512
_PROOF_JOBS = 4


@dataclass(slots=True, eq=False)
class Offer:
    """One pilot's free room, and the queues that a plan picked for it."""

    resource: Resource
    free: Room
    unstarted: int = 0
    batch_slots: int | None = None  # in direct mode, where each job gets the whole of `free`
    most: int = MAX_JOBS_A_CALL
    picks: list[Queue] = field(default_factory=list)
    ahead: int = 0  # how many of the picks go beyond `free`


class RunTimes:
    """Which queues' jobs have proved very short. It is only a hint, so it lives in memory."""

    def __init__(self) -> None:
        self._streaks: Cache[int, tuple[int, float]] = Cache(20_000)

    def record(self, queue_id: int, seconds: float) -> None:
        if seconds > SHORT_SECONDS:
            return self.forget(queue_id)
        count, mean = self._streaks.get(queue_id) or (0, 0.0)
        self._streaks.put(queue_id, (count + 1, mean + (seconds - mean) / min(count + 1, 32)))
        return None

    def forget(self, queue_id: int) -> None:
        self._streaks.put(queue_id, (0, 0.0))

    def jobs_ahead(self, queue_id: int, slots: int) -> int:
        """About a second of work, and never more jobs than have proved short in a row."""
        count, mean = self._streaks.get(queue_id) or (0, 0.0)
        return min(count, int(slots * AHEAD_SECONDS / max(mean, 0.002))) if count >= _PROOF_JOBS else 0


class _Turns:
    """The queues in order: the group with the fewest cores, then its owner likewise, priority, and age."""

    def __init__(self, backlogs: Iterable[Backlog]) -> None:
        self._groups: Counter[str] = Counter()
        self._owners: Counter[tuple[str, str]] = Counter()
        self._lines: dict[tuple[str, str], list[Backlog]] = defaultdict(list)
        for backlog in sorted(backlogs, key=lambda b: (b.queue.needs.priority, -b.oldest_job_id)):
            self._charge(backlog.queue, backlog.active)
            if backlog.waiting > 0:
                self._lines[backlog.queue.group, backlog.queue.owner].append(backlog)

    def serve(self, offers: list[Offer], place: Callable[[Backlog, list[Offer]], bool]) -> None:
        """Offers `place` one job at a time. It says whether it took it, and drops offers that are full."""
        while self._lines and offers:
            who = min(self._lines, key=self._claim) if len(self._lines) > 1 else next(iter(self._lines))
            line = self._lines[who]
            backlog = line[-1]
            if placed := place(backlog, offers):
                backlog.waiting -= 1
                backlog.active += 1
                self._charge(backlog.queue, 1)
            if not placed or not backlog.waiting:
                line.pop()
                if not line:
                    del self._lines[who]

    def _claim(self, who: tuple[str, str]) -> tuple[int, int, int]:
        return self._groups[who[0]], self._owners[who], self._lines[who][-1].oldest_job_id

    def _charge(self, queue: Queue, jobs: int) -> None:
        self._groups[queue.group] += jobs * queue.needs.cores
        self._owners[queue.group, queue.owner] += jobs * queue.needs.cores


class Planner:
    def __init__(self, match: Filter, run_times: RunTimes) -> None:
        self._match = match
        self._run_times = run_times

    def plan(self, backlogs: Sequence[Backlog], offers: Sequence[Offer]) -> None:
        """Fills each offer's `picks`. Free slots everywhere come before work taken ahead anywhere."""
        _Turns(backlogs).serve(
            [offer for offer in offers if offer.free.cores > 0 and _has_space(offer)], self._fill
        )
        if any(self._run_times.jobs_ahead(b.queue.id, 1) for b in backlogs if b.waiting):
            _Turns(backlogs).serve(
                [o for o in offers if o.batch_slots is None and _has_space(o)], self._take_ahead
            )

    def _fill(self, backlog: Backlog, offers: list[Offer]) -> bool:
        queue, match = backlog.queue, self._match
        fitting = (offer for offer in offers if not match.refusal(queue, offer.resource, offer.free))
        if queue.needs.rank:
            best = max(fitting, key=lambda offer: match.rank(queue, offer.resource), default=None)
        else:
            best = next(fitting, None)
        if not best:
            return False
        best.picks.append(queue)
        if best.batch_slots is None:
            take(queue.needs, best.free)
        if best.free.cores <= 0 or not _has_space(best):
            offers.remove(best)
        return True

    def _take_ahead(self, backlog: Backlog, offers: list[Offer]) -> bool:
        queue = backlog.queue
        for offer in list(offers):
            whole = replace(offer.resource.total, seconds=offer.free.seconds)
            if self._match.refusal(queue, offer.resource, whole):
                continue
            allowed = self._run_times.jobs_ahead(queue.id, jobs_that_fit(queue.needs, whole))
            # Half of what waits stays for other pilots.
            if (
                offer.unstarted + offer.ahead < allowed
                and offer.ahead < backlog.waiting
                and _has_space(offer)
            ):
                offer.picks.append(queue)
                offer.ahead += 1
                return True
            # Going on to the next queue would let short jobs overtake the one whose turn it is.
            offers.remove(offer)
        return False


def _has_space(offer: Offer) -> bool:
    return len(offer.picks) < offer.most and (
        offer.batch_slots is None or len(offer.picks) < offer.batch_slots
    )
