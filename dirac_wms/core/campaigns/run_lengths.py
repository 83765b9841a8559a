"""How long a campaign's subjobs take, judged from those that have succeeded and those that still run."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from statistics import median
from typing import NamedTuple


class Run(NamedTuple):
    """A subjob's successful attempt, or its open one."""

    job_id: int
    seconds: float  # without the time that it was suspended
    started_at: float = 0.0
    work: tuple[float, ...] = ()  # such as its events, files and bytes
    kind: Hashable = None  # only runs of one kind do like work
    place: Hashable = None  # runs with the same one had the same machine
    weight: float = 1.0  # how many it stands for, in a sample


class RunLengths:
    """The Kaplan-Meier estimate, in which a running subjob counts as taking longer than it has so far.

    The ended ones alone would mislead, since the quickest end first. Lengths are those of the usual work.
    """

    def __init__(self, succeeded: Sequence[Run], running: Sequence[Run]) -> None:
        self._usual_work = [
            max(median(amounts), 1) for amounts in zip(*(run.work for run in succeeded), strict=True)
        ]
        self._allowances: dict[tuple[float, ...], float] = {}
        runs = [(self.length(run), False, run.weight) for run in succeeded]
        runs += [(self.length(run), True, run.weight) for run in running]
        self.ended: list[float] = []  # in order
        self._shares: list[float] = []  # of all subjobs, that take at most so long
        lasting, longer = sum(weight for *_, weight in runs), 1.0
        for length, is_running, weight in sorted(runs):
            if not is_running:
                longer *= max(1 - weight / lasting, 0)
                self.ended.append(length)
                self._shares.append(round(1 - longer, 9))
            lasting -= weight

    def allowance(self, run: Run) -> float:
        """How many times the usual work it has, by any measure. Less work needn't take less time."""
        if run.work not in self._allowances:
            ratios = (own / usual for own, usual in zip(run.work, self._usual_work, strict=False))
            self._allowances[run.work] = max([1.0, *ratios])
        return self._allowances[run.work]

    def length(self, run: Run) -> float:
        return run.seconds / self.allowance(run)

    def share_within(self, length: float) -> float:
        """Of all subjobs, how many end within this time."""
        index = bisect_right(self.ended, length)
        return self._shares[index - 1] if index else 0.0

    def quantile(self, share: float) -> float | None:
        """The time within which this share of all subjobs end, or None if that has yet to be seen."""
        index = bisect_left(self._shares, share)
        return self.ended[index] if index < len(self.ended) else None

    def ended_quantile(self, share: float) -> float:
        """The same among those that have ended, of which there must be one."""
        return self.ended[int(share * (len(self.ended) - 1))]
