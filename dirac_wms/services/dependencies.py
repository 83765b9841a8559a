"""The Dependency Checker: sends a job for another look when something that it waits for has changed."""

import sqlalchemy as sa

from dirac_wms.core.progress import Kind, Phase, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import jobs, progress, waits
from dirac_wms.services.archive.families import confirm_unsealed, sealed
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.merges import reset_merges_above
from dirac_wms.services.parents import load_progress

_BATCH = 500
# A look costs time for each subject, so a job with thousands lets their changes gather.
_SECONDS_A_SUBJECT = 0.0002
_FEW_SUBJECTS = 100
# A job that is being looked at keeps its mark until that look is over, which may have missed the change.
_DUE = (
    sa.select(waits.c.job_id, jobs.c.kind)
    .join(jobs, jobs.c.id == waits.c.job_id)
    .outerjoin(progress, progress.c.job_id == waits.c.job_id)
    .where(waits.c.due == sa.true(), jobs.c.due_at.is_(None))
    .where(sa.func.coalesce(progress.c.phase, "") != Phase.CHECK.value)
)
_SUBJECTS = (
    sa.select(waits.c.job_id, sa.func.count()).where(waits.c.job_id.in_(KEYS)).group_by(waits.c.job_id)
)
_NOTED = waits.update().where(waits.c.job_id.in_(KEYS), waits.c.due == sa.true()).values(due=False)


class DependencyChecker:
    def __init__(self, db: JobDb) -> None:
        self._db = db

    def run_once(self) -> bool:
        kinds = {row.job_id: row.kind for row in self._db.read(lambda tx: tx.rows(_DUE.limit(_BATCH)))}
        if kinds:
            self._db.change(lambda ledger: _wake(ledger, kinds))
        return bool(kinds)


def _wake(ledger: Ledger, kinds: dict[int, str]) -> None:
    tx, revived = ledger.tx, []
    locked = ledger.lock(job_id for job_id, kind in kinds.items() if kind != Kind.PARENT)
    unplanned = [job.id for job in locked.values() if job.due_at is None]
    leaving = sealed(tx, (job.root_id for job in locked.values() if job.state is State.FAILED))
    for job_id, subjects in tx.rows_in(_SUBJECTS, [n for n in unplanned if locked[n].root_id not in leaving]):
        job = locked[job_id]
        if job.state is State.FAILED:
            ledger.move(job, State.RESCHEDULED, "A job that it depends on was rescheduled", Source.CHECKER)
            revived.append(job)
        ledger.make_due(job, tx.now + (subjects * _SECONDS_A_SUBJECT if subjects > _FEW_SUBJECTS else 0))
    reset_merges_above(ledger, revived, Source.CHECKER)
    confirm_unsealed(ledger, [job.root_id for job in revived])
    ledger.exclude_others()
    parents = load_progress(tx, list(kinds.keys() - locked.keys()))
    resting = [parent_id for parent_id, parent in parents.items() if parent.phase is not Phase.CHECK]
    for parent_id in set(resting) - sealed(tx, resting):
        ledger.edit_parent(parent_id, check_again)
    tx.change_in(_NOTED, [*unplanned, *resting])


def check_again(parent: Progress) -> None:
    if parent.phase in (Phase.BLOCKED, Phase.REFUSED):
        parent.blocker = parent.blocker if parent.phase is Phase.BLOCKED else ""
        parent.phase = Phase.CHECK
