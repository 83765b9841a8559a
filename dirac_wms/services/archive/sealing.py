"""Decides which families leave the Job DB, and seals them so that nothing changes them any more."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.tables import attempts, history, jobs, pilots, results
from dirac_wms.db.tables.archive_tables import departures, dependencies, endings
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.families import IS_LEAVING, Family, load_families, sealed
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.matching.resources import PilotState

BATCH = 250
_HISTORY_ROWS = 20_000
# A pilot that keeps calling has stopped a payload and sent its logs by then. A silent one gets longer.
_STOPPING_SECONDS = 600
_SILENT_SECONDS = 7 * 24 * 3600
_LONGEST_PAUSE_SECONDS = 300
_FINAL = [state.value for state in FINAL]

# Subqueries, since a planner may choose to drive a join from the jobs.
_ENDED = sa.select(history.c.job_id).where(
    history.c.id.between(sa.bindparam("first"), sa.bindparam("last")),
    history.c.state.in_(_FINAL),
    sa.select(jobs.c.parent_id).where(jobs.c.id == history.c.job_id).scalar_subquery() == 0,
)
_ENDINGS = sa.select(endings).where(endings.c.job_id.in_(KEYS))
_UPDATE = endings.update().where(endings.c.job_id.in_(KEYS))
_DROP = endings.delete().where(endings.c.job_id.in_(KEYS))
_DUE = sa.select(endings.c.job_id).where(endings.c.due_at <= sa.bindparam("now")).limit(BATCH)
_OLD = (
    sa.select(endings.c.job_id)
    .where(endings.c.due_at.is_(None), endings.c.ended_at <= sa.bindparam("by"))
    .limit(BATCH)
)
_LEAVING = sa.select(departures.c.job_id).where(departures.c.job_id.in_(KEYS), IS_LEAVING)
_NEEDER_STATE = sa.select(jobs.c.state).where(jobs.c.id == dependencies.c.job_id).scalar_subquery()
_NEEDED = sa.select(dependencies.c.needed_id, dependencies.c.job_id).where(_NEEDER_STATE.not_in(_FINAL))
_UNREPORTED = (
    sa.select(
        attempts.c.job_id,
        attempts.c.number,
        attempts.c.started_at,
        attempts.c.closed_at,
        *(
            sa.select(column).where(pilots.c.id == attempts.c.pilot_id).scalar_subquery().label(column.name)
            for column in (pilots.c.state, pilots.c.lease_seconds, pilots.c.lease_expires_at)
        ),
    )
    .where(attempts.c.outcome.not_in([Outcome.RETURNED.value, Outcome.REFUSED.value]))
    .where(~sa.exists().where(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
)


class Sealer:
    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings) -> None:
        self._db = db
        self._archive = archive
        self._settings = settings
        self._noted = 0

    def note_endings(self) -> bool:
        """Follows the history, so that ending a job costs nothing more. Says whether there is more of it."""

        def read(tx: Transaction) -> tuple[int, int, int, list[int]]:
            saved, end = counter(tx, "noted"), counter(tx, "history")
            first = max(saved, self._noted) + 1
            last = min(end, first + _HISTORY_ROWS)
            return saved, last, end, [row.job_id for row in tx.rows(_ENDED, first=first, last=last)]

        saved, last, end, ids = self._db.read(read)

        def save(ledger: Ledger) -> None:
            _refresh(ledger, ids[-BATCH:])
            set_counter(ledger.tx, "noted", max(last, counter(ledger.tx, "noted")))

        for start in range(0, len(ids) - BATCH, BATCH):
            self._db.change(lambda ledger: _refresh(ledger, ids[start : start + BATCH]))  # noqa: B023
        if ids or last - saved >= _HISTORY_ROWS:
            self._db.change(save)
        self._noted = last
        return last < end

    def hurry(self, root_ids: Sequence[int], purge: bool) -> None:
        """Makes these due now, unless they run again first."""

        def mark(ledger: Ledger) -> None:
            wishes = {"purge": True} if purge else {}
            ended = list(_refresh(ledger, root_ids))
            ledger.tx.change_in(_UPDATE, ended, due_at=ledger.tx.now, **wishes)
            if purge:
                ledger.tx.change_in(
                    departures.update().where(departures.c.job_id.in_(KEYS)), root_ids, **wishes
                )

        self._db.change(mark)

    def due(self) -> list[int]:
        def read(tx: Transaction) -> list[int]:
            by = tx.now - self._settings.archive_after_seconds
            return [row.job_id for row in [*tx.rows(_DUE, now=tx.now), *tx.rows(_OLD, by=by)]][:BATCH]

        return self._db.read(read)

    def seal(self, root_ids: Sequence[int]) -> dict[int, str]:
        """Seals those that are due and free to go. Returns why each of the others must stay for now."""
        asked = self._db.read(lambda tx: samples.samples_of(tx, root_ids))
        root_ids = sorted({*root_ids, *(part for parts in asked.values() for part in parts)})

        def study(tx: Transaction) -> tuple[dict[int, Any], list[Family], dict[int, str]]:
            roots = {row.id: row for row in tx.rows_in(SELECT_JOBS, root_ids) if row.state in FINAL}
            families = load_families(tx, list(roots))
            return roots, families, self._unreported(tx, families)

        seen, families, staying = self._db.read(study)
        # This also keeps jobs unsealed, and so open to `reschedule`, while the Provenance DB is down.
        staying |= self._archive.read(lambda tx: _taken_ids(tx, families, seen))

        def seal(ledger: Ledger) -> dict[int, str]:
            tx, ended = ledger.tx, _refresh(ledger, root_ids)
            of_samples = _unsealed_parts(tx, root_ids)
            ready = {n for n, ending in ended.items() if n in seen and ending.ended_at == seen[n].updated_at}
            ripe = {job_id for job_id in ready if self._due_at(ended[job_id]) <= tx.now}
            # A sample goes when its newest part does.
            ripe |= {job_id for job_id in ready & of_samples.keys() if of_samples[job_id][-1] in ripe}
            due = [family for family in families if family.job_id in ripe]
            reasons = staying | _needed(tx, due)
            free = ripe - reasons.keys()
            for job_id in free & of_samples.keys():
                if kept := [part for part in of_samples[job_id] if part not in free]:
                    reasons[job_id] = f"job {kept[-1]} is a part of the same sample, which is archived as one"
            going = [family for family in due if family.job_id not in reasons]
            rows = [{**family._asdict(), "purge": ended[family.job_id].purge} for family in going]
            tx.insert(departures, rows, copied=0, planned=0, cleared=0)
            tx.change_in(_DROP, [family.job_id for family in going])
            for job_id in reasons.keys() & {family.job_id for family in due}:
                pause = min(max((tx.now - ended[job_id].ended_at) / 4, 1), _LONGEST_PAUSE_SECONDS)
                tx.change_in(_UPDATE, [job_id], due_at=tx.now + pause)
            return reasons

        return self._db.change(seal)

    def _due_at(self, ending: Any) -> float:
        usual = ending.ended_at + self._settings.archive_after_seconds
        return float(usual if ending.due_at is None else ending.due_at)

    def _unreported(self, tx: Transaction, families: Sequence[Family]) -> dict[int, str]:
        lease, reasons = self._settings.lease_seconds, {}
        for root_id, row in _rows_of(tx, _UNREPORTED, attempts.c.job_id, families):
            # A silent pilot has no lease.
            called_at = (row.lease_expires_at or 0) - (row.lease_seconds or lease)
            patience = max(lease, _STOPPING_SECONDS) if row.started_at else lease
            is_over = row.state == PilotState.ENDED or called_at > row.closed_at + patience
            if not is_over and tx.now < row.closed_at + _SILENT_SECONDS:
                reasons[root_id] = f"attempt {row.number} of job {row.job_id} may still report what it used"
        return reasons


def _refresh(ledger: Ledger, root_ids: Sequence[int]) -> dict[int, Any]:
    """Brings these families' rows up to date. Returns those that have ended and aren't sealed."""
    ledger.exclude_others()
    tx, ids = ledger.tx, sorted(set(root_ids))
    known, leaving = {row.job_id: row for row in tx.rows_in(_ENDINGS, ids)}, sealed(tx, ids)
    changed = []
    for job in tx.rows_in(SELECT_JOBS, ids):
        ended_at, before = job.updated_at if job.state in FINAL else None, known.get(job.id)
        if job.id not in leaving and ended_at != (before and before.ended_at):
            lifetime = before and before.lifetime
            due_at = None if lifetime is None or ended_at is None else ended_at + lifetime
            changed.append(
                {
                    "job_id": job.id,
                    "lifetime": lifetime,
                    "ended_at": ended_at,
                    "due_at": due_at,
                    "purge": False,
                }
            )
    if changed:
        tx.change_in(_DROP, [row["job_id"] for row in changed])
        tx.insert(endings, changed)
        known = {row.job_id: row for row in tx.rows_in(_ENDINGS, ids)}
    return {job_id: row for job_id, row in known.items() if row.ended_at is not None}


def _unsealed_parts(tx: Transaction, root_ids: Sequence[int]) -> dict[int, list[int]]:
    """For those of a sample, its parts that are in the Job DB, or on their way back there."""
    found = samples.samples_of(tx, root_ids)
    parts = sorted({part for some in found.values() for part in some})
    here = samples.live_states(tx, parts).keys() - {row.job_id for row in tx.rows_in(_LEAVING, parts)}
    return {n: [part for part in some if part in here] for n, some in found.items() if n in here}


def _rows_of(
    tx: Transaction, query: sa.Select[Any], job_id: sa.Column[int], families: Sequence[Family]
) -> list[tuple[int, Any]]:
    """The rows for every member, each with its family's id. The query's first column is `job_id`."""
    own = tx.rows_in(query.where(job_id.in_(KEYS)), [family.job_id for family in families])
    within = query.where(job_id.between(sa.bindparam("first"), sa.bindparam("last")))
    return [(row[0], row) for row in own] + [
        (family.job_id, row)
        for family in families
        if family.subjobs
        for row in tx.rows(within, first=family.subjobs[0], last=family.subjobs[-1])
    ]


def _needed(tx: Transaction, families: Sequence[Family]) -> dict[int, str]:
    rows = _rows_of(tx, _NEEDED, dependencies.c.needed_id, families)
    return {root_id: f"job {row.job_id} depends on it, and has not ended" for root_id, row in rows}


def _taken_ids(archive: Transaction, families: Sequence[Family], roots: dict[int, Any]) -> dict[int, str]:
    """Copying would overwrite what another Job DB, or this one before a restore, has archived."""
    rows = _rows_of(archive, sa.select(jobs.c.id, jobs.c.submitted_at), jobs.c.id, families)
    return {
        root_id: f"the Provenance DB has another job with the id {row.id}"
        for root_id, row in rows
        if row.submitted_at != roots[root_id].submitted_at
    }
