"""Evaluates a queue's and a resource's expressions: here if they are sure to be cheap, else in a worker."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from dirac_wms.core.limits import EXPRESSION_BYTES, EXPRESSION_CPU_SECONDS, MB, QUANTITY
from dirac_wms.core.pacing import Budget
from dirac_wms.jdl.classads import cost
from dirac_wms.jdl.classads.matching import OWN, Outcome, Question, Terms, outcomes
from dirac_wms.jdl.names import needs_by_name
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.expression_workers import ExpressionWorkers, Request
from dirac_wms.services.matching.refusals import Refusal, RefusalKind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.matching.rules import Policy, Rule, checked_expressions
from dirac_wms.wire.messages import Usage

if TYPE_CHECKING:
    from dirac_wms.jdl.classads.evaluation import JobAd, ResourceAd

T = TypeVar("T")

_OVER_BUDGET = f"more than {EXPRESSION_CPU_SECONDS} s of CPU or {EXPRESSION_BYTES // MB} MB to evaluate"
TOO_SLOW = f"Requirements and Rank take {_OVER_BUDGET}"
# For how long a worker's answer stands if it depends on the clock or on chance.
_FRESH_SECONDS = 2
_MOST_ROUNDS = 8
_MOST_REMEMBERED = 10_000
# Even cheap expressions add up, if an owner has thousands that differ. So each owner has CPU seconds for them
# in the server: at once, and for each second that passes. What asking a worker would cost anyway is free.
_BURST_SECONDS, _SHARE, _FREE_SECONDS = 0.3, 0.1, 0.0002
# What one of them seems to take beyond this is the garbage collector's.
_MOST_SECONDS = 0.01

# Ads are shared between threads, and their clocks are set for each evaluation.
_LOCK = threading.Lock()


class Moment(NamedTuple):
    now: float
    seconds_left: float


class FilterVerdict(NamedTuple):
    refusals: tuple[Refusal, ...] = ()
    rank: float = 0
    volatile: bool = False


PENDING = FilterVerdict(
    (Refusal(RefusalKind.EVALUATING, "its expressions are being evaluated"),), volatile=True
)


class _Asked(threading.local):
    requests: dict[Request, Resource] | None = None


class Evaluator:
    def __init__(self, announce: Callable[[], None]) -> None:
        """`announce` is called when workers have answered."""
        self._budgets = defaultdict[str, Budget](lambda: Budget(_BURST_SECONDS, _SHARE, _BURST_SECONDS))
        self._workers = ExpressionWorkers(announce)
        self.close = self._workers.close
        # Each with the monotonic time of its coming.
        self._answers: Cache[Hashable, tuple[Outcome, float]] = Cache(100_000)
        self._asked = _Asked()
        self._last: dict[tuple[Queue, Resource], Request] = {}
        # By id, the queues whose own expressions were stopped. They match nothing until they are emptied.
        self.slow_queues: set[int] = set()

    def verdict(
        self, queue: Queue, resource: Resource, policy: Policy, moment: Moment, in_detail: bool = False
    ) -> FilterVerdict:
        """Never waits. With `in_detail`, a refusal names the clause that fails and the values it read."""
        key = (queue, resource, policy, in_detail)
        passing_key = (*key, int(_bounded(moment.seconds_left)))
        if queue.id not in self.slow_queues and self._is_open(passing_key, resource):
            return PENDING
        rules = (*policy.starts, *policy.preempts)
        texts = tuple((rule.condition.text, n < len(policy.starts)) for n, rule in enumerate(rules))
        terms = Terms(texts, _clock(resource, moment), None, in_detail, resource.unseen)
        reads_the_clock = any(rule.condition.volatile for rule in rules)

        def keep(outcome: Outcome) -> None:
            stands = outcome.stopped_at is not None or not (outcome.volatile or reads_the_clock)
            self._answers.put(key if stands else passing_key, (outcome, time.monotonic()))
            if outcome.stopped_at == OWN and queue.id:
                self.slow_queues.add(queue.id)

        if queue.id in self.slow_queues:
            outcome: Outcome | None = Outcome(stopped_at=OWN)
        elif answer := self._answers.get(key) or _if_fresh(self._answers.get(passing_key)):
            outcome = answer[0]
        else:
            outcome = self._evaluate(passing_key, queue, resource, terms, keep)
        if outcome is None:
            return PENDING
        if outcome.stopped_at == OWN:
            self.slow_queues.update(filter(None, [queue.id]))
            return FilterVerdict((Refusal(RefusalKind.SLOW, TOO_SLOW),), volatile=True)
        refusals = tuple(_refusals(outcome, rules, len(policy.starts)))
        return FilterVerdict(refusals, outcome.rank, outcome.volatile or reads_the_clock)

    def late_request(self, queue: Queue, resource: Resource) -> Request | None:
        """The open one for their verdict, if it may take long. Thousands can be, so this is quick."""
        request = self._last.get((queue, resource))
        if not request or request.is_prompt or request.done.is_set():
            return None
        self._note(request, resource)
        return request

    def preempting_rule(
        self, queue: Queue, resource: Resource, policy: Policy, moment: Moment, usage: Usage
    ) -> Rule | None:
        """The first PREEMPT that is true of a running job, or that the job makes too costly to evaluate.

        A worker's answer is about the usage that was given the time before.
        """
        memory_mb, cpu, wall = (
            _bounded(usage[name]) for name in ("memory_mb", "cpu_seconds", "wall_seconds")
        )
        measured = {
            "ImageSize": int(memory_mb * 1024),
            "MemoryUsage": int(memory_mb),
            "RemoteUserCpu": int(cpu),
            "RemoteWallClockTime": int(wall),
            "JobCurrentStartDate": int(moment.now - wall),
        }
        texts = tuple((rule.condition.text, False) for rule in policy.preempts)
        key = (usage["job"], usage["attempt"], texts)

        def keep(outcome: Outcome) -> None:
            self._answers.put(key, (outcome, time.monotonic()))

        earlier = self._answers.get(key)
        terms = Terms(texts, _clock(resource, moment), measured)
        outcome = self._evaluate(key, queue, resource, terms, keep) or (earlier[0] if earlier else Outcome())
        position = outcome.failures[0].rule if outcome.failures else outcome.stopped_at
        return None if position is None or position == OWN else policy.preempts[position]

    @contextlib.contextmanager
    def noting(self) -> Iterator[dict[Request, Resource]]:
        """Gathers the questions that this thread is left without an answer to."""
        outer, self._asked.requests = self._asked.requests, {}
        try:
            yield self._asked.requests
        finally:
            self._asked.requests = outer

    def settled(self, work: Callable[[], T], seconds: float, prompt_only: bool = False) -> T:
        """Repeats `work` until it lacks no answer, for at most so long. Call it with no lock held."""
        deadline = time.monotonic() + seconds
        for _ in range(_MOST_ROUNDS):
            with self.noting() as asked:
                result = work()
            awaited = [request for request in asked if request.is_prompt or not prompt_only]
            if not awaited or not all(each.done.wait(deadline - time.monotonic()) for each in awaited):
                break
        return result

    def _evaluate(
        self, key: Hashable, queue: Queue, resource: Resource, terms: Terms, keep: Callable[[Outcome], None]
    ) -> Outcome | None:
        """None if a worker is to do it, who gives `keep` the outcome."""
        is_prompt = self._budgets[queue.owner].left() > 0 and _has_small_ad(queue)
        if is_prompt and (outcome := self._if_cheap(queue, resource, terms)):
            return outcome
        if self._workers.has_room(queue.owner):
            texts = _expression_texts(resource)
            question = Question(queue.needs, queue.owner, queue.group, resource.attributes, texts, terms)
            request = self._workers.ask(Request(key, question, queue, keep, is_prompt))
            self._note(request, resource)
            if terms.usage is None and not terms.in_detail:
                self._last = self._last if len(self._last) < _MOST_REMEMBERED else {}
                self._last[queue, resource] = request
        return None

    def _is_open(self, key: Hashable, resource: Resource) -> bool:
        if request := self._workers.find(key):
            self._note(request, resource)
        return request is not None

    def _note(self, request: Request, resource: Resource) -> None:
        if self._asked.requests is not None:
            self._asked.requests[request] = resource

    def _if_cheap(self, queue: Queue, resource: Resource, terms: Terms) -> Outcome | None:
        machine, started = _resource_ad(resource), time.thread_time()
        job, outcome = _job_ad(queue, terms.usage is not None), None
        own = () if terms.usage is not None else ("my.Requirements", "my.Rank")
        if cost.is_small(job.texts, machine.texts, own) and all(
            cost.is_small(machine.texts, job.texts, [text]) for text, _ in terms.rules
        ):
            with _LOCK:
                (outcome,) = deque(outcomes(job, machine, queue.needs.requirements, terms), maxlen=1)
        if (seconds := time.thread_time() - started - _FREE_SECONDS) > 0:
            self._budgets[queue.owner].spend(min(seconds, _MOST_SECONDS))
        return outcome


def _if_fresh(answer: tuple[Outcome, float] | None) -> tuple[Outcome, float] | None:
    return answer if answer and time.monotonic() < answer[1] + _FRESH_SECONDS else None


def _refusals(outcome: Outcome, rules: tuple[Rule, ...], starts: int) -> Iterator[Refusal]:
    for position, lacks_names, detail in outcome.failures:
        if position == OWN:
            kind, reason = RefusalKind.REQUIREMENTS, "Requirements is not true"
        elif position < starts:
            kind, reason = RefusalKind.START, f"{rules[position].label} is not true"
        else:
            kind, reason = RefusalKind.PREEMPT, f"{rules[position].label} would evict it"
        yield Refusal(kind, f"{reason}: {detail}" if detail else reason, lacks_names)
    if (stopped := outcome.stopped_at) is not None:
        yield Refusal(
            RefusalKind.START if stopped < starts else RefusalKind.PREEMPT,
            f"{rules[stopped].label} takes {_OVER_BUDGET}",
        )


def _bounded(value: float) -> float:
    return min(max(value, 0), QUANTITY)


def _clock(resource: Resource, moment: Moment) -> dict[str, int]:
    """By the database's clock, so that a worker's wrong one does no harm."""
    to_die = int(moment.now + _bounded(moment.seconds_left))
    job_seconds = resource.attributes.get("GLIDEIN_Job_Max_Time", 0)
    to_retire = to_die - (int(_bounded(job_seconds)) if isinstance(job_seconds, int | float) else 0)
    return {"MyCurrentTime": int(moment.now), "GLIDEIN_ToDie": to_die, "GLIDEIN_ToRetire": to_retire}


@lru_cache(maxsize=20_000)
def _has_small_ad(queue: Queue) -> bool:
    """Whether the ad is cheap to make, whatever it costs to evaluate."""
    values = needs_by_name(queue.needs).values()
    lists = (*(value for value in values if isinstance(value, tuple)), *queue.needs.attributes)
    texts = [value for value in values if isinstance(value, str)]
    return sum(len(text) + 4 for some in (texts, *lists) for text in some) <= cost.SMALL


# The ClassAd library is loaded when the first expression is met, which keeps the server's start short.
@lru_cache(maxsize=40_000)
def _job_ad(queue: Queue, is_running: bool) -> "JobAd":
    from dirac_wms.jdl.classads.evaluation import job_ad

    return job_ad(queue.needs, {"Owner": queue.owner, "OwnerGroup": queue.group})


def _expression_texts(resource: Resource) -> dict[str, str]:
    return {name: each.text for name, each in checked_expressions(resource.expressions).items()}


@lru_cache(maxsize=20_000)
def _resource_ad(resource: Resource) -> "ResourceAd":
    from dirac_wms.jdl.classads.evaluation import resource_ad

    return resource_ad(resource.attributes, _expression_texts(resource))
