"""A job's second open attempt, which runs beside the one that the job's state follows.

Whichever of the two ends first is closed here, unless it has succeeded: then the other one is. Either way the
job is left with one attempt, whose number is `job.attempts`, and all else treats it as any other job.
"""

from dataclasses import replace

from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import State
from dirac_wms.services.jobdb.jobs import Job, Second
from dirac_wms.services.jobdb.ledger import Ledger, Source

# It names no attempt, so that accounting counts all such waste under one cause.
OVERTAKEN = "Another attempt of the job finished first"
_DOING = {
    State.QUEUED: "is about to start",
    State.RUNNING: "is running",
    State.SUSPENDED: "is suspended",
    State.DONE: "is storing its output",
}


def is_second(job: Job, number: int) -> bool:
    return (second := job.second) is not None and second.number == number


def state_of(job: Job, number: int) -> State:
    """Of one of its open attempts."""
    return second.state if (second := job.second) and second.number == number else job.state


def shown_status(job: Job) -> str:
    """Its MinorStatus, with a word on its second attempt."""
    if not (second := job.second):
        return job.minor_status
    doing = _DOING[second.state]
    return f"{job.minor_status}. A second attempt, number {second.number}, {doing} at {second.site}"


def begin_second(ledger: Ledger, job: Job, ce_name: str, text: str) -> int:
    """Returns its number. The caller adds its row of `attempts`."""
    number = job.numbered = job.last_attempt + 1
    job.second = Second(number, ce_name, State.QUEUED)
    ledger.remark(job, text, Source.MATCH_MAKER, number)
    return number


def advance_second(ledger: Ledger, job: Job, done: bool) -> None:
    """Its pilot says that the payload has started, or has exited."""
    assert job.second
    number = job.second.number
    if job.second.state is State.QUEUED:
        ledger.start_second(job, number)
        job.second = replace(job.second, state=State.RUNNING)
        ledger.remark(job, "The second attempt's payload is running", Source.PILOT, number)
    if done and job.second.state is not State.DONE:
        job.second = replace(job.second, state=State.DONE)
        ledger.remark(job, "The second attempt is storing its output", Source.PILOT, number)


def switch_second(ledger: Ledger, job: Job, target: State, reason: str, source: Source) -> None:
    """Suspends or resumes it with its job. One that hasn't started is taken back."""
    if (second := job.second) and second.state is State.QUEUED:
        end_one_of_two(ledger, job, second.number, Outcome.STOPPED, reason, source)
    elif second and second.state is not State.DONE:
        job.second = replace(second, state=target)


def end_one_of_two(
    ledger: Ledger, job: Job, number: int, outcome: Outcome, message: str, source: Source
) -> bool:
    """Closes this open attempt, spends no retry, and lets the other go on. False if there is no other."""
    if not (second := job.second):
        return False
    job.second = None
    ledger.close_one_of_two(job, number, outcome, message)
    ledger.remark(job, f"Attempt {number} has ended: {message}", source, number)
    if number != second.number:
        job.attempts, job.site = second.number, second.site
        job.application_status = second.application_status
        text = f"Attempt {second.number} has taken over, and {_DOING[second.state]}"
        if second.state is job.state:
            ledger.note(job, text, source)
        else:
            ledger.move(job, second.state, text, source)
    return True


def overtake_the_other(ledger: Ledger, job: Job, winner: int) -> None:
    """Leaves the job with this open attempt alone."""
    if second := job.second:
        loser = job.attempts if winner == second.number else second.number
        end_one_of_two(ledger, job, loser, Outcome.OVERTAKEN, OVERTAKEN, Source.MATCH_MAKER)
