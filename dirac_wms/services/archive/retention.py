"""Lets go of archived jobs' sandboxes: inputs with age, output after its fetch, or all on request."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.states import FINAL, State
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.provenance.tables import families
from dirac_wms.db.tables import catalogue, files, jobs, lineage
from dirac_wms.db.tables.archive_tables import fetches
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.replicas import note_loose
from dirac_wms.services.jobdb.causes import erase_error_lines
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.families import Family, brought_back, load_families, next_members, sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import snapshot
from dirac_wms.services.sandboxes.fetches import THESE_FETCHES, WHOLE_FETCHES, standing_attempts
from dirac_wms.services.sandboxes.kept_output import WITH_OUTPUT, Stage, copy_usage, mark_expired
from dirac_wms.services.sandboxes.sandbox_refs import holds_of, release_holds

# A search that grows beyond this many files or families ends with a yes, which loses nothing.
_MOST = 10_000
_READERS = (
    sa.select(lineage.c.job_id, lineage.c.name, lineage.c.sha256)
    .where(lineage.c.name.in_(KEYS), lineage.c.direction == "read")
    .limit(_MOST + 1)
)


_CHUNK = 250
_RECHECK_SECONDS = 24 * 3600
# As a family's `due_at`: its owner wants all of its sandboxes gone.
ASKED = 0.0

_THESE = families.c.job_id.in_(KEYS)
_UPDATE = families.update().where(_THESE)
_HAS_OUTPUT = families.c.sandboxes.in_(WITH_OUTPUT)
_IS_UNASKED = families.c.due_at.is_distinct_from(ASKED)
_DUE = sa.select(families).where(families.c.due_at <= sa.bindparam("now")).limit(_CHUNK)
_OLD = (
    sa.select(families)
    .where(families.c.sandboxes == Stage.KEPT.value, families.c.ended_at <= sa.bindparam("by"))
    .limit(_CHUNK)
)
_FETCHED_LONG_AGO = (
    sa.select(fetches)
    .where(fetches.c.archived == sa.true(), fetches.c.fetched_at <= sa.bindparam("by"))
    .limit(_CHUNK)
)
_DROP_FETCHES = fetches.delete().where(THESE_FETCHES)
_WITH_FILES = sa.select(files.c.job_id).where(files.c.job_id.in_(KEYS)).distinct()
_AT_SITES = sa.select(files.c.job_id, files.c.element, files.c.path).where(
    files.c.job_id.in_(KEYS), files.c.element.is_not(None)
)
_EMPTY = files.update().where(files.c.job_id.in_(KEYS)).values(data=None, element=None, path=None)


def has_derived_files(db: JobDb, archive: Database, origin: Family) -> bool:
    seen, waiting = {origin.job_id}, [origin]
    while waiting:
        family = waiting.pop()
        registered = sa.select(catalogue.c.id).where(family.covers(catalogue.c.job_id)).limit(1)
        unfinished = sa.select(jobs.c.id).where(
            jobs.c.id == family.job_id, jobs.c.state.not_in([state.value for state in FINAL])
        )
        if db.read(lambda tx: tx.row(registered) or tx.row(unfinished)):  # noqa: B023
            return True
        # The Job DB first, since jobs move from there.
        made = {use for read in (db.read, archive.read) for use in read(lambda tx: _made(tx, family))}  # noqa: B023
        for read in (db.read, archive.read) if made else ():
            readers = read(lambda tx: _readers(tx, made))  # noqa: B023
            if readers is None or len(seen) > _MOST:
                return True
            waiting += (reader for reader in readers if reader.job_id not in seen)
            seen.update(reader.job_id for reader in readers)
    return False


def _made(tx: Transaction, family: Family) -> list[tuple[str, str]]:
    query = sa.select(lineage.c.name, lineage.c.sha256).where(lineage.c.direction == "made")
    return [tuple(row) for row in tx.rows(query.where(family.covers(lineage.c.job_id)).limit(_MOST + 1))]


def _readers(tx: Transaction, made: set[tuple[str, str]]) -> list[Family] | None:
    snapshot(tx)
    rows = tx.rows_in(_READERS, sorted({name for name, _ in made}))
    if max(len(made), len(rows)) > _MOST:
        return None
    readers = tx.rows_in(SELECT_JOBS, list({row.job_id for row in rows if row[1:] in made}))
    return load_families(tx, list({job.parent_id or job.id for job in readers}))


class Retention:
    """In each step readers are told first, and the last to change is the row that says what is left to do."""

    def __init__(
        self, db: JobDb, archive: Database, descriptions: Descriptions, settings: ServerSettings
    ) -> None:
        self._descriptions = descriptions
        self._db = db
        self._archive = archive
        self._settings = settings

    def hurry(self, root_ids: Sequence[int]) -> None:
        def mark(archive: Transaction) -> None:
            counter(archive, "recorded", lock=True)
            archive.change_in(_UPDATE.where(families.c.sandboxes != Stage.GONE.value), root_ids, due_at=ASKED)

        self._archive.write(mark)

    def run_once(self) -> bool:
        if not self._db.read(lambda tx: counter(tx, "archived")):
            return False
        asked, aged = self._due()
        if asked:
            self._purge(asked)
        if aged:
            self._age(aged)
        more = self._expire_fetched()
        copy_usage(self._db, self._archive)
        return bool(asked or aged or more)

    def _due(self) -> tuple[list[tuple[Family, int]], list[Family]]:
        """Those to purge, each with how many of its jobs are done, and those whose inputs may go."""

        def read(archive: Transaction) -> tuple[dict[int, Any], list[Family]]:
            by = archive.now - self._settings.sandbox_retention_seconds
            rows = {r.job_id: r for r in [*archive.rows(_OLD, by=by), *archive.rows(_DUE, now=archive.now)]}
            return rows, load_families(archive, list(rows))

        rows, due = self._archive.read(read)
        # A crash may have left these in the Job DB, which still serves their output.
        leaving = self._db.read(lambda tx: sealed(tx, rows))
        asked, aged = [], []
        for family in (family for family in due if family.job_id not in leaving):
            row = rows[family.job_id]
            if row.due_at == ASKED or row.sandboxes not in WITH_OUTPUT:
                asked.append((family, row.position))
            else:
                aged.append(family)
        return sorted(asked, key=lambda pair: pair[0].size - pair[1]), aged

    def _age(self, aged: Sequence[Family]) -> None:
        needed = self._release_inputs(aged)

        def finish(archive: Transaction) -> None:
            update = _UPDATE.where(_HAS_OUTPUT, _IS_UNASKED).values(sandboxes=Stage.OUTPUT.value)
            archive.change_in(update, list(needed), due_at=archive.now + _RECHECK_SECONDS)
            archive.change_in(update, [f.job_id for f in aged if f.job_id not in needed], due_at=None)

        self._archive.write(finish)

    def _purge(self, due: Sequence[tuple[Family, int]]) -> None:
        members = next_members(due, _CHUNK)
        more, ids = Counter(root_id for root_id, _ in members), [job_id for _, job_id in members]
        finished = [family for family, done in due if done + more[family.job_id] >= family.size]
        begin = _UPDATE.where(_HAS_OUTPUT).values(sandboxes=Stage.CLEARING.value)
        self._archive.write(lambda archive: archive.change_in(begin, list(more)))
        self._delete_output(ids)
        self._db.change(lambda ledger: _forget(ledger, ids))
        needed = self._release_inputs(finished)

        def finish(archive: Transaction) -> None:
            erase_error_lines(archive, ids)
            for family, done in due:
                if more[family.job_id] and (family.size > 1 or family.job_id in needed):
                    archive.change_in(_UPDATE, [family.job_id], position=done + more[family.job_id])
            again = archive.now + _RECHECK_SECONDS
            archive.change_in(_UPDATE, list(needed), sandboxes=Stage.INPUTS.value, due_at=again)
            gone = [family.job_id for family in finished if family.job_id not in needed]
            archive.change_in(_UPDATE, gone, sandboxes=Stage.GONE.value, due_at=None)

        self._archive.write(finish)

    def _expire_fetched(self) -> bool:
        seconds = self._settings.sandbox_retention_seconds
        rows = {
            r.job_id: r for r in self._db.read(lambda tx: tx.rows(_FETCHED_LONG_AGO, by=tx.now - seconds))
        }
        if not rows:
            return False

        def read(archive: Transaction) -> tuple[list[Family], dict[int, tuple[range, range]]]:
            noted = _jobs(archive, list(rows))
            share_state = standing_attempts(archive, noted)
            ids = [n for n, row in rows.items() if share_state.get(n) == row.attempt]
            return load_families(archive, ids), _blocks_under(archive, noted)

        found, blocks = self._archive.read(read)
        # A block's final merge stands as a parent does, for members that are counted from 0.
        found = [
            Family(f.job_id, 0, sum(map(len, blocks[f.job_id]))) if f.job_id in blocks else f for f in found
        ]
        due = sorted(((f, rows[f.job_id].position) for f in found), key=lambda p: p[0].size - p[1])
        members = [
            (noted_id, _member(*blocks[noted_id], n) if noted_id in blocks and n != noted_id else n)
            for noted_id, n in next_members(due, _CHUNK)
        ]
        more = Counter(job_id for job_id, _ in members)
        reached = {f.job_id: done + more[f.job_id] for f, done in due if done + more[f.job_id] < f.size}
        own = [job_id for noted_id, job_id in members if job_id == noted_id]
        parts = self._merged_parts([job_id for noted_id, job_id in members if job_id != noted_id])
        self._delete_output([*parts, *own], own)

        def finish(ledger: Ledger) -> None:
            # One that was fetched again meanwhile may be of a later attempt.
            ledger.exclude_others()
            same = [r.job_id for r in ledger.tx.rows_in(WHOLE_FETCHES, list(rows)) if r == rows[r.job_id]]
            _forget(ledger, [*parts, *(job_id for job_id in same if job_id not in reached)])
            for job_id in reached.keys() & more.keys():
                ledger.tx.change_in(fetches.update().where(THESE_FETCHES), [job_id], position=reached[job_id])

        self._db.change(finish)
        return True

    def _merged_parts(self, ids: Sequence[int]) -> list[int]:
        """Those subjobs that went into their parent's result. One that was fetched too has its own time."""
        own = {(row.job_id, row.attempt) for row in self._db.read(lambda tx: tx.rows_in(WHOLE_FETCHES, ids))}
        found = self._archive.read(lambda archive: _jobs(archive, ids))
        return [
            job.id
            for job in found
            if job.state is State.OUTPUTREADY
            and (job.id, job.attempts) not in own
            and self._descriptions.is_in_merged_result(job.parent_id, job.position, job.is_merge)
        ]

    def _delete_output(self, ids: Sequence[int], even_if_empty: Sequence[int] = ()) -> None:
        def begin(archive: Transaction) -> Sequence[Any]:
            counter(archive, "recorded", lock=True)
            mark_expired(
                archive, sorted({*even_if_empty, *(r.job_id for r in archive.rows_in(_WITH_FILES, ids))})
            )
            return archive.rows_in(_AT_SITES, ids)

        def release(ledger: Ledger) -> list[int]:
            ledger.exclude_others()
            staying = brought_back(ledger.tx, ids)
            for row in (row for row in at_sites if row.job_id not in staying):
                note_loose(ledger.tx, row.element, row.path, ledger.tx.now)
            going = [job_id for job_id in ids if job_id not in staying]
            release_holds(ledger, holds_of(ledger.tx, going, False))
            return going

        if ids:
            at_sites = self._archive.write(begin)
            released = self._db.change(release)
            self._archive.write(lambda archive: archive.change_in(_EMPTY, released))

    def _release_inputs(self, some: Sequence[Family]) -> set[int]:
        """Returns the families that keep theirs, to make catalogue files again."""
        inputs = self._db.read(lambda tx: holds_of(tx, [family.job_id for family in some], True))
        holding = {hold.job_id for hold in inputs}
        needed = {
            f.job_id for f in some if f.job_id in holding and has_derived_files(self._db, self._archive, f)
        }

        def release(ledger: Ledger) -> None:
            ledger.exclude_others()
            staying = needed | brought_back(ledger.tx, sorted(holding))
            release_holds(ledger, [hold for hold in inputs if hold.job_id not in staying])

        if holding - needed:
            self._db.change(release)
        return needed


def _blocks_under(archive: Transaction, some: Sequence[Job]) -> dict[int, tuple[range, range]]:
    """For those that are a value's or a node's result, the ids of its subjobs and of its merges."""
    merges = [job for job in some if job.is_merge and job.state is State.OUTPUTREADY]
    parents, found = load_progress(archive, list({job.parent_id for job in merges})), {}
    for job in merges:
        parent = parents[job.parent_id]
        if parent.blocks and parent.layout.is_final_merge(job.position):
            block = parent.layout.block(job.position)
            found[job.id] = parent.ids(block.leaves), parent.ids(block.merges)
    return found


def _member(leaves: range, merges: range, number: int) -> int:
    return leaves[number] if number < len(leaves) else merges[number - len(leaves)]


def _jobs(archive: Transaction, ids: Sequence[int]) -> list[Job]:
    return [Job.from_row(row) for row in archive.rows_in(SELECT_JOBS, ids)]


def _forget(ledger: Ledger, job_ids: Sequence[int]) -> None:
    ledger.exclude_others()
    ledger.tx.change_in(_DROP_FETCHES, job_ids)
