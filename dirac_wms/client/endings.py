"""Yields each of a campaign's subjobs once when it ends, at a cost that grows only with their number."""

from collections.abc import Iterator, Sequence

from dirac_wms.client.client import Client
from dirac_wms.client.events import Event, Subscription
from dirac_wms.core.limits import SUBJOBS
from dirac_wms.core.records import JobRecord, shown_attempt
from dirac_wms.core.states import FINAL, State


def is_stalled(record: JobRecord) -> bool:
    """The server holds a campaign whose subjobs all fail, and waiting for that would never end."""
    return record["Status"] == State.HELD and bool(record.get("Subjobs", {}).get(State.FAILED))


def subjob_records(client: Client, parent: int) -> list[JobRecord]:
    """In order, without merge jobs."""
    records = client.jobs(parent=parent, limit=3 * SUBJOBS)
    return [record for record in reversed(records) if not record.get("IsMerge")]


def endings(client: Client, parent: int, deadline: float) -> Iterator[JobRecord]:
    """The record of each subjob as of its ending, until the parent has ended or has stalled.

    Those that have ended already come from a listing, which is much shorter than their history.
    """
    subscription = Subscription(client, parent, until_final=True)
    ended = {r["JobID"]: r for r in subjob_records(client, parent) if r["Status"] in FINAL}
    pages, backlog = subscription._pages(deadline), list[Event]()
    for events, is_present in pages:
        backlog += events
        if is_present:
            break
    # The listing is of no one moment. What changed while it was read is left to its events.
    for event in backlog:
        ended.pop(event["JobID"], None)
    over = set(ended)
    yield from ended.values()
    ended.clear()

    may_be_stalled = True
    while True:
        yield from _records(client, _new_endings(backlog, parent, over))
        may_be_stalled |= any(e["JobID"] == parent and e["Status"] == State.HELD for e in backlog)
        if may_be_stalled and is_present:
            may_be_stalled = False
            if is_stalled(client.status(parent)[0]):
                return
        if (page := next(pages, None)) is None:
            return
        backlog, is_present = page


def _new_endings(events: Sequence[Event], parent: int, over: set[int]) -> list[Event]:
    """`over` has the subjobs whose last ending was told. Some events change only a MinorStatus."""
    found = []
    for event in events:
        job = event["JobID"]
        if event["Status"] not in FINAL:
            over.discard(job)
        elif job != parent and job not in over:
            over.add(job)
            found.append(event)
    return found


def _records(client: Client, events: Sequence[Event]) -> Iterator[JobRecord]:
    ids = sorted({event["JobID"] for event in events})
    records = {record["JobID"]: record for record in client.status(ids)} if ids else {}
    for event in events:
        record = records[event["JobID"]].copy()
        if (record["Status"], shown_attempt(record)) != (event["Status"], event["Attempt"]):
            # It has been rescheduled since.
            record["Status"], record["MinorStatus"] = event["Status"], event["MinorStatus"]
            record["Attempts"], record["ExitCode"] = event["Attempt"], None
            record.pop("Attempt", None)
        if not record.get("IsMerge"):
            yield record
