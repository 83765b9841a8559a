"""Gives second attempts to the slots that a plan has left idle."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent
from dirac_wms.core.states import State
from dirac_wms.db.tables import attempts, jobs
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.jobdb.second_attempts import begin_second
from dirac_wms.services.matching.filter import Filter, take
from dirac_wms.services.scheduling.limits import Allowance, Limit
from dirac_wms.services.scheduling.planner import Offer
from dirac_wms.services.scheduling.share_state import ShareState
from dirac_wms.services.speculation.candidates import Candidate
from dirac_wms.services.speculation.speculator import Speculator
from dirac_wms.services.staging.assignments import Lease

# Like a claim, it comes after the transaction's other locks, and so must not wait.
_CLAIM: sa.Select[tuple[object, ...]] = SELECT_JOBS.order_by(jobs.c.id).with_for_update(skip_locked=True)

Pick = tuple[Offer, Candidate]


def pick_seconds(
    speculator: Speculator, match: Filter, shares: ShareState, allowance: Allowance, offers: Iterable[Offer]
) -> list[Pick]:
    """Call it once the waiting jobs have had their pick. It touches no database."""
    left, picks = dict(speculator.candidates), []
    for offer in offers:
        pilot = offer.resource
        if not _is_idle(offer, match) or pilot.ce_name in speculator.wanted_ces:
            continue
        room, refused = replace(offer.free), set[Queue]()
        for candidate in list(left.values()):
            queue = candidate.queue
            if queue in refused or pilot.node in candidate.own_nodes or candidate.seconds > room.seconds:
                continue
            if candidate.slow_nodes.get(pilot.node, 0.0) > candidate.most_slowness:
                continue
            limits = allowance.covering(queue, pilot.site)
            if not all(_has_spare_room(limit, queue, shares, allowance) for limit in limits) or match.refusal(
                queue, pilot, room
            ):
                refused.add(queue)
                continue
            picks.append((offer, left.pop(candidate.job.id)))
            allowance.take(queue, pilot.site)
            take(queue.needs, room)
            if room.cores <= 0:
                break
    return picks


def _has_spare_room(limit: Limit, queue: Queue, shares: ShareState, allowance: Allowance) -> bool:
    """Beyond that for all the jobs that wait under it, whose pilots may be on their way."""
    load = allowance.load(limit).plus(1, queue.needs.cores)
    for backlog in map(shares.backlogs.__getitem__, shares.waiting_under.get(limit, ())):
        load = load.plus(backlog.waiting, backlog.queue.needs.cores)
    return limit.holds(load)


def _is_idle(offer: Offer, match: Filter) -> bool:
    """In direct mode a second attempt would be a new batch job, and no idle slot."""
    is_spoken_for = offer.awaited or offer.unstarted or offer.ahead or offer.batch_slots is not None
    is_known = offer.resource.node and not match.is_on_probation(offer.resource)
    return bool(offer.is_open and is_known and not is_spoken_for)


def lease_seconds(ledger: Ledger, picks: Sequence[Pick]) -> Iterator[tuple[Offer, Lease]]:
    """For those of the picks whose job and campaign are still as they were seen."""
    tx = ledger.tx
    rows = tx.rows_in(_CLAIM, sorted(candidate.job.id for _, candidate in picks))
    locked = {job.id: job for job in ledger.adopt(rows)}
    parents = load_progress(tx, sorted({job.parent_id for job in locked.values()}))
    for offer, candidate in picks:
        job, pilot, queue = locked.get(candidate.job.id), offer.resource, candidate.queue
        if not (job and _is_as_seen(job, candidate.job)):
            continue
        parent = parents[job.parent_id]
        if parent.intent is not Intent.RUN or parent.changes != candidate.parent_changes:
            continue
        text = f"A second attempt is leased to pilot {offer.pilot_id} on {pilot.host}"
        lease = Lease(job, begin_second(ledger, job, pilot.ce_name[:255], text), secrets.token_hex(16), queue)
        tx.insert_row(
            attempts,
            job_id=job.id,
            number=lease.number,
            secret=lease.secret,
            pilot_id=offer.pilot_id,
            holder_id=offer.pilot_id,
            queue_id=queue.id,
            cores=queue.needs.cores,
            peek=False,
            matched_at=tx.now,
            version=job.version,
            speculative=True,
        )
        yield offer, lease


def _is_as_seen(job: Job, seen: Job) -> bool:
    is_same = (job.attempts, job.last_attempt, job.queue_id) == (
        seen.attempts,
        seen.last_attempt,
        seen.queue_id,
    )
    return (
        is_same
        and job.state in (State.RUNNING, State.DONE)
        and not (job.second or job.learning.is_superseded)
    )
