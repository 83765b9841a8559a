"""Takes a new version of a campaign's program to its subjobs, in chunks that commit with their count.

For `--all` there are two passes. The first has the old version's results redone, and lasts until all that was
made from them has been sent back. Meanwhile the Optimizer lets no subjob into a queue, so no new result
stands beside an old one. The second lets them go.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import TRIPPED_REASON, Intent, Mending, Progress
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.pacing import Pacer, paced
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import LostRace, Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.db.tables.redo_tables import redo_jobs
from dirac_wms.services.checkpoints.discarding import discard_checkpoint
from dirac_wms.services.control.commands import Kill, Reschedule
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.families import load_families
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.redo import worklist
from dirac_wms.services.redo.versions import Versions

CHUNK = 250
_STARTED = LEASED - {State.QUEUED}
_UNDER_WAY = sa.select(
    progress.c.job_id, sa.select(jobs.c.owner).where(jobs.c.id == progress.c.job_id).scalar_subquery()
).where(progress.c.mending.in_([each.value for each in Mending]))


class _Restart(Reschedule):
    def __init__(self, version: int) -> None:
        self.version = version
        self.source, self.reason = Source.USER, f"Mended to version {version}"

    def apply(self, ledger: Ledger, job: Job) -> None:
        self._revoke(ledger, job)
        super().apply(ledger, job)

    def _revive(self, parent: Progress) -> None:
        """The mend did that as it began, so a kill is a later one."""


class MendPasses:
    def __init__(self, db: JobDb, descriptions: Descriptions, versions: Versions, pacer: Pacer) -> None:
        self._db = db
        self._descriptions = descriptions
        self._versions = versions
        self._pacer = pacer

    def run_once(self) -> bool | float:
        """A step for each campaign, at its owner's pace. Says whether there is more, or when."""
        more, waits = False, []
        for parent_id, owner in self._db.read(lambda tx: tx.rows(_UNDER_WAY)):
            if delay := self._pacer.delay(owner):
                waits.append(delay)
                continue
            try:
                with self._pacer.charging(owner):
                    more |= self.step(parent_id)
            except NotParsed:
                waits.append(PARSING_POLL_SECONDS)
        return more or min(waits, default=False)

    def step(self, parent_id: int, is_awaited: bool = False) -> bool:
        """False if there is no pass, or if it waits for a redo, which the caller drives if `is_awaited`."""

        def read(tx: Transaction) -> tuple[Progress | None, list[Job]]:
            parent = load_progress(tx, [parent_id]).get(parent_id)
            ids = _next_ids(parent) if parent and parent.mending else ()
            if parent and parent.mending == Mending.STOPPING and not ids and pending_redo(tx, parent_id):
                return None, []
            return parent, [Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, ids)]

        seen, chunk = self._db.read(read)
        if not (seen and seen.mending):
            return False
        mend = self._descriptions.stored(parent_id, seen.version).mend
        is_of_merge = bool(mend and mend.is_of_merge)
        alike = {
            job.id
            for job in (paced(chunk) if seen.mending == Mending.STOPPING else ())
            if job.version < seen.version and self._versions.run_alike(job, seen.version)
        }

        def advance(parent: Progress) -> None:
            if _place(parent) != _place(seen):
                raise LostRace
            parent.mended += len(chunk)
            # The first pass ends in a step of its own, which has found its redos done.
            if parent.mended == parent.created and not (chunk and parent.mending == Mending.STOPPING):
                following = Mending.STARTING.value if parent.mending == Mending.STOPPING else None
                parent.mending, parent.mended = following, 0

        def change(ledger: Ledger) -> None:
            locked = list(ledger.lock(job.id for job in chunk).values())
            ledger.exclude_others()
            parent = load_progress(ledger.tx, [parent_id]).get(parent_id)
            if not parent or _place(parent) != _place(seen):
                return
            if parent.mending == Mending.STARTING:
                _let_go(ledger, parent, locked)
            else:
                if parent.mending == Mending.STOPPING:
                    _redo(ledger, _take_back(ledger, parent, locked, alike), parent.version, is_awaited)
                _renew(ledger, parent, locked, is_of_merge)
            ledger.edit_parent(parent_id, advance)

        self._db.change(change)
        return True


def pending_redo(tx: Transaction, root_id: int) -> int:
    """One that has yet to let a job of this family go, or 0."""
    (family,) = load_families(tx, [root_id])
    return tx.scalar(sa.select(redo_jobs.c.redo_id).where(family.covers(redo_jobs.c.job_id)).limit(1)) or 0


def mend_lone_job(ledger: Ledger, job: Job, version: int, is_for_all: bool) -> None:
    restart = _Restart(version)
    if job.state is State.OUTPUTREADY:
        _redo(ledger, [job], version, is_awaited=True)
        # So the Optimizer keeps it back until what was made from its result has been sent back too.
        job.learning = replace(job.learning, is_redone=True)
    if job.state in FINAL or job.state in _STARTED:
        restart.apply(ledger, job)
        restart.finish(ledger, [job])
    else:
        ledger.remark(job, restart.reason, restart.source)
        _requeue(ledger, job, restart)
    # Its result would be made again whatever has changed, so its saved work is too.
    if is_for_all:
        discard_checkpoint(ledger, job)
    job.version, job.failures, job.losses = version, 0, 0


def _take_back(ledger: Ledger, parent: Progress, locked: Sequence[Job], alike: Collection[int]) -> list[Job]:
    """Stops old attempts, and returns the old results. Those `alike` have the new program anyway."""
    restart, results = _Restart(parent.version), []
    for job in locked:
        is_stale = job.version < parent.version and job.id not in alike
        if job.state in _STARTED and is_stale:
            restart.apply(ledger, job)
        # A merge that runs again can't use a result whose output has been deleted.
        elif job.state is State.OUTPUTREADY and (is_stale or job.has_lost_output):
            results.append(job)
    return results


def _redo(ledger: Ledger, results: Sequence[Job], version: int, is_awaited: bool) -> None:
    for job in results[:1]:
        owner = Caller(Role.USER, job.owner, job.owner_group)
        reason = f"Redone, since job {job.root_id} was mended to version {version}"
        worklist.request(ledger, owner, (each.id for each in results), reason, is_awaited=is_awaited)


def _renew(ledger: Ledger, parent: Progress, locked: Sequence[Job], is_of_merge: bool) -> None:
    """Sees to it that each job which has no result gets the new version."""
    restart, failed = _Restart(parent.version), []
    for job in (job for job in locked if job.version < parent.version):
        is_concerned = job.is_merge or not is_of_merge
        if job.state in (State.FAILED, State.KILLED):
            if is_concerned and parent.intent is not Intent.KILL:
                failed.append(job)
        elif job.state in _STARTED and is_concerned:
            job.learning = replace(job.learning, is_superseded=True)
            ledger.save(job)
        elif (
            job.state is State.HELD
            and parent.intent is Intent.RUN
            and job.minor_status.startswith(TRIPPED_REASON)
        ):
            ledger.move(job, State.READY, restart.reason, restart.source)
        _requeue(ledger, job, restart)
    for job in failed:
        restart.apply(ledger, job)
    restart.finish(ledger, failed)


def _next_ids(parent: Progress) -> range:
    return range(parent.first_id, parent.first_id + parent.created)[parent.mended :][:CHUNK]


def _place(parent: Progress) -> object:
    return parent.version, parent.mending, parent.mended


def _requeue(ledger: Ledger, job: Job, restart: _Restart) -> None:
    """Sends a job that hasn't started to the Optimizer, since its needs may have changed too."""
    if job.state is State.QUEUED:
        ledger.close_attempt(job, Outcome.STOPPED, restart.reason)
        ledger.move(job, State.WAITING, "Taken back from its pilot", restart.source)
    if job.state is State.WAITING:
        ledger.move(job, State.READY, restart.reason, restart.source)
    if job.state in (State.READY, State.RESCHEDULED):
        ledger.make_due(job, ledger.tx.now)


def _let_go(ledger: Ledger, parent: Progress, locked: Sequence[Job]) -> None:
    for job in locked:
        if parent.intent is Intent.KILL and job.state not in FINAL:
            # The kill passed it while its old result still stood.
            Kill(Caller(Role.USER, job.owner)).apply(ledger, job)
        elif job.state is State.READY and job.due_at is None:
            ledger.make_due(job, ledger.tx.now)
