"""Ends attempts, and applies the retry rules to their jobs."""

import math
from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.checkpoints import after_saving_attempt
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.retry import (
    Outcome,
    Spent,
    after_attempt,
    backoff_seconds,
    outage_seconds,
    refusal_seconds,
)
from dirac_wms.core.spec import Retries
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import attempts
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.payload_commands import Wanted, edit_orders
from dirac_wms.services.jobdb.second_attempts import end_one_of_two, is_second, state_of

OPEN_ATTEMPTS = sa.select(
    attempts.c.holder_id,
    attempts.c.job_id,
    attempts.c.number,
    attempts.c.secret,
    attempts.c.queue_id,
    attempts.c.peek,
    attempts.c.orders,
).where(attempts.c.holder_id.in_(KEYS))


def is_open(job: Job, number: int) -> bool:
    """Whether this attempt's reports still count. The job must be locked."""
    return job.state in LEASED and (job.attempts == number or is_second(job, number))


def end_attempt(
    ledger: Ledger,
    job: Job,
    outcome: Outcome,
    message: str,
    source: Source,
    settings: ServerSettings,
    pause_seconds: float = 0.0,
) -> None:
    """It ends a second attempt too. `pause_seconds` is that of the CE which refused the job."""
    ledger.close_attempt(job, outcome, message)
    if outcome is Outcome.EVICTED:
        job.learning = replace(job.learning, vacated_at=ledger.tx.now)
    spent = Spent(job.failures, job.losses, job.interruptions)
    budget = Retries(job.max_failures, job.max_losses)
    if job.learned and (saving := job.learning.saving):
        verdict, saving = after_saving_attempt(outcome, spent, budget, saving)
        job.learning = replace(job.learning, saving=saving)
    else:
        verdict = after_attempt(outcome, spent, budget)
    if verdict.state is State.FAILED and job.learning.is_superseded:
        verdict = verdict._replace(state=State.RESCHEDULED, note="; it runs again with the mended program")
    job.failures, job.losses, job.interruptions = verdict.spent
    # A pilot that vanished may not have had the time to report the start.
    if verdict.state is State.RESCHEDULED and (job.state is not State.QUEUED or outcome is Outcome.ABANDONED):
        job.learning = replace(job.learning, has_run=True)
    ledger.move(job, verdict.state, message + verdict.note, source)
    if verdict.state is State.RESCHEDULED:
        if outcome is Outcome.REFUSED:
            wait = refusal_seconds(verdict.spent, pause_seconds)
        elif outcome is Outcome.UNAVAILABLE:
            wait = outage_seconds(verdict.spent)
        else:
            wait = backoff_seconds(verdict.spent, settings.retry_backoff_seconds)
        ledger.make_due(job, ledger.tx.now + wait)


def interrupt_attempt(
    ledger: Ledger,
    job: Job,
    number: int,
    outcome: Outcome,
    message: str,
    source: Source,
    settings: ServerSettings,
) -> None:
    """Ends just this open attempt. If the job has another, that goes on."""
    if not end_one_of_two(ledger, job, number, outcome, message, source):
        end_attempt(ledger, job, outcome, message, source, settings)


def evict_attempt(
    ledger: Ledger, job: Job, number: int, message: str, source: Source, settings: ServerSettings
) -> None:
    """One that makes checkpoints stays open, and its pilot ends it when it has saved its work."""

    def vacate(orders: Wanted) -> None:
        orders.vacate = orders.vacate or message

    if job.learning.saving and state_of(job, number) in (State.RUNNING, State.SUSPENDED):
        edit_orders(ledger, [job.id], vacate, number)
    else:
        interrupt_attempt(ledger, job, number, Outcome.EVICTED, message, source, settings)


def lose_attempts(
    ledger: Ledger, held: Iterable[tuple[Job, int]], message: str, source: Source, settings: ServerSettings
) -> None:
    """For a pilot that is gone. Only an attempt that had started spends the job's budget."""
    for job, number in held:
        if is_open(job, number):
            outcome = Outcome.ABANDONED if state_of(job, number) is State.QUEUED else Outcome.LOST
            interrupt_attempt(ledger, job, number, outcome, message, source, settings)


def note_size(job: Job, memory_mb: float) -> None:
    """For the next match, as ImageSize."""
    if (image_kb := math.ceil(min(memory_mb, QUANTITY) * 1024)) > job.learning.image_kb:
        job.learning = replace(job.learning, image_kb=image_kb)
