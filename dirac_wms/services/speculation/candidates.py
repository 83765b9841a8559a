"""Looks at one campaign's tail, for the subjobs to get a second attempt within its bound on waste."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.campaigns.run_lengths import Run
from dirac_wms.core.campaigns.speculation import LEAST_WASTE_SECONDS, Outlook, outlook
from dirac_wms.core.retry import Outcome
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, pilots
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.forecast.sampling import host_of, read_latest
from dirac_wms.services.forecast.workloads import Workloads
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job, decode_changes
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.queues import GridQueues, Queue
from dirac_wms.services.matching.resources import node_name

# Of the subjobs that have succeeded, and of those that run.
MOST_SAMPLED = 2000
_MOST_CANDIDATES = 200
# For each ordinary attempt. One that the server took back doesn't count.
MOST_TRIES = 3
_AGAINST_THE_NODE = {Outcome.FAILED, Outcome.UNFIT, Outcome.UNAVAILABLE}
_CUT_SHORT = {Outcome.LOST, Outcome.EVICTED, Outcome.OVERTAKEN}
_ATTEMPTS = (
    sa.select(*attempts.c["job_id", "number", "pilot_id", "speculative", "outcome", "matched_at"])
    .add_columns(*attempts.c["started_at", "closed_at", "node", "resumed_seconds"])
    .where(attempts.c.job_id.in_(KEYS))
    .order_by(attempts.c.job_id, attempts.c.number)
)
_PILOTS = sa.select(*pilots.c["id", "site", "node", "lease_seconds"]).where(pilots.c.id.in_(KEYS))


class Candidate(NamedTuple):
    job: Job  # as it was seen
    queue: Queue
    seconds: float  # that a pilot must have left
    own_nodes: frozenset[str]  # where it runs, and where its earlier second attempts went wrong
    slow_nodes: Mapping[Hashable, float]  # how slow its siblings have shown each to be
    most_slowness: float
    parent_changes: str


class Finding(NamedTuple):
    candidates: list[Candidate]  # the greatest gain first
    wasteful: list[tuple[int, int]]  # second attempts to stop
    sampled: int
    usual_seconds: float  # the shortest, or 0


class _Tail(NamedTuple):
    now: float
    succeeded: list[Run]
    running: list[Run]
    jobs: dict[int, Job]  # those that run
    queues: dict[int, Queue]
    attempts: dict[int, list[Any]]  # by job, in order
    nodes: dict[tuple[int, int], str]  # by attempt; empty if it isn't known


class CandidateFinder:
    """Call it outside any transaction, once the campaign's JDL is parsed."""

    def __init__(self, db: JobDb, descriptions: Descriptions, queues: GridQueues) -> None:
        self._db = db
        self._queues = queues
        self._workloads = Workloads(db, descriptions)
        self._pilots: Cache[int, tuple[str, str]] = Cache(20_000)

    def find(self, parent: Progress) -> Finding:
        tail = self._db.read(lambda tx: self._read(tx, parent))
        ended, going, saved_seconds = _allowing_for_checkpoints(tail)
        runs = (ended, going, _cut_short(tail))
        succeeded, running, cut_short = (self._workloads.described(parent, some) for some in runs)
        seen, sampled = (
            outlook(succeeded, running, cut_short, saved_seconds),
            len(tail.succeeded) + len(running),
        )
        left = seen.waste_allowed_seconds - _waste_seconds(tail, seen)
        usual = min((each.usual_seconds for each in seen.prospects.values()), default=0.0)
        if left < 0:
            return Finding([], list(_late_seconds(tail, seen)), sampled, usual)
        slow_nodes, found = _slow_nodes(tail, seen), list[Candidate]()
        for job_id, prospect in sorted(seen.prospects.items(), key=lambda each: -each[1].gain_seconds):
            if not prospect.gain_seconds or len(found) == _MOST_CANDIDATES:
                break
            job = tail.jobs[job_id]
            if (
                job.second
                or job.learning.is_superseded
                or prospect.usual_seconds > left
                or _missed_a_change(job, parent)
            ):
                continue
            if own_nodes := _own_nodes(tail, job):
                left -= prospect.usual_seconds
                queue = tail.queues[job.queue_id]
                # One that saves its work may be longer than any pilot's life.
                seconds = 0.0 if job.id in saved_seconds else prospect.usual_seconds
                found.append(
                    Candidate(
                        job, queue, seconds, own_nodes, slow_nodes, prospect.most_slowness, parent.changes
                    )
                )
        return Finding(found, [], sampled, usual)

    def _read(self, tx: Transaction, parent: Progress) -> _Tail:
        succeeded, running = read_latest(tx, parent, MOST_SAMPLED)
        rows = tx.rows_in(SELECT_JOBS, [run.job_id for run in running])
        # On MySQL each statement sees a later moment than the one before.
        jobs = {row.id: Job.from_row(row) for row in rows if row.queue_id}
        running = [run for run in running if run.job_id in jobs]
        made = tx.rows_in(_ATTEMPTS, [run.job_id for run in succeeded + running])
        places = self._places(
            tx, {row.pilot_id for row in made} | {_pilot(run) for run in succeeded + running}
        )

        def node(pilot_id: int, own_host: str) -> str:
            site, host = places.get(pilot_id, ("", ""))
            return node_name(site, own_host or host) if own_host or host else ""

        def placed(runs: list[Run]) -> list[Run]:
            return [run._replace(place=node(*run.place)) for run in runs]  # type: ignore[misc]

        by_job = defaultdict(list)
        for row in made:
            by_job[row.job_id].append(row)
        nodes = {(row.job_id, row.number): node(row.pilot_id, host_of(row.node)) for row in made}
        queues = self._queues.load(tx, (job.queue_id for job in jobs.values()))
        return _Tail(tx.now, placed(succeeded), placed(running), jobs, queues, by_job, nodes)

    def _places(self, tx: Transaction, pilot_ids: set[int]) -> dict[int, tuple[str, str]]:
        """Each one's site and host. In direct mode the pilot is the agent, whose host isn't the job's."""
        places = {pilot_id: known for pilot_id in pilot_ids if (known := self._pilots.get(pilot_id))}
        for row in tx.rows_in(_PILOTS, sorted(pilot_ids - places.keys())):
            places[row.id] = self._pilots.put(
                row.id, (row.site, "" if row.lease_seconds else host_of(row.node))
            )
        return places


def _pilot(run: Run) -> int:
    return int(run.place[0])  # type: ignore[index]


def _allowing_for_checkpoints(tail: _Tail) -> tuple[list[Run], list[Run], dict[int, float]]:
    """The succeeded and the running runs, and how much of each running one is in its checkpoint.

    Time that an attempt has inherited says nothing of its own node, so it is left out if most inherit none.
    """
    rows = [row for rows in tail.attempts.values() for row in rows]
    at_its_end = {row.job_id: row.resumed_seconds for row in rows if row.outcome == Outcome.SUCCEEDED}
    whole = [run for run in tail.succeeded if not at_its_end.get(run.job_id)]
    is_rare = 2 * len(whole) > len(tail.succeeded)
    inherited = {
        row.job_id: row.resumed_seconds
        for row in rows
        if is_rare
        and row.resumed_seconds
        and (job := tail.jobs.get(row.job_id))
        and row.number == job.attempts
    }
    running = [run._replace(seconds=run.seconds - inherited.get(run.job_id, 0.0)) for run in tail.running]
    saved = {
        job.id: max(saving.last.seconds - inherited.get(job.id, 0.0), 0.0)
        for job in tail.jobs.values()
        if (saving := job.learning.saving) and saving.last
    }
    return whole if is_rare else tail.succeeded, running, saved


def _cut_short(tail: _Tail) -> list[Run]:
    return [
        Run(row.job_id, row.closed_at - row.started_at, place=tail.nodes[row.job_id, row.number])
        for rows in tail.attempts.values()
        for row in rows
        if row.outcome in _CUT_SHORT and row.started_at
    ]


def _waste_seconds(tail: _Tail, seen: Outlook) -> float:
    """What second attempts have lost, and what the open ones will have if they lose too."""
    total = 0.0
    for row in (row for rows in tail.attempts.values() for row in rows if row.speculative):
        job = tail.jobs.get(row.job_id)
        if row.outcome == Outcome.SUCCEEDED or (job and job.attempts == row.number):
            continue
        seconds = (row.closed_at or tail.now) - row.matched_at
        if not row.closed_at and (prospect := seen.prospects.get(row.job_id)):
            seconds = max(seconds, prospect.usual_seconds)
        total += seconds
    return total


def _late_seconds(tail: _Tail, seen: Outlook) -> Iterable[tuple[int, int]]:
    for job_id, prospect in seen.prospects.items():
        last = tail.attempts[job_id][-1]
        if tail.jobs[job_id].second and tail.now - last.matched_at > max(
            prospect.overdue_seconds, LEAST_WASTE_SECONDS
        ):
            yield job_id, last.number


def _slow_nodes(tail: _Tail, seen: Outlook) -> dict[Hashable, float]:
    """One that has only ever failed counts as infinitely slow."""
    rows = (row for rows in tail.attempts.values() for row in rows)
    doubted = {tail.nodes[row.job_id, row.number] for row in rows if row.outcome in _AGAINST_THE_NODE}
    return seen.slow_places | dict.fromkeys(doubted - {run.place for run in tail.succeeded}, math.inf)


def _own_nodes(tail: _Tail, job: Job) -> frozenset[str]:
    """Empty if it is to get no second attempt: it has had its tries, or nobody knows where it runs."""
    rows = _since_the_last_ordinary(tail.attempts[job.id])
    tries = [row for row in rows if row.speculative and row.outcome != Outcome.STOPPED]
    if len(tries) >= MOST_TRIES or not (own := tail.nodes.get((job.id, job.attempts))):
        return frozenset()
    return frozenset(
        {own, *(tail.nodes[job.id, row.number] for row in rows if row.outcome in _AGAINST_THE_NODE)}
    )


def _since_the_last_ordinary(rows: Sequence[Any]) -> Sequence[Any]:
    return rows[max((at for at, row in enumerate(rows) if not row.speculative), default=0) :]


def _missed_a_change(job: Job, parent: Progress) -> bool:
    """`modify` passes over running subjobs, whose second attempts could go where it has just forbidden."""
    own = decode_changes(job.changes)
    return any(
        name != "Priority" and own.get(name) != value
        for name, value in decode_changes(parent.changes).items()
    )
