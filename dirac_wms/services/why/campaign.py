"""Why a parent's subjobs wait, grouped by cause. The work is bounded, however many they are."""

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Phase, Progress
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs, queues
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.queues import OLDEST_WAITING
from dirac_wms.services.why.open_ended import is_taking_files, open_cause
from dirac_wms.services.why.queued import QueueExplainer
from dirac_wms.services.why.records import Cause, Wait, cause
from dirac_wms.services.why.unqueued import unqueued_causes

_SAMPLE = 500
_MOST_QUEUES = 200
_MOST_COUNTED = 50_000

_WITHIN = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
_IN_STATE = (
    sa.select(jobs)
    .where(jobs.c.state == sa.bindparam("state"), jobs.c.queue_id == sa.bindparam("queue"), _WITHIN)
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
    .with_hint(jobs, "FORCE INDEX (jobs_by_state)", "mysql")
)
_COUNT = sa.select(sa.func.count()).select_from(_IN_STATE.with_only_columns(jobs.c.id).subquery())
_FIRSTS = sa.select(queues.c.id, OLDEST_WAITING.where(_WITHIN).scalar_subquery()).where(queues.c.id.in_(KEYS))


def campaign_causes(judge: QueueExplainer, parent: Job, progress: Progress) -> list[Cause]:
    tx, counts = judge.tx, progress.counts
    unmade = progress.total - progress.created
    own = [open_cause(tx, parent, progress)] if is_taking_files(progress) else []
    if own and not progress.created:
        return own
    if parent.state in FINAL or not progress.created:
        (made,) = unqueued_causes(tx, [parent])
        made["Jobs"] = max(progress.total, 1)
        return [made]
    found = _waiting(judge, parent, progress) if counts[State.WAITING] else []
    for state in (State.HELD, State.READY, State.RESCHEDULED):
        found += _unqueued(tx, parent, progress, state) if counts[state] else []
    found.sort(key=lambda each: -each["Jobs"])
    if unmade and progress.phase in (Phase.OPEN, Phase.SPLITTING):
        found.append(cause(Wait.PREPARING, "Still being split from the parent", unmade, 0))
    if leased := sum(counts[state] for state in LEASED):
        found.append(cause(Wait.LEASED, "Given to pilots or running", leased, 0))
    if progress.mending:
        found.append(cause(Wait.PREPARING, f"Being mended to version {progress.version}", 1, parent.id))
    if progress.phase in (Phase.CHECK, Phase.BLOCKED, Phase.OPEN) and not (found or own):
        own = (
            unqueued_causes(tx, [parent])
            if parent.state is State.READY
            else [cause(Wait.PREPARING, parent.minor_status, 1, parent.id)]
        )
    if progress.phase is Phase.REFUSED:
        own = [cause(Wait.ENDED, f"It fails when its subjobs have ended. {progress.blocker}", 1, parent.id)]
    if progress.phase is Phase.OPEN and not (found or own):
        own = [cause(Wait.PREPARING, parent.minor_status, 1, parent.id)]  # its next subjobs are being sized
    return found + own


def _unqueued(tx: Transaction, parent: Job, progress: Progress, state: State) -> list[Cause]:
    span = {"first": progress.first_id, "last": progress.last_id}
    rows = tx.rows(_IN_STATE, state=state.value, queue=0, limit=_SAMPLE, **span)
    found = unqueued_causes(tx, [Job.from_row(row) for row in rows])
    for made in found:
        if made["Kind"] == Wait.HOLD and len(found) == 1 and " release " in made["Command"]:
            made["Command"] = f"dirac-wms release {parent.id}"
    return _with_the_rest(found, progress.counts[state], state, is_sample=True)


def _waiting(judge: QueueExplainer, parent: Job, progress: Progress) -> list[Cause]:
    tx, total = judge.tx, progress.counts[State.WAITING]
    span = {"first": progress.first_id, "last": progress.last_id}
    line = {b.queue.id: b.queue for b in judge.share_state.account(parent.owner_group, parent.owner).line}
    firsts = sorted((first, queue_id) for queue_id, first in tx.rows_in(_FIRSTS, list(line), **span) if first)
    examined = firsts[:_MOST_QUEUES]
    most = _MOST_COUNTED // max(len(examined), 1)
    counts = {
        queue_id: tx.scalar(_COUNT, state=State.WAITING.value, queue=queue_id, limit=most, **span)
        if len(firsts) > 1
        else most
        for _, queue_id in examined
    }
    groups: dict[object, list[tuple[int, int]]] = {}
    for first, queue_id in examined:
        groups.setdefault(judge.gist(line[queue_id]) if len(firsts) > 1 else None, []).append(
            (first, queue_id)
        )
    sizes = {gist: sum(counts[queue_id] for _, queue_id in members) for gist, members in groups.items()}
    uncounted = {gist for gist, members in groups.items() if any(counts[q] == most for _, q in members)}
    if len(uncounted) == 1 and len(firsts) == len(examined):
        sizes[uncounted.pop()] += total - sum(sizes.values())
    found = []
    for gist, ((first, queue_id), *_) in groups.items():
        # A change to the parent reaches all of its subjobs, so it is advised only if they are all alike.
        made = judge.explain(line[queue_id], sizes[gist], first, parent.id if len(firsts) == 1 else first)
        if "Changes" in made and len(firsts) > 1 and made["Jobs"] > 1:
            made["Help"] += f" This changes one of them, and the id {parent.id} would change every subjob."
        if gist in uncounted:
            made["AtLeast"] = True
        found.append(made)
    return _with_the_rest(found, total, State.WAITING, is_sample=len(firsts) > len(examined))


def _with_the_rest(found: list[Cause], total: int, state: State, is_sample: bool) -> list[Cause]:
    rest = total - sum(made["Jobs"] for made in found)
    if rest <= 0:
        return found
    for made in found if is_sample else ():
        made["AtLeast"] = True
    return [*found, cause(Wait.UNEXAMINED, f"Also {state}, and not looked at one by one", rest, 0)]
