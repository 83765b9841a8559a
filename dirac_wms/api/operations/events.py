"""Subscriptions to state changes."""

import asyncio

from dirac_wms.api.longpoll.subscriptions import EventPage
from dirac_wms.api.operations.arguments import MAX_WAIT_SECONDS, Ids, Name, Rows, Seconds
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.services.monitoring.events import Topic

table = Table()


@table.add(USERS, Effect.READS)
async def get_job_events(
    c: Context,
    ids: Ids = (),
    group: Name = "",
    owner: Name = "",
    cursor: Name = "",
    timeout_seconds: Seconds = 20,
    subjobs: bool = True,
    limit: Rows = 1000,
) -> EventPage:
    """The state changes after a cursor, in order, once there are any. Pass its cursor to the next call."""
    topic = await asyncio.to_thread(Topic.parse, c.caller, ids, group, owner, subjobs)
    return await c.subscriptions.events(topic, cursor, min(timeout_seconds, MAX_WAIT_SECONDS), limit)
