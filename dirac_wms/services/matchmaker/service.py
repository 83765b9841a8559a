"""The Match Maker: answers a batch of pilots' calls in one transaction."""

import secrets
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotAuthenticated, Unavailable, WmsError
from dirac_wms.core.pacing import Pacer, pace
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts, ces, pilots
from dirac_wms.db.updates import update_each
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.attempts import is_open, lose_attempts
from dirac_wms.services.jobdb.counts import Movement, Who
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.jobdb.second_attempts import end_one_of_two
from dirac_wms.services.live.service import LiveView
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.refusal_cache import RefusalCache
from dirac_wms.services.matching.resources import PilotState, resource
from dirac_wms.services.matching.sites import SiteState
from dirac_wms.services.matchmaker.attempt_review import AttemptReviewer
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.services.matchmaker.claims import Holding, claim, read_holdings
from dirac_wms.services.matchmaker.preemption import Preemption
from dirac_wms.services.matchmaker.reports import ReportBatch
from dirac_wms.services.matchmaker.second_leases import Pick, lease_seconds, pick_seconds
from dirac_wms.services.pilots.leases import excuse
from dirac_wms.services.pilots.making_way import MAKES_WAY_PREFIX
from dirac_wms.services.pilots.service import LOCK_PILOTS, UPDATE_PILOTS, mark_ended
from dirac_wms.services.scheduling.fair_share import FairShareOrder
from dirac_wms.services.scheduling.limit_reservations import LimitReservations
from dirac_wms.services.scheduling.planner import MatchPlan, Offer
from dirac_wms.services.scheduling.reservations import load_reservations, running_jobs, save_reservations
from dirac_wms.services.scheduling.share_state import ShareState
from dirac_wms.services.speculation.speculator import Speculator
from dirac_wms.services.staging.assignments import Lease, assignment
from dirac_wms.wire.live import LiveReply
from dirac_wms.wire.messages import Assignment, AttemptId, SyncReply

_UNPARSED = "Waiting for the server to read its JDL"
# Of `pace`: what makes one job costly to expand, and what one owner's such jobs may take of a batch.
_COSTLY_STEPS, _STEPS_A_BATCH = 2000, 30_000
_NOT_YET = (None,) * (len(attempts.c) - attempts.c.keys().index("started_at"))
_CE_SHAPE = sa.select(ces.c.shape).where(ces.c.site == sa.bindparam("at"), ces.c.name == sa.bindparam("ce"))
_LOCK_CALLERS = LOCK_PILOTS.with_only_columns(
    *pilots.c["id", "site", "ce", "shape", "state", "node", "sequence", "started_at", "lease_seconds"],
    pilots.c.reason,
)


@dataclass(slots=True)
class _Answer:
    call: Call
    error: WmsError | None = None
    current: bool = False  # no later call of this pilot has been seen
    lease_seconds: float = 0
    offer: Offer | None = None
    leases: list[Lease] = field(default_factory=list)
    stop: list[AttemptId] = field(default_factory=list)
    peek: list[AttemptId] = field(default_factory=list)
    live: LiveReply | None = None
    makes_way: str = ""  # why it is to leave if it is idle


class MatchMaker:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        queues: GridQueues,
        match: Filter,
        settings: ServerSettings,
        live: LiveView,
        preemption: Preemption,
        reviewer: AttemptReviewer,
        pacer: Pacer,
        speculator: Speculator,
    ) -> None:
        self._speculator = speculator
        self._pacer = pacer
        self._live = live
        self._preemption = preemption
        self._reviewer = reviewer
        self._db = db
        self.delays = db.delays
        self._descriptions = descriptions
        self._queues = queues
        self._filter = match
        self._settings = settings
        self._share_state = ShareState(queues, settings)
        self._refusal_cache = RefusalCache(match)
        self._limit_reservations = LimitReservations(match, self._share_state)
        self._streaks: dict[Who, int] = {}
        self._one_at_a_time = threading.Lock()

    def sync(self, calls: Sequence[Call]) -> list[SyncReply | WmsError]:
        """One reply or refusal for each call, once everything that they reported is on disk."""
        with self._one_at_a_time, self._db.meters.match_seconds.time():
            try:
                answers = self._db.change(lambda ledger: self._transact(ledger, calls))
            except Unavailable:
                self.excuse(call.pilot_id for call in calls)
                raise
        steps = Counter[str]()
        return [answer.error or self._reply(answer, steps) for answer in answers]

    def excuse(self, pilot_ids: Iterable[int]) -> None:
        """Renews the leases of pilots whose calls the server didn't get to. Any thread may call it."""
        excuse(self._db, pilot_ids, self._settings.lease_seconds)

    def would_get_jobs(self, held: Sequence[Call]) -> list[Call]:
        """Which held calls are worth running again. It changes nothing, so idle pilots cost no commit."""

        def look(tx: Transaction) -> list[Call]:
            self._filter.refresh(tx)
            self._share_state.refresh(tx)
            offers = {call: offer for call in held if (offer := self._offer(call))}
            plan, seconds = self._plan(tx, list(offers.values()), Movement(), set())
            woken = plan.made.keys() | {offer.pilot_id for offer, _ in seconds}
            return [call for call, offer in offers.items() if offer.picks or call.pilot_id in woken]

        with self._one_at_a_time:
            return self._db.read(look)

    def _offer(self, call: Call) -> Offer | None:
        if offer := call.offer():
            offer.pilot_id = call.pilot_id
            if self._filter.is_on_probation(offer.resource):
                offer.most = 1
        return offer

    def _plan(
        self, tx: Transaction, offers: list[Offer], moved: Movement, ended: set[int]
    ) -> tuple[MatchPlan, list[Pick]]:
        """With the second attempts for the slots that it leaves idle.

        A pilot gets nothing while a quick expression is evaluated, or other jobs would pass its queue.
        """
        while True:
            rooms = [replace(offer.free) for offer in offers]
            with self._filter.evaluator.noting() as asked:
                plan = self._draft(tx, offers, moved, ended)
            awaiting = {resource for request, resource in asked.items() if request.is_imminent}
            if not any(offer.picks and offer.resource in awaiting for offer in offers):
                if not self._speculator.candidates:
                    return plan, []
                sure = (offer for offer in offers if offer.resource not in awaiting)
                allowance = plan.turns.allowance
                return plan, pick_seconds(self._speculator, self._filter, self._share_state, allowance, sure)
            for offer, room in zip(offers, rooms, strict=True):
                offer.free, offer.picks, offer.ahead = room, [], 0
                offer.awaited = offer.gap_seconds = None
            offers = [offer for offer in offers if offer.resource not in awaiting]

    def _draft(self, tx: Transaction, offers: list[Offer], moved: Movement, ended: set[int]) -> MatchPlan:
        """`moved` and `ended` are this transaction's own changes, which the tables don't show yet."""
        share_state = self._share_state
        order = FairShareOrder(share_state, tx.now, moved, self._streaks)
        plan = MatchPlan(
            self._filter,
            self._refusal_cache,
            share_state,
            order,
            lambda pilot: running_jobs(tx, self._queues, pilot, ended),
            partial(self._limit_reservations.threatens, tx),
        )
        plan.serve(offers, load_reservations(tx) if share_state.bulky or share_state.limited else ())
        return plan

    def _transact(self, ledger: Ledger, calls: Sequence[Call]) -> list[_Answer]:
        tx = ledger.tx
        answers = [_Answer(call) for call in calls]
        self._greet(ledger, answers)
        self._filter.refresh(tx)
        welcome = [answer for answer in answers if not answer.error]
        holdings = read_holdings(tx, [answer.call for answer in welcome])
        reports = [(answer.call.pilot_id, report) for answer in welcome for report in answer.call.reports]
        ids = {report.id[0] for _, report in reports}
        for answer in welcome:
            call, held = answer.call, holdings[answer.call.pilot_id].rows
            ids.update(row[1] for row in held if call.leaving or row[1:3] not in call.holding)
            ids.update(self._live.jobs_to_lock(call))
            ids.update(self._preemption.jobs_to_lock(ledger, call, held))
        locked = ledger.lock(ids)
        if reports:
            senders = {
                answer.call.pilot_id: answer.call.resource for answer in welcome if answer.call.resource
            }
            run_times = self._share_state.run_times
            ReportBatch(ledger, locked, run_times, self._settings, self._reviewer, senders).apply(reports)
        for answer in welcome:
            if answer.current:
                self._reconcile(ledger, answer, holdings[answer.call.pilot_id], locked)
        ended = {job.id for job in locked.values() if job.state not in LEASED}
        if self._share_state.limited:
            # No room under a limit is kept for a pilot that takes nothing more, as when it retires.
            closed = {a.call.pilot_id for a in welcome if a.current and not (a.offer or a.leases)}
            save_reservations(tx, closed, {})
        self._match(ledger, [answer for answer in welcome if answer.offer], ended)
        for answer in welcome:
            is_awaited = answer.offer and answer.offer.awaited
            if answer.makes_way and (answer.leases or answer.call.holding or is_awaited):
                answer.makes_way = ""
                tx.change_in(UPDATE_PILOTS, [answer.call.pilot_id], reason="")
        # What a limit kept back may now go to a pilot whose call is held.
        ledger.notification.waiting |= bool(ended and self._share_state.limited)
        return answers

    def _greet(self, ledger: Ledger, answers: list[_Answer]) -> None:
        """Locks the pilots, so that their leases can't expire meanwhile, and renews them."""
        tx = ledger.tx
        rows = {row.id: row for row in tx.rows_in(_LOCK_CALLERS, sorted({a.call.pilot_id for a in answers}))}
        renewals: dict[int, tuple[int, float]] = {}
        for answer in sorted(answers, key=lambda answer: -answer.call.request["sequence"]):
            call, row = answer.call, rows.get(answer.call.pilot_id)
            if not row or row.state == PilotState.ENDED:
                answer.error = NotAuthenticated(f"pilot {call.pilot_id} has ended")
                continue
            answer.lease_seconds = row.lease_seconds or self._settings.lease_seconds
            if row.id in renewals or call.request["sequence"] < row.sequence:
                call.resource = None
                continue
            answer.current = True
            answer.makes_way = row.reason if row.reason.startswith(MAKES_WAY_PREFIX) else ""
            renewals[row.id] = call.request["sequence"], tx.now + answer.lease_seconds
            node_json = call.node_json or row.node
            # An agent in direct mode keeps its pilot for long, and meanwhile its CE's settings may change.
            shape = tx.scalar(_CE_SHAPE, at=row.site, ce=row.ce) if row.lease_seconds else row.shape
            call.resource = resource(row.site, shape, node_json) if node_json or row.lease_seconds else None
            if row.state != PilotState.RUNNING or node_json != row.node:
                values = {
                    "state": PilotState.RUNNING.value,
                    "node": node_json,
                    "reason": "",
                    "ended_at": None,
                }
                tx.change_in(UPDATE_PILOTS, [row.id], started_at=row.started_at or tx.now, **values)
                ledger.notification.capacity = True
        update_each(tx, pilots, ("sequence", "lease_expires_at"), renewals)

    def _reconcile(self, ledger: Ledger, answer: _Answer, holding: Holding, locked: dict[int, Job]) -> None:
        """Compares what the pilot holds with what is open for it."""
        call, held = answer.call, holding.rows
        if call.leaving:
            left = [(locked[row.job_id], row.number) for row in held]
            lose_attempts(ledger, left, f"The pilot left: {call.leaving}", Source.PILOT, self._settings)
            mark_ended(ledger, call.pilot_id, call.leaving)
            return
        self._preemption.apply(ledger, call, locked)
        held = [row for row in held if row[1] not in locked or is_open(locked[row[1]], row[2])]
        ended = {report.id for report in call.reports if report.event == "ended"}
        answered = {report.id for report in call.reports if report.event == "log"}
        answer.stop = sorted(call.holding - holding.quiet - {row[1:3] for row in held} - ended)
        answer.peek = [row[1:3] for row in held if row.peek and row[1:3] in call.holding - answered]
        answer.live = self._live.exchange(ledger, call, held, locked)
        self._withhold_credentials(ledger.tx, answer.live, call, held)
        answer.offer = self._offer(call)
        unseen = [row for row in held if row[1:3] not in call.holding]
        queues = self._queues.load(ledger.tx, (row.queue_id for row in unseen))
        for row in unseen:
            answer.leases.append(Lease(locked[row.job_id], row.number, row.secret, queues[row.queue_id]))
        if unseen:
            answer.offer = None  # its `free` doesn't allow for these

    def _withhold_credentials(
        self, tx: Transaction, live: LiveReply, call: Call, held: Sequence[Any]
    ) -> None:
        for orders in live.get("orders", ()):
            if "credentials" in orders:
                queue_id = next(row.queue_id for row in held if row.job_id == orders["job"])
                queue = self._queues.load(tx, [queue_id])[queue_id]
                if refusal := self._filter.credential_refusal(queue, call.resource):
                    orders["credentials"]["lack"] = f"The job can't run there: {refusal}"

    def _match(self, ledger: Ledger, answers: list[_Answer], ended: set[int]) -> None:
        if not answers:
            return
        tx, share_state = ledger.tx, self._share_state
        if not share_state.limited:
            share_state.refresh(tx)
        if share_state.limited:
            # No other server may lease a job between this count and the commit. Claims never wait for a lock.
            ledger.exclude_others()
            share_state.refresh(tx)
        offers = {answer.offer: answer for answer in answers if answer.offer}
        plan, seconds = self._plan(tx, list(offers), ledger.movement(), ended)
        self._streaks.update(plan.turns.streaks)
        save_reservations(tx, plan.dropped, plan.made)
        wanted = Counter(queue.id for offer in offers for queue in offer.picks)
        found = claim(tx, wanted)
        claimed = {queue_id: iter(ledger.adopt(found[queue_id])) for queue_id in wanted}
        rows = []
        for offer, answer in offers.items():
            pilot_id = answer.call.pilot_id
            minor_status = (
                f"Leased to pilot {pilot_id} on {offer.resource.host}"
                if offer.batch_slots is None
                else "Being submitted to the local queue"
            )
            for queue in offer.picks:
                job = next(claimed[queue.id], None)
                if job is None:
                    # Another transaction has it, so the held calls are worth running again.
                    ledger.notification.waiting = True
                    continue
                job.attempts = job.last_attempt + 1
                job.site, job.exit_code = offer.resource.ce_name[:255], None
                job.application_status = ""
                ledger.move(job, State.QUEUED, minor_status, Source.MATCH_MAKER)
                lease = Lease(job, job.attempts, secrets.token_hex(16), queue)
                answer.leases.append(lease)
                row = (job.id, job.attempts, lease.secret, pilot_id, pilot_id, queue.id, queue.needs.cores)
                rows.append((*row, False, tx.now, job.version, *_NOT_YET))
        tx.insert_tuples(attempts, rows)
        if seconds:
            self._speculator.forget([candidate for _, candidate in seconds])
            staying = [(offer, candidate) for offer, candidate in seconds if not offers[offer].makes_way]
            for offer, lease in lease_seconds(ledger, staying):
                offers[offer].leases.append(lease)
        share_state.catch_up.save(ledger)

    def _reply(self, answer: _Answer, steps: Counter[str]) -> SyncReply:
        assignments, offered = self._assignments(answer, steps), answer.call.resource
        reply: SyncReply = {
            "jobs": assignments,
            "stop": answer.stop,
            "peek": answer.peek,
            "lease_seconds": answer.lease_seconds,
            "max_sandbox_bytes": self._settings.max_sandbox_bytes,
        }
        if answer.live:
            reply["live"] = self._live.finish(answer.live)
        if self._preemption.applies(answer.call):
            reply["wants_usage"] = True
        if answer.offer and answer.offer.awaited:
            reply["stay"] = True
        closure = self._filter.closed.get(offered.site) if offered else None
        if closure and closure.state is SiteState.DRAINING:
            reply["retire"] = str(closure)
        elif answer.makes_way:
            reply["retire"] = answer.makes_way
        return reply

    def _assignments(self, answer: _Answer, steps: Counter[str]) -> list[Assignment]:
        """`steps` has what each owner's costly jobs have taken in this batch."""
        assignments, unparsed, offered = [], [], answer.call.resource
        for lease in answer.leases:
            job = lease.job
            if steps[job.owner] > _STEPS_A_BATCH:
                # It stays open, so it is sent in a later batch.
                self._db.notifier.publish(Notification(pilots={answer.call.pilot_id}))
                continue
            isolate = offered is not None and self._filter.isolates(lease.queue, offered)
            with self._pacer.charging(job.owner) as meter:
                try:
                    if not self._descriptions.is_ready(job.root_id, job.version):
                        raise NotParsed(_UNPARSED)
                    assignments.append(made := assignment(lease, self._descriptions, offered, isolate))
                    pace(sum(len(made[part]) for part in ("arguments", "environment", "outputs", "inputs")))
                except BadInput as error:
                    self._fail(lease, error.message)
                except NotParsed:
                    unparsed.append(lease)
            if meter.steps > _COSTLY_STEPS:
                steps[job.owner] += meter.steps
                if self._pacer.delay(job.owner):
                    self._filter.paused[lease.queue.id] = job
        if unparsed:
            self._take_back(unparsed)
        return assignments

    def resume_queues(self) -> bool | float:
        """A duty of each server."""
        paused = self._filter.paused
        for queue_id, job in paused.copy().items():
            if not self._pacer.delay(job.owner) and self._descriptions.is_ready(job.root_id, job.version):
                del paused[queue_id]
                self._db.notifier.publish(Notification(waiting=True))
        return PARSING_POLL_SECONDS if paused else False

    def _take_back(self, leases: list[Lease]) -> None:
        """No pilot waits while a large JDL is parsed, as after a restart. Its queue does."""

        def take_back(ledger: Ledger) -> None:
            locked = ledger.lock(lease.job.id for lease in leases)
            for lease in leases:
                job, number = locked[lease.job.id], lease.number
                if is_open(job, number) and not end_one_of_two(
                    ledger, job, number, Outcome.RETURNED, _UNPARSED, Source.MATCH_MAKER
                ):
                    ledger.close_attempt(job, Outcome.RETURNED, _UNPARSED)
                    ledger.move(job, State.WAITING, _UNPARSED, Source.MATCH_MAKER)

        self._filter.paused.update((lease.queue.id, lease.job) for lease in leases)
        self._db.change(take_back)

    def _fail(self, lease: Lease, message: str) -> None:
        """For a subjob whose own parameter makes its JDL wrong, which no retry would mend."""

        def fail(ledger: Ledger) -> None:
            job = ledger.lock([lease.job.id])[lease.job.id]
            if is_open(job, lease.number) and not end_one_of_two(
                ledger, job, lease.number, Outcome.FAILED, message, Source.MATCH_MAKER
            ):
                ledger.close_attempt(job, Outcome.FAILED, message)
                ledger.move(job, State.FAILED, message, Source.MATCH_MAKER)
                ledger.notification.waiting = True  # the pilot's slot is still free

        self._db.change(fail)
