"""Lets go of checkpoints that no attempt will start from."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.checkpoints import Checkpoint
from dirac_wms.core.retry import Outcome
from dirac_wms.db.database import FORCE_PRIMARY, Transaction
from dirac_wms.db.tables import attempts, jobs
from dirac_wms.services.jobdb.jobs import Job, decode_learned
from dirac_wms.services.jobdb.ledger import Ledger
from dirac_wms.services.jobdb.rows import OfJobs
from dirac_wms.services.sandboxes.sandbox_refs import Hold, holds_of, release_holds

_WITH_CHECKPOINTS = OfJobs(
    sa.select(jobs.c.id, jobs.c.learned)
    .where(jobs.c.learned.contains('"made_from"'))
    .with_hint(jobs, FORCE_PRIMARY, "mysql"),
    jobs.c.id,
)
_OF_JOB = attempts.c.job_id == sa.bindparam("job")
_WORK = sa.select(*attempts.c["number", "outcome", "resumed_seconds", "saved_seconds"]).where(_OF_JOB)
_CORRECT = attempts.update().where(_OF_JOB, attempts.c.number == sa.bindparam("attempt"))


def holds_on(tx: Transaction, job_id: int, checkpoint: Checkpoint) -> list[Hold]:
    return [hold for hold in holds_of(tx, [job_id], False) if hold.sha256 == checkpoint.sha256]


def release_checkpoint(ledger: Ledger, job_id: int, checkpoint: Checkpoint) -> None:
    release_holds(ledger, holds_on(ledger.tx, job_id, checkpoint))


def discard_checkpoint(ledger: Ledger, job: Job) -> None:
    if saving := job.learning.saving:
        if saving.last:
            release_checkpoint(ledger, job.id, saving.last)
        job.learning = replace(job.learning, saving=None)
        ledger.save(job)


def discard_after_success(ledger: Ledger, job: Job, number: int) -> None:
    """Of what its other attempts saved, only the work that this one went on from was of use."""
    tx = ledger.tx
    rows = {row.number: row for row in tx.rows(_WORK, job=job.id)}
    inherited = rows.pop(number).resumed_seconds or 0.0
    last_success = max((n for n, row in rows.items() if row.outcome == Outcome.SUCCEEDED), default=0)
    for other, row in rows.items():
        used = max(inherited - (row.resumed_seconds or 0.0), 0.0) if other < number else 0.0
        if other > last_success and used < (row.saved_seconds or 0.0):
            tx.execute(_CORRECT, job=job.id, attempt=other, saved_seconds=used)
    discard_checkpoint(ledger, job)


def discard_at_archiving(ledger: Ledger, job_ids: Sequence[int]) -> None:
    for job_id, learned in _WITH_CHECKPOINTS.rows(ledger.tx, job_ids):
        if (saving := decode_learned(learned).saving) and saving.last:
            release_checkpoint(ledger, job_id, saving.last)
