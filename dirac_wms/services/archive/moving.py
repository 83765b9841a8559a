"""Moves sealed families to the Provenance DB, a bounded chunk at a time.

Each step can be repeated, by any server. A family is copied whole. Then a batch of its jobs is planned in the
Job DB, recorded for accounting in the Provenance DB, and cleared from the Job DB together with raising the
counter `archived`. After a crash the plan is still there, so the same batch is done again.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.db import tables as t
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Database, Transaction
from dirac_wms.db.provenance.tables import families
from dirac_wms.db.tables.archive_tables import archived_groups, departures, dependencies, fetches
from dirac_wms.db.tables.deadline_and_mark_tables import deadlines
from dirac_wms.db.tables.policy_tables import lessons
from dirac_wms.services.accounting import recording
from dirac_wms.services.archive.retention import ASKED
from dirac_wms.services.checkpoints.discarding import discard_at_archiving
from dirac_wms.services.data.output_names.producers import note_archived
from dirac_wms.services.jobdb.families import IS_LEAVING, Family, group_bucket, next_members
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.reader import snapshot
from dirac_wms.services.jobdb.rows import Carrier, LiteralCarrier, OfJobs
from dirac_wms.services.sandboxes.kept_output import Stage, count_output, renew_expiries

CHUNK = 1000
_CHUNKS_A_PASS = 5
# Clearing keeps SQLite's one writer from the pilots.
_SQLITE_BATCH = 250
_CHUNK_BYTES = 8 * 1024 * 1024
_ROW_BYTES = 1000  # what a row costs, in bytes of content

# By the column that names the job. A test sees to it that no table with a job id is forgotten.
COPIED = [
    t.jobs.c.id,
    *(
        table.c.job_id
        for table in (
            t.attempts,
            t.results,
            t.files,
            t.lineage,
            t.history,
            t.descriptions,
            t.progress,
            t.causes,
        )
    ),
]
DROPPED = [table.c.job_id for table in (t.peeks, t.waits, dependencies, deadlines, lessons)]

_PILOTS = t.pilots.c.id
_CARRIERS = {key: Carrier(key) for key in [*COPIED, _PILOTS]}
_BULK = (t.jobs.c.id, t.attempts.c.job_id, t.results.c.job_id, t.history.c.job_id)
_MYSQL_CARRIERS = _CARRIERS | {key: LiteralCarrier(key) for key in _BULK}
_DELETE = {key: OfJobs(key.table.delete(), key) for key in [*COPIED, *DROPPED, _PILOTS]}
_SIZES = [
    (t.jobs.c.id, sa.func.length(t.jobs.c.changes)),
    (t.files.c.job_id, sa.func.coalesce(sa.func.length(t.files.c.data), 0)),
    (t.descriptions.c.job_id, sa.func.length(t.descriptions.c.data)),
    (t.attempts.c.job_id, _ROW_BYTES + sa.func.coalesce(sa.func.length(t.attempts.c.parameters), 0)),
    (t.lineage.c.job_id, sa.literal(_ROW_BYTES)),
]
_WEIGHTS = [sa.select(key, sa.func.sum(size)).where(key.in_(KEYS)).group_by(key) for key, size in _SIZES]
_TOTALS = [OfJobs(sa.select(sa.func.sum(size)), key) for key, size in _SIZES]
_JOBS = sa.select(t.jobs.c.id).with_hint(t.jobs, FORCE_PRIMARY, "mysql")
_ANY = OfJobs(_JOBS.limit(1), t.jobs.c.id)
_ENDS = OfJobs(_JOBS.add_columns(t.jobs.c.updated_at), t.jobs.c.id)
_LOCK = OfJobs(
    _JOBS.add_columns(*t.jobs.c["state", "listed_group"]).order_by(t.jobs.c.id).with_for_update(), t.jobs.c.id
)
_PILOTS_OF = OfJobs(sa.select(t.attempts.c.pilot_id).distinct(), t.attempts.c.job_id)
_THESE = departures.c.job_id.in_(KEYS)
# The nearest to done come first, so that a huge campaign keeps no other job waiting.
_TO_COPY = (
    sa.select(departures)
    .where(departures.c.copied < departures.c.size)
    .order_by(departures.c.size - departures.c.copied)
    .limit(CHUNK)
)
_TO_CLEAR = (
    sa.select(departures)
    .where(departures.c.copied == departures.c.size, IS_LEAVING)
    .order_by(departures.c.size - departures.c.cleared)
    .limit(CHUNK)
)
_LARGEST = (
    sa.select(sa.select(t.jobs.c.owner).where(t.jobs.c.id == departures.c.job_id).scalar_subquery())
    .select_from(departures)
    .where(departures.c.size - departures.c.cleared > sa.bindparam("few"), IS_LEAVING)
    .order_by((departures.c.size - departures.c.cleared).desc())
    .limit(1)
)
_PLANNED = sa.select(departures).where(departures.c.planned > departures.c.cleared)
_NEEDED = OfJobs(sa.select(dependencies.c.needed_id).distinct(), dependencies.c.needed_id)
_SETTLE = dependencies.update().where(dependencies.c.needed_id.in_(KEYS))
_MAY_EXPIRE = OfJobs(fetches.update().values(archived=True), fetches.c.job_id)
_BUCKETS = sa.select(archived_groups).where(archived_groups.c.bucket.in_(KEYS))


_Rows = dict[sa.Column[Any], Sequence[Any]]


class _Chunk(NamedTuple):
    reached: dict[int, int]  # by family, how many jobs are copied once this is
    ids: list[int]
    rows: _Rows


class Mover:
    def __init__(self, db: JobDb, archive: Database) -> None:
        self._db = db
        self._archive = archive
        both_mysql = db.is_mysql and archive.engine.dialect.name == "mysql"
        self._carriers = _MYSQL_CARRIERS if both_mysql else _CARRIERS

    def main_owner(self) -> str | None:
        """That of the family with most jobs to go, if those are more than a chunk."""
        owner: str | None = self._db.read(lambda tx: tx.scalar(_LARGEST, few=CHUNK))
        return owner

    def copy(self) -> bool:
        """Says whether there was anything to do, as `clear` does."""
        chunk = self._read({})
        if not chunk.ids:
            return False
        with ThreadPoolExecutor(1, "archive reader") as reader:
            for _ in range(_CHUNKS_A_PASS - 1):
                if len(chunk.ids) < CHUNK:
                    break
                # So both databases work at once. The next is written only once this one has been.
                following = reader.submit(self._read, chunk.reached)
                self._write(chunk)
                chunk = following.result()
        if chunk.ids:
            self._write(chunk)
        return True

    def _read(self, under_way: dict[int, int]) -> _Chunk:
        def read(tx: Transaction) -> _Chunk:
            snapshot(tx)
            started = [
                (_family(row), max(row.copied, under_way.get(row.job_id, 0))) for row in tx.rows(_TO_COPY)
            ]
            reached, ids = _next_chunk(tx, started, CHUNK)
            rows: _Rows = {key: self._carriers[key].read(tx, ids) for key in COPIED}
            pilot_ids = sorted({row[0] for row in _PILOTS_OF.rows(tx, ids)})
            rows[_PILOTS] = self._carriers[_PILOTS].read(tx, pilot_ids)
            return _Chunk(reached, ids, rows)

        return self._db.read(read)

    def _write(self, chunk: _Chunk) -> None:
        def write(archive: Transaction) -> None:
            counter(archive, "recorded", lock=True)
            is_repeat = bool(_ANY.rows(archive, chunk.ids))
            if is_repeat:
                count_output(archive, chunk.ids, -1)
            for key, some in chunk.rows.items():
                if key is _PILOTS:
                    _DELETE[key].change(archive, [row.id for row in some])
                elif is_repeat:
                    _DELETE[key].change(archive, chunk.ids)
                self._carriers[key].write(archive, some)
            if is_repeat:
                renew_expiries(archive, chunk.ids)
            if chunk.rows[t.files.c.job_id]:
                count_output(archive, chunk.ids, 1)

        self._archive.write(write)
        self._db.change(lambda ledger: _advance(ledger, departures.c.copied, chunk.reached))

    def clear(self) -> bool:
        if not self._db.read(lambda tx: tx.row(_TO_CLEAR)):
            return False
        batch, plan = self._db.change(_plan)
        ids = [job for row in plan for job in _family(row).members(row.cleared, row.planned - row.cleared)]
        roots = [row.job_id for row in plan if row.planned == row.size]
        if not ids:
            return False
        if self._archive.write(lambda archive: self._record(archive, batch, ids, roots)):
            self._db.change(lambda ledger: _clear(ledger, batch, ids, plan))
        return True

    def _record(self, archive: Transaction, batch: int, ids: list[int], roots: list[int]) -> bool:
        """False if another server has cleared the batch, whose facts then count already."""

        def read(tx: Transaction) -> tuple[int, set[int]]:
            leaving = tx.rows_in(sa.select(departures).where(_THESE), roots)
            return counter(tx, "archived"), {row.job_id for row in leaving if row.purge}

        counter(archive, "recorded", lock=True)
        cleared, purged = self._db.read(read)
        if cleared != batch - 1:
            return False
        recording.record(archive, batch, ids)
        set_counter(archive, "recorded", batch)
        archive.change_in(families.delete().where(families.c.job_id.in_(KEYS)), roots)
        rows = [
            {
                "job_id": job.id,
                "ended_at": job.updated_at,
                "sandboxes": Stage.KEPT.value,
                "position": 0,
                "due_at": ASKED if job.id in purged else None,
            }
            for job in _ENDS.rows(archive, roots)
        ]
        archive.insert(families, rows)
        return True


def _family(departure: Any) -> Family:
    return Family(departure.job_id, departure.first_id, departure.size)


def _next_chunk(
    tx: Transaction, started: list[tuple[Family, int]], most: int
) -> tuple[dict[int, int], list[int]]:
    """Each family comes with how many are done. Returns the counts after this chunk, and the chunk's jobs."""
    done = {family.job_id: count for family, count in started}
    members = next_members(started, most)
    ids, reached = within_a_chunk(tx, [job for _, job in members]), {}
    for root_id, _ in members[: len(ids)]:
        reached[root_id] = done[root_id] = done[root_id] + 1
    return reached, ids


def within_a_chunk(tx: Transaction, candidates: Sequence[int]) -> list[int]:
    """The first of these jobs, as many as one transaction should carry."""
    weights = Counter[int]()
    # Few chunks come near the limit, and a total is much cheaper to read than a row for each job.
    if sum(row[0] or 0 for query in _TOTALS for row in query.rows(tx, candidates)) >= _CHUNK_BYTES:
        for query in _WEIGHTS:
            weights.update({job_id: int(size) for job_id, size in tx.rows_in(query, candidates)})
    ids, room = [], _CHUNK_BYTES
    for job_id in candidates:
        ids.append(job_id)
        if (room := room - weights[job_id]) <= 0:
            break
    return ids


def _advance(ledger: Ledger, step: sa.Column[int], reached: dict[int, int]) -> None:
    ledger.exclude_others()
    alike = defaultdict(list)
    for job_id, count in reached.items():
        alike[count].append(job_id)
    for count, ids in alike.items():
        ledger.tx.change_in(departures.update().where(_THESE, step < count).values({step: count}), ids)


def _plan(ledger: Ledger) -> tuple[int, Sequence[Any]]:
    tx = ledger.tx
    batch = counter(tx, "archived", lock=True) + 1
    if not tx.row(_PLANNED):
        most = CHUNK if tx.is_mysql else min(CHUNK, _SQLITE_BATCH)
        started = [(_family(row), row.cleared) for row in tx.rows(_TO_CLEAR)]
        _advance(ledger, departures.c.planned, _next_chunk(tx, started, most)[0])
    return batch, tx.rows(_PLANNED)


def _clear(ledger: Ledger, batch: int, ids: list[int], plan: Sequence[Any]) -> None:
    tx = ledger.tx
    if counter(tx, "archived", lock=True) != batch - 1:
        return
    gone = {row[0]: row for row in _LOCK.rows(tx, sorted(ids))}
    discard_at_archiving(ledger, ids)
    note_archived(tx, list(gone.values()))
    for key in [*COPIED, *DROPPED]:
        _DELETE[key].change(tx, ids)
    buckets = {group_bucket(group) for _, _, group in gone.values() if group}
    buckets -= {row.bucket for row in tx.rows_in(_BUCKETS, list(buckets))}
    tx.insert(archived_groups, [{"bucket": bucket} for bucket in buckets])
    _advance(ledger, departures.c.cleared, {row.job_id: row.planned for row in plan})
    tx.change_in(departures.delete().where(_THESE), [row.job_id for row in plan if row.planned == row.size])
    _MAY_EXPIRE.change(tx, ids)
    # From here no submission can add a dependency, and a later one finds these jobs gone.
    for (needed_id,) in _NEEDED.rows(tx, ids):
        tx.change_in(_SETTLE, [needed_id], state=gone[needed_id].state)
    set_counter(tx, "archived", batch)
    set_counter(tx, "archived_id", max(counter(tx, "archived_id"), *ids))
