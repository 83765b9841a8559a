"""Kills what is left of a submission at its Deadline."""

import sqlalchemy as sa

from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.states import FINAL
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.deadline_and_mark_tables import cutoffs
from dirac_wms.services.control.commands import Kill
from dirac_wms.services.jobdb.ledger import Source
from dirac_wms.services.jobdb.selection import Selection

_BATCH = 250
_SYSTEM = Caller(Role.OPERATOR, "")
_DUE = (
    sa.select(cutoffs.c.job_id, jobs.c.state)
    .outerjoin(jobs, jobs.c.id == cutoffs.c.job_id)
    .where(cutoffs.c.due_at <= sa.bindparam("now"))
    .limit(_BATCH)
)
_DROP = cutoffs.delete().where(cutoffs.c.job_id.in_(KEYS))


class CutOff(Kill):
    def __init__(self) -> None:
        self.source, self.reason = Source.JOB_MONITOR, "Killed at its Deadline"


def overdue(tx: Transaction) -> tuple[list[int], Selection]:
    """A batch of submissions whose time is up, and those of them that haven't ended."""
    rows = tx.rows(_DUE, now=tx.now)
    unfinished = sorted(job_id for job_id, state in rows if state and state not in FINAL)
    return [row.job_id for row in rows], Selection(_SYSTEM, tuple(unfinished), (), "")


def forget(tx: Transaction, job_ids: list[int]) -> None:
    tx.change_in(_DROP, job_ids)
