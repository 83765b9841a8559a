"""What is known of a job's checkpoints, and what the end of an attempt costs a job that makes them."""

from dataclasses import dataclass, replace

from dirac_wms.core.retry import Outcome, RetryDecision, Spent, after_attempt
from dirac_wms.core.spec import Retries
from dirac_wms.core.states import State

MAX_STALLS = 10
MAX_RESTARTS = 10
NO_PROGRESS = "No progress"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The first four are as in `wire.checkpoints`."""

    sha256: str
    serial: int
    content: str
    made_from: str
    size: int
    attempt: int
    version: int  # of the job's program
    seconds: float  # of work that it holds, from all attempts
    saved_at: float


@dataclass(frozen=True, slots=True)
class Saving:
    last: Checkpoint | None = None
    has_progressed: bool = False  # since the last attempt ended
    stalls: int = 0  # attempts in a row that were evicted without a new checkpoint
    restarts: int = 0  # checkpoints that were of no use to the next attempt


def after_saving_attempt(
    outcome: Outcome, spent: Spent, budget: Retries, saving: Saving
) -> tuple[RetryDecision, Saving]:
    """Progress makes up for all losses and interruptions so far, but not for the payload's own failures."""
    if saving.has_progressed:
        spent = Spent(failures=spent.failures)
        saving = replace(saving, has_progressed=False, stalls=0)
        decision = RetryDecision(State.RESCHEDULED, spent)
        if outcome in (Outcome.SUCCEEDED, Outcome.FAILED):
            decision = after_attempt(outcome, spent, budget)
    else:
        saving = replace(saving, stalls=saving.stalls + (outcome is Outcome.EVICTED))
        decision = after_attempt(outcome, spent, budget)
    if decision.state is not State.RESCHEDULED:
        return decision, saving
    if saving.stalls >= MAX_STALLS:
        cause = f"{MAX_STALLS} attempts in a row were stopped before they made a new checkpoint"
    elif saving.restarts >= MAX_RESTARTS:
        cause = f"it had to start afresh {MAX_RESTARTS} times, as its history shows"
    else:
        return decision, saving
    return RetryDecision(State.FAILED, decision.spent, f". {NO_PROGRESS}: {cause}"), Saving(saving.last)
