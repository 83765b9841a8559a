"""Why the jobs of one grid queue wait."""

from collections.abc import Callable
from functools import cache, cached_property

from dirac_wms.core.spec import Needs
from dirac_wms.db.database import Transaction
from dirac_wms.services.data.replica_manager import COPYING
from dirac_wms.services.jobdb.ledger import SELECT_JOBS
from dirac_wms.services.jobdb.queues import Queue, QueueKey
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.refusals import RefusalKind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.scheduling.limits import Allowance, Limit, Load
from dirac_wms.services.scheduling.reservations import Reservation, allowance_for, load_reservations
from dirac_wms.services.scheduling.share_state import ShareState
from dirac_wms.services.why.ce_verdicts import (
    CeVerdict,
    Prospect,
    fits,
    limit_reason,
    prospects,
    site_record,
    verdicts,
)
from dirac_wms.services.why.position import Ahead, jobs_ahead
from dirac_wms.services.why.records import Cause, Wait, cause
from dirac_wms.services.why.remedies import limit_command, modify_command, smallest_change

# How many questions to the filter it may take to tell which other queues want the same CEs.
_RIVAL_QUESTIONS = 3000
_TOP_PRIORITY = 10
_ADVICE = {
    RefusalKind.CLOSED: "An operator can open the site again with `sites allow`.",
    RefusalKind.BATCH: "The agent tries again from time to time. Ask for less, or ask the site.",
    RefusalKind.URL: "`history` has the cause. A file in the catalogue, named with LFN:, reaches every site.",
    RefusalKind.BAN: "Only the site or an operator can lift the ban.",
    RefusalKind.ACCOUNT: "The site must map the owner to a local account.",
    RefusalKind.ISOLATION: "The site decides who is confined, and `doctor` shows it what its workers can do.",
    RefusalKind.CREDENTIAL: (
        "A site can read it. Name those that you trust, or an operator can for all users."
    ),
    RefusalKind.DATA: (
        "The data is copied by itself once such a CE has room, and `data replicate` does it now."
    ),
    RefusalKind.START: "`policy` shows the rule. Change what it reads of the job, or ask an operator.",
    RefusalKind.PREEMPT: "`policy` shows the rule. Change what it reads of the job, or ask an operator.",
    RefusalKind.FILE_SYSTEM: "A site must declare it under `shared_file_systems`.",
    RefusalKind.CHECKPOINTS: "It needs a CE that runs pilots.",
    RefusalKind.OLD_PILOT: "The site must upgrade its agent.",
    RefusalKind.SLOW: "Simplify them with `modify`, and `release` the job.",
    RefusalKind.EVALUATING: "That needs nothing from you. It takes longer while others of yours are costly.",
    RefusalKind.PARSING: "That takes a moment, and needs nothing from you.",
    RefusalKind.SORTING: "That takes a moment, and needs nothing from you.",
}


class QueueExplainer:
    """For the length of one read."""

    def __init__(
        self, tx: Transaction, share_state: ShareState, match: Filter, queue_assigner: QueueAssigner
    ) -> None:
        self.tx = tx
        self.share_state = share_state
        self._match = match
        self._queue_assigner = queue_assigner
        self._allowances: dict[int, Allowance] = {}

    @cached_property
    def _known(self) -> list[Prospect]:
        self._match.refresh(self.tx)
        return prospects(self.tx)

    @cached_property
    def _reserved(self) -> list[Reservation]:
        return load_reservations(self.tx)

    def _allowance(self, queue: Queue) -> Allowance:
        if queue.id not in self._allowances:
            self._allowances[queue.id] = allowance_for(queue, self.share_state, self._reserved)
        return self._allowances[queue.id]

    def trial(self, owner: str, group: str, needs: Needs) -> Queue:
        return self._queue_assigner.trial_queue(QueueKey(owner, group, needs))

    def gist(self, queue: Queue) -> object:
        """Equal for queues that wait for the same cause, and cheap."""
        found = verdicts(self._match, self._allowance(queue), queue, self._known, in_detail=False)
        if not found or any(verdict.is_eligible for verdict in found):
            return None
        nearest = min(found, key=lambda verdict: verdict.distance)
        return nearest.refusals[0].kind if nearest.refusals else nearest.limits[0]

    def explain(self, queue: Queue, jobs: int, job_id: int, modify_id: int) -> Cause:
        """`job_id` is the first of them. Both ids are 0 for a file."""
        found = verdicts(self._match, self._allowance(queue), queue, self._known, in_detail=True)
        found.sort(key=lambda verdict: (not verdict.is_eligible, verdict.distance))
        made = cause(Wait.NO_SITE, "No agent has registered a site yet", jobs, job_id)
        made["Sites"] = [site_record(verdict, self._allowance(queue), queue) for verdict in found]
        if not found:
            made["Help"] = "Start one with `dirac-wms agent`."
        elif found[0].is_eligible:
            self._in_line(made, queue, [each.prospect for each in found if each.is_eligible])
        else:
            self._refused(made, queue, found)
        if "Changes" in made and modify_id:
            made["Command"] = modify_command(modify_id, made["Changes"])
        return made

    def _refused(self, made: Cause, queue: Queue, found: list[CeVerdict]) -> None:
        nearest = found[0]
        ce = nearest.prospect.next_pilot
        if not nearest.refusals:
            limit, allowance = nearest.limits[0], self._allowance(queue)
            made["Kind"] = Wait.LIMIT.value
            made["Reason"] = f"It fits {ce.ce_name}, but {limit_reason(allowance, limit, queue)}"
            waiter = next((each for each in self._reserved if each.queue_id == queue.id), None)
            if not limit.holds(Load(1, queue.needs.cores)):
                made["Help"] = "It can't start under this limit."
            elif waiter and made["JobID"] == self.share_state.backlogs[queue.id].oldest_job_id:
                pilot = f"pilot {waiter.pilot_id} at {waiter.site}"
                made["Help"] = f"It has had its turn, and {pilot} waits with it for those jobs to end."
            else:
                made["Help"] = "It goes on as those jobs end."
            if allowance.is_worth_a_wait(queue, ce.site):
                self._place(made, queue, lambda rival: rival.id == queue.id or self._contends(rival, limit))
            if not limit.parent_id:
                made["Help"] += " An operator can raise the limit."
                made["Command"] = limit_command(limit, *allowance.load(limit).plus(1, queue.needs.cores))
            return
        reasons = "; ".join(nearest.refusals)
        if nearest.refusals[0].kind is not RefusalKind.SLOW and self._match.is_worth_a_scout(queue, ce):
            made["Kind"] = Wait.SCOUT.value
            made["Reason"] = (
                f"It may fit {ce.ce_name}, where one pilot is sent to find out. So far: {reasons}"
            )
            return
        made["Kind"] = nearest.refusals[0].kind.value
        made["Reason"] = f"No site takes it. The nearest is {ce.ce_name}: {reasons}"
        job = self.tx.row(SELECT_JOBS, keys=[made["JobID"]]) if queue.needs.storage else None
        if job and job.minor_status.startswith(COPYING):
            made["Reason"] += f". {job.minor_status}"
        advice = [_ADVICE[each.kind] for each in nearest.refusals[:1] if each.kind in _ADVICE]

        def is_taken(needs: Needs, there: Resource) -> bool:
            return not self._match.refusal(self.trial(queue.owner, queue.group, needs), there, there.total)

        if remedy := smallest_change(queue.needs, found, is_taken):
            made["Changes"] = remedy[0]
            words = (f"{name} = {text}" if text else f"no {name}" for name, text in remedy[0].items())
            advice.append(f"With {' and '.join(words)} it would fit {remedy[1].ce_name}.")
        made["Help"] = " ".join(advice) or "No change to the job's resources or placement would help."

    def _in_line(self, made: Cause, queue: Queue, able: list[Prospect]) -> None:
        asked = [
            ce.next_pilot for ce in able[: max(_RIVAL_QUESTIONS // (len(self.share_state.backlogs) + 1), 1)]
        ]

        @cache
        def competes(rival: Queue) -> bool:
            return rival.id == queue.id or any(
                self._allowance(queue).goes_before(rival, queue, ce.site)
                and not self._match.refusal(rival, ce, ce.total)
                for ce in asked
            )

        ahead = self._place(made, queue, competes)
        kind, made["Reason"] = self._what_is_awaited(queue, able, ahead)
        made["Kind"] = kind.value
        if kind is Wait.SHARE:
            made["Help"] = "Past use fades, and an operator can change the weights with `shares set`."
        elif kind is Wait.OWN_JOBS and ahead.top_priority < _TOP_PRIORITY and made["Jobs"] == 1:
            made["Changes"] = {"Priority": str(ahead.top_priority + 1)}
            made["Help"] = f"With Priority = {ahead.top_priority + 1} it would go before them."

    def _contends(self, rival: Queue, limit: Limit) -> bool:
        """Whether it waits for the same limit's room, and could use it."""
        if rival.id not in self.share_state.waiting_under.get(limit, ()):
            return False
        there = [ce for ce in self._known if limit.site in ("", ce.next_pilot.site)]
        asked = there[: max(_RIVAL_QUESTIONS // (len(self.share_state.backlogs) + 1), 1)]
        return any(
            self._allowance(rival).is_worth_a_wait(rival, ce.next_pilot.site) and fits(self._match, rival, ce)
            for ce in asked
        )

    def _place(self, made: Cause, queue: Queue, competes: Callable[[Queue], bool]) -> Ahead:
        ahead = jobs_ahead(self.tx, self.share_state, queue, made["JobID"] if queue.id else 0, competes)
        made["Line"] = {
            "Place": 1 + ahead.own + ahead.others,
            "OwnJobsAhead": ahead.own,
            "OtherJobsAhead": ahead.others,
        }
        return ahead

    def _what_is_awaited(self, queue: Queue, able: list[Prospect], ahead: Ahead) -> tuple[Wait, str]:
        name = able[0].next_pilot.ce_name
        fitting = f"It fits {name}" + (f" and {len(able) - 1} more" if len(able) > 1 else "")
        served = [ce for ce in able if ce.is_served]
        if not served:
            return Wait.NO_AGENT, f"{fitting}, but no agent there is calling"
        stuck = [ce for ce in served if ce.stuck_as and not ce.running]
        if stuck and all(ce in stuck or ce.is_failing for ce in served):
            return Wait.PILOTS_FAILING, f"{fitting}, but its pilots can't start: {stuck[0].stuck_as}"
        if all(ce.is_failing for ce in served):
            return Wait.PILOTS_FAILING, f"{fitting}, but pilots are failing there: {served[0].failures[0]}"
        if all(map(_is_out_of_reach, served)):
            reason = served[0].next_pilot.shape.reason
            return Wait.BUSY, f"{fitting}, but no pilot can be sent there now: {reason}"
        making_room = [each for each in self._reserved if each.queue_id == queue.id]
        if ahead.own < len(making_room):
            pilot = making_room[ahead.own]
            return Wait.MAKING_ROOM, f"Pilot {pilot.pilot_id} at {pilot.site} is making room for it"
        if ahead.imbalance:
            return Wait.SHARE, f"{fitting}, but others go first: {ahead.imbalance}"
        if ahead.own:
            return Wait.OWN_JOBS, f"{fitting}, but the owner's own jobs of higher priority or age go first"
        if queued := sum(ce.queued for ce in served):
            words = next((f" ({ce.waits_for})" for ce in served if ce.waits_for), "")
            return (
                Wait.PILOTS_QUEUED,
                f"{fitting}, and is next. Pilots queued in the batch systems there: {queued}{words}",
            )
        if not any(ce.agent_is_live and ce.next_pilot.shape.available for ce in served):
            return (
                Wait.BUSY,
                f"{fitting}, and is next, but no more pilots can start there until there is room",
            )
        return Wait.NEXT, f"{fitting}, and is next for a free slot"


def _is_out_of_reach(ce: Prospect) -> bool:
    """It has no pilot and takes none, as when a token has expired. A place in line then changes nothing."""
    shape = ce.next_pilot.shape
    return shape.mode == "pilot" and bool(shape.reason) and not (shape.available or ce.running or ce.queued)
