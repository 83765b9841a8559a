"""A URL in an InputSandbox that a CE couldn't fetch. The job goes elsewhere, and fails once nobody can."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.retry import MAX_BACKOFF_SECONDS
from dirac_wms.db.database import Transaction
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.queues import GridQueues, Queue
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import recent_ces
from dirac_wms.services.matching.refusals import Refusal, RefusalKind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.wire.staging import URL_SOURCE, Fault

# The URL's host may only be down, so every CE is tried this many times, with a growing pause.
ROUNDS = 3
_PAUSE_FACTOR = 8
# A CE is avoided for one to two such periods, since the others may go away without ever taking the job.
_AVOID_SECONDS = 3600
# A job doesn't fail for want of a CE that refuses it only in these ways.
_FOR_NOW = (
    *(RefusalKind.CLOSED, RefusalKind.BATCH, RefusalKind.DATA),
    *(RefusalKind.EVALUATING, RefusalKind.PARSING, RefusalKind.SORTING),
)


def unreachable_origin(faults: Sequence[Fault]) -> str:
    """The scheme and the host that a report names, if any."""
    sources = (each["source"] for each in faults if each["source"].startswith(URL_SOURCE))
    return next(sources, "").removeprefix(URL_SOURCE)[:NAME_CHARACTERS]


class UnreachableUrls:
    """For one transaction."""

    def __init__(self, tx: Transaction, queues: GridQueues, match: Filter, backoff_seconds: float) -> None:
        self._tx = tx
        self._queues = queues
        self._match = match
        self._backoff_seconds = backoff_seconds
        self._offered = cache(partial(recent_ces, tx))

    def try_again(self, job: Job, origin: str, ce_name: str) -> float | None:
        """Notes that the CE failed. Returns the pause before the next attempt, or None if there is none."""
        queue, learned = self._queues.load(self._tx, [job.queue_id])[job.queue_id], job.learning
        failed = {**learned.unreachable, ce_name: origin}
        if any(ce.ce_name not in failed and self._may_take(queue, ce) for ce in self._offered()):
            until = math.ceil(self._tx.now / _AVOID_SECONDS + 1) * _AVOID_SECONDS
            job.learning = replace(learned, unreachable=failed, unreachable_until=until)
            return self._backoff_seconds
        rounds = learned.unreachable_rounds + 1
        # If it is rescheduled after the last, it starts afresh.
        job.learning = replace(
            learned, unreachable={}, unreachable_until=0, unreachable_rounds=rounds % ROUNDS
        )
        pause: float = min(self._backoff_seconds * _PAUSE_FACTOR**rounds, MAX_BACKOFF_SECONDS)
        return pause if rounds < ROUNDS else None

    def _may_take(self, queue: Queue, ce: Resource) -> bool:
        def may_pass(refusal: Refusal) -> bool:
            return refusal.kind in _FOR_NOW or refusal.uncertain

        # Only the first refusal is cached.
        first = self._match.refusal(queue, ce, ce.total)
        return not first or (may_pass(first) and all(map(may_pass, self._match.explain(queue, ce, ce.total))))
