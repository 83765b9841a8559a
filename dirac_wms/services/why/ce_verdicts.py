"""Each known CE, and the verdict of the filter and the limits on a queue there."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.pilot_sizes import Size
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import ces, pilots
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.node_forecast import expected, pilot_for
from dirac_wms.services.matching.refusals import Refusal, RefusalKind
from dirac_wms.services.matching.resources import (
    OVERDUE_PREFIX,
    STUCK_PREFIX,
    WAITS_PREFIX,
    PilotState,
    Resource,
    Room,
    resource,
)
from dirac_wms.services.scheduling.limits import Allowance, Limit
from dirac_wms.services.why.records import Obstacle, SiteVerdict, Wait

# An agent registers again at least once a minute.
_SILENT_AGENT_SECONDS = 300
_FAILING_SECONDS = 3600
_RECENT_PILOTS = 2000
# Of each CE's running pilots, this many are asked whether they differ from its next one.
_PILOTS_ASKED = 20
_FAULT = "PilotFault"
_OWN_CHOICE = (RefusalKind.SITE, RefusalKind.BANNED_SITE, RefusalKind.CE)
_SIZES = {
    RefusalKind.CORES: "cores",
    RefusalKind.MEMORY: "memory_mb",
    RefusalKind.DISK: "disk_mb",
    RefusalKind.GPUS: "gpus",
    RefusalKind.TIME: "seconds",
}

_CES = sa.select(ces).order_by(ces.c.site, ces.c.name)
_ALIVE = sa.select(pilots.c.site, pilots.c.ce, pilots.c.shape, pilots.c.node, pilots.c.started_at).where(
    pilots.c.state == PilotState.RUNNING.value, pilots.c.lease_seconds == 0
)
_QUEUED = (
    sa.select(pilots.c.site, pilots.c.ce, pilots.c.shape, pilots.c.reason, sa.func.count())
    .where(pilots.c.state == PilotState.SUBMITTED.value, pilots.c.lease_seconds == 0)
    .group_by(pilots.c.site, pilots.c.ce, pilots.c.shape, pilots.c.reason)
    .order_by(sa.func.min(pilots.c.id))
)
_RECENT = (
    sa.select(pilots.c.site, pilots.c.ce, pilots.c.started_at, pilots.c.ended_at, pilots.c.reason)
    .add_columns(sa.case((pilots.c.node.contains(f'"{_FAULT}"'), pilots.c.node), else_=""), pilots.c.shape)
    .add_columns(pilots.c.unneeded)
    .order_by(pilots.c.id.desc())
    .limit(_RECENT_PILOTS)
)


class RunningPilot(NamedTuple):
    resource: Resource
    room: Room  # all that it has, for the time that it has left


@dataclass(slots=True)
class Prospect:
    """A CE, with no need for a pilot to be alive there."""

    next_pilot: Resource
    agent_is_live: bool
    running: list[RunningPilot]
    waiting: Counter[str]  # its queued pilots, by their reasons, the oldest first
    failures: list[str]  # of its newest pilots, back to the last that worked

    @property
    def queued(self) -> int:
        return self.waiting.total()

    @property
    def stuck_as(self) -> str:
        """Why its queued pilots can't start, if none of them can."""
        return self.waits_for if all(each.startswith(STUCK_PREFIX) for each in self.waiting) else ""

    @property
    def waits_for(self) -> str:
        """What is known of its oldest overdue pilot, or else the batch system's commonest words."""
        overdue = (each for each in self.waiting if each.startswith(OVERDUE_PREFIX))
        reason = next(overdue, "") or next((each for each, _ in self.waiting.most_common() if each), "")
        return reason.removeprefix(STUCK_PREFIX).removeprefix(OVERDUE_PREFIX).removeprefix(WAITS_PREFIX)

    @property
    def is_served(self) -> bool:
        return self.agent_is_live or bool(self.running)

    @property
    def is_failing(self) -> bool:
        return bool(self.failures) and not self.running

    def note(self) -> str:
        shape = self.next_pilot.shape
        parts = [
            "" if self.agent_is_live else "its agent has stopped calling",
            f"it takes no more now ({shape.reason})" if shape.reason and not shape.available else "",
            f"{len(self.running)} running" if self.running else "",
            f"{self.queued} queued" + (self.waits_for and f" ({self.waits_for})") if self.queued else "",
            f"the last {len(self.failures)} failed ({self.failures[0]})" if self.failures else "",
        ]
        pilot_parts = ", ".join(filter(None, parts[2:]))
        return "; ".join(filter(None, [*parts[:2], pilot_parts and f"pilots: {pilot_parts}"]))


class CeVerdict(NamedTuple):
    prospect: Prospect
    pilot: Resource  # the one that the CE would send for these jobs
    refusals: list[Refusal]
    limits: list[Limit]

    @property
    def is_eligible(self) -> bool:
        return not self.refusals and not self.limits

    @property
    def distance(self) -> tuple[bool, bool, int, bool, list[float]]:
        """A CE that the job rules out by itself is furthest."""
        unwanted = any(refusal.kind in _OWN_CHOICE for refusal in self.refusals)
        certain = not all(refusal.uncertain for refusal in self.refusals)
        total = self.pilot.total
        sizes = [-getattr(total, _SIZES[each.kind]) for each in self.refusals if each.kind in _SIZES]
        return unwanted, certain, len(self.refusals), not self.prospect.is_served, sizes


def running_pilots(tx: Transaction) -> dict[tuple[str, str], list[RunningPilot]]:
    """By site and CE, with an empty list for any other."""
    running = defaultdict(list)
    for site, ce, shape, node, started_at in tx.rows(_ALIVE):
        if _FAULT not in (pilot := resource(site, shape, node)).attributes:
            left = max(pilot.longest_job_seconds - (tx.now - (started_at or tx.now)), 0)
            running[site, ce].append(RunningPilot(pilot, replace(pilot.total, seconds=left)))
    return running


def prospects(tx: Transaction) -> list[Prospect]:
    running = running_pilots(tx)
    queued = defaultdict(list)
    for site, ce, shape, reason, count in tx.rows(_QUEUED):
        queued[site, ce].append((resource(site, shape).shape.size, reason, count))
    failures, found = _failures(tx), []
    for row in tx.rows(_CES):
        key, is_live = (row.site, row.name), tx.now - row.seen_at < _SILENT_AGENT_SECONDS
        next_pilot = expected(tx, row.site, row.shape)
        # A size that is stuck or dies concerns only the jobs that need it, which the filter tells.
        stuck, waiting = {each.size for each in next_pilot.shape.refused_sizes}, Counter[str]()
        for size, reason, count in queued[key]:
            if size not in stuck:
                waiting[reason] += count
        failed = [reason for size, reason in failures[key] if size not in stuck]
        if not next_pilot.shape.is_doctors:
            found.append(Prospect(next_pilot, is_live, running[key], waiting, failed))
    return found


def _failures(tx: Transaction) -> dict[tuple[str, str], list[tuple[Size | None, str]]]:
    """Each has the pilot's size, if that may be the cause."""
    failures: dict[tuple[str, str], list[tuple[Size | None, str]]] = defaultdict(list)
    worked = set()
    for site, ce, started_at, ended_at, reason, faulty_node, shape, unneeded in tx.rows(_RECENT):
        if (site, ce) in worked or tx.now - (ended_at or tx.now) > _FAILING_SECONDS:
            continue
        if faulty_node:
            fault = resource(site, shape, faulty_node).attributes.get(_FAULT, reason)
            failures[site, ce].append((None, str(fault)))
        elif started_at:
            worked.add((site, ce))
        elif ended_at and not unneeded:
            failures[site, ce].append((resource(site, shape).shape.size, reason))
    return failures


def verdicts(
    match: Filter, allowance: Allowance, queue: Queue, known: list[Prospect], in_detail: bool
) -> list[CeVerdict]:
    """Without `in_detail` each has only its first refusal, which is cached."""
    found: list[CeVerdict] = []
    slow: list[Refusal] = []
    for prospect in known:
        ce = prospect.next_pilot
        # Evaluating it for every CE in turn would stall the server.
        refusals = slow or ce_refusals(match, queue, prospect, in_detail)
        slow = [refusal for refusal in refusals if refusal.kind is RefusalKind.SLOW]
        found.append(
            CeVerdict(prospect, pilot_for(queue.needs, ce), refusals, allowance.in_the_way(queue, ce.site))
        )
    return found


def fits(match: Filter, queue: Queue, prospect: Prospect) -> bool:
    return not ce_refusals(match, queue, prospect, in_detail=False)


def ce_refusals(match: Filter, queue: Queue, prospect: Prospect, in_detail: bool) -> list[Refusal]:
    ce = prospect.next_pilot
    first = match.refusal(queue, ce, ce.total)
    if not first:
        # A local CE's next pilot would be on the same node.
        own = [match.refusal(queue, *p) for p in prospect.running] if ce.shape.type == "local" else []
        closed = [refusal for refusal in own if refusal and refusal.kind is RefusalKind.QUARANTINE]
        return closed[:1] if closed == own else []
    asked = [] if first.kind is RefusalKind.SLOW else prospect.running[:_PILOTS_ASKED]
    if any(not match.refusal(queue, *pilot) for pilot in asked):
        return []
    return match.explain(queue, ce, ce.total) if in_detail and first.kind is not RefusalKind.SLOW else [first]


def limit_reason(allowance: Allowance, limit: Limit, queue: Queue) -> str:
    jobs, cores = allowance.load(limit)
    kept, is_of_jobs = allowance.kept(limit), limit.max_jobs is not None and jobs >= limit.max_jobs
    promise = (
        f" and {kept.jobs if is_of_jobs else kept.cores} promised to jobs ahead of it" if kept.jobs else ""
    )
    if is_of_jobs:
        return f"{limit} is {limit.max_jobs} jobs at once, and it has {jobs - kept.jobs}{promise}"
    taken = f"{cores - kept.cores} are taken{promise}"
    return f"{limit} is {limit.max_cores} cores, of which {taken}, and it needs {queue.needs.cores}"


def site_record(verdict: CeVerdict, allowance: Allowance, queue: Queue) -> SiteVerdict:
    prospect = verdict.prospect
    obstacles: list[Obstacle] = [{"Kind": each.kind.value, "Reason": str(each)} for each in verdict.refusals]
    obstacles += [
        {"Kind": Wait.LIMIT.value, "Reason": limit_reason(allowance, limit, queue)}
        for limit in verdict.limits
    ]
    return {
        "Site": prospect.next_pilot.site,
        "CE": prospect.next_pilot.shape.name,
        "Eligible": verdict.is_eligible,
        "Obstacles": obstacles,
        "Pilots": len(prospect.running),
        "QueuedPilots": prospect.queued,
        "FailedPilots": len(prospect.failures),
        "Note": prospect.note(),
    }
