"""Brings an archived family back into the Job DB under its own ids, a bounded chunk at a time.

It is a departure in reverse, and the family counts as sealed until it is whole: the parent comes first, and
`cleared` falls to 0. Any server can repeat any step.

The Provenance DB keeps its copy, which readers look at only for jobs that the Job DB lacks, and which the
next archiving replaces. It also keeps the attempts' accounting facts, and each job's `booked` says so.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.errors import Conflict, NotFound
from dirac_wms.core.pacing import Pacer
from dirac_wms.core.states import State
from dirac_wms.db import tables as t
from dirac_wms.db.counters import counter
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.provenance.tables import expiries, families
from dirac_wms.db.tables.archive_tables import departures, endings, fetches
from dirac_wms.services.archive.moving import COPIED, within_a_chunk
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.output_names.output_listing import namer_of
from dirac_wms.services.data.output_names.producers import load_producers, save_producer
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions
from dirac_wms.services.jobdb.families import Family, load_families
from dirac_wms.services.jobdb.jobs import Job, as_row
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import snapshot
from dirac_wms.services.jobdb.rows import Carrier, OfJobs
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.monitoring.search_index import mark_returned
from dirac_wms.services.receiver.registration import list_dependencies
from dirac_wms.services.sandboxes.kept_output import expired, purged
from dirac_wms.services.sandboxes.sandbox_refs import holds_of

CHUNK = 250
# Whatever its Lifetime, a family stays this long, so that whoever asked for it can change it.
_LEAST_STAY_SECONDS = 600

_CARRIERS = {key: Carrier(key) for key in COPIED}
_THIS = departures.c.job_id == sa.bindparam("job")
_RETURNING = sa.select(departures).where(departures.c.is_returning)
_OWNERS = _RETURNING.add_columns(
    sa.select(t.jobs.c.owner).where(t.jobs.c.id == departures.c.job_id).scalar_subquery().label("owner")
)
_MAY_NOT_EXPIRE = OfJobs(fetches.update().values(archived=False), fetches.c.job_id)
_A_DELETED_RESULT = (
    sa.select(expiries.c.job_id)
    .join(t.jobs, t.jobs.c.id == expiries.c.job_id)
    .where(expiries.c.job_id.between(sa.bindparam("first"), sa.bindparam("last")))
    .where(t.jobs.c.state == State.OUTPUTREADY.value)
    .limit(1)
)

_Rows = dict[sa.Column[Any], Sequence[Any]]


class Unarchiver:
    def __init__(
        self, db: JobDb, archive: Database, descriptions: Descriptions, settings: ServerSettings, pacer: Pacer
    ) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self._settings = settings
        self._pacer = pacer

    def begin(self, root_id: int, with_inputs: bool, with_results: bool) -> None:
        """Brings the parent, or the lone job. It does nothing if that is in the Job DB."""

        def read(archive: Transaction) -> tuple[Job, Family, _Rows, bool]:
            snapshot(archive)
            row = archive.row(SELECT_JOBS, keys=[root_id])
            if not row or row.parent_id:
                raise NotFound(f"the archive has no submission {root_id}")
            (family,) = load_families(archive, [root_id])
            return Job.from_row(row), family, _read(archive, [root_id]), _lacks_results(archive, family)

        batch = self._db.read(lambda tx: counter(tx, "archived"))
        root, family, rows, lacks_results = self._archive.read(read)
        submission = self._descriptions.of(root)
        if with_results and lacks_results and _passes_results_on(submission.description):
            raise Conflict(
                f"job {root_id} is archived, and the output of its subjobs is no longer kept, so it can't be "
                "used again: run them all with `mend --all`, or submit the job anew"
            )

        def bring(ledger: Ledger) -> None:
            tx = ledger.tx
            # With a new batch, what was read may be from before another stay in the Job DB.
            if counter(tx, "archived", lock=True) != batch:
                return
            ledger.exclude_others()
            if tx.row(SELECT_JOBS, keys=[root_id]):
                return
            held = {hold.sha256 for hold in holds_of(tx, [root_id], True)}
            for name, sha256 in submission.stored.inputs.items() if with_inputs else ():
                if sha256 not in held:
                    raise Conflict(
                        f"job {root_id} is archived, and its input {name} is no longer kept: "
                        "give it again with `mend`, or submit the job anew"
                    )
            _write(tx, [root_id], rows)
            rest = family.size - 1
            counts = {"copied": family.size, "planned": rest, "cleared": rest}
            tx.insert(departures, [family._asdict() | counts], purge=False, is_returning=True)

        self._db.change(bring)

    def run_once(self) -> bool | float:
        """A step for each family that is on its way back. Says whether there is more, or when."""
        more, waits = False, []
        for row in self._db.read(lambda tx: tx.rows(_OWNERS)):
            with self._pacer.charging(row.owner):
                if delay := self._pacer.delay(row.owner):
                    waits.append(delay)
                elif not self._descriptions.is_ready(row.job_id):
                    waits.append(PARSING_POLL_SECONDS)
                else:
                    more |= self.step(row.job_id)
        return more or min(waits, default=False)

    def step(self, root_id: int) -> bool:
        """False if the family isn't on its way back."""
        if not (seen := self._db.read(lambda tx: _return_of(tx, root_id))):
            return False
        if seen.cleared:
            self._bring_subjobs(seen)
        else:
            self._finish(seen)
        return True

    def _bring_subjobs(self, seen: Any) -> None:
        def read(archive: Transaction) -> tuple[list[int], _Rows]:
            snapshot(archive)
            last = range(seen.first_id, seen.first_id + seen.cleared)[: -CHUNK - 1 : -1]
            ids = sorted(within_a_chunk(archive, last))
            return ids, _read(archive, ids)

        def bring(ledger: Ledger) -> None:
            ledger.exclude_others()
            if _return_of(ledger.tx, seen.job_id) == seen and own_row(ledger.tx) == parent:
                _write(ledger.tx, ids, rows)
                rest = seen.cleared - len(ids)
                ledger.tx.execute(
                    departures.update().where(_THIS), job=seen.job_id, planned=rest, cleared=rest
                )

        def own_row(tx: Transaction) -> Any:
            """It changes with each stay in the Job DB, so rows from before an earlier one aren't written."""
            return tx.row(SELECT_JOBS, keys=[seen.job_id])

        parent = self._db.read(own_row)
        ids, rows = self._archive.read(read)
        self._db.change(bring)

    def _finish(self, seen: Any) -> None:
        root_id = seen.job_id
        submission = self._descriptions.get(root_id)
        needed = sorted(set(submission.description.depends_on))

        def end_retention(archive: Transaction) -> dict[int, str]:
            counter(archive, "recorded", lock=True)
            if self._db.read(lambda tx: _return_of(tx, root_id)) == seen:
                archive.execute(families.delete().where(families.c.job_id == root_id))
            return {row.id: row.state for row in archive.rows_in(SELECT_JOBS, needed)}

        def unseal(ledger: Ledger) -> None:
            tx = ledger.tx
            if counter(tx, "archived", lock=True) != batch:
                return  # a job that it depends on may have just left
            ledger.exclude_others()
            if _return_of(tx, root_id) != seen:
                return
            tx.execute(departures.delete().where(_THIS), job=root_id)
            live = {row.id for row in tx.rows_in(SELECT_JOBS, needed)}
            list_dependencies(tx, root_id, needed, {n: state for n, state in states.items() if n not in live})
            self._enrol(ledger, ledger.lock([root_id])[root_id], submission)

        batch = self._db.read(lambda tx: counter(tx, "archived"))
        states = self._archive.write(end_retention)
        self._db.change(unseal)

    def _enrol(self, ledger: Ledger, root: Job, submission: Submission) -> None:
        """Restores what archiving dropped."""
        tx, lifetime = ledger.tx, submission.description.lifetime_seconds
        ledger.remark(root, "Brought back from the archive", Source.JOB_MONITOR)
        stay = self._settings.archive_after_seconds if lifetime is None else lifetime
        due_at = tx.now + max(stay, _LEAST_STAY_SECONDS)
        tx.insert_row(endings, job_id=root.id, lifetime=lifetime, ended_at=tx.now, due_at=due_at, purge=False)
        namer, parent = namer_of(root, submission), load_progress(tx, [root.id]).get(root.id)
        if namer.writes and not submission.stored.remake and not load_producers(tx, [root.id]):
            save_producer(tx, namer.producer(*((parent.first_id, parent.total) if parent else (root.id, 1))))


def _return_of(tx: Transaction, root_id: int) -> Any:
    return tx.row(_RETURNING.where(_THIS), job=root_id)


def _passes_results_on(description: jdl.Description) -> bool:
    waits = any(description.before) if isinstance(description, jdl.Combined) else description.edges
    return bool(waits) or any(part.merge for part in description.parts)


def _lacks_results(archive: Transaction, family: Family) -> bool:
    ids = family.subjobs
    return bool(ids) and bool(
        purged(archive, [family.job_id]) or archive.row(_A_DELETED_RESULT, first=ids[0], last=ids[-1])
    )


def _read(archive: Transaction, ids: Sequence[int]) -> _Rows:
    """As they are to be in the Job DB."""
    rows: _Rows = {key: carrier.read(archive, ids) for key, carrier in _CARRIERS.items()}
    jobs = [Job.from_row(row) for row in rows[t.jobs.c.id]]
    gone = expired(archive, jobs)
    last = {row.job_id: row.number for row in sorted(rows[t.attempts.c.job_id], key=lambda row: row.number)}
    for job in jobs:
        job.booked = last.get(job.id, 0)
        if job.id in gone:
            job.learning = replace(job.learning, deleted_output=job.attempts)
    rows[t.jobs.c.id] = [as_row(job) for job in jobs]
    # The archive has no secrets, and an empty one could be guessed.
    secret = {"secret": secrets.token_hex(16)}
    rows[t.attempts.c.job_id] = [
        tuple((row._asdict() | secret).values()) for row in rows[t.attempts.c.job_id]
    ]
    return rows


def _write(tx: Transaction, ids: Sequence[int], rows: _Rows) -> None:
    for key, some in rows.items():
        _CARRIERS[key].write(tx, some)
    _MAY_NOT_EXPIRE.change(tx, ids)
    mark_returned(tx, ids)
