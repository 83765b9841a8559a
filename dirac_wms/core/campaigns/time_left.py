"""Estimates when a campaign's last subjob will end.

The bulk goes at the pace so far. A pace says nothing of the end, which waits for the slowest, so the last
rounds are played through with lengths like those that have been seen.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from dirac_wms.core.campaigns.run_lengths import Run, RunLengths
from dirac_wms.core.campaigns.stragglers import Straggler

_ROUNDS_PLAYED = 2
_MOST_SLOTS = 200
_MOST_PLAYS, _MOST_DRAWS = 15, 1500
# The first to end may have had next to no work, and their time says little of a thousand times as much.
_MOST_ALLOWANCE = 10


class Pace(NamedTuple):
    ended: float  # subjobs, in whatever way
    seconds: float


def seconds_left(
    succeeded: Sequence[Run],
    running: Sequence[Run],
    stragglers: Sequence[Straggler],
    unstarted: int,
    pace: Pace,
) -> float | None:
    """None if there is nothing to go by. The same runs always give the same answer."""
    if not (succeeded or pace.ended) or not (running or unstarted):
        return None
    model = _Model(succeeded, running)
    late = {each.run.job_id for each in stragglers}
    # It may end like other slow ones, or it may hang.
    tail = max((max(model.rest(each.run, 0.5), each.run.seconds / 2) for each in stragglers), default=0.0)
    working = [run for run in running if run.job_id not in late]
    if not working:
        start = tail if stragglers and unstarted else 0.0
        at_pace = unstarted * pace.seconds / pace.ended if pace.ended else unstarted * model.usual
        return max(tail, at_pace, start + model.usual * bool(unstarted))
    slots = sum(run.weight for run in working)
    played = min(unstarted, _ROUNDS_PLAYED * slots)
    # What runs has been part of the pace too.
    ended = pace.ended + sum(
        run.weight * run.seconds / (run.seconds + model.rest(run, 0.5)) for run in working if run.seconds
    )
    each_seconds = pace.seconds / ended if pace.ended else model.usual / slots
    chosen = _spread(working, min(round(slots), _MOST_SLOTS))
    more = round(played * len(chosen) / slots)
    chance = random.Random(0)
    plays = max(1, min(_MOST_PLAYS, _MOST_DRAWS // (len(chosen) + more)))
    last_rounds = median(_play(model, chosen, more, chance) for _ in range(plays))
    longest = max(model.rest(run, 0.5) for run in working)
    return max(tail, longest, (unstarted - played) * each_seconds + last_rounds)


class _Model:
    def __init__(self, succeeded: Sequence[Run], running: Sequence[Run]) -> None:
        self._slowness = _slow_places(succeeded, running)
        self._lengths = lengths = RunLengths(
            *([self._on_usual_place(run) for run in runs] for runs in (succeeded, running))
        )
        self._longest = max([0.0, *lengths.ended, *(run.seconds / self._factor(run) for run in running)])
        self._allowance = fmean([self._capped_allowance(run) for run in (*succeeded, *running)] or [1])
        self._unseen_share = 1 - lengths.share_within(self._longest)
        self.usual = self.new_length(None, 0.5)

    def _on_usual_place(self, run: Run) -> Run:
        slowness = self._slowness.get(run.place)
        return run._replace(seconds=run.seconds / slowness) if slowness else run

    def _capped_allowance(self, run: Run) -> float:
        return min(self._lengths.allowance(run), _MOST_ALLOWANCE)

    def _factor(self, run: Run) -> float:
        return self._capped_allowance(run) * self._slowness.get(run.place, 1)

    def rest(self, run: Run, luck: float) -> float:
        """The seconds that it has yet to run: the fewest if `luck` is 0, and the most if it is 1."""
        factor = self._factor(run)
        so_far = run.seconds / factor
        share = self._lengths.share_within(so_far)
        length = self._lengths.quantile(share + (1 - share) * luck) if share < 1 else None
        # Long runs are too rare for the next longer one to say when this one will end.
        overdue = max(so_far - (self._lengths.quantile(0.5) or so_far), 0)
        return factor * max((self._unseen(so_far) if length is None else length) - so_far, overdue / 2)

    def new_length(self, place: Hashable, luck: float) -> float:
        length = self._lengths.quantile(luck)
        return (
            self._allowance * self._slowness.get(place, 1) * (self._unseen(0) if length is None else length)
        )

    def _unseen(self, so_far: float) -> float:
        """For one that outlasts all that have ended: up to as long again, the more it differs from them."""
        if not self._lengths.ended:
            return 2 * (so_far or self._longest)
        reached = max(so_far, self._lengths.ended[-1])
        beyond = max(2 * (reached - self._lengths.ended_quantile(0.25)), self._unseen_share * reached)
        return reached + min(beyond, reached)


def _slow_places(succeeded: Sequence[Run], running: Sequence[Run]) -> dict[Hashable, float]:
    """The machines on which even the quickest run was long, with how many times the usual they take."""
    lengths = RunLengths(succeeded, running)
    usual, long = lengths.quantile(0.5), lengths.quantile(0.75)
    if not (usual and long):
        return {}
    by_place = defaultdict(list)
    for run in succeeded:
        by_place[run.place].append(lengths.length(run))
    # Where lengths vary widely, one long run proves nothing.
    limit = 2 * long * long / usual
    return {place: median(own) / usual for place, own in by_place.items() if min(own) > limit}


def _spread(runs: Sequence[Run], count: int) -> list[Run]:
    """So many of them, at even steps by weight from the youngest to the oldest."""
    step, passed, chosen = sum(run.weight for run in runs) / count, 0.0, list[Run]()
    for run in sorted(runs, key=lambda run: run.seconds):
        passed += run.weight
        chosen += [run] * (round(passed / step) - len(chosen))
    return chosen


def _play(model: _Model, running: Sequence[Run], more: int, chance: random.Random) -> float:
    """When the last would end, if each slot took one of `more` subjobs as it came free."""
    free_at = [(model.rest(run, chance.random()), slot) for slot, run in enumerate(running)]
    heapq.heapify(free_at)
    for _ in range(more):
        moment, slot = free_at[0]
        heapq.heapreplace(free_at, (moment + model.new_length(running[slot].place, chance.random()), slot))
    return max(free_at)[0]
