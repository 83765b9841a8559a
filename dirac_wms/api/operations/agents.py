"""The operations that site agents call."""

import asyncio
import time
from typing import Annotated, Literal

from msgspec import Meta

from dirac_wms.api.operations.arguments import MAX_WAIT_SECONDS, Id, Name, Rows, Seconds, Sentence
from dirac_wms.api.operations.startup import get_pilot_manifests
from dirac_wms.api.operations.table import AGENTS, Context, Effect, Table
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.services.matching.resources import CeShape, PilotState
from dirac_wms.services.pilots.service import Demand, NewPilot, PilotRecord, PilotUpdate
from dirac_wms.wire.startup import PilotSets

table = Table()

_IDLE_PILOTS_SECONDS = 0.2
# Those of another server, which may have some, hear of the jobs later.
_OTHERS_PILOTS_SECONDS = 0.6


class PilotOrders(NewPilot):
    sets: PilotSets


@table.add(AGENTS, Effect.SERVES)
async def poll_demand(c: Context, site: Name, ces: list[CeShape], wait_seconds: Seconds = 0) -> Demand:
    """Registers a site's CEs, and says how many more pilots each could use."""
    ces = [ce.as_offered_by(c.caller) for ce in ces]
    await asyncio.to_thread(c.wms.pilots.register_ces, c.caller, site, ces)
    await asyncio.to_thread(c.wms.pilots.make_way, site, ces)
    deadline = time.monotonic() + min(wait_seconds, MAX_WAIT_SECONDS)

    def ask() -> Demand:
        return c.wms.pilots.demand(site, ces)

    while True:
        wanted = await c.watch.until(
            ask,
            lambda wanted: any(wanted.values()),
            lambda n: n.waiting or n.capacity,
            deadline - time.monotonic(),
        )
        # Pilots that are idle take new jobs within moments, and only what they leave needs more.
        has_company = c.wms.member is not None and c.wms.member.has_company
        if _wants_more(wanted) and (has_company or c.idle_pilots()):
            await asyncio.sleep(_OTHERS_PILOTS_SECONDS if has_company else _IDLE_PILOTS_SECONDS)
            wanted = await asyncio.to_thread(ask)
        if any(wanted.values()) or time.monotonic() >= deadline:
            return wanted


def _wants_more(demand: Demand) -> bool:
    return any(
        each > 0 if isinstance(each, int) else any(size["pilots"] > 0 for size in each)
        for each in demand.values()
    )


@table.add(AGENTS, Effect.SERVES)
def create_pilot(
    c: Context, site: Name, ce: Name, lease_seconds: Seconds = 0, size: Size | None = None
) -> PilotOrders:
    """Makes a pilot's id and token, and names the sets of files that it starts with."""
    sets = get_pilot_manifests(c, site)
    return {**c.wms.pilots.create(c.caller, site, ce, lease_seconds, size), "sets": sets}


@table.add(AGENTS, Effect.SERVES)
def update_pilots(c: Context, updates: list[PilotUpdate]) -> list[bool]:
    """Records pilots' ids in their batch system, or that they are gone. Says whether each has ever called."""
    return c.wms.pilots.update(c.caller, updates)


@table.add(AGENTS, Effect.SERVES)
def update_pilot(c: Context, id: Id, batch_id: Name = "", ended: Sentence = "") -> bool:
    """The same for one pilot."""
    return update_pilots(c, [PilotUpdate(id, batch_id, ended)])[0]


@table.add(AGENTS, Effect.READS)
def list_pilots(
    c: Context,
    site: Name = "",
    state: Literal["", "submitted", "running", "silent", "ended"] = "",
    ids: Annotated[tuple[Id, ...], Meta(max_length=PAGE_ROWS)] = (),
    limit: Rows = 1000,
    before: Id = 0,
) -> list[PilotRecord]:
    """The newest pilots of the caller's sites."""
    found = c.wms.pilots.records(c.caller, site, PilotState(state) if state else None, ids, limit, before)
    if site and not found:
        c.check_spelling(sites=[site])
    return found
