"""The Splitter: makes a parent's subjobs, in chunks that each commit with the count of those made."""

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.core.progress import Intent, Kind, Progress
from dirac_wms.core.states import State
from dirac_wms.db.database import LostRace, Transaction
from dirac_wms.db.tables import progress
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.jobs import Job, decode_changes
from dirac_wms.services.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.optimizer import WAITING_FOR_A_PILOT
from dirac_wms.services.parents import load_progress
from dirac_wms.services.queues import GridQueues, QueueKey

# Small enough that another user's submission hardly waits behind one.
CHUNK = 250
_SPLITTING = sa.select(progress.c.job_id).where(progress.c.splitting == sa.true()).order_by(progress.c.job_id)


class Splitter:
    def __init__(self, db: JobDb, descriptions: Descriptions, queues: GridQueues) -> None:
        self._db = db
        self._descriptions = descriptions
        self._queues = queues

    def run_once(self) -> bool:
        """Makes one chunk for each parent, so that a small campaign never waits for a large one."""
        parent_ids = [row.job_id for row in self._db.read(lambda tx: tx.rows(_SPLITTING))]
        for parent_id in parent_ids:
            self._split(parent_id)
        return bool(parent_ids)

    def _split(self, parent_id: int) -> None:
        def read(tx: Transaction) -> tuple[Job, Progress]:
            return Job.from_row(tx.row(SELECT_JOBS, keys=[parent_id])), load_progress(tx, [parent_id])[
                parent_id
            ]

        parent, seen = self._db.read(read)
        description = self._descriptions.get(parent_id).description
        positions = range(seen.created, min(seen.created + CHUNK, seen.total))
        drafts = [_draft(parent, seen, description, position) for position in positions]
        queue_ids = self._queues.ensure(key for _, key in drafts if isinstance(key, QueueKey))

        def advance(current: Progress) -> None:
            if _basis(current) != _basis(seen):
                raise LostRace
            current.created, current.splitting = positions.stop, positions.stop < current.total

        def create(ledger: Ledger) -> None:
            if _basis(load_progress(ledger.tx, [parent_id])[parent_id]) != _basis(seen):
                return
            for job, key in drafts:
                job.state = State.READY  # the transaction may be running for a second time
                ledger.add(job, "Split from its parent", Source.SPLITTER)
                if seen.intent is not Intent.RUN:
                    state = State.HELD if seen.intent is Intent.HOLD else State.KILLED
                    ledger.move(job, state, seen.reason, Source.SPLITTER)
                elif isinstance(key, BadInput):
                    ledger.move(job, State.FAILED, key.message, Source.SPLITTER)
                else:
                    job.queue_id = queue_ids[key]
                    ledger.move(job, State.WAITING, WAITING_FOR_A_PILOT, Source.OPTIMIZER)
            ledger.edit_parent(parent_id, advance)

        self._db.change(create)


def _basis(parent: Progress) -> object:
    """What a chunk was drafted from."""
    return parent.created, parent.intent, parent.changes


def _draft(
    parent: Job, seen: Progress, description: jdl.Description, position: int
) -> tuple[Job, QueueKey | BadInput]:
    job = Job(
        seen.first_id + position,
        Kind.JOB.value,
        parent.id,
        position,
        parent.owner,
        parent.owner_group,
        parent.name,
        parent.job_type,
        parent.job_group,
        None,
        parent.submitted_at,
        changes=seen.changes,
    )
    try:
        job.name, job.job_group, job.job_type = description.label(position, job.id)
        if job.job_group and job.job_group != parent.job_group:
            job.listed_group = job.job_group
        retries = description.retries(position)
        job.max_failures, job.max_losses = retries.payload, retries.shallow
        return job, QueueKey(
            job.owner, job.owner_group, description.needs(position, decode_changes(job.changes))
        )
    except BadInput as error:
        return job, error
