"""Suspend and resume. The state changes at once, and the attempt's orders carry that to its pilot."""

from dirac_wms.core.progress import Progress
from dirac_wms.core.states import State
from dirac_wms.services.commands import Command
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import Ledger
from dirac_wms.services.orders import Wanted, edit_orders


class _Switch(Command):
    target: State

    def apply(self, ledger: Ledger, job: Job) -> None:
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
