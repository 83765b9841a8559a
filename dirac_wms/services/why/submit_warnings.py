"""Warns of a submission that no known site could ever run, or whose size their batch systems refuse."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Caller
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.spec import Needs
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import Queue, QueueKey
from dirac_wms.services.matching.cpu_time import hinted_seconds
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import expected, pilot_for
from dirac_wms.services.matching.refusals import RefusalKind
from dirac_wms.services.matching.resources import KnownCes, Resource, resource
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.why.ce_verdicts import CeVerdict, Prospect, ce_refusals, running_pilots

_MOST_JOBS = 100
_TRUST_SECONDS = 1.0
_PATIENCE_SECONDS = 5
PASSING = (
    RefusalKind.CLOSED,
    RefusalKind.QUARANTINE,
    RefusalKind.AVOIDED,
    RefusalKind.BATCH,
    RefusalKind.DATA,
    RefusalKind.SORTING,
    RefusalKind.EVALUATING,
    RefusalKind.PARSING,
)
_CES = sa.select(ces.c.site, ces.c.shape)

_NextPilot = Callable[[str, str], Resource]


def kinds_of_job(
    match: Filter, queue_assigner: QueueAssigner, description: jdl.Description, most: int = _MOST_JOBS
) -> Counter[Needs]:
    """With how many there are of each. Of more than `most` jobs that differ, some are left out."""
    count, names = description.count or 1, match.rules.names
    kinds = Counter[Needs]()
    # The description gives the same object for every subjob, unless something that matching sees varies.
    if not _has_nodes_or_values(description) and description.needs(0) is description.needs(count - 1):
        kinds[queue_assigner.needs_of_file(description)] = count
    else:
        for index in sorted({(count - 1) * step // (most - 1) for step in range(most)}):
            try:
                kinds[queue_assigner.needs_of_file(description, index)] += 1
            except BadInput:
                continue  # that subjob will fail alone, and say why
    for part in [part for part in description.parts if part.merge][:most]:
        kinds[replace(part.merge_needs(also=names), policy_names=len(names))] += 1
    return kinds


def _has_nodes_or_values(description: jdl.Description) -> bool:
    return bool(description.node_names) or len(description.parts) > 1


class SubmitWarnings:
    def __init__(
        self, db: JobDb, match: Filter, queue_assigner: QueueAssigner, settings: ServerSettings
    ) -> None:
        self._db = db
        self._match = match
        self._queue_assigner = queue_assigner
        self._ignore_placement = settings.ignore_placement
        # Until when each kind of job needs no new look, because a known CE could run it.
        self._sound: Cache[QueueKey, float] = Cache(2000)

    def warnings(self, caller: Caller, description: jdl.Description) -> list[str]:
        """It looks at the ends of a sequence, and usually stops at the first CE that it asks."""
        if self._ignore_placement:
            return []
        if description.kind == "job":
            key = QueueKey(caller.owner, caller.group, self._queue_assigner.needs_of_file(description))
            if time.monotonic() < (self._sound.get(key) or 0):
                return []

        def look(tx: Transaction) -> list[str]:
            self._match.refresh(tx)
            known = [
                (site, shape) for site, shape in tx.rows(_CES) if not resource(site, shape).shape.is_doctors
            ]
            kinds = kinds_of_job(
                self._match,
                self._queue_assigner,
                description,
                _MOST_JOBS if _has_nodes_or_values(description) else 2,
            )
            next_pilot = cache(partial(expected, tx))
            for needs in kinds:
                shapes = (
                    [(ce[0], resource(*ce).shape) for ce in known] if needs.sites or needs.ce_name else []
                )
                if unknown := placement_warnings(needs, shapes):
                    return unknown
                key = QueueKey(caller.owner, caller.group, needs)
                queue = self._queue_assigner.trial_queue(key)
                if reason := self._hopeless(tx, queue, known, next_pilot):
                    what = (
                        "this job"
                        if description.kind == "job"
                        else "some of these jobs"
                        if len(kinds) > 1
                        else "these jobs"
                    )
                    return [f"no known site can run {what}. The nearest is {reason}. `why` says more"]
                if known:
                    self._sound.put(key, time.monotonic() + _TRUST_SECONDS)
            return []

        return self._match.evaluator.settled(lambda: self._db.read(look), _PATIENCE_SECONDS, prompt_only=True)

    def _hopeless(
        self, tx: Transaction, queue: Queue, known: list[tuple[str, str]], next_pilot: _NextPilot
    ) -> str:
        match = self._match
        # What a CE's pilots have found costs a query or two, so its settings are tried first.
        for site, shape in known:
            bare = resource(site, shape)
            refusal = match.refusal(queue, bare, bare.total)
            if refusal and refusal.kind in (RefusalKind.SLOW, RefusalKind.EVALUATING):
                return ""
            if not refusal and not match.refusal(queue, ce := next_pilot(site, shape), ce.total):
                return ""
        found, running = [], running_pilots(tx) if known else {}
        # CPUTime only steers a job, and never keeps it from running.
        passing = {*PASSING, RefusalKind.TIME} if hinted_seconds(queue.needs) else {*PASSING}
        # The agent tries such a size again, but the limit that refused it is likely to stay.
        passing.remove(RefusalKind.BATCH)
        for site, shape in known:
            ce = next_pilot(site, shape)
            prospect = Prospect(ce, True, running[site, ce.shape.name], Counter(), [])
            refusals = ce_refusals(match, queue, prospect, in_detail=True)
            lasting = [each for each in refusals if each.kind not in passing and not each.uncertain]
            if not lasting or any(each.kind is RefusalKind.SLOW for each in lasting):
                return ""
            found.append(CeVerdict(prospect, pilot_for(queue.needs, ce), lasting, []))
        if not found:
            return ""
        nearest = min(found, key=lambda verdict: verdict.distance)
        return f"{nearest.prospect.next_pilot.ce_name}: {'; '.join(nearest.refusals)}"


def placement_warnings(needs: Needs, known: KnownCes) -> list[str]:
    sites = {site for site, _ in known}
    names = sites | {f"{site}/{shape.name}" for site, shape in known}
    wait = ". The job waits until an agent registers it"
    if needs.ce_name and needs.ce_name not in names:
        return [unknown_name("CEName", needs.ce_name, sorted(names)) + wait]
    if needs.sites and sites.isdisjoint(needs.sites):
        return [unknown_name("Site", needs.sites[0], sorted(sites)) + wait]
    return []
