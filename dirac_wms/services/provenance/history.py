"""What is on record about jobs, whether they are in the Job DB or in the archive."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import give_way
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Database, Transaction, chunks
from dirac_wms.db.tables import attempts, files, history, lineage, pilots, results
from dirac_wms.services.data import groups
from dirac_wms.services.data.output_names.coverage import is_redone
from dirac_wms.services.data.redone.withdrawal import ALL_WITHDRAWN
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader

JOBS_A_READ = 200
_ATTEMPTS = (
    sa.select(
        *attempts.c["job_id", "number", "queue_id", "cores", "matched_at", "started_at", "closed_at"],
        *attempts.c["outcome", "version", "speculative"],
        *pilots.c["site", "ce", "shape"],
        sa.func.coalesce(attempts.c.node, pilots.c.node).label("node"),
        sa.func.coalesce(attempts.c.batch_id, pilots.c.batch_id).label("batch_id"),
        results.c.exit_code,
    )
    .select_from(attempts)
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .outerjoin(results, (results.c.job_id == attempts.c.job_id) & (results.c.number == attempts.c.number))
    .where(attempts.c.job_id.in_(KEYS))
    .order_by(attempts.c.job_id, attempts.c.number)
)
_FILES = sa.select(
    *files.c["job_id", "number", "kind", "size", "sha256", "element", "path"],
    files.c.data.is_not(None).label("is_inline"),
).where(files.c.job_id.in_(KEYS))
_DATA = sa.select(files.c.data).where(
    files.c.job_id == sa.bindparam("job"),
    files.c.number == sa.bindparam("attempt"),
    files.c.kind == sa.bindparam("which"),
)
_LINEAGE = sa.select(lineage).where(lineage.c.job_id.in_(KEYS), lineage.c.number > 0).order_by(lineage.c.name)
_WITHDRAWALS = sa.select(*history.c["job_id", "attempt", "time"]).where(
    history.c.job_id.in_(KEYS), history.c.minor_status == ALL_WITHDRAWN
)
_MAKERS = sa.select(lineage).where(lineage.c.name.in_(KEYS), lineage.c.direction == "made")


@dataclass(slots=True)
class Run:
    """One attempt."""

    job: Job  # with the version that this attempt ran
    row: Any  # of `_ATTEMPTS`
    parent: Progress | None
    files: dict[str, Any] = field(default_factory=dict)  # rows of `_FILES`, by kind
    read: dict[str, str] = field(default_factory=dict)  # checksums, by logical name
    made: dict[str, str] = field(default_factory=dict)
    void_since: float = math.inf  # when its result went, because all of its input was withdrawn

    @property
    def id(self) -> tuple[int, int]:
        return self.job.id, self.row.number


class JobHistory:
    """For one request: it remembers what it has read. A job is archived before it leaves the Job DB,
    so that one is asked first."""

    def __init__(self, db: JobDb, archive: Database) -> None:
        self._db = db
        self._archive = archive
        self._reader = JobReader(db, archive)
        self._jobs: dict[int, tuple[Job, list[Run]]] = {}

    def load(self, job_ids: Iterable[int]) -> None:
        """Reads many at once, which the other methods would do one by one."""
        wanted = set(job_ids)
        for read in (self._reader.live, self._reader.archived):
            for some in chunks(sorted(job_id for job_id in wanted if job_id not in self._jobs), JOBS_A_READ):
                self._jobs |= read(lambda tx: _read_jobs(tx, some))  # noqa: B023
                give_way()

    def job(self, job_id: int) -> Job | None:
        self._load_one(job_id)
        return self._jobs[job_id][0] if job_id in self._jobs else None

    def runs(self, job_id: int) -> list[Run]:
        self._load_one(job_id)
        return self._jobs[job_id][1] if job_id in self._jobs else []

    def run(self, job_id: int, number: int) -> Run | None:
        """Number 0 is the last."""
        return next((run for run in reversed(self.runs(job_id)) if number in (0, run.row.number)), None)

    def share_state(self, job_id: int, reader: Run) -> Run | None:
        """The attempt whose output stood when `reader` began. None if the job had no result then."""
        earlier = [run for run in self.runs(job_id) if run.row.matched_at <= reader.row.matched_at]
        stood = earlier and earlier[-1].row.outcome == "succeeded"
        return earlier[-1] if stood and reader.row.matched_at < earlier[-1].void_since else None

    def catalogue(self, names: Iterable[str]) -> dict[str, DataFile]:
        found: dict[str, DataFile] = {}
        for some in chunks(list(names), CHUNK_ROWS):
            found |= self._db.read(lambda tx: files_named(tx, some))  # noqa: B023
            give_way()
        return found

    def require_not_foreign(self, caller: Caller, name: str) -> None:
        self._db.read(lambda tx: groups.require_not_foreign(tx, caller, [name]))

    def is_redone(self, name: str, maker: Job) -> bool:
        """Whether the file is gone, and later results stand for it."""
        return self._db.read(
            lambda tx: not files_named(tx, [name]) and is_redone(tx, name, maker.id, maker.root_id)
        )

    def makers(self, wanted: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Run]:
        """What made each name with that checksum, or its last version if the checksum is empty."""
        pairs = set(wanted)
        present, ids, gone = self.catalogue(name for name, _ in pairs), {}, set()
        for name, sha256 in pairs:
            file = present.get(name)
            if file and file.job_id and sha256 in ("", file.sha256):
                ids[name, sha256] = (file.job_id, file.attempt)
            elif sha256 or not file:
                gone.add((name, sha256))
        if gone:
            names = sorted({name for name, _ in gone})
            rows = self._db.read(lambda tx: tx.rows_in(_MAKERS, names))
            rows += self._archive.read(lambda tx: tx.rows_in(_MAKERS, names))
            for row in sorted(rows, key=lambda row: (row.job_id, row.number)):
                for pair in gone & {(row.name, row.sha256), (row.name, "")}:
                    ids[pair] = (row.job_id, row.number)
        self.load(job_id for job_id, _ in ids.values())
        return {pair: run for pair, attempt in ids.items() if (run := self.run(*attempt))}

    def inline_data(self, run: Run, kind: str) -> bytes | None:
        keys = {"job": run.job.id, "attempt": run.row.number, "which": kind}
        data: bytes | None = self._db.read(lambda tx: tx.scalar(_DATA, **keys))
        return self._archive.read(lambda tx: tx.scalar(_DATA, **keys)) if data is None else data

    def _load_one(self, job_id: int) -> None:
        if job_id not in self._jobs:
            self.load([job_id])


def _read_jobs(tx: Transaction, ids: Sequence[int]) -> dict[int, tuple[Job, list[Run]]]:
    jobs = {row.id: Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, ids)}
    found = list(jobs)
    parents = load_progress(tx, list({job.parent_id for job in jobs.values() if job.is_merge}))
    runs, by_job = {}, defaultdict(list)
    for row in tx.rows_in(_ATTEMPTS, found):
        job = jobs[row.job_id]
        job = job if job.version == row.version else replace(job, version=row.version)
        run = runs[job.id, row.number] = Run(job, row, parents.get(job.parent_id))
        by_job[job.id].append(run)
    for row in tx.rows_in(_FILES, found):
        runs[row.job_id, row.number].files[row.kind] = row
    for row in tx.rows_in(_WITHDRAWALS, [job.id for job in jobs.values() if job.learning.is_redone]):
        if void := runs.get((row.job_id, row.attempt)):
            void.void_since = min(void.void_since, row.time)
    for row in tx.rows_in(_LINEAGE, found):
        run = runs[row.job_id, row.number]
        (run.made if row.direction == "made" else run.read)[row.name] = row.sha256
    return {job.id: (job, _as_they_ended(by_job[job.id])) for job in jobs.values()}


def _as_they_ended(runs: list[Run]) -> list[Run]:
    """Of two that ran at once, the one whose result stood comes last, whatever its number."""

    def ending(run: Run) -> tuple[float, bool]:
        return run.row.closed_at or math.inf, run.row.outcome == "succeeded" or run.id[1] == run.job.attempts

    return sorted(runs, key=ending) if any(run.row.speculative for run in runs) else runs
