"""What the end of an attempt says about its job's limits and about its node."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.learning import GROWING
from dirac_wms.core.retry import Outcome
from dirac_wms.db.database import KEYS
from dirac_wms.db.policy_tables import quarantines, strikes
from dirac_wms.services.attempts import note_size
from dirac_wms.services.growth import Growth
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import Ledger
from dirac_wms.services.matching import Filter
from dirac_wms.services.queues import GridQueues
from dirac_wms.services.resources import Resource
from dirac_wms.services.rules import announce
from dirac_wms.services.settings import ServerSettings

_LONGEST_QUARANTINE_SECONDS = 24 * 3600
_BLAMABLE = (Outcome.FAILED, Outcome.LOST, Outcome.UNFIT)
_STRUCK_JOBS = sa.select(strikes.c.job_id).where(strikes.c.node.in_(KEYS))
_RELEASE = quarantines.delete().where(quarantines.c.node.in_(KEYS))
_PARDON = strikes.delete().where(strikes.c.job_id.in_(KEYS))


class Aftermath(NamedTuple):
    """What a Review works with."""

    queues: GridQueues
    match: Filter
    settings: ServerSettings


class Review:
    """Of the attempts that end in one transaction."""

    def __init__(self, ledger: Ledger, parts: Aftermath) -> None:
        self._ledger = ledger
        self._match, self._settings = parts.match, parts.settings
        self._growth = Growth(ledger.tx, parts.queues, parts.match, parts.settings.limit_growth)
        self._sound: set[str] = set()
        self._strikes: list[tuple[Any, ...]] = []

    def succeeded(self, sender: Resource | None) -> None:
        if sender:
            self._sound.add(sender.node)

    def failed(
        self,
        job: Job,
        outcome: Outcome,
        message: str,
        limit: str,
        usage: tuple[float, float],
        sender: Resource | None,
    ) -> tuple[Outcome, str]:
        """What the attempt is to count as. `usage` is its seconds and its peak memory."""
        if outcome is Outcome.FAILED and limit:
            if limit in GROWING and (more := self._growth.grow(job, limit, usage[1], sender)):
                outcome, message = Outcome.OUTGROWN, f"{message}; the next attempt gets {more}"
        elif outcome in _BLAMABLE and sender and sender.node and self._settings.quarantine_failures:
            if sender.node in self._match.rules.quarantined:
                outcome, message = Outcome.UNFIT, f"On a quarantined node: {message}"
            spent = outcome is not Outcome.UNFIT
            row = (job.id, job.attempts, sender.node, outcome.value, message, usage[0], self._ledger.tx.now)
            self._strikes.append((*row, not spent))
        if outcome in (Outcome.EVICTED, Outcome.OUTGROWN):
            note_size(job, usage[1])
        return outcome, message

    def finish(self) -> None:
        tx, quarantined = self._ledger.tx, self._match.rules.quarantined
        if self._sound and self._match.any_strikes:
            # A job that fails on a sound node says nothing against the other nodes that it failed on.
            tx.change_in(_PARDON, sorted({row.job_id for row in tx.rows_in(_STRUCK_JOBS, list(self._sound))}))
        struck = [row for row in self._strikes if row[2] not in self._sound]
        tx.insert(strikes, struck)
        released = self._sound & quarantined.keys()
        probed = {
            row[2] for row in struck if row[2] in quarantined and quarantined[row[2]].probe_at <= tx.now
        }
        if released or probed:
            announce(tx)
            self._ledger.news.waiting = True
        tx.change_in(_RELEASE, sorted(released))
        for node in sorted(probed):
            probes = quarantined[node].probes + 1
            seconds = self._settings.quarantine_seconds
            pause = max(seconds, min(seconds * 2 ** min(probes, 30), _LONGEST_QUARANTINE_SECONDS))
            tx.execute(
                quarantines.update().where(quarantines.c.node == node), probes=probes, probe_at=tx.now + pause
            )
