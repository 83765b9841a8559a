"""How many pilots a site's CEs should add or cancel."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.services.findings import expected
from dirac_wms.services.limits import Allowance
from dirac_wms.services.matching import Filter, jobs_that_fit
from dirac_wms.services.queues import Backlog
from dirac_wms.services.resources import PilotState, Resource
from dirac_wms.services.standing import Standing, place

# A pilot that has been queued for longer may never start, so other sites stop counting on it.
PATIENCE_SECONDS = 600

_QUEUED = (
    sa.select(pilots.c.site, pilots.c.shape, sa.func.count())
    .where(pilots.c.state == PilotState.SUBMITTED.value, pilots.c.lease_seconds == 0)
    .where((pilots.c.site == sa.bindparam("at")) | (pilots.c.created_at > sa.bindparam("since")))
    .group_by(pilots.c.site, pilots.c.ce, pilots.c.shape)
)


def queued_pilots(tx: Transaction, site: str) -> list[tuple[Resource, int]]:
    """Those that haven't called yet, with this site's first, so that no two sites both cancel theirs."""
    rows = tx.rows(_QUEUED, at=site, since=tx.now - PATIENCE_SECONDS)
    return [
        (expected(tx, at, shape), count) for at, shape, count in sorted(rows, key=lambda row: row[0] != site)
    ]


def pilots_wanted(
    match: Filter,
    standing: Standing,
    queued: Sequence[tuple[Resource, int]],
    offered: Sequence[Resource],
) -> Counter[str]:
    """By the CE's full name. Below 0, that many queued pilots have no job. Each job is counted once."""
    left = [replace(backlog) for backlog in sorted(standing.backlogs.values(), key=place) if backlog.waiting]
    allowance = standing.allowance()
    surplus: Counter[str] = Counter()
    for pilot, count in queued:
        surplus[pilot.ce_name] += count - (
            _fill(match, left, allowance, pilot, count) or _needs_a_scout(match, left, allowance, pilot)
        )
    wanted = Counter({pilot.ce_name: _fill(match, left, allowance, pilot, math.inf) for pilot in offered})
    for pilot in offered:
        if not wanted[pilot.ce_name] and pilot.ce_name not in surplus:
            wanted[pilot.ce_name] = int(_needs_a_scout(match, left, allowance, pilot))
    wanted.subtract({name: count for name, count in surplus.items() if not wanted[name]})
    return wanted


def _needs_a_scout(match: Filter, backlogs: list[Backlog], allowance: Allowance, pilot: Resource) -> bool:
    """Whether some job may fit there after all, which one pilot would find out."""
    return pilot.unseen and any(
        b.waiting and match.is_worth_a_scout(b.queue, pilot) and allowance.jobs_left(b.queue, pilot.site)
        for b in backlogs
    )


def _fill(match: Filter, backlogs: list[Backlog], allowance: Allowance, pilot: Resource, most: float) -> int:
    """Counts jobs off into at most so many such pilots, and returns how many they take."""
    used = 0.0
    for backlog in backlogs:
        if backlog.waiting and not match.refusal(backlog.queue, pilot, pilot.total):
            each = jobs_that_fit(backlog.queue.needs, pilot.total)
            permitted = allowance.jobs_left(backlog.queue, pilot.site)
            jobs = int(min(backlog.waiting, permitted, (most - used) * each + 1e-9))
            allowance.take(backlog.queue, pilot.site, jobs)
            backlog.waiting -= jobs
            used += jobs / each
    return math.ceil(round(used, 9))
