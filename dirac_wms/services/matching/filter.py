"""The one filter that decides whether a queue's jobs may run on a resource, and says why not."""

from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
import sqlalchemy as sa

from dirac_wms.core.spec import Needs
from dirac_wms.db.counters import counter_subquery
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables.policy_tables import strikes
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching import trust
from dirac_wms.services.matching.cpu_time import TimeHints
from dirac_wms.services.matching.expressions import PENDING, Evaluator, FilterVerdict, Moment
from dirac_wms.services.matching.node_forecast import memory_wanted_mb, pilot_for
from dirac_wms.services.matching.refusals import Refusal, RefusalKind, lack_of_nodes, misplacements, shortages
from dirac_wms.services.matching.resources import Resource, Room, account_name
from dirac_wms.services.matching.rules import Policy, Rules
from dirac_wms.services.matching.sites import Closure, closed_sites
from dirac_wms.wire.checkpoints import saving_seconds

_MOST = 200_000
_FITS = FilterVerdict()


__all__ = ["Filter", "jobs_that_fit", "take"]

_PULSE = sa.select(counter_subquery("policy"), sa.select(strikes.c.job_id).limit(1).scalar_subquery())
_OF_NODES = (
    RefusalKind.REQUIREMENTS,
    RefusalKind.START,
    RefusalKind.PREEMPT,
    RefusalKind.PLATFORM,
    RefusalKind.ISOLATION,
)
_PASSING = (
    RefusalKind.CLOSED,
    RefusalKind.QUARANTINE,
    RefusalKind.AVOIDED,
    RefusalKind.URL,
    RefusalKind.TIME,
    RefusalKind.PARSING,
)
_PARSING = Refusal(RefusalKind.PARSING, "the server is reading the JDL of its next job")
# A pilot with over this many times the usual memory is kept for the jobs that need more than the usual.
_LARGE_MEMORY_FACTOR = 4
_SORTING = Refusal(
    RefusalKind.SORTING, "it is being sorted again, for a policy that reads more of its attributes"
)


class Verdicts:
    """Caches verdicts, at about 40 bytes each. Each node is a resource, so nearly every match may add one.

    Threads can share it: all that a race can lose is a verdict, which is then reached again.
    """

    def __init__(self) -> None:
        self._by_queue: dict[Queue, dict[Resource, FilterVerdict]] = {}
        self._count = 0

    def get(self, queue: Queue, resource: Resource) -> FilterVerdict | None:
        known = self._by_queue.get(queue)
        return known.get(resource) if known else None

    def put(self, queue: Queue, resource: Resource, verdict: FilterVerdict) -> FilterVerdict:
        if self._count >= _MOST:
            self._by_queue, self._count = {}, 0
        self._count += 1
        self._by_queue.setdefault(queue, {})[resource] = _FITS if verdict == _FITS else verdict
        return verdict


def take(needs: Needs, room: Room, jobs: int = 1) -> None:
    room.cores -= jobs * needs.cores
    room.memory_mb -= jobs * needs.memory_mb
    room.disk_mb -= jobs * needs.disk_mb
    room.gpus -= jobs * needs.gpus


def jobs_that_fit(needs: Needs, room: Room) -> int:
    pairs = (needs.memory_mb, room.memory_mb), (needs.disk_mb, room.disk_mb), (needs.gpus, room.gpus)
    return int(min([room.cores / needs.cores, *(free / wanted for wanted, free in pairs if wanted)])) or 1


class Filter:
    def __init__(self, ignore_placement: bool, announce: Callable[[], None]) -> None:
        """It calls `announce` when an expression that a refusal was waiting for has been evaluated."""
        self._ignore_placement = ignore_placement
        self._verdicts = Verdicts()
        self.evaluator = Evaluator(announce)
        # Queues that wait for a JDL to be parsed, or for their owner's share of time to expand large jobs.
        # By id, the owner and the submission.
        self.paused: dict[int, Job] = {}
        # Attributes of jobs that pilots' own policies read, and that are yet to be listed in the database.
        self.unlisted_names: set[str] = set()
        self.closed: dict[str, Closure] = {}
        self.rules = Rules()
        self.any_strikes = False
        self.hints = TimeHints(self._could_take)
        self.now = 0.0

    def refresh(self, tx: Transaction) -> None:
        """Rereads the rules. Call it before matching, and before the transaction changes any rule."""
        self.closed, self.now = closed_sites(tx), tx.now
        self.hints.prepare(tx)
        version, strike = tx.row(_PULSE)
        self.any_strikes = strike is not None
        if version > self.rules.version:
            old, self.rules = self.rules, Rules.load(tx, version)
            if (old.values, old.names) != (self.rules.values, self.rules.names):
                # A new one, since another thread may be about to store a verdict of the old rules.
                self._verdicts = Verdicts()

    def refusal(
        self, queue: Queue, resource: Resource, room: Room, with_data: bool = True
    ) -> Refusal | Literal[""]:
        """Empty if a job of this queue may start in `room` on this resource."""
        if resource.sizing:
            resource = pilot_for(queue.needs, resource)
            room = resource.total
        for refusal in self._passing_refusals(queue, resource, room, with_data):
            return refusal
        refusals = self._verdict(queue, resource, room).refusals
        return refusals[0] if refusals else ""

    def explain(self, queue: Queue, resource: Resource, room: Room) -> list[Refusal]:
        """Every refusal, with the clause that fails and both sides' values. The first is `refusal`'s."""
        if resource.sizing:
            resource = pilot_for(queue.needs, resource)
            room = resource.total
        verdict = self._judge(queue, resource, room, in_detail=True)
        return [*self._passing_refusals(queue, resource, room, True), *verdict.refusals]

    def rules_out(self, queue: Queue, resource: Resource) -> bool:
        """Whether `refusal` refuses in any room and at any time, while `rules` is the same object."""
        passing = self._passing_refusals(queue, resource, resource.total, True)
        if any(each.kind not in _PASSING for each in passing):
            return True
        verdict = self._verdict(queue, resource, resource.total)
        return bool(verdict.refusals) and not verdict.volatile

    def is_worth_a_scout(self, queue: Queue, resource: Resource) -> bool:
        """Whether to send a pilot to find out: the jobs lack only values that no pilot has reported yet."""
        resource = pilot_for(queue.needs, resource)
        if not resource.unseen or any(self._passing_refusals(queue, resource, resource.total, True)):
            return False
        refusals = self._verdict(queue, resource, resource.total).refusals
        return bool(refusals) and all(refusal.uncertain for refusal in refusals)

    def rank(self, queue: Queue, resource: Resource) -> float:
        return self._verdict(queue, resource, resource.total).rank

    def isolates(self, queue: Queue, resource: Resource) -> bool:
        return trust.must_confine(queue.owner, resource, self.rules.policy(resource, queue.group))

    def credential_refusal(self, queue: Queue, resource: Resource | None) -> str:
        """Asked at each delivery, since the rules may have changed since the job was matched."""
        if resource is None:
            return "its pilot has not described its node"
        policy = self.rules.policy(resource, queue.group)
        return next(trust.credential_refusals(queue, resource, policy), "")

    def is_on_probation(self, resource: Resource) -> bool:
        """A quarantined node whose time has come gets one job."""
        return resource.node in self.rules.quarantined

    def _passing_refusals(
        self, queue: Queue, resource: Resource, room: Room, with_data: bool
    ) -> Iterator[Refusal]:
        """Those that are cheap, or that can change while the rules stay the same."""
        needs = queue.needs
        if reason := self.rules.barred.get(queue.owner):
            yield Refusal(RefusalKind.BAN, reason)
        if queue.id in self.paused:
            yield _PARSING
        if resource.site in self.closed:
            yield Refusal(RefusalKind.CLOSED, str(self.closed[resource.site]))
        if row := self.rules.quarantined.get(resource.node):
            if self.now < row.probe_at:
                yield Refusal(
                    RefusalKind.QUARANTINE,
                    f"the node is quarantined until {iso_time(row.probe_at)}: {row.reason}",
                )
            elif room.cores < resource.total.cores:
                yield Refusal(RefusalKind.QUARANTINE, "the node is quarantined, and is being probed")
        if self.rules.quarantined and resource.node:
            row = self.rules.quarantined.get(account_name(resource.node, queue.owner))
            if row and self.now < row.probe_at:
                until = iso_time(row.probe_at)
                yield Refusal(
                    RefusalKind.QUARANTINE, f"the node is closed to {queue.owner} until {until}: {row.reason}"
                )
        if needs.avoid and needs.avoid == resource.node and self.now < needs.avoid_until:
            yield Refusal(RefusalKind.AVOIDED, "this node failed its last attempt, so other nodes go first")
        for ce_name, origin in needs.unreachable:
            if ce_name == resource.ce_name and self.now < needs.unreachable_until:
                until = iso_time(needs.unreachable_until)
                yield Refusal(
                    RefusalKind.URL,
                    f"it couldn't fetch the job's input from {origin}, and is avoided until {until}",
                )
        if resource.shape.owners is not None and queue.owner not in resource.shape.owners:
            yield Refusal(RefusalKind.ACCOUNT, f"the CE has no local account for {queue.owner}")
        for refused in resource.shape.refusals:
            asked = (queue.owner, needs.cores, needs.memory_mb, needs.disk_mb, needs.gpus, needs.wall_seconds)
            if asked == msgspec.structs.astuple(refused)[:-1]:
                yield Refusal(
                    RefusalKind.BATCH, f"the CE's batch system has just refused such a job ({refused.reason})"
                )
        if resource.size_refusal:
            pilot = f"a pilot of {resource.shape.size}"
            yield Refusal(
                RefusalKind.BATCH, f"its batch system won't start {pilot} ({resource.size_refusal})"
            )
        if needs.node_groups and (reason := lack_of_nodes(needs.node_groups, resource.shape)):
            yield Refusal(RefusalKind.NODES, reason)
        for elements in needs.storage if with_data else ():
            if resource.storage.isdisjoint(elements):
                yield Refusal(
                    RefusalKind.DATA, f"its input data is on {' and '.join(elements)}, and none is close"
                )
        yield from shortages(needs, room)
        if needs.checkpoints and room.seconds < 2 * saving_seconds(resource.life_seconds):
            yield Refusal(RefusalKind.TIME, "the pilot is too near its end for work up to a checkpoint")
        if needs.expected_seconds and (refusal := self.hints.refusal(queue, resource, room)):
            yield refusal

    def _could_take(self, queue: Queue, ce: Resource) -> bool:
        return not self.refusal(queue, ce, ce.total) or self.is_worth_a_scout(queue, ce)

    def _verdict(self, queue: Queue, resource: Resource, room: Room) -> FilterVerdict:
        verdicts = self._verdicts
        if verdict := verdicts.get(queue, resource):
            return verdict
        if not resource.alternatives and self.evaluator.late_request(queue, resource):
            return PENDING
        verdict = self._judge(queue, resource, room, in_detail=False)
        return verdict if verdict.volatile else verdicts.put(queue, resource, verdict)

    def _judge(self, queue: Queue, resource: Resource, room: Room, in_detail: bool) -> FilterVerdict:
        verdict = self._judge_node(queue, resource, room, in_detail)
        if resource.alternatives and verdict.refusals and verdict.refusals[0].kind in _OF_NODES:
            volatile = verdict.volatile
            for other in resource.alternatives:
                second = self._verdict(queue, other, room)
                volatile |= second.volatile
                if not second.refusals:
                    return second._replace(volatile=volatile)
                if second.refusals[0].kind is RefusalKind.EVALUATING:
                    verdict = second
            return verdict._replace(volatile=volatile)
        return verdict

    def _judge_node(self, queue: Queue, resource: Resource, room: Room, in_detail: bool) -> FilterVerdict:
        needs, rules = queue.needs, self.rules
        policy = rules.policy(resource, queue.group)
        unsafe = tuple(trust.refusals(queue, resource, policy))
        if self._ignore_placement:
            return FilterVerdict(unsafe)
        plain = (*_objections(queue, resource, policy), *unsafe, *misplacements(needs, resource))
        if (plain and not in_detail) or not (
            needs.requirements or needs.rank or policy.starts or policy.preempts
        ):
            return FilterVerdict(plain)
        if needs.policy_names < rules.names_needed(policy):
            self.unlisted_names |= policy.names.difference(rules.names)
            return FilterVerdict((*plain, _SORTING), volatile=True)
        verdict = self.evaluator.verdict(queue, resource, policy, Moment(self.now, room.seconds), in_detail)
        return verdict._replace(refusals=plain + verdict.refusals) if plain else verdict


def _objections(queue: Queue, resource: Resource, policy: Policy) -> Iterator[Refusal]:
    if queue.owner in policy.banned:
        yield Refusal(RefusalKind.BAN, f"{queue.owner} is banned there")
    if resource.shape.asked.gpus and not queue.needs.gpus and resource.shape.follows("gpus"):
        # Or other jobs would keep it, and its GPUs, from the site's users for all of its life.
        yield Refusal(RefusalKind.GPUS, "the pilot was sent for jobs that need a GPU")
    elif (
        (sizing := resource.shape.sizing)
        and (size := resource.shape.size)
        and resource.shape.follows("memory_mb")
    ):
        is_large = size.memory_mb > _LARGE_MEMORY_FACTOR * size.cores * sizing.core_memory_mb
        if is_large and memory_wanted_mb(queue.needs) <= queue.needs.cores * sizing.core_memory_mb:
            # Likewise.
            yield Refusal(RefusalKind.MEMORY, "the pilot was sent for jobs that need much memory")
    if queue.needs.checkpoints and resource.shape.mode == "direct":
        yield Refusal(RefusalKind.CHECKPOINTS, "the CE is in direct mode, where no checkpoint is saved")
    if queue.needs.pilot_level > resource.pilot_level:
        yield Refusal(
            RefusalKind.OLD_PILOT, "its pilot is too old for what this job asks: upgrade the site's agent"
        )
    if queue.needs.container and resource.attributes.get("HasApptainer") is not True:
        if resource.unseen and "HasApptainer" not in resource.attributes:
            yield Refusal(
                RefusalKind.CONTAINER, "needs Apptainer, and no pilot has looked for it there yet", True
            )
        else:
            yield Refusal(RefusalKind.CONTAINER, "needs Apptainer for its Container, and there is none")
