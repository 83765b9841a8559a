"""Kill, hold, release, reschedule and modify, in bounded chunks so that nobody waits behind them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.progress import Breaker, Intent, Phase, Progress, parent_state
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables import progress as progress_table
from dirac_wms.services.dependencies import DependencyChecker, check_again
from dirac_wms.services.jobs import Job, merge_changes
from dirac_wms.services.ledger import JobDb, Ledger, Source
from dirac_wms.services.matching import TOO_SLOW, Filter
from dirac_wms.services.merges import reset_merges_above
from dirac_wms.services.parents import load_progress
from dirac_wms.services.selection import Selection

CHUNK = 500
_FOLLOW_UP_SECONDS = 5
_UNSTARTED = frozenset({State.READY, State.WAITING, State.QUEUED, State.RESCHEDULED})
_SYSTEM = Caller(Role.OPERATOR, "")
_TRIPPED = sa.select(progress_table.c.job_id).where(progress_table.c.breaker == Breaker.TRIPPED.value)


class Refusal(TypedDict):
    JobID: int
    Reason: str


class Changes(TypedDict):
    changed: int
    refused: list[Refusal]


class Command(ABC):
    verb: str  # as in "can't be killed"
    applies_to: frozenset[State]
    # A job in one of these is already as asked, so that a repeated command is no error.
    satisfied_by: frozenset[State] = frozenset()

    def __init__(self, caller: Caller) -> None:
        self.source = Source.OPERATOR if caller.is_operator else Source.USER
        self.reason = f"{self.verb.capitalize()} by {caller.owner}"

    @abstractmethod
    def apply(self, ledger: Ledger, job: Job) -> None: ...

    @abstractmethod
    def edit_parent(self, parent: Progress) -> None:
        """Runs before the subjobs change, so that it covers those that the Splitter makes meanwhile."""

    def allows_parent(self, state: State, parent: Progress) -> bool:
        return state not in FINAL

    def finish(self, ledger: Ledger, changed: list[Job]) -> None:  # noqa: B027
        """Runs after `apply`, in the same transaction."""

    def _revoke(self, ledger: Ledger, job: Job) -> None:
        if job.state in LEASED:
            ledger.close_attempt(job, Outcome.STOPPED, self.reason)


class Kill(Command):
    verb = "killed"
    applies_to = frozenset(State) - FINAL
    satisfied_by = frozenset({State.KILLED})

    def apply(self, ledger: Ledger, job: Job) -> None:
        self._revoke(ledger, job)
        ledger.move(job, State.KILLED, self.reason, self.source)

    def edit_parent(self, parent: Progress) -> None:
        parent.intent, parent.reason = Intent.KILL, self.reason


class Hold(Command):
    verb = "held"
    applies_to = _UNSTARTED
    satisfied_by = frozenset({State.HELD})

    def __init__(self, caller: Caller, reason: str = "") -> None:
        super().__init__(caller)
        if reason:
            self.reason += f": {reason}"

    def apply(self, ledger: Ledger, job: Job) -> None:
        self._revoke(ledger, job)
        ledger.move(job, State.HELD, self.reason, self.source)

    def edit_parent(self, parent: Progress) -> None:
        parent.intent, parent.reason = Intent.HOLD, self.reason


class _HoldForParent(Hold):
    def __init__(self, parent: Progress) -> None:
        self.source, self.reason = Source.SUBJOBS, parent.reason
        self._parent_id = parent.job_id
        self._still_held: dict[Ledger, bool] = {}

    def apply(self, ledger: Ledger, job: Job) -> None:
        # The owner may have released the campaign already.
        if ledger not in self._still_held:
            ledger.exclude_others()
            parent = load_progress(ledger.tx, [self._parent_id])[self._parent_id]
            self._still_held = {ledger: parent.intent is Intent.HOLD}
        if self._still_held[ledger]:
            super().apply(ledger, job)


def _disarm(parent: Progress) -> None:
    parent.breaker = Breaker.OFF


class Release(Command):
    verb = "released"
    applies_to = frozenset({State.HELD})
    satisfied_by = frozenset(State) - FINAL - applies_to

    def apply(self, ledger: Ledger, job: Job) -> None:
        ledger.move(job, State.READY, self.reason, self.source)
        ledger.make_due(job, ledger.tx.now)

    def edit_parent(self, parent: Progress) -> None:
        if parent.intent is Intent.HOLD:
            parent.intent, parent.reason = Intent.RUN, ""


class Reschedule(Command):
    verb = "rescheduled"
    applies_to = frozenset({State.FAILED, State.KILLED})
    satisfied_by = _UNSTARTED

    def apply(self, ledger: Ledger, job: Job) -> None:
        job.failures = job.losses = job.interruptions = 0
        job.exit_code = None
        ledger.move(job, State.RESCHEDULED, self.reason, self.source)
        ledger.make_due(job, ledger.tx.now)
        if job.parent_id:
            ledger.edit_parent(job.parent_id, self._revive)

    def edit_parent(self, parent: Progress) -> None:
        # Otherwise its first subjob revives it, or it would pass from Killed through Failed.
        if parent.phase is not Phase.SPLIT:
            self._revive(parent)
            check_again(parent)

    def finish(self, ledger: Ledger, changed: list[Job]) -> None:
        reset_merges_above(ledger, changed, self.source)

    def allows_parent(self, state: State, parent: Progress) -> bool:
        return parent.counts[State.OUTPUTREADY] < parent.total or state is not State.OUTPUTREADY

    def _revive(self, parent: Progress) -> None:
        if parent.intent is Intent.KILL:
            parent.intent, parent.reason = Intent.RUN, ""


class Modify(Command):
    verb = "modified"
    applies_to = _UNSTARTED | {State.HELD, State.FAILED, State.KILLED}

    def __init__(self, caller: Caller, changes: dict[str, str]) -> None:
        super().__init__(caller)
        if not changes:
            raise BadInput("no change is given")
        self._changes = jdl.check_changes(changes)
        self._note = (
            f"{self.reason}: {', '.join(f'{name}={value}' for name, value in self._changes.items())}"[:1000]
        )

    def apply(self, ledger: Ledger, job: Job) -> None:
        job.changes = merge_changes(job.changes, self._changes)
        if job.state is State.QUEUED:
            self._revoke(ledger, job)
            ledger.move(job, State.WAITING, "Taken back from its pilot", self.source)
        if job.state is State.WAITING:
            ledger.move(job, State.READY, self._note, self.source)
            ledger.make_due(job, ledger.tx.now)
        else:
            ledger.remark(job, self._note, self.source)

    def edit_parent(self, parent: Progress) -> None:
        parent.changes = merge_changes(parent.changes, self._changes)

    def allows_parent(self, state: State, parent: Progress) -> bool:
        return parent.counts[State.OUTPUTREADY] < parent.total or state is not State.OUTPUTREADY


class JobControl:
    def __init__(self, db: JobDb, checker: DependencyChecker) -> None:
        self._db = db
        self._checker = checker

    def run(self, command: Command, selection: Selection) -> Changes:
        """A call that is cut short leaves whole chunks done, and repeating it does the rest."""
        self._db.read(selection.check)
        outcome: Changes = {"changed": 0, "refused": []}
        covered: set[int] = set()
        for page in selection.pages(self._db, CHUNK):
            for parent in page:
                if parent.is_parent:
                    covered.add(parent.id)
                    self._run_on_parent(command, selection.caller, parent, outcome)
            alone = [job for job in page if not job.is_parent and job.parent_id not in covered]
            for job in self._run_on_jobs(command, alone, outcome):
                _refuse(command, job, outcome)
        # What failed for want of these jobs is back before the caller can ask, so `wait` waits for it.
        deadline = time.monotonic() + _FOLLOW_UP_SECONDS
        while isinstance(command, Reschedule) and time.monotonic() < deadline and self._checker.run_once():
            pass
        return outcome

    def _run_on_parent(self, command: Command, caller: Caller, parent: Job, outcome: Changes) -> None:
        def read() -> Progress:
            return self._db.read(lambda tx: load_progress(tx, [parent.id])[parent.id])

        if not command.allows_parent(parent.state, read()):
            return _refuse(command, parent, outcome)
        self._db.change(lambda ledger: ledger.edit_parent(parent.id, command.edit_parent))
        progress = read()
        if not progress.created:
            outcome["changed"] += parent_state(progress)[0] is not parent.state
        return self._run_on_subjobs(command, caller, progress, outcome)

    def hold_tripped_campaigns(self) -> bool:
        """A background duty: holds the subjobs of campaigns whose first jobs all failed."""
        ids = [row.job_id for row in self._db.read(lambda tx: tx.rows(_TRIPPED))]
        for parent in self._db.read(lambda tx: load_progress(tx, ids)).values():
            self._run_on_subjobs(_HoldForParent(parent), _SYSTEM, parent, {"changed": 0, "refused": []})
            self._db.change(lambda ledger: ledger.edit_parent(parent.job_id, _disarm))  # noqa: B023
        return False

    def _run_on_subjobs(self, command: Command, caller: Caller, parent: Progress, outcome: Changes) -> None:
        for page in Selection(caller, (), (), "").with_subjobs([parent]).pages(self._db, CHUNK):
            self._run_on_jobs(command, page, outcome)

    def _run_on_jobs(self, command: Command, seen: Sequence[Job], outcome: Changes) -> list[Job]:
        """Returns the jobs whose state doesn't allow the command."""
        ids = [job.id for job in seen if job.state in command.applies_to]

        def apply(ledger: Ledger) -> list[Job]:
            locked = ledger.lock(ids).values()
            skipped = [job for job in locked if job.state not in command.applies_to]
            changed = [job for job in locked if job.state in command.applies_to]
            for job in changed:
                command.apply(ledger, job)
            command.finish(ledger, changed)
            return skipped

        overtaken = self._db.change(apply) if ids else []
        outcome["changed"] += len(ids) - len(overtaken)
        return [job for job in seen if job.state not in command.applies_to] + overtaken


def _refuse(command: Command, job: Job, outcome: Changes) -> None:
    if job.state not in command.satisfied_by and len(outcome["refused"]) < PAGE_ROWS:
        outcome["refused"].append(
            {"JobID": job.id, "Reason": f"it is {job.state}, so it can't be {command.verb}"}
        )


class SlowQueueGuard:
    """Holds the jobs of queues whose expressions the filter found too slow."""

    def __init__(self, db: JobDb, match: Filter) -> None:
        self._db = db
        self._match = match

    def run_once(self) -> bool:
        for queue_id in list(self._match.slow_queues):
            if self._db.change(lambda ledger: _hold_some(ledger, queue_id)) < CHUNK:  # noqa: B023
                self._match.slow_queues.discard(queue_id)
        return bool(self._match.slow_queues)


def _hold_some(ledger: Ledger, queue_id: int) -> int:
    waiting = sa.select(jobs.c.id).where(jobs.c.state == State.WAITING.value, jobs.c.queue_id == queue_id)
    locked = ledger.lock(row.id for row in ledger.tx.rows(waiting.limit(CHUNK)))
    for job in locked.values():
        if job.state is State.WAITING and job.queue_id == queue_id:
            ledger.move(job, State.HELD, TOO_SLOW, Source.MATCH_MAKER)
    return len(locked)
