"""Gives users their jobs' logs and output."""

import hashlib
import io
import os
import shlex
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple, NotRequired, TypedDict

import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.retry import ACCEPTED
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, files, peeks, results
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.jobdb.attempts import is_open
from dirac_wms.services.jobdb.blocks import standing_merges
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import UPDATE_OPEN_ATTEMPT, JobDb, Ledger
from dirac_wms.services.jobdb.reader import JobReader, in_archive, next_page
from dirac_wms.services.jobdb.records import Page
from dirac_wms.services.jobdb.second_attempts import state_of
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.jobdb.submission import Stored
from dirac_wms.services.sandboxes import block_outputs
from dirac_wms.services.sandboxes.kept_output import purged, without_output
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.messages import PEEK_BYTES

_JOBS_A_PAGE = 250
EMPTY_SHA256 = hashlib.sha256().hexdigest()
_REPORTED = (
    sa.select(attempts.c.job_id, attempts.c.number, attempts.c.outcome)
    .join(results, sa.and_(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
    .where(attempts.c.job_id.in_(KEYS))
    .order_by(attempts.c.job_id, attempts.c.number)
)
_FILES = sa.select(files).where(files.c.job_id.in_(KEYS))
_PEEKS = sa.select(peeks).where(peeks.c.job_id == sa.bindparam("job"))
_OPEN = sa.select(attempts).where(attempts.c.job_id == sa.bindparam("job"), attempts.c.closed_at.is_(None))


class FileRecord(TypedDict):
    kind: str
    name: str
    size: int
    sha256: str
    data: bytes | None


class OutputRecord(TypedDict):
    JobID: int
    Status: str
    Attempt: int
    Folder: str
    Files: list[FileRecord]
    Receipt: int
    Deleted: NotRequired[bool]


class Log(TypedDict):
    data: bytes
    complete: bool


class Task(NamedTuple):
    node: str
    command: str


def published(tx: Transaction, jobs: list[Job]) -> dict[int, tuple[int, dict[str, Any]]]:
    """By job, the last attempt that reported, and its rows of `files` by kind.

    Logs are shown from any attempt. Output is shown only while its attempt is the accepted one. A second
    attempt counts only once it has taken over.
    """
    shown = {job.id: job.attempts for job in jobs if not (job.learned and job.learning.is_void)}
    last = {row.job_id: row for row in tx.rows_in(_REPORTED, list(shown)) if row.number <= shown[row.job_id]}
    share_state = {(job.id, job.attempts) for job in jobs if job.state in (State.OUTPUTREADY, State.FAILED)}
    found: dict[int, dict[str, Any]] = defaultdict(dict)
    for row in tx.rows_in(_FILES, list(last)):
        attempt = last[row.job_id]
        accepted = attempt.outcome in ACCEPTED and (row.job_id, row.number) in share_state
        if row.number == attempt.number and (accepted or row.kind != "output"):
            found[row.job_id][row.kind] = row
    return {job_id: (attempt.number, found[job_id]) for job_id, attempt in last.items()}


class Outputs:
    def __init__(
        self, db: JobDb, reader: JobReader, descriptions: Descriptions, store: SandboxStore, stores: Stores
    ) -> None:
        self._db = db
        self._reader = reader
        self._descriptions = descriptions
        self._store = store
        self._stores = stores

    def jdl(self, caller: Caller, job_id: int, version: int = 0) -> str:
        return self.submitted(caller, job_id, version).text

    def submitted(self, caller: Caller, job_id: int, version: int = 0) -> Stored:
        """Version 0 is the job's own."""
        job = self._reader.job(caller, job_id, lambda tx, job: job)
        try:
            return self._descriptions.stored(job.root_id, version or job.version)
        except LookupError:
            raise NotFound(f"job {job_id} has no version {version}") from None

    def task(self, caller: Caller, job_id: int) -> Task | None:
        """What sets a subjob apart, which its parent's JDL doesn't say. None if its values are unusable."""
        job = self._reader.job(caller, job_id, lambda tx, job: job)
        try:
            payload, description = (
                self._descriptions.payload(job),
                self._descriptions.get(job.root_id).description,
            )
        except BadInput:
            return None
        command = f"{payload.executable} {payload.shell_arguments or shlex.join(payload.arguments)}".strip()
        return Task("" if job.is_merge else description.node_name(job.position), command)

    def records(self, selection: Selection, subjobs: bool = False, after: int = 0) -> Page[OutputRecord]:
        """A job whose output has expired has no files. If that is all there is to say, it is an error."""

        def read(tx: Transaction, page: list[Job]) -> dict[int, tuple[int, dict[str, Any]]]:
            gone = without_output(tx, page)
            kept = [job for job in page if job.id not in gone]
            return {job.id: (0, {}) for job in kept} | published(tx, [j for j in kept if j.state in FINAL])

        reader = self._reader
        if not after:
            reader.check(selection)
        parents = {parent.job_id: parent for parent in reader.parents(selection)}
        shown: list[Progress] = []
        standing: set[int] = set()  # the final merges of values and nodes
        for each in parents.values():
            if each.blocks and not subjobs:
                standing.update(reader.job(selection.caller, each.job_id, partial(_standing, each)))
                shown += block_outputs.shown(each, standing)
            else:
                shown.append(
                    replace(each, first_id=each.last_id, total=1) if each.merged and not subjobs else each
                )
        whole = reader.with_subjobs(selection, shown)
        page = reader.page(whole, after, _JOBS_A_PAGE, read)
        following = next_page(page, _JOBS_A_PAGE)
        is_one_family = len(selection.ids) == 1 and not selection.ranges and not selection.group
        runnable = [(job, output) for job, _, output in page if not job.is_parent]
        left = [output for _, output in runnable] or [output for _, _, output in page]
        if page and not after and not any(left):
            first = page[0].job
            if not following or (is_one_family and reader.archived(lambda tx: purged(tx, [first.root_id]))):
                raise _expired(first.id)
        items: list[OutputRecord] = []
        for job, output in runnable:
            number, rows = output or (0, {})
            parent = parents.get(job.parent_id)
            is_result = parent is not None and parent.merged and job.id == parent.last_id and not subjobs
            folder = f"{job.parent_id}/{job.id}" if parent and (subjobs or not parent.merged) else str(job.id)
            folder, receipt = (str(job.parent_id), job.parent_id) if is_result else (folder, 0)
            if parent and parent.blocks:
                description = self._descriptions.get(job.parent_id).description
                assert isinstance(description, jdl.Combined)
                receipt = job.id if job.id in standing and job.state is State.OUTPUTREADY else 0
                folder = block_outputs.folder(description, job, bool(receipt))
            items.append(
                {
                    "JobID": job.id,
                    "Status": job.state.value,
                    "Attempt": number,
                    "Folder": folder,
                    "Files": self._file_records(job, rows) if number else [],
                    "Receipt": receipt if output else 0,
                }
            )
            if not output:
                items[-1]["Deleted"] = True
        return Page(items, following)

    def open(self, caller: Caller, job_id: int, kind: str, attempt: int = 0) -> tuple[BinaryIO, int]:
        """A file and its size. With `attempt`, it is refused if another attempt's result now stands."""
        return self.open_attempt(caller, job_id, kind, attempt)[:2]

    def open_attempt(
        self, caller: Caller, job_id: int, kind: str, attempt: int = 0
    ) -> tuple[BinaryIO, int, int]:
        """Likewise, with the number of the attempt that it is of."""
        found = self._reader.job(caller, job_id, lambda tx, job: published(tx, [_with_logs(tx, job)]))
        number, rows = found.get(job_id, (0, {}))
        if (
            not number
            or attempt not in (0, number)
            or (kind not in rows and kind not in ("stdout", "stderr"))
        ):
            raise NotFound(
                f"job {job_id} has no {kind[:20]}" + (f" from attempt {attempt}" if attempt else "")
            )
        return *self._open(rows.get(kind)), number

    def ask_for_logs(self, caller: Caller, job_id: int, attempt: int = 0) -> bool:
        """Asks the pilot for the logs so far. False if the job, or that attempt of it, isn't running."""

        def ask(ledger: Ledger) -> bool:
            job = ledger.lock([job_id]).get(job_id)
            if not job or not is_open(job, number := attempt or job.attempts):
                return False
            if state_of(job, number) is State.QUEUED:
                return False
            ledger.tx.change_in(UPDATE_OPEN_ATTEMPT, [job_id], attempt=number, peek=True)
            rows = ledger.tx.rows(_OPEN, job=job_id)
            ledger.notification.pilots.update(row.holder_id for row in rows if row.number == number)
            return True

        job = self._reader.job(caller, job_id, _with_logs)
        return job.state in LEASED and self._db.change(ask)

    def logs_arrived(self, job_id: int, attempt: int = 0) -> bool:
        rows = self._db.read(lambda tx: tx.rows(_OPEN.order_by(attempts.c.number), job=job_id))
        return not any(row.peek for row in rows if row.number == (attempt or rows[0].number))

    def log(self, caller: Caller, job_id: int, kind: str, attempt: int = 0) -> Log:
        """With `attempt`, that one's and no other's, even if it has none."""

        def read(tx: Transaction, job: Job) -> tuple[Job, Any, Any]:
            peeked = [] if in_archive(tx) else tx.rows(_PEEKS, job=job_id)
            if attempt > _with_logs(tx, job).last_attempt:
                raise NotFound(f"job {job_id} has no attempt {attempt}: it has had {job.last_attempt}")
            shown = replace(job, attempts=attempt) if attempt else job
            return job, published(tx, [shown]).get(job_id, (0, {})), peeked

        job, (number, rows), peeked = self._reader.job(caller, job_id, read)
        wanted = attempt or job.attempts
        live = {row.kind: row.data for row in peeked if row.number == wanted}
        if number < wanted and (live or attempt or job.state in LEASED):
            data = live.get(kind, b"")
            return {"data": data, "complete": len(data) < PEEK_BYTES}
        file, size = self._open(rows.get(kind))
        with file:
            file.seek(max(size - PEEK_BYTES, 0), os.SEEK_SET)
            return {"data": file.read(), "complete": size <= PEEK_BYTES}

    def _open(self, row: Any) -> tuple[BinaryIO, int]:
        if row is None:
            return io.BytesIO(), 0
        if row.element:
            return self._stores[row.element].open(row.path), row.size
        return (self._store.open(row.sha256) if row.data is None else io.BytesIO(row.data)), row.size

    def _file_records(self, job: Job, rows: dict[str, Any]) -> list[FileRecord]:
        try:
            payload = self._descriptions.payload(job)
        except BadInput:
            return []
        names = {"output": ""} if "output" in rows else {}
        names["stdout"] = payload.stdout
        if payload.stderr != payload.stdout:
            names["stderr"] = payload.stderr
        return [
            {"kind": kind, "name": name, "size": row.size, "sha256": row.sha256, "data": row.data}
            if (row := rows.get(kind))
            else {"kind": kind, "name": name, "size": 0, "sha256": EMPTY_SHA256, "data": b""}
            for kind, name in names.items()
        ]


def _standing(parent: Progress, tx: Transaction, _: Job) -> dict[int, str]:
    return standing_merges(tx, parent)


def _with_logs(tx: Transaction, job: Job) -> Job:
    if job.is_parent:
        raise BadInput(f"job {job.id} is a parent, which has no logs of its own: name one of its subjobs")
    if without_output(tx, [job]):
        raise _expired(job.id)
    return job


def _expired(job_id: int) -> NotFound:
    return NotFound(f"job {job_id} is archived, and its output and logs are no longer kept")
