"""The rule for which running subjobs would gain from a second attempt, and where one shouldn't run."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median_low
from typing import NamedTuple

from dirac_wms.core.run_lengths import Run, RunLengths

# Times the usual length: what makes a subjob overdue, and a node slow by several subjobs or by one.
_OVERDUE, _SLOW, _SLOW_BY_ONE = 1.5, 1.5, 3
# Where lengths vary widely, it must also stand out from the longer ones.
_LONG_SHARE, _TIMES_THE_LONG, _SEVERAL = 0.9, 1.2, 3
# A second attempt should end sooner by this share of its own length, and by so many seconds.
_LEAST_GAIN_SHARE, _LEAST_GAIN_SECONDS = 0.25, 2
# What second attempts may waste: a share of the time that succeeded, or so many of the usual length.
_WASTE_SHARE, _LEAST_WASTE_LENGTHS = 0.25, 3


class Prospect(NamedTuple):
    """What a second attempt of one running subjob can expect."""

    seconds: float  # that it should take
    overdue_seconds: float  # after which it is late itself
    gain_seconds: float  # 0 unless it is worth starting


class Outlook(NamedTuple):
    prospects: dict[int, Prospect]  # by job, for those whose siblings have shown the usual length
    slow_places: set[Hashable]
    waste_allowed_seconds: float


def outlook(succeeded: Sequence[Run], running: Sequence[Run]) -> Outlook:
    """The runs are one campaign's, without merges. Each one's place is its node."""
    kinds: dict[Hashable, tuple[list[Run], list[Run]]] = defaultdict(lambda: ([], []))
    for run in succeeded:
        kinds[run.kind][0].append(run)
    for run in running:
        kinds[run.kind][1].append(run)
    prospects, slow = dict[int, Prospect](), set[Hashable]()
    for ended, going in kinds.values():
        if ended and going:
            _judge_alike(ended, going, prospects, slow)
    longest = max((each.seconds for each in prospects.values()), default=0.0)
    allowed = max(_WASTE_SHARE * sum(run.seconds for run in succeeded), _LEAST_WASTE_LENGTHS * longest)
    return Outlook(prospects, slow, allowed)


def _judge_alike(
    succeeded: list[Run], running: list[Run], prospects: dict[int, Prospect], slow: set[Hashable]
) -> None:
    lengths = RunLengths(succeeded, running)
    if (usual := lengths.quantile(0.5)) is None:
        return
    seen: dict[Hashable, list[float]] = defaultdict(list)
    for run in succeeded:
        seen[run.place].append(lengths.length(run))
    usual_there = {
        place: median_low(there)
        for place, there in seen.items()
        if median_low(there) > (_SLOW if len(there) > 1 else _SLOW_BY_ONE) * usual
    }
    slow.update(usual_there)
    sound = sorted(length for place, there in seen.items() if place not in usual_there for length in there)
    long = sound[int(_LONG_SHARE * (len(sound) - 1))]
    overdue = max(_OVERDUE * usual, _TIMES_THE_LONG * long, sound[-_SEVERAL:][0])
    for run in running:
        so_far, expected = lengths.length(run), usual_there.get(run.place, usual)
        # One that has outlasted what its node led us to expect is taken to need as long again.
        is_overdue = so_far - expected > overdue - usual
        gain = (so_far if is_overdue else expected - so_far) - usual
        work = lengths.allowance(run)
        is_worth_it = gain >= _LEAST_GAIN_SHARE * usual and gain * work >= _LEAST_GAIN_SECONDS
        prospects[run.job_id] = Prospect(usual * work, overdue * work, gain * work if is_worth_it else 0.0)
        if is_overdue and run.place not in seen:
            slow.add(run.place)
