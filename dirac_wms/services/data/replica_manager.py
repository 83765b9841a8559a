"""The Replica Manager: brings input data to where jobs could run, when they can't run where it is."""

import math
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import copies, jobs
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.copier import failed_copies, want_copies
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.queues import Backlog, GridQueues, Queue
from dirac_wms.services.matching.filter import Filter, jobs_that_fit
from dirac_wms.services.matching.sites import Ce, survey
from dirac_wms.storage.element import SERVER

_MAX_JOBS_A_PASS = 50
# After this at the latest, copies that were given up get another round of tries.
_RETRY_SECONDS = 3600
_FIRST_RETRY_SECONDS = 60
COPYING = "Copying its input data to"
_WAITING = sa.select(jobs).where(
    jobs.c.state == State.WAITING.value, jobs.c.queue_id == sa.bindparam("queue")
)
_PENDING = sa.select(sa.func.count()).select_from(copies).where(copies.c.due_at.is_not(None))


class ReplicaManager:
    def __init__(
        self,
        db: JobDb,
        queues: GridQueues,
        descriptions: Descriptions,
        match: Filter,
        settings: ServerSettings,
    ) -> None:
        self._db = db
        self._queues = queues
        self._descriptions = descriptions
        self._match = match
        self._promised: dict[str, int] = {}  # by CE, the cores that waiting jobs will take there anyway
        self._settings = settings

    def run_once(self) -> bool:
        backlogs, known, now = self._db.read(self._look)
        for ce in known:
            fitting = (
                b for b in backlogs if not self._match.refusal(b.queue, ce.resource, ce.resource.total)
            )
            self._promised[ce.resource.ce_name] = sum(b.waiting * b.queue.needs.cores for b in fitting)
        for backlog in backlogs:
            if backlog.queue.needs.storage:
                self._relieve(backlog, known, now)
        return False

    def _look(self, tx: Transaction) -> tuple[list[Backlog], list[Ce], float]:
        if not any(queue.needs.storage for queue in self._queues.occupied(tx)):
            return [], [], 0.0
        backlogs = [b for b in self._queues.backlogs(tx) if b.waiting]
        # Asking far ahead of the transfers would move data for jobs that find a slot meanwhile.
        if (
            not any(b.queue.needs.storage for b in backlogs)
            or tx.scalar(_PENDING) > 50 * self._settings.max_transfers
        ):
            return [], [], tx.now
        self._match.refresh(tx)
        return backlogs, [ce for ce in survey(tx) if ce.is_live], tx.now

    def _relieve(self, backlog: Backlog, known: list[Ce], now: float) -> None:
        queue, match = backlog.queue, self._match
        needs = queue.needs
        able = [
            ce for ce in known if not match.refusal(queue, ce.resource, ce.resource.total, with_data=False)
        ]
        holders = [ce for ce in able if not match.refusal(queue, ce.resource, ce.resource.total)]
        room = {
            ce.resource.ce_name: ce.free_cores - (self._promised[ce.resource.ce_name] if holders else 0)
            for ce in able
        }
        free = [ce for ce in able if ce not in holders and room[ce.resource.ce_name] >= needs.cores]
        if not free or any(ce.free_cores >= needs.cores for ce in holders):
            return
        target = max(free, key=lambda ce: (bool(ce.shape.storage_elements), ce.free_cores))
        slots = jobs_that_fit(needs, replace(target.resource.total, cores=room[target.resource.ce_name]))
        chosen = self._choose(
            queue, max(slots, 1) if holders else _MAX_JOBS_A_PASS, from_the_back=bool(holders)
        )
        if holders:
            chosen = [job for job in chosen if self._is_overdue(job, now)]
        for job in chosen:
            self._bring_data(job, next(iter(target.shape.storage_elements), SERVER), now)
        self._promised[target.resource.ce_name] += len(chosen) * needs.cores

    def _choose(self, queue: Queue, count: int, from_the_back: bool) -> list[Job]:
        """A saturated site works from the front of the queue, so the jobs at the back move."""
        query = _WAITING.order_by(jobs.c.id.desc() if from_the_back else jobs.c.id).limit(
            min(count, _MAX_JOBS_A_PASS)
        )
        return [Job.from_row(row) for row in self._db.read(lambda tx: tx.rows(query, queue=queue.id))]

    def _is_overdue(self, job: Job, now: float) -> bool:
        return now - job.submitted_at >= self._settings.replicate_after_seconds

    def _bring_data(self, seen: Job, element: str, now: float) -> None:
        copying = f"{COPYING} {element}"
        failed = f"{copying} failed: "
        has_failed = seen.minor_status.startswith(failed)
        # To wait as long again as the job has so far doubles the pause, so a brief outage costs little.
        pause = max(seen.updated_at - seen.submitted_at, _FIRST_RETRY_SECONDS) if has_failed else math.inf
        retry = now - seen.updated_at > min(pause, _RETRY_SECONDS)
        if has_failed and not retry:
            return
        names = self._descriptions.input_data(seen, self._descriptions.payload(seen)) or []
        if seen.minor_status == copying and not retry:
            given_up = self._db.read(lambda tx: failed_copies(tx, files_named(tx, names).values(), element))
            if not given_up:
                return

        def ask(ledger: Ledger) -> None:
            job = ledger.lock([seen.id])[seen.id]
            if job != seen:
                return
            files = [file for file in files_named(ledger.tx, names).values() if SERVER not in file.elements]
            if want_copies(ledger, files, element, retry_failed=retry or job.minor_status != copying):
                given_up = failed_copies(ledger.tx, files, element)
                ledger.note(job, failed + given_up[0].error if given_up else copying, Source.REPLICA_MANAGER)

        self._db.change(ask)
