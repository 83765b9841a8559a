"""Evaluates both sides' expressions for a queue and a resource."""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from dirac_wms.core.limits import QUANTITY
from dirac_wms.services.queues import Queue
from dirac_wms.services.refusals import Kind, Refusal
from dirac_wms.services.resources import Resource
from dirac_wms.services.rules import Policy, Rule, checked_expressions
from dirac_wms.wire.messages import Usage

if TYPE_CHECKING:
    from dirac_wms.jdl.evaluation import JobAd, ResourceAd

# The library holds the interpreter's lock while it evaluates, so a slower expression stalls everybody.
SLOW_SECONDS = 0.05
TOO_SLOW = f"Requirements and Rank take more than {SLOW_SECONDS} s to evaluate"

# Ads are shared between threads, and their clocks are set for each evaluation.
_LOCK = threading.Lock()


class Moment(NamedTuple):
    now: float
    seconds_left: float


class Verdict(NamedTuple):
    refusals: tuple[Refusal, ...] = ()
    rank: float = 0
    volatile: bool = False


def evaluate(
    queue: Queue, resource: Resource, policy: Policy, moment: Moment, in_detail: bool = False
) -> Verdict:
    """With `in_detail`, each refusal names the clause that fails and the values that it read."""
    job, machine = _job_ad(queue), _resource_ad(resource)
    refusals = []

    def refuse(kind: Kind, reason: str, text: str) -> None:
        own, other = (job, machine) if kind is Kind.REQUIREMENTS else (machine, job)
        if in_detail and kind is not Kind.SLOW:
            reason += f": {own.failing_clause(text, other, whole=kind is Kind.PREEMPT)}"
        refusals.append(Refusal(kind, reason, resource.unseen and own.lacks_names(text, other)))

    def check(rule: Rule, kind: Kind, wanted: bool) -> None:
        result = _in_time(lambda: float(machine.holds(rule.condition.text, job)))
        if result is None:
            refusals.append(Refusal(kind, f"{rule.label} takes more than {SLOW_SECONDS} s to evaluate"))
        elif result != wanted:
            refuse(
                kind,
                f"{rule.label} is not true" if wanted else f"{rule.label} would evict it",
                rule.condition.text,
            )

    with _LOCK:
        _set_clock(machine, resource, moment)
        accepts, rank = _in_time(lambda: float(job.accepts(machine))), _in_time(lambda: job.rank(machine))
        if accepts is None or rank is None:
            return Verdict((Refusal(Kind.SLOW, TOO_SLOW),))
        if not accepts:
            refuse(Kind.REQUIREMENTS, "Requirements is not true", queue.needs.requirements)
        for rule in policy.starts:
            check(rule, Kind.START, True)
        for rule in policy.preempts:
            check(rule, Kind.PREEMPT, False)
    reads_the_clock = any(rule.condition.volatile for rule in policy.starts + policy.preempts)
    return Verdict(tuple(refusals), rank, job.volatile or machine.volatile or reads_the_clock)


def preempting_rule(
    queue: Queue, resource: Resource, policy: Policy, moment: Moment, usage: Usage
) -> Rule | None:
    """The first PREEMPT that is true of a running job."""
    job, machine = _running_job_ad(queue), _resource_ad(resource)
    memory_mb, cpu, wall = (_bounded(usage[name]) for name in ("memory_mb", "cpu_seconds", "wall_seconds"))
    with _LOCK:
        _set_clock(machine, resource, moment)
        job.set(
            ImageSize=int(memory_mb * 1024),
            MemoryUsage=int(memory_mb),
            RemoteUserCpu=int(cpu),
            RemoteWallClockTime=int(wall),
            JobCurrentStartDate=int(moment.now - wall),
        )
        return next((rule for rule in policy.preempts if machine.holds(rule.condition.text, job)), None)


def _bounded(value: float) -> float:
    return min(max(value, 0), QUANTITY)


def _in_time(work: Callable[[], float]) -> float | None:
    # Twice, because one slow run may have been the garbage collector's. The exact clock costs a system call.
    for clock in (time.perf_counter, time.thread_time):
        started = clock()
        result = work()
        if clock() - started <= SLOW_SECONDS:
            return result
    return None


def _set_clock(machine: "ResourceAd", resource: Resource, moment: Moment) -> None:
    """By the database's clock, so that a worker's wrong one does no harm."""
    to_die = int(moment.now + _bounded(moment.seconds_left))
    job_seconds = resource.attributes.get("GLIDEIN_Job_Max_Time", 0)
    to_retire = to_die - (int(_bounded(job_seconds)) if isinstance(job_seconds, int | float) else 0)
    machine.set(MyCurrentTime=int(moment.now), GLIDEIN_ToDie=to_die, GLIDEIN_ToRetire=to_retire)


# The ClassAd library is loaded when the first expression is met, which keeps the server's start short.
def _new_job_ad(queue: Queue) -> "JobAd":
    from dirac_wms.jdl.evaluation import job_ad

    return job_ad(queue.needs, {"Owner": queue.owner, "OwnerGroup": queue.group})


_job_ad = lru_cache(maxsize=20_000)(_new_job_ad)
_running_job_ad = lru_cache(maxsize=20_000)(_new_job_ad)


@lru_cache(maxsize=20_000)
def _resource_ad(resource: Resource) -> "ResourceAd":
    from dirac_wms.jdl.evaluation import resource_ad

    expressions = {name: each.text for name, each in checked_expressions(resource.expressions).items()}
    return resource_ad(resource.attributes, expressions)
