"""The Job Monitor agent: archives families when they are due and on `delete`, and brings them back."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.pacing import Pacer, give_way
from dirac_wms.core.records import Refusal
from dirac_wms.core.states import FINAL
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables.archive_tables import departures
from dirac_wms.services.archive.moving import Mover
from dirac_wms.services.archive.retention import Retention
from dirac_wms.services.archive.sealing import BATCH, Sealer
from dirac_wms.services.archive.unarchiving import Unarchiver
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.deadlines import Expiry
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.families import IS_LEAVING, sealed
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.monitoring.job_log import JobLog
from dirac_wms.services.sandboxes.fetches import Fetches
from dirac_wms.services.sandboxes.sandboxes import Sandboxes

# `delete` works this long itself, so that its caller sees the result, and leaves the rest to the duties.
_FOLLOW_UP_SECONDS = 5
_LEAVING = sa.select(sa.func.count()).select_from(departures).where(IS_LEAVING)


class Deletion(TypedDict):
    changed: int
    refused: list[Refusal]
    postponed: list[Refusal]  # these are among the changed, and go as soon as they can


class JobMonitor:
    def __init__(
        self,
        db: JobDb,
        archive: Database,
        reader: JobReader,
        descriptions: Descriptions,
        sandboxes: Sandboxes,
        job_log: JobLog,
        settings: ServerSettings,
        pacer: Pacer,
    ) -> None:
        self._pacer = pacer
        self._db = db
        self._reader = reader
        self._job_log = job_log
        self.sealer = Sealer(db, archive, settings)
        self.mover = Mover(db, archive)
        self.unarchiver = Unarchiver(db, archive, descriptions, settings, pacer)
        self.retention = Retention(db, archive, descriptions, settings)
        self.fetches = Fetches(db, reader, descriptions, settings)
        self._moving = threading.Lock()  # a second thread would only repeat the same chunk
        poll = settings.poll_seconds
        self.duties = [
            Duty("job monitor", self.run_once, poll),
            Duty("unarchiver", self.unarchiver.run_once, poll),
            Duty("expiry", Expiry(db).run_once, poll),
            Duty("retention", self.retention.run_once, poll),
            Duty("sandbox collector", sandboxes.collect, poll),
        ]

    def run_once(self) -> bool | float:
        """Says whether there is more, or when. A large family goes at its owner's pace."""
        more = self.sealer.note_endings()
        if self._db.read(lambda tx: tx.scalar(_LEAVING)) < BATCH and (due := self.sealer.due()):
            self.sealer.seal(due)
            more = True
        if not (owner := self.mover.main_owner()):
            return self._move() or more
        if delay := self._pacer.delay(owner):
            return more or delay
        with self._pacer.charging(owner):
            return self._move() or more

    def _move(self) -> bool:
        with self._moving:
            copied = self.mover.copy()
            self._job_log.catch_up()  # it reads the history that is about to go
            return self.mover.clear() or copied

    def bring_back(self, root_id: int, with_inputs: bool = True, with_results: bool = True) -> None:
        """Returns once this family is in the Job DB and unsealed. It doesn't ask who wants that.

        Raises Conflict if it is to come with an input sandbox, or with results for a merge, that are gone.
        The other parts of its sample come too.
        """
        for part in reversed(self._db.read(lambda tx: samples.parts_of(tx, root_id))):
            self._bring_back(part, with_inputs, with_results)

    def _bring_back(self, root_id: int, with_inputs: bool, with_results: bool) -> None:
        def look(tx: Transaction) -> tuple[bool, bool]:
            return bool(tx.row(SELECT_JOBS, keys=[root_id])), bool(sealed(tx, [root_id]))

        while (found := self._reader.live(look)) != (True, False):
            if not found[0]:
                self.unarchiver.begin(root_id, with_inputs, with_results)
            elif not self.unarchiver.step(root_id):
                self._move()  # it has yet to arrive there
            give_way()

    def delete(self, selection: Selection, sandboxes: bool = False) -> Deletion:
        """Archives families that have ended. With `sandboxes`, it frees those too, of archived jobs also."""
        self._reader.check(selection)
        outcome: Deletion = {"changed": 0, "refused": [], "postponed": []}
        deadline, parents = time.monotonic() + _FOLLOW_UP_SECONDS, set[int]()
        for page in self._reader.pages(selection, BATCH):
            parents.update(found.job.id for found in page if found.job.is_parent)
            ended = []
            for job, archived, _ in page:
                if job.parent_id in parents or (archived and not sandboxes):
                    continue
                if job.parent_id:
                    _note(outcome["refused"], job.id, f"it goes with its parent: name job {job.parent_id}")
                elif job.state not in FINAL:
                    _note(outcome["refused"], job.id, f"it is {job.state}: kill it, or wait for its end")
                else:
                    ended.append(job.id)
            outcome["changed"] += len(ended)
            for job_id, reason in self._send_off(ended, sandboxes, deadline).items() if ended else ():
                _note(outcome["postponed"], job_id, reason)
        return outcome

    def _send_off(self, root_ids: Sequence[int], purge: bool, deadline: float) -> dict[int, str]:
        def follow_up(step: Callable[[], object]) -> None:
            while time.monotonic() < deadline and step():
                give_way()

        self.sealer.hurry(root_ids, purge)
        if purge:
            self.retention.hurry(root_ids)
        if time.monotonic() > deadline:
            return {}
        try:
            staying = self.sealer.seal(root_ids)
            follow_up(lambda: self._db.read(lambda tx: sealed(tx, root_ids)) and self._move())
            if purge:
                follow_up(self.retention.run_once)
        except Unavailable as error:
            return dict.fromkeys(root_ids, error.message)
        return staying


def _note(notes: list[Refusal], job_id: int, reason: str) -> None:
    if len(notes) < PAGE_ROWS:
        notes.append({"JobID": job_id, "Reason": reason})
