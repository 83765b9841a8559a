"""Notes which output its owner has fetched, and says when that will be deleted.

A merged result is noted under its parent's id, and stands for every subjob whose output it holds.
That of a value or a node is noted under its final merge's id, and does the same for that block.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import TooLarge, Unavailable, WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import JobRecord
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.archive_tables import endings, fetches
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.sandboxes.kept_output import expired, without_output
from dirac_wms.services.sandboxes.outputs import published

log = logging.getLogger(__name__)

_BITS = {"output": 1, "stdout": 2, "stderr": 4}
_CHUNK = 250
# The first of a family's may be of attempts that no longer stand.
_OLDEST_LOOKED_AT = 20

THESE_FETCHES = fetches.c.job_id.in_(KEYS)
WHOLE_FETCHES = sa.select(fetches).where(THESE_FETCHES, fetches.c.fetched_at.is_not(None))
_OLDEST = (
    sa.select(fetches)
    .where(fetches.c.root_id == sa.bindparam("root"), fetches.c.fetched_at.is_not(None))
    .order_by(fetches.c.fetched_at)
    .limit(_OLDEST_LOOKED_AT)
)
_OF_A_SUBJOB = (
    sa.select(fetches.c.job_id)
    .where(fetches.c.root_id == sa.bindparam("root"), fetches.c.job_id != fetches.c.root_id)
    .limit(1)
)
_LIVE = sa.select(jobs.c.id).where(jobs.c.id.in_(KEYS))
_ENDINGS = sa.select(endings).where(endings.c.job_id.in_(KEYS))


class Fetch(TypedDict):
    JobID: int
    Attempt: int
    Kinds: list[str]  # of its files


class _Output(NamedTuple):
    noted_id: int
    attempt: int
    kinds: int  # the bits of its files that aren't empty


def standing_attempts(tx: Transaction, some: Sequence[Job]) -> dict[int, int]:
    """By job, the attempt whose output can be fetched. For a parent, that of its final merge."""
    parents = load_progress(tx, [job.id for job in some if job.is_parent]).values()
    merges = tx.rows_in(SELECT_JOBS, [parent.last_id for parent in parents if parent.merged])
    ended = published(tx, [job for job in some if job.state in FINAL and not job.is_parent])
    return {job_id: number for job_id, (number, _) in ended.items()} | {
        merge.parent_id: merge.attempts for merge in merges
    }


class Fetches:
    def __init__(
        self, db: JobDb, reader: JobReader, descriptions: Descriptions, settings: ServerSettings
    ) -> None:
        self._descriptions = descriptions
        self._db = db
        self._reader = reader
        self._settings = settings

    def note(self, caller: Caller, fetched: Sequence[Fetch]) -> None:
        """Only its owner's fetching counts, since an operator's look leaves the owner without it."""
        if len(fetched) > PAGE_ROWS:
            raise TooLarge(f"one request may name at most {PAGE_ROWS} jobs")
        for some in chunks(fetched, _CHUNK):
            selection = Selection.parse(caller, [each["JobID"] for each in some])
            self._reader.check(selection)
            page = self._reader.page(selection, 0, _CHUNK, _outputs)
            own = {job.id: (job, output) for job, _, output in page if output and job.owner == caller.owner}
            marks: dict[tuple[int, _Output], int] = {}
            for each in (each for each in some if each["JobID"] in own):
                job, output = own[each["JobID"]]
                if each["Attempt"] == output.attempt:
                    marks[job.root_id, output] = marks.get((job.root_id, output), 0) | _bits(each["Kinds"])
            if marks:
                self._db.change(lambda ledger: _save(ledger, marks))  # noqa: B023

    def note_sent(self, caller: Caller, sent: Sequence[Fetch]) -> None:
        """After a download. Failing only keeps the output for longer, so it must not spoil that."""
        try:
            for some in chunks(sent, PAGE_ROWS):
                self.note(caller, some)
        except WmsError as error:
            log.warning("a download could not be noted: %s", error.message)

    def describe(self, caller: Caller, records: Sequence[JobRecord]) -> None:
        """Adds when their output was fetched and will go, or that it has gone."""
        shown = [each for each in records if each["Status"] in FINAL or "Subjobs" in each]
        if not shown:
            return
        results = self._results(caller, shown)
        rows, oldest, archived_at = self._db.read(lambda tx: self._read(tx, shown, results.values()))
        share_state = self._share_state(
            caller, rows.keys() | {row.job_id for some in oldest.values() for row in some}
        )
        gone = self._gone([each["JobID"] for each in shown if each.get("Archived")])
        for record in shown:
            job_id, root_id = record["JobID"], _root_id(record)
            result_id = results.get(job_id, root_id)
            went_in = job_id != result_id and result_id in rows and record["Status"] == State.OUTPUTREADY
            went_in = went_in and self._descriptions.is_in_merged_result(
                root_id, record["Index"], "IsMerge" in record
            )
            keys = (job_id, result_id) if went_in else (job_id,)
            whole = _first_standing((rows[key] for key in keys if key in rows), share_state)
            if job_id in gone:
                record["OutputDeleted"] = True
            elif row := whole or _first_standing(oldest.get(job_id, ()), share_state):
                due_at = row.fetched_at + self._settings.sandbox_retention_seconds
                expires = iso_time(max(due_at, 0 if record.get("Archived") else archived_at[root_id]))
                if whole:
                    record["OutputFetched"], record["OutputExpires"] = iso_time(row.fetched_at), expires
                else:
                    record["SubjobOutputExpires"] = expires

    def _results(self, caller: Caller, shown: Sequence[JobRecord]) -> dict[int, int]:
        """For the jobs of values and split nodes, the final merge that each went into, or else itself."""
        subjobs = [each for each in shown if "ParentID" in each]
        roots = set(map(_root_id, subjobs))
        fetched = roots and self._db.read(lambda tx: {n for n in roots if tx.row(_OF_A_SUBJOB, root=n)})
        if not fetched:
            return {}
        found = self._reader.parents(Selection.parse(caller, list(fetched)))
        parents, results = {parent.job_id: parent for parent in found if parent.blocks}, {}
        for each in subjobs:
            if parent := parents.get(each["ParentID"]):
                merges = parent.ids(parent.layout.block(each["Index"]).merges)
                results[each["JobID"]] = merges[-1] if merges else each["JobID"]
        return results

    def _read(
        self, tx: Transaction, shown: Sequence[JobRecord], results: Iterable[int]
    ) -> tuple[dict[int, Any], dict[int, Sequence[Any]], dict[int, float]]:
        """Their rows and their parents', each parent's oldest, and when those families can be archived."""
        ids = sorted({job_id for each in shown for job_id in (each["JobID"], _root_id(each))}.union(results))
        rows = {row.job_id: row for row in tx.rows_in(WHOLE_FETCHES, ids)}
        oldest = {each["JobID"]: tx.rows(_OLDEST, root=each["JobID"]) for each in shown if "Subjobs" in each}
        root_ids = {row.root_id for some in (rows.values(), *oldest.values()) for row in some}
        usual = self._settings.archive_after_seconds
        archived_at = dict.fromkeys(root_ids, tx.now + usual)
        for row in tx.rows_in(_ENDINGS, sorted(root_ids)):
            lifetime = usual if row.lifetime is None else row.lifetime
            archived_at[row.job_id] = row.due_at or (row.ended_at or tx.now) + lifetime
        return rows, oldest, archived_at

    def _share_state(self, caller: Caller, ids: Collection[int]) -> dict[int, int | None]:
        if not ids:
            return {}
        page = self._reader.page(Selection.parse(caller, list(ids)), 0, len(ids), standing_attempts)
        return {job.id: attempt for job, _, attempt in page}

    def _gone(self, ids: Sequence[int]) -> set[int]:
        def read(archive: Transaction) -> set[int]:
            return expired(archive, [Job.from_row(row) for row in archive.rows_in(SELECT_JOBS, ids)])

        # A job that is only on its way there can be shown without the Provenance DB.
        with suppress(Unavailable):
            return self._reader.archived(read) if ids else set()
        return set()


def _root_id(record: JobRecord) -> int:
    return record.get("ParentID", record["JobID"])


def _first_standing(rows: Iterable[Any], share_state: Mapping[int, int | None]) -> Any:
    return next((row for row in rows if share_state.get(row.job_id) == row.attempt), None)


def _bits(kinds: Iterable[str]) -> int:
    return sum(_BITS.get(kind, 0) for kind in set(kinds))


def _outputs(tx: Transaction, page: list[Job]) -> dict[int, _Output]:
    """Of the jobs that have something to keep, or that stand for others."""
    gone = without_output(tx, page)
    ended = [job for job in page if job.state in FINAL and not job.is_parent and job.id not in gone]
    parents = load_progress(tx, list({job.parent_id for job in ended if job.is_merge})).values()
    results = {parent.last_id: parent.job_id for parent in parents if parent.merged}
    of_blocks = {each.first_id + n for each in parents if each.blocks for n in each.layout.final_merges}
    results |= {job.id: job.id for job in ended if job.id in of_blocks and job.state is State.OUTPUTREADY}
    found = {}
    for job_id, (number, rows) in published(tx, ended).items():
        kinds = _bits(kind for kind, row in rows.items() if row.size)
        if kinds or job_id in results:
            found[job_id] = _Output(results.get(job_id, job_id), number, kinds)
    return found


def _save(ledger: Ledger, marks: Mapping[tuple[int, _Output], int]) -> None:
    """The lock keeps a job from leaving the Job DB unnoticed."""
    ledger.exclude_others()
    tx, ids = ledger.tx, sorted(output.noted_id for _, output in marks)
    live = {row.id for row in tx.rows_in(_LIVE, ids)}
    earlier = {row.job_id: row for row in tx.rows_in(sa.select(fetches).where(THESE_FETCHES), ids)}
    rows = []
    for (root_id, (job_id, attempt, needed)), kinds in marks.items():
        if (row := earlier.get(job_id)) and row.attempt == attempt:
            kinds |= row.kinds
        fetched_at = None if needed & ~kinds else tx.now
        rows.append(
            {
                "job_id": job_id,
                "root_id": root_id,
                "attempt": attempt,
                "kinds": kinds,
                "fetched_at": fetched_at,
                "archived": job_id not in live,
                "position": 0,
            }
        )
    tx.change_in(fetches.delete().where(THESE_FETCHES), ids)
    tx.insert(fetches, rows)
