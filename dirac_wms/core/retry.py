"""What becomes of a job when one of its attempts ends."""

from enum import StrEnum
from typing import NamedTuple

from dirac_wms.core.spec import Retries
from dirac_wms.core.states import State

# Attempts that spend neither kind of retry still count, so that no job is retried for ever.
MAX_INTERRUPTIONS = 200
MAX_BACKOFF_SECONDS = 600.0
_LONGEST_REFUSAL_SECONDS = 7200.0
# With MAX_INTERRUPTIONS, a job outlasts an outage of four days.
_LONGEST_OUTAGE_PAUSE_SECONDS = 1800.0


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # the payload's fault
    LOST = "lost"  # work had begun, and the infrastructure failed
    ABANDONED = "abandoned"  # the pilot vanished before it began
    EVICTED = "evicted"  # a drain, a signal or the site's policy
    UNFIT = "unfit"  # the node's fault: it couldn't start the job, or it is quarantined
    OUTGROWN = "outgrown"  # stopped for memory or time, and retried with more
    RETURNED = "returned"  # handed back unstarted
    REFUSED = "refused"  # a CE in direct mode could not start it
    UNAVAILABLE = "unavailable"  # storage could not give its input or take its output, for now
    STOPPED = "stopped"  # killed, held or modified on request, or a second attempt that was taken back
    OVERTAKEN = "overtaken"  # the other of two attempts finished first


# The attempts whose output can be published: the pilot's own final report closed them.
ACCEPTED = frozenset({Outcome.SUCCEEDED, Outcome.FAILED})


class Spent(NamedTuple):
    failures: int = 0
    losses: int = 0
    interruptions: int = 0


class RetryDecision(NamedTuple):
    state: State
    spent: Spent
    note: str = ""  # follows the cause in MinorStatus


def after_attempt(outcome: Outcome, spent: Spent, budget: Retries) -> RetryDecision:
    if outcome is Outcome.SUCCEEDED:
        return RetryDecision(State.OUTPUTREADY, spent)
    if outcome is Outcome.FAILED:
        spent = spent._replace(failures=spent.failures + 1)
        return RetryDecision(State.RESCHEDULED if spent.failures <= budget.payload else State.FAILED, spent)
    if outcome is Outcome.LOST:
        spent = spent._replace(losses=spent.losses + 1)
        if spent.losses > budget.shallow:
            return RetryDecision(State.FAILED, spent, f" (ShallowRetryCount of {budget.shallow} is used up)")
        return RetryDecision(State.RESCHEDULED, spent)
    spent = spent._replace(interruptions=spent.interruptions + 1)
    if spent.interruptions > MAX_INTERRUPTIONS:
        return RetryDecision(State.FAILED, spent, f" (interrupted more than {MAX_INTERRUPTIONS} times)")
    return RetryDecision(State.WAITING if outcome is Outcome.RETURNED else State.RESCHEDULED, spent)


def backoff_seconds(spent: Spent, first_seconds: float) -> float:
    """The pause before a retry. Each failure or loss doubles it, but an interruption doesn't."""
    doublings = min(max(spent.failures + spent.losses - 1, 0), 30)
    return min(first_seconds * (1 << doublings), MAX_BACKOFF_SECONDS)


def refusal_seconds(spent: Spent, pause_seconds: float) -> float:
    """Outlasts the CE's own pause, so that the job which the CE tries next is another."""
    return min((pause_seconds + 2) * (1 << min(spent.interruptions, 30)), _LONGEST_REFUSAL_SECONDS)


def outage_seconds(spent: Spent) -> float:
    """The pause after storage was unavailable. Only another attempt can tell that it is back."""
    return min(refusal_seconds(spent, 0), _LONGEST_OUTAGE_PAUSE_SECONDS)
