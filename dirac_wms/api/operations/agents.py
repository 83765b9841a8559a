"""What site agents do."""

import asyncio

from dirac_wms.api.operations.arguments import MAX_WAIT_SECONDS, Id, Name, Seconds, Sentence
from dirac_wms.api.table import AGENTS, Context, Table
from dirac_wms.services.pilots import NewPilot
from dirac_wms.services.resources import CeShape

table = Table()


@table.add(AGENTS)
async def poll_demand(
    c: Context, site: Name, ces: list[CeShape], wait_seconds: Seconds = 0
) -> dict[str, int]:
    """Registers a site's CEs, and says how many more pilots each could use."""
    await asyncio.to_thread(c.wms.pilots.register_ces, c.caller, site, ces)
    return await c.watch.until(
        lambda: c.wms.pilots.demand(site, ces),
        lambda wanted: any(wanted.values()),
        lambda news: (news.waiting or news.capacity) and any(ce.available for ce in ces),
        min(wait_seconds, MAX_WAIT_SECONDS),
    )


@table.add(AGENTS)
def create_pilot(c: Context, site: Name, ce: Name) -> NewPilot:
    """Makes a pilot's id and token."""
    return c.wms.pilots.create(c.caller, site, ce)


@table.add(AGENTS)
def update_pilot(c: Context, id: Id, batch_id: Name = "", ended: Sentence = "") -> bool:
    """Records a pilot's id in its batch system, or that it is gone."""
    c.wms.pilots.update(c.caller, id, batch_id, ended)
    return True
