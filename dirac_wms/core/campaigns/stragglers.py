"""The rule for which running subjobs take far longer than their siblings."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dirac_wms.core.campaigns.run_lengths import Run, RunLengths

FEWEST_SIBLINGS = 5
_TIMES_THE_USUAL = 3
_LEAST_LATE_SECONDS = 60
# Where lengths vary widely, it must also stand out from the longer ones.
_LONG_SHARE, _SEVERAL, _TIMES_THE_LONG = 0.9, 3, 2
# Until so many have ended in its time, those may be just the quick ones.
_ENDED_SHARE = 0.75
_OVERTAKERS_EACH = 9


class Straggler(NamedTuple):
    run: Run
    usual_seconds: float  # for its amount of work


def find_stragglers(
    succeeded: Sequence[Run], running: Sequence[Run], more_to_start: bool = False
) -> list[Straggler]:
    """The latest first. The runs are one campaign's, or a weighted sample of them, without merges."""
    kinds: dict[Hashable, tuple[list[Run], list[Run]]] = defaultdict(lambda: ([], []))
    for run in succeeded:
        kinds[run.kind][0].append(run)
    for run in running:
        kinds[run.kind][1].append(run)
    found = [each for alike in kinds.values() for each in _among_alike(*alike, more_to_start)]
    return sorted(found, key=lambda each: (each.usual_seconds - each.run.seconds, each.run.job_id))


def _among_alike(succeeded: list[Run], running: list[Run], more_to_start: bool) -> list[Straggler]:
    if len(succeeded) < FEWEST_SIBLINGS:
        return []
    lengths = RunLengths(succeeded, running)
    if (usual := lengths.quantile(0.5)) is None:
        return []
    long = max(lengths.ended_quantile(_LONG_SHARE), _long_by_nature(lengths, succeeded, usual))
    limit = max(_TIMES_THE_USUAL * usual, _TIMES_THE_LONG * long)
    late = [run for run in running if lengths.length(run) > limit]
    if more_to_start and _is_new_normal(late, succeeded, running):
        return []
    return [
        Straggler(run, expected)
        for run in late
        if run.seconds - (expected := usual * lengths.allowance(run)) >= _LEAST_LATE_SECONDS
        and lengths.share_within(lengths.length(run)) >= _ENDED_SHARE
    ]


def _long_by_nature(lengths: RunLengths, succeeded: list[Run], usual: float) -> float:
    """What several have taken on machines that aren't slow, since they have also run one in good time."""
    sound = {run.place for run in succeeded if lengths.length(run) <= _TIMES_THE_LONG * usual}
    seen = sorted(lengths.length(run) for run in succeeded if run.place in sound)
    return seen[-_SEVERAL:][0]


def _is_new_normal(late: list[Run], succeeded: list[Run], running: list[Run]) -> bool:
    """Quick subjobs soon leave every slot to the long ones. So do hung ones, but far more overtake those."""
    if len(late) < 2 or 2 * _count(late) <= _count(running):
        return False
    since = min(run.started_at for run in late)
    return _count([run for run in succeeded if run.started_at >= since]) < _OVERTAKERS_EACH * _count(late)


def _count(runs: list[Run]) -> float:
    return sum(run.weight for run in runs)
