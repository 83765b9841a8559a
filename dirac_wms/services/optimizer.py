"""The Optimizer: puts jobs that are ready into their grid queues."""

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.core.progress import Intent
from dirac_wms.core.states import State
from dirac_wms.db.tables import jobs
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.jobs import Job, decode_changes
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.parents import load_progress
from dirac_wms.services.queues import GridQueues, QueueKey

WAITING_FOR_A_PILOT = "Waiting for a pilot that fits"
_BATCH = 500
_DUE = sa.select(jobs).where(jobs.c.due_at <= sa.bindparam("now")).order_by(jobs.c.due_at).limit(_BATCH)


class Optimizer:
    def __init__(self, db: JobDb, descriptions: Descriptions, queues: GridQueues) -> None:
        self._db = db
        self._descriptions = descriptions
        self._queues = queues

    def run_once(self) -> bool:
        """Takes up one batch of jobs, and says whether more may be due."""
        due = [Job.from_row(row) for row in self._db.read(lambda tx: tx.rows(_DUE, now=tx.now))]
        if not due:
            return False
        keys = {job.id: self._key(job) for job in due}
        queue_ids = self._queues.ensure(key for key in keys.values() if isinstance(key, QueueKey))

        def enqueue(ledger: Ledger) -> None:
            locked = ledger.lock(keys)
            parents = load_progress(ledger.tx, list({job.parent_id for job in due if job.parent_id}))
            for seen in due:
                job, key, parent = locked[seen.id], keys[seen.id], parents.get(seen.parent_id)
                if job != seen:
                    continue
                if job.state is State.RESCHEDULED:
                    if parent and parent.intent is Intent.HOLD:
                        ledger.move(job, State.HELD, parent.reason, Source.OPTIMIZER)
                        continue
                    ledger.move(job, State.READY, "Ready for another attempt", Source.OPTIMIZER)
                if isinstance(key, BadInput):
                    ledger.move(job, State.FAILED, key.message, Source.OPTIMIZER)
                else:
                    job.queue_id = queue_ids[key]
                    ledger.move(job, State.WAITING, WAITING_FOR_A_PILOT, Source.OPTIMIZER)

        self._db.change(enqueue)
        return len(due) == _BATCH

    def _key(self, job: Job) -> QueueKey | BadInput:
        try:
            description = self._descriptions.get(job.root_id).description
            return QueueKey(
                job.owner, job.owner_group, description.needs(job.position, decode_changes(job.changes))
            )
        except BadInput as error:
            return error
