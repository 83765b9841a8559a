"""How many pilots a site's CEs should add or cancel."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.services.limits import Allowance
from dirac_wms.services.matching import Filter, jobs_that_fit
from dirac_wms.services.queues import Backlog
from dirac_wms.services.resources import PilotState, Resource, resource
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
    return [(resource(at, shape), count) for at, shape, count in sorted(rows, key=lambda row: row[0] != site)]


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
        surplus[pilot.ce_name] += count - _fill(match, left, allowance, pilot, count)
    wanted = Counter({pilot.ce_name: _fill(match, left, allowance, pilot, math.inf) for pilot in offered})
    wanted.subtract({name: count for name, count in surplus.items() if not wanted[name]})
    return wanted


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
