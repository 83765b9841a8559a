"""Reviews an ended attempt: whether its job needs more or another CE, and whether its node is bad."""

from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.learning import GROWING
from dirac_wms.core.pilot_sizes import DEFAULT_WALL_SECONDS
from dirac_wms.core.retry import Outcome, Spent, after_attempt
from dirac_wms.core.spec import Retries
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables.policy_tables import quarantines, strikes
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.attempts import note_size
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.resources import Resource, account_name
from dirac_wms.services.matching.rules import announce
from dirac_wms.services.matchmaker.unreachable_urls import UnreachableUrls
from dirac_wms.services.optimizer.limit_growth import Growth
from dirac_wms.services.optimizer.queue_assignment import other_nodes
from dirac_wms.wire.early_reads import READ_TOO_EARLY, direct_logs
from dirac_wms.wire.startup import TIME_RAN_OUT

# A batch system that ends a job after this much of its time has most likely done so for that reason.
_MOST_OF_A_LIFE = 0.85
_LONGEST_QUARANTINE_SECONDS = 24 * 3600
# Bad jobs that have nowhere else to go would be chosen at each probe, and would keep their node closed.
_FREE_PROBES = 3
_FAILED_THERE = sa.select(strikes.c.number).where(
    strikes.c.job_id == sa.bindparam("job"),
    strikes.c.node == sa.bindparam("at"),
    strikes.c.outcome != Outcome.UNFIT.value,
)
_BLAMABLE = (Outcome.FAILED, Outcome.LOST, Outcome.UNFIT)
_STRUCK_JOBS = sa.select(strikes.c.job_id).where(strikes.c.node.in_(KEYS))
_FAILING = sa.select(strikes.c.node).where(strikes.c.node.in_(KEYS)).distinct()
_ANOTHER_FAILED = (
    sa.select(strikes.c.job_id)
    .where(strikes.c.node == sa.bindparam("at"), strikes.c.job_id != sa.bindparam("job"))
    .limit(1)
)
_RELEASE = quarantines.delete().where(quarantines.c.node.in_(KEYS))
_PARDON = strikes.delete().where(strikes.c.job_id.in_(KEYS))


class AttemptReviewer(NamedTuple):
    """The services that a Review uses."""

    queues: GridQueues
    match: Filter
    settings: ServerSettings


class Review:
    """Reviews the attempts that end in one transaction."""

    def __init__(self, ledger: Ledger, parts: AttemptReviewer) -> None:
        self._ledger = ledger
        self._queues, self._match, self._settings = parts
        self._growth = Growth(ledger.tx, parts.queues, parts.match, parts.settings.limit_growth)
        self._urls = UnreachableUrls(
            ledger.tx, parts.queues, parts.match, parts.settings.retry_backoff_seconds
        )
        self._pauses: list[tuple[Job, float]] = []
        self._sound: set[tuple[str, str]] = set()  # nodes, each with an owner
        self._strikes: list[dict[str, Any]] = []
        self._to_hold: list[tuple[Job, str]] = []

    def succeeded(self, job: Job, sender: Resource | None) -> None:
        if sender:
            self._sound.add((sender.node, job.owner))

    def unreachable(self, job: Job, origin: str, message: str, sender: Resource) -> tuple[Outcome, str]:
        """What an attempt is to count as that couldn't fetch a URL from there."""
        if (pause := self._urls.try_again(job, origin, sender.ce_name)) is None:
            job.failures = job.max_failures
            return Outcome.FAILED, f"{message} (no CE that takes the job can fetch it)"
        self._pauses.append((job, pause))
        return Outcome.UNAVAILABLE, message

    def failed(
        self,
        job: Job,
        outcome: Outcome,
        message: str,
        limit: str,
        usage: tuple[float, float],
        sender: Resource | None,
    ) -> tuple[Outcome, str]:
        """What the attempt is to count as. `usage` is its seconds and its peak memory."""
        if usage[0] and job.learning.unreachable_rounds:
            job.learning = replace(job.learning, unreachable_rounds=0)
        if outcome is Outcome.FAILED and limit:
            if limit in GROWING and (more := self._growth.grow(job, limit, usage[1], sender)):
                outcome, message = Outcome.OUTGROWN, f"{message}; the next attempt gets {more}"
        elif outcome is Outcome.FAILED and self._reads_again(job, message):
            outcome, message = Outcome.OUTGROWN, f"{message}. The job runs again"
        elif outcome is Outcome.EVICTED and sender and _time_ran_out(message, usage[0], sender):
            seconds, hold = self._growth.outlast(job, usage[0], sender)
            if seconds:
                message += f"; the next attempt waits for a pilot with {seconds} s left"
            elif hold:
                self._to_hold.append((job, hold))
        elif outcome in _BLAMABLE and sender and sender.node and self._settings.quarantine_failures:
            outcome, message = self._strike(job, outcome, message, usage[0], sender)
        if outcome in (Outcome.EVICTED, Outcome.OUTGROWN):
            note_size(job, usage[1])
        return outcome, message

    def _reads_again(self, job: Job, message: str) -> bool:
        """Whether it read its log too early, and another attempt may do better. Then that is noted."""
        kind = next((kind for kind, words in READ_TOO_EARLY.items() if message.startswith(words)), None)
        if not kind or kind in direct_logs(job.learning.early_reads):
            return False
        # A job that works in place has no clean folder to start again from.
        if self._queues.load(self._ledger.tx, [job.queue_id])[job.queue_id].needs.file_system:
            return False
        job.learning = replace(job.learning, early_reads=(*job.learning.early_reads, kind))
        return True

    def _strike(
        self, job: Job, outcome: Outcome, message: str, seconds: float, sender: Resource
    ) -> tuple[Outcome, str]:
        tx, suspect, counted = self._ledger.tx, sender.node, outcome
        held = self._match.rules.quarantined.get(suspect)
        if outcome is Outcome.UNFIT and self._may_be_its_owners_trouble(job, sender):
            suspect = account_name(suspect, job.owner)
        elif held:
            is_late_probe = held.probes >= _FREE_PROBES and outcome is not Outcome.UNFIT
            if is_late_probe and tx.row(_FAILED_THERE, job=job.id, at=suspect):
                return outcome, message
            counted, message = Outcome.UNFIT, f"On a quarantined node: {message}"
        elif _would_end(job, outcome) and self._deserves_another_node(job, sender.node):
            job.learning = replace(job.learning, spared_attempt=job.attempts)
            counted, message = Outcome.UNFIT, f"On a node that failed the job before it too: {message}"
        is_free = counted is Outcome.UNFIT
        self._strikes.append(
            {
                "job_id": job.id,
                "number": job.attempts,
                "node": suspect,
                "outcome": outcome.value,
                "message": message,
                "seconds": seconds,
                "time": tx.now,
                "refunded": is_free,
            }
        )
        return counted, message

    def _deserves_another_node(self, job: Job, node: str) -> bool:
        """A job is spared once, if its node has been failing other jobs and a sound node could run it."""
        tx, sound = self._ledger.tx, {name for name, _ in self._sound}
        if job.learning.spared_attempt or node in sound:
            return False
        just_failed = {row["node"] for row in self._strikes}
        if node not in just_failed and not tx.row(_ANOTHER_FAILED, at=node, job=job.id):
            return False
        queue = self._queues.load(tx, [job.queue_id])[job.queue_id]
        others = set(other_nodes(tx, self._match, queue, node))
        failing = just_failed | {row.node for row in tx.rows_in(_FAILING, sorted(others))}
        return bool(others - (failing - sound))

    def _may_be_its_owners_trouble(self, job: Job, sender: Resource) -> bool:
        """One locked account, or a broken Apptainer, must not close the node to everybody."""
        queue = self._queues.load(self._ledger.tx, [job.queue_id])[job.queue_id]
        return bool(queue.needs.container) or (
            sender.shape.isolation == "sudo" and self._match.isolates(queue, sender)
        )

    def finish(self) -> None:
        for job, reason in self._to_hold:
            if job.state is State.RESCHEDULED:
                self._ledger.move(job, State.HELD, reason, Source.MATCH_MAKER)
        for job, pause in self._pauses:
            if job.state is State.RESCHEDULED:
                self._ledger.make_due(job, self._ledger.tx.now + pause)
        tx, quarantined = self._ledger.tx, self._match.rules.quarantined
        sound = {name for node, owner in self._sound for name in (node, account_name(node, owner))}
        if sound and self._match.any_strikes:
            # A job that fails on a sound node says nothing against the other nodes that it failed on.
            tx.change_in(_PARDON, sorted({row.job_id for row in tx.rows_in(_STRUCK_JOBS, list(sound))}))
        struck = [row for row in self._strikes if row["node"] not in sound]
        tx.insert(strikes, struck)
        released = sound & quarantined.keys()
        probed = {
            node
            for node in {row["node"] for row in struck} & quarantined.keys()
            if quarantined[node].probe_at <= tx.now
        }
        if released or probed:
            announce(tx)
            self._ledger.notification.waiting = True
        tx.change_in(_RELEASE, sorted(released))
        for node in sorted(probed):
            probes = quarantined[node].probes + 1
            seconds = self._settings.quarantine_seconds
            pause = max(seconds, min(seconds * 2 ** min(probes, 30), _LONGEST_QUARANTINE_SECONDS))
            tx.execute(
                quarantines.update().where(quarantines.c.node == node), probes=probes, probe_at=tx.now + pause
            )


def _time_ran_out(message: str, seconds: float, sender: Resource) -> bool:
    life = sender.life_seconds
    if sender.shape.mode == "direct":
        life = min(life, DEFAULT_WALL_SECONDS)
    return message.startswith(TIME_RAN_OUT) or seconds >= _MOST_OF_A_LIFE * life


def _would_end(job: Job, outcome: Outcome) -> bool:
    spent, budget = Spent(job.failures, job.losses), Retries(job.max_failures, job.max_losses)
    return after_attempt(outcome, spent, budget).state is State.FAILED
