"""The rule for which running subjobs would gain from a second attempt, and where one shouldn't run."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import median_low
from types import MappingProxyType
from typing import NamedTuple

from dirac_wms.core.campaigns.run_lengths import Run, RunLengths

# Times the usual length: what makes a subjob overdue, and a node slow by several subjobs or by one.
_OVERDUE, _SLOW, _SLOW_BY_ONE = 1.5, 1.5, 3
# Where lengths vary widely, it must also stand out from the longer ones.
_LONG_SHARE, _TIMES_THE_LONG, _SEVERAL = 0.9, 1.2, 3
# A second attempt should end sooner by this share of the usual length, and by so many seconds.
_LEAST_GAIN_SHARE, _LEAST_GAIN_SECONDS = 0.25, 2
_MOMENT_SECONDS = 0.001
# What second attempts may waste: a share of the time that succeeded, or so many of the usual length.
_WASTE_SHARE, _LEAST_WASTE_LENGTHS = 0.25, 3
# Starting an attempt can take far longer than a short payload does.
LEAST_WASTE_SECONDS = 60


class Prospect(NamedTuple):
    """What a second attempt of one running subjob can expect."""

    usual_seconds: float  # for all of its work
    overdue_seconds: float  # after which it is late itself
    gain_seconds: float  # 0 unless it is worth starting

    @property
    def most_slowness(self) -> float:
        """Of a node on which a second attempt would still end well before the first."""
        return (1 + self.gain_seconds / max(self.usual_seconds, _MOMENT_SECONDS)) / (1 + _LEAST_GAIN_SHARE)


class Outlook(NamedTuple):
    prospects: dict[int, Prospect]  # by job, for those whose siblings have shown the usual length
    slow_places: dict[Hashable, float]  # how many times as slow
    waste_allowed_seconds: float


def outlook(
    succeeded: Sequence[Run],
    running: Sequence[Run],
    cut_short: Sequence[Run] = (),
    saved_seconds: Mapping[int, float] = MappingProxyType({}),
) -> Outlook:
    """The runs are one campaign's, without merges. Each one's place is its node.

    `cut_short` are attempts that were lost, evicted or overtaken. `saved_seconds` is, by running job, how
    much of its run a second attempt would inherit.
    """
    kinds: dict[Hashable, tuple[list[Run], ...]] = defaultdict(lambda: ([], [], []))
    for which, runs in enumerate((succeeded, running, cut_short)):
        for run in runs:
            kinds[run.kind][which].append(run)
    prospects, slow = dict[int, Prospect](), dict[Hashable, float]()
    for ended, going, unfinished in kinds.values():
        if ended and going:
            judged, places = _judge_alike(ended, going, unfinished, saved_seconds)
            prospects |= judged
            slow |= places
    longest = max((each.usual_seconds for each in prospects.values()), default=0.0)
    allowed = max(_WASTE_SHARE * sum(run.seconds for run in succeeded), _LEAST_WASTE_LENGTHS * longest)
    return Outlook(prospects, slow, max(allowed, LEAST_WASTE_SECONDS))


def _judge_alike(
    succeeded: list[Run], running: list[Run], cut_short: list[Run], saved_seconds: Mapping[int, float]
) -> tuple[dict[int, Prospect], dict[Hashable, float]]:
    lengths = RunLengths(succeeded, running)
    if (usual := lengths.quantile(0.5)) is None:
        return {}, {}
    seen: dict[Hashable, list[float]] = defaultdict(list)
    for run in succeeded:
        seen[run.place].append(lengths.length(run))
    usual_there = {
        place: median_low(there)
        for place, there in seen.items()
        if median_low(there) > (_SLOW if len(there) > 1 else _SLOW_BY_ONE) * usual
    }
    sound = sorted(length for place, there in seen.items() if place not in usual_there for length in there)
    long = max(sound[int(_LONG_SHARE * (len(sound) - 1))], sound[-_SEVERAL:][0])
    overdue = max(_OVERDUE * usual, _TIMES_THE_LONG * long)
    # A node may be so slow that nothing has ended there yet.
    late: dict[Hashable, list[float]] = defaultdict(list)
    for run in (*running, *cut_short):
        if run.place not in seen and lengths.length(run) > overdue:
            late[run.place].append(lengths.length(run))
    prospects = {}
    for run in running:
        so_far, work = lengths.length(run), lengths.allowance(run)
        expected = usual_there.get(run.place, usual)
        # What has outlasted all that we could expect is taken to need as long again.
        if so_far - expected > overdue - usual:
            expected = 2 * so_far
        elif len(late.get(run.place, ())) > 1:
            expected = 2 * median_low(late[run.place])
        fresh = usual * max(1 - saved_seconds.get(run.job_id, 0.0) / work / expected, 0) if expected else 0.0
        gain = expected - so_far - fresh
        is_worth_it = gain >= _LEAST_GAIN_SHARE * usual and gain * work >= _LEAST_GAIN_SECONDS
        prospects[run.job_id] = Prospect(usual * work, overdue * work, gain * work if is_worth_it else 0.0)
    usual_there |= {place: 2 * median_low(there) for place, there in late.items()}
    return prospects, {place: there / max(usual, _MOMENT_SECONDS) for place, there in usual_there.items()}
