"""Keeps an attempt from starting on a file that a redo has outdated or withdrawn since the job was queued."""

from collections.abc import Sequence

import sqlalchemy as sa

from dirac_wms.core.errors import StaleAttempt
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.services.common.steps import at_once
from dirac_wms.services.data.redone import notes, outdated_jobs, withdrawal
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.attempts import is_open
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.submission import Submission

_PRESENT = sa.select(catalogue.c.id).where(catalogue.c.id.in_(KEYS))


def require_current(
    db: JobDb, job: Job, submission: Submission, files: Sequence[DataFile], are_data: bool
) -> None:
    """Call it after recording that the job reads them: a redo that comes later then finds the job."""
    query = withdrawal.query_of(job, submission) if are_data else None

    def look(tx: Transaction) -> tuple[list[str], list[str]]:
        # In this order, since a file stops being outdated as it goes.
        old = list(outdated_jobs.redoers(tx, [file.name for file in files if file.job_id]))
        present = {row.id for row in tx.rows_in(_PRESENT, [file.id for file in files])}
        rows = (
            withdrawal.binding(job, notes.of_inputs(tx, job, [file.name for file in files])) if query else []
        )
        return old + [f.name for f in files if f.id not in present], [
            r.name for r in rows if r.file_id in present
        ]

    changed, noted = db.read(look)
    if not (changed := changed or at_once(withdrawal.deselected(db.read, job, query, noted))):
        return
    reason = f"Its input {changed[0]} has changed since it was queued"

    def take_back(ledger: Ledger) -> None:
        if (now := ledger.lock([job.id]).get(job.id)) and is_open(now, job.attempts):
            ledger.close_attempt(now, Outcome.STOPPED, reason)
            ledger.move(now, State.RESCHEDULED, reason, Source.CHECKER)
            ledger.make_due(now, ledger.tx.now)

    db.change(take_back)
    raise StaleAttempt(f"{changed[0]} has changed since job {job.id} was queued")
