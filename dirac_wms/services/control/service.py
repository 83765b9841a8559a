"""Kill, hold, release, reschedule and modify, in bounded chunks so that nobody waits behind them."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Breaker, Progress, parent_state
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, NotFound, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import Changes
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables import progress as progress_table
from dirac_wms.services.control.commands import (
    Command,
    CutOff,
    Hold,
    HoldForParent,
    Kill,
    Modify,
    Release,
    Reschedule,
)
from dirac_wms.services.jobdb.deadlines import kill_overdue
from dirac_wms.services.jobdb.families import confirm_unsealed, sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.matching.expressions import TOO_SLOW
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.optimizer.dependency_checker import DependencyChecker
from dirac_wms.services.receiver.service import JobReceiver

__all__ = ["Command", "Hold", "JobControl", "Kill", "Modify", "Release", "Reschedule"]

CHUNK = 500
_FOLLOW_UP_SECONDS = 5
_SYSTEM = Caller(Role.OPERATOR, "")
_TRIPPED = sa.select(progress_table.c.job_id).where(progress_table.c.breaker == Breaker.TRIPPED.value)


class JobControl:
    def __init__(
        self, db: JobDb, checker: DependencyChecker, reader: JobReader, receiver: JobReceiver
    ) -> None:
        self._reader = reader
        self._receiver = receiver
        self._db = db
        self._checker = checker

    def run(self, command: Command, selection: Selection) -> Changes:
        """A call that is cut short leaves whole chunks done, and repeating it does the rest."""
        self._reader.check(selection)
        outcome: Changes = {"changed": 0, "refused": []}
        covered: set[int] = set()
        missed: set[int] = set()  # sealed between being seen and being changed
        named = set(selection.ids)
        seen: set[int] = set()  # one of these may end and be archived at once, and is not done twice
        for live in selection.pages(self._db, CHUNK):
            leaving = self._db.read(lambda tx: sealed(tx, (job.root_id for job in live)))  # noqa: B023
            page = [job for job in live if job.root_id not in leaving]
            seen.update(job.id for job in page if not job.parent_id or job.id in named)
            page = [job for job in page if not _is_of_another_group(command, selection, job, outcome)]
            for parent in page:
                if parent.is_parent:
                    covered.add(parent.id)
                    self._run_on_parent(command, selection.caller, parent, outcome, missed)
            alone = [job for job in page if not job.is_parent and job.parent_id not in covered]
            for job in self._run_on_jobs(command, alone, outcome, missed):
                _refuse(command, job, outcome)
        self._run_on_archived(command, selection, outcome, seen - missed)
        # What failed for want of these jobs is back before the caller can ask, so `wait` waits for it.
        if isinstance(command, Reschedule):
            self._checker.catch_up(selection.caller, _FOLLOW_UP_SECONDS)
        return outcome

    def _run_on_archived(
        self, command: Command, selection: Selection, outcome: Changes, seen: set[int]
    ) -> None:
        """Only `reschedule` looks for them in a range or a group, so the others need no Provenance DB."""
        named, covered = set(selection.ids), set(seen)
        selection = replace(selection, ids=tuple(sorted(named - seen)))
        if not isinstance(command, Reschedule):
            selection = replace(selection, ranges=(), group="")
        for page in self._reader.pages(selection, CHUNK):
            for job in (
                job for job, archived, _ in page if archived and covered.isdisjoint((job.id, job.parent_id))
            ):
                if job.is_parent:
                    covered.add(job.id)
                if job.id not in named and job.state not in command.applies_to:
                    continue
                if not isinstance(command, Reschedule):
                    _refuse(command, job, outcome, "archived")
                elif job.parent_id:
                    _note(outcome, job, f"it is archived, and only its parent {job.parent_id} can be copied")
                elif not _is_of_another_group(command, selection, job, outcome):
                    self._copy(job, job.id in named, outcome)

    def _copy(self, job: Job, is_named: bool, outcome: Changes) -> None:
        """A range or a group holds the original for ever, and rescheduling it again must not double it."""
        try:
            copy_id = self._receiver.copy(job, "" if is_named else f"\0copy of {job.id}")
        except MissingSandboxes:
            _note(outcome, job, "it is archived, and its input sandbox is no longer kept: submit it anew")
        except (BadInput, Conflict, NotFound, NotPermitted) as error:
            way = " To run just its failed subjobs, submit a JDL for their share." * isinstance(
                error, Conflict
            )
            _note(
                outcome,
                job,
                f"it is archived, and its copy is refused: {error.message.rstrip('.')}.{way * job.is_parent}",
            )
        else:
            outcome["changed"] += 1
            outcome.setdefault("copies", []).append({"JobID": job.id, "CopyID": copy_id})

    def _run_on_parent(
        self, command: Command, caller: Caller, parent: Job, outcome: Changes, missed: set[int]
    ) -> None:
        def read() -> Progress | None:
            return self._db.read(lambda tx: load_progress(tx, [parent.id]).get(parent.id))

        def edit(ledger: Ledger) -> bool:
            ledger.exclude_others()
            if sealed(ledger.tx, [parent.id]) or not load_progress(ledger.tx, [parent.id]):
                return False
            ledger.edit_parent(parent.id, command.edit_parent)
            return True

        if (progress := read()) and not command.allows_parent(parent.state, progress):
            return _refuse(command, parent, outcome)
        if not (self._db.change(edit) and (progress := read())):
            return missed.add(parent.id)
        if not progress.created:
            outcome["changed"] += parent_state(progress)[0] is not parent.state
        return self._run_on_subjobs(command, caller, progress, outcome, missed)

    def hold_tripped_campaigns(self) -> bool:
        """A background duty: holds the subjobs of campaigns whose first jobs all failed."""
        ids = [row.job_id for row in self._db.read(lambda tx: tx.rows(_TRIPPED))]
        for parent in self._db.read(lambda tx: load_progress(tx, ids)).values():
            self._run_on_subjobs(HoldForParent(parent), _SYSTEM, parent, {"changed": 0, "refused": []}, set())
            self._db.change(lambda ledger: ledger.edit_parent(parent.job_id, _disarm))  # noqa: B023
        return False

    def enforce_deadlines(self) -> bool:
        """A background duty."""
        return kill_overdue(self._db, lambda ids: self.run(CutOff(), Selection(_SYSTEM, ids, (), "")))

    def _run_on_subjobs(
        self, command: Command, caller: Caller, parent: Progress, outcome: Changes, missed: set[int]
    ) -> None:
        for page in Selection(caller, (), (), "").with_subjobs([parent]).pages(self._db, CHUNK):
            self._run_on_jobs(command, page, outcome, missed)

    def _run_on_jobs(
        self, command: Command, seen: Sequence[Job], outcome: Changes, missed: set[int]
    ) -> list[Job]:
        """Returns the jobs whose state doesn't allow the command."""
        ids = [job.id for job in seen if command.can_change(job)]

        def apply(ledger: Ledger) -> tuple[list[Job], list[Job]]:
            locked = ledger.lock(ids).values()
            leaving = sealed(ledger.tx, (job.root_id for job in locked if job.state in FINAL))
            skipped = [job for job in locked if not command.can_change(job)]
            changed = [job for job in locked if command.can_change(job) and job.root_id not in leaving]
            ended = [job.root_id for job in changed if job.state in FINAL]
            for job in changed:
                command.apply(ledger, job)
            command.finish(ledger, changed)
            confirm_unsealed(ledger, ended)
            return changed, skipped

        changed, overtaken = self._db.change(apply) if ids else ([], [])
        outcome["changed"] += len(changed)
        left = set(ids) - {job.id for job in (*changed, *overtaken)}
        missed.update(job_id for job in seen if job.id in left for job_id in (job.id, job.root_id))
        return [job for job in seen if not command.can_change(job)] + overtaken


def _is_of_another_group(command: Command, selection: Selection, job: Job, outcome: Changes) -> bool:
    """It would run again with that group's share and files, which its owner may have lost."""
    caller = selection.caller
    if not isinstance(command, Reschedule) or caller.is_operator or job.owner_group == caller.group:
        return False
    if job.id in selection.ids or (job.state in command.applies_to and not job.parent_id):
        _note(outcome, job, f"it is of the group {job.owner_group}, and this token of {caller.group}")
    return True


def _disarm(parent: Progress) -> None:
    parent.breaker = Breaker.OFF


def _refuse(command: Command, job: Job, outcome: Changes, condition: str = "") -> None:
    if job.state not in command.satisfied_by:
        _note(outcome, job, f"it is {condition or job.state}, so it can't be {command.verb}")


def _note(outcome: Changes, job: Job, reason: str) -> None:
    if len(outcome["refused"]) < PAGE_ROWS:
        outcome["refused"].append({"JobID": job.id, "Reason": reason})


class SlowQueueGuard:
    """Holds the jobs of queues whose expressions the filter found too slow."""

    def __init__(self, db: JobDb, match: Filter) -> None:
        self._db = db
        self._slow = match.evaluator.slow_queues

    def run_once(self) -> bool:
        for queue_id in list(self._slow):
            if self._db.change(lambda ledger: _hold_some(ledger, queue_id)) < CHUNK:  # noqa: B023
                self._slow.discard(queue_id)
        return bool(self._slow)


def _hold_some(ledger: Ledger, queue_id: int) -> int:
    waiting = sa.select(jobs.c.id).where(jobs.c.state == State.WAITING.value, jobs.c.queue_id == queue_id)
    locked = ledger.lock(row.id for row in ledger.tx.rows(waiting.limit(CHUNK)))
    for job in locked.values():
        if job.state is State.WAITING and job.queue_id == queue_id:
            ledger.move(job, State.HELD, TOO_SLOW, Source.MATCH_MAKER)
    return len(locked)
