"""What kill, hold, release, reschedule, modify, suspend and resume each do to a job and to a parent."""

from abc import ABC, abstractmethod
from dataclasses import replace

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import RESTORED_REASON, Intent, Mending, Phase, Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import CHANGES_BYTES
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.jobdb.jobs import Job, merge_changes
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.merges import reset_merges_above
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.payload_commands import Wanted, edit_orders
from dirac_wms.services.jobdb.second_attempts import switch_second
from dirac_wms.services.optimizer.dependency_checker import check_again
from dirac_wms.wire.shared import WOULD_REPEAT

_UNSTARTED = frozenset({State.READY, State.WAITING, State.QUEUED, State.RESCHEDULED})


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

    def can_change(self, job: Job) -> bool:
        return job.state in self.applies_to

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
        parent.kill(self.reason)


class CutOff(Kill):
    def __init__(self) -> None:
        self.source, self.reason = Source.JOB_MONITOR, "Killed at its Deadline"


class Hold(Command):
    verb = "held"
    applies_to = _UNSTARTED
    satisfied_by = frozenset({State.HELD})

    def __init__(self, caller: Caller, reason: str = "") -> None:
        super().__init__(caller)
        if reason:
            self.reason += f": {reason}"

    def can_change(self, job: Job) -> bool:
        """It takes over a restore's hold, so that `db resume` leaves the job held."""
        is_restored = job.state is State.HELD and job.minor_status.startswith(RESTORED_REASON)
        return is_restored or super().can_change(job)

    def apply(self, ledger: Ledger, job: Job) -> None:
        if job.state is State.HELD:
            return ledger.note(job, self.reason, self.source)
        self._revoke(ledger, job)
        return ledger.move(job, State.HELD, self.reason, self.source)

    def edit_parent(self, parent: Progress) -> None:
        parent.intent, parent.reason = Intent.HOLD, self.reason


class HoldForParent(Hold):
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
            check_again(parent)


class Reschedule(Command):
    verb = "rescheduled"
    applies_to = frozenset({State.FAILED, State.KILLED})
    satisfied_by = _UNSTARTED

    def apply(self, ledger: Ledger, job: Job) -> None:
        if job.attempts:
            # To ask for another run is not to ask for its lines twice, unless the job has just said so.
            job.learning = replace(job.learning, has_run=not job.minor_status.startswith(WOULD_REPEAT))
        job.failures = job.losses = job.interruptions = 0
        job.exit_code = None
        ledger.move(job, State.RESCHEDULED, self.reason, self.source)
        ledger.make_due(job, ledger.tx.now)
        if job.parent_id:
            ledger.edit_parent(job.parent_id, self._revive)

    def edit_parent(self, parent: Progress) -> None:
        # Otherwise its first subjob revives it, or it would pass from Killed through Failed.
        if parent.phase is Phase.CUT_SHORT:
            parent.phase = Phase.SPLITTING
        if parent.phase is Phase.OPEN and parent.files_refused:
            parent.phase = Phase.CHECK  # it opens anew, and tries those files again
        if parent.phase is not Phase.SPLIT:
            self._revive(parent)
            check_again(parent)

    def finish(self, ledger: Ledger, changed: list[Job]) -> None:
        reset_merges_above(ledger, changed, self.source)
        input_versions.renew(ledger.tx, changed)

    def allows_parent(self, state: State, parent: Progress) -> bool:
        return parent.counts[State.OUTPUTREADY] < parent.total or state is not State.OUTPUTREADY

    def _revive(self, parent: Progress) -> None:
        # A mend's redo may come to a subjob after a kill, which must then stand.
        if parent.intent is Intent.KILL and parent.mending != Mending.STOPPING:
            parent.intent, parent.reason = Intent.RUN, ""


def _check_size(changes_bytes: int) -> None:
    if changes_bytes > CHANGES_BYTES:
        raise BadInput(f"the values that modify has set on a job may take {CHANGES_BYTES // 1024} kB in all")


class Modify(Command):
    verb = "modified"
    applies_to = _UNSTARTED | {State.HELD, State.FAILED, State.KILLED}

    def __init__(self, caller: Caller, changes: dict[str, str]) -> None:
        super().__init__(caller)
        if not changes:
            raise BadInput("no change is given")
        _check_size(sum(map(len, [*changes, *changes.values()])))  # before it costs a parse
        self._changes = jdl.check_changes(changes)
        self._note = (
            f"{self.reason}: {', '.join(f'{name}={value}' for name, value in self._changes.items())}"[:1000]
        )

    def apply(self, ledger: Ledger, job: Job) -> None:
        job.changes = self._added_to(job.changes)
        if job.state is State.QUEUED:
            self._revoke(ledger, job)
            ledger.move(job, State.WAITING, "Taken back from its pilot", self.source)
        if job.state is State.WAITING:
            ledger.move(job, State.READY, self._note, self.source)
            ledger.make_due(job, ledger.tx.now)
        else:
            ledger.remark(job, self._note, self.source)

    def edit_parent(self, parent: Progress) -> None:
        parent.changes = self._added_to(parent.changes)

    def _added_to(self, earlier: str) -> str:
        merged = merge_changes(earlier, self._changes)
        _check_size(len(merged.encode()))
        return merged

    def allows_parent(self, state: State, parent: Progress) -> bool:
        return parent.counts[State.OUTPUTREADY] < parent.total or state is not State.OUTPUTREADY


class _Switch(Command):
    target: State

    def apply(self, ledger: Ledger, job: Job) -> None:
        switch_second(ledger, job, self.target, self.reason, self.source)
        ledger.move(job, self.target, self.reason, self.source)

    def edit_parent(self, parent: Progress) -> None:
        """It covers the subjobs that run now. Others may still start."""

    def finish(self, ledger: Ledger, changed: list[Job]) -> None:
        def edit(orders: Wanted) -> None:
            orders.suspended = self.target is State.SUSPENDED

        edit_orders(ledger, [job.id for job in changed], edit)


class Suspend(_Switch):
    verb = "suspended"
    target = State.SUSPENDED
    applies_to = frozenset({State.RUNNING})
    satisfied_by = frozenset({target})


class Resume(_Switch):
    verb = "resumed"
    target = State.RUNNING
    applies_to = frozenset({State.SUSPENDED})
    satisfied_by = frozenset({target})
