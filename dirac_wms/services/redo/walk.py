"""Takes a redo one bounded step further. Any step can be repeated, by any server.

Each listed job is sent back, which makes its files outdated, and then the jobs that read those are listed.
A job records what it reads before it looks whether that is outdated, so none slips between the two.
Only when no job is left are they all let go, and so no new result ever stands beside an old one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.core.errors import Conflict
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import KEYS, LostRace, Transaction, chunks
from dirac_wms.db.tables import attempts
from dirac_wms.db.tables.redo_tables import redos
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.checkpoints.discarding import discard_checkpoint
from dirac_wms.services.common.steps import CHUNK
from dirac_wms.services.control.commands import Kill, Reschedule
from dirac_wms.services.data import replicas
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.naming import Batch
from dirac_wms.services.data.output_names.output_listing import OutputLister
from dirac_wms.services.data.output_names.producers import (
    load_producers,
    originals,
    with_claims,
    with_remakes,
)
from dirac_wms.services.data.redone import notes, outdated_jobs
from dirac_wms.services.jobdb.families import confirm_unsealed, sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.merges import reset_merges_above
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.optimizer.redone_inputs import redo_subject
from dirac_wms.services.redo import worklist
from dirac_wms.services.redo.readers import Readers
from dirac_wms.services.redo.worklist import Step

JOBS_A_STEP = 250
# A step sends back fewer if they have more files and names than this.
_ROWS_A_STEP = 2000
_SUCCEEDED = sa.select(attempts.c.job_id).where(
    attempts.c.job_id.in_(KEYS), attempts.c.outcome == Outcome.SUCCEEDED.value
)


@dataclass(slots=True)
class Walk:
    db: JobDb
    readers: Readers
    lister: OutputLister
    monitor: JobMonitor
    redo_id: int
    # By submission, why it can't be brought back from the archive.
    lost: dict[int, str] = field(default_factory=dict)
    _taken: set[range] = field(default_factory=set)
    _compared: set[tuple[int, str]] = field(default_factory=set)
    _later: dict[int, list[tuple[Job, replicas.DataFile]]] = field(default_factory=dict)

    def step(self) -> bool:
        """False once the redo is over."""
        if not (redo := self.db.read(partial(worklist.load, redo_id=self.redo_id))):
            return False
        if redo.is_walked:
            self.db.change(partial(self._let_go, redo=redo))
        elif redo.has_names:
            self._list_stale(redo)
        elif ids := self._at(Step.LISTED, JOBS_A_STEP):
            self._send_back(redo, ids)
        elif ids := self._at(Step.SENT_BACK, CHUNK):
            self._follow(redo, ids)
        else:
            self.db.change(self._end_walk)
        return True

    def _at(self, step: Step, most: int) -> list[int]:
        return self.db.read(lambda tx: worklist.at_step(tx, self.redo_id, step, most))

    def _goes_on(self, ledger: Ledger) -> bool:
        """False if another server has ended the walk. Otherwise none can before the commit."""
        ledger.exclude_others()
        redo = worklist.load(ledger.tx, self.redo_id)
        if not redo or redo.is_walked:
            return False
        if redo.due_at > ledger.tx.now:
            self._set(ledger, due_at=ledger.tx.now + worklist.PATIENCE_SECONDS)
        return True

    def _set(self, ledger: Ledger, **values: object) -> None:
        ledger.tx.execute(redos.update().where(worklist.THIS_REDO), redo=self.redo_id, **values)

    def _list(self, job_ids: Iterable[int]) -> None:
        def add(ledger: Ledger, some: Sequence[int]) -> None:
            if self._goes_on(ledger):
                worklist.add(ledger.tx, self.redo_id, some)

        for some in chunks(sorted(job_ids), CHUNK):
            self.db.change(partial(add, some=some))

    def _list_stale(self, redo: Any) -> None:
        names = self.db.read(partial(worklist.names_of, redo_id=self.redo_id))

        def note(ledger: Ledger, some: Sequence[str]) -> None:
            if self._goes_on(ledger):
                files = replicas.files_named(ledger.tx, some)
                renamed = replicas.superseded_among(ledger.tx, set(some) - files.keys())
                ids = {name: files[name].id if name in files else 0 for name in some if name not in renamed}
                notes.write(ledger, redo.scope, ids, redo_id=self.redo_id)

        for some in chunks(names, CHUNK):
            self.db.change(partial(note, some=some))
        for found in self.readers.of_files(names):
            own = [each for each in found if worklist.covers(redo.scope, each.job)]
            self._list(job.id for job, _, hindrance in self.readers.stale(own) if not hindrance)
        self.db.change(lambda ledger: self._set(ledger, names=None))

    def _send_back(self, redo: Any, ids: list[int]) -> None:
        found = self.readers.jobs(ids)
        for root_id in sorted({job.root_id for job in found.values()} - self.lost.keys()):
            try:
                self.monitor.bring_back(root_id, with_results=not found.get(root_id))
            except Conflict as error:
                self.lost[root_id] = error.message
        for parent in (job for job in found.values() if job.is_parent and job.id not in self.lost):
            progress = self.db.read(partial(load_progress, parent_ids=[parent.id])).get(parent.id)
            if not progress:
                return None
            self._list(range(progress.first_id, progress.first_id + min(progress.leaves, progress.created)))
        self.lister.catch_up()
        jobs = [job for job in found.values() if not job.is_parent]
        outputs = {job.id: self.readers.outputs(job) for job in jobs if job.root_id not in self.lost}
        rows = accumulate(len(batch.names) + len(batch.covers) for batch in outputs.values())
        if beyond := [job_id for job_id, count in zip(outputs, rows, strict=True) if count > _ROWS_A_STEP][
            1:
        ]:
            return self._send_back(redo, [job_id for job_id in ids if job_id < beyond[0]])

        def send_back(ledger: Ledger) -> None:
            tx = ledger.tx
            locked = list(ledger.lock(outputs).values())
            roots = [job.root_id for job in locked]
            if len(locked) < len(outputs) or sealed(tx, roots):
                return  # they are brought back first
            if not self._is_listed(ledger, ids):
                return
            command = _command(redo)
            for job in locked:
                _stop(ledger, job, command)
            merges = reset_merges_above(ledger, locked, command.source)
            if not (self._goes_on(ledger) and self._is_listed(ledger, ids)):
                raise LostRace
            confirm_unsealed(ledger, roots)
            input_versions.renew(tx, locked)
            _claim(tx, locked, outputs)
            # A merge is marked at once, since it no longer counts as Outputready.
            _outdate(ledger, redo.scope, [*jobs, *merges], outputs)
            worklist.add(tx, self.redo_id, (merge.id for merge in merges))
            worklist.advance(tx, self.redo_id, ids, Step.SENT_BACK)

        return self.db.change(send_back)

    def _is_listed(self, ledger: Ledger, ids: list[int]) -> bool:
        return worklist.are_at(ledger.tx, self.redo_id, ids, Step.LISTED)

    def _follow(self, redo: Any, ids: list[int]) -> None:
        readers = self.readers
        jobs = [job for job in readers.jobs(ids).values() if not job.is_parent]
        made = readers.made(jobs)
        for found in readers.of_results(made):
            self._list_later(redo, [each.job for each in found])
        takers = {ids for _, ids in readers.takers(jobs)} - self._taken
        later = readers.jobs(chain.from_iterable(takers)).values()
        self._list(job.id for job in later if job.state is not State.KILLED)
        self._taken |= takers
        for job, file, maker_id in readers.expecting(
            [job for job in jobs if job.id not in made], self._later
        ):
            if worklist.covers(redo.scope, job):
                note = partial(
                    notes.write, scope=redo.scope, file_ids={file.name: file.id}, maker_id=maker_id
                )
                self.db.change(note)
                self._list_later(redo, [job])
        for found in readers.of_shared_input(jobs, self._compared):
            self._list(job.id for job, _, _ in readers.stale(found))

        def done(ledger: Ledger) -> None:
            if self._goes_on(ledger):
                worklist.advance(ledger.tx, self.redo_id, ids, Step.FOLLOWED)

        self.db.change(done)

    def _list_later(self, redo: Any, jobs: Sequence[Job]) -> None:
        own = [job for job in jobs if worklist.covers(redo.scope, job) and job.state is not State.KILLED]
        self._list({job.id for job in own} - self.readers.superseded(own))

    def _end_walk(self, ledger: Ledger) -> None:
        if self._goes_on(ledger) and not any(
            worklist.at_step(ledger.tx, self.redo_id, step, 1) for step in (Step.LISTED, Step.SENT_BACK)
        ):
            self._set(ledger, is_walked=True)

    def _let_go(self, ledger: Ledger, redo: Any) -> None:
        tx = ledger.tx
        ids = worklist.at_step(tx, self.redo_id, Step.FOLLOWED, CHUNK)
        locked = ledger.lock(set(ids) - load_progress(tx, ids).keys())
        # First, so that no job finds its input replaced without leave.
        if notes.accept(ledger, self.redo_id, redo.scope):
            return
        parents = load_progress(tx, list({job.parent_id for job in locked.values()} - {0}))
        for job in locked.values():
            if job.state not in FINAL and (parent := parents.get(job.parent_id)) and _stays_killed(parent):
                Kill(Caller(Role.USER, job.owner)).apply(ledger, job)
            elif job.state in (State.RESCHEDULED, State.READY):
                ledger.make_due(job, tx.now)
        ledger.signal([redo_subject(self.redo_id)])
        worklist.drop(tx, self.redo_id, ids)
        if not ids:
            tx.execute(redos.delete().where(worklist.THIS_REDO), redo=self.redo_id)


def _stays_killed(parent: Progress) -> bool:
    """Brought back, such a campaign would go on making subjobs. Its stale results are only outdated."""
    return parent.intent is Intent.KILL and parent.phase is not Phase.SPLIT


class _SendBack(Reschedule):
    def _revive(self, parent: Progress) -> None:
        if not _stays_killed(parent):
            super()._revive(parent)


def _command(redo: Any) -> Reschedule:
    is_operator = redo.scope == outdated_jobs.EVERYBODY
    command = _SendBack(Caller(Role.OPERATOR if is_operator else Role.USER, redo.asked_by))
    command.reason = redo.reason
    return command


def _stop(ledger: Ledger, job: Job, command: Reschedule) -> None:
    """It stays out of the Optimizer's hands until the redo lets it go."""
    if job.state in LEASED:
        ledger.close_attempt(job, Outcome.STOPPED, command.reason)
    if job.state in LEASED or job.state in FINAL:
        command.apply(ledger, job)
    elif job.state is State.WAITING:
        ledger.move(job, State.READY, command.reason, command.source)
    # A later node may have used an earlier one's result in ways that its staged files don't show.
    discard_checkpoint(ledger, job)
    job.learning, job.due_at = replace(job.learning, is_redone=True, is_void=False), None
    ledger.save(job)


def _claim(tx: Transaction, jobs: Sequence[Job], outputs: dict[int, Batch]) -> None:
    """So that patterns wait for them. The Optimizer checks later that the names are still theirs."""
    claiming, batches = with_claims(tx, list(outputs)), defaultdict[int, Batch](Batch)
    for job in (job for job in jobs if job.id not in claiming and outputs[job.id].names):
        batches[job.root_id].names += outputs[job.id].names
        batches[job.root_id].covers += outputs[job.id].covers
    for root_id, producer in load_producers(tx, batches).items():
        claims.record(tx, producer, batches[root_id])


def _outdate(ledger: Ledger, scope: str, jobs: Sequence[Job], outputs: dict[int, Batch]) -> None:
    tx = ledger.tx
    files = replicas.files_made_by(tx, with_remakes(tx, [job.id for job in jobs]))
    writers, names = set(originals(tx, (f.job_id for f in files)).values()), {f.name for f in files}
    # Later stages have waited for one that had no result, or have taken it as a gap.
    had_result = {row.job_id for row in tx.rows_in(_SUCCEEDED, list(outputs))}
    had_result.update(job.id for job in jobs if job.learning.withdrawn)
    adding = {
        n
        for n in had_result
        if (batch := outputs.get(n)) and any(name not in names for _, name in batch.names)
    }
    marked = {job.id: job for job in jobs if job.id in writers or job.id in adding}
    outdated_jobs.mark(tx, list(marked.values()), scope, adding)
    # Jobs that wait in a queue for them go back to waiting for their input.
    for name in names:
        replicas.announce(ledger, name)
