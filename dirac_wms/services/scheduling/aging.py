"""Finds the jobs that fair share alone would never start.

Use counts everywhere, so somebody who uses much at one site is always behind at another, where a smaller user
has work. A job of theirs that fits only there gets a rare turn out of order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dirac_wms.services.jobdb.counts import Who
from dirac_wms.services.jobdb.queues import Backlog, Queue

# How long a job must have waited, and the time between one owner's such turns on a CE.
NEGLECT_SECONDS = 24 * 3600
_LOOK_SECONDS = 3600


@dataclass(slots=True)
class _Ce:
    looked_at: float = -math.inf
    chosen: Backlog | None = None
    favoured_at: dict[Who, float] = field(default_factory=dict)


class Aging:
    """It lives in memory, since forgetting costs only one more such turn. For one thread at a time.

    Matching and demand each have their own, on every server. They follow the same jobs, and so come to agree.
    """

    def __init__(self) -> None:
        self._ces: dict[str, _Ce] = defaultdict(_Ce)

    def due(
        self, ce_name: str, now: float, backlogs: Mapping[int, Backlog], fits: Callable[[Queue], bool]
    ) -> Backlog | None:
        """The queue whose oldest job goes first on this CE."""
        ce = self._ces[ce_name]
        if now >= ce.looked_at + _LOOK_SECONDS:
            # A turn lasts until it is used, since room on a pilot or under a limit may take longer to come.
            unused = _still_waiting(ce.chosen, backlogs)
            ce.chosen = unused if unused and fits(unused.queue) else _choose(ce, now, backlogs, fits)
            ce.looked_at = now
            if ce.chosen:
                ce.favoured_at[ce.chosen.queue.group, ce.chosen.queue.owner] = now
        return _still_waiting(ce.chosen, backlogs)


def _still_waiting(chosen: Backlog | None, backlogs: Mapping[int, Backlog]) -> Backlog | None:
    current = backlogs.get(chosen.queue.id) if chosen else None
    return current if current and chosen and current.oldest_job_id == chosen.oldest_job_id else None


def _choose(
    ce: _Ce, now: float, backlogs: Mapping[int, Backlog], fits: Callable[[Queue], bool]
) -> Backlog | None:
    def last_turn(backlog: Backlog) -> float:
        return ce.favoured_at.get((backlog.queue.group, backlog.queue.owner), -math.inf)

    neglected = [
        backlog
        for backlog in backlogs.values()
        if backlog.waiting
        and not backlog.active
        and now - max(backlog.waiting_since, last_turn(backlog)) >= NEGLECT_SECONDS
    ]
    neglected.sort(key=lambda backlog: (last_turn(backlog), backlog.oldest_job_id))
    return next((backlog for backlog in neglected if fits(backlog.queue)), None)
