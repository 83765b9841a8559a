"""Redoes jobs in place, with everything that was made from their results."""

import math
import time
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import Conflict
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import Pacer, give_way
from dirac_wms.core.records import Derivation
from dirac_wms.db.tables.redo_tables import redos
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.data.output_names.output_listing import OutputLister
from dirac_wms.services.data.redone import notes
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.redo import worklist
from dirac_wms.services.redo.derived import Derived
from dirac_wms.services.redo.input_names import find_names
from dirac_wms.services.redo.readers import Readers
from dirac_wms.services.redo.walk import Walk

_DUE = (
    sa.select(redos.c.id, redos.c.asked_by).where(redos.c.due_at <= sa.bindparam("now")).order_by(redos.c.id)
)


class Redo:
    def __init__(
        self,
        db: JobDb,
        reader: JobReader,
        descriptions: Descriptions,
        lister: OutputLister,
        monitor: JobMonitor,
        pacer: Pacer,
        poll_seconds: float,
    ) -> None:
        self._db = db
        self._readers = Readers(reader, descriptions)
        self._lister = lister
        self._monitor = monitor
        self._pacer = pacer
        self._walks: dict[int, Walk] = {}  # the duty's
        self.duties = [
            Duty("redo", self.run_once, poll_seconds, lambda n: n.redo),
            Duty("redo note sweeper", lambda: notes.forget_old(db), 3600),
        ]

    def derived(self, caller: Caller, written: Sequence[str]) -> Derivation:
        return Derived(caller, self._readers, find_names(caller, self._readers, written)).result({})

    def files(
        self, caller: Caller, written: Sequence[str], dry_run: bool, withdraw: bool = False
    ) -> Derivation:
        """Redoes what is stale for these names and patterns. Raises Conflict before it changes anything.

        A removed file that only a pattern names may have been cleared away, and counts only with `withdraw`.
        """
        names = find_names(caller, self._readers, written)
        plan = Derived(caller, self._readers, names)
        if not withdraw:
            implied = set(names).difference(logical_names.clean(each, patterns=True) for each in written)
            plan.spare(implied - self._readers.files(implied).keys())
        plan.require_possible()
        if dry_run:
            return plan.result({})
        lost = {}
        for root_id in plan.submissions():
            try:
                self._monitor.bring_back(root_id)
            except Conflict as error:
                lost[root_id] = error.message
        plan.require_no_gap(lost)
        reason = f"Redone by {caller.owner}, since what it was made from has changed"
        # Even with no stale result, a job that has yet to run may be waiting for one of the files.
        return plan.result(lost | self.jobs(caller, (), reason, sorted(plan.names)))

    def jobs(
        self, caller: Caller, job_ids: Iterable[int], reason: str, names: Sequence[str] = ()
    ) -> dict[int, str]:
        """As `worklist.request`, and returns once the old results of all stages are outdated."""
        ids = list(job_ids)
        return self.finish(
            self._db.change(
                lambda ledger: worklist.request(ledger, caller, ids, reason, names, is_awaited=True)
            )
        )

    def finish(self, redo_id: int, deadline: float = math.inf) -> dict[int, str]:
        """Says, by submission, why archived ones can't run again. Their files are outdated all the same."""
        walk = self._walk(redo_id)
        while walk.step() and time.monotonic() < deadline:
            give_way()
        return walk.lost

    def run_once(self) -> bool | float:
        """A duty: a step for each redo that no call sees to. Says whether there is more, or when."""
        rows = self._db.read(lambda tx: tx.rows(_DUE, now=tx.now))
        self._walks = {row.id: self._walks.get(row.id) or self._walk(row.id) for row in rows}
        more, failure, waits = False, None, []
        for redo_id, owner in rows:
            if delay := self._pacer.delay(owner):
                waits.append(delay)
                continue
            try:
                with self._pacer.charging(owner):
                    more |= self._walks[redo_id].step()
            except NotParsed:
                waits.append(PARSING_POLL_SECONDS)
            except Exception as error:
                failure = error  # the others still go on
        if failure and not more and not waits:
            raise failure
        return more or min(waits, default=False)

    def _walk(self, redo_id: int) -> Walk:
        return Walk(self._db, self._readers, self._lister, self._monitor, redo_id)
