"""What the server knows of its sites, and which of them are open."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.retry import Outcome
from dirac_wms.core.settings import unknown_name
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.db.tables import attempts, ces, pilots, sites
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.attempts import OPEN_ATTEMPTS, evict_attempt, interrupt_attempt, is_open
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.resources import CeShape, PilotState, Resource, resource
from dirac_wms.wire.startup import FAULT_ATTRIBUTE

# An agent registers again at least once a minute.
_SILENT_AGENT_SECONDS = 300
_CLOSED = sa.select(sites)
_BUSY_CORES = (
    sa.select(attempts.c.holder_id, sa.func.sum(attempts.c.cores))
    .where(attempts.c.holder_id > 0)
    .group_by(attempts.c.holder_id)
)
# A direct CE calls as one pilot, which has a lease of its own. Each of its attempts is a batch job.
_BATCH_JOBS = (
    sa.select(pilots.c.site, pilots.c.ce, sa.func.count(), sa.func.count(attempts.c.started_at))
    .join_from(pilots, attempts, attempts.c.holder_id == pilots.c.id)
    .where(pilots.c.state == PilotState.RUNNING.value, pilots.c.lease_seconds > 0)
    .where(attempts.c.holder_id > 0)  # or MariaDB reads every closed attempt too
    .group_by(pilots.c.site, pilots.c.ce)
)
_CORES_IN_USE = (
    sa.select(pilots.c.site, pilots.c.ce, sa.func.sum(attempts.c.cores))
    .join_from(pilots, attempts, attempts.c.holder_id == pilots.c.id)
    .where(attempts.c.holder_id > 0, sa.or_(pilots.c.lease_seconds == 0, attempts.c.started_at.is_not(None)))
    .group_by(pilots.c.site, pilots.c.ce)
)
_RUNNING = sa.select(pilots.c.id, pilots.c.site, pilots.c.ce, pilots.c.shape, pilots.c.node).where(
    pilots.c.state == PilotState.RUNNING.value
)
_QUEUED = (
    sa.select(pilots.c.site, pilots.c.ce, sa.func.count())
    .where(pilots.c.state == PilotState.SUBMITTED.value)
    .group_by(pilots.c.site, pilots.c.ce)
)


class SiteState(StrEnum):
    ACTIVE = "Active"
    BANNED = "Banned"  # it gets no new job or pilot
    DRAINING = "Draining"  # and its pilots leave as soon as they are idle


@dataclass(frozen=True, slots=True)
class Closure:
    state: SiteState
    reason: str

    def __str__(self) -> str:
        return f"the site is {self.state.lower()} ({self.reason})"


@dataclass(slots=True)
class Ce:
    shape: CeShape
    resource: Resource
    seen_at: float
    agent_is_live: bool
    pilots: int
    queued_pilots: int
    idle_cores: int  # in its running pilots
    fault: str = ""  # why one of those takes no job

    @property
    def is_live(self) -> bool:
        return self.agent_is_live or self.pilots > 0

    @property
    def is_left_by_doctor(self) -> bool:
        """It ends its pilot as it goes. One that was killed may leave a queued pilot on record."""
        return self.shape.is_doctors and not (self.pilots or (self.queued_pilots and self.agent_is_live))

    @property
    def free_cores(self) -> int:
        return self.idle_cores + (self.shape.cores if self.agent_is_live and self.shape.available else 0)


class CeRecord(TypedDict):
    Name: str
    Type: str
    Mode: str
    Available: bool
    Reason: str
    Cores: int
    MemoryMB: int
    GPUs: int
    Seconds: float
    Tags: list[str]
    StorageElements: list[str]
    Pilots: int
    QueuedPilots: int
    IdleCores: int
    BusyCores: int
    LastSeen: str


class SiteRecord(TypedDict):
    Site: str
    State: str
    Reason: str
    CEs: list[CeRecord]


def closed_sites(tx: Transaction) -> dict[str, Closure]:
    return {row.name: Closure(SiteState(row.state), row.reason) for row in tx.rows(_CLOSED)}


def save_state(tx: Transaction, site: str, state: SiteState, reason: str) -> None:
    tx.execute(sites.delete().where(sites.c.name == site))
    if state is not SiteState.ACTIVE:
        tx.insert_row(sites, name=site, state=state.value, reason=reason)


def registered_ces(tx: Transaction) -> list[tuple[str, CeShape]]:
    return [(row.site, msgspec.json.decode(row.shape, type=CeShape)) for row in tx.rows(sa.select(ces))]


def survey(tx: Transaction) -> list[Ce]:
    busy = {pilot_id: int(cores) for pilot_id, cores in tx.rows(_BUSY_CORES)}
    running: Counter[tuple[str, str]] = Counter()
    idle: Counter[tuple[str, str]] = Counter()
    faults: dict[tuple[str, str], str] = {}
    queued = {(site, ce): count for site, ce, count in tx.rows(_QUEUED)}
    for row in tx.rows(_RUNNING.where(pilots.c.lease_seconds == 0)):
        running[row.site, row.ce] += 1
        pilot = resource(row.site, row.shape, row.node)
        idle[row.site, row.ce] += max(pilot.total.cores - busy.get(row.id, 0), 0)
        if fault := pilot.attributes.get(FAULT_ATTRIBUTE):
            faults[row.site, row.ce] = f"Its pilot on {pilot.host} takes no job. {fault}"
    return [
        Ce(
            msgspec.json.decode(row.shape, type=CeShape),
            resource(row.site, row.shape),
            row.seen_at,
            tx.now - row.seen_at < _SILENT_AGENT_SECONDS,
            running[row.site, row.name],
            queued.get((row.site, row.name), 0),
            idle[row.site, row.name],
            faults.get((row.site, row.name), ""),
        )
        for row in tx.rows(sa.select(ces).order_by(ces.c.site, ces.c.name))
    ]


class Sites:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        self._settings = settings

    def records(self) -> list[SiteRecord]:
        known, closed, direct, in_use = self._db.read(
            lambda tx: (survey(tx), closed_sites(tx), tx.rows(_BATCH_JOBS), tx.rows(_CORES_IN_USE))
        )
        batch_jobs = {(site, ce): (started, count - started) for site, ce, count, started in direct}
        busy = {(site, ce): int(cores) for site, ce, cores in in_use}
        found: dict[str, SiteRecord] = {}
        for ce in (ce for ce in known if not ce.is_left_by_doctor):
            site, shape = ce.resource.site, ce.shape
            closure = closed.get(site) or Closure(SiteState.ACTIVE, "")
            record = found.setdefault(
                site, {"Site": site, "State": closure.state.value, "Reason": closure.reason, "CEs": []}
            )
            # A PC takes one pilot for all its slots, and stays available while one of them is free.
            has_free_slot = shape.type == "local" and ce.idle_cores > 0
            reason = shape.reason if ce.agent_is_live else "its agent has stopped calling"
            if ce.fault and ce.agent_is_live and (shape.type == "local" or not reason):
                reason = ce.fault
            if shape.refusals and not reason:
                reason = f"Its batch system refuses some jobs: {shape.refusals[-1].reason}"
            if shape.refused_sizes and not reason:
                last = shape.refused_sizes[-1]
                reason = f"Its batch system won't start a pilot of {last.size}: {last.reason}"
            running, queued = batch_jobs.get((site, shape.name), (0, 0))
            record["CEs"].append(
                {
                    "Name": shape.name,
                    "Type": shape.type,
                    "Mode": shape.mode,
                    "Reason": "" if has_free_slot else reason,
                    "QueuedPilots": ce.queued_pilots + queued,
                    "Available": (shape.available and ce.agent_is_live) or has_free_slot,
                    "Cores": shape.cores,
                    "MemoryMB": shape.memory_mb,
                    "GPUs": shape.gpus,
                    "Seconds": shape.seconds,
                    "Tags": shape.tags,
                    "StorageElements": shape.storage_elements,
                    "Pilots": ce.pilots + running,
                    "IdleCores": ce.idle_cores,
                    "BusyCores": busy.get((site, shape.name), 0),
                    "LastSeen": iso_time(ce.seen_at),
                }
            )
        return list(found.values())

    def set_state(self, caller: Caller, site: str, state: SiteState, reason: str, evict: bool) -> None:
        """With `evict`, the jobs that run there are rescheduled, at no cost to their retry budgets."""
        reason = f"by {caller.owner}: {reason}" if reason else f"by {caller.owner}"

        def change(ledger: Ledger) -> list[int]:
            tx = ledger.tx
            if site not in (known := {name for name, _ in registered_ces(tx)}):
                raise NotFound(unknown_name("site", site, known))
            save_state(tx, site, state, reason)
            pilot_ids = [row.id for row in tx.rows(_RUNNING.where(pilots.c.site == site))]
            ledger.notification.pilots.update(pilot_ids)
            ledger.notification.waiting = ledger.notification.capacity = True
            return pilot_ids

        pilot_ids = self._db.change(change)
        for some in chunks(pilot_ids if evict and state is not SiteState.ACTIVE else [], 50):
            self._evict(some, f"Evicted, because {Closure(state, reason)}", state)

    def _evict(self, pilot_ids: Sequence[int], message: str, state: SiteState) -> None:
        """No checkpoint is waited for from a site that is banned, and so no longer trusted."""

        def evict(ledger: Ledger) -> None:
            held = ledger.tx.rows_in(OPEN_ATTEMPTS, pilot_ids)
            locked = ledger.lock(row.job_id for row in held)
            for row in held:
                if not is_open(job := locked[row.job_id], row.number):
                    continue
                if state is SiteState.DRAINING:
                    evict_attempt(ledger, job, row.number, message, Source.OPERATOR, self._settings)
                else:
                    interrupt_attempt(
                        ledger, job, row.number, Outcome.EVICTED, message, Source.OPERATOR, self._settings
                    )
            ledger.notification.pilots.update(pilot_ids)

        self._db.change(evict)
